"""The mean of one policy's outcomes, estimated and bounded as its episodes come in.

Outcomes are normalised, so that their range is [0, 1]. Under a clipped range they may lie outside
it. They must come in the order in which their episodes began.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from safe_rl.bounds import betting

# These two stand in place of an outcome. Being infinite, they survive any change of units.
LOST = -np.inf  # The episode never reported.
SKIPPED = np.inf  # The episode is outside the subgroup that a constraint concerns.


def clipped(outcomes: np.ndarray) -> np.ndarray:
    """Return the outcomes that count, each within [0, 1]. A lost episode counts as the worst."""
    return outcomes[outcomes != SKIPPED].clip(0, 1)


@dataclass(frozen=True)
class Sums:
    """`Sums` hold what an estimate of the mean needs to know of the outcomes so far.

    Attributes:
        episodes: How many episodes there were, skipped ones included.
        total: The sum of the outcomes, each clipped to [0, 1].
        excess: What the clipping took off that sum.
        below: How many outcomes were raised to 0.
        above: How many were lowered to 1.
        lost: How many episodes never reported. They count as 0.
        skipped: How many episodes were outside the subgroup. They do not count.
    """

    episodes: int = 0
    total: float = 0.0
    excess: float = 0.0
    below: int = 0
    above: int = 0
    lost: int = 0
    skipped: int = 0

    @property
    def members(self) -> int:
        """How many episodes count."""
        return self.episodes - self.skipped

    def mean(self, *, clip: bool) -> float:
        """Return the mean outcome, with or without clipping. It is 0 if no episode counts."""
        total = self.total if clip else self.total + self.excess
        return total / max(self.members, 1)

    def update(self, outcomes: np.ndarray) -> "Sums":
        """Return the sums with these outcomes added."""
        reported = outcomes[np.isfinite(outcomes)]
        within = reported.clip(0, 1)
        return Sums(
            episodes=self.episodes + len(outcomes),
            total=self.total + float(within.sum()),
            excess=self.excess + float((reported - within).sum()),
            below=self.below + int((reported < 0).sum()),
            above=self.above + int((reported > 1).sum()),
            lost=self.lost + int((outcomes == LOST).sum()),
            skipped=self.skipped + int((outcomes == SKIPPED).sum()),
        )


@dataclass(frozen=True)
class MeanBounds:
    """`MeanBounds` hold a lower and an upper betting bound on the mean of samples in [0, 1].

    Each holds at every moment, so the best value that it has had so far holds too.

    Attributes:
        lower: The highest lower bound so far.
        upper: The lowest upper bound so far.
        tally: The samples as counts on `betting.GRID`. Its size does not grow with their number.
        samples: The samples themselves, if they are kept. The bounds then use the peak of the
            wealth after every sample, which is slightly tighter than its value at each update.
    """

    lower: float = 0.0
    upper: float = 1.0
    tally: np.ndarray = field(default_factory=lambda: np.zeros(len(betting.GRID)))
    samples: np.ndarray | None = None

    def update(self, new: np.ndarray, delta: float, *, lost_as_best: int = 0) -> "MeanBounds":
        """Return the bounds after more samples.

        Args:
            new: The new samples.
            delta: The chance of error of each of the two bounds.
            lost_as_best: How many lost episodes there have been in all. The tally holds them as
                zeros, and the upper bound must count them as ones.
        """
        if not len(new):
            return self
        tally = self.tally + betting.tally(new)
        if self.samples is None:
            samples = None
            optimistic = tally.copy()
            optimistic[0] -= lost_as_best
            optimistic[-1] += lost_as_best
            lower = betting.from_counts(betting.GRID, tally, delta)
            upper = 1 - betting.from_counts(1 - betting.GRID, optimistic, delta)
        else:
            samples = np.concatenate([self.samples, new])
            lower = betting.betting(samples, delta)
            upper = 1 - betting.betting(1 - samples, delta)
        return MeanBounds(
            lower=max(self.lower, lower),
            upper=min(self.upper, upper),
            tally=tally,
            samples=samples,
        )

    def forecast(self, growth: float, delta: float) -> "MeanBounds":
        """Return the bounds that `growth` times as many such samples would give."""
        tally = self.tally * growth
        return replace(
            self,
            lower=betting.from_counts(betting.GRID, tally, delta),
            upper=1 - betting.from_counts(1 - betting.GRID, tally, delta),
        )

    def best_lower(self, best: float, remaining: int, delta: float) -> float:
        """Return the lower bound that would result if `remaining` more samples were all `best`."""
        tally = self.tally + remaining * betting.tally(np.array([best]))
        return max(self.lower, betting.from_counts(betting.GRID, tally, delta))
