"""Going on from a deployment's record if there is one."""

from safe_rl.agents.deployment.safe_deployment import resume_or_start

__all__ = ["resume_or_start"]
