"""From columns with a row for each step to episodes, refusing what would break the guarantee.

`assemble.assemble` runs the whole job on a `cells.Steps`, and calls on these modules:

    actions, probabilities, rounding   Check the actions and the logging policy's probabilities.
    grouping, order, endings           Find each episode's rows, their order, and whether it ended.
    units, sampling, starts            Read each episode's unit, weight, count and start time.
    identities                         Hashes each episode, so that it can be recognised later.
    propensities                       Estimates the probabilities of a log that has none.

`features` reads feature columns, `candidate` reads a candidate's columns, and `unused` objects to
columns that should have been given a role. `times` and `column_names` serve several of the others.
"""
