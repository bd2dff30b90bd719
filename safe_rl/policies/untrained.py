"""The policy to start from where nothing is known but the spaces."""

from gymnasium import Space

from safe_rl import _spaces
from safe_rl.policies.base import Policy
from safe_rl.policies.linear import LinearPolicy
from safe_rl.policies.tabular import TabularPolicy


def untrained_policy(observation_space: Space, action_space: Space) -> Policy:
    """Return a table if the observations and actions are both numbered, or else a linear policy."""
    if _spaces.counts_from_zero(observation_space) and _spaces.counts_from_zero(action_space):
        return TabularPolicy(observation_space, action_space)
    return LinearPolicy(observation_space, action_space)
