"""Keeping a staged rollout in the record, so that any process can go on with it.

The statistics are not here: they are the gate's `OnPolicyTest`, which comparisons use too.
"""
