"""Gaussian actions in a Box, scored as the env received them."""

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike
from scipy.special import log_ndtr

from safe_rl.policies.distributions import Movable, rows

_LOG_ROOT_TWO_PI = 0.5 * np.log(2 * np.pi)
_WIDE_CELL = 1e-4  # in standard deviations: narrower cells are scored by their midpoint


class Gaussian(Movable):
    """A diagonal Gaussian draw, clipped to the Box or squashed into it by tanh, as float32.

    An action on an edge of the Box is scored by its probability, and one inside by its density.
    Every Gaussian on one Box shares that measure, so clipped and squashed ones can be compared and
    mixed. Near the edges tanh sends a wide cell of draws to a single float32; the density there is
    the cell's exact mass over its width, so the draw itself need not be logged.

    Args:
        mean: Of the draw, before clipping or tanh; shape (n, dimensions).
        log_std: Of the draw; broadcast to the same shape.
    """

    def __init__(
        self, mean: ArrayLike, log_std: ArrayLike, space: spaces.Box, *, squash: bool = False
    ) -> None:
        self.space, self.squash = space, squash
        self.low, self.high = (
            limit.ravel().astype(np.float32).astype(float) for limit in (space.low, space.high)
        )
        self.mean = np.asfortranarray(np.reshape(mean, (-1, len(self.low))), dtype=float)
        self.log_std = np.broadcast_to(np.asfortranarray(log_std, dtype=float), self.mean.shape)
        if not (np.isfinite(self.mean).all() and np.isfinite(self.log_std).all()):
            raise ValueError("the policy gives NaN; check its weights and the observations")
        if squash and not space.is_bounded():
            raise ValueError("a squashed Gaussian needs a bounded Box; give the actions limits")
        self.size = 2 * len(self.low)
        self._unit = 1.0 if squash else centre_and_radius(space)[1]

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        draw = self.mean + np.exp(self.log_std) * rng.standard_normal(self.mean.shape)
        if self.squash:
            draw = self.low + (np.tanh(draw) + 1) / 2 * (self.high - self.low)
        return np.clip(draw.astype(np.float32), self.space.low.ravel(), self.space.high.ravel())

    def _received(self, actions: np.ndarray) -> np.ndarray:
        values = rows(actions, *self.mean.shape).astype(np.float32).astype(float, order="F")
        if not ((values >= self.low) & (values <= self.high)).all():
            raise ValueError("an action is NaN or outside the Box; log actions after clipping them")
        return values

    def _draw(self, values: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return np.log((values - low) / (high - values)) / 2 if self.squash else values

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        values, low, high = self._received(actions), self.low, self.high
        with np.errstate(divide="ignore", invalid="ignore"):
            slope = np.exp(-self.log_std)  # of the standardised draw in the action
            z = (self._draw(values, low, high) - self.mean) * slope
            if self.squash:
                slope *= (high - low) / (2 * (values - low) * (high - values))
            terms = np.log(slope) - _LOG_ROOT_TWO_PI - z * z / 2
            coarse = (np.abs(values) * slope > _WIDE_CELL * 2**23) | (values == low)
            coarse |= values == high
            if coarse.any():
                row, column = np.nonzero(coarse)
                terms[row, column] = self._cells(values[row, column], row, column)
        return terms.sum(axis=1)

    def _cells(self, values: np.ndarray, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        """log of the mass of the draws that round to `values`, over the cell's width if inside."""
        low, high = self.low[column], self.high[column]
        mean, slope = self.mean[row, column], np.exp(-self.log_std[row, column])
        single = values.astype(np.float32)
        left = (values + np.nextafter(single, np.float32(-np.inf))) / 2
        right = (values + np.nextafter(single, np.float32(np.inf))) / 2
        a = np.where(values == low, -np.inf, (self._draw(left, low, high) - mean) * slope)
        b = np.where(values == high, np.inf, (self._draw(right, low, high) - mean) * slope)
        a, b = np.where(a > -b, (-b, -a), (a, b))  # the lower tail keeps its precision
        mass = log_ndtr(b)
        inside = a > -np.inf
        mass[inside] += np.log(
            -np.expm1(log_ndtr(a[inside]) - mass[inside]) / (right - left)[inside]
        )
        return mass

    def shifted(self, outputs: np.ndarray) -> "Gaussian":
        mean, log_std = np.split(outputs, 2, axis=1)
        log_std = self.log_std + np.clip(log_std, -10, 10)
        return Gaussian(self.mean + self._unit * mean, log_std, self.space, squash=self.squash)

    def score(self, actions: np.ndarray) -> np.ndarray:
        values, slope = self._received(actions), np.exp(-self.log_std)
        with np.errstate(divide="ignore"):
            draw = self._draw(values, self.low, self.high)
        z = ((np.clip(draw, -9, 9) if self.squash else draw) - self.mean) * slope
        # On an edge, the derivative of the tail's mass: ∓ the inverse Mills ratio.
        side = (values == self.high).astype(float) - (values == self.low)
        edge, pull = side != 0, z.copy()
        tail = np.clip(-side[edge] * z[edge], -1e4, 1e4)
        pull[edge] = side[edge] * np.exp(-(tail**2) / 2 - _LOG_ROOT_TWO_PI - log_ndtr(tail))
        return np.hstack([pull * slope * self._unit, pull * z - ~edge])


def centre_and_radius(space: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """The middle and half-width of each flattened dimension; 0 and 1 where it has no limits."""
    low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
    bounded = (low > -1e30) & (high < 1e30) & (low < high)
    low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
    return (low + high) / 2, (high - low) / 2
