import numpy as np
import pytest

import safe_rl as srl
from helpers import SIMPLE, baseline_log
from safe_rl.envs import exact_value

BASELINE, DATA = srl.baseline_policy(SIMPLE), baseline_log(700)


@pytest.mark.parametrize(
    ("options", "exact"),
    [
        ({}, True),
        ({"rho_minus": "incumbent"}, True),
        ({"search": "cma"}, True),
        ({"search": "cma-kfold", "estimator": "npdis", "bound": "cut"}, True),
        ({"search": "cma", "estimator": "cwpdis", "bound": "bca"}, False),
    ],
    ids=str,
)
def test_each_search_finds_a_true_improvement(options, exact, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = np.random.get_state()[1:3]  # noqa: NPY002
    decision = srl.improve(BASELINE, DATA, **{"rho_minus": -9.12} | options)
    assert (decision.passed, decision.exact) == (True, exact)
    assert exact_value(SIMPLE, decision.policy) > -8.6
    np.testing.assert_equal(np.random.get_state()[1:3], before)  # noqa: NPY002
    assert not list(tmp_path.iterdir())


def test_folds_give_one_result_on_any_number_of_workers():
    one, two = (
        srl.improve(BASELINE, DATA[:40], -9.9, search="cma-kfold", n_jobs=n) for n in (1, 2)
    )
    assert one.candidate == two.candidate


def test_the_search_never_sees_test_episodes():
    train, _ = DATA.split(0.2)
    other = baseline_log(900, seed=1).split(0.2)[1][: len(DATA) - len(train)]
    first, second = (
        srl.improve(BASELINE, data, -9.12, search="cma") for data in (DATA, train + other)
    )
    assert first.candidate == second.candidate


def test_a_fitted_policy_is_not_tested_on_its_episodes(tmp_path):
    srl.improve(BASELINE, DATA, -9.12).policy.save(tmp_path / "p")
    policy = srl.Mixture(BASELINE, srl.load_policy(tmp_path / "p"))
    with pytest.raises(ValueError, match="fitted on"):
        srl.SafetyGate(-9.12).test(policy, DATA[:50], reuse=True)
    assert not srl.hcope(policy, DATA).exact
    assert srl.SafetyGate(-9.12).test(policy, baseline_log(500, seed=1))


def test_one_gate_refuses_a_second_search_of_the_same_log():
    gate = srl.SafetyGate(-9.12)
    srl.improve(BASELINE, DATA, gate=gate)
    with pytest.raises(ValueError, match="already tested"):
        srl.improve(BASELINE, DATA, gate=gate, seed=1)


def test_bad_input():
    with pytest.raises(ValueError, match="too few episodes"):
        srl.improve(BASELINE, DATA[:3], -9.12)
    with pytest.raises(ValueError, match="choose from gradient"):
        srl.improve(BASELINE, DATA, -9.12, search="grid")
