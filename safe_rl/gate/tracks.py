"""One constraint's part in an on-policy test: its bounds, and the share of traffic they allow.

An *arm* is one of the two policies that run: the incumbent or the candidate. In a simulator the
arms are *paired*, which means that they play episodes from the same seeds. In a *staged* rollout
they share live traffic, and each arm's mean is bounded apart.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from safe_rl.bounds.base import BoundMethod
from safe_rl.data.returns import ReturnSpec
from safe_rl.estimators.quantity import Quantity
from safe_rl.estimators.samples import Samples
from safe_rl.gate.mean_floor import MeanFloor
from safe_rl.gate.running_mean import SKIPPED, MeanBounds, Sums, clipped

INCUMBENT = "incumbent"
CANDIDATE = "candidate"
ARMS = (INCUMBENT, CANDIDATE)
# Paired episodes are bounded as one series: the candidate's outcome, or its gain within each pair.
_PAIRS = "pairs"
# Against "incumbent" both arms' bounds matter, so neither should go short of episodes.
_EVEN_SHARE = 0.5


def safe_share(incumbent: float, candidate: float, rho_minus: float) -> float:
    """Return the largest ε with (1 − ε)·incumbent + ε·candidate ≥ ρ₋, for two lower bounds."""
    if incumbent < rho_minus:
        return 0.0
    if candidate >= rho_minus:
        return 1.0
    return (incumbent - rho_minus) / (incumbent - candidate)


def affordable_share(incumbent: float, candidate: float, margin: float) -> float:
    """Return the largest ε with ε·(incumbent − candidate) ≤ margin.

    The incumbent's value is an upper bound, and the candidate's a lower one.
    """
    return margin / max(incumbent - candidate, margin)


@dataclass(frozen=True)
class Track:
    """A `Track` holds the evidence on one constraint, under one range of outcomes.

    Attributes:
        demand: The constraint, as a floor under a mean.
        quantity: What is bounded. Its spec gives the range.
        sums: The sums of each arm's outcomes.
        bounds: The bounds on each arm's mean. Paired episodes have a single entry.
    """

    demand: MeanFloor
    quantity: Quantity
    sums: Mapping[str, Sums]
    bounds: Mapping[str, MeanBounds]

    @classmethod
    def start(cls, demand: MeanFloor, quantity: Quantity, *, paired: bool) -> "Track":
        """Return a track that has seen no episode."""
        if paired:
            bounds = {_PAIRS: MeanBounds(samples=np.empty(0))}
        else:
            bounds = {arm: MeanBounds() for arm in ARMS}
        sums = {arm: Sums() for arm in ARMS}
        return cls(demand=demand, quantity=quantity, sums=sums, bounds=bounds)

    @property
    def spec(self) -> ReturnSpec:
        """The range by which the track's outcomes are normalised."""
        return self.quantity.outcome.spec

    @property
    def compares(self) -> bool:
        """Whether the track bounds the candidate's gain over the incumbent."""
        return self.demand.comparator.is_policy

    @property
    def arms(self) -> tuple[str, ...]:
        """The arms on which the track's verdict rests."""
        return ARMS if self.compares else (CANDIDATE,)

    @property
    def is_trivial(self) -> bool:
        """Whether the floor is so low that no policy could fall below it."""
        return self.demand.is_trivial(self.quantity)

    def in_units(self, outcome: float) -> float:
        """Convert a normalised outcome to the env's units."""
        return self.spec.low + outcome * self.spec.span

    def update(self, outcomes: Mapping[str, np.ndarray], delta: float) -> "Track":
        """Return the track after more normalised outcomes, by arm. Each bound errs at `delta`."""
        if _PAIRS in self.bounds:
            return self._update_pairs(outcomes, delta)
        sums = dict(self.sums)
        bounds = dict(self.bounds)
        for arm, new in outcomes.items():
            sums[arm] = sums[arm].update(new)
            # The candidate must match the incumbent's upper bound, so losses must not lower it.
            lost_as_best = sums[arm].lost if arm == INCUMBENT else 0
            bounds[arm] = bounds[arm].update(clipped(new), delta, lost_as_best=lost_as_best)
        return replace(self, sums=sums, bounds=bounds)

    def _update_pairs(self, outcomes: Mapping[str, np.ndarray], delta: float) -> "Track":
        """Return the track after more pairs. A pair counts only if both are in the subgroup."""
        skipped = np.any([outcomes[arm] == SKIPPED for arm in self.arms], axis=0)
        kept = {arm: np.where(skipped, SKIPPED, outcomes[arm]) for arm in self.arms}
        sums = {arm: self.sums[arm].update(kept[arm]) for arm in self.arms}
        samples = clipped(kept[CANDIDATE])
        if self.compares:
            gains = samples - clipped(kept[INCUMBENT])
            samples = (gains + 1) / 2  # from [−1, 1] to [0, 1]
        bounds = self.bounds[_PAIRS].update(samples, delta)
        return replace(self, sums={**self.sums, **sums}, bounds={_PAIRS: bounds})

    def with_final_bound(self, method: BoundMethod, delta: float, seed: int | None) -> "Track":
        """Return the paired track, with its lower bound raised by a bound for a fixed size.

        Such a bound is valid only once, when all the episodes have run.
        """
        bounds = self.bounds[_PAIRS]
        if bounds.samples is None or len(bounds.samples) < max(method.least_samples, 2):
            return self
        least = self.quantity.least
        values = least + (1 - least) * bounds.samples
        no_weights = np.zeros(len(values))
        samples = Samples(values, low=least, high=1.0, log_weights=no_weights, outcomes=values)
        lower = samples.lower(method, delta, seed, in_order=True)
        final = (lower - least) / (1 - least)  # back to [0, 1], where the betting bounds are
        return replace(self, bounds={_PAIRS: replace(bounds, lower=max(bounds.lower, final))})

    @property
    def limits(self) -> tuple[float, float]:
        """The lower and upper bound on what must reach the floor, in the env's units."""
        if _PAIRS in self.bounds:
            least = self.quantity.least
            lower = least + (1 - least) * self.bounds[_PAIRS].lower
            upper = least + (1 - least) * self.bounds[_PAIRS].upper
        else:
            lower = self.bounds[CANDIDATE].lower
            upper = self.bounds[CANDIDATE].upper
            if self.compares:
                lower -= self.bounds[INCUMBENT].upper
                upper -= self.bounds[INCUMBENT].lower
        return self.quantity.in_user_units(lower), self.quantity.in_user_units(upper)

    @property
    def is_cleared(self) -> bool:
        """Whether the lower bound has reached the floor."""
        return self.limits[0] >= self.demand.floor

    @property
    def is_refuted(self) -> bool:
        """Whether the upper bound has fallen below the floor."""
        return self.limits[1] < self.demand.floor

    def estimate(self, *, clip: bool) -> float:
        """Return the candidate's mean outcome, or its gain, in the env's units."""
        mean = self.sums[CANDIDATE].mean(clip=clip)
        if self.compares:
            mean -= self.sums[INCUMBENT].mean(clip=clip)
        return self.quantity.in_user_units(mean)

    def forecast(self, growth: float, delta: float) -> "Track":
        """Return the track with the bounds that `growth` times as many episodes would give."""
        bounds = {name: each.forecast(growth, delta) for name, each in self.bounds.items()}
        return replace(self, bounds=bounds)

    def could_clear(self, best: float, max_episodes: int, delta: float) -> bool:
        """Return whether a staged candidate would pass if every outcome to come were `best`."""
        remaining = max(max_episodes - self.sums[CANDIDATE].episodes, 0)
        lower = self.bounds[CANDIDATE].best_lower(self.spec.normalise(best), remaining, delta)
        if self.compares:
            lower -= self.bounds[INCUMBENT].lower  # its upper bound can hardly end below this
        return self.quantity.in_user_units(lower) >= self.demand.floor

    @property
    def share(self) -> float:
        """The largest share of the traffic that a staged candidate may have.

        The mean of the traffic's outcome is linear in the share, whatever the statistic.
        """
        candidate = self.in_units(self.bounds[CANDIDATE].lower)
        if self.compares:
            incumbent = self.in_units(self.bounds[INCUMBENT].upper)
            share = affordable_share(
                incumbent=incumbent, candidate=candidate, margin=-self.demand.floor
            )
            return min(share, _EVEN_SHARE)
        incumbent = self.in_units(self.bounds[INCUMBENT].lower)
        return safe_share(incumbent=incumbent, candidate=candidate, rho_minus=self.demand.floor)
