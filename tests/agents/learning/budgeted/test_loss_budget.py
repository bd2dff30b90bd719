"""The promise of the loss budget, checked against what the env itself saw."""

import numpy as np
import pytest
from dials import UNIT, Dial, ScriptedA2C, ScriptedTD3, dials, scripted, worst_overdraft
from stable_baselines3.common.vec_env import DummyVecEnv

import safe_rl as srl
from safe_rl.agents.learning.budgeted.ledger import LEARNER, Episode, Ledger, Terms

COST = srl.Constraint("cost", at_most=0.5, limits=(0, 2))


def terms(floor=0.75, budget=2.0):
    return Terms(floors=np.array([floor]), budgets=np.array([budget]), worst=np.zeros(1))


def test_the_debt_follows_start_order_and_counts_running_episodes_as_the_worst():
    ledger = Ledger(accounts=1)
    first, second = (Episode(LEARNER, None, terms()) for _ in range(2))
    ledger.unsettled.extend([first, second])
    assert not ledger.can_afford(terms())  # 3 × 0.75 is over 2
    second.outcomes = np.array([1.0])
    assert ledger.settle_next() is None
    assert ledger.can_afford(terms())  # 0.75 − 0.25 + 0.75
    assert not ledger.can_afford(terms(budget=1.2))
    first.outcomes = np.array([1.0])  # a surplus with no debt to pay is not saved up
    assert [ledger.settle_next(), ledger.settle_next()] == [first, second]
    assert not ledger.can_afford(terms(budget=0.7))


@pytest.mark.parametrize("kind", [ScriptedA2C, ScriptedTD3])
@pytest.mark.parametrize(("n_envs", "budget"), [(1, 0.8), (8, 6.0), (8, None)])
def test_no_hostile_learner_overdraws(kind, n_envs, budget):
    rng = np.random.default_rng(n_envs)
    env, log = dials(n_envs, lengths=(1, 12))

    def hostile(model):  # it behaves for long enough to be trusted, and then crashes
        return rng.choice([0, 0, 0.3, 1]) if rng.random() < 0.3 else None

    model = scripted(env, 0.9, hostile, kind)
    agent = srl.SafeLearner(model, 0.7, loss_budget=budget, spec=UNIT, seed=0).learn(2000)
    episodes = agent.episodes
    returns = np.array([each["return"] for each in log if each["return"] is not None])
    np.testing.assert_allclose(episodes["return"], returns, atol=1e-6)
    assert worst_overdraft(episodes, returns) <= 1e-6
    assert (episodes["actor"][20:] == "certified").any()
    assert (returns[episodes["actor"] == "learner"] < 0.1).sum() > 3
    assert (returns[episodes["actor"] == "certified"] > 0.89).all()
    assert agent.num_timesteps == sum(len(each["actions"]) for each in log)


def test_the_balance_column_is_the_budget_less_the_running_debt():
    env, _ = dials(3, lengths=(1, 5))
    agent = srl.SafeLearner(scripted(env, 0.9, lambda _: 0.2), "initial", spec=UNIT).learn(600)
    debt = 0
    for _, row in agent.episodes.iterrows():
        debt = max(0, debt + row["floor"] - row["return"])
        assert row["balance"] == pytest.approx(row["budget"] - debt)
    assert row["floor"] == pytest.approx(0.81, abs=1e-3)
    assert row["budget"] == pytest.approx(5 * 0.9, abs=1e-3)


def test_a_loss_below_a_measured_range_is_charged_in_full_and_then_expected():
    class Cliff(Dial):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, -3.0 if 0 < reward < 0.3 else reward, *rest

    model = scripted(Cliff(), 0.9, lambda _: 0.1)
    episodes = srl.SafeLearner(model, 0.5, loss_budget=4, seed=0).learn(400).episodes
    crash, following = episodes.index[episodes["return"] == -3][:2]
    assert episodes["worst_return"][crash] > -0.1
    assert episodes["balance"][crash] == pytest.approx(4 - 3.5, abs=1e-3)
    assert episodes["worst_return"][following] < -3
    assert episodes["balance"][following - 1] >= 0.5 - episodes["worst_return"][following]


def test_only_a_pass_lifts_the_floor_and_changes_the_policy():
    env, _ = dials()
    model = scripted(env, 0.3, lambda model: min(0.3 + model.num_timesteps / 2500, 0.9))
    agent = srl.SafeLearner(model, spec=UNIT, seed=0).learn(4000)
    episodes = agent.episodes
    passes = [record for record in agent.history if record.decision.passed]
    lifts = np.flatnonzero(np.diff(episodes["floor"])) + 1
    assert len(lifts) > 1
    assert set(lifts) <= {record.episodes for record in passes}
    assert (np.diff(episodes["floor"]) >= 0).all()
    assert 0.7 < episodes["floor"].iloc[-1] <= 0.81
    assert agent.policy.fingerprint == passes[-1].decision.candidate
    assert agent.gate.delta_spent == pytest.approx(0.05 * agent.gate.tests)
    assert episodes["steps"][episodes["actor"] == "learner"].sum() > 2 / 3 * 4000
    assert agent.certify(50).lower == pytest.approx(0.9 * 0.05 ** (1 / 50), abs=0.01)


def test_a_policy_that_clears_the_floor_but_looks_worse_is_not_promoted():
    env, _ = dials()
    model = scripted(env, 0.9, lambda _: 0.6)
    agent = srl.SafeLearner(model, 0.2, spec=UNIT, seed=0)
    start = agent.policy
    agent.learn(1000)
    assert agent.policy is start


def test_a_learner_that_keeps_emptying_the_balance_is_restarted():
    env, _ = dials()
    crashes = iter([0.0])
    model = scripted(env, 0.9, lambda _: next(crashes, None))
    episodes = srl.SafeLearner(model, 0.8, spec=UNIT, seed=0).learn(600).episodes
    learner = episodes["return"][episodes["actor"] == "learner"]
    assert (learner < 0.1).any()
    assert (learner.iloc[-100:] > 0.89).all()


def test_it_stops_when_no_certified_policy_can_refill_the_balance():
    env, _ = dials()
    agent = srl.SafeLearner(scripted(env, 0.3, lambda _: None), 0.8, spec=UNIT, seed=0)
    with pytest.raises(ValueError, match=r"no certified policy can refill.* averaged 0\.3"):
        agent.learn(2000)
    assert agent.num_timesteps < 200


def test_it_goes_back_when_the_certified_policy_falls_short():
    env, _ = dials()
    model = scripted(env, 0.8, lambda _: 0.95)
    agent = srl.SafeLearner(model, 0.6, spec=UNIT, seed=0)
    start = agent.policy
    assert agent.learn(600).policy is not start
    env.envs[0].breaks_above = 0.9
    agent.learn(200)
    assert any(record.went_back for record in agent.history)
    assert agent.policy is start


def test_a_cost_has_a_budget_of_its_own():
    env, _ = dials(4, lengths=(1, 6))
    model = scripted(env, 0.7, lambda _: 1.0)
    agent = srl.SafeLearner(model, 0.2, constraints=[COST], constraint_budgets=[7], spec=UNIT)
    episodes = agent.learn(3000).episodes
    as_return = episodes.assign(floor=-0.5, budget=episodes["cost_budget"])
    assert -6 < worst_overdraft(as_return, -episodes["cost"].to_numpy()) <= 1e-6
    assert episodes["cost"].max() == pytest.approx(2, abs=0.01)
    assert episodes["cost"].mean() < 0.55
    assert not agent.within_limits


def test_nothing_is_promised_for_a_limit_that_the_start_breaks_until_a_pass():
    env, _ = dials()
    model = scripted(env, 1.0, lambda _: 0.7)
    agent = srl.SafeLearner(model, 0.2, constraints=[COST], spec=UNIT, seed=0)
    with pytest.warns(UserWarning, match="nothing is promised for it"):
        episodes = agent.learn(1000).episodes
    assert np.isinf(episodes["cost_budget"][10])
    assert episodes["cost_budget"].iloc[-1] == 6
    assert agent.within_limits


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rho_minus": 0.7, "loss_budget": 0.5}, "too small for one episode"),
        ({"loss_budget": "lots"}, "pass a positive number"),
        ({"loss_budget": -1}, "pass a positive number"),
        ({"rho_minus": "incumbent"}, "needs a number to pay against"),
        ({"rho_minus": 0.5, "margin": 0.1}, "lower rho_minus"),
        ({"rho_minus": 2}, "unreachable"),
        ({"constraints": [COST], "constraint_budgets": [1]}, "budget for cost is 1"),
        ({"constraints": [COST], "constraint_budgets": [3, 3]}, "one budget for each"),
    ],
)
def test_bad_settings_are_refused_before_any_step(options, message):
    env, log = dials()
    with pytest.raises(ValueError, match=message):
        srl.SafeLearner(scripted(env, 0.9, lambda _: None), spec=UNIT, **options)
    assert not log


def test_a_budget_too_small_for_the_episodes_in_flight_is_named():
    env, _ = dials(8, lengths=(5, 6))
    agent = srl.SafeLearner(scripted(env, 0.72, lambda _: None), 0.7, loss_budget=1, spec=UNIT)
    with pytest.raises(ValueError, match="the 8 episodes that run at once"):
        agent.learn(20_000)


def test_a_range_that_returns_are_clipped_to_does_not_hide_the_worst_return():
    class Cliff(Dial):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, -50.0 if 0 < reward < 0.3 else reward, *rest

    spec = srl.ReturnSpec(50, return_range=(0, 1), clip=True)
    agent = srl.SafeLearner(scripted(Cliff(), 0.9, lambda _: 0.1), 0.5, spec=spec).learn(600)
    episodes = agent.episodes
    assert (episodes["return"] == -50).sum() > 1
    assert (episodes["balance"][episodes["actor"] == "learner"] < 0).sum() == 1
    assert "only measured" in agent.summary()


def test_one_unlucky_episode_of_the_start_does_not_suspend_a_budget():
    class Unlucky(Dial):
        def step(self, action):
            *rest, info = super().step(action)
            return *rest, {"cost": 1.0} if len(self.log) == 1 else info

    limit = srl.Constraint("cost", at_most=0.2, limits=(0, 2))
    model = scripted(Unlucky(), 0.7, lambda _: 1.0)
    episodes = srl.SafeLearner(model, 0.2, constraints=[limit], spec=UNIT).learn(600).episodes
    assert episodes["cost"][:5].mean() > 0.2
    assert episodes["cost"].mean() < 0.23


def test_a_first_floor_from_lucky_episodes_is_measured_again():
    class Lucky(Dial):
        def step(self, action):
            observation, reward, done, truncated, info = super().step(action)
            return (
                observation,
                float(truncated) if len(self.log) <= 5 else reward,
                done,
                truncated,
                info,
            )

    model = scripted(Lucky(coin=True), 0.7, lambda _: None)
    agent = srl.SafeLearner(model, spec=UNIT, seed=0).learn(600)
    assert agent.history[0].floor_reset
    assert agent.episodes["floor"][0] == pytest.approx(0.9)
    assert agent.gate.threshold < 0.7


class OwnNoise(Dial):
    """Every copy would replay the same coins, at every reset if it `reseeds`."""

    def __init__(self, reseeds):
        super().__init__()
        self.rng = np.random.default_rng(0)
        self.reseeds = reseeds

    def reset(self, **options):
        if self.reseeds:
            self.rng = np.random.default_rng(0)
        return super().reset(**options)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward * self.rng.random(), *rest


def test_copies_that_share_their_noise_get_streams_of_their_own():
    env = DummyVecEnv([lambda: OwnNoise(reseeds=False)] * 8)
    episodes = srl.SafeLearner(scripted(env, 0.9, lambda _: None), spec=UNIT).learn(16).episodes
    assert episodes["return"][:5].nunique() == 5


def test_an_env_that_reseeds_itself_is_refused_before_any_test():
    agent = srl.SafeLearner(scripted(OwnNoise(reseeds=True), 0.3, lambda _: 0.9), spec=UNIT)
    with pytest.raises(ValueError, match="reseeds itself"):
        agent.learn(1000)
    assert agent.gate.tests == 0


def test_a_test_runs_on_through_short_calls_that_callbacks_stop():
    env, _ = dials(4, lengths=(1, 9))
    agent = srl.SafeLearner(scripted(env, 0.3, lambda _: 0.9, ScriptedTD3), spec=UNIT, seed=3)
    for _ in range(60):
        agent.learn(40, callback=lambda variables, _: variables["self"].num_timesteps < 20)
    assert any(record.decision.passed for record in agent.history)
    assert agent.gate.tests == len(agent.history)
