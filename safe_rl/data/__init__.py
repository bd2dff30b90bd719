"""Episodes: their columns and files, their collection from envs and their import from tables.

Each line imports only from those below it:

    rollout, source, drivers        shards
                                    tables/     files and DataFrames, as columns by role
    episodes
    steps/                          columns by role, checked and sorted into episodes
    behavior, files
    ragged, log
"""
