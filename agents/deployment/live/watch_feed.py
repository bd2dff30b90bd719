"""Handing settled episodes to the watch, in start order, with no call from the user."""

import contextlib
import threading
import time

import numpy as np

from safe_rl.agents.deployment import live_terms, watching
from safe_rl.agents.deployment.live import assembly
from safe_rl.agents.deployment.live.traffic import Traffic
from safe_rl.agents.deployment.live_terms import Place
from safe_rl.agents.deployment.store import Store
from safe_rl.agents.deployment.watch.editor import WatchEditor, read_state
from safe_rl.data.episodes import Episodes
from safe_rl.gate.mean_floor import MeanFloor
from safe_rl.objectives.constraints import Constraint, from_state
from safe_rl.objectives.statistics import FunctionOfTotal

# These are choices between how soon an alarm sounds, and what the watch costs a server.
_MOST_AT_ONCE = 512  # episodes in one transaction
_PAUSE_FACTOR = 20  # a process pauses for this many times as long as it last took to catch up
_LEAST_PAUSE = 0.02  # seconds
_SILENCE = 1.0  # seconds without a catch-up, after which a call that acts starts one


class WatchFeed:
    """Keeps the watch up to date with a deployment's own episodes. Any process may do so."""

    def __init__(self, store: Store, traffic: Traffic) -> None:
        self._store = store
        self._traffic = traffic
        self._documents = store.record.documents
        self._next_turn = time.monotonic()

    def skip_episodes_so_far(self) -> None:
        """Keep earlier episodes from a new watch, whose floor they may have prompted."""
        self._documents.put(live_terms.WATCHED_KEY, self._traffic.events.last_number())

    def after_report(self) -> None:
        """Catch up, unless this process has done so just now."""
        if time.monotonic() >= self._next_turn:
            self._take_turn()

    def after_action(self) -> None:
        """Catch up in the background if no report has lately, as silence may be the failure."""
        if time.monotonic() >= self._next_turn + _SILENCE:
            self._next_turn = time.monotonic()
            threading.Thread(target=self._take_turn, name="safe_rl watch").start()

    def _take_turn(self) -> None:
        began = time.monotonic()
        self._next_turn = began + _SILENCE  # so that other threads leave it to this one
        # The caller's own event is stored, and an error would say otherwise. `learn` will raise it.
        with contextlib.suppress(OSError, ValueError):
            self._feed_some(None)
        now = time.monotonic()
        self._next_turn = now + max(_PAUSE_FACTOR * (now - began), _LEAST_PAUSE)

    def catch_up(self, until: int | None = None) -> None:
        """Give the watch every episode that has settled, or those up to a number."""
        if read_state(self._store).is_listening:
            until = self._traffic.settle_overdue() if until is None else until
            while self._feed_some(until):
                pass

    def _feed_some(self, until: int | None) -> bool:
        """Give the watch the next few episodes, and return whether there were any."""
        with self._store.record.reading():
            state = read_state(self._store)
            after = self._documents.get(live_terms.WATCHED_KEY)
        if not state.is_listening:
            return False
        assert state.terms is not None
        assert state.spec is not None
        traffic = self._traffic
        until = traffic.settle_overdue() if until is None else until
        limits = [from_state(stored) for stored in state.terms.constraints]
        reader = assembly.Reader(traffic.events, traffic.terms, state.spec, limits)
        settled = reader.read(after, until, _MOST_AT_ONCE)
        if not settled:
            return False
        episodes = reader.as_episodes(settled, Place())
        totals = _totals(episodes, limits)
        with watching.changing(self._store) as editor:
            if editor.state == state and self._documents.get(live_terms.WATCHED_KEY) == after:
                self._documents.put(live_terms.WATCHED_KEY, settled[-1].number)
                _add(editor, episodes, totals)
        return True


def _totals(episodes: Episodes, limits: list[Constraint]) -> np.ndarray:
    """Return what the floor and each limit sum in each episode, with NaN outside a subgroup."""
    columns = [episodes.returns]
    for limit in limits:
        quantity = MeanFloor(limit).quantity(episodes.spec)
        outcome = quantity.outcome
        totals = episodes.returns
        if isinstance(outcome, FunctionOfTotal):
            totals = outcome.total.of(episodes)
        if quantity.group is not None:
            totals = np.where(quantity.group.members(episodes), totals, np.nan)
        columns.append(totals)
    return np.column_stack(columns)


def _add(editor: WatchEditor, episodes: Episodes, totals: np.ndarray) -> None:
    """Count those of the episodes that the watched policy played."""
    is_watched = episodes.behaviors == int(editor.timeline.policy or "0", 16)
    rows = totals[is_watched].tolist()
    editor.add_finished([[None if np.isnan(total) else total for total in row] for row in rows])
