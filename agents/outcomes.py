"""What a server reports of an episode."""

import numpy as np
from numpy.typing import ArrayLike

from safe_rl.data.episodes import outside
from safe_rl.returns import ReturnSpec


def normalised(outcome: ArrayLike, spec: ReturnSpec) -> float:
    """A return, or an episode's rewards, as a checked number in [0, 1], or beyond it if clipped."""
    try:
        values = np.asarray(outcome, dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the outcome is {outcome!r:.80}; pass a return or its rewards") from error
    if not values.size:
        raise ValueError("pass the episode's return, or at least one reward")
    if values.ndim == 1:
        values = values[: spec.horizon]
        if outside(values, *spec.step_limits).any():
            raise ValueError(f"a reward is NaN or outside {spec.step_limits}; fix the env or spec")
        values = np.asarray(values @ spec.discounts[: len(values)])
    if spec.clip and not values.ndim and np.isfinite(values):
        return float(spec.normalise(values))
    if values.ndim or outside(values, spec.low, spec.high):
        raise ValueError(f"the return {values} is outside {spec.return_range}; fix the env or spec")
    return float(np.clip(spec.normalise(values), 0, 1))
