"""`plan`, against the normal formula and against the gate itself."""

import numpy as np
import pytest

import safe_rl as srl
from experiments import sign_off, trial_logs
from experiments.trial_logs import always

Z_SUM_SQUARED = (1.6449 + 0.8416) ** 2


def test_a_large_trial_follows_the_normal_formula():
    two_arms = srl.plan(baseline=0.5, gain=0.002, actions=3, against="action")
    assert two_arms.episodes == pytest.approx(Z_SUM_SQUARED * 6 * 0.25 / 0.002**2, rel=0.01)
    options = {"baseline": 0.5, "gain": 0.001, "actions": 3, "against": "action", "margin": 0.001}
    few_differ = srl.plan(**options, disagreement=0.25, train_fraction=0.5)
    assert few_differ.episodes == pytest.approx(two_arms.episodes / 2, rel=0.01)


def test_units_do_not_matter_and_the_three_questions_agree():
    euros = {"spec": srl.ReturnSpec(1, (-100, 400)), "baseline": -25, "std": 50}
    size = srl.plan(**euros, gain=5, power=0.9).episodes
    assert size == pytest.approx(
        srl.plan(baseline=0.15, std=0.1, gain=0.01, power=0.9).episodes, 0.01
    )
    assert srl.plan(**euros, episodes=size, power=0.9).gain == pytest.approx(5, rel=0.03)
    assert srl.plan(**euros, episodes=size, gain=5).power == pytest.approx(0.9, abs=0.01)


@pytest.mark.parametrize("name", ["Rare, against an arm", "Common, against the randomiser"])
def test_a_planned_size_has_the_stated_power(name):
    _, power = sign_off.planned_power(name, range(100))
    assert power == pytest.approx(0.8, abs=0.1)


def test_a_pilot_gives_what_its_assumptions_do():
    pilot = trial_logs.arms([0.22, 0.2, 0.18], 30_000, seed=0)
    assumed = srl.plan(baseline=0.2, gain=0.01, actions=3, against="action").episodes
    assert srl.plan(pilot=pilot, gain=0.01, against="action").episodes == pytest.approx(
        assumed, 0.05
    )
    scored = {"pilot": pilot, "candidate": always(0, 3), "against": always(1, 3)}
    assert srl.plan(**scored, gain=0.01).episodes == pytest.approx(assumed, rel=0.07)
    assert srl.plan(**scored).gain == pytest.approx(0.02, abs=0.01)


def test_a_pilot_of_several_steps_predicts_the_gate():
    env = "SafeRL/SimpleGridworld-v0"
    start = srl.baseline_policy(env)
    candidate = srl.Mixture(start, srl.TabularPolicy.from_probs([[0.1, 0.4] * 2] * 16), 0.2)
    gain = srl.envs.exact_value(env, candidate) - srl.envs.exact_value(env, start)
    size = srl.plan(
        pilot=srl.collect(env, start, 4000, seed=0), candidate=candidate, gain=gain
    ).episodes
    logs = (srl.collect(env, start, size, seed=seed) for seed in range(1, 41))
    power = np.mean([srl.SafetyGate("incumbent").test(candidate, log).passed for log in logs])
    assert power == pytest.approx(0.8, abs=0.18)


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"gain": 0}, "no number of episodes"),
        ({"gain": -0.01}, "no number of episodes"),
        ({"gain": 0.9, "against": "action"}, "no candidate could gain"),
        ({"gain": 0.2}, "no candidate could gain"),
        ({"gain": 1e-9}, "would take over"),
        ({"episodes": 5}, "no gain that is possible"),
        ({}, "pass the gain"),
        ({"gain": 0.01, "episodes": 99, "power": 0.5}, "leave one"),
        ({"gain": 0.01, "power": 80}, "power is 80"),
        ({"gain": 0.01, "baseline": 15}, "baseline is 15"),
        ({"gain": 0.01, "actions": 1}, "actions is 1"),
        ({"gain": 0.01, "std": 2}, "at most 0.357"),
        ({"gain": 0.01, "against": "best"}, "against is"),
        ({"gain": 0.01, "spec": srl.ReturnSpec(5, (0, 1))}, "several steps"),
        ({"gain": 0.01, "candidate": "new"}, "pass pilot="),
    ],
)
def test_a_plan_that_makes_no_sense_is_refused(options, match):
    with pytest.raises(ValueError, match=match):
        srl.plan(**{"baseline": 0.15, **options})
