"""`episodes_per_iteration="auto"`. A size is fixed before its episodes exist, from earlier ones."""

import math

from safe_rl.data.returns import ReturnSpec
from safe_rl.gate import Decision
from safe_rl.gate.floors import Tally
from safe_rl.search.standing import ConstraintEstimate

FEWEST, FIRST = 6, 24
_MOST_STEPS, _FOR_LIMITS = 100_000, 10  # an iteration's; and how many times that with constraints
_GROWTH = 1.5
_ROOM, _NEAREST = 1.6, 0.5  # widths of a bound, within this share of what the limit allows
_SHARE = 0.05
_UNSEEN, _NOISE = 1.6, 2.0
_EASE = 0.65  # how far long climbs may take a size below what the slack suggests
_USUAL_CLIMB = 0.7  # the share of a test's episodes that the deployed step's weights are worth


def needed(returns: Tally, threshold: float, spec: ReturnSpec, delta: float) -> float:
    """The episodes at which a test of the running policy would leave slack for a step.

    A bound on n episodes lies about log(1/δ)/n of the way down to the least return, for the
    failures that it may not have seen, and some standard errors below that.
    """
    if threshold <= spec.low:
        return 0.0
    if (slack := returns.mean - threshold) <= 0:
        return math.inf
    unseen, noise = (returns.mean - spec.low) / slack, (returns.deviation / slack) ** 2
    return -math.log(delta) * (_UNSEEN * unseen + _NOISE * noise)


def for_limit(standing: ConstraintEstimate, delta: float, size: int, so_far: int) -> float:
    """The same for a constraint. Near its limit or outside, enough to show a modest change.

    Only larger tests let a policy come nearer to a limit, so while one holds it back they grow
    with the episodes `so_far`.
    """
    relative = standing.quantity.relative
    reach = max(standing.slack, _NEAREST * (1 - standing.level if not relative else 1), 1e-4)
    reach = max(reach, -standing.slack / 4)
    sizes = (math.ceil(FEWEST * 1.1**power) for power in range(100))
    stepping = relative or standing.slack < 0
    enough = (n for n in sizes if _ROOM * standing.width(n, delta, relative=stepping) <= reach)
    held_back = standing.slack < 2 * _ROOM * standing.width(size, delta, relative=relative)
    return max(next(enough, math.inf), _SHARE * so_far * held_back)


def next_size(
    size: int, last: Decision, wanted: float | None, length: float, least_steps: int
) -> int:
    """The next iteration's episodes.

    Args:
        size: The last iteration's.
        wanted: What `needed` gives; None where only the verdicts can tell.
        length: The steps of an episode.
        least_steps: The fewest that the search wants to learn from at a time.
    """
    more = _FOR_LIMITS if len(last.checks) > 1 else 1
    if wanted is None:
        wanted = size / _GROWTH**0.5 if last.deployed else size * _GROWTH
    elif last.tested and not last.deployed:
        wanted = max(wanted, size * _GROWTH)
    elif last.tested and len(last.checks) == 1:
        # A policy that is improving fast has more slack than its last episodes show.
        shortness = last.bound.effective_sample_size / last.bound.episodes - _USUAL_CLIMB
        wanted = min(max(size * (1 + shortness), _EASE * wanted), wanted)
    wanted = min(max(wanted, size / _GROWTH**2), size * _GROWTH, _MOST_STEPS * more / length)
    return math.ceil(max(wanted, FEWEST, least_steps / length))


def affordable(size: int, length: float, most_steps: int) -> int:
    """Return the size, lowered so that episodes of that length fit into that many steps."""
    return min(size, max(int(most_steps / length), FEWEST))
