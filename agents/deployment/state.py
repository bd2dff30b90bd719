"""What a deployment runs and what has happened to it, as pure functions of its record's entries.

Entries name policies by their keys in the record. A deployment appends these types of entry:

- "start": the first, with the stack and the history that the record began from;
- "event": a decision, a rollback or an event of the watch, with the new stack if that changed;
- "stack": a new stack under the same running policy, once an earlier policy has been ruled out;
- "trial": a staged rollout began;
- "collection": a seed was handed out for collecting episodes.

Entries of any other type, such as the gate's, leave `Current` and `Past` as they are.
"""

import dataclasses
from dataclasses import dataclass, field, replace
from typing import Any

from safe_rl.agents.deployment.history import StoredEvent
from safe_rl.storage.database.entries import NONCE, Entry


@dataclass(frozen=True)
class TrialSettings:
    """What is fixed before a staged rollout's first episode. The field names are stored keys.

    Attributes:
        max_episodes: As in `SafeDeployment.stage`.
        max_share: As in `SafeDeployment.stage`.
        seed: The seed of the coins that assign episodes, and of the episodes that `run` plays.
        spec: The fields of the `ReturnSpec` under which returns are normalised.
        delta: The δ that the gate spent on the rollout.
        pivots: For each constraint, the pivot of a CVaR, or else None. Format 1 lists none.
        group_values: For a rollout that goes on from a saved zip, the pairs of a subgroup's column
            and a value that its episodes have had so far.
    """

    max_episodes: int
    max_share: float
    seed: int
    spec: dict[str, Any]
    delta: float
    pivots: list[float | None] = field(default_factory=list)
    group_values: list[list[Any]] = field(default_factory=list)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "TrialSettings":
        """Return the settings in a stored form, which may hold the rollout's episodes too."""
        names = (each.name for each in dataclasses.fields(cls))
        return cls(**{name: state[name] for name in names if name in state})


@dataclass(frozen=True)
class TrialStart:
    """The entry that began a staged rollout. Two are equal only if they are the same rollout's.

    Attributes:
        index: The entry's index. In a file restored from a copy, another rollout may get it too.
        nonce: The entry's random text, which tells such rollouts apart. Format 2 has none.
        incumbent: The key of the policy that ran when the rollout began.
        candidate: The key of the policy on trial.
    """

    index: int
    nonce: str | None
    incumbent: str
    candidate: str
    settings: TrialSettings

    @classmethod
    def from_entry(cls, entry: Entry) -> "TrialStart":
        """Return what an entry of the type "trial" says."""
        return cls(
            index=entry["index"],
            nonce=entry.get(NONCE),
            incumbent=entry["incumbent"],
            candidate=entry["candidate"],
            settings=TrialSettings.from_state(entry["settings"]),
        )


@dataclass(frozen=True)
class Current:
    """All that serving needs. It follows from the latest entries, however long the history is.

    Attributes:
        stack: The keys of the policies that rollbacks return to, oldest first, and then the key of
            the running policy. A promotion pushes onto it.
        trial: The staged rollout in progress, if any.
    """

    stack: tuple[str, ...] = ()
    trial: TrialStart | None = None

    @staticmethod
    def is_fixed_by(entry: Entry) -> bool:
        """Return whether an entry makes all earlier ones irrelevant. A decision ends any trial."""
        if entry["type"] == "event":
            return bool(entry["event"]["decision"])
        return entry["type"] == "start"

    def after(self, entry: Entry) -> "Current":
        """Return the state once an entry has taken effect."""
        if self.is_fixed_by(entry):
            return Current(stack=tuple(entry["stack"]))
        if entry["type"] == "trial":
            return replace(self, trial=TrialStart.from_entry(entry))
        if entry["type"] in ("event", "stack") and entry["stack"]:
            return replace(self, stack=tuple(entry["stack"]))
        return self


@dataclass(frozen=True)
class Past:
    """Everything that has happened to a deployment.

    Attributes:
        events: The history, oldest first.
        collections: How many seeds have been handed out for collecting.
        trials: Every staged rollout, by the index of the entry that began it.
        verdicts: The event that ended each finished rollout, by the same index.
        policies: The keys of the policies that have run or have been on trial, oldest first.
    """

    events: tuple[StoredEvent, ...] = ()
    collections: int = 0
    trials: dict[int, TrialStart] = field(default_factory=dict)
    verdicts: dict[int, StoredEvent] = field(default_factory=dict)
    policies: tuple[str, ...] = ()

    def evidence_for(self, key: str) -> dict[str, Any] | None:
        """Return the stored decision that last passed a policy, or None if none has."""
        passes = (event["decision"] for event in reversed(self.events) if event["policy"] == key)
        return next(passes, None)

    @property
    def running_since(self) -> str | None:
        """When the running policy took over, or None if it has run from the start."""
        for event in reversed(self.events):
            if event["policy"] or event["action"] == "rollback":
                return event["time"]
        return None

    def after(self, entry: Entry) -> "Past":
        """Return the past once an entry has taken effect."""
        match entry["type"]:
            case "start":
                passed = [event["policy"] for event in entry["events"] if event["policy"]]
                return Past(
                    events=tuple(entry["events"]),
                    collections=entry["collections"],
                    policies=(*entry["stack"], *passed),
                )
            case "collection":
                return replace(self, collections=self.collections + 1)
            case "trial":
                trial = TrialStart.from_entry(entry)
                return replace(
                    self,
                    trials=self.trials | {trial.index: trial},
                    policies=(*self.policies, trial.candidate),
                )
            case "event":
                return self._after_event(entry["event"])
        return self

    def _after_event(self, event: StoredEvent) -> "Past":
        past = replace(self, events=(*self.events, event))
        if event["policy"]:
            past = replace(past, policies=(*self.policies, event["policy"]))
        # Nothing else can be decided while a rollout runs, so the next decision is its verdict.
        last_trial = next(reversed(self.trials), None)
        if event["decision"] and last_trial is not None and last_trial not in self.verdicts:
            past = replace(past, verdicts=self.verdicts | {last_trial: event})
        return past
