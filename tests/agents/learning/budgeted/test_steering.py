"""What the constraints add to the learner's reward, checked against values worked out on paper."""

import gymnasium as gym
import numpy as np
import pytest
from dials import UNIT, ScriptedTD3, dials, scripted
from gymnasium import spaces
from stable_baselines3 import A2C

import safe_rl as srl
from safe_rl.agents.learning.budgeted import steering
from safe_rl.agents.learning.budgeted.accounts import accounts_of

# The learner aims at a cost of 2.
COST = srl.Constraint("cost", at_most=6, limits=(0, 100))
ACCOUNTS = accounts_of([COST], UNIT)


class Treadmill(gym.Env):
    """Each step earns 1, and costs 1 if the action is positive. Episodes last 10 or 20 steps."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Box(-1, 1, (1,))
    length = 20

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.length = 30 - self.length
        self.steps = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        info = {"cost": float(action[0] > 0)}
        return np.ones(1, np.float32), 1.0, self.steps == self.length, False, info


def refund(returns, costs, lengths):
    outcomes = np.column_stack([returns, np.negative(costs)])
    return steering.refund_a_step(ACCOUNTS, [3.0], outcomes, np.array(lengths))


@pytest.mark.parametrize(
    ("cost", "return_span", "expected"),
    [
        (8, 500, 1.1),
        (100, 500, 1.4),  # an outlier counts as four steps
        (0, 1500, 0.9),
        (2, 10**6, 1.0),  # a record return does not raise the charge
        (0, 10**6, 0.0),
    ],
)
def test_a_multiplier_moves_by_how_far_the_cost_missed_the_aim(cost, return_span, expected):
    after = steering.multiplier_after(ACCOUNTS[0], 1.0, -cost, pace=1, return_span=return_span)
    assert after == pytest.approx(expected)


def test_the_charge_beyond_the_aim_is_paid_back_over_the_steps():
    assert refund([10, 30], costs=[8, 16], lengths=[10, 30]) == pytest.approx(3 * (12 - 2) / 20)


@pytest.mark.parametrize(
    ("returns", "costs", "lengths"),
    [
        pytest.param([10, 30], [1, 2], [10, 30], id="the aim is met"),
        pytest.param([-10, -30], [8, 16], [10, 30], id="each step is a loss"),
        pytest.param([0.1] * 3, [8, 9, 16], [10, 11, 31], id="only the goal earns"),
        pytest.param([10, 30], [8, 16], [20, 20], id="no episode ends early"),
    ],
)
def test_nothing_is_paid_back_where_it_could_only_teach_dawdling(returns, costs, lengths):
    assert refund(returns, costs, lengths) == 0


def test_a_step_earns_the_learner_more_than_giving_up_although_its_charge_is_higher():
    model = scripted(Treadmill(), 0.1, lambda _: 0.9, ScriptedTD3)
    agent = srl.SafeLearner(model, 0.0, constraints=[COST], constraint_budgets=[10**4], seed=0)
    episodes = agent.learn(3000).episodes
    [multiplier] = agent._referee.state.multipliers
    rewards = model.replay_buffer.rewards[2900:2950, 0]
    assert multiplier > 1
    assert rewards.mean() == pytest.approx(1 - multiplier * 2 / 15, abs=0.01)
    assert (episodes["return"] == episodes["steps"]).all()


@pytest.mark.parametrize(("horizon", "pace"), [(2, 1), (10, 0.2), (500, 0.1)])
def test_episodes_far_short_of_the_horizon_move_the_multiplier_less(horizon, pace):
    env, _ = dials()
    model = A2C("MlpPolicy", env, n_steps=400, seed=0)
    limit = srl.Constraint("return", at_most=0.01, limits=(0, 1))  # nearly all miss it by far
    spec = srl.ReturnSpec(horizon, return_range=(0, 1))
    agent = srl.SafeLearner(model, 0.0, constraints=[limit], spec=spec, seed=0)
    with pytest.warns(UserWarning, match="nothing is promised for it"):
        played = (agent.learn(400).episodes["actor"] == "learner").sum()
    [multiplier] = agent._referee.state.multipliers
    assert multiplier == pytest.approx(played * pace * 4 * 0.02, rel=0.1)


def test_the_multiplier_charges_the_learner_for_its_cost_and_not_the_ledger():
    env, _ = dials()
    model = scripted(env, 0.7, lambda _: 0.84, ScriptedTD3)
    limit = srl.Constraint("cost", at_most=0.5, limits=(0, 2))
    agent = srl.SafeLearner(model, 0.2, constraints=[limit], spec=UNIT, seed=0).learn(200)
    assert agent.episodes["return"].iloc[-1] == pytest.approx(0.84, abs=1e-3)
    last = model.replay_buffer.rewards[model.replay_buffer.pos - 1, 0]
    assert 0.3 < last < 0.7
