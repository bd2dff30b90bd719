"""An agent leaves a policy that its own episodes show to fall short."""

import dataclasses
import json

import gymnasium as gym
import numpy as np
import pytest

import safe_rl as srl
from safe_rl.agents.learning import lineage, setbacks
from safe_rl.gate.floors import Tally

pytestmark = pytest.mark.filterwarnings("ignore:The agent has stalled")
QUICK = {"n_steps": 32, "n_epochs": 2, "learning_rate": 0.01}
MEASURED = [{"rho_minus": floor, "margin": "10%"} for floor in ("best", "initial")]


@dataclasses.dataclass
class World:
    """What a press pays on its slow and its fast setting. Every copy of the env follows it."""

    slow: float = 1.0
    fast: float = 1.5
    noise: float = 0.3
    crash_chance: float = 0.0
    spark_chance: float = 0.0

    def __call__(self):
        return gym.wrappers.TimeLimit(Press(self), 1)


class Press(gym.Env):
    observation_space = gym.spaces.Discrete(1)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, world):
        self.world = world

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        world = self.world
        reward = self.np_random.normal(world.fast if action else world.slow, world.noise)
        if action and self.np_random.random() < world.crash_chance:
            reward = -200.0
        sparks = bool(action and self.np_random.random() < world.spark_chance)
        return 0, reward, True, False, {"sparks": float(sparks)}


def coin(fast):
    return srl.TabularPolicy.from_probs([[1 - fast, fast]])


def fast_share(policy):
    return float(np.exp(policy.log_prob(np.array([0]), np.array([1]))).item())


def trained(world, **options):
    options = {"rho_minus": 0.9, "spec": "auto", "seed": 1} | options
    agent = srl.Daedalus(coin(0.5), world, **options).learn(total_episodes=400)
    assert fast_share(agent.policy) > 0.9
    assert not any(record.went_back or record.floor_reset for record in agent.history)
    return agent


@pytest.mark.parametrize("floor", [{}, {"rho_minus": "incumbent"}, *MEASURED], ids=str)
def test_it_goes_back_at_once_and_says_so(floor):
    world = World()
    agent = trained(world, **floor)
    spent = agent.gate.delta_spent
    world.fast = -10.0
    record = agent.learn(1).history[-1]
    assert agent.policy.fingerprint == record.fingerprint == coin(0.5).fingerprint
    assert (record.went_back, record.decision.tested) == (True, False)
    assert agent.gate.delta_spent == spent
    assert agent.spec.low < -10
    assert "WENT BACK" in str(record)
    assert "went back once" in agent.summary()
    assert json.loads(json.dumps(record.to_dict()))["went_back"]


@pytest.mark.parametrize("floor", MEASURED, ids=str)
def test_a_floor_of_a_world_that_is_gone_is_measured_again(floor):
    world = World()
    agent = trained(world, **floor)
    world.fast = -10.0
    agent.learn(1).save("agent.zip")
    loaded = srl.Daedalus.load("agent.zip", world)
    record = agent.learn(1).history[-1]
    assert record.floor_reset
    assert record.decision.threshold < -4.5  # the start's mean in the new world
    assert "measured again once" in agent.summary()
    assert fast_share(agent.learn(total_episodes=300).policy) < 0.05
    loaded.learn(total_episodes=400)
    assert [r.to_dict() for r in loaded.history] == [r.to_dict() for r in agent.history]


def with_lineage(agent, shares, floor):
    """Put an agent where passes of these policies, each on 65 episodes, would have left it."""
    tenures = [dataclasses.replace(agent._progress.lineage[0], returns=Tally(0, 100, 1.0, 1.0))]
    for depth, share in enumerate(shares, 1):
        returns = Tally(0, 100, 1.2, 1.0) if depth < len(shares) else Tally()
        tenures.append(lineage.Tenure(coin(share), depth, floor, 65, True, returns))
    agent._progress = dataclasses.replace(agent._progress, lineage=tuple(tenures))
    return agent


def test_it_stops_at_the_latest_policy_that_is_not_contradicted():
    # A share p of the fast setting is worth 1 − 5p, which is below 0 from p = 0.2.
    spec = srl.ReturnSpec(1, (-4, 1))
    agent = srl.Daedalus(coin(0.01), World(fast=-4, noise=0), 0.0, spec=spec, seed=0)
    with_lineage(agent, [0.05, 0.1, 0.4, 0.7, 0.9], floor=0.0).learn(1)
    assert fast_share(agent.policy) == pytest.approx(0.1)
    with pytest.raises(ValueError, match="fitted on"):  # the failing episodes picked it
        srl.SafetyGate(-1).test(agent.policy, agent._progress.train)
    assert len(agent._progress.train) == 100


def test_best_stands_where_only_the_policy_was_wrong():
    spec = srl.ReturnSpec(1, (-4, 1))
    world = World(fast=-4, noise=0)
    agent = srl.Daedalus(coin(0.01), world, "best", margin=0.5, spec=spec, seed=0).learn(1)
    floor = agent.gate.threshold
    history = with_lineage(agent, [0.02, 0.9], floor).learn(1).learn(1).history
    assert [r.went_back for r in history] == [False, True, False]
    assert not any(r.floor_reset for r in history)
    assert agent.gate.threshold >= floor


@pytest.mark.parametrize(("test_size", "iterations"), [(65, 1), (250, 3)])
def test_a_mean_counts_once_it_is_of_a_tests_worth(test_size, iterations):
    # The returns are 0.99 and the range reaches 100, so no upper bound shows anything.
    spec = srl.ReturnSpec(1, (0, 100))
    agent = srl.Daedalus(coin(0.5), World(0.99, 0.99, noise=0), 1.0, spec=spec, seed=0)
    progress = with_lineage(agent, [0.9], floor=1.0)._progress
    progress = progress.with_running(dataclasses.replace(progress.running, test_size=test_size))
    floor = dataclasses.replace(progress.floor, seen=(0.0, 100.0))
    agent._progress = dataclasses.replace(progress, floor=floor)
    went_back = [record.went_back for record in agent.learn(total_episodes=400).history]
    assert went_back.index(True) + 1 == iterations


def test_an_upper_bound_needs_no_tests_worth():
    agent = srl.Daedalus(coin(0.5), World(fast=-4), 0.0, spec="auto", seed=0)
    progress = with_lineage(agent, [0.9], floor=0.0)._progress
    agent._progress = progress.with_running(dataclasses.replace(progress.running, test_size=5000))
    assert agent.learn(1).history[-1].went_back


def test_a_long_good_record_does_not_hide_a_change():
    world = World()
    agent = trained(world, rho_minus="incumbent").learn(total_episodes=1500)
    world.slow = world.fast = 0.7
    assert agent.learn(1).history[-1].went_back
    assert agent._progress.test is None


def test_safe_ppo_goes_back_at_its_first_crash():
    agent = srl.SafePPO("MlpPolicy", World(crash_chance=0.005), 0.9, seed=1, **QUICK)
    while agent.spec.low > -200:
        agent.learn(1)
    *_, before, last = agent.history
    assert last.went_back
    assert fast_share(last.policy) < fast_share(before.policy) - 0.3
    assert not any(record.decision.exact for record in agent.history if record.decision)
    assert "on the condition that no episode can return less" in agent.summary()
    for _ in range(10):
        agent.learn(total_episodes=agent._progress.missing)
        if "stalled" in agent.summary():
            break
    assert "fell short in its own episodes" in agent.summary()
    assert "margin" not in agent.summary()


def test_a_loss_that_the_user_chose_to_clip_sends_no_agent_back():
    spec = srl.ReturnSpec(1, return_range=(0, 3), clip=True)
    agent = trained(World(crash_chance=0.02), spec=spec)
    assert min(record.mean_return for record in agent.history[2:]) < 0


def test_a_broken_limit_sends_it_back():
    world = World()
    limit = srl.Constraint("sparks", statistic="chance", at_most=0.2)
    agent = trained(world, constraints=[limit])
    assert agent.within_limits
    world.spark_chance = 0.9
    record = agent.learn(1).history[-1]
    assert record.went_back
    assert "breaks the limit" in str(record)
    assert not agent.within_limits


def test_a_look_that_finds_nothing_changes_nothing(monkeypatch):
    def run():
        agent = srl.Daedalus(coin(0.5), World(), "best", margin="3%", spec="auto", seed=2)
        return [record.to_dict() for record in agent.learn(total_episodes=800).history]

    looking = run()
    monkeypatch.setattr(setbacks, "find", lambda *_: None)
    monkeypatch.setattr(setbacks, "observed", lambda progress, _: progress)
    assert run() == looking


def test_a_start_below_a_given_floor_keeps_its_waiting_episodes():
    agent = srl.Daedalus(coin(0.5), World(fast=1.0), 1.5, spec="auto", seed=0)
    assert len(agent.learn(total_episodes=300)._progress.test) == 3 * 65


@pytest.mark.parametrize("floor", MEASURED, ids=str)
def test_a_curriculum_sends_no_agent_back(floor):
    from stable_baselines3.common.callbacks import BaseCallback

    class Harder(BaseCallback):
        def _on_training_start(self):
            self.training_env.set_attr("world", World(slow=-2, fast=-1.5))

        def _on_step(self):
            return True

    spec = srl.ReturnSpec(1, (-5, 5))
    agent = srl.Daedalus(coin(0.5), lambda: Press(World()), spec=spec, seed=1, **floor)
    assert fast_share(agent.learn(total_episodes=600).policy) > 0.9
    *_, record, last = agent.learn(callback=Harder(), total_episodes=200).history
    assert (record.floor_reset, last.floor_reset) == (True, False)
    assert not any(each.went_back for each in agent.history)
    assert -2.5 < last.decision.threshold < -1.5
