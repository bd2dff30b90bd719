"""Reading a log from files or from a DataFrame, as far as columns with roles.

A log passes through these modules in order, and `safe_rl.data.steps` then makes episodes of it:

    entry       `read_episodes` decides what kind of source it was given.
    reader      A `Reader` holds the options, and runs the stages below.
    folders     Finds the files that make up the log.
    formats     Reads each file into a DataFrame, with `delimited` for CSV and `sheets` for Excel.
    list_cells  Unpacks a table that has a row for each episode into a row for each step.
    stacking    Stacks the files' DataFrames into one.
    to_steps    Gives each column its role, with `roles`, `arrays` and `labels`.
"""

from safe_rl.data.tables.entry import read_episodes as read_episodes
