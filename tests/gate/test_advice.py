"""What a decision says: its reason, its estimates and its advice."""

import re

import numpy as np
import pandas as pd

import safe_rl as srl
from experiments.faults_gate import COIN, clicks
from helpers import SIMPLE, baseline_log
from safe_rl.envs import exact_value
from safe_rl.envs.gridworld import towards_goal
from safe_rl.gate import Rung

BASELINE, DATA = srl.baseline_policy(SIMPLE), baseline_log(600)


def bandit(seed, n, rates, **more):
    log = clicks(np.random.default_rng(seed), n, rates).assign(**more)
    return srl.read_episodes(log, spec=COIN)


def test_looks_worse_needs_an_upper_bound_below_the_threshold():
    def reasons(rho_minus, n, rates):
        return [
            srl.SafetyGate(rho_minus).test("new", bandit(s, n, rates)).reason for s in range(40)
        ]

    assert set(reasons(0.003, 400, (0, 0))) == {"too_little_evidence"}
    assert reasons(0.01, 300, (0.01, 0.01)).count("looks_worse") <= 2
    assert reasons(0.5, 300, (0.5, 0.5)).count("looks_worse") <= 4
    assert set(reasons(0.03, 3000, (0.01, 0.01))) == {"looks_worse"}


def test_auto_keeps_its_power_on_rare_rewards():
    candidate, every = srl.TabularPolicy.from_probs([[0.1, 0.9]]), {"obs": 0}
    every |= {"action_prob_0": 0.5, "action_prob_1": 0.5}
    logs = [bandit(seed, 5000, (0.001, 0.01), **every) for seed in range(25)]
    ours, plain = (
        sum(srl.SafetyGate(0.004, estimator=name).test(candidate, log).passed for log in logs)
        for name in ("auto", "npdis")
    )
    assert ours >= plain - 2 >= 18


def test_printed_estimates_are_possible_and_agree_with_the_bound():
    env = "CliffWalking-v1"
    start = srl.baseline_policy(env)
    data, low = srl.collect(env, start, 30, seed=0), srl.ReturnSpec.for_env(env).low
    wild = 0
    for seed in range(20):
        step = np.random.default_rng(seed).normal(0, 0.1, start.n_parameters)
        bound = srl.hcope(start.moved(step), data, estimator="is")
        printed = float(re.search(r"estimate (\S+),", str(bound))[1])
        assert low <= bound.lower <= printed + 1 <= 1
        wild += bound.estimate > 0
    assert wild


def test_after_a_ladder_the_picked_policy_has_a_bound_of_its_own():
    rungs = [Rung(towards_goal(share), "npdis") for share in (0.8, 0.85, 0.5, 0.9)]
    decision = srl.SafetyGate(-9.12).examine(rungs, DATA)[0]
    expected = srl.hcope(rungs[1].policy, DATA, 0.05 / 4, estimator="npdis").lower
    assert decision.own_lower == expected < exact_value(SIMPLE, decision.policy)
    assert f"separate claim at that confidence, it is at least {expected:.5g}" in str(decision)
    assert "against" not in str(decision)


def test_a_loose_range_is_named_only_when_it_is_the_cause():
    def advice(spec, rho_minus):
        data = srl.collect(SIMPLE, BASELINE, 100, seed=0, spec=spec)
        return srl.SafetyGate(rho_minus).test(BASELINE, data).advice

    assert "loose range is the cause" in advice(srl.ReturnSpec(10, (-100, 100)), -9.6)
    assert "loose" not in advice(srl.ReturnSpec(10, (-100, 100)), -5)
    assert "loose" not in advice(None, -9.15)


def test_advice_is_never_what_was_just_done():
    logger = srl.TabularPolicy.from_probs(np.tile([0, 0, 0.5, 0.5], (16, 1)))
    data = srl.collect(SIMPLE, logger, 300, seed=0)
    plain, blended = (
        srl.SafeDeployment(logger, None, -7).propose(towards_goal(0.9), data=data, blend=blend)
        for blend in (False, True)
    )
    searched = srl.improve(towards_goal(0.9), data, -7)
    assert {d.reason for d in (plain, blended, searched)} == {"not_covered"}
    assert ["blend" in d.advice for d in (plain, blended, searched)] == [True, False, False]
    assert f"weight is {blended.weight:g}" in str(blended)


def test_a_refusal_names_the_declaration_that_would_tighten_the_bound():
    action = np.arange(1000) % 2
    reward = np.random.default_rng(0).random(1000) < 0.9 + 0.01 * action
    log = pd.DataFrame({"action": action, "action_prob": 0.5, "new": action, "reward": reward})

    def advice(**declared):
        data = srl.read_episodes(log, spec=srl.ReturnSpec(1, (0, 1)), behavior="coin", **declared)
        return srl.SafetyGate("incumbent").test("new", data).advice

    assert "action_labels=[0, 1]" in advice()
    assert "too little evidence" in advice(action_labels=[0, 1])
    assert "action_labels" not in advice(action_labels=[0, 1])
