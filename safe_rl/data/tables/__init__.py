"""Logs in files and DataFrames, with one row a step, as `Episodes`."""

from safe_rl.data.files import to_frame as to_frame
from safe_rl.data.tables.reader import read_episodes as read_episodes
