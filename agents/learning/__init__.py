"""Agents that learn, and replace their policy only with one that the gate has passed.

Start with `algorithm.py`, whose `step` is the thesis's Algorithm 5.7. It turns one `Progress` into
the next, and needs no env. `daedalus.py` wraps it in the interface of a Stable-Baselines3 model.
"""
