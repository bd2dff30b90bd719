"""Fixed features of an observation."""

import itertools
from typing import Any

import numpy as np
from gymnasium import spaces

from safe_rl import _checks, _spaces, _trees
from safe_rl.policies import network
from safe_rl.policies.gaussian import centre_and_radius
from safe_rl.policies.view import View, blocks

_MOST_FOURIER_TERMS = 4096
_MOST_DENSE = 64  # one-hot features
_SHARED = 0.6  # the length of a count's coarse features together; more would blur ids
_NARROW = 256  # values in an observation
_MOST_HELD = 1 << 24  # numbers; the features of a larger batch are made as they are needed


class Features:
    """Box values scaled to [−1, 1], discrete ones one-hot, and a constant; or their Fourier basis.

    Args:
        fourier_order: The terms are cos(π·c·x) for c in {0, …, order}^dimensions, with x scaled to
            [0, 1]. 0 keeps the plain features. None picks 3 for a bounded Box of one or two values.
        input_range: `(low, high)` to scale a Box by, in place of its own limits. Dimensions
            without limits are not scaled, and go through tanh before a Fourier basis.
        open_ended: Read any number as the nearest in a Discrete space. It may be a count as well
            as an id, so its halves, quarters and so on are one-hot too: neighbours share those.
    """

    def __init__(
        self,
        space: spaces.Space,
        fourier_order: int | None,
        input_range: Any,
        open_ended: bool = False,
    ) -> None:
        if input_range is not None:
            if not isinstance(space, spaces.Box):
                raise ValueError("input_range scales Box observations only; leave it out")
            low, high = (np.broadcast_to(x, space.shape).astype(float) for x in input_range)
            space, input_range = spaces.Box(low, high, dtype=np.float64), [low, high]
        self.space, self.input_range = space, input_range
        self.is_count = open_ended and _spaces.counts_from_zero(space)
        parts = _trees.leaves(space)
        self._scales = [centre_and_radius(p) if isinstance(p, spaces.Box) else None for p in parts]
        self._sizes = [self._one_hot_sizes(part) for part in parts]
        widths = [sum(s) or _spaces.values(p) for p, s in zip(parts, self._sizes, strict=True)]
        dimensions, self._values = sum(widths), sum(map(_spaces.values, parts))
        self._starts = [0, *itertools.accumulate(widths)]
        self._ones = np.ones(len(self._sizes[0]) if self.is_count else 1)
        self._ones[1:] = _SHARED / np.sqrt(max(len(self._ones) - 1, 1))
        self.sparse = sum(map(sum, self._sizes)) > _MOST_DENSE
        if fourier_order is None:
            small = isinstance(space, spaces.Box) and dimensions <= 2 and space.is_bounded()
            fourier_order = 3 if small else 0
        self.fourier_order = _checks.count("fourier_order", fourier_order, least=0)
        self.size = dimensions + 1
        self._plain = isinstance(space, spaces.Box) and len(space.shape) == 1 and not fourier_order
        if self._plain:
            centre, radius = centre_and_radius(space)  # type: ignore[arg-type]
            self._centre, self._gain = centre[:, None], 1 / radius[:, None]
        if self.fourier_order:
            self.size = (self.fourier_order + 1) ** min(dimensions, 64)
            if not isinstance(space, spaces.Box) or self.size > _MOST_FOURIER_TERMS:
                raise ValueError(
                    f"a Fourier basis needs Box observations and at most {_MOST_FOURIER_TERMS} "
                    "terms; lower fourier_order, or use MlpPolicy"
                )
            orders = itertools.product(range(self.fourier_order + 1), repeat=dimensions)
            self._frequencies = np.pi * np.array(list(orders)).T
            self._bounded = ((space.low > -1e30) & (space.high < 1e30)).ravel()

    def _one_hot_sizes(self, part: spaces.Space) -> list[int]:
        if isinstance(part, spaces.MultiDiscrete):
            return part.nvec.ravel().tolist()
        if not isinstance(part, spaces.Discrete):
            return []
        last = int(part.n) - 1
        levels = max(last.bit_length(), 1) if self.is_count else 1
        return [(last >> level) + 1 for level in range(levels)]

    @property
    def terms(self) -> list[Any]:
        """What two sets of features must share to be the same."""
        return [_spaces.to_state(self.space), self.fourier_order, self.is_count]

    def __call__(self, observations: _trees.Tree) -> Any:
        """Shape (n, size); a SciPy sparse array if many of the features are one-hot."""
        if self._plain and observations.shape[1:] == self.space.shape:  # collection's hot path
            rows = np.empty((self.size, len(observations)))
            np.multiply(observations.T - self._centre, self._gain, out=rows[:-1])
            rows[-1] = 1
            return rows.T
        pairs = _trees.leaves(self.space, observations)
        columns = [self._read(index, *pair) for index, pair in enumerate(pairs)]
        if self.fourier_order:
            x = np.where(self._bounded, np.clip(columns[0], -1, 1), np.tanh(columns[0]))
            return np.cos((x + 1) / 2 @ self._frequencies)
        if self.sparse:
            return self._sparse(columns)
        n = len(columns[0])
        features = np.zeros((n, self.size), order="F")
        for start, sizes, values in zip(self._starts, self._sizes, columns, strict=False):
            if sizes:
                features[np.arange(n)[:, None], start + values] = self._ones
            else:
                features[:, start : start + values.shape[1]] = values
        features[:, -1] = 1
        return features

    def _read(self, index: int, part: Any, values: np.ndarray) -> np.ndarray:
        """One part's features, or for a one-hot part the positions of its ones."""
        if values.shape[1:] != part.shape:
            raise ValueError(f"observations must have shape {part.shape}; transpose the images")
        values = values.reshape(len(values), _spaces.values(part))
        scale, sizes = self._scales[index], self._sizes[index]
        if not sizes:
            return values if scale is None else (values - scale[0]) / scale[1]
        if self.is_count:
            values = _spaces.nearest(values, sizes[0]) >> np.arange(len(sizes))
        else:
            values = _spaces.indices(values - np.ravel(part.start), np.array(sizes), "observation")
        return values + np.cumsum([0, *sizes[:-1]])

    def _sparse(self, columns: list[np.ndarray]) -> Any:
        from scipy import sparse

        n, width = len(columns[0]), sum(values.shape[1] for values in columns) + 1
        data, positions = np.ones((n, width)), np.full((n, width), self.size - 1)
        end = 0
        for start, sizes, values in zip(self._starts, self._sizes, columns, strict=False):
            here, end = slice(end, end + values.shape[1]), end + values.shape[1]
            positions[:, here] = start + (values if sizes else np.arange(values.shape[1]))
            data[:, here] = self._ones if sizes else values
        offsets = np.arange(n + 1) * width
        return sparse.csr_array((data.ravel(), positions.ravel(), offsets), (n, self.size))

    def through(self, layers: network.Layers, observations: _trees.Tree) -> np.ndarray:
        """A network's outputs on the features, which are never all held if they are wide."""
        if not self._is_wide(observations):
            return network.forward(layers, self(observations))
        pieces = (self(_trees.take(observations, rows)) for rows in blocks(observations, 1))
        return np.concatenate([network.forward(layers, piece) for piece in pieces])

    def _is_wide(self, observations: _trees.Tree) -> bool:
        return self._values > _NARROW and len(View(observations)) * self._values > _MOST_HELD

    def for_search(self, observations: _trees.Tree) -> Any:
        """The features, or for wide observations such as images an operator that multiplies alike.

        The operator holds no copy of the observations, and is as precise as float32.
        """
        if not self._is_wide(observations):
            return self(observations)
        from safe_rl.policies.wide import Wide

        self(_trees.take(observations, slice(1)))  # refuses observations of another shape
        if any(scale is None for scale in self._scales):
            return Wide(self, observations, np.ones(self.size))
        centre, radius = np.hstack([scale for scale in self._scales if scale])
        centre = centre.astype(np.float32)

        def centred(block: _trees.Tree) -> np.ndarray:
            parts = [leaf for _, leaf in _trees.leaves(self.space, block)]
            rows = np.empty((len(parts[0]), self.size), np.float32)
            for leaf, (a, b) in zip(parts, itertools.pairwise(self._starts), strict=True):
                np.subtract(leaf.reshape(len(leaf), -1), centre[a:b], out=rows[:, a:b])
            rows[:, -1] = 1
            return rows

        return Wide(centred, observations, np.append(1 / radius, 1))
