"""What a server reports of an episode."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from safe_rl._cells import matches
from safe_rl.data import ranges
from safe_rl.data.episodes import outside
from safe_rl.data.returns import ReturnSpec
from safe_rl.estimators.base import Quantity
from safe_rl.gate import SafetyGate
from safe_rl.gate.sequential import GroupValues
from safe_rl.objectives.statistics import RETURN, Total

Signals: TypeAlias = Mapping[str, object]
"""Of one episode, by name: each signal's sum or its steps' values, and each subgroup's value."""


class BelowTheRange(ValueError):
    """A reported return or reward is lower than the declared range allows."""


def episode_return(outcome: ArrayLike, spec: ReturnSpec) -> float:
    """Check a reported return, or sum reported rewards. Only a clipped range may be left."""
    try:
        values = np.asarray(outcome, dtype=float)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"the outcome is {outcome!r:.80}; pass a return or its rewards") from error
    if not values.size:
        raise ValueError("pass the episode's return, or at least one reward")
    if values.ndim == 1:
        values = values[: spec.horizon]
        if outside(values, *spec.step_limits).any():
            refusal = BelowTheRange if (values < spec.step_limits[0]).any() else ValueError
            raise refusal(f"a reward is NaN or outside {spec.step_limits}; fix the env or spec")
        with np.errstate(over="ignore", invalid="ignore"):
            values = np.asarray(values @ spec.discounts[: len(values)])
    if spec.clip and not values.ndim and np.isfinite(values):
        return float(values)
    if values.ndim or outside(values, spec.low, spec.high):
        refusal = BelowTheRange if not values.ndim and values < spec.low else ValueError
        raise refusal(f"the return {values} is outside {spec.return_range}; fix the env or spec")
    return float(np.clip(values, spec.low, spec.high))


def objection(value: float, spec: ReturnSpec) -> str:
    """Say why an automatic range cannot take in this return, or return "" if it can.

    Such a return is an error. But the caller must count it first, or raising would drop the
    policy's worst episodes.
    """
    try:
        ranges.covering(spec, low=value, high=value)
    except ValueError as error:
        return str(error)
    return ""


def remember_if_outside(gate: SafetyGate, value: float, spec: ReturnSpec) -> None:
    """Make the gate remember a return that lies outside a measured range."""
    if not spec.automatic or spec.low <= value <= spec.high:
        return
    if value < spec.low:
        gate.remember_return(value)
    if not objection(value, spec):
        gate.remember(value, value)


def totals(
    quantities: Sequence[Quantity], outcome: ArrayLike, signals: Signals | None, spec: ReturnSpec
) -> list[float | None]:
    """Return what each constraint sums in a reported episode, or None outside its subgroup."""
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
        total = getattr(quantity.outcome, "total", Total(RETURN))
        if total.name == RETURN:
            rewards = _numbers(RETURN, outcome)[: spec.horizon]
            steps = rewards * spec.discounts[: len(rewards)]
        else:
            steps = _numbers(total.name, told(total.name))[: spec.horizon]
        if total.unsigned:  # a +1 and a −1 are two events, and must not add up to none
            steps = np.abs(steps)
        with np.errstate(over="ignore"):
            value = float(total.checked(steps.sum(keepdims=True))[0])
        terms = quantity.group.terms if quantity.group else ()
        flags = [any(matches(told(name), x) for x in among) for name, among in terms]
        found.append(value if all(flags) else None)
    return found


def group_values(quantities: Sequence[Quantity], signals: Signals | None) -> GroupValues:
    """Return the values, of those that subgroups list, which a reported episode has."""
    groups = [quantity.group for quantity in quantities if quantity.group is not None]
    return frozenset(
        (name, value)
        for group in groups
        for name, listed in group.terms
        for value in listed
        if matches((signals or {})[name], value)
    )


def _numbers(name: str, value: Any) -> np.ndarray:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        values = np.atleast_1d(np.asarray(value, dtype=float))
        if values.ndim == 1 and values.size and np.isfinite(values).all():
            return values
    raise ValueError(
        f"{name} is {value!r:.80}; pass its sum or its steps' values, none of them NaN"
    )
