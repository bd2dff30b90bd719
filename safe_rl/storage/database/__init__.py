"""The database of a record. Every SQL statement of the package is in this folder.

A `Database` runs transactions. What depends on the engine is behind that class, in `sqlite/` and
`postgres/`. The tables are reached through typed classes:

- `Documents` holds JSON documents by key, with the arrays that they refer to.
- `Entries` is the record's append-only list of entries, which are documents too.
- `TrialEpisodes` holds a row for each episode of a staged rollout.
- `Events` holds the actions and rewards of live episodes.
"""

from safe_rl.storage.database.base import DEFAULT_TIMEOUT, FORMAT_VERSION, Database
from safe_rl.storage.database.documents import Documents
from safe_rl.storage.database.entries import Entries, Entry, Projection
from safe_rl.storage.database.events import EventRow, Events
from safe_rl.storage.database.locations import Location, LocationLike, Url, is_url, location
from safe_rl.storage.database.opening import connect, is_record, is_taken, open_database
from safe_rl.storage.database.trial_episodes import EpisodeRow, TrialEpisodes

__all__ = [
    "DEFAULT_TIMEOUT",
    "FORMAT_VERSION",
    "Database",
    "Documents",
    "Entries",
    "Entry",
    "EpisodeRow",
    "EventRow",
    "Events",
    "Location",
    "LocationLike",
    "Projection",
    "TrialEpisodes",
    "Url",
    "connect",
    "is_record",
    "is_taken",
    "is_url",
    "location",
    "open_database",
]
