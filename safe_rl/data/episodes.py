"""Logged episodes: building, picking, joining and storing them."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from safe_rl import _cells, _spaces, _trees, identity
from safe_rl._trees import Tree
from safe_rl._types import Observation, PathLike
from safe_rl.data import implied, labelled, long_texts, ranges
from safe_rl.data.log import Log
from safe_rl.data.ragged import BY_EPISODE, BY_STEP, Clipped, Ragged
from safe_rl.data.ragged import outside as outside
from safe_rl.data.ragged import step_indices as step_indices
from safe_rl.data.returns import ReturnSpec, SpecLike
from safe_rl.env_checks import conditions
from safe_rl.policies.base import Policy
from safe_rl.storage import archive

if TYPE_CHECKING:
    import pandas as pd

T = TypeVar("T")
_SPACES = ("observation_space", "action_space")
_MAY_HOLD_TEXT = ("observations", "actions", "columns")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Episodes(Ragged, Log["Episodes"]):
    """Whole episodes, with one row a step.

    Build them with `collect`, `read_episodes`, `from_steps` or `load`. Index them to pick some,
    and join two sets with `+`, which refuses an episode that both hold.

    Attributes:
        spec: The horizon and the limits of the returns.
        offsets: Episode i has the rows `offsets[i]:offsets[i + 1]`.
        observations: What the policy saw at each step, where logged.
        actions: What the env received.
        rewards: Each step's reward.
        masks: Which actions were allowed at each step, where logged.
        terminated: Whether each episode reached a terminal state.
        truncated: Whether it was stopped short of one.
        observation_space: Of the env, or as inferred from a log.
        action_space: Likewise.
        log_probs: Of each action, under the policy that took it.
        all_log_probs: Of every action at each step, shape (steps, actions), where known.
        columns: Signals, and the other per-step columns of an imported log, by name.
        rows: With `columns`, each step's row in that log, for error messages.
        identities: A row for each episode, by which it is recognised and split.
        behaviors: The fingerprint of the policy that ran each episode, as uint64; 0 if unknown.
        behavior_tables: The probability tables of the tabular ones, by fingerprint.
        prob_decimals: If probabilities were logged rounded; `log_probs` then holds upper limits.
        column_decimals: The same for a candidate's column, which is then taken at its lower limit.
        in_start_order: Whether the episodes are known to be in the order in which they started.
        assumptions: What could not be checked about these episodes.
        clipped: How actions on an edge of their Box were scored; None if the log does not say.
        conditions: The env's wrappers and arguments, for collected episodes.
        roles: What each named column was taken for, such as "reward" or "signal".
        action_labels: What the numbers in `actions` stand for, if they were listed.
        actions_declared: Whether the user listed them, and so said that there are no others.
        action_chances: For a log without `all_log_probs`, each action that the whole log shows,
            with its probability if that never varies. Every action's probability may follow.
        estimated: Whether the probabilities were estimated, so that no result is exact.
        sampling_weights: For a log that kept each episode with chance 1/s, that episode's s.
        max_weight: With `sampling_weights`, the largest one that an episode could have had.
        start_times: When each episode began, or NaN, if the log has times. Date-times are
            seconds since 1970, and other times are the log's own numbers.
        behavior_policy: The one policy that ran these episodes, if it is known. It is not saved.

    Examples:
        >>> import safe_rl as srl
        >>> env = "SafeRL/SimpleGridworld-v0"
        >>> data = srl.collect(env, srl.baseline_policy(env), 30, seed=0)
        >>> len(data[:10] + data[20:])
        20
    """

    @classmethod
    def from_steps(
        cls,
        *,
        reward: ArrayLike,
        spec: SpecLike,
        episode: ArrayLike | None = None,
        obs: Observation | None = None,
        action: ArrayLike | None = None,
        action_prob: ArrayLike | None = None,
        action_log_prob: ArrayLike | None = None,
        step: ArrayLike | None = None,
        time: ArrayLike | None = None,
        done: ArrayLike | None = None,
        action_probs: ArrayLike | None = None,
        action_masks: ArrayLike | None = None,
        columns: Mapping[str, ArrayLike] | None = None,
        signals: Mapping[str, ArrayLike] | None = None,
        behavior: Policy | str | None = None,
        prob_decimals: int | None = None,
        clipped: Clipped | None = None,
        in_start_order: bool = False,
        unit: ArrayLike | Literal[False] | None = None,
        weight: ArrayLike | Literal[False] | None = None,
        max_weight: float | None = None,
        count: ArrayLike | Literal[False] | None = None,
        horizon: int | None = None,
        worst_return: float | None = None,
    ) -> "Episodes":
        """Build episodes from arrays with one row a step. Episodes may interleave.

        Args:
            reward: Each step's reward.
            spec: The horizon and the limits of the rewards, or "auto" as in `read_episodes`.
            episode: Each row's episode id. Without it, every row is a one-step episode.
            obs: What the policy saw.
            action: What the env received.
            action_prob: The logging policy's probability of that action, or its density.
            action_log_prob: The logarithm of that. If both are given, they must agree.
            step: Each row's index in its episode, from 0 or 1.
            time: Date-times or numbers that order an episode's rows. With neither this nor
                `step` nor date-times in `columns`, the rows are taken to be in order.
            done: Whether the episode ended with this row. It lets cut-off episodes be caught.
            action_probs: Every action's probability (steps, actions), which tightens bounds.
            action_masks: Which actions were allowed (steps, actions).
            columns: Other columns to keep, such as a candidate's probabilities.
            signals: Columns for constraints, by name.
            behavior: The one policy that wrote the log: a `Policy`, which is checked against the
                probabilities, or a name for it, which is taken on trust.
            prob_decimals: The number of decimals that the probabilities were rounded to.
            clipped: For real-valued actions, how those on an edge were scored. "mass" is the
                chance of all the draws that are clipped to it, as `Policy.act` gives. "draw" is
                the raw draw's density, as SB3 gives, and needs a candidate's column scored alike.
            in_start_order: Declares that episodes first appear in the order in which they started,
                which lets the betting bound be watched.
            unit: The id of the user or group that each row's episode belongs to. False says that
                there is none, where one of `columns` looks like it. So it does for the next two.
            weight: Each row's sampling weight s, where its episode was kept with chance 1/s.
            max_weight: With `weight`, the largest that was possible.
            count: How many identical episodes each row's episode stands for.
            horizon: With "auto", the number of steps that count, if not the longest episode's.
            worst_return: With "auto", the least return possible, which makes a pass exact.

        Examples:
            >>> import safe_rl as srl
            >>> data = srl.Episodes.from_steps(
            ...     episode=["ann", "bob", "ann"],
            ...     time=[17, 12, 11],
            ...     reward=[1, 0, 0],
            ...     action_prob=[0.5, 0.5, 0.25],
            ...     spec=srl.ReturnSpec(2, (0, 1), gamma=0.5),
            ... )
            >>> data.returns.tolist()
            [0.5, 0.0]
        """
        from safe_rl.data.steps import unused
        from safe_rl.data.steps.assemble import Declared, assemble
        from safe_rl.data.steps.cells import Steps

        roles = {
            "episode": episode,
            "obs": obs,
            "action": action,
            "reward": reward,
            "action_prob": action_prob,
            "action_log_prob": action_log_prob,
            "step": step,
            "time": time,
            "done": done,
            "action_probs": action_probs,
            "action_masks": action_masks,
        }
        sampling = {"unit": unit, "weight": weight, "count": count}
        roles |= {role: values for role, values in sampling.items() if values is not False}
        declared = Declared(
            spec=spec,
            horizon=horizon,
            worst_return=worst_return,
            max_weight=max_weight,
            behavior=behavior,
            prob_decimals=prob_decimals,
            clipped=clipped,
            in_start_order=in_start_order,
            signals=tuple(signals or ()),
        )
        data = assemble(cls, Steps(roles, {**(columns or {}), **(signals or {})}), declared)
        answered = [role for role, values in sampling.items() if values is not None]
        unused.refuse(unused.suspects(data, answered), from_arrays=True)
        return data

    def __repr__(self) -> str:
        return f"<Episodes: {len(self):,} episodes, {len(self.rewards):,} steps>"

    def __getitem__(self, index: int | slice | Sequence[int] | np.ndarray) -> "Episodes":
        """The episodes picked by a slice, a number, numbers or a mask."""
        picked = np.atleast_1d(np.arange(len(self))[index])
        if identity.has_repeated_labels(picked):
            raise ValueError("the same episode is repeated in this selection; pick each once")
        lengths = self.lengths[picked]
        offsets = np.append(0, np.cumsum(lengths))
        rows = np.arange(offsets[-1]) + np.repeat(self.offsets[picked] - offsets[:-1], lengths)
        changes = {name: _trees.take(getattr(self, name), rows) for name in (*BY_STEP, "columns")}
        changes |= {name: _trees.take(getattr(self, name), picked) for name in BY_EPISODE}
        changes["in_start_order"] = self.in_start_order and bool((np.diff(picked) > 0).all())
        return dataclasses.replace(self, offsets=offsets, **changes)

    def __add__(self, other: "Episodes") -> "Episodes":
        """Both sets. Nothing says which started first, so the sum is not in start order."""
        if not isinstance(other, Episodes):
            return NotImplemented
        joined = concatenate([self, other])
        identity.check_apart(self.identities, other.identities)
        return dataclasses.replace(joined, in_start_order=False)

    def split(self, fraction: float) -> tuple["Episodes", "Episodes"]:
        """Two parts of the episodes. An episode's side is permanent.

        Args:
            fraction: About the share that goes to the first part.
        """
        first = identity.position(self.identities) < fraction
        return self[first], self[~first]

    def map(self, function: Callable[["Episodes"], T], n_jobs: int | None = None) -> list[T]:
        """A function of each shard, as `Shards.map` gives it. Episodes in memory are one shard.

        Args:
            function: Is given these episodes.
            n_jobs: Has no effect on one shard.
        """
        return [function(self)]

    def first(self) -> "Episodes":
        """These episodes: they are their own first shard."""
        return self

    def in_memory(self) -> "Episodes":
        """These episodes."""
        return self

    def check_identities(self, identities: np.ndarray) -> None:
        """Nothing to do: repeats were refused when these episodes were joined.

        Args:
            identities: Those of all the episodes.
        """

    def prepare_for(self, candidate: Policy | str) -> None:
        """Nothing to do: these episodes know the whole log that they came from.

        Args:
            candidate: A policy, or the name of a column of its probabilities.
        """

    def negated(self) -> "Episodes":
        """The same episodes with every reward negated, for upper bounds (§4.9.2)."""
        return dataclasses.replace(self, spec=self.spec.negated(), rewards=-self.rewards)

    def to_frame(self) -> "pd.DataFrame":
        """A pandas DataFrame in the layout that `read_episodes` reads."""
        from safe_rl.data.files import to_frame

        return to_frame(self)

    def to_state(self) -> dict[str, Any]:
        """Everything that `save` stores."""
        state = {f.name: getattr(self, f.name) for f in dataclasses.fields(self)}
        del state["behavior_policy"]
        state |= {name: _spaces.to_state(state[name]) for name in _SPACES}
        state |= {name: _trees.to_state(state[name]) for name in ("observations", "columns")}
        state |= {name: long_texts.listed(state[name]) for name in _MAY_HOLD_TEXT}
        return state | {"spec": dataclasses.asdict(self.spec)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Episodes":
        """Rebuild episodes.

        Args:
            state: What `to_state` gave.
        """
        state = state | {name: _spaces.from_state(state[name]) for name in _SPACES}
        state |= {name: long_texts.restored(state[name]) for name in _MAY_HOLD_TEXT}
        state |= {name: _trees.from_state(state[name]) for name in ("observations", "columns")}
        state |= {"spec": ReturnSpec(**state["spec"]), "assumptions": tuple(state["assumptions"])}
        if state.get("conditions") is not None:
            state["conditions"] = tuple(state["conditions"])
        if state.get("action_labels") is not None:
            state["action_labels"] = tuple(state["action_labels"])
        if state.get("action_chances") is not None:
            state["action_chances"] = tuple(map(tuple, state["action_chances"]))
        state.setdefault("clipped", None if state["action_space"] is None else "mass")
        return cls(**state).check()

    def save(self, path: PathLike) -> None:
        """Write the episodes atomically, without pickles.

        Args:
            path: The file to write.
        """
        archive.save(path, "set of episodes", self.to_state())

    @classmethod
    def load(cls, path: PathLike) -> "Episodes":
        """Read saved episodes.

        Args:
            path: A file that `save` wrote.
        """
        return archive.load(path, {"set of episodes": cls.from_state})


def as_episodes(data: object) -> Episodes:
    """`data`, if it is `Episodes`."""
    if not isinstance(data, Episodes):
        raise ValueError(f"data is a {type(data).__name__}; build it with collect or read_episodes")
    return data


def _join(name: str, columns: list[Tree]) -> Tree:
    """A table gives flat rows, so they take the shape of the part that has the most axes."""

    def join(*leaves: np.ndarray) -> np.ndarray:
        shape = max((leaf.shape[1:] for leaf in leaves), key=len)
        if len({(leaf[:1].size, _cells.is_text(leaf)) for leaf in leaves}) > 1:
            raise ValueError(
                f"these episodes differ in the form of their {name}; join like with like"
            )
        return np.concatenate([leaf.reshape(-1, *shape) for leaf in leaves])

    return identity.join(columns) if name == "identities" else _trees.map(join, *columns)


def _join_kept(columns: list[np.ndarray]) -> np.ndarray:
    """One file may hold as text what another holds as date-times."""
    kinds = {(column.dtype.kind in "mM", _cells.is_text(column)) for column in columns}
    if len(kinds) > 1:
        columns = [column if _cells.is_text(column) else column.astype(str) for column in columns]
    return np.concatenate(columns)


def _check_not_cut_short(part: Episodes, horizon: int) -> None:
    """Refuse episodes that a table marks as cut at its own horizon, if the joint one is longer."""
    marks_endings = not {"done", "truncated"}.isdisjoint(part.roles.values())
    if marks_endings and part.spec.horizon < horizon and part.truncated.any():
        raise ValueError(
            f"some of these episodes were cut after {part.spec.horizon} steps, and others run to "
            f"{horizon}; read them all with the same horizon="
        )


def _joined_max_weight(parts: Sequence[Episodes]) -> float | None:
    """The largest sampling weight of several sets, which must all be weighted or all be not."""
    declared = [part.max_weight for part in parts if part.max_weight is not None]
    if 0 < len(declared) < len(parts):
        raise ValueError(
            "only some of these episodes have sampling weights; give the others a weight column "
            "too, which is 1 where every episode was kept"
        )
    return max(declared, default=None)


def _joined_start_times(parts: Sequence[Episodes]) -> np.ndarray | None:
    """The start times of several sets, with NaN for the episodes of a set that has none."""
    if all(part.start_times is None for part in parts):
        return None
    return np.concatenate(
        [
            np.full(len(part), np.nan) if part.start_times is None else part.start_times
            for part in parts
        ]
    )


def concatenate(parts: Sequence[Episodes]) -> Episodes:
    """Join sets of episodes that were run one after another, which keeps their start order.

    A column that one of them lacks is left out.
    """
    spec = ranges.shared([part.spec for part in parts])
    parts = [part for part in parts if len(part)] or parts[:1]
    first = parts[0]
    if len(parts) == 1:
        return first
    for part in parts:
        _check_not_cut_short(part, spec.horizon)
    fields: dict[str, Any] = {"estimated": any(part.estimated for part in parts)}
    if all(part.action_labels for part in parts):
        labels = tuple(dict.fromkeys(x for part in parts for x in part.action_labels or ()))
        parts = [labelled.renumbered(part, labels) for part in parts]
        fields["action_labels"] = labels
    for name in _SPACES:
        known = [space for part in parts if (space := getattr(part, name)) is not None]
        if any(space != known[0] for space in known):
            raise ValueError(f"these episodes differ in their {name}; join those of one env only")
        fields[name] = known[0] if known else None
    for name in (*BY_STEP, *BY_EPISODE):
        values = [getattr(part, name) for part in parts]
        fields[name] = None if any(v is None for v in values) else _join(name, values)
    fields["actions_declared"] = all(part.actions_declared for part in parts)
    fields["action_chances"] = implied.joined(part.action_chances for part in parts)
    fields["max_weight"] = _joined_max_weight(parts)
    fields["start_times"] = _joined_start_times(parts)
    identity.check_distinct(fields["identities"])
    shared = [name for name in first.columns if all(name in part.columns for part in parts)]
    for name in ("prob_decimals", "column_decimals"):
        fields[name] = min(filter(None, (getattr(part, name) for part in parts)), default=None)
    running = {f"{behavior:016x}" for behavior in np.unique(fields["behaviors"])}
    return Episodes(
        spec=spec,
        offsets=np.append(0, np.cumsum(np.concatenate([part.lengths for part in parts]))),
        columns={name: _join_kept([part.columns[name] for part in parts]) for name in shared},
        behavior_tables={
            key: table for p in parts for key, table in p.behavior_tables.items() if key in running
        },
        in_start_order=all(part.in_start_order for part in parts),
        assumptions=tuple(dict.fromkeys(text for part in parts for text in part.assumptions)),
        clipped=first.clipped if all(part.clipped == first.clipped for part in parts) else None,
        roles={name: role for part in parts for name, role in part.roles.items()},
        conditions=conditions.shared([part.conditions for part in parts]),
        **fields,
    )
