"""Inspecting users' envs, to check the assumptions that a bound rests on.

What an env is:
    wrappers        Looking through its wrappers, and into the copies of a vector env
    limits          Its horizon and the range of its rewards, if we know them
    recipes         The id, arguments and wrappers that a policy was trained with
    conditions      The wrappers and arguments that logged episodes were played under

Reading what it reports:
    costs           A cost among six values from `step`
    infos           The infos of a vector env

Whether its episodes are independent:
    independence    Refusing wrappers and episodes that show that they are not
    noise           Giving each random generator of the env a stream of its own
    specimens       Making copies for the probe of state that outlives a reset
    rewinding       Putting an env's counters back, for the same probe
    changes         Noticing that an env was changed between two collections

Tools for those checks:
    reach           Walking through the objects that an env refers to
    drawing         Telling what an env holds only in order to render
    generators      Finding, saving and reseeding random generators
"""
