"""A trial's allocation, given in place of a column of probabilities."""

import numpy as np
import pandas as pd
import pytest

import safe_rl as srl

CLICK = srl.ReturnSpec(1, (0, 1))
ROWS = pd.DataFrame({"action": ["a", "b", "c", "c"] * 50, "reward": [0, 1] * 100})


@pytest.mark.parametrize("labels", [None, ["c", "b", "a"]])
def test_probabilities_by_arm_give_the_episodes_that_a_column_gives(labels):
    arms = {"a": 0.25, "b": 0.25, "c": 0.5}
    declared = srl.read_episodes(ROWS, spec=CLICK, propensities=arms, action_labels=labels)
    with_column = ROWS.assign(action_prob=ROWS["action"].map(arms))
    logged = srl.read_episodes(with_column, spec=CLICK, action_labels=labels)
    assert declared.log_probs.tolist() == logged.log_probs.tolist()
    assert (declared.action_chances, declared.estimated) == (logged.action_chances, False)


def test_arrays_take_a_constant_or_a_mapping():
    arrays = {"action": [0, 1, 1], "reward": [0, 1, 1], "spec": CLICK}
    by_arm = srl.Episodes.from_steps(**arrays, action_prob={0: 0.2, 1: 0.8})
    assert np.exp(by_arm.log_probs) == pytest.approx([0.2, 0.8, 0.8])
    constant = srl.Episodes.from_steps(**arrays, action_prob=0.3333333)
    assert constant.log_probs.tolist() == [np.log(1 / 3)] * 3


def test_a_shard_may_hold_just_one_arm(tmp_path):
    for arm, rows in ROWS.groupby("action"):
        rows.assign(episode=rows.index).to_csv(tmp_path / f"{arm}.csv", index=False)
    assert list(srl.Shards(tmp_path, spec=CLICK, propensities=1 / 3).map(len)) == [50, 50, 100]


@pytest.mark.parametrize(
    ("propensities", "match"),
    [
        (0.33, "would sum to 1"),
        (0, "would sum to 1"),
        (0.5, "sum to 1.5"),
        (0.25, "sum to 0.75"),
        (3, "pass a number in"),
        ({"a": 0.3, "b": 0.3, "c": 0.3}, "sum to 0.9"),
        ({"a": 0.5, "b": 0.5}, "has no probability"),
        ({"a": 0.5, "b": 0.5, "c": 0}, "has no probability"),
        ({"a": 1.5, "b": -0.5}, "pass a number in"),
    ],
)
def test_an_allocation_that_cannot_be_right_is_refused(propensities, match):
    with pytest.raises(ValueError, match=match):
        srl.read_episodes(ROWS, spec=CLICK, propensities=propensities)


def test_an_allocation_does_not_replace_a_logged_column():
    with pytest.raises(ValueError, match="the log has its action_prob"):
        srl.read_episodes(ROWS.assign(action_prob=0.2), spec=CLICK, propensities=1 / 3)
