"""Scores a candidate policy on logged episodes, which gives its importance weights.

The *ratio* of an action is the candidate's probability of it, divided by the behaviour policy's.
An episode's *weight* at a step is the product of the ratios of its actions up to and including that
step. Both are kept as logarithms, in arrays that have one row for each step of each episode.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from safe_rl import identity
from safe_rl.data import implied
from safe_rl.data.behavior import is_deterministic_behavior
from safe_rl.data.episodes import Episodes
from safe_rl.data.scoring import readable, replay, view
from safe_rl.policies.base import Policy
from safe_rl.policies.distributions import Distribution, listed
from safe_rl.policies.tabular import TabularPolicy
from safe_rl.policies.view import View

Candidate = Policy | str  # a policy, or the name of a column of its probabilities

# float64 ends near exp(±709), so a ratio above this limit is lowered to it, and one below its
# inverse counts as 0.
_LARGEST_LOG_RATIO = 700.0
# Weights are lowered to exp(200), whose square is still finite. That keeps IS and NPDIS valid.
_LARGEST_LOG_WEIGHT = 200.0
# Where actions cannot be listed, this many are drawn beside the one that was taken. That leaves a
# sixteenth of the variance that the weights cause, and each further draw costs time.
_EXTRA_DRAWS = 15
_ROUNDING_SLACK = 1e-9  # keeps a quick filter on log-weights from missing a row on its edge
_NEEDS_EVERY_ACTION = (
    "the {} estimator needs every action's probability under both policies; "
    "log them, or use estimator='auto'"
)


@dataclass(frozen=True)
class _RowsByState:
    """A `_RowsByState` acts as the array `table[states]`, but builds only the rows asked for."""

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
    """A `Trace` holds a candidate's log-ratios at every step of some logged episodes.

    Attributes:
        data: The episodes.
        log_ratios: The log-ratio of the action that was taken, shape (steps,).
        log_max_ratios: The largest log-ratio of any action, shape (steps,). It is None unless every
            action's probability is known under both policies.
        tables: Consecutive blocks of an array (steps, actions), or nothing. If `log_max_ratios` is
            known, a row holds the candidate's log-probability of every action. Otherwise it holds
            the log-ratios of the action taken and of more actions drawn from the behaviour policy.
        candidate_only_tables: Blocks of the candidate's log-probability of every action, for a log
            that lacks the behaviour policy's.
        memo: A cache in which estimators keep what they have computed from this trace.
    """

    data: Episodes
    log_ratios: np.ndarray
    log_max_ratios: np.ndarray | None = None
    tables: Sequence[np.ndarray] = ()
    candidate_only_tables: Sequence[np.ndarray] = ()
    memo: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    def of(self, episodes: np.ndarray) -> "Trace":
        """Return the trace of the episodes that a boolean mask selects."""
        rows = np.repeat(episodes, self.data.lengths)
        own_tables = self.candidate_only_tables
        return Trace(
            self.data[episodes],
            log_ratios=self.log_ratios[rows],
            log_max_ratios=None if self.log_max_ratios is None else self.log_max_ratios[rows],
            tables=[self.table[rows]] if self.tables else [],
            candidate_only_tables=[np.concatenate(own_tables)[rows]] if own_tables else [],
        )

    @cached_property
    def log_weights(self) -> np.ndarray:
        """The log-weight at each step t, which is log Π_{k≤t} πₑ(aₖ)/π_b(aₖ)."""
        offsets = self.data.offsets
        log_ratios = np.minimum(self.log_ratios, _LARGEST_LOG_RATIO)
        if self.log_ratios.min() >= -_LARGEST_LOG_RATIO:
            return running_sum(log_ratios, offsets)
        # A −inf would spill into the following episodes, so ratios of 0 are counted separately.
        is_zero = self.log_ratios < -_LARGEST_LOG_RATIO
        log_weights = running_sum(np.where(is_zero, 0, log_ratios), offsets)
        zeros_so_far = running_sum(is_zero.astype(float), offsets)
        log_weights[zeros_so_far > 0.5] = -np.inf
        return log_weights

    @cached_property
    def final_log_weights(self) -> np.ndarray:
        """Each episode's log-weight at its last step, shape (episodes,)."""
        return self.log_weights[self.data.offsets[1:] - 1]

    def log_weights_before(self, rows: np.ndarray) -> np.ndarray:
        """Return the log-weight just before each row's action, which is 0 at a first step."""
        return np.where(self.data.steps[rows] > 0, self.log_weights[rows - 1], 0)

    @property
    def uncovered(self) -> bool:
        """Whether the candidate is seen to take an action that the behaviour policy never does."""
        return self.log_max_ratios is not None and self._overall_log_max_ratio == np.inf

    # The rest concerns the actions that were not taken.

    @cached_property
    def table(self) -> np.ndarray:
        """The blocks of `tables`, joined into one array."""
        if not self.tables:
            raise ValueError(_NEEDS_EVERY_ACTION.format("budgeted"))
        return self.tables[0] if len(self.tables) == 1 else np.concatenate(self.tables)

    @cached_property
    def candidate_log_probs(self) -> np.ndarray | None:
        """The candidate's log-probability of every action at each step, or None if unknown."""
        if self.tables and self.log_max_ratios is not None:
            return self.table
        return np.concatenate(self.candidate_only_tables) if self.candidate_only_tables else None

    @property
    def num_alternatives(self) -> int:
        """How many actions `alternatives` lists for each row."""
        return self.table.shape[1]

    def alternatives(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the chance and the ratio of each action that could have been taken at some rows.

        The chances are the behaviour policy's. Both arrays have the shape (rows, actions).
        """
        table = self.table[rows]
        if self.log_max_ratios is None:
            # The action taken and the extra draws come from one distribution. Given them all but
            # not their order, each is equally likely to be the one that was taken.
            return np.full(table.shape, 1 / self.num_alternatives), capped(table)
        behavior_table = self.data.all_log_probs[rows]
        log_ratios = table - np.where(behavior_table > -np.inf, behavior_table, 0)
        return np.exp(behavior_table), capped(log_ratios)

    @cached_property
    def max_log_weights(self) -> np.ndarray:
        """The largest log-weight that any action could have led to, at each step.

        An entry is NaN where a weight of 0 meets an infinite ratio.
        """
        log_max_ratios = self._required_log_max_ratios
        starts = self.data.offsets[:-1]
        result = np.empty_like(self.log_weights)
        with np.errstate(invalid="ignore"):
            np.add(self.log_weights[:-1], log_max_ratios[1:], out=result[1:])
        result[starts] = log_max_ratios[starts]
        return result

    def first_rows_at_risk(self, cap: float) -> np.ndarray:
        """Return each episode's first row at which some action could take its weight past `cap`.

        For an episode without such a row, the result lies at or beyond the episode's end.
        """
        log_max_ratios = self._required_log_max_ratios
        log_cap = np.log(cap)
        # Most rows can be ruled out cheaply, because not even the log's largest ratio would do.
        safe_below = log_cap - self._overall_log_max_ratio - _ROUNDING_SLACK
        previous = np.flatnonzero(self.log_weights[:-1] > safe_below)
        at_risk = previous[self.log_weights[previous] + log_max_ratios[previous + 1] > log_cap] + 1
        # An episode's first row starts from a weight of 1, not from the weight of the row before.
        starts = self.data.offsets[:-1]
        position = np.searchsorted(at_risk, starts, "right")
        first_after_start = np.append(at_risk, len(log_max_ratios))[position]
        return np.where(log_max_ratios[starts] > log_cap, starts, first_after_start)

    @cached_property
    def _overall_log_max_ratio(self) -> float:
        return float(self._required_log_max_ratios.max())

    @property
    def _required_log_max_ratios(self) -> np.ndarray:
        if self.log_max_ratios is None:
            raise ValueError(_NEEDS_EVERY_ACTION.format("stopped or budgeted"))
        return self.log_max_ratios


def running_sum(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return the cumulative sums within each episode. This overwrites `values`.

    Each episode's total is subtracted at the next one's start, so the sum stays small and precise.
    """
    values[offsets[1:-1]] -= np.add.reduceat(values, offsets[:-1])[:-1]
    return np.cumsum(values, out=values)


def capped(log_weights: np.ndarray) -> np.ndarray:
    """Return the weights for these log-weights, lowered where they would overflow."""
    weights = np.minimum(log_weights, _LARGEST_LOG_WEIGHT)
    return np.exp(weights, out=weights)


def trace(candidate: Candidate, data: Episodes, *, tables: bool = True) -> Trace:
    """Score a candidate on logged episodes.

    With `tables=False` the result may lack its tables, which saves memory when actions are many.
    """
    if is_deterministic_behavior(candidate, data):  # it ran these episodes itself
        return Trace(data, np.zeros(len(data.rewards)))
    data = implied.with_logger_table(candidate, data)
    if isinstance(candidate, str):
        result = _from_columns(candidate, data)
    else:
        result = _by_lookup(candidate, data) or _by_replay(candidate, data, keep_tables=tables)
    if not result.log_ratios.max() < np.inf:  # written this way round to catch NaN too
        raise ValueError("the candidate gives a NaN or infinite probability; check its weights")
    return result


def ratios(
    distribution: Distribution, data: Episodes, rows: slice = slice(None)
) -> tuple[np.ndarray, np.ndarray | None, list[np.ndarray]]:
    """Return a `Trace`'s `log_ratios`, `log_max_ratios` and `tables` for some rows of the log.

    `distribution` is the candidate's distribution over actions at those rows.
    """
    log_ratios = distribution.log_prob(data.actions[rows]) - data.log_probs[rows]
    table = None if data.all_log_probs is None else distribution.table()
    if table is None:
        return log_ratios, None, []
    return log_ratios, _log_max_ratios(table, data.all_log_probs[rows]), [table]


def _log_max_ratios(candidate_table: np.ndarray, behavior_table: np.ndarray) -> np.ndarray:
    """Return the largest log-ratio in each row of two tables of log-probabilities."""
    if candidate_table.shape != behavior_table.shape:
        raise ValueError(
            f"the candidate has {candidate_table.shape[1]} actions and the log "
            f"{behavior_table.shape[1]}; use a policy built for this log"
        )
    with np.errstate(invalid="ignore"):  # an action that neither takes gives NaN, which fmax skips
        return np.fmax.reduce(np.subtract(candidate_table, behavior_table, order="F"), axis=1)


def _from_columns(name: str, data: Episodes) -> Trace:
    """Return the trace of a candidate whose probabilities are columns of the log."""
    from safe_rl.data.steps import candidate  # pandas is slow to import

    log_probs, table = candidate.log_probs(name, data)
    if table is None:
        return Trace(data, log_probs - data.log_probs, tables=[])
    if data.all_log_probs is None:
        own_tables = [table] if data.column_decimals is None else []
        return Trace(data, log_probs - data.log_probs, candidate_only_tables=own_tables)
    log_max_ratios = _log_max_ratios(table, data.all_log_probs)
    return Trace(data, log_probs - data.log_probs, log_max_ratios, tables=[table])


def _by_lookup(candidate: Policy, data: Episodes) -> Trace | None:
    """Return the trace of a tabular candidate on a log that one tabular policy wrote, else None.

    This is a fast path. It works out each state's ratios once, and looks them up for each step.
    """
    if len(data) == 0 or type(candidate) is not TabularPolicy or data.all_log_probs is None:
        return None
    behavior_probs = data.behavior_tables.get(f"{data.behaviors[0]:016x}")
    if behavior_probs is None:
        return None
    table = candidate.layers[0]  # its log-probabilities, shape (states, actions)
    states = readable(candidate, data).observations
    if table.shape != behavior_probs.shape or data.observation_space != candidate.observation_space:
        return None
    is_worthwhile = table.size < len(states)
    if not is_worthwhile or (data.behaviors != data.behaviors[0]).any():
        return None

    with np.errstate(divide="ignore"):
        log_max_ratio_by_state = _log_max_ratios(table, np.log(behavior_probs))
    flat_index = states * table.shape[1]
    flat_index += data.actions
    log_ratios = table.take(flat_index)
    log_ratios -= data.log_probs
    return Trace(
        data,
        log_ratios=log_ratios,
        log_max_ratios=log_max_ratio_by_state.take(states),
        tables=[_RowsByState(table, states)],  # type: ignore[list-item]
    )


def _by_replay(candidate: Policy, data: Episodes, *, keep_tables: bool) -> Trace:
    """Return the trace of any policy, by showing it the logged observations a block at a time."""
    if candidate.action_labels is not None:
        data = readable(candidate, data)
    log_ratios = np.empty(len(data.rewards))
    log_max_ratios = np.empty(len(data.rewards))
    tables = []
    candidate_only_tables = []
    behavior = data.behavior_policy if keep_tables else None
    # Seeding by the episodes makes the extra draws the same whenever these episodes are scored.
    rng = np.random.default_rng(identity.digest(data.identities)) if behavior else None

    for rows, distribution in replay(candidate, data):
        log_ratios[rows], block_max_ratios, block_tables = ratios(distribution, data, rows)
        if block_max_ratios is not None:
            log_max_ratios[rows] = block_max_ratios
            if keep_tables:
                tables += block_tables
        elif behavior and rng:
            drawn = _log_ratios_of_draws(distribution, behavior, view(behavior, data, rows), rng)
            tables.append(np.column_stack([log_ratios[rows], *drawn]))
        elif keep_tables and (candidate_table := listed(distribution)) is not None:
            candidate_only_tables.append(candidate_table)

    knows_every_action = block_max_ratios is not None  # all blocks agree on this
    return Trace(
        data,
        log_ratios=log_ratios,
        log_max_ratios=log_max_ratios if knows_every_action else None,
        tables=tables,
        candidate_only_tables=candidate_only_tables,
    )


def _log_ratios_of_draws(
    distribution: Distribution, behavior: Policy, seen: View, rng: np.random.Generator
) -> list[np.ndarray]:
    """Draw more actions from the behaviour policy at some rows, and return their log-ratios."""
    behavior_distribution = behavior.at(seen)
    log_ratios = []
    for _ in range(_EXTRA_DRAWS):
        actions = behavior.shaped(behavior_distribution.sample(rng))
        log_ratios.append(distribution.log_prob(actions) - behavior_distribution.log_prob(actions))
    return log_ratios
