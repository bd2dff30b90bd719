"""The samples of a gain over another policy, against exact sums over every action and outcome."""

import dataclasses
import itertools

import numpy as np
import pandas as pd
import pytest

import safe_rl as srl
from safe_rl.estimators.importance import IS
from safe_rl.estimators.paired import Paired
from safe_rl.estimators.quantity import Quantity
from safe_rl.estimators.trace import trace
from safe_rl.objectives.comparators import OtherPolicy
from safe_rl.objectives.outcomes import Return

SPEC = srl.ReturnSpec(1, (0, 1))
ACTIONS = 4


def draw_policy(rng, zeros):
    probs = rng.dirichlet([0.4] * ACTIONS) + 1e-3
    probs[rng.permutation(ACTIONS)[:zeros]] = 0
    return probs / probs.sum()


def every_row(logger, new, old, *, logger_table, own_tables, declared):
    """A log with one row for each action that the logger takes, and each outcome."""
    rows = pd.DataFrame(
        itertools.product(np.flatnonzero(logger), (0, 1)), columns=["action", "reward"]
    )
    for name, probs, has_table in (
        ("action_prob", logger, logger_table),
        ("new", new, "new" in own_tables),
        ("old", old, "old" in own_tables),
    ):
        if has_table:
            rows = rows.assign(**{f"{name}_{action}": p for action, p in enumerate(probs)})
        else:
            rows[name] = probs[rows["action"]]
    labels = list(range(ACTIONS)) if declared else None
    data = srl.read_episodes(rows, spec=SPEC, action_labels=labels)
    if not logger_table:  # as in a log whose probabilities vary by row
        data = dataclasses.replace(data, action_chances=None)
    return data


@pytest.mark.filterwarnings("ignore:.*rounded")
@pytest.mark.parametrize("own_tables", [("new", "old"), ("new",), ("old",), ()])
@pytest.mark.parametrize("logger_table", [True, False])
@pytest.mark.parametrize("declared", [True, False])
def test_the_mean_is_the_gain_with_missing_actions_at_their_worst(
    own_tables, logger_table, declared
):
    rng = np.random.default_rng(0)
    for case in range(20):
        logger = draw_policy(rng, zeros=case % 2)
        new, old = (draw_policy(rng, zeros=rng.integers(ACTIONS)) for _ in range(2))
        values = rng.random(ACTIONS)
        data = every_row(
            logger, new, old, logger_table=logger_table, own_tables=own_tables, declared=declared
        )
        actions = data.actions.astype(int)
        chances = logger[actions] * np.where(data.rewards, values[actions], 1 - values[actions])
        estimator = Paired(rng.random(), floor=-rng.choice([1, 2, 10, 1e4]))
        quantity = Quantity(Return(SPEC), OtherPolicy(srl.Column("old")))
        samples = quantity.samples(estimator, trace("new", data))

        assert samples.values.min() >= samples.low - 1e-9
        is_logged = logger > 0
        shown = (new - old)[is_logged] @ values[is_logged]
        shared = np.minimum(new, old) if len(own_tables) == 2 else 0
        expected = shown - (old - shared)[~is_logged].sum()
        assert chances @ samples.values == pytest.approx(expected)
        assert expected <= (new - old) @ values + 1e-12


def three_arms(size=600):
    rng = np.random.default_rng(0)
    return srl.Episodes.from_steps(
        obs=rng.integers(2, size=size),
        action=rng.integers(3, size=size),
        reward=rng.integers(2, size=size),
        action_prob=1 / 3,
        spec=SPEC,
    )


def test_the_two_forms_are_those_of_the_formulas():
    data = three_arms()
    new = srl.TabularPolicy.from_probs([[1, 0, 0], [0, 0, 1]])
    old = srl.TabularPolicy.from_probs([[0, 1, 0], [0, 0, 1]])
    quantity = Quantity(Return(SPEC), OtherPolicy(old))
    differs = data.observations == 0
    w, v = (3.0 * differs * (data.actions == action) for action in (0, 1))
    g = data.rewards

    def values(estimator):
        return quantity.samples(estimator, trace(new, data)).values

    assert values(Paired(0.3, -3)) == pytest.approx((w - v) * (g - 0.3))
    assert values(Paired(0.3, -1)) == pytest.approx(w * g + v * (1 - g) - differs)
    agrees = 3.0 * ~differs * (data.actions == 2)
    assert values(IS) == pytest.approx((w + agrees) * g + (v + agrees) * (1 - g) - 1)


def test_the_floor_is_the_one_given_whatever_rows_are_tested():
    same = srl.TabularPolicy.from_probs([[1, 0, 0]] * 2)
    quantity = Quantity(Return(SPEC), OtherPolicy(same))
    samples = quantity.samples(Paired(0.5, -2.5), trace(same, three_arms()))
    assert (samples.low, np.abs(samples.values).max()) == (-2.5, 0)


@pytest.mark.parametrize(("centre", "floor"), [(1.5, -2), (0.5, -0.5), (0.5, float("nan"))])
def test_a_centre_or_a_floor_out_of_range_is_refused(centre, floor):
    with pytest.raises(ValueError, match=r"centre|floor"):
        Paired(centre, floor)


@pytest.mark.parametrize("estimator", [IS, srl.estimators.Budgeted(2, 0.5)])
def test_a_difference_of_two_estimates_allows_for_both_of_their_floors(estimator):
    new, old = (srl.TabularPolicy.from_probs(np.eye(3)[[action] * 2]) for action in (0, 1))
    samples = Quantity(Return(SPEC), OtherPolicy(old)).samples(estimator, trace(new, three_arms()))
    assert samples.low == (-1 if estimator is IS else -2)
    assert samples.values.min() >= samples.low
