"""Telling probabilities that were rounded from the round figures that people choose.

One third logged as 0.333 is enough for false passes, but 0.25 is probably exact. The rules here
decide only whether to warn, and which of two columns to prefer. Their figures are judgements, which
trade a missed warning against a needless one.
"""

import warnings

import numpy as np

from safe_rl import _checks

_MOST_DECIMALS = 30  # far more than the 17 digits of a float, so that a larger figure is a mistake
_GRID_TOLERANCE = 1e-7  # room for values that were stored as float32
_ROWS_EXAMINED = 10_000
_MOST_SUSPECT_DECIMALS = 4
_CHOSEN_GRID = 80  # multiples of 1/80 include every twentieth and every sixteenth
_MOST_CHOSEN_VALUES = 8  # a policy that someone set by hand has only a few distinct probabilities
_ONE = 10_000  # `look_chosen` counts in ten-thousandths, so that its arithmetic is exact
_ROUND_EPSILON = _ONE // 20  # an ε-greedy policy's ε is usually a multiple of 0.05
_USERS_FRAME = 6  # the depth of the call to `Episodes.from_steps`, for a warning to point at


def half_unit(decimals: int) -> float:
    """Return the most by which rounding to so many decimals moves a number."""
    if _checks.count("prob_decimals", decimals) > _MOST_DECIMALS:
        raise ValueError(
            f"prob_decimals is {decimals}, more than a number holds; "
            "leave it out for probabilities that were not rounded"
        )
    return 0.5 * 10.0**-decimals


def on_grid(values: np.ndarray, denominator: float) -> np.ndarray:
    """Return which values are multiples of 1/denominator."""
    scaled = values * denominator
    return np.abs(scaled - np.round(scaled)) < _GRID_TOLERANCE * denominator


def apparent_decimals(values: np.ndarray, most: int) -> int | None:
    """Return the fewest decimals, from 2 to `most`, that write every value, or else None."""
    for decimals in range(2, most + 1):
        if on_grid(values, 10**decimals).all():
            return decimals
    return None


def look_chosen(probs: np.ndarray) -> bool:
    """Return whether probabilities look chosen by a person, and so exact.

    Each must be a multiple of 1/80, or one in k, or a probability of an ε-greedy policy.
    """
    values = np.unique(probs)
    if on_grid(values, _CHOSEN_GRID).all():
        return True
    if len(values) > _MOST_CHOSEN_VALUES or not on_grid(values, _ONE).all():
        return False

    parts = np.round(values * _ONE).astype(int).tolist()
    chosen = {part for part in parts if part % (_ONE // _CHOSEN_GRID) == 0 or _ONE % part == 0}
    rare_parts = [part for part in parts if 0 < part < _ONE / 2]
    greedy_parts = [part for part in parts if _ONE / 2 < part < _ONE]
    # With k actions, ε-greedy gives ε/k to each and 1 − ε more to the greedy one.
    for rare in rare_parts:
        for greedy in greedy_parts:
            sums_to_one = (_ONE - greedy) % rare == 0
            if sums_to_one and (rare in chosen or (greedy - rare) % _ROUND_EPSILON == 0):
                chosen |= {rare, greedy}
    return chosen >= set(parts)


def warn_if_rounded(name: str, probs: np.ndarray) -> None:
    """Warn if a column's probabilities have few decimals and do not look chosen."""
    sample = probs[:_ROWS_EXAMINED]
    decimals = apparent_decimals(sample, most=_MOST_SUSPECT_DECIMALS)
    if len(probs) > 1 and decimals and not look_chosen(sample):
        warnings.warn(
            f"column {name!r} looks rounded to {decimals} decimals, which can cause a false "
            f"pass; unless it is exact, pass prob_decimals={decimals}",
            stacklevel=_USERS_FRAME,
        )
