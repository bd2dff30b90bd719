"""Keeping a watch in the record, so that any process can go on with it.

From the bottom up: `alarms.py` is the mathematics, `timeline.py` numbers episodes and says which
are overdue, `state.py` reads and writes the record, `episodes.py` keeps the detectors up to date,
and `editor.py` makes one transaction's changes.
"""
