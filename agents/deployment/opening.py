"""Opening a deployment's file, which may be a record or a saved zip."""

import os
from pathlib import Path
from typing import Any

from safe_rl._types import CustomObjects
from safe_rl.agents.deployment import snapshot
from safe_rl.agents.deployment.settings import KIND
from safe_rl.agents.deployment.store import Store
from safe_rl.gate.record import Record, read_zip
from safe_rl.storage.database import Location
from safe_rl.storage.database.sqlite.database import SQLiteDatabase


def open_store(path: Location, custom_objects: CustomObjects | None = None) -> Store:
    """Open a file in order to change it. A saved zip becomes a record."""
    return Store(Record.open(path, KIND, snapshot.fill, custom_objects=custom_objects))


def inspect_store(path: Location) -> Store:
    """Open a file in order to read it. A saved zip is read into memory, and left as it is."""
    content = read_zip(path, KIND)
    if content is None:
        return open_store(path)
    return Store(_in_memory(content, custom_objects=None))


def load_store(path: Location, custom_objects: CustomObjects | None) -> Store:
    """Open a file for `SafeDeployment.load`.

    The zip of a deployment that had a record becomes one. Any other zip is read into memory.
    """
    content = read_zip(path, KIND)
    if content is None:
        return open_store(path, custom_objects)
    had_a_record = content["autosave"]
    if had_a_record and isinstance(path, Path) and os.access(path.parent, os.W_OK):
        return open_store(path, custom_objects)
    record = _in_memory(content, custom_objects)
    if had_a_record:  # its user expects changes to be durable, and here they could not be
        assert isinstance(record.database, SQLiteDatabase)
        record.database.forbid_writing()
    return Store(record)


def convert_zip(path: Location) -> None:
    """If the file is a saved zip, replace it by a record. The zip is kept beside it."""
    Record.convert_zip(path, KIND, snapshot.fill)


def _in_memory(content: dict[str, Any], custom_objects: CustomObjects | None) -> Record:
    return Record.create(None, KIND, snapshot.fill, content, custom_objects)
