"""Arithmetic on the steps of episodes that lie end to end, checked against plain loops."""

import doctest
import itertools

import numpy as np
import pytest

from safe_rl.data import offsets as offsets_module
from safe_rl.data.offsets import offsets_of, step_indices, sums_to_go

LENGTHS = [[1], [6], [1, 1, 1], [3, 1, 40, 2, 1]]


def sums_by_a_loop(values, offsets, decay):
    sums = values.astype(float)
    for start, end in itertools.pairwise(offsets):
        for row in reversed(range(start, end - 1)):
            sums[row] += decay[row + 1] * sums[row + 1]
    return sums


def test_offsets_and_step_indices_follow_the_lengths():
    offsets = offsets_of(np.array([2, 1, 3]))
    assert offsets.tolist() == [0, 2, 3, 6]
    assert step_indices(offsets).tolist() == [0, 1, 0, 0, 1, 2]


@pytest.mark.parametrize("lengths", LENGTHS)
def test_sums_to_go_stay_within_each_episode(lengths):
    offsets = offsets_of(np.array(lengths))
    values = np.random.default_rng(0).normal(size=offsets[-1])
    ones = np.ones(len(values))
    expected = sums_by_a_loop(values, offsets, ones)
    assert sums_to_go(values, offsets) == pytest.approx(expected)
    assert sums_to_go(values, offsets, decay=ones) == pytest.approx(expected)


@pytest.mark.parametrize("lengths", LENGTHS)
def test_a_steps_decay_carries_its_sum_to_the_step_before(lengths):
    rng = np.random.default_rng(0)
    offsets = offsets_of(np.array(lengths))
    values = rng.normal(size=offsets[-1])
    decay = rng.random(offsets[-1])
    values_before = values.copy()
    decay_before = decay.copy()
    sums = sums_to_go(values, offsets, decay=decay)
    assert sums == pytest.approx(sums_by_a_loop(values, offsets, decay))
    assert np.array_equal(values, values_before)
    assert np.array_equal(decay, decay_before)


def test_the_worked_example_of_sums_to_go_holds():
    failed, attempted = doctest.testmod(offsets_module)
    assert attempted > 0
    assert failed == 0
