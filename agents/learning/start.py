"""An agent's starting policy."""

from typing import Any

import gymnasium as gym

from safe_rl import _spaces
from safe_rl.agents.learning import normalisation
from safe_rl.data.collect.source import Source
from safe_rl.env_checks import wrappers
from safe_rl.envs import baseline_policy
from safe_rl.policies import Policy, masked
from safe_rl.policies.sb3 import as_policy, from_sb3, is_sb3_model
from safe_rl.search.base import Search
from safe_rl.search.imitation import NAMED
from safe_rl.search.ppo import PPOSearch


def starting_policy(
    policy: Any, env: Any, kwargs: dict[str, Any], n_envs: int | None, search: Search, seed: int
) -> tuple[Policy, Source]:
    """The policy that an agent starts from, and the env to run it in.

    The policy keeps to the env's action masks, and the env's VecNormalize is set to suit it.
    """
    is_name = isinstance(policy, str) and (policy == "baseline" or policy.endswith("Policy"))
    if is_name or isinstance(policy, type):
        source = Source(env, None, n_envs)
        start = _named(policy, source, kwargs, search, seed)
        statistics = normalisation.measured(env)
        if statistics is not None and hasattr(start, "with_statistics"):
            start = start.with_statistics(statistics)  # another model may still be using them
    elif kwargs:
        raise ValueError("policy_kwargs go with a policy given by name; leave them out")
    else:
        start = _given(policy, search)
        # An agent's own policy learnt from raw observations. Any other may have lost its
        # statistics, which `Source` refuses while the env still normalises.
        if start.fitted_on and normalisation.measured(env) is None:
            env = normalisation.adapted(env, start)
        source = Source(env, start, n_envs)
    if _has_masks(source):
        start = search.with_masks(start) if isinstance(search, PPOSearch) else masked(start)
    search.check(start)  # so that a start which is refused leaves the env as it was
    normalisation.adapted(env, start)
    return start, source


def check_masks(policy: Policy, source: Source) -> None:
    """Refuse to go on learning with a policy that would ignore the env's action masks."""
    if _has_masks(source) and not policy.needs_masks:
        raise ValueError(
            "the env has action_masks(), and this agent's policy was trained without them; start a "
            "new agent from it, such as SafePPO(agent.policy, env), which keeps to the masks"
        )


def _has_masks(source: Source) -> bool:
    env = source.env
    if not _spaces.choices(source.action_space):
        return False
    if isinstance(env, gym.Env):
        return env.has_wrapper_attr("action_masks")
    if wrappers.is_vec_env(env):
        return env.has_attr("action_masks")
    call = getattr(env.unwrapped, "call", None)
    return call is not None and call("has_wrapper_attr", "action_masks")[0]


def _given(policy: Any, search: Search) -> Policy:
    start = as_policy(policy).frozen()
    if start.deterministic and isinstance(search, PPOSearch) and is_sb3_model(policy):
        return from_sb3(policy, deterministic=False)  # PPO trains a model's own distribution
    return start


def _named(name: Any, source: Source, kwargs: dict[str, Any], search: Search, seed: int) -> Policy:
    """The domain's baseline if that is of the named class, and otherwise an uninformed policy."""
    env_spaces = (source.observation_space, source.action_space)
    if (own := search.new_policy(name, env_spaces, kwargs, seed)) is not None:
        return own
    if name not in (*NAMED, "baseline"):
        raise ValueError(
            f"unknown policy {name!r}; choose from baseline, {', '.join(NAMED)}, "
            "or pass search='sb3' for SB3's"
        )
    baseline = baseline_policy(source.env)
    kind = NAMED.get(name, type(baseline))
    if kind is type(baseline) and not kwargs:
        return baseline
    try:
        return kind(source.observation_space, source.action_space, **kwargs)
    except TypeError as error:
        raise ValueError(
            f"policy_kwargs do not fit {kind.__name__} ({error}); correct them"
        ) from error
