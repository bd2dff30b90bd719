"""The table `events`: everything that happens in live episodes, as rows that never change.

An episode's events have the positions 0, 1, 2 and so on, and no two may have the same. A caller
reads the latest, and appends the next. If another process was quicker, the append fails and the
caller reads again. So an episode needs no lock, and each call takes a single commit.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from safe_rl.storage.database.base import EventLog

# The most rows of one query or commit. Servers wait for each, so a page must be quick.
PAGE = 256


class EventRow(NamedTuple):
    """One event of a live episode.

    Attributes:
        number: Its place among all events, which the database gives it. An episode is known by the
            number of its first event, and so those numbers are in start order.
        episode: The episode's id.
        position: How many events of the episode came before it.
        start: The number of the episode's first event, or None in that event itself.
        kind: What happened.
        time: When it happened, in seconds since 1970.
        key: The caller's name for the call, by which a second try is recognised.
        step: The step that it concerns.
        settles: 1 if it is the event after which the episode can no longer change, and else 0.
        silent: What it adds to the count of steps that were never reported.
        account: The state of the episode after it.
        details: What was observed and done, or what was reported.
    """

    number: int | None
    episode: str
    position: int
    start: int | None
    kind: str
    time: float
    key: str | None
    step: int
    settles: int
    silent: int
    account: bytes
    details: bytes


_COLUMNS = ", ".join(EventRow._fields[1:])
_VALUES = ", ".join("?" * len(EventRow._fields[1:]))
_APPEND = f"INSERT INTO events ({_COLUMNS}) VALUES ({_VALUES}) ON CONFLICT DO NOTHING"
_RESTORE = f"INSERT INTO events (number, {_COLUMNS}) VALUES (?, {_VALUES}) ON CONFLICT DO NOTHING"
_STARTS = "FROM events WHERE number > ? AND number <= ? AND position = 0"


class Events:
    """The events of a deployment's live episodes. Each method commits by itself."""

    def __init__(self, log: EventLog) -> None:
        self._log = log

    # One episode

    def append(self, *events: EventRow) -> int:
        """Add events, and return how many found their positions still free."""
        return self._log.write(_APPEND, [event[1:] for event in events])

    def latest(self, episode: str) -> EventRow | None:
        """Return an episode's latest event, or None if there is no such episode."""
        return self._first("WHERE episode = ? ORDER BY position DESC LIMIT 1", episode)

    def with_key(self, episode: str, key: str) -> EventRow | None:
        """Return the event of an episode that has a key, if there is one."""
        return self._first("WHERE episode = ? AND key = ?", episode, key)

    def of_step(self, episode: str, step: int) -> list[EventRow]:
        """Return the events that concern one step, oldest first."""
        return self._select("WHERE episode = ? AND step = ? ORDER BY position", episode, step)

    # Episodes in start order

    def open_count(self) -> int:
        """Return how many episodes have not been settled."""
        [(count,)] = self._log.read("SELECT COUNT(*) FROM open_episodes")
        return count

    def open_since(self, time: float) -> list[EventRow]:
        """Return the latest event of some of the oldest open episodes that began by that time."""
        oldest = f"SELECT number FROM open_episodes ORDER BY number LIMIT {PAGE}"
        query = (
            "SELECT latest.* FROM events first JOIN events latest USING (episode) "
            f"WHERE first.number IN ({oldest}) AND first.time <= ? AND latest.position = "
            "(SELECT MAX(position) FROM events WHERE episode = first.episode) ORDER BY first.number"
        )
        return [EventRow._make(row) for row in self._log.read(query, time)]

    def last_number(self) -> int:
        """Return a number that every episode which has begun is within, and no later one."""
        return self._log.last_final_number()

    def settled_until(self) -> int:
        """Return a number such that all episodes up to it are settled, and the next is not."""
        last = self.last_number()
        [(first_open,)] = self._log.read("SELECT MIN(number) FROM open_episodes")
        return last if first_open is None else min(last, first_open - 1)

    def count_episodes(self, after: int, until: int) -> int:
        """Return how many episodes have numbers above `after` and up to `until`."""
        [(count,)] = self._log.read(f"SELECT COUNT(*) {_STARTS}", after, until)
        return count

    def episodes(self, after: int, until: int) -> Iterator[list[EventRow]]:
        """Yield the events of each episode whose number is above `after` and up to `until`."""
        query = (
            f"WHERE episode IN (SELECT episode {_STARTS} ORDER BY number LIMIT {PAGE}) "
            "ORDER BY number"
        )
        while events := self._select(query, after, until):
            by_episode: dict[str, list[EventRow]] = {}
            for event in events:
                by_episode.setdefault(event.episode, []).append(event)
            yield from by_episode.values()
            after = max(first.number or 0 for first, *_ in by_episode.values())

    def first_begun_after(self, time: float, *, after: int, until: int) -> int | None:
        """Return the number of the first episode between two numbers that began after a time."""
        [(number,)] = self._log.read(
            f"SELECT MIN(number) {_STARTS} AND time > ?", after, until, time
        )
        return number

    def delete_episodes(self, until: int) -> None:
        """Remove the settled episodes whose numbers are up to `until`, a page at a time."""
        statement = f"DELETE FROM events WHERE episode IN (SELECT episode {_STARTS} LIMIT {PAGE})"
        while self._log.write(statement, [(0, until)]):
            pass

    def counts(self) -> dict[str, tuple[int, int, int]]:
        """Return the count of each kind of event, with its sums of `settles` and `silent`."""
        query = "SELECT kind, COUNT(*), SUM(settles), SUM(silent) FROM events GROUP BY kind"
        return {kind: tuple(sums) for kind, *sums in self._log.read(query)}

    # Facts about all the episodes

    def facts(self) -> dict[str, str]:
        """Return every fact, by its name."""
        return dict(self._log.read("SELECT name, value FROM facts"))

    def fix(self, facts: dict[str, str]) -> None:
        """Store facts, except those whose names have a value already."""
        if facts:
            statement = "INSERT INTO facts VALUES (?, ?) ON CONFLICT DO NOTHING"
            self._log.write(statement, sorted(facts.items()))

    def mark(self, name: str) -> str:
        """Return the value of a fact that may rise, or "" if it has none."""
        rows = self._log.read("SELECT value FROM facts WHERE name = ?", name)
        return rows[0][0] if rows else ""

    def raise_mark(self, name: str, value: str) -> None:
        """Give such a fact a value, unless it has one that sorts later."""
        statement = (
            "INSERT INTO facts VALUES (?, ?) ON CONFLICT (name) "
            "DO UPDATE SET value = excluded.value WHERE excluded.value > facts.value"
        )
        self._log.write(statement, [(name, value)])

    # Copying

    def pages(self) -> Iterator[list[EventRow]]:
        """Yield all the events so far, in the order of their numbers."""
        query = f"WHERE number > ? AND number <= ? ORDER BY number LIMIT {PAGE}"
        after = 0
        until = self.last_number()
        while page := self._select(query, after, until):
            yield page
            after = page[-1].number or 0

    def restore(self, events: Sequence[EventRow]) -> None:
        """Add events under the numbers that they had in another log."""
        if events:
            self._log.write(_RESTORE, events)
            self._log.continue_numbers()

    def _select(self, condition: str, *values: object) -> list[EventRow]:
        rows = self._log.read(f"SELECT * FROM events {condition}", *values)
        return [EventRow._make(row) for row in rows]

    def _first(self, condition: str, *values: object) -> EventRow | None:
        events = self._select(condition, *values)
        return events[0] if events else None
