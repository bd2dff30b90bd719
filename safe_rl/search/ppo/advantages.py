"""The advantages that the learner estimates from logged episodes."""

import numpy as np

from safe_rl import _trees
from safe_rl.data.episodes import Episodes
from safe_rl.data.offsets import sums_to_go

# By chance, five last steps all lie to one side of five earlier ones once in 126 times.
_FEWEST_TO_SHOW_A_CLOCK = 5
_MOST_TO_SHOW_A_CLOCK = 64  # more would only cost memory


def advantages(
    data: Episodes, values: np.ndarray, ratios: np.ndarray, *, gamma: float, gae_lambda: float
) -> np.ndarray:
    """Return generalised advantages (Schulman et al., 2016) for steps that older policies took.

    Their sums are cut short by the importance `ratios`, as in Retrace (Munos et al., 2016).

    Every reward counts, that of a truncated step too. What follows a time limit depends on whether
    the critic can see it coming, as in Pardo et al. (2018). If it can, nothing follows. If it
    cannot, an end would be mere noise to it, so the episode is valued as going on. The observation
    after the limit is not logged, and the one before it stands in.
    """
    next_values = np.append(values[1:], 0.0)
    last_rows = data.offsets[1:] - 1
    next_values[last_rows] = 0
    truncated_rows = last_rows[~data.terminated & (data.lengths > 1)]
    if not _shows_a_clock(data, truncated_rows):
        next_values[truncated_rows] = values[truncated_rows]
    td_errors = data.rewards + gamma * next_values - values
    return sums_to_go(td_errors, data.offsets, decay=gamma * gae_lambda * np.minimum(ratios, 1))


def _shows_a_clock(data: Episodes, truncated_rows: np.ndarray) -> bool:
    """Return whether an entry of the observation tells each truncated step from the one before."""
    if len(truncated_rows) < _FEWEST_TO_SHOW_A_CLOCK:
        return False
    rows = truncated_rows[-_MOST_TO_SHOW_A_CLOCK:]
    for column in _trees.leaves(data.observations):
        last = column[rows]
        before = column[rows - 1]
        has_risen = last.min(axis=0) > before.max(axis=0)
        has_fallen = last.max(axis=0) < before.min(axis=0)
        if np.any(has_risen | has_fallen):
            return True
    return False
