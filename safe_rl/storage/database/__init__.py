"""The database of a record. Every SQL statement of the package is in this folder.

`Database` runs transactions. Everything that depends on how SQLite opens, locks and checks a file
is behind that class, in `sqlite/`. The tables are reached through typed classes:

- `Documents` holds JSON documents by key, with the arrays that they refer to.
- `Entries` is the record's append-only list of entries, which are documents too.
- `TrialEpisodes` holds a row for each episode of a staged rollout.
"""

from safe_rl.storage.database.documents import Documents
from safe_rl.storage.database.entries import Entries, Entry, Projection
from safe_rl.storage.database.sqlite.database import DEFAULT_TIMEOUT, Database
from safe_rl.storage.database.sqlite.header import FORMAT_VERSION, is_record
from safe_rl.storage.database.trial_episodes import EpisodeRow, TrialEpisodes

__all__ = [
    "DEFAULT_TIMEOUT",
    "FORMAT_VERSION",
    "Database",
    "Documents",
    "Entries",
    "Entry",
    "EpisodeRow",
    "Projection",
    "TrialEpisodes",
    "is_record",
]
