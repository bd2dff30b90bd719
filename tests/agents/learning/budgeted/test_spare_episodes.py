"""A test of the learner may run on past its planned size, for the sake of a constraint."""

import numpy as np
import pytest
from dials import UNIT, dials, scripted

import safe_rl as srl
from safe_rl.agents.learning.budgeted.planning import Clock, TrialForecast, TrialPlan, plan_trial
from safe_rl.agents.learning.budgeted.trial import LearnerTrial
from safe_rl.agents.learning.budgeted.weights import Frozen

COST = srl.Constraint("cost", at_most=1, limits=(0, 10))
CANDIDATE = Frozen(srl.from_sb3(scripted(dials()[0], 0.5, None), deterministic=True), b"")


def run(returns, costs, plan, delta=0.05):
    """Return the verdict on a candidate with these outcomes, and how many episodes it took."""
    gate = srl.SafetyGate(plan.floor, delta=delta, constraints=[COST])
    trial = LearnerTrial(gate, CANDIDATE, plan, spec=UNIT, learner_level=1, level_to_match=0)
    for turn, outcomes in enumerate(np.column_stack([returns, -costs])):
        assert trial.wants_episodes
        trial.begun += 1
        if (decision := trial.add(outcomes, turn)) is not None:
            return decision, trial.begun
    raise AssertionError("the test never ended")


def rare_costs(size):
    """Return a cost of this size in every tenth episode, and none in the others."""
    return np.where(np.arange(200) % 10 == 9, size, 0.0)


def test_a_rare_cost_that_the_plan_missed_gets_the_spare_episodes():
    returns = np.full(200, 0.9)
    refusal, _ = run(returns, rare_costs(3), TrialPlan(0.5, 45))
    decision, episodes = run(returns, rare_costs(3), TrialPlan(0.5, 45, spare_episodes=45))
    assert not refusal.passed
    assert decision.passed
    assert 45 < episodes < 90


@pytest.mark.parametrize(
    ("value", "cost"),
    [
        pytest.param(0.9, 9, id="the cost is too near its limit"),
        pytest.param(0.51, 3, id="the return is too near its floor"),
    ],
)
def test_no_spare_episode_is_spent_on_what_is_out_of_reach(value, cost):
    plan = TrialPlan(0.5, 45, spare_episodes=45)
    decision, episodes = run(np.full(200, value), rare_costs(cost), plan)
    assert (decision.passed, episodes) == (False, 45)


def test_a_cost_just_over_its_limit_passes_at_most_delta_of_the_time():
    rng = np.random.default_rng(0)
    plan = TrialPlan(0.5, 20, spare_episodes=40)
    runs = [run(np.ones(60), 10.0 * (rng.random(60) < 0.101), plan, delta=0.2) for _ in range(100)]
    assert any(episodes > plan.episodes for _, episodes in runs)
    assert np.mean([decision.passed for decision, _ in runs]) <= 0.2


@pytest.mark.parametrize(("now", "in_tests"), [(300, 0), (800, 140), (800, 0)])
def test_the_spare_episodes_fit_into_the_call_and_the_share_for_tests(now, in_tests):
    forecast = TrialForecast(np.full((10, 1), 0.9), [UNIT], delta=0.025, episode_steps=1)
    clock = Clock(start=0, now=now, end=1000, in_tests=in_tests)
    floors = np.array([0.1])
    plan = plan_trial(forecast, clock, floors=floors, aim=0.89, least_gain=0.1, gain=1, n_envs=1)
    longest = plan.episodes + plan.spare_episodes
    assert plan.episodes < longest <= min(300 - in_tests, 1000 - now, 2 * plan.episodes)
