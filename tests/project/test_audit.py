"""A short, seeded version of scripts/audit.py."""

import numpy as np
import pytest

from experiments import audit, audit_budget, audit_comparators, audit_floors
from experiments.problems import PROBLEMS, TRAPS
from helpers import assert_mean


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_exact_values_are_right(name):
    import safe_rl as srl

    problem = PROBLEMS[name]
    data = srl.collect(
        problem.domain.vectorised(2000, None), problem.candidate, 20_000, seed=0, spec=problem.spec
    )
    assert_mean(data.returns, problem.value(problem.candidate))


@pytest.mark.parametrize("name", PROBLEMS)
def test_exact_methods_keep_their_error_rate(name):
    methods = list(audit.EXACT)
    for group, trials in ((methods[:3], 100), (methods[3:], 20)):
        passes = np.nansum(audit.gate_trials(name, group, range(trials))[..., 0], axis=0)
        assert audit.within_delta(passes.max(), trials)


@pytest.mark.parametrize("name", TRAPS)
@pytest.mark.parametrize(
    ("procedure", "trials"), [("improve, gradient", 80), ("Daedalus, each iteration", 16)]
)
def test_whole_procedures_keep_their_error_rate(name, procedure, trials):
    assert audit.within_delta(*audit.whole_trials(name, procedure, range(trials)))


def test_the_default_is_as_tight_as_npdis_where_the_log_lacks_an_action():
    trials = audit.gate_trials("missing support", ["auto, Gaffke", "NPDIS, Gaffke"], range(40))
    default, plain = np.median(trials[..., 1], axis=0)
    assert default < 1.15 * plain


def test_the_audit_can_fail():
    assert not audit.within_delta(*audit.whole_trials("all arms equal", "leaky", range(30)))
    passes = audit.gate_trials("rare large loss", ["WIS, BCa"], range(50))[:, 0, 0]
    assert not audit.within_delta(passes.sum(), 50)


def test_an_agent_that_sets_its_own_range_floor_and_sizes_keeps_its_error_rate():
    sound, *_, lax = audit_floors.AGENTS
    for agent, held in ((sound, True), (lax, False)):
        tests, _, false, *_ = audit_floors.floor_trials("all arms equal", agent, range(4))
        assert audit.within_delta(false, tests) == held


def test_a_learner_just_below_its_floor_is_rarely_promoted():
    for delta, held in ((0.05, True), (0.9, False)):
        runs = [audit_budget.promotions(8, delta, seed, 2000) for seed in range(8)]
        tests, passes = np.sum(runs, axis=0)
        assert tests >= 8
        assert audit.within_delta(passes, tests) == held


@pytest.mark.filterwarnings("ignore:.*rounded")
@pytest.mark.parametrize("name", audit_comparators.CASES)
def test_comparisons_keep_their_error_rate(name):
    count = audit_comparators.false_passes(name, range(50))
    assert audit.within_delta(count, 50) == (name != audit_comparators.CONTROL)
