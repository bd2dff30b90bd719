"""The statistics of a staged rollout, and serving while policies change."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import safe_rl as srl
from experiments import audit_live
from experiments.audit import within_delta
from helpers import SIMPLE
from safe_rl.bounds import betting, lower_bound

COIN = srl.ReturnSpec(1, (0, 1))
DOWN, RIGHT = (srl.TabularPolicy.from_probs(np.eye(4)[[action] * 16]) for action in (1, 3))


def staged(rho_minus, seed=0, delta=0.05, **options):
    live = srl.SafeDeployment(DOWN, None, rho_minus, delta, spec=COIN, seed=seed)
    return live.stage(RIGHT, **options)


def test_each_bound_is_the_betting_bound_at_half_of_delta():
    trial = staged(0.6)
    while trial.record(trial.assign(), 1) == "running":
        pass
    for arm, returns in trial.returns.items():
        assert trial.lower_bounds[arm] == pytest.approx(lower_bound(returns, 0.025, "betting"))
    assert (trial.status, trial.decision.bound.delta) == ("promoted", 0.025)


@pytest.mark.parametrize("seed", range(5))
def test_a_tally_lowers_the_bound_and_only_a_little(seed):
    rng = np.random.default_rng(seed)
    x = np.append(rng.beta(*10 ** rng.uniform(-0.5, 2, 2), 3000), [0, 1])
    counts = betting.tally(x)
    assert (counts.sum(), counts @ betting.GRID) == pytest.approx((len(x), x.sum()))
    exact = betting.from_counts(x, np.ones(len(x)), 0.05)
    assert 0.995 * exact < betting.from_counts(betting.GRID, counts, 0.05) <= exact
    assert exact <= betting.betting(x, 0.05) + 1e-9


def test_the_share_spends_the_slack_and_keeps_to_its_cap():
    free, capped = staged(0.3), staged(0.3, max_share=0.1)
    arms = []
    for _ in range(200):
        if free.status == "running":
            old, new = free.lower_bounds.values()
            assert free.share == pytest.approx(max(old - 0.3, 0) / max(old - new, 1e-9))
            assignment = free.assign()
            free.record(assignment, 1 if assignment.arm == "incumbent" else 0.3)
        assignment = capped.assign()
        arms.append(assignment.arm)
        capped.record(assignment, 1 if assignment.arm == "incumbent" else 0.3)
    assert capped.share == 0.1 < free.share
    assert 8 <= arms.count("candidate") <= 32


def test_lost_episodes_count_as_the_worst_return():
    for forget in (lambda trial, lost: trial.abandon(lost), lambda trial, _: trial.abandon()):
        trial = staged(0.6)
        while trial.status == "running":
            assignment = trial.assign()
            if assignment.arm == "candidate":
                forget(trial, assignment)
            else:
                trial.record(assignment, 1)
        assert (trial.decision.reason, set(trial.returns["candidate"])) == ("looks_worse", {0})


def test_a_candidate_just_below_the_line_is_rarely_promoted():
    rng, promoted = np.random.default_rng(0), 0
    for seed in range(40):
        trial = staged(0.5001, seed, max_episodes=25)
        while trial.status == "running":
            assignment = trial.assign()
            trial.record(assignment, 1 if assignment.arm == "incumbent" else rng.integers(2))
        promoted += trial.status == "promoted"
    assert within_delta(promoted, 40)


def test_an_env_error_closes_its_episode_and_one_left_open_is_pointed_out():
    class Faulty(gym.Wrapper):
        broken = True

        def step(self, action):
            if self.broken:
                raise ConnectionError("the simulator is down")
            return super().step(action)

    env, spec = Faulty(gym.make(SIMPLE)), srl.ReturnSpec.for_env(SIMPLE)
    trial = srl.SafeDeployment(DOWN, env, -7, spec=spec).stage(RIGHT)
    with pytest.raises(ConnectionError):
        trial.run(5)
    assert (trial.unfinished, trial.returns["incumbent"]) == ([], [-10])
    env.broken = False
    trial.assign()
    with pytest.warns(UserWarning, match="has not been reported"):
        trial.run(1)
    without_env = staged(0.5)
    with pytest.raises(ValueError, match="no env"):
        without_env.run(1)
    assert without_env.returns == {"incumbent": [], "candidate": []}


@pytest.mark.parametrize("hands_state_back", [True, False])
def test_each_episode_keeps_the_policy_it_began_with(hands_state_back):
    live, state = srl.SafeDeployment(DOWN, SIMPLE, -10, seed=0), None

    def actions(*starts):
        nonlocal state
        chosen, after = live.predict(np.zeros(3, int), state, np.array(starts, dtype=bool))
        state = after if hands_state_back else None
        return chosen.tolist()

    assert actions(1, 1, 1) == [1, 1, 1]
    assert live.propose(RIGHT, 5)
    assert actions(0, 0, 0) == [1, 1, 1]
    assert actions(0, 1, 0) == actions(0, 0, 0) == [1, 3, 1]
    assert live.predict(np.zeros(3, int))[0].tolist() == [3, 3, 3]
    assert actions(1, 0, 0) == [3, 3, 1]
    live.rollback()
    assert actions(0, 1, 0) == [3, 1, 1]


def test_swaps_under_evaluate_policy_wait_for_the_episodes_end():
    live, seen = srl.SafeDeployment(DOWN, SIMPLE, -10, seed=0), {0: [[]], 1: [[]]}

    def watch(names, _):
        episodes = seen[names["i"]]
        episodes[-1].append(int(names["actions"][names["i"]]))
        if names["done"]:
            episodes.append([])
        if names["i"] == 0 and len(episodes[-1]) == 4:
            live.rollback() if live.policy is RIGHT else live.propose(RIGHT, 5)

    evaluate_policy(live, make_vec_env(SIMPLE, 2), 6, deterministic=False, callback=watch)
    assert [set(episode) for episode in seen[1][:3]] == [{1}, {3}, {1}]


def against_incumbent(margin=0.1, **options):
    live = srl.SafeDeployment(DOWN, None, margin=margin, spec=COIN, seed=0, **options)
    return live.stage(RIGHT)


@pytest.mark.parametrize(("value", "status"), [(0.75, "promoted"), (0.2, "withdrawn")])
def test_against_the_incumbent_the_margin_pays_for_the_share(value, status, tmp_path):
    trial, returns = (
        against_incumbent(path=tmp_path / "live"),
        {"incumbent": 0.7, "candidate": value},
    )
    assert trial.share == pytest.approx(0.1)
    while trial.status == "running":
        gap = trial.upper_bounds["incumbent"] - trial.lower_bounds["candidate"]
        assert trial.share == pytest.approx(min(0.1 / gap, 0.5))
        assignment = trial.assign()
        trial.record(assignment, returns[assignment.arm])
    bound = srl.SafeDeployment.load(tmp_path / "live").history[-1].decision.bound
    assert (trial.status, bound.relative, bound.delta) == (status, True, 0.05)
    assert bound.lower == pytest.approx(
        trial.lower_bounds["candidate"] - trial.upper_bounds["incumbent"]
    )
    assert bound.estimate == pytest.approx(value - 0.7)
    trial.record(trial.assign(), 1)
    with pytest.raises(ValueError, match="exactly once"):
        trial.record(assignment, 1)


def test_a_lost_episode_of_the_incumbent_counts_as_its_best(tmp_path):
    live = srl.SafeDeployment(DOWN, None, margin=0.1, spec=COIN, seed=0)
    trial = live.stage(RIGHT)
    for _ in range(60):
        trial.abandon(trial.assign())
    live.save(tmp_path / "copy.zip")
    trial = srl.SafeDeployment.load(tmp_path / "copy.zip").trial
    for _ in range(20):
        trial.abandon(trial.assign())
    assert (trial.lower_bounds["incumbent"], trial.upper_bounds["incumbent"]) == (0, 1)
    assert set(trial.returns["incumbent"]) == {0}
    with pytest.raises(ValueError, match="margin= above 0"):
        against_incumbent(0)


@pytest.mark.parametrize("scenario", audit_live.ROLLOUTS)
def test_a_candidate_just_past_the_margin_is_rarely_promoted(scenario):
    assert within_delta(audit_live.passes(scenario, range(5)), 5)
