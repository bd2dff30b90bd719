"""The thesis's domains. Importing this package registers them, and loads nothing else."""

from typing import TYPE_CHECKING, Any

import gymnasium as gym

if TYPE_CHECKING:
    from safe_rl.policies import Policy

__all__ = ["baseline_policy", "exact_value", "gridworld_policy"]

for _name, _entry, _horizon in (
    ("Gridworld", "gridworld:Gridworld", 100),
    ("SimpleGridworld", "gridworld:SimpleGridworld", 10),
    ("MountainCarRepeat", "mountain_car:MountainCarRepeat", 100),
    ("DigitalMarketing", "marketing:DigitalMarketing", 10),
):
    gym.register(
        f"SafeRL/{_name}-v0",
        entry_point=f"safe_rl.envs.{_entry}",
        vector_entry_point=f"safe_rl.envs.{_entry}Vector",
        max_episode_steps=_horizon,
    )


def baseline_policy(env: Any) -> "Policy":
    """The domain's starting policy, or an uninformed one for any other env."""
    from safe_rl.data.source import Source
    from safe_rl.policies import LinearPolicy, TabularPolicy

    source = Source(env)
    spaces = (source.observation_space, source.action_space)
    if hasattr(source.core, "baseline_policy"):
        policy = source.core.baseline_policy()
        if (policy.observation_space, policy.action_space) == spaces:
            return policy
    tabular = all(isinstance(space, gym.spaces.Discrete) and not space.start for space in spaces)
    return (TabularPolicy if tabular else LinearPolicy)(*spaces)


def exact_value(env: Any, policy: "Policy", *, spec: Any = None) -> float:
    """A policy's expected return on either gridworld, by dynamic programming."""
    from safe_rl.data.source import Source

    source = Source(env)
    if not hasattr(source.core, "exact_value"):
        raise ValueError("only the gridworlds have exact values; average collect(...).returns")
    return source.core.exact_value(policy, source.spec(spec))


def gridworld_policy(number: int) -> "Policy":
    """The thesis's policy π1, …, π5 for `SafeRL/Gridworld-v0` (§3.12)."""
    from safe_rl.envs.gridworld import thesis_policy

    return thesis_policy(number)
