import numpy as np
import pytest

import safe_rl as srl
from helpers import SIMPLE, as_steps, baseline_log
from safe_rl.envs import exact_value
from safe_rl.envs.gridworld import towards_goal
from safe_rl.gate import Rung

BASELINE, BETTER, WORSE = srl.baseline_policy(SIMPLE), towards_goal(0.85), towards_goal(0.55)
DATA = baseline_log(600)


def test_pass_and_refusal():
    passed = srl.SafetyGate(-9.12).test(BETTER, DATA)
    assert (bool(passed), passed.policy, passed.exact) == (True, BETTER, True)
    assert -9.12 <= passed.bound.lower <= exact_value(SIMPLE, BETTER)
    refused = srl.SafetyGate(-9.12).test(WORSE, DATA)
    assert (bool(refused), refused.policy, refused.reason) == (False, None, "looks_worse")
    assert "looks worse" in str(refused)


def test_the_episodes_that_a_refusal_asks_for_are_about_right():
    slight = towards_goal(0.7)
    gates = [srl.SafetyGate(-9.12) for _ in range(60)]
    asked = [gate.test(slight, baseline_log(300, seed)) for seed, gate in enumerate(gates)]
    needed = int(np.median([d.episodes_needed or (300 if d else 10**9) for d in asked]))
    logs = (baseline_log(needed, seed) for seed in range(100, 140))
    passes = [bool(gate.test(slight, log)) for gate, log in zip(gates, logs, strict=False)]
    assert 0.25 <= np.mean(passes) <= 0.9


def test_missing_support_is_told_apart():
    always_right = srl.TabularPolicy.from_probs(np.tile([0, 0, 0.5, 0.5], (16, 1)))
    data = srl.collect(SIMPLE, always_right, 300, seed=0)
    decision = srl.SafetyGate(-9.12).test(BETTER, data)
    assert (decision.reason, decision.exact) == ("not_covered", True)
    assert "valid but loose" in " ".join(decision.bound.notes)


def test_incumbent_bounds_the_gain_and_checks_whose_episodes_they_are():
    gain = exact_value(SIMPLE, BETTER) + 9.12
    assert 0 < srl.SafetyGate("incumbent").test(BETTER, DATA).bound.lower < gain
    assert not srl.SafetyGate("incumbent").test(BASELINE, DATA)
    assert srl.SafetyGate("incumbent", margin=0.1).test(BASELINE, DATA)
    imported = srl.Episodes.from_steps(**as_steps(DATA))
    for data in (imported, DATA + srl.collect(SIMPLE, WORSE, 9, seed=1)):
        with pytest.raises(ValueError, match="that one policy"):
            srl.SafetyGate("incumbent").test(BETTER, data)
    with pytest.raises(ValueError, match="not all the incumbent's"):
        srl.SafetyGate("incumbent").test(BETTER, DATA, incumbent=WORSE)
    assert srl.SafetyGate("incumbent").test(BETTER, imported, incumbent=BASELINE)
    assert srl.SafetyGate("incumbent").test(
        BETTER, srl.Episodes.from_steps(**as_steps(DATA), behavior="v1")
    )


def test_episodes_are_tested_once(tmp_path):
    gate = srl.SafetyGate(-9.12)
    gate.test(WORSE, DATA[:300])
    DATA[299:].save(tmp_path / "d")
    with pytest.raises(ValueError, match="already tested"):
        gate.test(BETTER, srl.Episodes.load(tmp_path / "d"))
    assert gate.test(BETTER, DATA[300:]).exact
    assert not gate.test(BETTER, DATA, reuse=True).exact
    assert gate.delta_spent == pytest.approx(0.05 + 0.05 + 0.05 / 6)  # the last is a second try


def test_a_run_budget_never_exceeds_delta():
    gate = srl.SafetyGate(-9.12, budget="run")
    deltas = [gate.test(BETTER, DATA[k * 50 : k * 50 + 50]).bound.delta for k in range(3)]
    assert deltas == pytest.approx([0.05 / 2, 0.05 / 6, 0.05 / 12])


def test_a_ladder_stops_at_its_first_failure_and_claims_only_the_threshold():
    rungs = [Rung(policy) for policy in (towards_goal(0.8), BETTER, WORSE, towards_goal(0.9))]
    decision = srl.SafetyGate(-9.12).examine(rungs, DATA)[0]
    assert (decision.policy, decision.bound.lower, decision.delta_spent) == (BETTER, -9.12, 0.05)


def rounded_log(n, **options):
    """Three actions of chance 1/3, logged as 0.333. Every episode returns 10 of at most 11."""
    return srl.Episodes.from_steps(
        episode=np.repeat(np.arange(n), 10),
        reward=np.ones(10 * n),
        action_prob=np.full(10 * n, 0.333),
        columns={"same": np.full(10 * n, 1 / 3)},
        spec=srl.ReturnSpec(10, (0, 1.1)),
        **options,
    )


def test_rounded_probabilities():
    with pytest.warns(UserWarning, match="prob_decimals=3"):
        data = rounded_log(3000)
    with pytest.raises(ValueError, match="provably above 1"):
        srl.hcope("same", data)
    declared = rounded_log(3000, prob_decimals=3)
    assert 9.9 < srl.hcope("same", declared).lower < 10
    with pytest.raises(ValueError, match="is and npdis only"):
        srl.hcope("same", declared, estimator="cwpdis", bound="bca")


@pytest.mark.parametrize(
    ("arguments", "episodes", "message"),
    [
        ({"delta": 1}, 9, "delta"),
        ({"rho_minus": np.nan}, 9, "finite"),
        ({"rho_minus": "baseline"}, 9, "incumbent"),
        ({"rho_minus": 0.22}, 9, "unreachable.*env's own units"),
        ({"margin": 1}, 9, "margin"),
        ({}, 1, "too few episodes"),
        ({}, 0, "too few episodes"),
    ],
)
def test_bad_input(arguments, episodes, message):
    with pytest.raises(ValueError, match=message):
        srl.SafetyGate(**{"rho_minus": -9} | arguments).test(BETTER, DATA[:episodes])


def test_a_verdict_needs_delta_that_was_spent_for_it():
    gate, bound = srl.SafetyGate(-9.12), srl.hcope(BETTER, DATA)
    with pytest.raises(ValueError, match="no unused δ"):
        gate.conclude(BETTER, bound, "looks_worse")
    assert gate.spend() == 0.05
    with pytest.raises(ValueError, match="no unused δ"):
        gate.conclude(BETTER, srl.hcope(BETTER, DATA, 0.2), "looks_worse")
    assert gate.conclude(BETTER, bound, "looks_worse").policy is BETTER
    with pytest.raises(ValueError, match="no unused δ"):
        gate.conclude(BETTER, bound, "looks_worse")
    with pytest.raises(AttributeError):
        gate.delta_spent = 0


def test_a_policy_that_did_not_write_the_log_is_not_taken_for_its_logger():
    """Its draws would centre the weights wrongly, and so bias the bound of a constraint."""
    logger = srl.baseline_policy("Pendulum-v1")
    candidate, stranger = (logger.moved(np.full(logger.n_parameters, by)) for by in (0.01, 0.3))
    data = srl.collect("Pendulum-v1", logger, 120, seed=0, spec=srl.ReturnSpec(3, (-17, 0)))
    limit = srl.Constraint("return", statistic="quantile", alpha=0.4, at_least=-40)

    def bound(incumbent):
        gate = srl.SafetyGate(-45, constraints=[limit])
        return gate.test(candidate, data, incumbent=incumbent).checks[1].bound

    assert bound(stranger) == bound(None) != bound(logger)
