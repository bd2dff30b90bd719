"""A log's probabilities, its masks, and actions that were clipped."""

import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from scipy import stats

import safe_rl as srl
from helpers import AnySpaces
from safe_rl.policies.gaussian import Gaussian

SPEC = srl.ReturnSpec(1, (0, 1))
ACTION = np.arange(60) % 3 // 2
THIRDS = pd.DataFrame(
    {"obs": 0, "action": ACTION, "reward": ACTION, "action_prob": (2 - ACTION) / 3}
)


def read(source, **options):
    return srl.read_episodes(source, spec=SPEC, **options)


@pytest.mark.parametrize(("plain", "logarithm"), [(20, 20), (3, 20), (20, 2)])
def test_two_columns_that_agree_give_the_finer(plain, logarithm):
    exact = THIRDS.action_prob
    columns = {"action_prob": exact.round(plain), "action_log_prob": np.log(exact).round(logarithm)}
    for data in (
        read(THIRDS.assign(**columns)),
        srl.Episodes.from_steps(reward=ACTION, spec=SPEC, **columns),
    ):
        np.testing.assert_allclose(data.log_probs, np.log(exact), rtol=1e-12)


def test_two_columns_that_differ_in_one_row_are_refused():
    frame = THIRDS.assign(action_log_prob=np.log(THIRDS.action_prob))
    frame.loc[7, "action_log_prob"] -= 0.001
    with pytest.raises(ValueError, match=r"row 7.*not the logarithm of 'action_prob'"):
        read(frame)
    assert read(frame, columns={"action_prob": "action_prob"}).log_probs[7] == np.log(2 / 3)


def test_columns_for_every_action_are_enough():
    frame = THIRDS.drop(columns="action_prob").assign(action_prob_0=2 / 3, action_prob_1=1 / 3)
    frame = frame.assign(new_0=0.25, new_1=0.75)
    expected = srl.hcope(srl.TabularPolicy.from_probs([[0.25, 0.75]]), read(THIRDS)).lower
    for table in (frame, THIRDS.assign(new_0=0.25, new_1=0.75)):
        assert srl.hcope("new", read(table)).lower == pytest.approx(expected)
    with pytest.raises(ValueError, match="sum to 1"):
        srl.hcope("new", read(frame.assign(new_1=0.95)))
    with pytest.raises(ValueError, match="count up from 0"):
        read(frame.rename(columns={"action_prob_0": "action_prob_2"}))


@pytest.mark.parametrize(
    ("probs", "warns"),
    [
        *(([1 / k], False) for k in (50, 80, 125, 200, 400)),
        ([0.9125, 0.0125], False),
        ([0.91, 0.01], False),
        ([0.73, 0.03], False),
        ([0.333], True),
        ([0.667, 0.333], True),
        ([0.78, 0.11], True),
        ([0.33, 0.01, 0.66], True),
        ([0.0123], True),
    ],
)
def test_only_figures_that_look_rounded_are_warned_of(probs, warns):
    with warnings.catch_warnings(record=True, action="always") as caught:
        read(pd.DataFrame({"reward": 0, "action_prob": probs * 2}))
    assert any("looks rounded" in str(warning.message) for warning in caught) == warns


def test_too_many_decimals_are_refused():
    with pytest.raises(ValueError, match="prob_decimals is 999"):
        read(THIRDS, prob_decimals=999)


def test_an_action_that_its_mask_forbids_is_refused():
    frame = THIRDS.assign(action_mask_0="true", action_mask_1=np.where(ACTION, "yes", "False"))
    np.testing.assert_array_equal(read(frame).masks[:, 1], ACTION)
    for cell, message in (("0", "forbidden by its own mask"), (None, "neither true nor false")):
        frame.loc[5, "action_mask_1"] = cell
        with pytest.raises(ValueError, match=f"row 5.*{message}"):
            read(frame)
    policy = srl.baseline_policy(AnySpaces(spaces.Discrete(1), spaces.MultiDiscrete([2, 3])))
    steps = {"obs": [0, 0], "action": [[0, 2], [1, 0]], "reward": [0, 1], "action_prob": [0.5] * 2}
    masks = [[1, 0, 0, 0, 1], [0, 1, 0, 1, 1]]
    with pytest.raises(ValueError, match=r"\[1 0\] is forbidden"):
        srl.hcope(policy, srl.Episodes.from_steps(**steps, action_masks=masks, spec=SPEC))


class Knob(srl.Policy):
    """A normal draw, clipped to [−1, 1]."""

    def __init__(self, mean=0.0, log_std=0.0):
        super().__init__(spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (1,)))
        self.mean, self.log_std = mean, log_std

    def distribution(self, observations):
        return Gaussian(np.full((len(observations), 1), self.mean), self.log_std, self.action_space)


RAW = np.random.default_rng(0).normal(size=2000)
CLIPPED = pd.DataFrame({"obs": 0.0, "action": RAW.clip(-1, 1), "reward": (RAW.clip(-1, 1) + 1) / 2})
BY_DRAW = CLIPPED.assign(action_log_prob=stats.norm.logpdf(RAW))
BY_MASS = BY_DRAW.assign(action_prob=np.where(abs(RAW) > 1, stats.norm.sf(1), stats.norm.pdf(RAW)))
BY_MASS = BY_MASS.drop(columns="action_log_prob")


def test_clipped_actions_need_their_scoring_stated():
    for frame in (BY_DRAW, BY_DRAW.round({"action": 1}), BY_MASS):
        with pytest.raises(ValueError, match=r"look clipped.*--clipped mass"):
            read(frame)
    for options in ({"clipped": "mass"}, {"behavior": Knob()}):
        bound = srl.hcope(Knob(-0.2), read(BY_MASS, **options))
        assert bound.mean_weight == pytest.approx(1, abs=0.02)
    with pytest.raises(ValueError, match="scores an edge of the Box otherwise"):
        read(BY_DRAW, behavior=Knob())


def test_a_policy_finds_edges_that_the_log_alone_does_not_show(tmp_path):
    inside = abs(RAW) < 1
    one_edge = BY_DRAW[inside | (BY_DRAW.index == inside.argmin())]
    read(one_edge).save(tmp_path / "saved")
    whole_numbers = read(BY_DRAW[~inside].astype({"action": int}))
    stated = read(BY_MASS[inside][:9].assign(episode=range(5000, 5009)), clipped="mass")
    for data in (
        srl.Episodes.load(tmp_path / "saved"),
        whole_numbers,
        read(BY_DRAW, clipped="draw"),
        stated + whole_numbers,
    ):
        with pytest.raises(ValueError, match="lies on an edge"):
            srl.hcope(Knob(), data)
    with pytest.raises(ValueError, match="clipping it alone would leave its probability wrong"):
        srl.hcope(Knob(), read(BY_DRAW.assign(action=RAW)))


def test_columns_may_both_hold_the_raw_draws_density():
    frame = BY_DRAW.assign(new_log_prob=stats.norm.logpdf(RAW, 0.3))
    bounds = [
        srl.hcope("new_log_prob", data)
        for data in (read(frame, clipped="draw"), read(frame.assign(action=RAW)))
    ]
    truth = stats.norm(0.3).expect(lambda x: (np.clip(x, -1, 1) + 1) / 2)
    assert bounds[0].lower == bounds[1].lower < truth < bounds[0].lower + 0.06


def test_prices_are_not_clipped_and_whole_doses_may_have_densities():
    prices = np.array([0.99, 1.49, 1.99, 4.99])[np.arange(100).clip(0, 9) // 3]
    assert len(read(pd.DataFrame({"action": prices, "reward": 0, "action_prob": 0.25}))) == 100
    doses = pd.DataFrame({"action": [1.0, 2.0, 2.0], "reward": 1, "action_prob": 2.5, "new": 1.25})
    with pytest.raises(ValueError, match="clipped="):
        read(doses)
    assert srl.hcope("new", read(doses, clipped="mass")).mean_weight == pytest.approx(0.5)


def test_our_own_tables_read_back():
    env, policy = AnySpaces(spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (1,))), Knob()
    data = srl.collect(env, policy, 40, seed=0)
    unmarked = data.to_frame().drop(columns="clipped_action_scoring")
    for frame, same in ((unmarked, data), (data[::3].to_frame(), data[::3])):
        again = srl.read_episodes(frame, spec=data.spec)
        assert srl.hcope(Knob(0.1), again).lower == pytest.approx(srl.hcope(Knob(0.1), same).lower)


def test_ten_thousand_actions_are_scored_in_little_memory():
    policy, n = srl.TabularPolicy.from_probs(np.full((1, 10_000), 1e-4)), 4000
    frame = pd.DataFrame({"obs": 0, "action": np.arange(n), "reward": 1, "action_prob": 1e-4})
    tracemalloc.start()
    bound = srl.hcope(policy, read(frame, behavior=policy))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert bound.mean_weight == pytest.approx(1)
    assert peak < 8 * n * 10_000 / 3
