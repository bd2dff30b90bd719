"""The on-policy test, driven with plain arrays and no env."""

import numpy as np

import safe_rl as srl
from safe_rl.gate.sequential import OnPolicyTest
from safe_rl.gate.tracks import CANDIDATE, INCUMBENT

POLICY = srl.TabularPolicy.from_probs([[0.5, 0.5]])
MEASURED = srl.ReturnSpec(1, seen=(0, 1))


def after_best_outcomes(gate, plan, episodes, **options):
    delta = gate.spend(POLICY)
    test = OnPolicyTest.start(plan, MEASURED, delta=delta, max_episodes=999, paired=True, **options)
    return test.update({CANDIDATE: np.ones((episodes, 1))})


def test_a_measured_range_waits_for_the_least_episodes():
    gate = srl.SafetyGate(0.0, bound="betting")
    assert not after_best_outcomes(gate, gate.plan(), 100).is_settled
    assert after_best_outcomes(gate, gate.plan(), 300).is_settled
    assert after_best_outcomes(gate, gate.plan(), 100, least_episodes=0).is_settled


def test_the_verdict_is_on_the_threshold_of_the_plan():
    gate = srl.SafetyGate(0.0, bound="betting")
    test = after_best_outcomes(gate, gate.plan().with_threshold(0.5), 300)
    decision = test.conclude(gate, POLICY)
    assert (decision.passed, decision.threshold, gate.threshold) == (True, 0.5, 0.0)


def test_a_cancelled_test_is_a_refusal_in_the_callers_words():
    gate = srl.SafetyGate(0.0, bound="betting")
    test = after_best_outcomes(gate, gate.plan(), 300)
    decision = test.conclude(gate, POLICY, cancelled=True, remedy="The budget ran out.")
    assert (decision.passed, decision.remedy) == (False, "The budget ran out.")
    assert decision.advice == "The budget ran out."


def test_a_test_that_is_cancelled_short_of_its_threshold_also_lacks_evidence():
    gate = srl.SafetyGate(0.9, bound="betting")
    test = after_best_outcomes(gate, gate.plan(), 3)
    decision = test.conclude(gate, POLICY, cancelled=True, remedy="The budget ran out.")
    assert decision.advice.startswith("There is too little evidence")


def test_a_cancelled_test_deploys_no_step_towards_a_limit():
    limit = srl.Constraint("cost", at_most=0.1, limits=(0, 1))
    gate = srl.SafetyGate(0.2, constraints=[limit], bound="betting")
    spec = srl.ReturnSpec(1, (0, 1))
    outcomes = {CANDIDATE: np.ones((50, 2)), INCUMBENT: np.zeros((50, 2))}

    def verdict(cancelled):
        plan = gate.plan().eased([1])
        test = OnPolicyTest.start(plan, spec, delta=gate.spend(), max_episodes=99, paired=True)
        return test.update(outcomes).conclude(gate, POLICY, cancelled=cancelled)

    assert verdict(cancelled=False).reason == "closer_to_limit"
    assert not verdict(cancelled=True).deployed
