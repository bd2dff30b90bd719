"""Checking and summing what a server reports of a live episode, for a trial or the watch."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from safe_rl._cells import matches
from safe_rl.data import ranges
from safe_rl.data.ragged import outside
from safe_rl.data.returns import RETURN, ReturnSpec
from safe_rl.estimators.quantity import Quantity
from safe_rl.gate import SafetyGate
from safe_rl.gate.arm_outcomes import GroupValues
from safe_rl.objectives.statistics import Total

Signals: TypeAlias = Mapping[str, object]
"""One episode's signals by name, each as its sum or its steps' values, and any subgroup's value."""


class BelowRangeError(ValueError):
    """A reported return or reward is lower than the declared range allows."""


def episode_return(outcome: ArrayLike, spec: ReturnSpec) -> float:
    """Return the episode's return, given either that or the list of its rewards.

    A return outside the spec's range is an error, unless the spec clips returns.
    """
    try:
        values = np.asarray(outcome, dtype=float)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"the outcome is {outcome!r:.80}; pass a return or its rewards") from error
    if not values.size:
        raise ValueError("pass the episode's return, or at least one reward")
    if values.ndim == 1:
        values = _discounted_sum(values, spec)
    is_a_number = values.ndim == 0
    if is_a_number and spec.clip and np.isfinite(values):
        return float(values)
    if not is_a_number or outside(values, spec.low, spec.high):
        error_type = BelowRangeError if is_a_number and values < spec.low else ValueError
        raise error_type(f"the return {values} is outside {spec.return_range}; fix the env or spec")
    return float(np.clip(values, spec.low, spec.high))  # `outside` allows for rounding


def _discounted_sum(rewards: np.ndarray, spec: ReturnSpec) -> np.ndarray:
    """Return Σ γᵗ·rₜ up to the horizon, after checking each reward against its limits."""
    rewards = rewards[: spec.horizon]
    lowest, highest = spec.step_limits
    if outside(rewards, lowest, highest).any():
        error_type = BelowRangeError if (rewards < lowest).any() else ValueError
        raise error_type(f"a reward is NaN or outside {spec.step_limits}; fix the env or spec")
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(rewards @ spec.discounts[: len(rewards)])


def range_violation(value: float, spec: ReturnSpec) -> str:
    """Say why a measured range cannot widen to this return, or return "" if it can.

    Such a return, as one below `worst_return`, is an error. But the caller must count it before
    raising, or the policy's worst episodes would be dropped.
    """
    try:
        ranges.covering(spec, low=value, high=value)
    except ValueError as error:
        return str(error)
    return ""


def remember_if_outside(gate: SafetyGate, value: float, spec: ReturnSpec) -> None:
    """Make the gate remember a return that lies outside a measured range, for its later tests."""
    if not spec.automatic or spec.low <= value <= spec.high:
        return
    if value < spec.low:
        gate.remember_return(value)
    if not range_violation(value, spec):
        gate.remember(low=value, high=value)


def totals(
    quantities: Sequence[Quantity], outcome: ArrayLike, signals: Signals | None, spec: ReturnSpec
) -> list[float | None]:
    """Return what each constraint sums in a reported episode, or None outside its subgroup."""
    signals = signals or {}
    if not isinstance(signals, Mapping):
        raise ValueError(f"signals is {signals!r:.80}; map each name to its sum or its values")
    found: list[float | None] = []
    for quantity in quantities:
        total = _total(quantity, outcome, signals, spec)
        found.append(total if _is_in_subgroup(quantity, signals) else None)
    return found


def _total(quantity: Quantity, outcome: ArrayLike, signals: Signals, spec: ReturnSpec) -> float:
    """Return the episode's sum of the rewards, or of the signal, that a constraint concerns."""
    summed = getattr(quantity.outcome, "total", Total(RETURN))  # a plain return names none
    reported = outcome if summed.name == RETURN else _required(signals, summed.name)
    if not summed.is_plain_sum and spec.horizon > 1 and np.ndim(reported) == 0:
        raise ValueError(
            f"a constraint concerns the {summed.subject}, which a sum does not give; report a list "
            f"with each step's {'reward' if summed.name == RETURN else summed.name}"
        )
    if summed.name == RETURN:
        rewards = _finite_numbers(RETURN, outcome)[: spec.horizon]
        steps = rewards * spec.discounts[: len(rewards)]
    else:
        steps = _finite_numbers(summed.name, reported)[: spec.horizon]
    if summed.unsigned:  # a +1 and a −1 are two events, and must not add up to none
        steps = np.abs(steps)
    with np.errstate(over="ignore"):
        totals = summed.add_up(steps, np.array([0, len(steps)]))
        return float(summed.checked(totals)[0])


def _is_in_subgroup(quantity: Quantity, signals: Signals) -> bool:
    """Return whether a constraint concerns the episode. Every column that it names is required."""
    group = quantity.group
    if group is None:
        return True
    return group.has_member({name: _required(signals, name) for name in group.names})


def group_values(quantities: Sequence[Quantity], signals: Signals | None) -> GroupValues:
    """Return the values, of those that subgroups list, which a reported episode has."""
    groups = [quantity.group for quantity in quantities if quantity.group is not None]
    return frozenset(
        (name, value)
        for group in groups
        for name, listed in group.listed
        for value in listed
        if matches((signals or {})[name], value)
    )


def _required(signals: Signals, name: str) -> Any:
    value = signals.get(name)
    if value is None:
        raise ValueError(f"a constraint needs this episode's {name}; pass signals={{{name!r}: …}}")
    return value


def _finite_numbers(name: str, value: Any) -> np.ndarray:
    """Return a number, or a list of numbers, as a vector. Raise for anything else."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        values = np.atleast_1d(np.asarray(value, dtype=float))
        if values.ndim == 1 and values.size and np.isfinite(values).all():
            return values
    raise ValueError(
        f"{name} is {value!r:.80}; pass its sum or its steps' values, none of them NaN"
    )
