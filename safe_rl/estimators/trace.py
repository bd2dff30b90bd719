"""A candidate's importance weights along logged episodes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from safe_rl import identity
from safe_rl.data import implied
from safe_rl.data.behavior import is_own_point, readable, replay, view
from safe_rl.data.episodes import Episodes
from safe_rl.policies.base import Policy
from safe_rl.policies.distributions import Distribution, listed
from safe_rl.policies.tabular import TabularPolicy
from safe_rl.policies.view import View

Candidate = Policy | str  # a policy, or the name of a column of its probabilities
_LARGEST_LOG_RATIO = 700.0
_LARGEST_LOG_WEIGHT = 200.0  # lowering a weight keeps IS and NPDIS valid
_DRAWS = 15  # they leave a sixteenth of the variance that the weights cause
_UNLISTED = (
    "the {} estimator needs every action's probability under both policies; "
    "log them, or use estimator='auto'"
)


@dataclass(frozen=True)
class _ByState:
    """Stands for a table's row at each step, and takes only those that are asked for."""

    table: np.ndarray
    states: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.states), self.table.shape[1]

    def __getitem__(self, rows: Any) -> np.ndarray:
        return self.table[self.states[rows]]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self.table[self.states]


@dataclass(frozen=True)
class Trace:
    """Per-step log-ratios of candidate to behaviour, each of shape (steps,).

    Attributes:
        log_ratios: Of the action taken.
        log_max_ratios: The largest over all actions, where every action's probability is known.
        tables: Blocks of rows with the candidate's log-probability of every action. Where those
            cannot be listed, the log-ratios of the action taken and of fresh draws beside it.
        own_tables: The candidate's tables, where the log has none to hold them against.
        memo: What estimators have worked out from the weights alone.
    """

    data: Episodes
    log_ratios: np.ndarray
    log_max_ratios: np.ndarray | None = None
    tables: Sequence[np.ndarray] = ()
    own_tables: Sequence[np.ndarray] = ()
    memo: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    def of(self, episodes: np.ndarray) -> "Trace":
        """The trace of the episodes that are flagged."""
        rows, largest = np.repeat(episodes, self.data.lengths), self.log_max_ratios
        largest = None if largest is None else largest[rows]
        tables = [self.table[rows]] if self.tables else []
        return Trace(self.data[episodes], self.log_ratios[rows], largest, tables)

    @cached_property
    def table(self) -> np.ndarray:
        """`tables` in one piece."""
        if not self.tables:
            raise ValueError(_UNLISTED.format("budgeted"))
        return self.tables[0] if len(self.tables) == 1 else np.concatenate(self.tables)

    @cached_property
    def listed(self) -> np.ndarray | None:
        """The candidate's log-probability of every action, if that is known."""
        if self.tables and self.log_max_ratios is not None:
            return self.table
        return np.concatenate(self.own_tables) if self.own_tables else None

    @property
    def width(self) -> int:
        """How many actions `choices` lists."""
        return self.table.shape[1]

    def choices(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The chance and the ratio of each action that could have been taken at some rows.

        Given the action taken and some draws like it, but not their order, each is equally likely.
        """
        table = self.table[rows]
        if self.log_max_ratios is None:
            return np.full(table.shape, 1 / self.width), capped(table)
        logged = self.data.all_log_probs[rows]
        return np.exp(logged), capped(table - np.where(logged > -np.inf, logged, 0))

    @cached_property
    def log_weights(self) -> np.ndarray:
        """log Π_{k≤t} πₑ/π_b at each step."""
        if self.log_ratios.min() >= -_LARGEST_LOG_RATIO:
            return running_sum(np.minimum(self.log_ratios, _LARGEST_LOG_RATIO), self.data.offsets)
        zero = self.log_ratios < -_LARGEST_LOG_RATIO
        ratios = np.where(zero, 0, np.minimum(self.log_ratios, _LARGEST_LOG_RATIO))
        sums = running_sum(ratios, self.data.offsets)
        sums[running_sum(zero.astype(float), self.data.offsets) > 0.5] = -np.inf
        return sums

    @cached_property
    def final_log_weights(self) -> np.ndarray:
        """Each episode's log-weight at its end."""
        return self.log_weights[self.data.offsets[1:] - 1]

    def first_risk(self, cap: float) -> np.ndarray:
        """Each episode's first row at which some action could take its weight past `cap`.

        For an episode that has none, it is at or past the episode's end.
        """
        starts, largest, limit = self.data.offsets[:-1], self._largest, np.log(cap)
        rows = np.flatnonzero(self.log_weights[:-1] > limit - self._steepest - 1e-9)
        rows = rows[self.log_weights[rows] + largest[rows + 1] > limit] + 1
        later = np.append(rows, len(largest))[np.searchsorted(rows, starts, "right")]
        return np.where(largest[starts] > limit, starts, later)

    @cached_property
    def _steepest(self) -> float:
        return float(self._largest.max())

    @property
    def _largest(self) -> np.ndarray:
        if self.log_max_ratios is None:
            raise ValueError(_UNLISTED.format("stopped or budgeted"))
        return self.log_max_ratios

    def log_weights_at(self, rows: np.ndarray) -> np.ndarray:
        """The log-weight with which those steps were entered."""
        return np.where(self.data.steps[rows] > 0, self.log_weights[rows - 1], 0)

    @cached_property
    def log_reach(self) -> np.ndarray:
        """The largest log-weight that each step could have led to; NaN once the weight is 0."""
        largest = self._largest
        reach, starts = np.empty_like(self.log_weights), self.data.offsets[:-1]
        with np.errstate(invalid="ignore"):
            np.add(self.log_weights[:-1], largest[1:], out=reach[1:])
        reach[starts] = largest[starts]
        return reach

    @property
    def uncovered(self) -> bool:
        """Whether the candidate is seen to take an action that the behaviour policy never does."""
        return self.log_max_ratios is not None and self._steepest == np.inf


def running_sum(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Cumulative sums within each episode, overwriting `values`.

    Each episode's total is taken off at the next one's start, so the sum stays small and precise.
    """
    values[offsets[1:-1]] -= np.add.reduceat(values, offsets[:-1])[:-1]
    return np.cumsum(values, out=values)


def capped(log_weights: np.ndarray) -> np.ndarray:
    """Weights, lowered where they would overflow."""
    weights = np.minimum(log_weights, _LARGEST_LOG_WEIGHT)
    return np.exp(weights, out=weights)


def ratios(
    distribution: Distribution, data: Episodes, rows: slice = slice(None)
) -> tuple[np.ndarray, np.ndarray | None, list[np.ndarray]]:
    """The ratios and the tables of a `Trace` at some rows."""
    taken = distribution.log_prob(data.actions[rows]) - data.log_probs[rows]
    table = None if data.all_log_probs is None else distribution.table()
    if table is None:
        return taken, None, []
    return taken, _largest(table, data.all_log_probs[rows]), [table]


def _drawn(
    distribution: Distribution, logger: Policy, seen: View, rng: np.random.Generator
) -> list[np.ndarray]:
    """The log-ratios of other actions, drawn as those in the log were."""
    logged = logger.at(seen)
    draws = (logger.shaped(logged.sample(rng)) for _ in range(_DRAWS))
    return [distribution.log_prob(action) - logged.log_prob(action) for action in draws]


def _largest(candidate: np.ndarray, behavior: np.ndarray) -> np.ndarray:
    if candidate.shape != behavior.shape:
        raise ValueError(
            f"the candidate has {candidate.shape[1]} actions and the log {behavior.shape[1]}; "
            "use a policy built for this log"
        )
    with np.errstate(invalid="ignore"):  # an action that neither takes gives NaN, which fmax skips
        return np.fmax.reduce(np.subtract(candidate, behavior, order="F"), axis=1)


def trace(candidate: Candidate, data: Episodes, *, tables: bool = True) -> Trace:
    """Score a candidate on logged episodes; without `tables`, in bounded memory."""
    if is_own_point(candidate, data):
        return Trace(data, np.zeros(len(data.rewards)))
    data = implied.with_logger_table(candidate, data)
    if isinstance(candidate, str):
        result = _from_columns(candidate, data)
    elif (by_state := _from_tables(candidate, data)) is not None:
        result = by_state
    else:
        if candidate.action_labels is not None:
            data = readable(candidate, data)
        taken, largest = np.empty(len(data.rewards)), np.empty(len(data.rewards))
        kept, own, logger = [], [], data.behavior_policy if tables else None
        rng = logger and np.random.default_rng(identity.digest(data.identities))
        for rows, distribution in replay(candidate, data):
            taken[rows], block, table = ratios(distribution, data, rows)
            if block is not None:
                largest[rows] = block
            elif logger and rng:
                others = _drawn(distribution, logger, view(logger, data, rows), rng)
                table = [np.column_stack([taken[rows], *others])]
            elif tables and (alone := listed(distribution)) is not None:
                own.append(alone)
            kept += table * tables
        result = Trace(data, taken, None if block is None else largest, kept, own)
    if not result.log_ratios.max() < np.inf:
        raise ValueError("the candidate gives a NaN or infinite probability; check its weights")
    return result


def _from_tables(candidate: Policy, data: Episodes) -> Trace | None:
    """Where one table ran the whole log and the candidate is another, each ratio is looked up."""
    logged = data.behavior_tables.get(f"{data.behaviors[0]:016x}") if len(data) else None
    if logged is None or type(candidate) is not TabularPolicy or data.all_log_probs is None:
        return None
    own, states = candidate.layers[0], readable(candidate, data).observations
    usable = own.shape == logged.shape and data.observation_space == candidate.observation_space
    if not (usable and own.size < len(states) and (data.behaviors == data.behaviors[0]).all()):
        return None
    with np.errstate(divide="ignore"):
        largest = _largest(own, np.log(logged))
    pairs = states * own.shape[1]
    pairs += data.actions
    taken = own.take(pairs)
    taken -= data.log_probs
    return Trace(data, taken, largest.take(states), [_ByState(own, states)])  # type: ignore[list-item]


def _from_columns(name: str, data: Episodes) -> Trace:
    from safe_rl.data.steps import candidate  # loads pandas

    taken, table = candidate.log_probs(name, data)
    largest = None if table is None else _largest(table, data.all_log_probs)
    return Trace(data, taken - data.log_probs, largest, [] if table is None else [table])
