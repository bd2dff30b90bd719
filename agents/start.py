"""An agent's starting policy."""

from typing import Any

from safe_rl.data.source import Source
from safe_rl.envs import baseline_policy
from safe_rl.policies import Policy
from safe_rl.policies.sb3 import as_policy
from safe_rl.search.base import Search
from safe_rl.search.imitation import NAMED


def starting_policy(
    policy: Any, env: Any, kwargs: dict[str, Any], n_envs: int | None, search: Search, seed: int
) -> tuple[Policy, Source]:
    """The policy and the env to run it in.

    A class's name gives the domain's baseline if that is of the class, and else an uninformed one.
    """
    named = isinstance(policy, str) and (policy == "baseline" or policy.endswith("Policy"))
    if not (named or isinstance(policy, type)):
        if kwargs:
            raise ValueError("policy_kwargs go with a policy given by name; leave them out")
        start = as_policy(policy).frozen()
        return start, Source(env, start, n_envs)
    source = Source(env, None, n_envs)
    both = (source.observation_space, source.action_space)
    if (own := search.new_policy(policy, both, kwargs, seed)) is not None:
        return own, source
    if policy not in (*NAMED, "baseline"):
        raise ValueError(
            f"unknown policy {policy!r}; choose from baseline, {', '.join(NAMED)}, "
            "or pass search='sb3' for SB3's"
        )
    baseline = baseline_policy(source.env)
    kind = NAMED.get(policy, type(baseline))
    if kind is type(baseline) and not kwargs:
        return baseline, source
    try:
        return kind(*both, **kwargs), source
    except TypeError as error:
        raise ValueError(
            f"policy_kwargs do not fit {kind.__name__} ({error}); correct them"
        ) from error
