"""Arithmetic on arrays that hold the steps of many episodes end to end.

Such an array has one row for each step. A second array, `offsets`, says where the episodes lie:
episode i has the rows `offsets[i]:offsets[i + 1]`. Every episode has at least one step.
"""

import numpy as np


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Return the offsets of episodes that have these numbers of steps."""
    return np.append(0, np.cumsum(lengths))


def step_indices(offsets: np.ndarray) -> np.ndarray:
    """Return each row's index within its own episode, counted from 0."""
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], np.diff(offsets))


def sums_to_go(
    values: np.ndarray, offsets: np.ndarray, *, decay: np.ndarray | None = None
) -> np.ndarray:
    """Return, for each step, the sum of `values` from that step to the end of its episode.

    The result solves yₜ = valuesₜ + decayₜ₊₁·yₜ₊₁ within each episode. With rewards as the values,
    y is the return-to-go. With TD errors and a decay of γλ, y is the generalised advantage.

    Args:
        values: One number for each step.
        offsets: Where each episode's rows begin, followed by the number of rows.
        decay: For each step, the factor by which its sum is carried back to the step before.
            The entry of an episode's first step is ignored. Without it, every factor is 1.

    Examples:
        >>> rewards = np.array([1.0, 2.0, 4.0, 8.0, 16.0])
        >>> offsets = np.array([0, 3, 5])
        >>> sums_to_go(rewards, offsets).tolist()
        [7.0, 6.0, 4.0, 24.0, 16.0]
        >>> sums_to_go(rewards, offsets, decay=np.full(5, 0.5)).tolist()
        [3.0, 4.0, 4.0, 16.0, 16.0]
    """
    starts = offsets[:-1]
    if decay is None:
        sum_before = np.cumsum(values) - values
        sum_at_episode_end = sum_before[starts] + np.add.reduceat(values, starts)
        return sum_at_episode_end.repeat(np.diff(offsets)) - sum_before

    from scipy.linalg import lapack  # SciPy is slow to import, and most callers need no decay

    # The recurrence is one upper bidiagonal system over all the steps, which LAPACK solves without
    # a Python loop. Row 0 of `bands` lies above the diagonal, and its zeros separate the episodes.
    bands = np.ones((2, len(values)), order="F")
    bands[0] = -decay
    bands[0, starts] = 0
    sums, _ = lapack.dtbtrs(bands, values, diag="U")
    return sums
