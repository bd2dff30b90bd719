"""The mathematics of a watch: one constraint's detectors, run over a stretch of episodes.

`gate/detector.py` gives a detector's statistic R, which grows while a mean is below its level.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from safe_rl.data.returns import ReturnSpec
from safe_rl.gate import detector
from safe_rl.gate.mean_floor import MeanFloor
from safe_rl.objectives.outcomes import Outcome

# A CVaR's pivots, as shares of the way from its limit to the best value. They are dense near the
# limit, because the gap between two neighbours is slack that the watch cannot see. Their number
# is a choice: more would leave less slack, and cost more time at each report.
_PIVOTS = np.append(0, np.geomspace(1 / 200, 1, 20))
_LOWEST_OUTCOME = -1e100  # in units of the range; any value that keeps the factors finite will do


@dataclass(frozen=True)
class Stretch:
    """Consecutive episodes, in the order in which they began. Each array has one entry an episode.

    Attributes:
        totals: What one constraint sums. It is NaN if unreported, or outside the subgroup.
        pending: Whether the episode is unreported, and still within the watch's patience.
        lost: Whether the episode counts as the worst, since it is overdue or its report failed.
    """

    totals: np.ndarray
    pending: np.ndarray
    lost: np.ndarray


@dataclass(frozen=True)
class Detector:
    """Looks for evidence that the mean of an outcome is below a level.

    Attributes:
        outcome: The number that each episode gives.
        level: The normalised level that the outcome's mean must keep.
        worst: The normalised outcome that a lost episode counts as.
    """

    outcome: Outcome
    level: float
    worst: float = 0.0

    def samples(self, stretch: Stretch) -> np.ndarray:
        """Return what each episode counts as.

        A pending episode counts as the best. That only lowers the statistic, so it holds up no
        others, and failures that finish first cannot cause a false alarm. An episode outside the
        subgroup counts as the level itself, which is no evidence either way.
        """
        spec = self.outcome.spec
        unknown = np.isnan(stretch.totals)
        with np.errstate(over="ignore"):
            x = spec.normalise(self.outcome.of_total(np.where(unknown, 0.0, stretch.totals)))
        # The detector needs no lower limit, so a loss below a measured range counts in full.
        x = x.clip(_LOWEST_OUTCOME if spec.automatic else 0, 1)
        x[unknown] = self.level
        x[stretch.pending] = 1
        x[stretch.lost] = self.worst
        return x


@dataclass(frozen=True)
class Alarm:
    """One constraint's part in a watch. It sounds when all of its detectors do.

    Attributes:
        mean_floor: The constraint, as a floor under a mean.
        detectors: One detector; or for a CVaR, one for each pivot.
    """

    mean_floor: MeanFloor
    detectors: tuple[Detector, ...]

    @classmethod
    def of(cls, mean_floor: MeanFloor, spec: ReturnSpec, lowest_return: float) -> "Alarm":
        """Return the alarm for a constraint.

        A CVaR that meets its limit does so at some pivot, so all of them must be refuted. A pivot
        between two of the grid's exceeds the lower one's outcome by at most their gap.

        Args:
            lowest_return: The lowest return that has been seen, or else the range's lower end.
        """
        quantity = mean_floor.quantity(spec)
        outcome = quantity.outcome
        if not outcome.needs_tuning:
            is_the_return = outcome.spec.automatic and mean_floor.sign > 0
            worst = spec.normalise(lowest_return) if is_the_return else 0.0
            only = Detector(outcome, level=mean_floor.level(quantity), worst=worst)
            return cls(mean_floor, detectors=(only,))
        pivots = mean_floor.floor + (mean_floor.best(spec) - mean_floor.floor) * _PIVOTS
        detectors = []
        for pivot, gap in zip(pivots, np.diff(pivots), strict=False):
            moved = outcome.at(pivot)
            level = moved.spec.normalise(mean_floor.floor - gap)
            detectors.append(Detector(moved, level=level))
        return cls(mean_floor, detectors=tuple(detectors))

    @property
    def at_rest(self) -> np.ndarray:
        """The statistic log R as a period begins, with shape (detectors, stakes)."""
        return np.array([detector.AT_REST] * len(self.detectors))

    def run(self, log_r: np.ndarray, stretch: Stretch, period_starts: Sequence[int]) -> np.ndarray:
        """Return log R after each episode, with shape (detectors, episodes, stakes).

        Args:
            log_r: The statistic before these episodes.
            period_starts: The places in the stretch at which a period begins, and so R is 0.
        """
        rows = []
        for each, before in zip(self.detectors, log_r, strict=True):
            first, *later = np.split(each.samples(stretch), period_starts)
            parts = [detector.log_statistics(before, first, each.level)]
            parts += [detector.log_statistics(detector.AT_REST, x, each.level) for x in later]
            rows.append(np.concatenate(parts))
        return np.array(rows)
