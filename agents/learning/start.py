"""An agent's starting policy."""

import functools
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from safe_rl import _checks, _spaces
from safe_rl._cells import Rows
from safe_rl.agents.learning import normalisation
from safe_rl.data.collect.source import Source
from safe_rl.env_checks import wrappers
from safe_rl.envs import baseline_policy
from safe_rl.policies import Policy
from safe_rl.policies.untrained import untrained_policy
from safe_rl.search.base import Search
from safe_rl.search.imitation import NAMED


def starting_policy(
    policy: Any,
    env: Any,
    search: Search,
    *,
    policy_kwargs: dict[str, Any],
    n_envs: int | None,
    seed: int,
) -> tuple[Policy, Source]:
    """Return the policy that an agent starts from, and the source of its episodes.

    The policy keeps to the env's action masks, and the env's VecNormalize is set to suit it.
    """
    if _is_named(policy, policy_kwargs):
        source = Source(env, None, n_envs)
        both_spaces = (source.observation_space, source.action_space)
        baseline = functools.partial(baseline_policy, source.env)
        start = _named(policy, both_spaces, baseline, policy_kwargs, search, seed)
        statistics = normalisation.measured(env)
        if statistics is not None and hasattr(start, "with_statistics"):
            start = start.with_statistics(statistics)  # another model may still be using them
    else:
        start = search.adopt(policy)
        # An agent's own policy learnt from raw observations. Any other may have lost its
        # statistics, which `Source` refuses while the env still normalises.
        if start.fitted_on and normalisation.measured(env) is None:
            env = normalisation.adapted(env, start)
        source = Source(env, start, n_envs)
    if _has_masks(source):
        start = search.with_masks(start)
    search.check(start)  # first, so that a start which is refused leaves the env as it was
    normalisation.adapted(env, start)
    return start, source


def start_without_env(
    policy: Any,
    search: Search,
    *,
    spaces: Any,
    action_masks: bool,
    policy_kwargs: dict[str, Any],
    seed: int,
) -> Policy:
    """Return the policy that an agent starts from, when its episodes will come from outside."""
    is_pair = isinstance(spaces, tuple | list) and len(spaces) == 2
    are_spaces = is_pair and all(isinstance(space, gym.Space) for space in spaces)
    is_named = _is_named(policy, policy_kwargs)
    if not are_spaces and (is_named or spaces is not None):
        raise ValueError(
            f"spaces is {spaces!r:.80}; an agent without an env needs "
            "spaces=(observation_space, action_space), or a policy to start from"
        )
    if is_named:
        baseline = functools.partial(untrained_policy, *spaces)
        start = _named(policy, spaces, baseline, policy_kwargs, search, seed)
    else:
        start = search.adopt(policy)
    if are_spaces:
        start.check_spaces(*spaces)
    if start.deterministic:
        raise ValueError(
            "a deterministic policy shows nothing of the other actions; start from "
            "safe_rl.policies.exploring(policy, share)"
        )
    if start.observation_space == Rows() and start.action_labels is None:
        raise ValueError("the agent must know the actions; pass labels= to from_function")
    if _checks.flag("action_masks", action_masks):
        start = search.with_masks(start)
    search.check(start)
    return start


def _is_named(policy: Any, policy_kwargs: dict[str, Any]) -> bool:
    """Return whether the user has named a class of policy. Only that takes `policy_kwargs`."""
    is_name = isinstance(policy, str) and (policy == "baseline" or policy.endswith("Policy"))
    if is_name or isinstance(policy, type):
        return True
    if policy_kwargs:
        raise ValueError("policy_kwargs go with a policy given by name; leave them out")
    return False


def check_masks(policy: Policy, source: Source) -> None:
    """Refuse to go on learning with a policy that would ignore the env's action masks."""
    if _has_masks(source) and not policy.needs_masks:
        raise ValueError(
            "the env has action_masks(), and this agent's policy was trained without them; start a "
            "new agent from it, such as SafePPO(agent.policy, env), which keeps to the masks"
        )


def _has_masks(source: Source) -> bool:
    """Return whether the env has discrete actions and an `action_masks` method."""
    env = source.env
    if not _spaces.choices(source.action_space):
        return False
    if isinstance(env, gym.Env):
        return env.has_wrapper_attr("action_masks")
    if wrappers.is_vec_env(env):
        return env.has_attr("action_masks")
    call = getattr(env.unwrapped, "call", None)  # a Gymnasium vector env that is made of copies
    return call is not None and call("has_wrapper_attr", "action_masks")[0]


def _named(
    name: Any,
    spaces: tuple[gym.Space, gym.Space],
    new_baseline: Callable[[], Policy],
    kwargs: dict[str, Any],
    search: Search,
    seed: int,
) -> Policy:
    """Return a policy of the named class: the search's own, the env's baseline, or a new one."""
    own = search.new_policy(name, *spaces, kwargs, seed)
    if own is not None:
        return own
    if name not in (*NAMED, "baseline"):
        raise ValueError(
            f"unknown policy {name!r}; choose from baseline, {', '.join(NAMED)}, "
            "or pass search='sb3' for SB3's"
        )
    baseline = new_baseline()
    kind = NAMED.get(name, type(baseline))
    if kind is type(baseline) and not kwargs:
        return baseline
    try:
        return kind(*spaces, **kwargs)
    except TypeError as error:
        raise ValueError(
            f"policy_kwargs do not fit {kind.__name__} ({error}); correct them"
        ) from error
