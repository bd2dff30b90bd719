"""Estimates and confidence bounds on a policy, from the episodes of other policies."""
