"""The fixed features of an observation, which a linear policy or a correction reads."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from safe_rl import _checks, _spaces, _trees
from safe_rl.policies import network
from safe_rl.policies.view import blocks

# A Fourier basis has (order + 1)^dimensions terms. It is the default only where that is at most 16.
_DEFAULT_FOURIER_ORDER = 3
_MOST_DEFAULT_FOURIER_DIMENSIONS = 2
# The length of a count's coarse features together, beside 1 for its own feature. It is a tuned
# value: more would blur ids, and less would keep neighbouring counts from sharing what they learn.
_COARSE_LENGTH = 0.6
# These limits are arbitrary. They trade memory against speed, and change no feature.
_MOST_FOURIER_TERMS = 4096
_MOST_DENSE_ONE_HOT = 64  # with more one-hot features, the table of features is sparse
# A batch is "wide" if it exceeds both of these. Its features are then made a block at a time.
_WIDE_OBSERVATION = 256  # values
_WIDE_BATCH = 1 << 24  # values


class Features:
    """`Features` scale Box values to [−1, 1], make discrete ones one-hot, and add a constant.

    For a Box they can instead be a Fourier basis of the scaled values.

    Args:
        fourier_order: The terms are cos(π·c·x) for c in {0, …, order}^dimensions, with x scaled to
            [0, 1]. 0 keeps the plain features. None picks 3 for a bounded Box of one or two values.
        input_range: `(low, high)` to scale a Box by, in place of its own limits. Dimensions
            without limits are not scaled, and go through tanh before a Fourier basis.
        open_ended: Read any number as the nearest in a Discrete space. Such a number may be a count
            as well as an id, so its half, its quarter and so on are one-hot too. Neighbouring
            counts share those coarse features.

    Attributes:
        size: The number of features.
        sparse: Whether a table of features is a SciPy sparse array.
        frequencies: With a Fourier basis, π·c for each term, shape (dimensions, size).
        is_bounded: With a Fourier basis, whether each dimension has both limits.
    """

    def __init__(
        self,
        space: spaces.Space,
        *,
        fourier_order: int | None = None,
        input_range: Any = None,
        open_ended: bool = False,
    ) -> None:
        if input_range is not None:
            if not isinstance(space, spaces.Box):
                raise ValueError("input_range scales Box observations only; leave it out")
            low, high = (np.broadcast_to(end, space.shape).astype(float) for end in input_range)
            space = spaces.Box(low, high, dtype=np.float64)
            input_range = [low, high]
        self.space = space
        self.input_range = input_range
        self.is_count = open_ended and _spaces.counts_from_zero(space)

        self._leaves: list[_Leaf] = []
        dimensions = 0
        for part in _trees.leaves(space):
            self._leaves.append(_Leaf.of(part, start=dimensions, is_count=self.is_count))
            dimensions = self._leaves[-1].stop
        self._n_values = sum(_spaces.values(leaf.space) for leaf in self._leaves)
        self.size = dimensions + 1
        self.sparse = sum(sum(leaf.one_hot_sizes) for leaf in self._leaves) > _MOST_DENSE_ONE_HOT

        if fourier_order is None:
            fourier_order = _default_fourier_order(space, dimensions)
        self.fourier_order = _checks.count("fourier_order", fourier_order, least=0)
        if self.fourier_order:
            self._set_up_fourier_basis(dimensions)

        self._is_flat_box = False
        if isinstance(space, spaces.Box) and len(space.shape) == 1 and not self.fourier_order:
            centre, radius = _spaces.centre_and_radius(space)
            self._is_flat_box = True
            self._centre = centre[:, None]
            self._inverse_radius = 1 / radius[:, None]

    def _set_up_fourier_basis(self, dimensions: int) -> None:
        space = self.space
        # Any order is refused well before 64 dimensions. The cap only keeps the power cheap.
        self.size = (self.fourier_order + 1) ** min(dimensions, 64)
        if not isinstance(space, spaces.Box) or self.size > _MOST_FOURIER_TERMS:
            raise ValueError(
                f"a Fourier basis needs Box observations and at most {_MOST_FOURIER_TERMS} "
                "terms; lower fourier_order, or use MlpPolicy"
            )
        coefficients = itertools.product(range(self.fourier_order + 1), repeat=dimensions)
        self.frequencies = np.pi * np.array(list(coefficients)).T
        is_bounded = (space.low > -_spaces.UNBOUNDED) & (space.high < _spaces.UNBOUNDED)
        self.is_bounded = is_bounded.ravel()

    @property
    def definition(self) -> list[Any]:
        """The values that two `Features` must share to be the same."""
        return [_spaces.to_state(self.space), self.fourier_order, self.is_count]

    def __call__(self, observations: _trees.Tree) -> Any:
        """Return the table of features, shape (n, size). It is a SciPy array if `sparse`."""
        if self._is_flat_box and observations.shape[1:] == self.space.shape:
            # Collection calls this at every step, so the commonest case skips the general code.
            columns = np.empty((self.size, len(observations)))
            np.multiply(observations.T - self._centre, self._inverse_radius, out=columns[:-1])
            columns[-1] = 1
            return columns.T
        pairs = zip(self._leaves, _trees.leaves(self.space, observations), strict=True)
        readings = [leaf.read(values) for leaf, (_, values) in pairs]
        if self.fourier_order:
            return self._fourier_table(readings[0])
        return self._sparse_table(readings) if self.sparse else self._dense_table(readings)

    def _fourier_table(self, scaled: np.ndarray) -> np.ndarray:
        x = np.where(self.is_bounded, np.clip(scaled, -1, 1), np.tanh(scaled))
        return np.cos((x + 1) / 2 @ self.frequencies)

    def _dense_table(self, readings: list[np.ndarray]) -> np.ndarray:
        n = len(readings[0])
        table = np.zeros((n, self.size), order="F")
        for leaf, reading in zip(self._leaves, readings, strict=True):
            if leaf.one_hot_sizes:
                table[np.arange(n)[:, None], leaf.start + reading] = leaf.hot_values
            else:
                table[:, leaf.start : leaf.stop] = reading
        table[:, -1] = 1
        return table

    def _sparse_table(self, readings: list[np.ndarray]) -> Any:
        from scipy import sparse

        # Every row has as many entries. They start out as the constant feature, which comes last.
        n = len(readings[0])
        row_entries = sum(reading.shape[1] for reading in readings) + 1
        entries = np.ones((n, row_entries))
        columns = np.full((n, row_entries), self.size - 1)
        filled = 0
        for leaf, reading in zip(self._leaves, readings, strict=True):
            own = slice(filled, filled + reading.shape[1])
            if leaf.one_hot_sizes:
                columns[:, own] = leaf.start + reading
                entries[:, own] = leaf.hot_values
            else:
                columns[:, own] = np.arange(leaf.start, leaf.stop)
                entries[:, own] = reading
            filled = own.stop
        row_starts = np.arange(n + 1) * row_entries
        return sparse.csr_array((entries.ravel(), columns.ravel(), row_starts), (n, self.size))

    def through(self, layers: network.Layers, observations: _trees.Tree) -> np.ndarray:
        """Return a network's outputs on the features. A wide batch goes a block at a time."""
        if not self._is_wide(observations):
            return network.forward(layers, self(observations))
        tables = (self(_trees.take(observations, rows)) for rows in blocks(observations, memory=1))
        return np.concatenate([network.forward(layers, table) for table in tables])

    def for_search(self, observations: _trees.Tree) -> Any:
        """Return the table of features, or for a wide batch an operator that multiplies alike.

        The operator holds no copy of the observations, and is as precise as float32.
        """
        if not self._is_wide(observations):
            return self(observations)
        from safe_rl.policies.wide import WideTable

        self(_trees.take(observations, slice(1)))  # refuses observations of another shape
        scales = [leaf.scale for leaf in self._leaves if leaf.scale is not None]
        if len(scales) < len(self._leaves):
            return WideTable(self, observations, column_scales=np.ones(self.size))

        # For Boxes alone, such as images, the operator divides its weights by the radius. That is
        # far less work than dividing every pixel in every product.
        centre, radius = np.hstack(scales)
        centre = centre.astype(np.float32)

        def centred(block: _trees.Tree) -> np.ndarray:
            table = np.empty((_trees.length(block), self.size), np.float32)
            pairs = zip(self._leaves, _trees.leaves(self.space, block), strict=True)
            for leaf, (_, values) in pairs:
                own = slice(leaf.start, leaf.stop)
                np.subtract(values.reshape(len(values), -1), centre[own], out=table[:, own])
            table[:, -1] = 1
            return table

        return WideTable(centred, observations, column_scales=np.append(1 / radius, 1))

    def _is_wide(self, observations: _trees.Tree) -> bool:
        if self._n_values <= _WIDE_OBSERVATION:
            return False
        return _trees.length(observations) * self._n_values > _WIDE_BATCH


def _default_fourier_order(space: spaces.Space, dimensions: int) -> int:
    is_small = dimensions <= _MOST_DEFAULT_FOURIER_DIMENSIONS
    if isinstance(space, spaces.Box) and is_small and space.is_bounded():
        return _DEFAULT_FOURIER_ORDER
    return 0


@dataclass(frozen=True)
class _Leaf:
    """A `_Leaf` makes the features of one part of the space, which is not a Dict or a Tuple.

    Attributes:
        start: The first of its columns in the table of features.
        stop: One past the last of those columns.
        scale: For a Box, its centre and its radius.
        one_hot_sizes: For a Discrete or MultiDiscrete, the size of each one-hot group of columns.
        hot_values: What each group holds in place of 1, or one value for them all.
        is_count: Whether the groups are a count, its half, its quarter and so on.
    """

    space: Any
    start: int
    stop: int
    scale: tuple[np.ndarray, np.ndarray] | None
    one_hot_sizes: list[int]
    hot_values: np.ndarray
    is_count: bool

    @classmethod
    def of(cls, space: spaces.Space, *, start: int, is_count: bool) -> "_Leaf":
        sizes = _one_hot_sizes(space, is_count)
        hot_values = np.ones(len(sizes) if is_count else 1)
        hot_values[1:] = _COARSE_LENGTH / np.sqrt(max(len(hot_values) - 1, 1))
        return cls(
            space=space,
            start=start,
            stop=start + (sum(sizes) or _spaces.values(space)),
            scale=_spaces.centre_and_radius(space) if isinstance(space, spaces.Box) else None,
            one_hot_sizes=sizes,
            hot_values=hot_values,
            is_count=is_count,
        )

    def read(self, values: np.ndarray) -> np.ndarray:
        """Return the features of a batch, or for a one-hot part the hot column of each group."""
        if values.shape[1:] != self.space.shape:
            raise ValueError(
                f"observations must have shape {self.space.shape}; transpose the images"
            )
        values = values.reshape(len(values), _spaces.values(self.space))
        if self.scale is not None:
            centre, radius = self.scale
            return (values - centre) / radius
        sizes = self.one_hot_sizes
        if not sizes:  # the bits of a MultiBinary are features already
            return values
        if self.is_count:
            hot = _spaces.nearest(values, sizes[0]) >> np.arange(len(sizes))
        else:
            from_zero = values - np.ravel(self.space.start)
            hot = _spaces.indices(from_zero, np.array(sizes), "observation")
        return hot + np.cumsum([0, *sizes[:-1]])


def _one_hot_sizes(space: spaces.Space, is_count: bool) -> list[int]:
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().tolist()
    if not isinstance(space, spaces.Discrete):
        return []
    largest = int(space.n) - 1
    n_groups = max(largest.bit_length(), 1) if is_count else 1
    return [(largest >> halvings) + 1 for halvings in range(n_groups)]
