"""Logged episodes: how they are held, collected from envs and read from tables.

What a log holds:
    returns         `ReturnSpec`: the horizon, the discount and the limits of the return
    ragged          The fields of a set of episodes, as arrays with one row a step
    offsets         Arithmetic on such arrays
    episodes        `Episodes`: a log in memory
    shards          `Shards`: a log in a folder, read one file at a time
    log             The interface that those two share

Where a log comes from:
    collect/        Running a policy in an env
    tables/         Reading files and DataFrames into columns
    steps/          Checking those columns, and sorting their rows into episodes

What is done with a log:
    joining         Joining several sets of episodes into one
    files           Writing episodes out as a table
    ranges          Measuring the range of the return, for `spec="auto"`
    signals         Reading the per-step values that constraints limit
    subgroups       Picking the episodes that a constraint applies to
    scoring         Computing a policy's action probabilities at the logged steps
    behavior        Recording, and checking, which policy wrote the log
    sample_ratio    Testing that the actions occur as often as their probabilities say
    labelled        Named features and action labels
    implied         Inferring the probabilities of the actions that were not taken
    long_texts      Storing columns of long texts
"""
