"""What a policy is judged on: outcomes of an episode, and constraints on their statistics.

A gate's record holds hashes of the `repr` of outcomes (see `gate/looks.py`). So the names of the
concrete outcome classes, and of their fields, are part of the stored format.
"""
