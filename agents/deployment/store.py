"""A deployment's record, read and changed in the deployment's own terms."""

import os
from pathlib import Path
from typing import Any

from safe_rl import _random
from safe_rl._types import CustomObjects
from safe_rl.agents.deployment import snapshot
from safe_rl.agents.deployment.history import Current, Event, Past, stored_event
from safe_rl.agents.deployment.simulator import Simulator
from safe_rl.agents.deployment.snapshot import Settings
from safe_rl.agents.deployment.staging import Trial
from safe_rl.agents.deployment.watching import Watch
from safe_rl.gate import Decision, SafetyGate
from safe_rl.gate.budget import Budget
from safe_rl.gate.record import Entry, Record, read_zip
from safe_rl.policies import Policy
from safe_rl.storage import archive
from safe_rl.storage.database.views import View


class Store:
    """What a `SafeDeployment`, its trials, its watch and the commands share.

    It builds no env, and no policy until one is asked for, so the commands need none of the user's
    code. The history and the gate's memory are read when they are first needed: a process that only
    serves starts as quickly after many promotions as after few.

    Attributes:
        settings: What the deployment was created with.
        simulator: Where its policies are played. It has no env until a deployment gives it one.
        watch: The watch, which may not have begun.
    """

    def __init__(self, record: Record) -> None:
        self.record = record
        self.settings = Settings.read(record)
        self.simulator = Simulator(env=None, running=None, n_envs=None, constraints=())
        self._current = record.add_view(View(Current(), Current.after, Current.is_fixed_by))
        self._past: View[Past] | None = None
        self._gate: SafetyGate | None = None
        self._running: tuple[str, Policy] | None = None  # held, so that it is never built twice
        self._keys: dict[str, str] = {}  # by fingerprint, of the policies that were served
        self._trials: dict[int, tuple[Entry, Trial]] = {}
        self.watch = Watch(self)
        if record.path is not None:
            record.before_writing = self._require_same_settings

    @classmethod
    def open(cls, path: Path, custom_objects: CustomObjects | None = None) -> "Store":
        """Open a record to change it. A saved zip becomes a record."""
        return cls(Record.open(path, snapshot.KIND, snapshot.fill, custom_objects=custom_objects))

    @classmethod
    def inspect(cls, path: Path) -> "Store":
        """Open a record or a saved zip, and leave the file as it is."""
        content = read_zip(path, snapshot.KIND)
        if content is None:
            return cls.open(path)
        return cls(Record.create(None, snapshot.KIND, snapshot.fill, content))

    @classmethod
    def load(cls, path: Path, custom_objects: CustomObjects | None) -> "Store":
        """Open a record or a saved zip. The zip of a deployment that had a record becomes one."""
        content = read_zip(path, snapshot.KIND)
        if content is None or (content["autosave"] and os.access(path.parent, os.W_OK)):
            return cls.open(path, custom_objects)
        record = Record.create(None, snapshot.KIND, snapshot.fill, content, custom_objects)
        if content["autosave"]:  # it can be served, but no change could be committed
            record.database.execute("PRAGMA query_only = ON")
        return cls(record)

    def _require_same_settings(self) -> None:
        if not self.settings.test_alike(Settings.read(self.record)):
            raise ValueError(
                f"{self.record.path} was replaced by the record of a deployment with other "
                "settings, so nothing took effect; load it again"
            )

    @property
    def current(self) -> Current:
        """What runs, as of the last commit by any process."""
        self.record.refresh()
        return self._current.value

    @property
    def past(self) -> Past:
        """What has happened, as of the last commit by any process."""
        if self._past is None:
            self._past = self.record.add_view(View(Past(), Past.after))
        self.record.refresh()
        return self._past.value

    @property
    def gate(self) -> SafetyGate:
        """The gate, whose memory is in the record."""
        if self._gate is None:
            gate = SafetyGate.from_settings(self.settings.gate)
            gate._budget = Budget(record=self.record)
            self._gate = gate
        return self._gate

    @property
    def policy(self) -> Policy:
        """The running policy."""
        key = self.current.stack[-1]
        running = self._running
        if running is None or running[0] != key:
            running = self._running = (key, self.record.policy(key))
            self._keys[self.record.fingerprint(key)] = key
        return running[1]

    @property
    def fingerprint(self) -> str:
        """The running policy's fingerprint."""
        return self.record.fingerprint(self.current.stack[-1])

    @property
    def previous(self) -> str | None:
        """The fingerprint of the policy that a rollback would return to, if there is one."""
        if len(self.current.stack) == 1:
            return None
        return self.record.fingerprint(self._stack_without(self.fingerprint)[-1])

    @property
    def evidence(self) -> dict[str, Any] | None:
        """The stored decision that passed the running policy; None for the first incumbent."""
        stack = self.current.stack
        return self.past.evidence_for(stack[-1]) if len(stack) > 1 else None

    def policy_with(self, fingerprint: str) -> Policy:
        """Return a policy that has run or has been on trial. One in memory needs no query."""
        key = self._keys.get(fingerprint) if isinstance(fingerprint, str) else None
        if key is None or not self.record.shelf.in_memory(key):
            key = self._key_of(fingerprint)
            self._keys[fingerprint] = key
        return self.record.policy(key)

    def _key_of(self, fingerprint: str) -> str:
        with self.record.reading():
            keys = self.record.shelf.keys_with(str(fingerprint))
            current = self.current
            if current.trial is not None and current.trial["candidate"] in keys:
                return current.trial["candidate"]
            # A gate stores what it passes even if that never runs, so a key alone is not enough.
            found = [key for key in current.stack if key in keys]
            if keys and not found:
                found = [key for key in self.past.policies if key in keys]
        if not found:
            raise ValueError(
                f"this deployment has no policy with the fingerprint {fingerprint!r:.40}"
            )
        return found[-1]

    def event(self, stored: dict[str, Any]) -> Event:
        """Return a stored event, with the policy that it passed."""
        key = stored["policy"]
        return Event.from_dict(stored, key and self.record.shelf.get(key, in_use=False))

    def candidate_fingerprint(self, trial: Entry) -> str:
        """Return the fingerprint of a staged rollout's candidate."""
        return self.record.fingerprint(trial["candidate"])

    def save_running_policy(self, path: Path) -> None:
        """Write the running policy to a file, without building it."""
        archive.save(path, "policy", self.record.shelf.stored(self.record.running_key))

    def next_seed(self) -> int:
        """Return a seed for collecting episodes that no process has had."""
        with self.record.transaction():
            seed = _random.derive(self.settings.seed, "collection", self.past.collections + 1)
            self.record.append({"type": "collection"})
        return seed

    # Staged rollouts

    @property
    def trial(self) -> Trial | None:
        """The staged rollout in progress, if any."""
        entry = self.current.trial
        return None if entry is None else self.trial_of(entry)

    def trial_of(self, entry: Entry) -> Trial:
        """Return the staged rollout that an entry began."""
        known = self._trials.get(entry["index"])
        if known is None or known[0] != entry:  # in a restored file, another may have its index
            known = self._trials[entry["index"]] = (entry, Trial(self, entry))
            for key in (entry["incumbent"], entry["candidate"]):
                self._keys.setdefault(self.record.fingerprint(key), key)
        return known[1]

    def is_running(self, trial: Entry) -> bool:
        """Return whether the staged rollout that an entry began is in progress."""
        return self.current.trial == trial

    def has_trial(self, trial: Entry) -> bool:
        """Return whether the record holds that rollout. A restored copy may not."""
        return self.is_running(trial) or self.past.trials.get(trial["index"]) == trial

    def verdict_of(self, trial: Entry) -> Decision | None:
        """Return a rollout's verdict. It is None while it runs, and if the record has lost it."""
        ending = self._ending_of(trial)
        return None if ending is None else self.event(ending).decision

    def was_promoted(self, trial: Entry) -> bool:
        """Return whether a rollout ended in a promotion, without building its candidate."""
        ending = self._ending_of(trial)
        return ending is not None and ending["policy"] is not None

    def _ending_of(self, trial: Entry) -> dict[str, Any] | None:
        if self.is_running(trial) or not self.has_trial(trial):
            return None
        return self.past.verdicts.get(trial["index"])

    def taker_of(self, ticket: str) -> Trial | Watch:
        """Return the trial or the watch that gave out a ticket. The watch answers for any other."""
        with self.record.reading():
            for likely in (self.trial, self.watch):
                if likely is not None and likely.takes(ticket):
                    return likely
            earlier = map(self.trial_of, reversed(self.past.trials.values()))
            return next((trial for trial in earlier if trial.takes(ticket)), self.watch)

    def require_no_trial(self) -> None:
        """Raise if a staged rollout is in progress."""
        if self.current.trial is not None:
            raise ValueError(
                "a staged rollout is running; let it finish, or withdraw its candidate with "
                "trial.cancel() or safe-rl rollback --trial"
            )

    # Changes. Make each inside a transaction of the record.

    def settle(self, action: str, candidate: Policy, decision: Decision) -> None:
        """Enter a decision, and let the policy that it passed run."""
        stack = self.current.stack
        passed = decision.policy
        if isinstance(passed, Policy):
            stack = (*stack, self.record.keep(passed))
        self._enter(action, stack=stack, candidate=candidate.fingerprint, decision=decision)
        if isinstance(passed, Policy):
            self.watch.follow_the_policy()

    def note(self, action: str, note: str) -> None:
        """Enter an event that changes no policy."""
        self._enter(action, note=note)

    def roll_back(self, leave: str) -> bool:
        """Stop a policy from running, and from being gone back to.

        Args:
            leave: Its fingerprint.

        Returns:
            Whether it was still running, as the incumbent or as a trial's candidate.
        """
        self._key_of(leave)  # a mistyped fingerprint must not pass for a rollback that was done
        if self.fingerprint == leave:
            self.require_no_trial()
            if len(self.current.stack) == 1:
                raise ValueError("the first incumbent is running; there is nothing to roll back to")
            self._step_back(note="")
            return True
        if (stack := self._stack_without(leave)) != self.current.stack:
            self.record.append({"type": "stack", "stack": stack})
        trial = self.current.trial
        if trial is None or self.record.fingerprint(trial["candidate"]) != leave:
            return False
        self.trial_of(trial).cancel()
        return True

    def retreat(self, note: str, leave: str | None = None) -> None:
        """Answer an alarm: withdraw any trial, and go back if there is a policy to go back to.

        Args:
            note: The reason, for the history.
            leave: The fingerprint of the policy that was watched. Unless it runs, nothing happens.
        """
        if leave not in (None, self.fingerprint):
            return
        if (trial := self.trial) is not None:
            trial.cancel()
        if len(self.current.stack) > 1:
            self._step_back(note)

    def _step_back(self, note: str) -> None:
        self._enter("rollback", stack=self._stack_without(self.fingerprint), note=note)
        self.watch.mark_rollback()

    def _stack_without(self, fingerprint: str) -> tuple[str, ...]:
        """Return the stack less every promotion of a policy. The first incumbent always stays."""
        first, *promoted = self.current.stack
        left = self.record.shelf.keys_with(fingerprint)
        return (first, *(key for key in promoted if key not in left))

    def _enter(
        self,
        action: str,
        *,
        stack: tuple[str, ...] | None = None,
        candidate: str | None = None,
        decision: Decision | None = None,
        note: str = "",
    ) -> None:
        """Enter an event. With no stack, what runs goes on, even if this transaction chose it."""
        old = self.record.running_key
        new = stack[-1] if stack else old
        event = stored_event(
            action,
            incumbent=self.record.fingerprint(old),
            candidate=candidate or self.record.fingerprint(new),
            running=self.record.fingerprint(new),
            decision=decision,
            note=note,
        )
        event["policy"] = new if decision else None
        self.record.append({"type": "event", "event": event, "stack": stack})
        self.record.mark_running(new)
