"""The live part of a snapshot, and how its events get from a new record into their own log.

A record appears whole or not at all, and its log of events is another file. So a new record holds
the events that it begins with, and whichever process first opens the log moves them there.
"""

from typing import Any

import numpy as np

from safe_rl.agents.deployment import live_terms
from safe_rl.agents.deployment.live import packing
from safe_rl.gate.record import Record
from safe_rl.storage.database import EventRow, Events

_FIRST_EVENTS_KEY = "live/first events"
_DOCUMENTS = (live_terms.TERMS_KEY, live_terms.STANDING_KEY, live_terms.WATCHED_KEY)


def new(documents: dict[str, Any], agent: bytes) -> dict[str, Any]:
    """Return the live part of the snapshot of a deployment that has had no episode."""
    return {"documents": documents, "agent": _as_array(agent), "events": _packed([], {})}


def take(record: Record, events: Events) -> dict[str, Any]:
    """Return the live part of a snapshot, inside a transaction that reads."""
    return {
        "documents": {key: record.documents.get(key) for key in _DOCUMENTS},
        "agent": _as_array(record.documents.get_bytes(live_terms.AGENT_KEY)),
        "events": _all_of(events),
    }


def fill(record: Record, live: dict[str, Any]) -> None:
    """Write the live part of a snapshot into a new record."""
    for key, document in live["documents"].items():
        record.documents.put(key, document)
    record.documents.put_bytes(live_terms.AGENT_KEY, live["agent"].tobytes())
    record.documents.put_bytes(_FIRST_EVENTS_KEY, live["events"].tobytes())


def put_first_events(record: Record, events: Events) -> None:
    """Have a new record begin with the events of another."""
    record.documents.put_bytes(_FIRST_EVENTS_KEY, _all_of(events).tobytes())


def open_events(record: Record) -> Events:
    """Return a record's events. Call this once for a record in memory, which gets a new log."""
    documents = record.documents
    if not documents.has(_FIRST_EVENTS_KEY):
        return Events(record.database.event_log())
    log = record.database.event_log(create=True)
    events = Events(log)
    with record.transaction():
        if documents.has(_FIRST_EVENTS_KEY):  # else another process was quicker
            first = packing.unpack(documents.get_bytes(_FIRST_EVENTS_KEY))
            log.create_tables()
            events.fix(dict(first["facts"]))
            events.restore([_as_event(row) for row in first["events"]])
            documents.delete_bytes(_FIRST_EVENTS_KEY)
    return events


def _all_of(events: Events) -> np.ndarray:
    return _packed([row for page in events.pages() for row in page], events.facts())


def _packed(events: list[EventRow], facts: dict[str, str]) -> np.ndarray:
    rows = [[*row[:-2], _as_array(row.account), _as_array(row.details)] for row in events]
    return _as_array(packing.pack({"events": rows, "facts": list(facts.items())}))


def _as_event(row: list[Any]) -> EventRow:
    *columns, account, details = row
    return EventRow._make([*columns, account.tobytes(), details.tobytes()])


def _as_array(content: bytes) -> np.ndarray:
    return np.frombuffer(content, np.uint8)
