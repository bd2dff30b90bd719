"""`Episodes`: a log that is held in memory."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from safe_rl import _spaces, _trees, identity
from safe_rl._cells import Cell
from safe_rl._types import Observation, PathLike
from safe_rl.data import long_texts
from safe_rl.data.joining import check_same_numbering, concatenate
from safe_rl.data.log import Log
from safe_rl.data.offsets import offsets_of
from safe_rl.data.ragged import BY_EPISODE, BY_STEP, SPACE_FIELDS, Clipped, Ragged
from safe_rl.data.returns import ReturnSpec, SpecLike
from safe_rl.policies.base import Policy
from safe_rl.storage import archive

if TYPE_CHECKING:
    import pandas as pd

T = TypeVar("T")
_FILE_KIND = "set of episodes"  # stored in each file, and checked when the file is opened
_NESTED_FIELDS = ("observations", "columns")  # these may be dicts or tuples of arrays
_TEXT_FIELDS = ("observations", "actions", "columns")  # these may hold text


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Episodes(Ragged, Log["Episodes"]):
    """An `Episodes` object holds whole logged episodes, in arrays with one row for each step.

    Build one with `collect`, `read_episodes`, `from_steps` or `load`. Index it to pick some of its
    episodes. Join two sets with `+`, which raises an error if both hold the same episode.

    The *behaviour policy* of an episode is the policy that chose its actions.

    Attributes:
        spec: The horizon and the limits of the returns.
        offsets: Where each episode lies. Episode i has the rows `offsets[i]:offsets[i + 1]`.
        observations: What the policy saw at each step, or None if that was not logged.
        actions: The action that the env received at each step.
        rewards: Each step's reward.
        masks: Which actions were allowed at each step, or None if that was not logged.
        terminated: Whether each episode reached a terminal state.
        truncated: Whether each episode was stopped before it reached a terminal state.
        observation_space: The env's observation space, or the one inferred from a table.
        action_space: The env's action space, or the one inferred from a table.
        log_probs: The behaviour policy's log-probability of the action taken at each step.
        all_log_probs: The behaviour policy's log-probability of every action, with shape
            (steps, actions), or None if those are unknown.
        columns: Further per-step columns by name: signals, and whatever else a table held.
        rows: Each step's row number in the table that it was read from. It is kept beside
            `columns`, so that an error can name the row.
        identities: A row of hashes for each episode. They let a gate recognise an episode that it
            has tested, and they decide on which side of a `split` the episode falls.
        behaviors: The fingerprint of each episode's behaviour policy as a uint64, or 0 if unknown.
        behavior_tables: The probability table of each tabular behaviour policy, by fingerprint.
        prob_decimals: How many decimals the logged probabilities were rounded to, if they were.
            `log_probs` then holds the largest values that they could have had.
        column_decimals: How many decimals a column of a candidate's probabilities was rounded to.
            Such a column is taken at the smallest values that it could have had.
        in_start_order: Whether the episodes are known to be in the order in which they started.
        assumptions: Sentences that say what could not be checked. Results repeat them as notes.
        clipped: How actions on an edge of their Box were scored, "mass" or "draw" as in
            `from_steps`, or None if the log does not say.
        conditions: The wrappers and arguments of the env, if the episodes came from `collect`.
        roles: What each named column was taken for, such as "reward" or "signal".
        action_labels: The label that each number in `actions` stands for, if there are labels.
        actions_declared: Whether the user listed the actions, and so said that there are no others.
        action_chances: Each action that occurs in the whole log, with its probability if that
            never varies. A log without `all_log_probs` may be able to infer them from this.
        estimated: Whether the probabilities were estimated and not logged. No result is then exact.
        sampling_weights: Each episode's weight s, in a log that kept the episode with chance 1/s.
        max_weight: The largest sampling weight that any episode could have had.
        start_times: When each episode began, or NaN where unknown, if the log has times.
            Date-times become seconds since 1970, and other times stay the log's own numbers.
        behavior_policy: The one policy that ran all these episodes, if known. It is not saved.
        unscored: While the episodes have the form that some policy reads, their own observations,
            actions and tables. It is not saved.
        unscored_labels: The `action_labels` that go with those.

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
        action_prob: ArrayLike | Mapping[Cell, float] | None = None,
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
        """Build episodes from arrays that have one row for each step.

        The rows of different episodes may be interleaved.

        Args:
            reward: Each step's reward.
            spec: The horizon and the limits of the rewards, or "auto" as in `read_episodes`.
            episode: Each row's episode id. Without it, every row is a one-step episode.
            obs: What the policy saw at each step.
            action: The action that the env received.
            action_prob: The behaviour policy's probability of that action, or its density. For a
                trial it may be one number for all rows, or a number for each action's label.
            action_log_prob: The logarithm of `action_prob`. If both are given, they must agree.
            step: Each row's index in its episode, counted from 0 or from 1.
            time: Date-times or numbers that order an episode's rows. If there is no `time`, no
                `step` and no date-time among `columns`, the rows are taken to be in order.
            done: Whether the episode ended with this row. With it, an episode that was cut off
                before its end is noticed.
            action_probs: Every action's probability, with shape (steps, actions). Knowing them
                tightens the bounds.
            action_masks: Which actions were allowed, with shape (steps, actions).
            columns: Other columns to keep, such as a candidate's probabilities.
            signals: Columns that constraints can limit, by name.
            behavior: The one policy that wrote the log. A `Policy` is checked against the logged
                probabilities. A name for the policy is taken on trust.
            prob_decimals: The number of decimals that the probabilities were rounded to.
            clipped: How real-valued actions on an edge of their Box were scored. "mass" is the
                probability of all the draws that are clipped to the edge, which `Policy.act` gives.
                "draw" is the density of the raw draw, which SB3 gives. With "draw", the candidate
                must be a column that was scored in the same way.
            in_start_order: Declares that the episodes first appear in the order in which they
                started. That allows the betting bound to be looked at again as the log grows.
            unit: The id of the user or group that each row's episode belongs to. Pass False to say
                that there is none, if one of `columns` is mistaken for it.
            weight: Each row's sampling weight s, if its episode was kept with chance 1/s. False
                says that there is none.
            max_weight: The largest `weight` that was possible.
            count: How many identical episodes each row's episode stands for. False says that there
                is no such column.
            horizon: With `spec="auto"`, the number of steps that count. By default it is the length
                of the longest episode.
            worst_return: With `spec="auto"`, the least return possible, which makes a pass exact.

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
        # These modules need pandas, which is slow to import and of no use to `collect`.
        from safe_rl.data.steps import unused
        from safe_rl.data.steps.assemble import Declared, assemble
        from safe_rl.data.steps.cells import Steps

        is_allocation = isinstance(action_prob, Mapping | Real)
        roles = {
            "episode": episode,
            "obs": obs,
            "action": action,
            "reward": reward,
            "action_prob": None if is_allocation else action_prob,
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
            propensities=cast(Any, action_prob) if is_allocation else None,
        )
        other_columns = {**(columns or {}), **(signals or {})}
        data = assemble(cls, Steps(roles, other_columns), declared)
        answered = [role for role, values in sampling.items() if values is not None]
        unused.refuse(unused.suspects(data, answered), from_arrays=True)
        return data

    def __repr__(self) -> str:
        return f"<Episodes: {len(self):,} episodes, {len(self.rewards):,} steps>"

    def __getitem__(self, index: int | slice | Sequence[int] | np.ndarray) -> "Episodes":
        """Return the episodes that a slice, a number, a list of numbers or a mask picks."""
        picked = np.atleast_1d(np.arange(len(self))[index])
        if identity.has_repeated_labels(picked):
            raise ValueError("the same episode is repeated in this selection; pick each once")
        lengths = self.lengths[picked]
        offsets = offsets_of(lengths)
        old_start_less_new = self.offsets[picked] - offsets[:-1]
        rows = np.arange(offsets[-1]) + np.repeat(old_start_less_new, lengths)
        changes = {name: _trees.take(getattr(self, name), rows) for name in (*BY_STEP, "columns")}
        changes |= {name: _trees.take(getattr(self, name), picked) for name in BY_EPISODE}
        changes["in_start_order"] = self.in_start_order and bool((np.diff(picked) > 0).all())
        return dataclasses.replace(self, offsets=offsets, **changes)

    def __add__(self, other: "Episodes") -> "Episodes":
        """Join two sets. Nothing says which started first, so the sum is not in start order."""
        if not isinstance(other, Episodes):
            return NotImplemented
        check_same_numbering(self, other)
        joined = concatenate([self, other])
        identity.check_apart(self.identities, other.identities)
        return dataclasses.replace(joined, in_start_order=False)

    def split(self, fraction: float) -> tuple["Episodes", "Episodes"]:
        """Split the episodes into two parts, by their identities.

        For a given fraction, an episode always falls on the same side, even after it has been
        saved, sliced or joined with others. So splitting again cannot give a second try.

        Args:
            fraction: The approximate share of the episodes that goes to the first part.
        """
        in_first = identity.position(self.identities) < fraction
        return self[in_first], self[~in_first]

    def map(self, function: Callable[["Episodes"], T], n_jobs: int | None = None) -> list[T]:
        """Apply a function to each shard, as `Shards.map` does. Episodes in memory are one shard.

        Args:
            function: The function to call with these episodes.
            n_jobs: Ignored, since there is only one shard.
        """
        return [function(self)]

    def first(self) -> "Episodes":
        """Return these episodes, which are their own first shard."""
        return self

    def in_memory(self) -> "Episodes":
        """Return these episodes, which are all in memory."""
        return self

    def check_identities(self, identities: np.ndarray) -> None:
        """Do nothing, because repeated episodes were refused when this set was built.

        Args:
            identities: The identities of all the episodes.
        """

    def prepare_for(self, candidate: Policy | str) -> None:
        """Do nothing, because these episodes already hold the facts about their whole log.

        Args:
            candidate: A policy, or the name of a column of its probabilities.
        """

    def negated(self) -> "Episodes":
        """Return the same episodes with every reward negated, for upper bounds (thesis §4.9.2)."""
        return dataclasses.replace(self, spec=self.spec.negated(), rewards=-self.rewards)

    def to_frame(self) -> "pd.DataFrame":
        """Return the episodes as a pandas DataFrame, in the layout that `read_episodes` reads."""
        from safe_rl.data.files import to_frame  # imports pandas, which is slow

        return to_frame(self)

    def to_state(self) -> dict[str, Any]:
        """Return the dict of arrays and plain values that `save` stores."""
        state = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        del state["behavior_policy"], state["unscored"], state["unscored_labels"]
        state["spec"] = dataclasses.asdict(self.spec)
        for name in SPACE_FIELDS:
            state[name] = _spaces.to_state(state[name])
        for name in _NESTED_FIELDS:
            state[name] = _trees.to_state(state[name])
        for name in _TEXT_FIELDS:
            state[name] = long_texts.listed(state[name])
        return state

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Episodes":
        """Rebuild episodes from their stored form, and check them.

        Args:
            state: A dict that `to_state` returned.
        """
        state = dict(state)
        for name in SPACE_FIELDS:
            state[name] = _spaces.from_state(state[name])
        for name in _TEXT_FIELDS:
            state[name] = long_texts.restored(state[name])
        for name in _NESTED_FIELDS:
            state[name] = _trees.from_state(state[name])
        state["spec"] = ReturnSpec(**state["spec"])

        # JSON has turned these tuples into lists. Files of earlier releases lack some of the keys.
        state["assumptions"] = tuple(state["assumptions"])
        for name in ("conditions", "action_labels"):
            if state.get(name) is not None:
                state[name] = tuple(state[name])
        if state.get("action_chances") is not None:
            state["action_chances"] = tuple(map(tuple, state["action_chances"]))
        state.setdefault("clipped", None if state["action_space"] is None else "mass")
        return cls(**state).check()

    def save(self, path: PathLike) -> None:
        """Write the episodes to a file, atomically and without pickles.

        Args:
            path: The file to write.
        """
        archive.save(path, _FILE_KIND, self.to_state())

    @classmethod
    def load(cls, path: PathLike) -> "Episodes":
        """Read episodes from a file.

        Args:
            path: A file that `save` wrote.
        """
        return archive.load(path, {_FILE_KIND: cls.from_state})


def as_episodes(data: object) -> Episodes:
    """Return a user's `data` argument, after checking that it is an `Episodes` object."""
    if not isinstance(data, Episodes):
        raise ValueError(f"data is a {type(data).__name__}; build it with collect or read_episodes")
    return data
