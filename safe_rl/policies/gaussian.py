"""Gaussian actions in a Box, scored as the env received them."""

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike
from scipy.special import expit, log_ndtr

from safe_rl import _spaces
from safe_rl.policies.distributions import Movable, rows

_LOG_ROOT_TWO_PI = 0.5 * np.log(2 * np.pi)
_WIDE_CELL = 1e-4  # in standard deviations: narrower cells are scored by their midpoint
_LOG_STD_LIMIT = 200.0  # its square stays finite
_LEAST_SQUASHED = -28.0  # log_std: below this, float64 cannot tell the squashed draws apart


class Gaussian(Movable):
    """A diagonal Gaussian draw, clipped to the Box or squashed into it by tanh, as float32.

    An action on an edge of the Box is scored by its probability, and one inside by its density.
    Every Gaussian on one Box shares that measure, so clipped and squashed ones can be compared and
    mixed. Near the edges tanh sends a wide cell of draws to a single float32; the density there is
    the cell's exact mass over its width, so the draw itself need not be logged.

    Args:
        mean: Of the draw, before clipping or tanh; shape (n, dimensions).
        log_std: Of the draw; broadcast to the same shape.
        space: The actions. A float64 Box gets float32 values too, and a float16 one its own.
        squash: Squash by tanh, as SAC does, in place of clipping.

    Examples:
        >>> import numpy as np
        >>> from gymnasium import spaces
        >>> from safe_rl.policies import Gaussian
        >>> torque = Gaussian([[1.0]], 0.0, spaces.Box(-1, 1, (1,)))
        >>> np.exp(torque.log_prob(np.array([[1.0]]))).round(2).tolist()  # half is clipped
        [0.5]
    """

    def __init__(
        self, mean: ArrayLike, log_std: ArrayLike, space: spaces.Box, *, squash: bool = False
    ) -> None:
        self.space, self.squash, self._grid = space, squash, _spaces.grid(space)
        self.low, self.high = _spaces.limits(space)
        self.mean = np.asfortranarray(np.reshape(mean, (-1, len(self.low))), dtype=float)
        log_std = np.asfortranarray(log_std, dtype=float)
        if not (np.isfinite(self.mean).all() and np.isfinite(log_std).all()):
            raise ValueError("the policy gives NaN; check its weights and the observations")
        log_std = log_std.clip(_LEAST_SQUASHED if squash else -_LOG_STD_LIMIT, _LOG_STD_LIMIT)
        self.log_std = np.broadcast_to(log_std, self.mean.shape)
        if squash and not space.is_bounded():
            raise ValueError("a squashed Gaussian needs a bounded Box; give the actions limits")
        self.size = 2 * len(self.low)
        self._unit = 1.0 if squash else centre_and_radius(space)[1]

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        draw = self.mean + np.exp(self.log_std) * rng.standard_normal(self.mean.shape)
        if self.squash:
            # Measured from the nearer edge: beside an edge of 0, float32 is finer than 1 + tanh.
            gap = expit(-2 * np.abs(draw)) * (self.high - self.low)
            draw = np.where(draw < 0, self.low + gap, self.high - gap)
        # Draws that are scored as one value must reach the env as one, whatever its own limits.
        rounded = draw.clip(self.low, self.high).astype(self._grid)
        return rounded.clip(self.space.low.ravel(), self.space.high.ravel())

    def _received(self, actions: np.ndarray) -> np.ndarray:
        values, most = rows(actions, *self.mean.shape), np.finfo(self._grid).max
        if values.dtype.kind == "f" and values.dtype != self._grid:
            values = values.clip(-most, most)
        values = values.astype(self._grid).astype(float, order="F")
        if not ((values >= self.low) & (values <= self.high)).all():
            raise ValueError(
                f"an action is NaN or outside {_spaces.one_line(self.space)}, so the policy cannot "
                "have taken it; check the actions' units, or use a policy built for them"
            )
        return values

    def _boundary(self, values: np.ndarray, side: int) -> np.ndarray:
        """Where the cell of the numbers that round to each value ends, below (−1) or above (1)."""
        end = side * np.finfo(self._grid).max
        return (values + np.nextafter(values.astype(self._grid), end)) / 2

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
            grid = np.finfo(self._grid)
            coarse = (np.abs(values) + grid.tiny) * slope > _WIDE_CELL / float(grid.eps)
            coarse |= (values == low) | (values == high)
            if coarse.any():
                row, column = np.nonzero(coarse)
                terms[row, column] = self._cells(values[row, column], row, column)
        return terms.sum(axis=1)

    def _cells(self, values: np.ndarray, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        """log of the mass of the draws that round to `values`, over the cell's width if inside."""
        low, high = self.low[column], self.high[column]
        mean, slope = self.mean[row, column], np.exp(-self.log_std[row, column])
        left, right = self._boundary(values, -1), self._boundary(values, 1)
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
        inner, fixed = values, self.low == self.high
        if self.squash:
            inner = values.clip(self._boundary(self.low, 1), self._boundary(self.high, -1))
        with np.errstate(divide="ignore", invalid="ignore"):
            z = np.where(fixed, 0, (self._draw(inner, self.low, self.high) - self.mean) * slope)
        # On an edge, the derivative of the tail's mass: ∓ the inverse Mills ratio.
        side = (values == self.high).astype(float) - (values == self.low)
        edge, pull = side != 0, z.copy()
        tail = np.clip(-side[edge] * z[edge], -1e4, 1e4)
        pull[edge] = side[edge] * np.exp(-(tail**2) / 2 - _LOG_ROOT_TWO_PI - log_ndtr(tail))
        return np.hstack([pull * slope * self._unit, pull * z - ~(edge | fixed)])


def centre_and_radius(space: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """The middle and half-width of each flattened dimension; 0 and 1 where it has no limits."""
    low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
    bounded = (low > -1e30) & (high < 1e30) & (low < high)
    low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
    return (low + high) / 2, (high - low) / 2
