"""Copying the tables of a record from one database into another, whatever their engines."""

from safe_rl.storage.database.base import Database


def copy_documents(source: Database, target: Database) -> None:
    """Copy every document and array in place of any. Both sides must be in a transaction."""
    target.execute("DELETE FROM documents")
    for row in source.execute("SELECT key, body, checksum FROM documents"):
        target.execute("INSERT INTO documents VALUES (?, ?, ?)", *row)
    query = "SELECT bytes FROM arrays WHERE digest = ? AND part = ?"
    for digest, part in source.execute("SELECT digest, part FROM arrays"):
        [(content,)] = source.execute(query, digest, part)  # one at a time, since they may be large
        target.execute("INSERT INTO arrays VALUES (?, ?, ?)", digest, part, content)


def copy_trials(source: Database, target: Database) -> None:
    """Copy the episodes of every staged rollout. Both sides must be in a transaction."""
    for trial, *others in source.execute("SELECT * FROM episodes"):
        target.execute("INSERT INTO episodes VALUES (?, ?, ?, ?, ?, ?)", str(trial), *others)
