"""Batches of distributions over actions, sampled and scored in float64."""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from safe_rl import _spaces

_LARGEST_TABLE = 64  # joint actions of a factored distribution that are worth listing
_MOST_LISTED = 256
_FEW_ACTIONS = 32  # up to here a loop over the actions is faster than a cumulative sum


class Distribution(ABC):
    """One distribution over actions for each row of a batch."""

    @abstractmethod
    def sample(self, rng: np.random.Generator) -> np.ndarray:
        """One action a row.

        Args:
            rng: The generator to draw from.
        """

    @abstractmethod
    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        """The log-probability or log-density of one action a row, shape (n,).

        Args:
            actions: One for each row.
        """

    def table(self) -> np.ndarray | None:
        """Every action's log-probability, shape (n, actions), if they can be listed."""
        return None


class Movable(Distribution):
    """A distribution that a search can move, through `size` real numbers a row."""

    size: int

    @abstractmethod
    def shifted(self, outputs: np.ndarray) -> "Movable":
        """The distribution with `outputs` added to its parameters.

        Args:
            outputs: Shape (n, size).
        """

    @abstractmethod
    def score(self, actions: np.ndarray) -> np.ndarray:
        """The gradient of `log_prob` in those outputs, shape (n, size).

        Args:
            actions: One for each row.
        """

    def restricted(self, masks: np.ndarray) -> "Movable":
        """The distribution given that the action is allowed; uniform where none of those can be.

        Args:
            masks: A flag for each row and each option of each choice.
        """
        raise ValueError("action masks go with discrete actions; leave them out")


class Categorical(Movable):
    """A choice among actions numbered from 0.

    Args:
        probs: Shape (n, actions), with rows that sum to 1.
        logits: In place of `probs`, their logarithms up to a constant in each row.
        open_ended: Score an action past the last as impossible, where it would be an error.

    Examples:
        >>> import numpy as np
        >>> from safe_rl.policies import Categorical
        >>> choice = Categorical(probs=[[0.2, 0.8], [1.0, 0.0]])
        >>> choice.sample(np.random.default_rng(0)).tolist()
        [1, 0]
        >>> np.exp(choice.log_prob(np.array([0, 1]))).round(2).tolist()
        [0.2, 0.0]
    """

    def __init__(
        self,
        *,
        probs: ArrayLike | None = None,
        logits: ArrayLike | None = None,
        open_ended: bool = False,
    ) -> None:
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
        self.size, self.open_ended = self.log_probs.shape[1], open_ended

    @classmethod
    def normalised(cls, log_probs: np.ndarray, *, open_ended: bool = False) -> "Categorical":
        """Wrap log-probabilities that are known to be valid.

        Args:
            log_probs: Shape (n, actions).
            open_ended: As in the constructor.
        """
        self = cls.__new__(cls)
        self.log_probs, self.size, self.open_ended = log_probs, log_probs.shape[1], open_ended
        return self

    @functools.cached_property
    def probs(self) -> np.ndarray:
        """The probabilities, shape (n, actions)."""
        return np.exp(self.log_probs)

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        # Drawing below the rounded total keeps an action of probability 0 from ever coming up.
        probs = np.exp(self.log_probs).T
        if self.size > _FEW_ACTIONS:
            totals = np.cumsum(probs.T, axis=1)
            draw = rng.random(len(totals)) * totals[:, -1]
            return np.count_nonzero(totals[:, :-1] <= draw[:, None], axis=1).astype(np.int64)
        passed = list(itertools.accumulate([probs[action] for action in range(self.size)]))
        draw = rng.random(probs.shape[1]) * passed.pop()
        actions = (draw >= (passed.pop() if passed else np.inf)).astype(np.int64)
        for total in passed:
            actions += draw >= total
        return actions

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        n = len(self.log_probs)
        actions = rows(actions, n, 1)[:, 0]
        if self.open_ended and actions.dtype.kind in "iuf" and (past := actions >= self.size).any():
            return np.where(past, -np.inf, self.log_prob(np.where(past, 0, actions)))
        actions = _spaces.indices(actions, self.size, "action")
        if self.size > _FEW_ACTIONS:
            return self.log_probs[np.arange(n), actions]
        return self.log_probs.T.take(actions * n + np.arange(n))

    def table(self) -> np.ndarray:
        return self.log_probs

    def shifted(self, outputs: np.ndarray) -> "Categorical":
        logits = np.add(self.log_probs, outputs, order="F")
        return Categorical(logits=logits, open_ended=self.open_ended)

    def restricted(self, masks: np.ndarray) -> "Categorical":
        _check_masks(masks, self.size)
        logits = np.where(masks, self.log_probs, -np.inf)
        stuck = logits.max(axis=1) == -np.inf
        logits[stuck] = np.where(masks[stuck], 0, -np.inf)
        return Categorical(logits=logits, open_ended=self.open_ended)

    def score(self, actions: np.ndarray) -> np.ndarray:
        score, actions = -np.exp(self.log_probs), actions.ravel().astype(np.int64)
        known = np.flatnonzero((actions >= 0) & (actions < self.size))
        score[known, actions[known]] += 1
        return score


class Factored(Movable):
    """Independent choices: MultiDiscrete and MultiBinary actions.

    Args:
        parts: One for each choice. A bit of a MultiBinary action is a choice between two.

    Examples:
        >>> import numpy as np
        >>> from safe_rl.policies import Categorical, Factored
        >>> both = Factored([Categorical(probs=[[0.5, 0.5]]), Categorical(probs=[[0.1, 0.2, 0.7]])])
        >>> np.exp(both.log_prob(np.array([[0, 2]]))).round(2).tolist()
        [0.35]
    """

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

    def _pieces(self, table: np.ndarray) -> list[tuple[Categorical, np.ndarray]]:
        pieces = np.split(table, np.cumsum([part.size for part in self.parts])[:-1], axis=1)
        return list(zip(self.parts, pieces, strict=True))

    def shifted(self, outputs: np.ndarray) -> "Factored":
        return Factored([part.shifted(piece) for part, piece in self._pieces(outputs)])

    def restricted(self, masks: np.ndarray) -> "Factored":
        _check_masks(masks, self.size)
        return Factored([part.restricted(piece) for part, piece in self._pieces(masks)])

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

    def restricted(self, masks: np.ndarray) -> "Blend":
        first, second = (movable(part).restricted(masks) for part in (self.first, self.second))
        return type(self)(first, second, self.weight)

    def score(self, actions: np.ndarray) -> np.ndarray:
        return np.hstack(self._scores(actions))

    def _scores(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        first, second = movable(self.first), movable(self.second)
        total = np.maximum(self.log_prob(actions), -1e300)
        share = self.weight * np.exp(second.log_prob(actions) - total)[:, None]
        return (1 - share) * first.score(actions), share * second.score(actions)


class Tied(Blend):
    """A blend whose two sides are moved by the same outputs."""

    def __init__(self, first: Distribution, second: Distribution, weight: float) -> None:
        super().__init__(tied(first), tied(second), weight)
        self.size //= 2

    def shifted(self, outputs: np.ndarray) -> "Tied":
        first, second = (movable(part).shifted(outputs) for part in (self.first, self.second))
        return Tied(first, second, self.weight)

    def score(self, actions: np.ndarray) -> np.ndarray:
        return np.add(*self._scores(actions))


def tied(distribution: Distribution) -> Movable:
    """The same distribution, with all the sides of a blend moved by the same outputs."""
    if type(distribution) is Blend:
        return Tied(distribution.first, distribution.second, distribution.weight)
    return movable(distribution)


def blend(first: Distribution, second: Distribution, weight: float) -> Distribution:
    """The mixture μ of the thesis's §5.4.2, in its simplest form."""
    if weight in (0, 1):
        return second if weight else first
    if isinstance(first, Categorical) and isinstance(second, Categorical):
        with np.errstate(divide="ignore"):
            mixed = np.log((1 - weight) * first.probs + weight * second.probs)
        return Categorical.normalised(mixed, open_ended=first.open_ended and second.open_ended)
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


def _check_masks(masks: np.ndarray, width: int) -> None:
    if masks.shape[1:] != (width,):
        raise ValueError(
            f"the action masks have shape {masks.shape}; give each step {width} flags, one for "
            "each action, or for each option of each choice in turn"
        )


def rows(actions: np.ndarray, n: int, width: int) -> np.ndarray:
    """Actions as (n, width). Broadcasting other shapes would give wrong numbers silently."""
    if actions.size != n * width or (actions.ndim > 1 and len(actions) != n):
        raise ValueError(
            f"the actions have shape {actions.shape}, but the policy takes {width} value(s) for "
            f"each of {n} observations; use a policy built for these actions"
        )
    return actions.reshape(n, width)
