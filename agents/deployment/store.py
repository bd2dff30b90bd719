"""`Store`: a deployment's record, read and written in the deployment's own terms."""

from pathlib import Path
from typing import Any

from safe_rl import _random
from safe_rl.agents.deployment import history
from safe_rl.agents.deployment.history import Event, StoredEvent
from safe_rl.agents.deployment.live_terms import Standing
from safe_rl.agents.deployment.settings import DeploymentSettings
from safe_rl.agents.deployment.state import Current, Past, TrialStart
from safe_rl.gate import Decision, SafetyGate
from safe_rl.gate.ledger import GateLedger
from safe_rl.gate.record import Record
from safe_rl.policies import Policy
from safe_rl.storage import archive
from safe_rl.storage.database import Projection


class Store:
    """The state that a `SafeDeployment`, its trials, its watch and the commands share.

    A store builds no env, and no policy until one is asked for, so the commands need none of the
    user's code. It reads the history and the gate's memory only when they are first needed. So a
    process that only serves starts as quickly after many promotions as after few.

    Attributes:
        record: The record, whose `transaction` must enclose every change.
        settings: What the deployment was created with.
    """

    def __init__(self, record: Record) -> None:
        self.record = record
        self.settings = DeploymentSettings.read(record)
        self._policies = record.policies
        self._current = record.add_projection(
            Projection(Current(), Current.after, is_checkpoint=Current.is_fixed_by)
        )
        self._past: Projection[Past] | None = None
        self._gate: SafetyGate | None = None
        # The running policy under its key. This reference keeps it from being built twice.
        self._running: tuple[str, Policy] | None = None
        self._keys_by_fingerprint: dict[str, str] = {}  # of the policies that have been served
        if record.path is not None:
            record.before_writing = self._require_same_settings

    def _require_same_settings(self) -> None:
        if not self.settings.certifies_the_same_as(DeploymentSettings.read(self.record)):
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
            self._past = self.record.add_projection(Projection(Past(), Past.after))
        self.record.refresh()
        return self._past.value

    @property
    def gate(self) -> SafetyGate:
        """The gate, whose memory is in the record. Any floor that an agent measures is set."""
        if self._gate is None:
            ledger = GateLedger(record=self.record)
            self._gate = SafetyGate.from_options(self.settings.gate_options, ledger)
        if not self._gate.options.needs_measuring:
            return self._gate
        standing = Standing.read(self.record.documents)
        return self._gate.at(standing.floor, standing.spec)

    # Policies

    @property
    def policy(self) -> Policy:
        """The running policy."""
        key = self.current.stack[-1]
        running = self._running  # read once, since another thread may replace it
        if running is None or running[0] != key:
            running = (key, self._policies.get(key))
            self._running = running
            self._keys_by_fingerprint[self._policies.fingerprint(key)] = key
        return running[1]

    @property
    def fingerprint(self) -> str:
        """The running policy's fingerprint."""
        return self._policies.fingerprint(self.current.stack[-1])

    @property
    def can_roll_back(self) -> bool:
        """Whether a promoted policy runs, and not the first incumbent."""
        return len(self.current.stack) > 1

    @property
    def previous_fingerprint(self) -> str | None:
        """The fingerprint of the policy that a rollback would return to, if there is one."""
        if not self.can_roll_back:
            return None
        return self._policies.fingerprint(self.stack_without(self.fingerprint)[-1])

    @property
    def evidence(self) -> dict[str, Any] | None:
        """The stored decision that passed the running policy, or None for the first incumbent."""
        stack = self.current.stack
        return self.past.evidence_for(stack[-1]) if len(stack) > 1 else None

    def stack_without(self, fingerprint: str) -> tuple[str, ...]:
        """Return the stack less every promotion of a policy. The first incumbent always stays."""
        first, *promoted = self.current.stack
        left = self._policies.keys_with(fingerprint)
        return (first, *(key for key in promoted if key not in left))

    def policy_with(self, fingerprint: str) -> Policy:
        """Return a policy that has run or has been on trial. One in memory needs no query."""
        # The fingerprint may come from a client's request, and so be anything, even unhashable.
        key = self._keys_by_fingerprint.get(fingerprint) if isinstance(fingerprint, str) else None
        if key is None or not self._policies.is_in_memory(key):
            key = self.key_of(fingerprint)
            self._keys_by_fingerprint[fingerprint] = key
        return self._policies.get(key)

    def expect_requests_for(self, key: str) -> None:
        """Let `policy_with` find a stored policy without a query, for as long as it is in use."""
        self._keys_by_fingerprint.setdefault(self._policies.fingerprint(key), key)

    def key_of(self, fingerprint: str) -> str:
        """Return the key of a policy that has run or has been on trial. Raise for any other."""
        with self.record.reading():
            keys = self._policies.keys_with(str(fingerprint))
            current = self.current
            if current.trial is not None and current.trial.candidate in keys:
                return current.trial.candidate
            # A gate stores what it passes even if that never runs, so a key alone is not enough.
            found = [key for key in current.stack if key in keys]
            if keys and not found:
                found = [key for key in self.past.policies if key in keys]
        if not found:
            raise ValueError(
                f"this deployment has no policy with the fingerprint {fingerprint!r:.40}"
            )
        return found[-1]

    def save_running_policy(self, path: Path) -> None:
        """Write to a file the policy that runs once this transaction commits. None is built."""
        archive.save(path, "policy", self._policies.state_of(self.record.running_key))

    # Staged rollouts

    def candidate_fingerprint(self, trial: TrialStart) -> str:
        """Return the fingerprint of a staged rollout's candidate."""
        return self._policies.fingerprint(trial.candidate)

    def is_running(self, trial: TrialStart) -> bool:
        """Return whether a staged rollout is in progress."""
        return self.current.trial == trial

    def has_trial(self, trial: TrialStart) -> bool:
        """Return whether the record holds a staged rollout. A restored copy may be older."""
        return self.is_running(trial) or self.past.trials.get(trial.index) == trial

    def verdict_of(self, trial: TrialStart) -> Decision | None:
        """Return a rollout's verdict. It is None while it runs, and if the record has lost it."""
        ending = self._ending_of(trial)
        return None if ending is None else self.event(ending).decision

    def was_promoted(self, trial: TrialStart) -> bool:
        """Return whether a rollout ended in a promotion, without building its candidate."""
        ending = self._ending_of(trial)
        return ending is not None and ending["policy"] is not None

    def _ending_of(self, trial: TrialStart) -> StoredEvent | None:
        if self.is_running(trial) or not self.has_trial(trial):
            return None
        return self.past.verdicts.get(trial.index)

    def require_no_trial(self) -> None:
        """Raise if a staged rollout is in progress."""
        if self.current.trial is not None:
            raise ValueError(
                "a staged rollout is running; let it finish, or withdraw its candidate with "
                "trial.cancel() or safe-rl rollback --trial"
            )

    # The history

    def event(self, stored: StoredEvent) -> Event:
        """Return a stored event as users see it, with the policy that it passed."""
        key = stored["policy"]
        return Event.from_dict(stored, self._policies.get(key, in_use=False) if key else None)

    def append_event(
        self,
        action: str,
        *,
        stack: tuple[str, ...] | None = None,
        candidate: str | None = None,
        decision: Decision | None = None,
        note: str = "",
    ) -> None:
        """Add an event to the history, inside a transaction.

        Args:
            action: As in `Event`.
            stack: The stack from now on. With None, the running policy stays, even if it was
                chosen earlier in this transaction.
            candidate: The fingerprint of the policy on offer; by default, of the one that will run.
            decision: As in `Event`.
            note: As in `Event`.
        """
        old_key = self.record.running_key
        new_key = stack[-1] if stack else old_key
        event = StoredEvent(
            action=action,
            time=history.now(),
            incumbent=self._policies.fingerprint(old_key),
            candidate=candidate or self._policies.fingerprint(new_key),
            running=self._policies.fingerprint(new_key),
            versions=history.installed_versions(),
            decision=None if decision is None else decision.to_dict(),
            note=note,
            policy=new_key if decision is not None and decision.deployed else None,
        )
        self.record.append({"type": "event", "event": event, "stack": stack})
        self.record.mark_running(new_key)

    def next_collection_seed(self) -> int:
        """Return a seed for collecting episodes. No process ever gets the same one again."""
        with self.record.transaction():
            seed = _random.derive(self.settings.seed, "collection", self.past.collections + 1)
            self.record.append({"type": "collection"})
        return seed
