"""`certify`: one bound on the policy that an agent runs."""

import pytest
from scipy import stats
from test_going_back import World, coin

import safe_rl as srl
from helpers import SIMPLE

pytestmark = pytest.mark.filterwarnings("ignore:The agent has stalled")


def test_on_successes_and_failures_it_is_the_clopper_pearson_bound():
    world = World(slow=0, fast=1, noise=0)
    agent = srl.Daedalus(coin(0.3), world, 0.1, 0.01, spec=srl.ReturnSpec(1, (0, 1)), seed=0)
    bound = agent.certify(episodes=200)
    successes = round(bound.estimate * 200)
    assert (bound.exact, bound.delta, bound.episodes) == (True, 0.01, 200)
    assert bound.lower == pytest.approx(stats.beta.ppf(0.01, successes, 201 - successes))


def test_every_call_runs_new_episodes_also_after_a_load():
    world = World()
    agent = srl.Daedalus(coin(0.5), world, 0.9, spec="auto", seed=0).learn(1)
    estimates = [agent.certify(20).estimate, agent.certify(20).estimate]
    agent.save("agent.zip")
    estimates.append(srl.Daedalus.load("agent.zip", world).certify(20).estimate)
    assert len(set(estimates)) == 3


def test_it_does_not_change_the_course_of_learning():
    plain, asked = (srl.Daedalus("baseline", SIMPLE, -9.12, seed=0).learn(1) for _ in range(2))
    asked.certify()
    stories = [[r.to_dict() for r in agent.learn(1).learn(1).history] for agent in (plain, asked)]
    assert stories[0] == stories[1]


def test_a_loss_counts_in_full_and_is_remembered():
    world = World()
    agent = srl.Daedalus(coin(0.5), world, 0.9, spec="auto", seed=0).learn(1)
    clean = agent.certify()
    assert (clean.conditional, clean.exact, clean.lower > 1) == (True, False, True)
    world.crash_chance = 0.1
    assert agent.certify().lower < -5
    world.crash_chance = 0
    assert agent.spec.low <= -200
    assert agent.certify().lower < 0


def test_a_worst_return_makes_it_exact_and_is_saved_with_the_probe():
    agent = srl.Daedalus(coin(0.5), World(), 0.9, spec="auto", worst_return=-5, probe=False, seed=0)
    agent.save("agent.zip")
    loaded = srl.Daedalus.load("agent.zip", World())
    bound = loaded.certify()
    assert (bound.exact, bound.clipping.low, loaded.settings.probe) == (True, -5, False)
    assert 0.8 < bound.lower < 1.25
    with pytest.raises(ValueError, match="worst_return"):
        srl.Daedalus.load("agent.zip", World(crash_chance=0.5)).learn(1)


def test_bad_calls_are_named():
    agent = srl.Daedalus("baseline", SIMPLE, seed=0)
    with pytest.raises(ValueError, match="episodes"):
        agent.certify(episodes=1)
    agent.save("agent.zip")
    with pytest.raises(ValueError, match="no env"):
        srl.Daedalus.load("agent.zip").certify()
