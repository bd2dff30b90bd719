"""Finding whichever of a trial's size, gain and power the user has left out."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from safe_rl import _checks
from safe_rl.evaluation.planning.assumed import AssumedTrial
from safe_rl.evaluation.planning.piloted import PilotedTest
from safe_rl.evaluation.planning.power import Spread

_DEFAULT_POWER = 0.8
_MOST_EPISODES = 10**11
_FIRST_GUESS = 10**4  # episodes, for which the estimators are chosen at first
_ROUNDS = 3  # of choosing the estimators for a size, and then the size for the estimators
_PRECISION = 1.002  # a search stops once its two ends are within this factor
_SMALLEST_LEAD = 1e-9  # as a share of the greatest gain possible


@dataclass(frozen=True)
class Solver:
    """A `Solver` searches a trial's power over sizes or gains, which are in the env's units."""

    trial: AssumedTrial | PilotedTest
    span: float
    margin: float
    delta: float

    def completed(
        self, episodes: int | None, gain: float | None, power: float | None
    ) -> tuple[int, float, float]:
        """Return the size, the gain and the power, of which the user left one out."""
        if episodes is not None:
            episodes = _checks.count("episodes", episodes, least=2)
        if gain is not None:
            gain = self._checked(gain)
        if episodes is not None and gain is not None:
            if power is not None:
                raise ValueError("gain and episodes settle the power; leave one of the three out")
            return episodes, gain, self._power(self._spreads(gain, episodes), episodes)
        power = _checks.fraction("power", _DEFAULT_POWER if power is None else power)
        if power <= self.delta:
            raise ValueError(f"power is {power:g}; pass a chance well above δ, such as 0.8")
        if gain is not None:
            return self._least_size(gain, power), gain, power
        if episodes is None:
            raise ValueError("pass the gain to show as gain=, or the size of the log as episodes=")
        return episodes, self._least_gain(episodes, power), power

    def _checked(self, gain: float) -> float:
        if _checks.finite("gain", gain) + self.margin <= 0:
            raise ValueError(
                f"no number of episodes can pass a gain of {gain:g} with a margin of "
                f"{self.margin:g}; pass a gain above {0.0 - self.margin:g}"
            )
        least, greatest = (end * self.span for end in self.trial.gains)
        if not least <= gain <= greatest + _SMALLEST_LEAD * self.span:
            raise ValueError(
                f"no candidate could gain {gain:g}: with this baseline and these outcomes, a gain "
                f"lies in [{least:.4g}, {greatest:.4g}]"
            )
        return float(gain)

    def _spreads(self, gain: float, episodes: float) -> list[Spread]:
        return self.trial.spreads(gain / self.span, episodes, self.delta)

    def _power(self, spreads: list[Spread], episodes: float) -> float:
        size = self.trial.tested(episodes)
        threshold = -self.margin / self.span
        return float(np.mean([each.power(size, threshold, self.delta) for each in spreads]))

    def _least_size(self, gain: float, power: float) -> int:
        def size_for(spreads: list[Spread]) -> float:
            return _least(lambda size: self._power(spreads, size) >= power, 2, _MOST_EPISODES)

        episodes = float(_FIRST_GUESS)
        for _ in range(_ROUNDS):
            episodes = size_for(self._spreads(gain, episodes))
        if episodes == _MOST_EPISODES:
            raise ValueError(
                f"a gain of {gain:g} would take over {_MOST_EPISODES:,} episodes to show; plan "
                "for a larger one, or declare tighter limits"
            )
        return math.ceil(episodes)

    def _least_gain(self, episodes: int, power: float) -> float:
        least, greatest = (end * self.span + self.margin for end in self.trial.gains)

        def has_power(lead: float) -> bool:
            return self._power(self._spreads(lead - self.margin, episodes), episodes) >= power

        if greatest <= 0 or not has_power(greatest):
            raise ValueError(
                f"no gain that is possible would pass {power:.0%} of the time on {episodes:,} "
                "episodes; plan for more"
            )
        return _least(has_power, max(least, _SMALLEST_LEAD * greatest), greatest) - self.margin


def _least(is_enough: Callable[[float], bool], low: float, high: float) -> float:
    """Return the least number between two positive ones that is enough, or else the higher."""
    while high > _PRECISION * low:
        middle = math.sqrt(low * high)
        if is_enough(middle):
            high = middle
        else:
            low = middle
    return high
