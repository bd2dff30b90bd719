"""Our envs: the domains of Thomas's thesis, and two with costs for trying out constraints.

Importing this package registers the envs with Gymnasium. That happens on `import safe_rl`, which
must stay quick, so each function here imports what it needs only when it is called.
"""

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


def _register(name: str, module: str, horizon: int) -> None:
    """Register the class `name` of one of our modules, together with its vector version."""
    gym.register(
        f"SafeRL/{name}-v0",
        entry_point=f"safe_rl.envs.{module}:{name}",
        vector_entry_point=f"safe_rl.envs.{module}:{name}Vector",
        max_episode_steps=horizon,
    )


_register("Gridworld", "gridworld", horizon=100)
_register("SimpleGridworld", "gridworld", horizon=10)
_register("MountainCarRepeat", "mountain_car", horizon=100)
_register("DigitalMarketing", "marketing", horizon=10)
_register("HazardRoad", "hazard_road", horizon=10)
gym.register(
    "SafeRL/HopperSpeedLimit-v0",
    "safe_rl.envs.speed_limits:HopperSpeedLimit",
    max_episode_steps=250,
)
# These two have the speed limits of Safety-Gymnasium's velocity tasks.
for _name, _limit in (("Hopper", 0.7402), ("HalfCheetah", 3.2096)):
    gym.register(
        f"SafeRL/{_name}Velocity-v0",
        f"safe_rl.envs.speed_limits:{_name}SpeedLimit",
        max_episode_steps=1000,
        kwargs={"speed_limit": _limit},
    )


def baseline_policy(env: EnvLike) -> "Policy":
    """Return a policy to start from in an env.

    Each of our envs has its own. For any other env it is an untrained policy: a `TabularPolicy` if
    the observations and the actions are both discrete, and otherwise a `LinearPolicy`.

    Args:
        env: Anything that `collect` takes.

    Examples:
        >>> import safe_rl as srl
        >>> srl.baseline_policy("SafeRL/Gridworld-v0").probs[0].tolist()
        [0.25, 0.25, 0.25, 0.25]
    """
    from safe_rl.data.collect.source import Source
    from safe_rl.policies.untrained import untrained_policy

    source = Source(env)
    spaces = (source.observation_space, source.action_space)
    own = _call_on_env(source.env, "baseline_policy")
    # A wrapper may have changed the spaces, so that the env's own policy no longer fits.
    if own and (own.observation_space, own.action_space) == spaces:
        return own
    return untrained_policy(*spaces)


def exact_value(env: EnvLike, policy: "Policy", *, spec: "ReturnSpec | None" = None) -> float:
    """Return a policy's expected return on a gridworld or the hazard road, by dynamic programming.

    Args:
        env: A gridworld or the hazard road, or its id.
        policy: The policy to evaluate.
        spec: A spec with another horizon or discount than the env's own, for a gridworld.

    Examples:
        >>> import safe_rl as srl
        >>> env = "SafeRL/SimpleGridworld-v0"
        >>> round(srl.envs.exact_value(env, srl.baseline_policy(env)), 2)
        -9.12
    """
    from safe_rl.data.collect.source import Source
    from safe_rl.env_checks.wrappers import by_copy

    source = Source(env)
    if not by_copy(source.env, _has_method, "exact_value")[0]:
        raise ValueError(
            "only the gridworlds and the road have exact values; average collect(...).returns"
        )
    return_spec = source.spec(spec)
    if return_spec.clip:
        raise ValueError("dynamic programming gives the unclipped value; pass a spec without clip")
    return _call_on_env(source.env, "exact_value", policy, return_spec)


def exact_cost(env: EnvLike, policy: "Policy") -> float:
    """Return a policy's expected cost on the hazard road, by dynamic programming.

    Args:
        env: The hazard road, or its id.
        policy: The policy to evaluate.

    Examples:
        >>> import safe_rl as srl
        >>> env = "SafeRL/HazardRoad-v0"
        >>> round(srl.envs.exact_cost(env, srl.baseline_policy(env)), 2)
        0.44
    """
    return _call_on_road(env, "exact_cost", policy)


def best_policy(env: EnvLike, *, at_most: float) -> "Policy":
    """Return the best policy on the hazard road within a limit on its cost, by linear programming.

    Args:
        env: The hazard road, or its id.
        at_most: The limit on the expected cost.

    Examples:
        >>> import safe_rl as srl
        >>> env = "SafeRL/HazardRoad-v0"
        >>> round(srl.envs.exact_cost(env, srl.envs.best_policy(env, at_most=1)), 6)
        1.0
    """
    return _call_on_road(env, "best_policy", at_most)


def gridworld_policy(number: int) -> "Policy":
    """Return one of the thesis's five policies for `SafeRL/Gridworld-v0` (§3.12).

    Args:
        number: 1 to 5, for π1 to π5. π1 is uniform, and each is better than the one before.

    Examples:
        >>> import safe_rl as srl
        >>> round(srl.envs.exact_value("SafeRL/Gridworld-v0", srl.envs.gridworld_policy(2)), 1)
        -2.2
    """
    from safe_rl.envs.gridworld import thesis_policy

    return thesis_policy(number)


def offers_log(customers: int, *, seed: int = 0) -> "pd.DataFrame":
    """Return a synthetic table of customers, the offer that each was made, and whether it sold.

    Args:
        customers: The number of customers. Each has one row.
        seed: The random seed. Different seeds give different customers, with different ids.

    Examples:
        >>> import safe_rl as srl
        >>> list(srl.envs.offers_log(10))[-3:]
        ['offer', 'action_prob', 'sale']
    """
    from safe_rl.envs import offers

    return offers.log(customers, seed)


def _call_on_road(env: EnvLike, method: str, argument: Any) -> Any:
    """Call a method that only the hazard road has, and refuse any other env."""
    from safe_rl.data.collect.source import Source

    result = _call_on_env(Source(env).env, method, argument)
    if result is None:
        raise ValueError("only SafeRL/HazardRoad-v0 has exact costs; collect with signals=['cost']")
    return result


def _call_on_env(env: Any, method: str, *arguments: Any) -> Any:
    """Return what a method of the env's first copy gives, or None if it has no such method."""
    from safe_rl.env_checks.wrappers import by_copy

    return by_copy(env, _call_on_copy, method, *arguments)[0]


def _call_on_copy(env: Any, method: str, *arguments: Any) -> Any:
    return getattr(env.unwrapped, method)(*arguments) if _has_method(env, method) else None


def _has_method(env: Any, method: str) -> bool:
    return hasattr(env.unwrapped, method)
