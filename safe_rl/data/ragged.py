"""The fields of a set of episodes, and the quantities that follow from them.

Episodes differ in length, so they are stored as ragged columns: each column has one row for every
step, the episodes lie end to end, and `offsets` says where each episode begins.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from gymnasium import Space, spaces

from safe_rl import _trees, identity
from safe_rl._cells import Cell
from safe_rl.data.offsets import step_indices
from safe_rl.data.returns import ReturnSpec
from safe_rl.policies.base import Policy
from safe_rl.policies.view import View

# The fields that have a row for each step, and those that have a row for each episode.
BY_STEP = (
    "observations",
    "actions",
    "rewards",
    "log_probs",
    "all_log_probs",
    "masks",
    "rows",
    "unscored",
)
BY_EPISODE = (
    "identities",
    "behaviors",
    "terminated",
    "truncated",
    "sampling_weights",
    "start_times",
)
SPACE_FIELDS = ("observation_space", "action_space")
SIGNAL = "signal"  # the entry in `roles` of a column that constraints can limit
GROUP = "group"  # the entry in `roles` of a column that was collected to define subgroups

# A value may lie outside its range by this share of the range's width. That leaves room for the
# rounding of float32 rewards, which is about 1e-7.
_TOLERANCE = 1e-6

Column: TypeAlias = np.ndarray | Any
"""An array with one row a step, a dict or tuple of such arrays, or None if nothing was logged."""

Clipped: TypeAlias = Literal["mass", "draw"]
"""How the log scored an action that was clipped to the edge of a Box.

"mass" is the probability of all the draws that are clipped to that action. "draw" is the density
of the one raw draw.
"""

ActionChances: TypeAlias = tuple[tuple[Cell, float | None], ...]
"""Each action that occurs in a log, with its probability, or with None if that varies."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Ragged:
    """`Ragged` holds the fields of `Episodes`, whose docstring describes each of them.

    The modules that build, check, join and write episodes depend on this base class, so that
    `Episodes` can call those modules without an import circle. The names of the fields are keys of
    the stored format.
    """

    spec: ReturnSpec
    offsets: np.ndarray
    observations: Column
    actions: Column
    rewards: np.ndarray
    log_probs: np.ndarray
    identities: np.ndarray
    behaviors: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    all_log_probs: Column = None
    masks: Column = None
    rows: Column = None
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    behavior_tables: dict[str, np.ndarray] = field(default_factory=dict)
    observation_space: Space | Any = None
    action_space: Space | Any = None
    prob_decimals: int | None = None
    column_decimals: int | None = None
    in_start_order: bool = True
    assumptions: tuple[str, ...] = ()
    clipped: Clipped | None = "mass"
    conditions: tuple[str, ...] | None = None
    roles: dict[str, str] = field(default_factory=dict)
    action_labels: tuple[Cell, ...] | None = None
    actions_declared: bool = False
    action_chances: ActionChances | None = None
    estimated: bool = False
    sampling_weights: np.ndarray | None = None
    max_weight: float | None = None
    start_times: np.ndarray | None = None
    behavior_policy: Policy | None = None
    unscored: dict[str, Column] | None = None
    unscored_labels: tuple[Cell, ...] | None = None

    def __post_init__(self) -> None:
        for name in (*BY_STEP, *BY_EPISODE, "offsets", "columns"):
            _trees.map(_trees.frozen, getattr(self, name))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def lengths(self) -> np.ndarray:
        """The number of steps in each episode."""
        return _trees.frozen(np.diff(self.offsets))

    @cached_property
    def steps(self) -> np.ndarray:
        """The time step t of each row, counted from 0 within the row's episode."""
        return _trees.frozen(step_indices(self.offsets))

    @cached_property
    def discounted_rewards(self) -> np.ndarray:
        """The discounted reward γᵗ·rₜ of each row."""
        if self.spec.gamma == 1:
            return self.rewards
        return _trees.frozen(self.rewards * self.spec.discounts[self.steps])

    @cached_property
    def returns(self) -> np.ndarray:
        """Each episode's discounted return, in the env's units."""
        return _trees.frozen(np.add.reduceat(self.discounted_rewards, self.offsets[:-1]))

    @property
    def fingerprint(self) -> str:
        """A hash of this set of episodes as 16 hex digits. Their order does not change it."""
        return f"{identity.digest(self.identities):016x}"

    @property
    def signals(self) -> dict[str, np.ndarray]:
        """The entries of `columns` that were collected or read as signals."""
        return {
            name: values for name, values in self.columns.items() if self.roles.get(name) == SIGNAL
        }

    @property
    def has_densities(self) -> bool:
        """Whether the actions are real numbers. `log_probs` then holds log-densities."""
        if self.action_space is not None:
            return isinstance(self.action_space, spaces.Box)
        return self.clipped is not None or has_fractions(self.actions)

    def view(self, rows: slice, memory: int) -> View:
        """Return the observations and masks that a policy saw at some steps.

        Args:
            rows: The steps to look at.
            memory: How many of the latest observations the policy reads.
        """
        steps = self.steps if memory > 1 else None
        return View.of_rows(self.observations, self.masks, steps, rows, memory)

    def check(self) -> Self:
        """Return these episodes, after checking their rewards, returns and probabilities.

        Raises:
            ValueError: If a value is not finite, or breaks the limits in `spec`.
        """
        spec = self.spec
        if not np.isfinite(self.rewards).all():
            raise ValueError("a reward is NaN or infinite; fix the env or the log")
        _check_within("reward", self.rewards, spec.step_limits)
        return_limits = (-np.inf, np.inf) if spec.clip else (spec.low, spec.high)
        _check_within("return", self.returns, return_limits)
        spec.check_worst(self.returns)
        if not np.isfinite(self.log_probs).all():
            raise ValueError("a logged action has probability 0 or NaN; fix the logging policy")
        return self


def _check_within(quantity: str, values: np.ndarray, limits: tuple[float, float]) -> None:
    """Refuse any of `values` that lies outside `limits`. `quantity` is "reward" or "return"."""
    low, high = limits
    wrong = outside(values, low, high)
    if wrong.any():
        raise ValueError(
            f"a {quantity} of {values[wrong][0]:g} is outside the declared range "
            f"[{low:g}, {high:g}]; fix the env or the log, or widen the spec's {quantity}_range"
        )


def outside(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Flag each value that is not finite, or lies beyond the limits by more than rounding."""
    slack = _TOLERANCE * (high - low)
    return ~((values >= low - slack) & (values <= high + slack) & np.isfinite(values))


def has_fractions(actions: np.ndarray | None) -> bool:
    """Return whether some action is not a whole number."""
    return actions is not None and actions.dtype.kind == "f" and bool((actions % 1).any())
