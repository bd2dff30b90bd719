"""Turning whatever a user passes as a policy into a `Policy`."""

from safe_rl.policies.sb3 import as_policy as as_policy
from safe_rl.policies.sb3 import is_sb3_model as is_sb3_model
