"""Gaussian actions in a Box, scored as the env received them.

A *draw* is the Gaussian's own sample. It is clipped to the Box or squashed into it by tanh, and
rounded, which gives the *action*. An action's *cell* is the interval of numbers that round to it.
"""

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike
from scipy.special import expit, log_ndtr

from safe_rl import _spaces
from safe_rl.policies.distributions import Movable, as_rows

_LOG_ROOT_TWO_PI = 0.5 * np.log(2 * np.pi)
# In standard deviations. The density barely changes across a narrower cell, so that cell is scored
# by the density at its middle, which is cheaper than its exact mass.
_WIDE_CELL = 1e-4
_LOG_STD_LIMIT = 200.0  # the square of such a deviation is still finite in float64
_LEAST_SQUASHED_LOG_STD = -28.0  # below this, float64 cannot tell the squashed draws apart
# How far a search's outputs may move the log deviation. It is arbitrary, and far beyond any use.
LOG_STD_SHIFT_LIMIT = 10
# In standard deviations. The Mills ratio is computed from a difference of two squares of this
# size, which would lose all its digits much further out.
_FARTHEST_TAIL = 1e4


class Gaussian(Movable):
    """A `Gaussian` draws each dimension apart, and clips or squashes the draw into a Box.

    The action is rounded to float32. On an edge of the Box it is scored by its probability, and
    inside by its density. Every Gaussian on one Box shares that measure, so clipped and squashed
    ones can be compared and mixed.

    Near the edges, tanh sends a wide interval of draws to a single float32. The density there is
    the exact mass of those draws over the gap between float32s, so the draw need not be logged.

    Args:
        mean: The mean of the draw, before clipping or tanh; shape (n, dimensions).
        log_std: The log deviation of the draw. It is broadcast to the same shape.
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
        self.space = space
        self.squash = squash
        self._dtype = _spaces.action_dtype(space)
        self.low, self.high = _spaces.action_limits(space)
        self.mean = np.asfortranarray(np.reshape(mean, (-1, len(self.low))), dtype=float)
        log_std = np.asfortranarray(log_std, dtype=float)
        if not (np.isfinite(self.mean).all() and np.isfinite(log_std).all()):
            raise ValueError("the policy gives NaN; check its weights and the observations")
        least_log_std = _LEAST_SQUASHED_LOG_STD if squash else -_LOG_STD_LIMIT
        self.log_std = np.broadcast_to(log_std.clip(least_log_std, _LOG_STD_LIMIT), self.mean.shape)
        if squash and not space.is_bounded():
            raise ValueError("a squashed Gaussian needs a bounded Box; give the actions limits")
        self.size = 2 * len(self.low)  # a search moves the means, then the log deviations
        # A search moves the mean in units of the Box's half-width, whatever the actions' scale.
        self._mean_unit = 1.0 if squash else _spaces.centre_and_radius(space)[1]

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        values = self.mean + np.exp(self.log_std) * rng.standard_normal(self.mean.shape)
        if self.squash:
            # This is tanh, measured from the nearer edge: beside an edge of 0, float32 is finer
            # than 1 + tanh can be.
            gap = expit(-2 * np.abs(values)) * (self.high - self.low)
            values = np.where(values < 0, self.low + gap, self.high - gap)
        # Draws that are scored as one value must reach the env as one, whatever its own limits.
        rounded = values.clip(self.low, self.high).astype(self._dtype)
        return rounded.clip(self.space.low.ravel(), self.space.high.ravel())

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        values = self._rounded(actions)
        low = self.low
        high = self.high
        with np.errstate(divide="ignore", invalid="ignore"):
            # By a change of variables, the density is φ(z)·dz/da for the standardised draw z.
            dz_da = np.exp(-self.log_std)
            z = (self._draw_of(values, low, high) - self.mean) * dz_da
            if self.squash:
                dz_da *= (high - low) / (2 * (values - low) * (high - values))
            terms = np.log(dz_da) - _LOG_ROOT_TWO_PI - z * z / 2

            # An action's cell is about |a|·eps wide, and an edge's holds a whole tail.
            precision = np.finfo(self._dtype)
            is_wide = (np.abs(values) + precision.tiny) * dz_da > _WIDE_CELL / float(precision.eps)
            is_wide |= (values == low) | (values == high)
            if is_wide.any():
                rows, columns = np.nonzero(is_wide)
                terms[rows, columns] = self._log_prob_of_cells(values[rows, columns], rows, columns)
        return terms.sum(axis=1)

    def shifted(self, outputs: np.ndarray) -> "Gaussian":
        mean_shift, log_std_shift = np.split(outputs, 2, axis=1)
        mean = self.mean + self._mean_unit * mean_shift
        log_std = self.log_std + np.clip(log_std_shift, -LOG_STD_SHIFT_LIMIT, LOG_STD_SHIFT_LIMIT)
        return Gaussian(mean, log_std, self.space, squash=self.squash)

    def score(self, actions: np.ndarray) -> np.ndarray:
        values = self._rounded(actions)
        inverse_std = np.exp(-self.log_std)
        is_fixed = self.low == self.high
        inner = values
        if self.squash:  # an edge's own draw is infinite, so take where the edge's cell ends
            inner = values.clip(self._cell_end(self.low, 1), self._cell_end(self.high, -1))
        with np.errstate(divide="ignore", invalid="ignore"):
            z = (self._draw_of(inner, self.low, self.high) - self.mean) * inverse_std
            z = np.where(is_fixed, 0, z)

        # `pull` is the derivative of the log-probability in mean/std. Inside the Box that is z. On
        # an edge it is the derivative of the tail's log-mass: ± the inverse Mills ratio φ/Φ.
        side = (values == self.high).astype(float) - (values == self.low)
        on_edge = side != 0
        pull = z.copy()
        tail = np.clip(-side[on_edge] * z[on_edge], -_FARTHEST_TAIL, _FARTHEST_TAIL)
        pull[on_edge] = side[on_edge] * np.exp(-(tail**2) / 2 - _LOG_ROOT_TWO_PI - log_ndtr(tail))

        has_density = ~(on_edge | is_fixed)  # only a density has the factor 1/std
        return np.hstack([pull * inverse_std * self._mean_unit, pull * z - has_density])

    def _rounded(self, actions: np.ndarray) -> np.ndarray:
        """Return actions rounded as `sample` rounds them, in float64, or refuse them."""
        n, dimensions = self.mean.shape
        values = as_rows(actions, n, width=dimensions)
        if values.dtype.kind == "f" and values.dtype != self._dtype:
            largest = np.finfo(self._dtype).max
            values = values.clip(-largest, largest)
        values = values.astype(self._dtype).astype(float, order="F")
        if not ((values >= self.low) & (values <= self.high)).all():
            raise ValueError(
                f"an action is NaN or outside {_spaces.one_line(self.space)}, so the policy cannot "
                "have taken it; check the actions' units, or use a policy built for them"
            )
        return values

    def _draw_of(self, values: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Return the draws that give these values: their artanh if squashed, else themselves."""
        if self.squash:
            return np.log((values - low) / (high - values)) / 2
        return values

    def _cell_end(self, values: np.ndarray, side: int) -> np.ndarray:
        """Return where each action's cell ends, below if `side` is −1 and above if it is 1."""
        towards = side * np.finfo(self._dtype).max
        return (values + np.nextafter(values.astype(self._dtype), towards)) / 2

    def _log_prob_of_cells(
        self, values: np.ndarray, rows: np.ndarray, columns: np.ndarray
    ) -> np.ndarray:
        """Return the exact log-mass of each action's cell; inside the Box, per unit of its width.

        `values` are single entries of the batch's actions, which lie at `rows` and `columns`.
        """
        low = self.low[columns]
        high = self.high[columns]
        mean = self.mean[rows, columns]
        inverse_std = np.exp(-self.log_std[rows, columns])
        left = self._cell_end(values, -1)
        right = self._cell_end(values, 1)
        # The mass is Φ(b) − Φ(a), between the standardised draws at the cell's ends.
        a = np.where(values == low, -np.inf, (self._draw_of(left, low, high) - mean) * inverse_std)
        b = np.where(values == high, np.inf, (self._draw_of(right, low, high) - mean) * inverse_std)
        a, b = np.where(
            a > -b, (-b, -a), (a, b)
        )  # mirrored into the lower tail, where Φ is precise
        log_mass = log_ndtr(b)
        is_inside = a > -np.inf
        share = -np.expm1(log_ndtr(a[is_inside]) - log_mass[is_inside])  # 1 − Φ(a)/Φ(b)
        log_mass[is_inside] += np.log(share / (right - left)[is_inside])
        return log_mass
