"""Agents that improve a policy safely, and the safe deployment of policies trained elsewhere."""
