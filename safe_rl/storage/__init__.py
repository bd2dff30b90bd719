"""The two containers of stored data: portable zip files, and the database of a record."""
