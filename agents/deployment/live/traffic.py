"""`act` and `reward`: each appends one event to its episode, and returns once that is on disk."""

import contextlib
import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from safe_rl import _cells, _checks, _trees
from safe_rl._types import RngLike
from safe_rl.agents.deployment.live import inputs, packing, portable
from safe_rl.agents.deployment.live.account import (
    ACT,
    LATE,
    REFUSED,
    REWARD,
    TIMEOUT,
    Account,
    check_plain_sums,
    check_step_reward,
    limits_of,
)
from safe_rl.agents.deployment.live.facts import Facts
from safe_rl.agents.deployment.live_terms import LiveTerms
from safe_rl.agents.deployment.store import Store
from safe_rl.data.returns import ReturnSpec
from safe_rl.data.subgroups import observed
from safe_rl.objectives.constraints import Constraint, group_columns
from safe_rl.policies import Policy, Step
from safe_rl.policies.distributions import listed
from safe_rl.policies.view import View
from safe_rl.storage.database import EventRow

# What `reward` returns.
OPEN = "open"
SETTLED = "settled"
# A process counts the open episodes once it has itself begun this share of those still allowed.
# So up to that many processes at once keep within the limit, and counting is rare far from it.
_MOST_PROCESSES = 64


class Traffic:
    """A deployment's live episodes, as one process sees them. Any thread may use it.

    Attributes:
        terms: What `deploy` fixed.
        spec: The deployment's spec, by which reports are checked.
        events: The events of all its episodes.
        constraints: The gate's constraints, without the floor.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self.terms = LiveTerms.read(store.record.documents)
        self.spec = ReturnSpec(**store.settings.spec or {})
        self.events = portable.open_events(store.record)
        self._facts = Facts(self.events)
        self._reads_rows = isinstance(self.terms.observation_space, _cells.Rows)
        self.constraints = store.settings.gate_options.constraints
        self._limits = limits_of(self.spec, self.constraints)
        self._group_names = group_columns(self.constraints)
        self._starts_until_count = 0

    def check_can_watch(self, constraints: Sequence[Constraint]) -> None:
        """Refuse to watch a subgroup whose values `act` does not insist on."""
        check_plain_sums(constraints)
        for name in group_columns(constraints):
            is_observed = not self._reads_rows and observed(name, self.terms.observation_space)
            if name not in self._group_names and not is_observed:
                raise ValueError(
                    f"not every episode need have a {name}; watch only subgroups that the agent's "
                    "own constraints name"
                )

    # Acting

    def act(
        self,
        observation: Any,
        *,
        episode: Any,
        key: Any,
        unit: Any,
        groups: Any,
        action_masks: Any,
        rng: RngLike,
    ) -> Step:
        """Draw an episode's next action, as `SafeDeployment.act` describes."""
        episode = inputs.checked_id("episode", episode)
        key = None if key is None else f"{ACT}/{inputs.checked_id('key', key)}"
        if action_masks is not None and not self.terms.needs_masks:
            raise ValueError(
                "this deployment's agent ignores action masks; start one with action_masks=True"
            )

        def step_after(latest: EventRow | None) -> Step | None:
            """Draw and store the next step. Return None if another event has taken its place."""
            now = time.time()
            if latest is None:
                policy = self._store.policy
                account = Account(policy=policy.fingerprint, began=now, steps=1)
            else:
                before = self._able_to_act(latest, now)
                policy = self._store.policy_with(before.policy)
                account = dataclasses.replace(before, steps=before.steps + 1)
            step, details = self._drawn(policy, observation, latest, action_masks, rng)
            if latest is None:
                details |= self._checked_start(details, unit, groups)
            event = _next_event(episode, latest, ACT, account, now, key=key, details=details)
            return step if self.events.append(event) else None

        step = None
        if self.spec.horizon == 1:  # nearly every id is then new, so asking first is a waste
            with contextlib.suppress(ValueError):  # if it is new, the error comes again below
                step = step_after(None)
        while step is None:
            latest = self.events.latest(episode)
            if latest is not None and key and (earlier := self.events.with_key(episode, key)):
                return self._step_of(earlier)
            step = step_after(latest)
        return step

    def _able_to_act(self, latest: EventRow, now: float) -> Account:
        """Return an episode's account, unless the episode can take no more steps."""
        account = Account.after(latest)
        if account.done or account.settled or account.is_overdue(now, self.terms.wait):
            why = "it is done" if account.done else f"its wait of {self.terms.wait:g} s has passed"
            raise ValueError(
                f"the episode {latest.episode!r} takes no more steps, because {why}, and is "
                "settled by its rewards alone; give each episode an id of its own"
            )
        return account

    def _drawn(
        self, policy: Policy, observation: Any, latest: EventRow | None, masks: Any, rng: RngLike
    ) -> tuple[Step, dict[str, Any]]:
        """Return the policy's step, and what to store of it."""
        details: dict[str, Any] = {}
        if self._reads_rows:
            row = inputs.checked_row("the observation", observation)
            batch = inputs.as_table([self._facts.complete(row, policy.fingerprint)])
            details["row"] = list(row.items())
        else:
            batch = inputs.checked_arrays(self.terms.observation_space, observation)
            details["observation"] = _trees.leaves(batch)
        state = self._memory(latest) if latest and policy.traits.has_state else None
        step = policy.act(batch, rng=rng, state=state, action_masks=masks)
        if self._reads_rows:
            self._facts.check_features(row)

        action = np.asarray(step.action)[0]
        log_prob = np.asarray(step.log_prob)[0]
        if isinstance(action, np.generic):
            action = action.item()
        labels = self.terms.action_labels
        details["action"] = action if labels is None else labels.index(action)
        details["log_prob"] = float(log_prob)
        if step.distribution is not None and (table := listed(step.distribution)) is not None:
            details["all_log_probs"] = table[0]
        if masks is not None:
            details["masks"] = np.asarray(masks, dtype=bool).ravel()
        if step.state is not None:
            details["frames"] = _trees.leaves(step.state.frames)
            details["states"] = list((step.state.states or {}).items())
        return Step(action, float(log_prob)), details

    def _memory(self, latest: EventRow) -> View:
        """Return the state that the episode's policy was left in, by whichever process."""
        steps = Account.after(latest).steps
        acted, *_ = (
            [latest] if latest.kind == ACT else self.events.of_step(latest.episode, steps - 1)
        )
        details = packing.unpack(acted.details)
        space = self.terms.observation_space
        has_frames = bool(details["frames"])
        return View(
            _trees.from_leaves(space, details["observation"]),
            frames=_trees.from_leaves(space, details["frames"]) if has_frames else None,
            steps=np.array([steps - 1]) if has_frames else None,
            states=dict(details["states"]),
        )

    def _step_of(self, event: EventRow) -> Step:
        """Return the step that an earlier call with the same key was given."""
        details = packing.unpack(event.details)
        labels = self.terms.action_labels
        action = details["action"] if labels is None else labels[details["action"]]
        return Step(
            action.copy() if isinstance(action, np.ndarray) else action, details["log_prob"]
        )

    def _checked_start(self, details: dict[str, Any], unit: Any, groups: Any) -> dict[str, Any]:
        """Return what an episode's first event also holds, if the episode may begin."""
        unit = None if unit is None else inputs.checked_id("unit", unit)
        groups = inputs.checked_row("groups", {} if groups is None else groups)
        seen = dict(details["row"]) if self._reads_rows else self.terms.observation_space
        for name in self._group_names:
            if name not in groups and not observed(name, seen):
                raise ValueError(
                    f"a constraint needs this episode's {name}; pass groups={{{name!r}: ...}}"
                )
        self._facts.check_names("group", groups)
        self._facts.check_unit(unit)
        self._check_room()
        return {"unit": unit, "groups": list(groups.items())}

    def _check_room(self) -> None:
        """Refuse to begin an episode while `max_open` are waiting for rewards."""
        self._starts_until_count -= 1
        if self._starts_until_count > 0:
            return
        room = self.terms.max_open - self.events.open_count()
        if room <= 0:
            room += self._settle_page(time.time())
        if room <= 0:
            raise ValueError(
                f"{self.terms.max_open:,} episodes are waiting for rewards, which is max_open; "
                "report them with done=True, or deploy with a shorter wait"
            )
        self._starts_until_count = room // _MOST_PROCESSES

    # Reporting

    def reward(
        self, episode: Any, reward: Any, *, done: Any, signals: Any, step: Any, key: Any
    ) -> str:
        """Add a report to one of an episode's steps, as `SafeDeployment.reward` describes."""
        episode = inputs.checked_id("episode", episode)
        key = None if key is None else f"{REWARD}/{inputs.checked_id('key', key)}"
        done = _checks.flag("done", done)
        while True:  # until no other process has added to the episode meanwhile
            latest = self.events.latest(episode)
            if latest is None:
                raise ValueError(
                    f"the episode {episode!r} is unknown; call act with that id first, and report "
                    "before the episode is pruned"
                )
            if key and (earlier := self.events.with_key(episode, key)):
                return _status_after(earlier)
            now = time.time()
            if Account.after(latest).is_overdue(now, self.terms.wait):
                self.events.append(self._timeout(latest, now))
                continue
            event = self._report(
                latest, now, step, reward=reward, signals=signals, done=done, key=key
            )
            if self.events.append(event._replace(key=key)):
                return _status_after(event)

    def _report(
        self,
        latest: EventRow,
        now: float,
        step: Any,
        *,
        reward: Any,
        signals: Any,
        done: bool,
        key: str | None,
    ) -> EventRow:
        """Return the event of a report. If the report is an error, note that and raise."""
        before = Account.after(latest)
        step = before.steps - 1 if step is None else _checks.count("step", step, least=0)
        if step >= before.steps:
            raise ValueError(
                f"step is {step}, and the episode {latest.episode!r} has had {before.steps}; "
                "count them from 0"
            )
        earlier = self._rewards_of(latest, step)
        counts = step < self.spec.horizon
        would_matter = counts and not before.settled
        try:
            reward = inputs.checked_amount("reward", reward)
            if reward > 0 and sum(earlier) >= self.spec.step_limits[1] and signals is None:
                would_matter = False  # the step has had the most that it can count for
            check_step_reward(reward if before.settled else sum(earlier) + reward, self.spec)
            signals = inputs.checked_signals(signals)
            self._facts.check_names("signal", signals)
            details = {"reward": reward, "signals": list(signals.items())}
            if before.settled:
                late = _next_event(latest.episode, latest, LATE, before, now, details=details)
                return late._replace(step=step, silent=-(counts and not earlier))
            after = before.with_report(
                self.spec,
                step=step,
                reward=reward,
                signals=signals,
                is_first=not earlier,
                done=done,
                key=key,
            )
            if after.settled:
                after.check_totals(self._limits)
        except ValueError:
            if would_matter:
                self._note_refusal(latest.episode, step, key, done)
            raise
        event = _next_event(latest.episode, latest, REWARD, after, now, details=details)
        return event._replace(step=step, settles=int(after.settled))

    def _rewards_of(self, latest: EventRow, step: int) -> list[float]:
        """Return the rewards that a step has had so far, in time or late."""
        if latest.kind == ACT and latest.step == step:
            return []
        events = self.events.of_step(latest.episode, step)
        reports = (event for event in events if event.kind in (REWARD, LATE))
        return [packing.unpack(event.details)["reward"] for event in reports]

    def _note_refusal(self, episode: str, step: int, key: str | None, done: bool) -> None:
        """Have an episode count against the candidate, unless the report is corrected in time."""
        refusal = [step, key, done]
        while latest := self.events.latest(episode):
            account = Account.after(latest)
            if account.settled or refusal in account.refused:
                return
            account = dataclasses.replace(account, refused=[*account.refused, refusal])
            event = _next_event(episode, latest, REFUSED, account, time.time())
            if self.events.append(event._replace(step=step)):
                return

    # The end of the wait

    def settle_overdue(self) -> int:
        """Settle the episodes whose wait has passed, and return `Events.settled_until`."""
        now = time.time()
        while self._settle_page(now):
            pass
        return self.events.settled_until()

    def _settle_page(self, now: float) -> int:
        """Settle some of the oldest episodes whose wait has passed, and return their count."""
        overdue = self.events.open_since(now - self.terms.wait)
        still_open = [latest for latest in overdue if not Account.after(latest).settled]
        if still_open:
            self.events.append(*(self._timeout(latest, now) for latest in still_open))
        return len(overdue)

    def _timeout(self, latest: EventRow, now: float) -> EventRow:
        account = dataclasses.replace(Account.after(latest), settled=True)
        event = _next_event(latest.episode, latest, TIMEOUT, account, now)
        return event._replace(settles=1, silent=account.silent_steps(self.spec.horizon))


def _next_event(
    episode: str,
    latest: EventRow | None,
    kind: str,
    account: Account,
    now: float,
    *,
    key: str | None = None,
    details: Mapping[str, Any] | None = None,
) -> EventRow:
    """Return the event that follows `latest`. It concerns the episode's last step."""
    return EventRow(
        number=None,
        episode=episode,
        position=0 if latest is None else latest.position + 1,
        start=None if latest is None else latest.start or latest.number,
        kind=kind,
        time=now,
        key=key,
        step=account.steps - 1,
        settles=0,
        silent=0,
        account=packing.pack(vars(account)),
        details=packing.pack(dict(details or {})),
    )


def _status_after(report: EventRow) -> str:
    if report.kind == LATE:
        return LATE
    return SETTLED if report.settles else OPEN
