"""Rules that people can read: `tree.py` holds them, `policy.py` acts, and `sql.py` exports them."""

from safe_rl.policies.rules.policy import RulePolicy

__all__ = ["RulePolicy"]
