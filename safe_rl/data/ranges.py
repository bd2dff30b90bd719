"""`spec="auto"`: a range for the return, from episodes that are not tested."""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from safe_rl import identity
from safe_rl.data.ragged import Ragged
from safe_rl.data.returns import ReturnSpec, Span

Data = TypeVar("Data", bound=Ragged)
_SHARE, _FEWEST, _MOST = 0.1, 5, 2000  # of the episodes of a log that are set aside


def span(data: Ragged, episodes: np.ndarray | None = None) -> Span:
    """Return the lowest and the highest running total of rewards, 0 included.

    Args:
        episodes: Flags for those to look at. No other episode plays a part, even in the rounding.
    """
    rewards = data.discounted_rewards
    lengths = data.lengths
    if episodes is not None:
        rewards = rewards[np.repeat(episodes, lengths)]
        lengths = lengths[episodes]
    totals = np.cumsum(rewards)
    starts = np.cumsum(lengths) - lengths
    before = totals[starts] - rewards[starts]
    low = float((np.minimum.reduceat(totals, starts) - before).min(initial=0))
    high = float((np.maximum.reduceat(totals, starts) - before).max(initial=0))
    # What is far below the rewards' own size is only the rounding of that subtraction.
    dust = 1e-9 * np.abs(rewards).max(initial=0)
    return low if low < -dust else 0.0, high if high > dust else 0.0


def hull(*spans: Span) -> Span:
    """The least span that holds them all."""
    return min(low for low, _ in spans), max(high for _, high in spans)


def widened(spec: ReturnSpec, seen: Span) -> ReturnSpec:
    """An automatic spec that allows for that span too; a declared one as it is."""
    return spec if spec.seen is None else dataclasses.replace(spec, seen=hull(spec.seen, seen))


def covering(spec: ReturnSpec, low: float, high: float = -np.inf) -> ReturnSpec:
    """Widen an automatic range at each end that these returns lie beyond.

    A return below a declared `worst_return` is an error.
    """
    if spec.seen is None:
        return spec
    spec.check_worst(low)
    seen_low, seen_high = spec.seen
    if spec.conditional and low < spec.low:
        seen_low = low
    if high > spec.high:
        seen_high = high
    return spec if (seen_low, seen_high) == spec.seen else widened(spec, (seen_low, seen_high))


def shared(specs: Sequence[ReturnSpec]) -> ReturnSpec:
    """The spec of several sets of episodes together. Automatic ranges give way to a wider one."""
    first = specs[0]
    if all(spec == first for spec in specs):
        return first
    spans = [spec.seen for spec in specs if spec.seen is not None]
    # The horizon of a table is merely the length of its longest episode.
    horizons = {0 if spec.set_aside else spec.horizon for spec in specs}
    worst_returns = {spec.worst_return for spec in specs}
    if len(spans) < len(specs) or len(horizons) > 1 or len(worst_returns) > 1:
        raise ValueError("these episodes have different ReturnSpecs; log them under the same one")
    horizon, set_aside = max(s.horizon for s in specs), max(s.set_aside for s in specs)
    return dataclasses.replace(first, horizon=horizon, seen=hull(*spans), set_aside=set_aside)


def with_own_range(data: Data) -> Data:
    """A log whose range comes from a part of it, which no bound will then use.

    That part comes first in the permanent split, so a search may still learn from it.
    """
    places = identity.position(data.identities)
    count = min(max(round(_SHARE * len(data)), _FEWEST), _MOST, len(data))
    last = np.partition(places, count - 1)[count - 1]
    spec = dataclasses.replace(
        data.spec, seen=span(data, places <= last), set_aside=float(np.nextafter(last, 1))
    )
    return dataclasses.replace(data, spec=spec)


def require_rewards(spec: ReturnSpec) -> ReturnSpec:
    """Refuse an automatic range that no reward has shaped."""
    if spec.seen == (0, 0):
        raise ValueError(
            "spec='auto' found no reward in the episodes that set its range; pass "
            "spec=ReturnSpec(horizon, return_range=(low, high), clip=True), or --horizon, "
            "--return-range and --clip on the command line"
        )
    return spec
