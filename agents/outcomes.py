"""What a server reports of an episode."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from safe_rl._cells import matches
from safe_rl.data.episodes import outside
from safe_rl.estimators.base import Quantity
from safe_rl.returns import ReturnSpec
from safe_rl.statistics import RETURN, Total

Signals: TypeAlias = Mapping[str, object]
"""Of one episode, by name: each signal's sum or its steps' values, and each subgroup's value."""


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


def totals(
    quantities: Sequence[Quantity], outcome: ArrayLike, signals: Signals | None, spec: ReturnSpec
) -> list[float | None]:
    """What each constraint sums in a reported episode; None where it is not in the subgroup."""
    if not isinstance(signals or {}, Mapping):
        raise ValueError(f"signals is {signals!r:.80}; map each name to its sum or its values")

    def told(name: str) -> Any:
        if (value := (signals or {}).get(name)) is None:
            raise ValueError(
                f"a constraint needs this episode's {name}; pass signals={{{name!r}: …}}"
            )
        return value

    found: list[float | None] = []
    for quantity in quantities:
        total, terms = getattr(quantity.outcome, "total", Total(RETURN)), quantity.group
        steps = _numbers(total.name, outcome if total.name == RETURN else told(total.name))
        steps = steps[: spec.horizon]
        steps = steps * spec.discounts[: len(steps)] if total.name == RETURN else steps
        value = float(
            total.checked((np.abs(steps) if total.unsigned else steps).sum(keepdims=True))[0]
        )
        flags = [
            any(matches(told(k), x) for x in among) for k, among in (terms.terms if terms else ())
        ]
        found.append(value if all(flags) else None)
    return found


def _numbers(name: str, value: Any) -> np.ndarray:
    with contextlib.suppress(TypeError, ValueError):
        values = np.atleast_1d(np.asarray(value, dtype=float))
        if values.ndim == 1 and values.size and np.isfinite(values).all():
            return values
    raise ValueError(
        f"{name} is {value!r:.80}; pass its sum or its steps' values, none of them NaN"
    )
