"""An agent's spec and its collections, in an env that may have no time limit."""

from safe_rl.agents.learning import holding
from safe_rl.agents.learning.settings import AgentSettings
from safe_rl.data import returns
from safe_rl.data.collect import open_ended
from safe_rl.data.collect.source import Source
from safe_rl.data.returns import ReturnSpec, SpecLike
from safe_rl.env_checks import limits

# An iteration is planned to fit into `max_test_bytes` by the length of earlier episodes. Its own
# may be longer, so unfinished episodes get this many times that room. The factor is arbitrary.
_ROOM_FOR_LONGER_EPISODES = 2


def spec_for(
    source: Source | None, spec: SpecLike | None, worst_return: float | None
) -> ReturnSpec:
    """Return the spec that `spec=` and `worst_return=` stand for, with or without a time limit."""
    if source is None:
        returns.check_goes_with_auto(spec, worst_return)
        if spec is None and worst_return is None:
            raise ValueError(
                "an agent without an env needs the limits of the return; pass "
                "spec=ReturnSpec(horizon, reward_range=(low, high)), or spec='auto'"
            )
        return returns.declared(spec) or returns.unmeasured(open_ended.HORIZON, worst_return)
    try:
        return source.spec(spec, worst_return)
    except limits.NoTimeLimit:
        return returns.unmeasured(open_ended.HORIZON, worst_return)


def ending_check(
    source: Source, spec: ReturnSpec, settings: AgentSettings
) -> open_ended.EndingCheck | None:
    """Return the check that episodes end, or None if a time limit or the spec ends them."""
    if not spec.automatic or spec.horizon != open_ended.HORIZON:
        return None
    try:
        limits.horizon(source.env)
    except limits.NoTimeLimit:
        planned_steps = holding.max_test_steps(settings, source.observation_space)
        return open_ended.EndingCheck(_ROOM_FOR_LONGER_EPISODES * planned_steps)
    return None
