"""The interface of a batch of distributions over actions, and those over discrete actions.

Actions are sampled and scored in float64. `gaussian.py` and `point.py` cover Box actions, and
`blends.py` covers mixtures.
"""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from safe_rl import _spaces

# With every action's probability at hand, an estimator can sum over the actions. These two limits
# are arbitrary, and trade that against the memory of a table with a row for each step of a log.
_MOST_JOINT_ACTIONS = 64  # that a `Factored` lists
_MOST_LISTED_ACTIONS = 256  # that `listed` keeps
_FEW_ACTIONS = 32  # up to here a loop over the actions is faster than a cumulative sum


class Distribution(ABC):
    """A `Distribution` holds one distribution over actions for each row of a batch."""

    @abstractmethod
    def sample(self, rng: np.random.Generator) -> np.ndarray:
        """Draw one action for each row.

        Args:
            rng: The generator to draw from.
        """

    @abstractmethod
    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        """Return the log-probability or log-density of each row's action, shape (n,).

        Args:
            actions: One for each row.
        """

    def table(self) -> np.ndarray | None:
        """Return every action's log-probability, shape (n, actions), or None if too many."""
        return None


class Movable(Distribution):
    """A `Movable` is a distribution that a search can move, through `size` real numbers a row."""

    size: int

    @abstractmethod
    def shifted(self, outputs: np.ndarray) -> "Movable":
        """Return the distribution with `outputs` added to its parameters.

        Args:
            outputs: Shape (n, size).
        """

    @abstractmethod
    def score(self, actions: np.ndarray) -> np.ndarray:
        """Return the gradient of `log_prob` in the outputs that `shifted` adds, shape (n, size).

        Args:
            actions: One for each row.
        """

    def restricted(self, masks: np.ndarray) -> "Movable":
        """Return the distribution given that the action is allowed.

        In a row where every allowed action has probability 0, the result is uniform over them.

        Args:
            masks: A flag for each row and each option of each choice.
        """
        raise ValueError("action masks go with discrete actions; leave them out")


class Categorical(Movable):
    """A `Categorical` is a choice among actions numbered from 0.

    Args:
        probs: Shape (n, actions), with rows that sum to 1.
        logits: In place of `probs`, their logarithms up to a constant in each row.
        open_ended: Give an action past the last the probability 0. Otherwise it is an error.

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
        # Tables are column-major, because NumPy reduces along a short contiguous axis slowly.
        if probs is not None:
            probs = np.asfortranarray(probs, dtype=float)
            if probs.ndim != 2 or not ((probs >= 0).all() and np.allclose(probs.sum(axis=1), 1)):
                raise ValueError("probabilities must be a 2-D table of rows ≥ 0 that sum to 1")
            with np.errstate(divide="ignore"):
                logits = np.log(probs)
        logits = np.asfortranarray(logits, dtype=float)
        # This is a log-softmax. It runs at every step, so it calls NumPy's ufuncs directly.
        largest = np.maximum.reduce(logits, axis=1, keepdims=True)
        if not math.isfinite(np.add.reduce(largest, axis=None)):
            raise ValueError(
                "the policy gives NaN, or allows no action; check its weights, "
                "the observations and any action masks"
            )
        self.log_probs = logits - largest
        self.log_probs -= np.log(np.add.reduce(np.exp(self.log_probs), axis=1, keepdims=True))
        self.size = self.log_probs.shape[1]
        self.open_ended = open_ended

    @classmethod
    def normalised(cls, log_probs: np.ndarray, *, open_ended: bool = False) -> "Categorical":
        """Return the distribution with these log-probabilities, without checking or copying them.

        Args:
            log_probs: Shape (n, actions). Each row's probabilities must sum to 1.
            open_ended: As in the constructor.
        """
        distribution = cls.__new__(cls)
        distribution.log_probs = log_probs
        distribution.size = log_probs.shape[1]
        distribution.open_ended = open_ended
        return distribution

    @functools.cached_property
    def probs(self) -> np.ndarray:
        """The probabilities, shape (n, actions)."""
        return np.exp(self.log_probs)

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        # An action's number is how many running totals of the probabilities a uniform draw reaches.
        # The draw is scaled by the last total, which rounding keeps from being exactly 1, so that
        # an action of probability 0 never comes up.
        probs = np.exp(self.log_probs)
        if self.size > _FEW_ACTIONS:
            totals = np.cumsum(probs, axis=1)
            draws = rng.random(len(totals)) * totals[:, -1]
            return np.count_nonzero(totals[:, :-1] <= draws[:, None], axis=1).astype(np.int64)
        columns = probs.T
        running_totals = list(itertools.accumulate([columns[a] for a in range(self.size)]))
        draws = rng.random(len(probs)) * running_totals.pop()
        if not running_totals:  # there is only one action
            return np.zeros(len(probs), np.int64)
        actions = (draws >= running_totals.pop()).astype(np.int64)
        for total in running_totals:
            actions += draws >= total
        return actions

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        n = len(self.log_probs)
        actions = as_rows(actions, n, width=1)[:, 0]
        if self.open_ended and actions.dtype.kind in "iuf":
            is_beyond = actions >= self.size
            if is_beyond.any():
                return np.where(is_beyond, -np.inf, self.log_prob(np.where(is_beyond, 0, actions)))
        actions = _spaces.indices(actions, self.size, "action")
        if self.size > _FEW_ACTIONS:
            return self.log_probs[np.arange(n), actions]
        return self.log_probs.T.take(actions * n + np.arange(n))  # the same, by a flat index

    def table(self) -> np.ndarray:
        return self.log_probs

    def shifted(self, outputs: np.ndarray) -> "Categorical":
        logits = np.add(self.log_probs, outputs, order="F")
        return Categorical(logits=logits, open_ended=self.open_ended)

    def restricted(self, masks: np.ndarray) -> "Categorical":
        _check_masks(masks, self.size)
        logits = np.where(masks, self.log_probs, -np.inf)
        has_no_action = logits.max(axis=1) == -np.inf
        logits[has_no_action] = np.where(masks[has_no_action], 0, -np.inf)
        return Categorical(logits=logits, open_ended=self.open_ended)

    def score(self, actions: np.ndarray) -> np.ndarray:
        # The gradient of a log-softmax is the one-hot action less the probabilities.
        score = -np.exp(self.log_probs)
        actions = actions.ravel().astype(np.int64)
        known_rows = np.flatnonzero((actions >= 0) & (actions < self.size))
        score[known_rows, actions[known_rows]] += 1
        return score


class Factored(Movable):
    """A `Factored` makes several independent choices, for MultiDiscrete and MultiBinary actions.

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

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        return np.stack([part.sample(rng) for part in self.parts], axis=1)

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        return np.sum([part.log_prob(own) for part, own in self._split_actions(actions)], axis=0)

    def table(self) -> np.ndarray | None:
        if np.prod([float(part.size) for part in self.parts]) > _MOST_JOINT_ACTIONS:
            return None
        joint = self.parts[0].log_probs
        for part in self.parts[1:]:
            joint = (joint[:, :, None] + part.log_probs[:, None, :]).reshape(len(joint), -1)
        return joint

    def shifted(self, outputs: np.ndarray) -> "Factored":
        return Factored([part.shifted(own) for part, own in self._split_options(outputs)])

    def restricted(self, masks: np.ndarray) -> "Factored":
        _check_masks(masks, self.size)
        return Factored([part.restricted(own) for part, own in self._split_options(masks)])

    def score(self, actions: np.ndarray) -> np.ndarray:
        return np.hstack([part.score(own) for part, own in self._split_actions(actions)])

    def _split_actions(self, actions: np.ndarray) -> list[tuple[Categorical, np.ndarray]]:
        """Pair each part with its column of the actions."""
        columns = as_rows(actions, len(self.parts[0].log_probs), width=len(self.parts)).T
        return list(zip(self.parts, columns, strict=True))

    def _split_options(self, table: np.ndarray) -> list[tuple[Categorical, np.ndarray]]:
        """Pair each part with its columns of a table that has a column for each option."""
        ends = np.cumsum([part.size for part in self.parts])
        return list(zip(self.parts, np.split(table, ends[:-1], axis=1), strict=True))


def listed(distribution: Distribution) -> np.ndarray | None:
    """Return every action's log-probability, if they are few enough to keep for a whole log."""
    table = distribution.table()
    if table is None or table.shape[1] > _MOST_LISTED_ACTIONS:
        return None
    return table


def movable(distribution: Distribution) -> Movable:
    """Return `distribution`, or refuse it if a search cannot move it."""
    if not isinstance(distribution, Movable):
        raise ValueError(
            f"a {type(distribution).__name__} cannot be searched over; "
            "have the policy return a Categorical, Factored or Gaussian"
        )
    return distribution


def as_rows(actions: np.ndarray, n: int, *, width: int) -> np.ndarray:
    """Return actions in the shape (n, width), or refuse them. Broadcasting would hide a misfit."""
    if actions.size != n * width or (actions.ndim > 1 and len(actions) != n):
        raise ValueError(
            f"the actions have shape {actions.shape}, but the policy takes {width} value(s) for "
            f"each of {n} observations; use a policy built for these actions"
        )
    return actions.reshape(n, width)


def _check_masks(masks: np.ndarray, width: int) -> None:
    if masks.shape[1:] != (width,):
        raise ValueError(
            f"the action masks have shape {masks.shape}; give each step {width} flags, one for "
            "each action, or for each option of each choice in turn"
        )
