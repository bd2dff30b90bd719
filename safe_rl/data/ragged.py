"""The columns that episodes are held in, and what follows from them."""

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

BY_STEP = ("observations", "actions", "rewards", "log_probs", "all_log_probs", "masks", "rows")
BY_EPISODE = (
    "identities",
    "behaviors",
    "terminated",
    "truncated",
    "sampling_weights",
    "start_times",
)
SIGNAL = "signal"
_TOLERANCE = 1e-6  # of a range's width: room for float32 rewards

Column: TypeAlias = np.ndarray | Any
"""An array with a row a step, a dict or tuple of them for such observations, or None."""

Clipped: TypeAlias = Literal["mass", "draw"]
"""How a clipped action was scored: by the mass of all draws that give it, or the draw's density."""

ActionChances: TypeAlias = tuple[tuple[Cell, float | None], ...]
"""Each action that a whole log shows, with its probability, or with None if that varies."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Ragged:
    """The fields of `Episodes`, for the code that builds, checks and writes them."""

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
        """Each row's index in its episode."""
        return _trees.frozen(step_indices(self.offsets))

    @cached_property
    def discounted_rewards(self) -> np.ndarray:
        """γᵗ·rₜ for each row."""
        if self.spec.gamma == 1:
            return self.rewards
        return _trees.frozen(self.rewards * self.spec.discounts[self.steps])

    @cached_property
    def returns(self) -> np.ndarray:
        """Each episode's discounted return, in the env's units."""
        return _trees.frozen(np.add.reduceat(self.discounted_rewards, self.offsets[:-1]))

    @property
    def fingerprint(self) -> str:
        """16 hex digits for this set of episodes, whatever their order."""
        return f"{identity.digest(self.identities):016x}"

    @property
    def signals(self) -> dict[str, np.ndarray]:
        """Those of `columns` that were collected or read as signals."""
        return {name: x for name, x in self.columns.items() if self.roles.get(name) == SIGNAL}

    @property
    def has_densities(self) -> bool:
        """Whether the actions are real numbers, so that `log_probs` may exceed 0."""
        if self.action_space is not None:
            return isinstance(self.action_space, spaces.Box)
        return self.clipped is not None or has_fractions(self.actions)

    def view(self, rows: slice, memory: int) -> View:
        """What a policy saw at some rows.

        Args:
            rows: The steps to look at.
            memory: How many of the latest observations the policy reads.
        """
        steps = self.steps if memory > 1 else None
        return View.of_rows(self.observations, self.masks, steps, rows, memory)

    def check(self) -> Self:
        """Refuse rewards, returns and probabilities that break the declared limits."""
        spec = self.spec
        if not np.isfinite(self.rewards).all():
            raise ValueError("a reward is NaN or infinite; fix the env or the log")
        for name, values, (low, high) in (
            ("reward", self.rewards, spec.step_limits),
            ("return", self.returns, (-np.inf, np.inf) if spec.clip else (spec.low, spec.high)),
        ):
            if (wrong := outside(values, low, high)).any():
                raise ValueError(
                    f"a {name} of {values[wrong][0]:g} is outside the declared range "
                    f"[{low:g}, {high:g}]; fix the env or the log, or widen the spec's {name}_range"
                )
        spec.check_worst(self.returns)
        if not np.isfinite(self.log_probs).all():
            raise ValueError("a logged action has probability 0 or NaN; fix the logging policy")
        return self


def outside(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Which values are not finite, or beyond the limits."""
    slack = _TOLERANCE * (high - low)
    return ~((values >= low - slack) & (values <= high + slack) & np.isfinite(values))


def has_fractions(actions: np.ndarray | None) -> bool:
    """Whether some action is not a whole number."""
    return actions is not None and actions.dtype.kind == "f" and bool((actions % 1).any())
