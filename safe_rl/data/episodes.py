"""Logged episodes as ragged columns, and their file format."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from safe_rl import _archive, _spaces, _trees, identity
from safe_rl._trees import Tree
from safe_rl.data.log import Log
from safe_rl.policies.view import View
from safe_rl.returns import ReturnSpec

_BY_STEP = ("observations", "actions", "rewards", "log_probs", "all_log_probs", "masks", "rows")
_BY_EPISODE = ("identities", "behaviors", "terminated", "truncated")
_SPACES = ("observation_space", "action_space")
_TOLERANCE = 1e-6  # of a range's width: room for float32 rewards


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Episodes(Log):
    """Whole episodes, with one row a step. Build them with `collect`, `from_steps` or `load`.

    Attributes:
        offsets: Episode i has the rows `offsets[i]:offsets[i + 1]`.
        log_probs: Of each action, under the policy that took it.
        all_log_probs: Of every action at each step, shape (steps, actions), where known.
        columns: Other per-step columns of an imported log, by name.
        rows: With `columns`, each step's row in that log, for error messages.
        identities: See `safe_rl.identity`.
        behaviors: The fingerprint of the policy that ran each episode, as uint64; 0 if unknown.
        behavior_tables: The probability tables of the tabular ones, by fingerprint.
        prob_decimals: If probabilities were logged rounded; `log_probs` then holds upper limits.
        column_decimals: The same for a candidate's column, which is then taken at its lower limit.
        in_start_order: Whether the episodes are known to be in the order in which they started.
        assumptions: What could not be checked about these episodes.
    """

    spec: ReturnSpec
    offsets: np.ndarray
    observations: Tree
    actions: Any
    rewards: np.ndarray
    log_probs: np.ndarray
    identities: np.ndarray
    behaviors: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    all_log_probs: Any = None
    masks: Any = None
    rows: Any = None
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    behavior_tables: dict[str, np.ndarray] = field(default_factory=dict)
    observation_space: Any = None
    action_space: Any = None
    prob_decimals: int | None = None
    column_decimals: int | None = None
    in_start_order: bool = True
    assumptions: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in (*_BY_STEP, *_BY_EPISODE, "offsets", "columns"):
            _trees.map(_trees.frozen, getattr(self, name))

    @classmethod
    def from_steps(
        cls,
        *,
        reward: Any,
        spec: ReturnSpec,
        episode: Any = None,
        obs: Any = None,
        action: Any = None,
        action_prob: Any = None,
        action_log_prob: Any = None,
        step: Any = None,
        done: Any = None,
        action_probs: Any = None,
        action_masks: Any = None,
        columns: dict[str, Any] | None = None,
        behavior: Any = None,
        prob_decimals: int | None = None,
        in_start_order: bool = False,
    ) -> "Episodes":
        """Build episodes from arrays with one row a step. Episodes may interleave.

        Args:
            episode: Each row's episode id. Without it, every row is a one-step episode.
            step: Each row's index in its episode, from 0 or 1. Without it, rows are in order.
            done: Whether the episode ended with this row. It lets cut-off episodes be caught.
            action_probs: Every action's probability (steps, actions), which tightens bounds.
            columns: Other columns to keep, such as a candidate's probabilities.
            behavior: The one policy that wrote the log: a `Policy`, which is checked against the
                probabilities, or a name for it, which is taken on trust.
            prob_decimals: The number of decimals that the probabilities were rounded to.
            in_start_order: Declares that episodes first appear in the order in which they started,
                which lets the betting bound be watched.
        """
        from safe_rl.data.steps import Steps, assemble

        roles = {
            "episode": episode,
            "obs": obs,
            "action": action,
            "reward": reward,
            "action_prob": action_prob,
            "action_log_prob": action_log_prob,
            "step": step,
            "done": done,
            "action_probs": action_probs,
            "action_masks": action_masks,
        }
        steps = Steps(roles, columns or {}, in_start_order=in_start_order)
        return assemble(steps, spec, behavior, prob_decimals)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __repr__(self) -> str:
        return f"<Episodes: {len(self):,} episodes, {len(self.rewards):,} steps>"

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

    def view(self, rows: slice, memory: int) -> View:
        """What a policy that reads `memory` observations saw at these rows."""
        steps = self.steps if memory > 1 else None
        return View.of_rows(self.observations, self.masks, steps, rows, memory)

    def __getitem__(self, index: Any) -> "Episodes":
        """The episodes picked by a slice, a number, numbers or a mask."""
        picked = np.atleast_1d(np.arange(len(self))[index])
        if identity.has_repeated_labels(picked):
            raise ValueError("the same episode is repeated in this selection; pick each once")
        lengths = self.lengths[picked]
        offsets = np.append(0, np.cumsum(lengths))
        rows = np.arange(offsets[-1]) + np.repeat(self.offsets[picked] - offsets[:-1], lengths)
        changes = {name: _trees.take(getattr(self, name), rows) for name in (*_BY_STEP, "columns")}
        changes |= {name: getattr(self, name)[picked] for name in _BY_EPISODE}
        changes["in_start_order"] = self.in_start_order and bool((np.diff(picked) > 0).all())
        return dataclasses.replace(self, offsets=offsets, **changes)

    def __add__(self, other: "Episodes") -> "Episodes":
        return concatenate([self, other]) if isinstance(other, Episodes) else NotImplemented

    def split(self, fraction: float) -> tuple["Episodes", "Episodes"]:
        """About `fraction` of the episodes, and the rest. An episode's side is permanent."""
        first = identity.position(self.identities) < fraction
        return self[first], self[~first]

    def map(self, function: Callable[["Episodes"], Any], n_jobs: int | None = None) -> list[Any]:
        """`function` of each shard, as `Shards.map` gives it. Episodes in memory are one shard."""
        return [function(self)]

    def first(self) -> "Episodes":
        """These episodes: they are their own first shard."""
        return self

    def in_memory(self) -> "Episodes":
        """These episodes."""
        return self

    def check_identities(self, identities: np.ndarray) -> None:
        """Nothing to do: repeats were refused when these episodes were joined."""

    def negated(self) -> "Episodes":
        """The same episodes with every reward negated, for upper bounds (§4.9.2)."""
        return dataclasses.replace(self, spec=self.spec.negated(), rewards=-self.rewards)

    def check(self) -> "Episodes":
        """Refuse rewards, returns and probabilities that break the declared limits."""
        for name, values, (low, high) in (
            ("reward", self.rewards, self.spec.reward_range),
            ("return", self.returns, (self.spec.low, self.spec.high)),
        ):
            if (wrong := outside(values, low, high)).any():
                raise ValueError(
                    f"a {name} of {values[wrong][0]:g} is outside the declared range "
                    f"[{low:g}, {high:g}]; fix the env or the log, or widen the spec's {name}_range"
                )
        if not np.isfinite(self.log_probs).all():
            raise ValueError("a logged action has probability 0 or NaN; fix the logging policy")
        return self

    def to_frame(self) -> Any:
        """A pandas DataFrame in the layout that `read_episodes` reads."""
        from safe_rl.data.tables import to_frame

        return to_frame(self)

    def to_state(self) -> dict[str, Any]:
        """Everything that `save` stores."""
        state = {f.name: getattr(self, f.name) for f in dataclasses.fields(self)}
        state |= {name: _spaces.to_state(state[name]) for name in _SPACES}
        state |= {name: _trees.to_state(state[name]) for name in ("observations", "columns")}
        return state | {"spec": dataclasses.asdict(self.spec)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Episodes":
        """The inverse of `to_state`."""
        state = state | {name: _spaces.from_state(state[name]) for name in _SPACES}
        state |= {name: _trees.from_state(state[name]) for name in ("observations", "columns")}
        state |= {"spec": ReturnSpec(**state["spec"]), "assumptions": tuple(state["assumptions"])}
        return cls(**state).check()

    def save(self, path: _archive.PathLike) -> None:
        """Write the episodes atomically, without pickles."""
        _archive.save(path, "set of episodes", self.to_state())

    @classmethod
    def load(cls, path: _archive.PathLike) -> "Episodes":
        """Read what `save` wrote."""
        return _archive.load(path, {"set of episodes": cls.from_state})


def as_episodes(data: Any) -> Episodes:
    """`data`, if it is `Episodes`."""
    if not isinstance(data, Episodes):
        raise ValueError(f"data is a {type(data).__name__}; build it with collect or read_episodes")
    return data


def step_indices(offsets: np.ndarray) -> np.ndarray:
    """Each row's index in its episode."""
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], np.diff(offsets))


def outside(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Which values are NaN or beyond the limits."""
    slack = _TOLERANCE * (high - low)
    return ~((values >= low - slack) & (values <= high + slack))


def _join(name: str, columns: list[Tree]) -> Tree:
    """A table gives flat rows, so they take the shape of the part that has the most axes."""

    def join(*leaves: np.ndarray) -> np.ndarray:
        shape = max((leaf.shape[1:] for leaf in leaves), key=len)
        if len({(leaf[:1].size, leaf.dtype.kind == "U") for leaf in leaves}) > 1:
            raise ValueError(
                f"these episodes differ in the form of their {name}; join like with like"
            )
        return np.concatenate([leaf.reshape(-1, *shape) for leaf in leaves])

    return _trees.map(join, *columns)


def concatenate(parts: Sequence[Episodes]) -> Episodes:
    """Join sets of episodes. A column that one of them lacks is left out."""
    if any(part.spec != parts[0].spec for part in parts):
        raise ValueError("these episodes have different ReturnSpecs; log them under the same one")
    parts = [part for part in parts if len(part)] or parts[:1]
    first = parts[0]
    if len(parts) == 1:
        return first
    fields: dict[str, Any] = {}
    for name in _SPACES:
        known = [space for part in parts if (space := getattr(part, name)) is not None]
        if any(space != known[0] for space in known):
            raise ValueError(f"these episodes differ in their {name}; join those of one env only")
        fields[name] = known[0] if known else None
    for name in (*_BY_STEP, *_BY_EPISODE):
        values = [getattr(part, name) for part in parts]
        fields[name] = None if any(v is None for v in values) else _join(name, values)
    identity.check_distinct(fields["identities"])
    shared = [name for name in first.columns if all(name in part.columns for part in parts)]
    for name in ("prob_decimals", "column_decimals"):
        fields[name] = min(filter(None, (getattr(part, name) for part in parts)), default=None)
    running = {f"{behavior:016x}" for behavior in np.unique(fields["behaviors"])}
    return Episodes(
        spec=first.spec,
        offsets=np.append(0, np.cumsum(np.concatenate([part.lengths for part in parts]))),
        columns={name: np.concatenate([part.columns[name] for part in parts]) for name in shared},
        behavior_tables={
            key: table for p in parts for key, table in p.behavior_tables.items() if key in running
        },
        in_start_order=all(part.in_start_order for part in parts),
        assumptions=tuple(dict.fromkeys(text for part in parts for text in part.assumptions)),
        **fields,
    )
