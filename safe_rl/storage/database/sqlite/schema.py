"""The tables of a record in SQLite. They are part of the stored format."""

SCHEMA = {
    "documents": (
        "CREATE TABLE documents "
        "(key TEXT PRIMARY KEY, body BLOB NOT NULL, checksum INTEGER NOT NULL)",
        "CREATE TABLE arrays (digest TEXT, part INTEGER, bytes BLOB, PRIMARY KEY (digest, part))",
    ),
    "trials": (
        "CREATE TABLE episodes (trial INTEGER, arm TEXT, position INTEGER, ticket TEXT, "
        "value REAL, checksum INTEGER, PRIMARY KEY (trial, arm, position)) WITHOUT ROWID",
        "CREATE INDEX unfinished ON episodes (trial, ticket) WHERE value IS NULL",
    ),
}

EVENT_TABLES = (
    # AUTOINCREMENT keeps a number from being used again after its event has been pruned.
    "CREATE TABLE IF NOT EXISTS events (number INTEGER PRIMARY KEY AUTOINCREMENT, "
    "episode TEXT NOT NULL, position INTEGER NOT NULL, start INTEGER, kind TEXT NOT NULL, "
    "time REAL NOT NULL, key TEXT, step INTEGER NOT NULL, settles INTEGER NOT NULL, "
    "silent INTEGER NOT NULL, account BLOB NOT NULL, details BLOB NOT NULL, "
    "UNIQUE (episode, position))",
    "CREATE TABLE IF NOT EXISTS open_episodes (number INTEGER PRIMARY KEY)",
    "CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
    "CREATE TRIGGER IF NOT EXISTS opens AFTER INSERT ON events WHEN NEW.position = 0 "
    "BEGIN INSERT INTO open_episodes VALUES (NEW.number); END",
    "CREATE TRIGGER IF NOT EXISTS settles AFTER INSERT ON events WHEN NEW.settles = 1 "
    "BEGIN DELETE FROM open_episodes WHERE number = NEW.start; END",
)
