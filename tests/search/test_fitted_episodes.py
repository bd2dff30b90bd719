"""Every policy that a search finds knows each episode that it depends on."""

import pytest

import safe_rl as srl
from helpers import SIMPLE, baseline_log
from safe_rl import _random
from safe_rl.envs.gridworld import towards_goal
from safe_rl.gate import Rung
from safe_rl.search import SEARCHES
from safe_rl.search.base import Search
from safe_rl.search.proposal import Proposal

BASELINE, DATA = srl.baseline_policy(SIMPLE), baseline_log(500)


def assert_marked(policy, parts):
    for part in parts:
        with pytest.raises(ValueError, match="fitted on"):
            srl.SafetyGate(-10).test(policy, part)


def test_improve_and_blend_mark_both_sides_of_the_split():
    assert_marked(srl.improve(BASELINE, DATA, -9.12).policy, DATA.split(0.35))
    blended = srl.SafeDeployment(BASELINE).propose(towards_goal(0.9), data=DATA, blend=True)
    assert_marked(blended.policy, DATA.split(0.15))


def episodes_of(agent):
    """Each iteration's training and test episodes, collected again from its seed."""
    running = [BASELINE, *(record.policy for record in agent.history[:-1])]
    for index, policy in enumerate(running):
        seed = _random.derive(agent.settings.seed, "iteration", index)
        data = srl.collect(SIMPLE, policy, 100, seed=seed)
        yield from (data[:35], data[35:])


@pytest.mark.parametrize(
    ("kind", "options"),
    [(srl.Daedalus, {}), (srl.Daedalus, {"keep_test_set": True}), (srl.Daedalus2, {})],
)
def test_an_agents_policy_is_marked_with_all_that_led_to_it(kind, options):
    start = BASELINE.fitted((DATA.identities,))
    agent = kind(start, SIMPLE, -9.12, seed=0, **options).learn(total_episodes=300)
    assert agent.history[-1].decision.policy is agent.policy
    assert_marked(agent.policy, [DATA, *episodes_of(agent)])


def test_an_agent_cannot_test_on_episodes_that_a_search_has_seen(monkeypatch):
    from safe_rl.agents.learning.progress import Progress

    class Stay(Search):
        train_fraction = 0.35
        proposes_only_gains = True

        def propose(self, policy, train, upcoming, seed, n_jobs):
            return Proposal([Rung(BASELINE)], promising=True)

    honest = Progress.with_waiting
    monkeypatch.setitem(SEARCHES, "stay", Stay())
    monkeypatch.setattr(Progress, "with_waiting", lambda now, _, s: honest(now, now.train, s))
    with pytest.raises(ValueError, match="fitted on"):
        srl.Daedalus(BASELINE, SIMPLE, -9.5, search="stay").learn(total_episodes=100)
