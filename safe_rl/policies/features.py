"""Fixed features of an observation."""

import itertools
from typing import Any

import numpy as np
from gymnasium import spaces

from safe_rl import _checks, _spaces, _trees
from safe_rl.policies.gaussian import centre_and_radius

_MOST_FOURIER_TERMS = 4096


class Features:
    """Box values scaled to [−1, 1], discrete ones one-hot, and a constant; or their Fourier basis.

    Args:
        fourier_order: The terms are cos(π·c·x) for c in {0, …, order}^dimensions, with x scaled to
            [0, 1]. 0 keeps the plain features. None picks 3 for a bounded Box of one or two values.
        input_range: `(low, high)` to scale a Box by, in place of its own limits. Dimensions
            without limits are not scaled, and go through tanh before a Fourier basis.
    """

    def __init__(self, space: spaces.Space, fourier_order: int | None, input_range: Any) -> None:
        if input_range is not None:
            if not isinstance(space, spaces.Box):
                raise ValueError("input_range scales Box observations only; leave it out")
            low, high = (np.broadcast_to(x, space.shape).astype(float) for x in input_range)
            space, input_range = spaces.Box(low, high, dtype=np.float64), [low, high]
        self.space, self.input_range = space, input_range
        parts = _trees.leaves(space)
        self._scales = [centre_and_radius(p) if isinstance(p, spaces.Box) else None for p in parts]
        dimensions = sum(spaces.flatdim(part) for part in parts)
        if fourier_order is None:
            small = isinstance(space, spaces.Box) and dimensions <= 2 and space.is_bounded()
            fourier_order = 3 if small else 0
        self.fourier_order = _checks.count("fourier_order", fourier_order, least=0)
        self.size = dimensions + 1
        self._plain = isinstance(space, spaces.Box) and len(space.shape) == 1 and not fourier_order
        if isinstance(space, spaces.Box):
            centre, radius = centre_and_radius(space)
            self._centre, self._gain = centre[:, None], 1 / radius[:, None]
        if self.fourier_order:
            self.size = (self.fourier_order + 1) ** dimensions
            if not isinstance(space, spaces.Box) or self.size > _MOST_FOURIER_TERMS:
                raise ValueError(
                    f"a Fourier basis needs Box observations and at most {_MOST_FOURIER_TERMS} "
                    "terms; lower fourier_order, or use MlpPolicy"
                )
            orders = itertools.product(range(self.fourier_order + 1), repeat=dimensions)
            self._frequencies = np.pi * np.array(list(orders)).T
            self._bounded = ((space.low > -1e30) & (space.high < 1e30)).ravel()

    def __call__(self, observations: _trees.Tree) -> np.ndarray:
        """Shape (n, size)."""
        if self._plain and observations.shape[1:] == self.space.shape:  # collection's hot path
            rows = np.empty((self.size, len(observations)))
            np.multiply(observations.T - self._centre, self._gain, out=rows[:-1])
            rows[-1] = 1
            return rows.T
        columns = []
        pairs = _trees.leaves(self.space, observations)
        for (part, values), scale in zip(pairs, self._scales, strict=True):
            if values.shape[1:] != part.shape:
                raise ValueError(f"observations must have shape {part.shape}; transpose the images")
            values = values.reshape(len(values), -1)
            if scale is not None:
                columns.append((values - scale[0]) / scale[1])
            elif isinstance(part, spaces.MultiBinary):
                columns.append(values)
            else:
                sizes = np.ravel(part.nvec if isinstance(part, spaces.MultiDiscrete) else part.n)
                values = _spaces.indices(values - np.ravel(part.start), sizes, "observation")
                columns += [values[:, [i]] == np.arange(size) for i, size in enumerate(sizes)]
        if self.fourier_order:
            x = np.where(self._bounded, np.clip(columns[0], -1, 1), np.tanh(columns[0]))
            return np.cos((x + 1) / 2 @ self._frequencies)
        features = np.ones((len(columns[0]), self.size), order="F")
        np.concatenate(columns, axis=1, out=features[:, :-1])
        return features
