"""What the tracks of one constraint show together: its limits, its `Bound` and a forecast.

Each function takes the constraint's tracks. The first is on the range that was fixed before the
test. A second is present if returns have fallen outside a measured range, and is on a range that
holds them. The bound must clear the floor on both.
"""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import brentq

from safe_rl.evaluation.results import Bound, Clipping
from safe_rl.gate.diagnosis import FORECAST_ROOM, MOST_EPISODES, to_two_digits
from safe_rl.gate.tracks import CANDIDATE, Track

_LOG_TOLERANCE = 0.01  # a forecast to within 1% is enough, since only two digits are reported


def limits(tracks: Sequence[Track]) -> tuple[float, float]:
    """Return the lower and the upper bound on the constraint's quantity, in the env's units."""
    lower = min(track.limits[0] for track in tracks)
    # A pass needs every track, so the lowest upper bound is the one that can rule a pass out.
    upper = min(track.limits[1] for track in tracks)
    return lower, upper


def bound(tracks: Sequence[Track], *, delta: float, method: str, notes: Sequence[str]) -> Bound:
    """Return the constraint's lower bound with its diagnostics.

    Args:
        tracks: The constraint's tracks.
        delta: The chance that the bound is too high.
        method: The name of the bound's method.
        notes: What the bound must say of how the episodes were run.
    """
    first = tracks[0]
    widest = tracks[-1]
    members = first.sums[CANDIDATE].members
    lower, _ = limits(tracks)
    own_notes = list(first.quantity.notes)
    clipping = None
    if first.spec.clip:
        sums = [first.sums[arm] for arm in first.arms]
        clipping = Clipping.of(
            first.spec,
            below=sum(each.below for each in sums),
            above=sum(each.above for each in sums),
            unclipped_estimate=first.estimate(clip=False),
            widened=widest.spec,
        )
        own_notes.append(clipping.note(max(sum(each.members for each in sums), 1)))
    return Bound.on_policy(
        lower=lower,
        mean=widest.estimate(clip=True) if members else lower,
        episodes=members,
        delta=delta,
        relative=first.compares,
        notes=(*own_notes, *notes),
        clipping=clipping,
        method=method,
    )


def episodes_needed(tracks: Sequence[Track], *, episodes: int, delta: float) -> int | None:
    """Forecast how many episodes of the candidate a new test would need, if any number would do.

    Args:
        tracks: The constraint's tracks.
        episodes: How many episodes of the candidate the tracks have seen.
        delta: The δ that each bound of the new test would get.
    """

    def surplus(log_episodes: float) -> float:
        growth = np.exp(log_episodes) / episodes
        lower = min(track.forecast(growth, delta).limits[0] for track in tracks)
        return lower - tracks[0].demand.floor

    log_most = np.log(MOST_EPISODES)
    if not episodes or surplus(log_most) < 0:
        return None
    log_needed = np.log(episodes)
    if surplus(log_needed) < 0:
        log_needed = brentq(surplus, log_needed, log_most, xtol=_LOG_TOLERANCE)
    return max(to_two_digits(FORECAST_ROOM * np.exp(log_needed)), episodes + 1)
