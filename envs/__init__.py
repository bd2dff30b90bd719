"""The thesis's domains, and two with costs. Importing this registers them, and loads no more."""

from typing import TYPE_CHECKING, Any

import gymnasium as gym

from safe_rl._types import EnvLike

if TYPE_CHECKING:
    import pandas as pd

    from safe_rl.data.returns import ReturnSpec
    from safe_rl.policies import Policy

__all__ = [
    "baseline_policy",
    "best_policy",
    "exact_cost",
    "exact_value",
    "gridworld_policy",
    "offers_log",
]

for _name, _entry, _horizon in (
    ("Gridworld", "gridworld:Gridworld", 100),
    ("SimpleGridworld", "gridworld:SimpleGridworld", 10),
    ("MountainCarRepeat", "mountain_car:MountainCarRepeat", 100),
    ("DigitalMarketing", "marketing:DigitalMarketing", 10),
    ("HazardRoad", "hazard_road:HazardRoad", 10),
):
    gym.register(
        f"SafeRL/{_name}-v0",
        entry_point=f"safe_rl.envs.{_entry}",
        vector_entry_point=f"safe_rl.envs.{_entry}Vector",
        max_episode_steps=_horizon,
    )
gym.register(
    "SafeRL/HopperSpeedLimit-v0", "safe_rl.envs.hopper:HopperSpeedLimit", max_episode_steps=250
)


def baseline_policy(env: EnvLike) -> "Policy":
    """The domain's starting policy, or an uninformed one for any other env.

    Args:
        env: Anything that `collect` takes.

    Examples:
        >>> import safe_rl as srl
        >>> srl.baseline_policy("SafeRL/Gridworld-v0").probs[0].tolist()
        [0.25, 0.25, 0.25, 0.25]
    """
    from safe_rl.data.collect.source import Source
    from safe_rl.env_checks.wrappers import by_copy
    from safe_rl.policies import LinearPolicy, TabularPolicy

    source = Source(env)
    spaces = (source.observation_space, source.action_space)
    policy = by_copy(source.env, _ask, "baseline_policy")[0]
    if policy and (policy.observation_space, policy.action_space) == spaces:
        return policy
    tabular = all(isinstance(space, gym.spaces.Discrete) and not space.start for space in spaces)
    return (TabularPolicy if tabular else LinearPolicy)(*spaces)


def exact_value(env: EnvLike, policy: "Policy", *, spec: "ReturnSpec | None" = None) -> float:
    """A policy's expected return on a gridworld or the hazard road, by dynamic programming.

    Args:
        env: One of those, or its id.
        policy: The policy to value.
        spec: Another horizon or discount than the env's.

    Examples:
        >>> import safe_rl as srl
        >>> env = "SafeRL/SimpleGridworld-v0"
        >>> round(srl.envs.exact_value(env, srl.baseline_policy(env)), 2)
        -9.12
    """
    from safe_rl.data.collect.source import Source
    from safe_rl.env_checks.wrappers import by_copy

    source = Source(env)
    if not by_copy(source.env, _has, "exact_value")[0]:
        raise ValueError(
            "only the gridworlds and the road have exact values; average collect(...).returns"
        )
    if (known := source.spec(spec)).clip:
        raise ValueError("dynamic programming gives the unclipped value; pass a spec without clip")
    return by_copy(source.env, _ask, "exact_value", policy, known)[0]


def exact_cost(env: EnvLike, policy: "Policy") -> float:
    """A policy's expected cost on the hazard road, by dynamic programming.

    Args:
        env: That env, or its id.
        policy: The policy to value.

    Examples:
        >>> import safe_rl as srl
        >>> env = "SafeRL/HazardRoad-v0"
        >>> round(srl.envs.exact_cost(env, srl.baseline_policy(env)), 2)
        0.44
    """
    return _of_road(env, "exact_cost", policy)


def best_policy(env: EnvLike, *, at_most: float) -> "Policy":
    """The best policy on the hazard road within a limit on its cost, by linear programming.

    Args:
        env: That env, or its id.
        at_most: The limit on the expected cost.

    Examples:
        >>> import safe_rl as srl
        >>> env = "SafeRL/HazardRoad-v0"
        >>> round(srl.envs.exact_cost(env, srl.envs.best_policy(env, at_most=1)), 6)
        1.0
    """
    return _of_road(env, "best_policy", at_most)


def _of_road(env: EnvLike, method: str, argument: Any) -> Any:
    from safe_rl.data.collect.source import Source
    from safe_rl.env_checks.wrappers import by_copy

    if (found := by_copy(Source(env).env, _ask, method, argument)[0]) is None:
        raise ValueError("only SafeRL/HazardRoad-v0 has exact costs; collect with signals=['cost']")
    return found


def gridworld_policy(number: int) -> "Policy":
    """One of the thesis's policies for `SafeRL/Gridworld-v0` (§3.12).

    Args:
        number: 1 to 5, for π1 to π5.

    Examples:
        >>> import safe_rl as srl
        >>> round(srl.envs.exact_value("SafeRL/Gridworld-v0", srl.envs.gridworld_policy(2)), 1)
        -2.2
    """
    from safe_rl.envs.gridworld import thesis_policy

    return thesis_policy(number)


def offers_log(customers: int, *, seed: int = 0) -> "pd.DataFrame":
    """A synthetic table of customers, the offer that each was made, and whether it sold.

    Args:
        customers: How many rows.
        seed: Each gives other customers.

    Examples:
        >>> import safe_rl as srl
        >>> list(srl.envs.offers_log(10))[-3:]
        ['offer', 'action_prob', 'sale']
    """
    from safe_rl.envs import offers

    return offers.log(customers, seed)


def _has(env: Any, method: str) -> bool:
    return hasattr(env.unwrapped, method)


def _ask(env: Any, method: str, *arguments: Any) -> Any:
    return getattr(env.unwrapped, method)(*arguments) if _has(env, method) else None
