"""Estimates and confidence bounds on a policy, from the episodes of other policies.

A `Question` names a quantity and the `Method` to bound it with. `gather` scores a candidate on a
log, and returns the `Evidence` on each question, which gives a `Bound` at any δ. The functions in
`off_policy.py` and `band.py` offer that to users, and the gate builds its off-policy test on it.
"""
