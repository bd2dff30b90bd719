"""An agent's starting policy."""

from typing import Any

from safe_rl.data.source import Source
from safe_rl.envs import baseline_policy
from safe_rl.policies import Policy
from safe_rl.policies.sb3 import as_policy
from safe_rl.search.imitation import NAMED


def starting_policy(
    policy: Any, env: Any, kwargs: dict[str, Any], n_envs: int | None
) -> tuple[Policy, Source]:
    """The policy and the env to run it in.

    A class's name gives the domain's baseline if that is of the class, and else an uninformed one.
    """
    if not isinstance(policy, str) or policy not in (*NAMED, "baseline"):
        if isinstance(policy, str) and policy.endswith("Policy"):
            raise ValueError(f"unknown policy {policy!r}; choose from baseline, {', '.join(NAMED)}")
        if kwargs:
            raise ValueError("policy_kwargs go with a policy given by name; leave them out")
        start = as_policy(policy).frozen()
        return start, Source(env, start, n_envs)
    source = Source(env, None, n_envs)
    baseline = baseline_policy(source.env)
    kind = NAMED.get(policy, type(baseline))
    if kind is type(baseline) and not kwargs:
        return baseline, source
    try:
        return kind(source.observation_space, source.action_space, **kwargs), source
    except TypeError as error:
        raise ValueError(
            f"policy_kwargs do not fit {kind.__name__} ({error}); correct them"
        ) from error
