"""Measuring and widening the range of the return, for `spec="auto"`.

A range that was fitted to the tested episodes would void their bound. So it is measured only on
episodes that are not tested, and from then on it can only widen.
"""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from safe_rl import identity
from safe_rl.data.ragged import Ragged
from safe_rl.data.returns import ReturnSpec, Span

Data = TypeVar("Data", bound=Ragged)

# How many of a table's episodes are set aside to measure its range. These values are choices: more
# episodes find more of the extreme returns, and leave fewer for the test.
_SHARE_SET_ASIDE = 0.1
_FEWEST_SET_ASIDE = 5
_MOST_SET_ASIDE = 2000
# A running total below this share of the largest reward is taken for rounding error, and set to 0.
_ROUNDING = 1e-9


def span(data: Ragged, episodes: np.ndarray | None = None) -> Span:
    """Return the lowest and the highest running total of rewards in any episode, 0 included.

    Args:
        data: The episodes.
        episodes: Flags for the episodes to look at. The others do not affect even the rounding.
    """
    rewards = data.discounted_rewards
    lengths = data.lengths
    if episodes is not None:
        rewards = rewards[np.repeat(episodes, lengths)]
        lengths = lengths[episodes]
    # One cumulative sum runs through all the episodes, and each subtracts what came before it.
    totals = np.cumsum(rewards)
    starts = np.cumsum(lengths) - lengths
    total_before = totals[starts] - rewards[starts]
    low = float((np.minimum.reduceat(totals, starts) - total_before).min(initial=0))
    high = float((np.maximum.reduceat(totals, starts) - total_before).max(initial=0))
    rounding_error = _ROUNDING * np.abs(rewards).max(initial=0)
    return (low if low < -rounding_error else 0.0, high if high > rounding_error else 0.0)


def hull(*spans: Span) -> Span:
    """Return the narrowest span that holds all the given ones."""
    return min(low for low, _ in spans), max(high for _, high in spans)


def widened(spec: ReturnSpec, seen: Span) -> ReturnSpec:
    """Return an automatic spec widened to allow for `seen`. A declared spec is returned as is."""
    if spec.seen is None:
        return spec
    return dataclasses.replace(spec, seen=hull(spec.seen, seen))


def covering(spec: ReturnSpec, low: float, high: float = -np.inf) -> ReturnSpec:
    """Return an automatic spec widened at each end where the return `low` or `high` lies outside.

    Unlike `widened`, this changes nothing for a return that lies within the range's padding. A
    declared spec is returned as is.

    Raises:
        ValueError: If `low` is below a declared `worst_return`.
    """
    if spec.seen is None:
        return spec
    spec.check_worst(low)
    seen_low, seen_high = spec.seen
    if spec.conditional and low < spec.low:
        seen_low = low
    if high > spec.high:
        seen_high = high
    if (seen_low, seen_high) == spec.seen:
        return spec
    return widened(spec, (seen_low, seen_high))


def shared(specs: Sequence[ReturnSpec]) -> ReturnSpec:
    """Return the spec of several sets of episodes together.

    Declared specs must be equal. Automatic specs are merged into one that covers all their ranges.
    """
    first = specs[0]
    if all(spec == first for spec in specs):
        return first
    spans = [spec.seen for spec in specs if spec.seen is not None]
    # The horizon of a table is only the length of its longest episode, so tables may differ in it.
    horizons = {0 if spec.set_aside else spec.horizon for spec in specs}
    worst_returns = {spec.worst_return for spec in specs}
    if len(spans) < len(specs) or len(horizons) > 1 or len(worst_returns) > 1:
        raise ValueError("these episodes have different ReturnSpecs; log them under the same one")
    return dataclasses.replace(
        first,
        horizon=max(spec.horizon for spec in specs),
        seen=hull(*spans),
        set_aside=max(spec.set_aside for spec in specs),
    )


def with_own_range(data: Data) -> Data:
    """Return a log with its range measured on some of its own episodes, which no bound will use.

    They are the episodes that come first in the order of `Episodes.split`. So they fall into the
    training part, where a search may still learn from them.
    """
    positions = identity.position(data.identities)
    count = round(_SHARE_SET_ASIDE * len(data))
    count = min(max(count, _FEWEST_SET_ASIDE), _MOST_SET_ASIDE, len(data))
    last_position = np.partition(positions, count - 1)[count - 1]
    spec = dataclasses.replace(
        data.spec,
        seen=span(data, positions <= last_position),
        set_aside=float(np.nextafter(last_position, 1)),  # a split takes what is strictly below
    )
    return dataclasses.replace(data, spec=spec)


def require_rewards(spec: ReturnSpec) -> ReturnSpec:
    """Return the spec, unless it is automatic and every reward that it has seen was 0."""
    if spec.seen == (0, 0):
        raise ValueError(
            "spec='auto' found no reward in the episodes that set its range; pass "
            "spec=ReturnSpec(horizon, return_range=(low, high), clip=True), or --horizon, "
            "--return-range and --clip on the command line"
        )
    return spec
