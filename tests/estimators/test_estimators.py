import dataclasses
import itertools

import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats
from scipy.optimize import brentq

import safe_rl as srl
from helpers import SIMPLE, AnySpaces, assert_mean, baseline_log
from safe_rl.envs.gridworld import towards_goal
from safe_rl.estimators import Budgeted, Stopped, table
from safe_rl.estimators.stopped import stop
from safe_rl.estimators.trace import trace
from safe_rl.estimators.weighted import SelfNormalisedSum
from safe_rl.objectives.outcomes import Return


def random_log(seed, n=12):
    """Ragged, discounted episodes with zeros in the candidate, and their padded form."""
    rng = np.random.default_rng(seed)
    horizon = int(rng.integers(1, 7))
    spec = srl.ReturnSpec(horizon, (-2, 3), gamma=rng.choice([1, 0.8]))
    lengths = rng.integers(1, horizon + 1, n)
    live = np.arange(horizon) < lengths[:, None]
    rewards = rng.uniform(-2, 3, live.shape) * live
    behavior, candidate = rng.uniform(0.05, 1, (2, *live.shape))
    candidate[1:] *= rng.random(live.shape)[1:] > 0.1
    data = srl.Episodes.from_steps(
        episode=np.repeat(np.arange(n), lengths),
        reward=rewards[live],
        action_prob=behavior[live],
        columns={"new": candidate[live]},
        spec=spec,
    )
    return data, rewards, np.where(live, candidate / behavior, 1)


def by_loops(rewards, ratios, spec):
    """Each estimator as the thesis writes it, one padded step at a time."""
    n, horizon = rewards.shape
    g = [spec.gamma**t for t in range(horizon)]
    w = [[np.prod(ratios[i, : t + 1]) for t in range(horizon)] for i in range(n)]
    cells = list(itertools.product(range(n), range(horizon)))
    returns = [sum(g[t] * rewards[i, t] for t in range(horizon)) for i in range(n)]
    earned = sum(g[t] * w[i][t] * rewards[i, t] for i, t in cells)
    return {
        "is": spec.low + sum(w[i][-1] * (returns[i] - spec.low) for i in range(n)) / n,
        "pdis": earned / n,
        "npdis": sum(g[t] * w[i][t] * (rewards[i, t] + 2) for i, t in cells) / n - 2 * sum(g),
        "wis": sum(w[i][-1] * returns[i] for i in range(n)) / sum(w[i][-1] for i in range(n)),
        "wpdis": earned / sum(g[t] * w[i][t] for i, t in cells),
        "cwpdis": sum(g[t] * w[i][t] * rewards[i, t] / sum(v[t] for v in w) for i, t in cells),
    }


@pytest.mark.filterwarnings("ignore:WPDIS")
@pytest.mark.parametrize("seed", range(25))
def test_estimators_match_plain_loops(seed):
    data, rewards, ratios = random_log(seed)
    for name, expected in by_loops(rewards, ratios, data.spec).items():
        assert srl.estimate("new", data, estimator=name) == pytest.approx(expected), name


@pytest.mark.parametrize("seed", range(8))
def test_jackknife_and_recounts_match_recomputing(seed):
    data = random_log(seed)[0]
    scored = trace("new", data)
    log_weights = np.maximum(scored.log_weights, -5)
    log_weights[: data.lengths[0]] += 60 * (seed % 2)  # one weight dominates

    def statistic(picked):
        rows = np.concatenate([np.arange(*data.offsets[i : i + 2]) for i in picked])
        offsets = np.append(0, np.cumsum(data.lengths[picked]))
        return SelfNormalisedSum(
            log_weights[rows], data.rewards[rows], offsets, np.zeros(9), data.returns[picked]
        )

    everyone = np.arange(len(data))
    expected = [statistic(np.delete(everyone, i)).estimate() for i in everyone]
    assert statistic(everyone).jackknife() == pytest.approx(expected)
    picked = np.random.default_rng(seed).integers(len(data), size=20)
    counts = np.bincount(picked, minlength=len(data))[None].astype(float)
    assert statistic(everyone).recounted(counts)[0] == pytest.approx(statistic(picked).estimate())


def test_weighted_bca_agrees_with_scipy():
    data, candidate = baseline_log(150), towards_goal(0.75)
    weights = np.exp(trace(candidate, data).final_log_weights)
    reference = stats.bootstrap(
        (weights, data.returns),
        lambda w, g, axis: (w * g).sum(axis) / w.sum(axis),
        paired=True,
        n_resamples=20_000,
        alternative="greater",
        rng=np.random.default_rng(0),
    )
    ours = [
        srl.hcope(candidate, data, estimator="wis", bound="bca", seed=s).lower for s in range(8)
    ]
    assert np.mean(ours) == pytest.approx(reference.confidence_interval.low, abs=0.01)


def every_episode(behavior):
    """All episodes of a 4-step problem, with their chances. Action 2 ends one."""
    paths = {p[: p.index(2) + 1] if 2 in p else p for p in itertools.product(range(3), repeat=4)}
    paths = [p for p in sorted(paths) if all(behavior[a] for a in p)]
    actions = np.concatenate(paths)
    data = srl.Episodes.from_steps(
        episode=np.repeat(np.arange(len(paths)), [len(p) for p in paths]),
        obs=np.zeros_like(actions),
        action=actions,
        reward=np.array([-1, 2, 0.5])[actions],
        action_prob=np.array(behavior)[actions],
        action_probs=np.tile(behavior, (len(actions), 1)),
        spec=srl.ReturnSpec(4, (-1, 2), gamma=0.9, return_range=(-3.44, 6.9)),
    )
    return data, np.array([np.prod([behavior[a] for a in p]) for p in paths])


@pytest.mark.parametrize("behavior", [(0.5, 0.2, 0.3), (0.6, 0.4, 0)])
@pytest.mark.parametrize(
    "estimator",
    [
        *("is", "npdis", Stopped(1e6, 0.6), Stopped(1.5, 0.6), Stopped(4, 1), Stopped(10, 0.2)),
        *(Budgeted(1e3, 0.6), Budgeted(1.2, 1), Budgeted(4, 0.7)),
    ],
    ids=str,
)
def test_exact_means_never_exceed_the_value_and_samples_keep_their_limits(behavior, estimator):
    probs = (0.1, 0.7, 0.2)
    own, own_chances = every_episode(probs)
    value = own_chances @ own.spec.normalise(own.returns)
    data, chances = every_episode(behavior)
    scored = trace(srl.TabularPolicy.from_probs([probs]), data)
    samples = table.named(estimator).samples(scored, Return(data.spec), 3.5)
    x = samples.values
    assert chances @ x <= value + 1e-12
    assert x.min() >= samples.low - 1e-12
    assert x.max() <= samples.high + 1e-12
    if all(behavior) and getattr(estimator, "cap", np.inf) > 100:
        assert chances @ x == pytest.approx(value)
    if isinstance(estimator, Budgeted):  # its correction costs no value at any cap
        plain = table.named("is").samples(scored, Return(data.spec))
        assert chances @ x == pytest.approx(chances @ plain.values, abs=1e-10)
    if isinstance(estimator, Stopped):  # stopping on the action taken would break this
        assert chances @ stop(scored, Return(data.spec), estimator.cap).weights == pytest.approx(1)


@pytest.mark.parametrize("behavior", [(0.5, 0.2, 0.3), (0.6, 0.4, 0), (0.6, 0, 0.4), (0, 0.5, 0.5)])
def test_the_lead_of_npdis_over_is_has_the_exact_mean(behavior):
    candidate = srl.TabularPolicy.from_probs([(0.1, 0.7, 0.2)])
    data, chances = every_episode(behavior)
    npdis, outcome, scored = table.named("npdis"), Return(data.spec), trace(candidate, data)
    ahead, behind = (e.samples(scored, outcome).values for e in (npdis, table.named("is")))
    leads = [npdis.lead_over_is(scored.of(one), outcome) for one in np.eye(len(data), dtype=bool)]
    assert chances @ leads == pytest.approx(chances @ (ahead - behind), abs=1e-12)


@pytest.mark.parametrize("behavior", [(0.5, 0.2, 0.3), (0.6, 0.4, 0), (0.9, 1 / 70, 6 / 70)])
@pytest.mark.parametrize("cap", [1.3, 6])
def test_the_budgeted_estimator_follows_its_definition(behavior, cap):
    data, _ = every_episode(behavior)
    probs, behavior, centre = np.array([0.1, 0.7, 0.2]), np.array(behavior), 0.8
    ratios, expected = probs / np.where(behavior > 0, behavior, np.inf), []
    for actions, value in zip(
        np.split(data.actions, data.offsets[1:-1]), data.returns, strict=True
    ):
        weight, spent = 1.0, 0.0
        for action in actions:
            h, room = centre * weight * (ratios - 1), max(centre * (cap - 1) - spent, 1e-12)
            top = brentq(
                lambda k, h=h, room=room: behavior @ np.maximum(k - h, 0) - room,
                h.min(),
                h.max() + room + 1,
            )
            spent += min(h[action], top) - behavior @ np.minimum(h, top)
            weight *= ratios[action]
        expected.append(weight * data.spec.normalise(value) - spent)
    scored = trace(srl.TabularPolicy.from_probs([probs]), data)
    found = Budgeted(cap, centre).samples(scored, Return(data.spec)).values
    assert found == pytest.approx(expected, abs=1e-6)


def test_drawn_actions_quieten_the_weights_of_real_valued_ones():
    both = spaces.Discrete(1), spaces.Box(-1, 1, (2,))
    old, new = (srl.LinearPolicy(*both, weights=[[x, x, 0, -x], [0] * 4]) for x in (0, 0.1))
    data = srl.collect(lambda: AnySpaces(*both), old, 3000, seed=0)
    scored = trace(new, dataclasses.replace(data, behavior_policy=old))
    plain = table.named("is").samples(scored, Return(data.spec)).values
    samples = Budgeted(3, 0.55).samples(scored, Return(data.spec))
    assert_mean(samples.values - plain, 0)
    assert samples.values.min() >= samples.low
    assert samples.values.std() < 0.55 * plain.std()


def test_weights_that_would_overflow_or_vanish():
    def log(action_prob, new):
        return srl.Episodes.from_steps(
            episode=np.repeat([0, 1, 2], 400),
            reward=np.ones(1200),
            action_prob=np.full(1200, action_prob),
            columns={"new": np.full(1200, new)},
            spec=srl.ReturnSpec(400, (0, 1)),
        )

    assert srl.estimate("new", log(1e-9, 1)) == pytest.approx(400)
    assert srl.estimate("new", log(1, 1e-9)) == pytest.approx(400)
    assert np.isfinite(srl.estimate("new", log(1e-9, 1), estimator="npdis"))


def test_on_policy_estimates_are_the_mean_return():
    data = baseline_log(200)
    for name in ("is", "pdis", "npdis", "wis", "cwpdis"):
        value = srl.estimate(srl.baseline_policy(SIMPLE), data, estimator=name)
        assert value == pytest.approx(data.returns.mean())
