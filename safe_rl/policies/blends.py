"""Mixtures of two distributions over actions: what a `Mixture` policy gives for a batch."""

import numpy as np

from safe_rl.policies.distributions import Categorical, Distribution, Movable, movable

# Stands in for the logarithm of 0, where −∞ less −∞ would give NaN.
FINITE_LOG_ZERO = -1e300


def blend(first: Distribution, second: Distribution, weight: float) -> Distribution:
    """Return the mixture μ = (1 − weight)·first + weight·second of the thesis's §5.4.2."""
    if weight == 0:
        return first
    if weight == 1:
        return second
    if isinstance(first, Categorical) and isinstance(second, Categorical):
        with np.errstate(divide="ignore"):
            log_probs = np.log((1 - weight) * first.probs + weight * second.probs)
        return Categorical.normalised(log_probs, open_ended=first.open_ended and second.open_ended)
    return Blend(first, second, weight)


class Blend(Movable):
    """A `Blend` draws a whole action from `second` with probability `weight`, else from `first`.

    A search moves the two sides apart: the outputs are those of `first`, then those of `second`.
    """

    def __init__(self, first: Distribution, second: Distribution, weight: float) -> None:
        self.first = first
        self.second = second
        self.weight = weight
        self.size = getattr(first, "size", 0) + getattr(second, "size", 0)

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        first = self.first.sample(rng)
        second = self.second.sample(rng)
        takes_second = rng.random(len(first)) < self.weight
        return np.where(takes_second, second.T, first.T).T  # transposed, to choose whole rows

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        return self._mixed(self.first.log_prob(actions), self.second.log_prob(actions))

    def table(self) -> np.ndarray | None:
        first = self.first.table()
        second = self.second.table()
        if first is None or second is None:
            return None
        return self._mixed(first, second)

    def shifted(self, outputs: np.ndarray) -> "Blend":
        first = movable(self.first)
        second = movable(self.second)
        for_first, for_second = np.split(outputs, [first.size], axis=1)
        return Blend(first.shifted(for_first), second.shifted(for_second), self.weight)

    def restricted(self, masks: np.ndarray) -> "Blend":
        first = movable(self.first).restricted(masks)
        second = movable(self.second).restricted(masks)
        return type(self)(first, second, self.weight)

    def score(self, actions: np.ndarray) -> np.ndarray:
        return np.hstack(self._scores_of_sides(actions))

    def _mixed(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return the mixture's log-probabilities, given those of its sides."""
        return np.logaddexp(first + np.log1p(-self.weight), second + np.log(self.weight))

    def _scores_of_sides(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each side's score, times the chance that this side drew the action."""
        first = movable(self.first)
        second = movable(self.second)
        log_probs = np.maximum(self.log_prob(actions), FINITE_LOG_ZERO)
        from_second = self.weight * np.exp(second.log_prob(actions) - log_probs)[:, None]
        return (1 - from_second) * first.score(actions), from_second * second.score(actions)


class TiedBlend(Blend):
    """A `TiedBlend` is a blend whose two sides a search moves by the same outputs."""

    def __init__(self, first: Distribution, second: Distribution, weight: float) -> None:
        super().__init__(tied(first), tied(second), weight)
        self.size //= 2

    def shifted(self, outputs: np.ndarray) -> "TiedBlend":
        first = movable(self.first).shifted(outputs)
        second = movable(self.second).shifted(outputs)
        return TiedBlend(first, second, self.weight)

    def score(self, actions: np.ndarray) -> np.ndarray:
        first, second = self._scores_of_sides(actions)
        return first + second


def tied(distribution: Distribution) -> Movable:
    """Return the same distribution, with all the sides of a blend moved by the same outputs."""
    if type(distribution) is Blend:
        return TiedBlend(distribution.first, distribution.second, distribution.weight)
    return movable(distribution)
