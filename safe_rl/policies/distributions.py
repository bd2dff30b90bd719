"""Batches of distributions over actions, sampled and scored in float64."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from safe_rl import _spaces

_LARGEST_TABLE = 64  # joint actions of a factored distribution that are worth listing
_MOST_LISTED = 256


class Distribution(ABC):
    """One distribution over actions for each row of a batch."""

    @abstractmethod
    def sample(self, rng: np.random.Generator) -> np.ndarray:
        """One action a row."""

    @abstractmethod
    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        """The log-probability or log-density of one action a row, shape (n,)."""

    def table(self) -> np.ndarray | None:
        """Every action's log-probability, shape (n, actions), if they can be listed."""
        return None


class Movable(Distribution):
    """A distribution that a search can move, through `size` real numbers a row."""

    size: int

    @abstractmethod
    def shifted(self, outputs: np.ndarray) -> "Movable":
        """The distribution with `outputs` (n, size) added to its parameters."""

    @abstractmethod
    def score(self, actions: np.ndarray) -> np.ndarray:
        """The gradient of `log_prob` in those outputs, shape (n, size)."""


class Categorical(Movable):
    """A choice among actions numbered from 0, from `probs` or `logits` of shape (n, actions)."""

    def __init__(self, *, probs: ArrayLike | None = None, logits: ArrayLike | None = None) -> None:
        # Column-major, because NumPy reduces along a short contiguous axis slowly.
        if probs is not None:
            probs = np.asfortranarray(probs, dtype=float)
            if probs.ndim != 2 or not ((probs >= 0).all() and np.allclose(probs.sum(axis=1), 1)):
                raise ValueError("probabilities must be a 2-D table of rows ≥ 0 that sum to 1")
            with np.errstate(divide="ignore"):
                logits = np.log(probs)
        logits = np.asfortranarray(logits, dtype=float)
        top = np.maximum.reduce(logits, axis=1, keepdims=True)
        if not math.isfinite(np.add.reduce(top, axis=None)):
            raise ValueError(
                "the policy gives NaN, or allows no action; check its weights, "
                "the observations and any action masks"
            )
        self.log_probs = logits - top
        self.log_probs -= np.log(np.add.reduce(np.exp(self.log_probs), axis=1, keepdims=True))
        self.size = self.log_probs.shape[1]

    @classmethod
    def normalised(cls, log_probs: np.ndarray) -> "Categorical":
        """Wrap log-probabilities that are known to be valid."""
        self = cls.__new__(cls)
        self.log_probs, self.size = log_probs, log_probs.shape[1]
        return self

    @cached_property
    def probs(self) -> np.ndarray:
        """The probabilities, shape (n, actions)."""
        return np.exp(self.log_probs)

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        # Drawing below the rounded total keeps an action of probability 0 from ever coming up.
        probs = np.exp(self.log_probs).T
        passed = list(itertools.accumulate(probs))
        draw = rng.random(probs.shape[1]) * passed.pop()
        actions = np.zeros(len(draw), dtype=np.int64)
        for total in passed:
            actions += draw >= total
        return actions

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        n = len(self.log_probs)
        actions = _spaces.indices(rows(actions, n, 1)[:, 0], self.size, "action")
        return self.log_probs.T.take(actions * n + np.arange(n))

    def table(self) -> np.ndarray:
        return self.log_probs

    def shifted(self, outputs: np.ndarray) -> "Categorical":
        return Categorical(logits=np.add(self.log_probs, outputs, order="F"))

    def score(self, actions: np.ndarray) -> np.ndarray:
        return (actions.reshape(-1, 1) == np.arange(self.size)) - self.probs


class Factored(Movable):
    """Independent choices: MultiDiscrete and MultiBinary actions."""

    def __init__(self, parts: Sequence[Categorical]) -> None:
        self.parts = parts
        self.size = sum(part.size for part in parts)

    def _columns(self, actions: np.ndarray) -> list[tuple[Categorical, np.ndarray]]:
        columns = rows(actions, len(self.parts[0].log_probs), len(self.parts)).T
        return list(zip(self.parts, columns, strict=True))

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        return np.stack([part.sample(rng) for part in self.parts], axis=1)

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        return np.sum([part.log_prob(column) for part, column in self._columns(actions)], axis=0)

    def table(self) -> np.ndarray | None:
        if np.prod([float(part.size) for part in self.parts]) > _LARGEST_TABLE:
            return None
        joint = self.parts[0].log_probs
        for part in self.parts[1:]:
            joint = (joint[:, :, None] + part.log_probs[:, None, :]).reshape(len(joint), -1)
        return joint

    def shifted(self, outputs: np.ndarray) -> "Factored":
        pieces = np.split(outputs, np.cumsum([part.size for part in self.parts])[:-1], axis=1)
        return Factored([part.shifted(x) for part, x in zip(self.parts, pieces, strict=True)])

    def score(self, actions: np.ndarray) -> np.ndarray:
        return np.hstack([part.score(column) for part, column in self._columns(actions)])


class Blend(Movable):
    """`second` with probability `weight`, else `first`. It mixes whole actions, not components."""

    def __init__(self, first: Distribution, second: Distribution, weight: float) -> None:
        self.first, self.second, self.weight = first, second, weight
        self.size = getattr(first, "size", 0) + getattr(second, "size", 0)

    def _mix(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.logaddexp(first + np.log1p(-self.weight), second + np.log(self.weight))

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        first, second = self.first.sample(rng), self.second.sample(rng)
        return np.where(rng.random(len(first)) < self.weight, second.T, first.T).T

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        return self._mix(self.first.log_prob(actions), self.second.log_prob(actions))

    def table(self) -> np.ndarray | None:
        first, second = self.first.table(), self.second.table()
        return None if first is None or second is None else self._mix(first, second)

    def shifted(self, outputs: np.ndarray) -> "Blend":
        first, second = movable(self.first), movable(self.second)
        left, right = np.split(outputs, [first.size], axis=1)
        return Blend(first.shifted(left), second.shifted(right), self.weight)

    def score(self, actions: np.ndarray) -> np.ndarray:
        first, second = movable(self.first), movable(self.second)
        total = np.maximum(self.log_prob(actions), -1e300)
        share = self.weight * np.exp(second.log_prob(actions) - total)[:, None]
        return np.hstack([(1 - share) * first.score(actions), share * second.score(actions)])


def blend(first: Distribution, second: Distribution, weight: float) -> Distribution:
    """The mixture μ of the thesis's §5.4.2, in its simplest form."""
    if weight in (0, 1):
        return second if weight else first
    if isinstance(first, Categorical) and isinstance(second, Categorical):
        with np.errstate(divide="ignore"):
            return Categorical.normalised(
                np.log((1 - weight) * first.probs + weight * second.probs)
            )
    return Blend(first, second, weight)


def listed(distribution: Distribution) -> np.ndarray | None:
    """Every action's log-probability, if there are few enough to keep for each step of a log."""
    table = distribution.table()
    return None if table is None or table.shape[1] > _MOST_LISTED else table


def movable(distribution: Distribution) -> Movable:
    """`distribution`, if a search can move it."""
    if not isinstance(distribution, Movable):
        raise ValueError(
            f"a {type(distribution).__name__} cannot be searched over; "
            "have the policy return a Categorical, Factored or Gaussian"
        )
    return distribution


def rows(actions: np.ndarray, n: int, width: int) -> np.ndarray:
    """Actions as (n, width). Broadcasting other shapes would give wrong numbers silently."""
    if actions.size != n * width or (actions.ndim > 1 and len(actions) != n):
        raise ValueError(
            f"the actions have shape {actions.shape}, but the policy takes {width} value(s) for "
            f"each of {n} observations; use a policy built for these actions"
        )
    return actions.reshape(n, width)
