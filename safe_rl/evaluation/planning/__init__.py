"""Planning a trial: the episodes that the gate's own test needs, or the gain that it can show.

`request.py` has `plan`. It gets the samples of a future test from `assumed.py`, which simulates a
trial with the outcomes of `outcomes.py`, or from `piloted.py`. `power.py` turns those into a power,
and `solver.py` searches that over sizes or gains.
"""
