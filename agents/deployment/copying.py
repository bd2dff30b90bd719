"""Copying a whole record to a new place, from a file to PostgreSQL or the other way."""

from typing import Any

from safe_rl.agents.deployment import live_terms, snapshot
from safe_rl.agents.deployment.live import portable
from safe_rl.agents.deployment.settings import KIND
from safe_rl.gate.record import Record
from safe_rl.storage.database import Documents, Location, copying, is_record, open_database


def copy_record(source: Location, target: Location) -> None:
    """Copy the record of a deployment or a gate, with any live episodes, and leave it as it is."""
    if not is_record(source):
        raise ValueError(f"{source} is no record; name one that a deployment or a gate keeps")
    original = Record(Documents(open_database(source)), snapshot.fill)
    is_live = live_terms.is_live(original.documents)
    events = portable.open_events(original) if is_live else None

    def fill(copy: Record, state: Any) -> None:
        with original.database.transaction(writing=False):
            copying.copy_documents(original.database, copy.database)
            if original.kind == KIND:
                copy.database.create_tables("trials")
                copying.copy_trials(original.database, copy.database)
        if events is not None:  # read after the record, so that they hold all that it has taken
            portable.put_first_events(copy, events)

    copy = Record.create(target, original.kind, fill, None)
    if is_live:
        portable.open_events(copy)
