"""Telling probabilities that were rounded from the round figures that people choose."""

import warnings

import numpy as np

from safe_rl import _checks

_MOST_DECIMALS = 30


def half_unit(decimals: int) -> float:
    """The most by which rounding to `prob_decimals` moves a number."""
    if _checks.count("prob_decimals", decimals) > _MOST_DECIMALS:
        raise ValueError(
            f"prob_decimals is {decimals}, more than a number holds; "
            "leave it out for probabilities that were not rounded"
        )
    return 0.5 * 10.0**-decimals


def on_grid(values: np.ndarray, cells: float) -> np.ndarray:
    """Which values are multiples of 1/cells."""
    return np.abs(values * cells - np.round(values * cells)) < 1e-7 * cells


def apparent_decimals(values: np.ndarray, most: int) -> int | None:
    """The fewest decimals, from 2 to `most`, that write every value."""
    return next((d for d in range(2, most + 1) if on_grid(values, 10**d).all()), None)


def look_chosen(probs: np.ndarray) -> bool:
    """Whether all are eightieths, one in k, or the chances of an ε-greedy policy with a round ε."""
    values = np.unique(probs)
    if on_grid(values, 80).all():
        return True
    if len(values) > 8 or not on_grid(values, 10_000).all():
        return False
    parts = np.round(values * 10_000).astype(int).tolist()  # in ten-thousandths
    chosen = {part for part in parts if part % 125 == 0 or 10_000 % part == 0}
    for rare in (part for part in parts if 0 < part < 5000):
        for greedy in (part for part in parts if 5000 < part < 10_000):
            if (10_000 - greedy) % rare == 0 and (rare in chosen or (greedy - rare) % 500 == 0):
                chosen |= {rare, greedy}
    return chosen >= set(parts)


def warn_if_rounded(name: str, probs: np.ndarray) -> None:
    """Short decimals are suspect, unless they look chosen."""
    sample = probs[:10_000]
    decimals = apparent_decimals(sample, 4)
    if len(probs) > 1 and decimals and not look_chosen(sample):
        warnings.warn(
            f"column {name!r} looks rounded to {decimals} decimals, which can cause a false "
            f"pass; unless it is exact, pass prob_decimals={decimals}",
            stacklevel=6,
        )
