"""An alarm for a deployed policy that falls below its floor."""

import dataclasses
import re
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from numpy.typing import ArrayLike

from safe_rl.agents.deployment import outcomes, watch_format_2
from safe_rl.agents.deployment.backlog import FAILED, PREFIX, Backlog
from safe_rl.agents.deployment.outcomes import Signals
from safe_rl.agents.deployment.timeline import Timeline
from safe_rl.agents.deployment.watch_episodes import Rules, Terms, WatchedEpisodes
from safe_rl.data.returns import ReturnSpec
from safe_rl.gate import SafetyGate
from safe_rl.gate.record import Record
from safe_rl.objectives.constraints import MeanFloor, from_state

OK = "ok"
ALARM = "alarm"
_CURRENT = f"{PREFIX}current"
_TIMELINE = f"{PREFIX}timeline"
_NUMBERED_TICKET = re.compile(r"[0-9a-f]{32}-(?P<number>[0-9]{1,18})")


class Host(Protocol):
    """What a watch needs of its deployment."""

    record: Record

    @property
    def gate(self) -> SafetyGate: ...

    def note(self, action: str, note: str) -> None: ...

    def retreat(self, note: str, leave: str | None = None) -> None: ...


@dataclasses.dataclass
class _Current:
    """The watch that is in force. The field names are keys of the stored form.

    Attributes:
        terms: The stored `Terms`; None if there is no watch.
        spec: The stored `ReturnSpec`.
        period: The number of the period that is running.
        first: The number of the running policy's first period.
        rolled_back: Whether a rollback has answered the alarm.
    """

    terms: dict[str, Any] | None = None
    spec: dict[str, Any] = dataclasses.field(default_factory=dict)
    period: int = 0
    first: int = 0
    alarm: bool = False
    rolled_back: bool = False


class Watch:
    """Sounds an alarm when the running policy's expected return is below a floor.

    It also does when a constraint is broken. While all of them hold, the chance of an alarm is at
    most δ in each period. An episode that does not report counts as the worst once the patience
    has run out, and a loss below a measured range counts in full.

    Every call is committed to the deployment's record before it returns. Get one from `live.watch`.

    Args:
        owner: The deployment.

    Examples:
        >>> import safe_rl as srl
        >>> live = srl.SafeDeployment(srl.baseline_policy("CartPole-v1"), "CartPole-v1")
        >>> watch = live.watch(rho_minus=400, episodes=1000)
        >>> [watch.record(watch.start(), 20) for _ in range(9)][::8]
        ['ok', 'alarm']
    """

    def __init__(self, owner: Host) -> None:
        self._owner = owner
        self._record = owner.record
        self._database = owner.record.database
        self._backlog = Backlog(self._database)
        self._built: tuple[object, Rules] | None = None  # the last rules, by what they came from

    @property
    def _current(self) -> _Current:
        with self._record.reading():
            stored = self._database.get(_CURRENT) if self._database.has(_CURRENT) else {}
        return _Current(**stored)

    @property
    def terms(self) -> Terms | None:
        """The arguments that it was started with; None if it has not begun or was cancelled."""
        terms = self._current.terms
        return Terms(**terms) if terms else None

    @property
    def status(self) -> str:
        """Either "ok" or "alarm". An alarm stays until a promotion, or until a new watch."""
        return ALARM if self._current.alarm else OK

    def summary(self) -> dict[str, object]:
        """Its terms and its counts, as `safe-rl status` shows them."""
        with self._record.reading():
            current = self._current
            counts = self._counts(current.period)
        return {
            "status": ALARM if current.alarm else OK,
            "period": current.period,
            **(current.terms or {}),
            **counts,
            "rolled_back": current.rolled_back,
        }

    def start(self) -> str:
        """Call this as each episode of the running policy begins. It gives the episode's ticket."""
        with self._changing() as (current, timeline):
            if not current.terms:
                raise ValueError("this watch was cancelled; start another with live.watch(...)")
            episodes = self._episodes(current, timeline)
            period_is_over = (
                self._counts(current.period)["started"] >= episodes.rules.terms.episodes
            )
            if period_is_over and not current.alarm:
                self._open_period(current)
            ticket = f"{uuid.uuid4().hex}-{timeline.next}"
            self._backlog.open(ticket, period=current.period, number=timeline.next)
            self._add_to_counts(current.period, started=0 if current.alarm else 1, unreported=1)
            if current.alarm:
                episodes.begin_uncounted(ticket)
            elif broken := episodes.begin(ticket):
                self._sound(current, episodes, broken)
        return ticket

    def takes(self, ticket: str) -> bool:
        """Return whether a ticket is this watch's, and is still to be reported.

        Args:
            ticket: What `start` gave, or the id of a trial's assignment.
        """
        return self._backlog.is_open(str(ticket))

    def record(self, ticket: str, outcome: ArrayLike, *, signals: Signals | None = None) -> str:
        """Report an episode, exactly once and from any process, and return the status.

        A return below a declared range is an error, but it does not go uncounted. Below a
        `worst_return` it counts in full. Below a `ReturnSpec`'s range it counts as the worst, until
        the episode is reported again.

        Args:
            ticket: What `start` gave.
            outcome: The episode's return, or the list of its rewards.
            signals: For constraints, each signal's sum or values, and what defines any subgroup.
        """
        ticket = str(ticket)
        try:
            return self._report(ticket, outcome, signals)
        except outcomes.BelowTheRange:
            self._count_as_worst(ticket)
            raise

    def _report(self, ticket: str, outcome: ArrayLike, signals: Signals | None) -> str:
        with self._changing() as (current, timeline):
            too_late = not self.takes(ticket)
            if not current.spec or (too_late and not _was_given_up(ticket, timeline)):
                raise ValueError(
                    f"the ticket {ticket!r:.80} is unknown or has been used; report each episode "
                    "exactly once"
                )
            spec = ReturnSpec(**current.spec)
            value = outcomes.episode_return(outcome, spec)
            objection = outcomes.objection(value, spec)
            outcomes.remember_if_outside(self._owner.gate, value, spec)
            if spec.automatic and not objection:
                timeline.lowest_return = min(timeline.lowest_return, value)
            if not too_late:
                self._take_in(current, timeline, ticket, value, outcome, signals)
        if objection:
            raise ValueError(f"{objection}. The episode has been recorded")
        if too_late:
            warnings.warn(
                "this episode was reported too late, and stays counted as the worst; give the "
                "watch a patience above the number of episodes that begin while one runs",
                stacklevel=2,
            )
        return ALARM if current.alarm else OK

    def cancel(self) -> None:
        """End the watch, and clear any alarm."""
        with self._changing() as (current, _):
            if current.terms:
                current.terms = None
                current.alarm = False
                self._database.put(_CURRENT, vars(current))
                self._owner.note("watch", "The watch was cancelled.")

    # The deployment calls the next four, inside a transaction where they write.

    def goes_on_with(self, terms: Terms) -> bool:
        """Return whether a call of `live.watch` leaves it as it is.

        Args:
            terms: The arguments of that call.
        """
        with self._record.reading():
            return self.terms == terms and not self._current.rolled_back

    def begin(self, terms: Terms, spec: ReturnSpec) -> None:
        """Begin anew. `live.watch` calls this.

        Args:
            terms: The arguments of that call.
            spec: The range of the returns, with any automatic one measured.
        """
        # Below a measured range, a floor can still be broken by losses that count in full.
        too_low = terms.rho_minus <= spec.low and not spec.conditional
        if too_low or terms.rho_minus >= spec.high:
            raise ValueError(
                f"the floor is {terms.rho_minus:g}, and returns lie in [{spec.low:g}, "
                f"{spec.high:g}]; pass one inside that range, in the env's own units"
            )
        for constraint in map(from_state, terms.constraints):
            MeanFloor(constraint).check_reachable(spec)
        # The range itself is not widened: that would raise its top too, and dull the detector.
        seen = self._owner.gate.widened(spec).seen if spec.conditional else None
        with self._changing() as (current, timeline):
            current.terms = dataclasses.asdict(terms)
            current.spec = dataclasses.asdict(spec)
            timeline.longest_delay = None
            timeline.lowest_return = spec.low if seen is None else min(spec.low, seen[0])
            self._start_afresh(current, timeline)

    def follow_the_policy(self) -> None:
        """Go on to the policy that runs from now on. The episodes so far say nothing of it."""
        if self.terms:
            with self._changing() as (current, timeline):
                self._start_afresh(current, timeline)

    def mark_rollback(self) -> None:
        """Note a rollback. An alarm outlasts the one that answers it; otherwise it goes on."""
        current = self._current
        if current.alarm:
            current.rolled_back = True
            self._database.put(_CURRENT, vars(current))
        else:
            self.follow_the_policy()

    @contextmanager
    def _changing(self) -> Iterator[tuple[_Current, Timeline]]:
        """Open a transaction, and store the timeline as the block leaves it."""
        with self._record.transaction():
            current = self._current
            if self._database.has(_TIMELINE):
                timeline = Timeline(**self._database.get(_TIMELINE))
            elif current.period:
                timeline = watch_format_2.upgrade(self._database, vars(current))
                if current.terms and not current.alarm:
                    self._episodes(current, timeline).replay(timeline.counted_from)
            else:
                timeline = Timeline()
            yield current, timeline
            if current.period:
                self._database.put(_TIMELINE, vars(timeline))

    def _episodes(self, current: _Current, timeline: Timeline) -> WatchedEpisodes:
        source = (current.terms, current.spec, timeline.lowest_return)
        built = self._built
        if built is None or built[0] != source:
            terms = Terms(**(current.terms or {}))
            rules = Rules.of(terms, ReturnSpec(**current.spec), timeline.lowest_return)
            built = self._built = (source, rules)
        return WatchedEpisodes(self._backlog, timeline, rules=built[1])

    def _counts(self, period: int) -> dict[str, int]:
        stored = self._database.get(f"{PREFIX}{period}") if period else {}
        return {key: stored.get(key, 0) for key in ("started", "unreported")}

    def _add_to_counts(self, period: int, *, started: int = 0, unreported: int) -> None:
        counts = self._counts(period)
        counts["started"] += started
        # Format 2 did not count the tickets that it gave out during an alarm.
        counts["unreported"] = max(counts["unreported"] + unreported, 0)
        self._database.put(f"{PREFIX}{period}", counts)

    def _start_afresh(self, current: _Current, timeline: Timeline) -> None:
        """Stop counting the episodes so far, and begin a period for the policy that runs."""
        self._episodes(current, timeline).start_afresh()
        timeline.policy = self._record.fingerprint(self._record.running_key)
        current.first = current.period + 1
        current.alarm = False
        current.rolled_back = False
        self._open_period(current)

    def _open_period(self, current: _Current) -> None:
        terms = Terms(**(current.terms or {}))
        current.period += 1
        self._database.put(_CURRENT, vars(current))
        self._database.put(f"{PREFIX}{current.period}", {"started": 0, "unreported": 0})
        self._owner.note(
            "watch",
            f"Period {current.period} began: {terms.episodes:,} episodes against a floor of "
            f"{terms.rho_minus:g}, with a new δ of {terms.delta:g} for a false alarm.",
        )

    def _take_in(
        self,
        current: _Current,
        timeline: Timeline,
        ticket: str,
        value: float,
        outcome: ArrayLike,
        signals: Signals | None,
    ) -> None:
        """Close an open ticket, and count its episode if it ran under the watch in force."""
        period, number = self._backlog.place_of(ticket)
        self._backlog.close(ticket)
        self._add_to_counts(period, unreported=-1)
        if not _counts_now(number, current, timeline):
            self._backlog.put_slot(number, [value])
            return
        episodes = self._episodes(current, timeline)
        spec = episodes.rules.spec
        limited = [demand.quantity(spec) for demand in episodes.rules.demands[1:]]
        totals = [value, *outcomes.totals(limited, outcome, signals, spec)]
        timeline.note_report(number)
        if broken := episodes.change(number, totals):
            self._sound(current, episodes, broken)

    def _count_as_worst(self, ticket: str) -> None:
        """Count an open ticket as the worst from now on, and leave it open for a correction."""
        with self._changing() as (current, timeline):
            if not self._backlog.is_open(ticket):
                return
            _, number = self._backlog.place_of(ticket)
            if _counts_now(number, current, timeline):
                episodes = self._episodes(current, timeline)
                if broken := episodes.change(number, FAILED + ticket):
                    self._sound(current, episodes, broken)

    def _sound(self, current: _Current, episodes: WatchedEpisodes, broken: MeanFloor) -> None:
        terms = episodes.rules.terms
        if broken is episodes.rules.demands[0]:
            cause = f"The running policy's returns are below the floor of {terms.rho_minus:g}."
        else:
            cause = f"The running policy breaks the limit: {broken.constraint}."
        if episodes.has_lost_episodes:
            patience = episodes.timeline.patience(terms.patience)
            cause += (
                f" Episodes that had not reported when {patience:,} later ones had begun counted "
                "as the worst."
            )
        current.alarm = True
        self._database.put(_CURRENT, vars(current))
        self._owner.note(ALARM, cause)
        if terms.rollback:
            note = f"The watch sounded its alarm in period {current.period}."
            self._owner.retreat(note, leave=episodes.timeline.policy)


def _counts_now(number: int, current: _Current, timeline: Timeline) -> bool:
    """Return whether an episode began under the watch in force, and that has not yet sounded."""
    return bool(current.terms) and not current.alarm and number >= timeline.counted_from


def _was_given_up(ticket: str, timeline: Timeline) -> bool:
    """Return whether a ticket that is not open may have been removed for being so old."""
    match = _NUMBERED_TICKET.fullmatch(ticket)
    return match is not None and int(match["number"]) < timeline.given_up
