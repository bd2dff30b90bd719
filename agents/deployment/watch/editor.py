"""`WatchEditor`: the changes that one transaction makes to a watch."""

import re
import uuid
from dataclasses import replace

from numpy.typing import ArrayLike

from safe_rl.agents.deployment import reports
from safe_rl.agents.deployment.reports import Signals
from safe_rl.agents.deployment.store import Store
from safe_rl.agents.deployment.watch import format_2
from safe_rl.agents.deployment.watch.alarms import Alarm
from safe_rl.agents.deployment.watch.episodes import WatchedEpisodes
from safe_rl.agents.deployment.watch.state import (
    FAILED,
    PeriodCounts,
    WatchDocuments,
    WatchState,
    WatchTerms,
)
from safe_rl.agents.deployment.watch.timeline import Timeline
from safe_rl.data.returns import ReturnSpec

# A ticket ends in its episode's number, so that one which was removed for its age is recognised.
_TICKET = re.compile(r"[0-9a-f]{32}-(?P<number>[0-9]{1,18})")


class WatchEditor:
    """A watch, read at the start of a transaction. Change it through its methods, then `save` it.

    It sounds the alarm, and leaves any rollback to its caller.

    Attributes:
        state: The watch's state, with the changes so far.
        timeline: The watch's timeline, with the changes so far.
        has_just_sounded: Whether one of those changes sounded the alarm.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._documents = WatchDocuments(store.record.documents)
        self._stored_state = self._documents.state()
        self.state = self._stored_state
        self.has_just_sounded = False
        timeline = self._documents.timeline()
        self.timeline = timeline or Timeline()
        if timeline is None and self.state.period:
            self._upgrade_from_format_2()

    def _upgrade_from_format_2(self) -> None:
        self.timeline = format_2.upgrade(self._documents, self.state, self.spec)
        if self.state.is_listening:
            self._episodes().replay(self.timeline.counted_from)

    def save(self) -> None:
        """Write the state and the timeline. Everything else is written as it changes."""
        if self.state is not self._stored_state:
            self._documents.put_state(self.state)
        if self.state.period:
            self._documents.put_timeline(self.timeline)

    @property
    def terms(self) -> WatchTerms:
        """The terms of the watch in force. It is an error if there is none."""
        if self.state.terms is None:
            raise ValueError("this watch was cancelled; start another with live.watch(...)")
        return self.state.terms

    @property
    def spec(self) -> ReturnSpec:
        """The range of the returns. It is an error if no watch has ever begun."""
        if self.state.spec is None:
            raise ValueError("this deployment has no watch; start one with live.watch(...)")
        return self.state.spec

    def _episodes(self) -> WatchedEpisodes:
        return WatchedEpisodes(self._documents, self.timeline, self.terms, self.spec)

    # The watch as a whole

    def begin(self, terms: WatchTerms, spec: ReturnSpec) -> None:
        """Begin a new watch in place of any earlier one. A measured range must be set already."""
        # The range itself is not widened: that would raise its top too, and dull the detector.
        seen = self._store.gate.widened(spec).seen if spec.conditional else None
        self.state = replace(self.state, terms=terms, spec=spec)
        self.timeline.longest_delay = None
        self.timeline.lowest_return = spec.low if seen is None else min(spec.low, seen[0])
        self.start_afresh()

    def cancel(self) -> None:
        """End the watch, and clear any alarm. Its open tickets may still be reported."""
        if self.state.terms:
            self.state = replace(self.state, terms=None, alarm=False)
            self._store.append_event("watch", note="The watch was cancelled.")

    def start_afresh(self) -> None:
        """Stop counting the episodes so far, and begin a period for the policy that runs."""
        record = self._store.record
        self._episodes().start_afresh()
        self.timeline.policy = record.policies.fingerprint(record.running_key)
        self.state = replace(self.state, alarm=False, rolled_back=False)
        self._open_period()

    def _open_period(self) -> None:
        terms = self.terms
        period = self.state.period + 1
        self.state = replace(self.state, period=period)
        self._documents.put_counts(period, PeriodCounts())
        note = (
            f"Period {period} began: {terms.episodes:,} episodes against a floor of "
            f"{terms.rho_minus:g}, with a new δ of {terms.delta:g} for a false alarm."
        )
        self._store.append_event("watch", note=note)

    # Episodes

    def start_episode(self) -> str:
        """Add an episode that has just begun, and return its ticket."""
        episodes = self._episodes()
        counts = self._documents.counts(self.state.period)
        if counts.started >= self.terms.episodes and not self.state.alarm:
            self._open_period()
            counts = PeriodCounts()
        number = self.timeline.next
        ticket = f"{uuid.uuid4().hex}-{number}"
        self._documents.open_ticket(ticket, period=self.state.period, number=number)
        counts.unreported += 1
        if self.state.alarm:
            episodes.begin_uncounted(ticket)
        else:
            counts.started += 1
            self._sound(episodes.begin(ticket), episodes)
        self._documents.put_counts(self.state.period, counts)
        return ticket

    def add_finished(self, totals: list[list[float | None]]) -> None:
        """Count episodes that have already ended, in start order, each with its totals."""
        while totals and not self.state.alarm:
            counts = self._documents.counts(self.state.period)
            if counts.started >= self.terms.episodes:
                self._open_period()
                continue
            room = self.terms.episodes - counts.started
            in_period = totals[:room]
            totals = totals[room:]
            counts.started += len(in_period)
            self._documents.put_counts(self.state.period, counts)
            self.note_return(min(row[0] or 0.0 for row in in_period))
            episodes = self._episodes()
            self._sound(episodes.extend(in_period), episodes)

    def is_open(self, ticket: str) -> bool:
        """Return whether a ticket is still to be reported."""
        return self._documents.is_open(ticket)

    def was_given_up(self, ticket: str) -> bool:
        """Return whether a ticket that is not open may have been removed for being so old."""
        match = _TICKET.fullmatch(ticket)
        return match is not None and int(match["number"]) < self.timeline.given_up

    def note_return(self, value: float) -> None:
        """Let lost episodes count as no better than this return, under a measured range."""
        if self.spec.automatic:
            self.timeline.lowest_return = min(self.timeline.lowest_return, value)

    def finish_episode(
        self, ticket: str, *, value: float, outcome: ArrayLike, signals: Signals | None
    ) -> None:
        """Close an open ticket, and count its episode if it ran under the watch in force.

        Args:
            value: The episode's return.
            outcome: What the server reported: the return, or the list of rewards.
            signals: What the server reported for the constraints.
        """
        period, number = self._documents.place_of(ticket)
        self._documents.close_ticket(ticket)
        counts = self._documents.counts(period)
        # Format 2 did not count the tickets that it gave out during an alarm.
        counts.unreported = max(counts.unreported - 1, 0)
        self._documents.put_counts(period, counts)
        if not self._counts_now(number):
            self._documents.put_slot(number, [value])
            return
        episodes = self._episodes()
        limited = [alarm.mean_floor.quantity(self.spec) for alarm in episodes.alarms[1:]]
        totals = [value, *reports.totals(limited, outcome, signals, self.spec)]
        self.timeline.note_report(number)
        self._sound(episodes.change(number, totals), episodes)

    def count_as_worst(self, ticket: str) -> None:
        """Count an open ticket as the worst from now on, and leave it open for a correction."""
        if not self.is_open(ticket):
            return
        number = self._documents.place_of(ticket).number
        if self._counts_now(number):
            episodes = self._episodes()
            self._sound(episodes.change(number, FAILED + ticket), episodes)

    def _counts_now(self, number: int) -> bool:
        """Return whether an episode began under the watch in force, which has not yet sounded."""
        is_watching = self.state.is_listening
        return is_watching and number >= self.timeline.counted_from

    def _sound(self, alarm: Alarm | None, episodes: WatchedEpisodes) -> None:
        """If there is an alarm, set the watch's state to it, and give the cause in the history."""
        if alarm is None:
            return
        if alarm is episodes.alarms[0]:
            cause = f"The running policy's returns are below the floor of {self.terms.rho_minus:g}."
        else:
            cause = f"The running policy breaks the limit: {alarm.mean_floor.constraint}."
        if episodes.has_lost_episodes:
            patience = self.timeline.patience(self.terms.patience)
            cause += (
                f" Episodes that had not reported when {patience:,} later ones had begun counted "
                "as the worst."
            )
        self.state = replace(self.state, alarm=True)
        self.has_just_sounded = True
        self._store.append_event("alarm", note=cause)


def read_state(store: Store) -> WatchState:
    """Return the watch's state as of the last commit, or of this transaction."""
    with store.record.reading():
        return WatchDocuments(store.record.documents).state()


def follow_new_policy(store: Store) -> None:
    """Turn any watch to the policy that runs from now on. Call this inside a transaction."""
    if read_state(store).terms is not None:
        editor = WatchEditor(store)
        editor.start_afresh()
        editor.save()


def note_rollback(store: Store) -> None:
    """Tell any watch of a rollback, inside a transaction.

    An alarm outlasts the rollback that answers it, so that whoever is on call still sees it.
    """
    state = read_state(store)
    if state.alarm:
        WatchDocuments(store.record.documents).put_state(replace(state, rolled_back=True))
    else:
        follow_new_policy(store)
