"""From any policy to one that a search can move."""

from safe_rl import _spaces
from safe_rl.policies import masks
from safe_rl.policies.adjusted import AdjustedPolicy
from safe_rl.policies.base import Policy
from safe_rl.policies.mixture import Mixture, Shifted, components, merged, mix
from safe_rl.policies.parametric import Parametric


def searchable(policy: Policy, *, masked: bool = False) -> Parametric:
    """Return a policy that acts as `policy` does, and that a search can move.

    Args:
        masked: Whether the log has action masks. The result and its neighbours then keep to them.
    """
    if masked and _spaces.choices(policy.action_space):
        policy = masks.masked(policy)
    if type(policy) is masks.Masked:
        return masks.Masked(searchable(policy.original)).derived_from(policy)
    if type(policy) is Mixture:
        return _searchable_mixture(policy).derived_from(policy)
    if isinstance(policy, Parametric) and not policy.traits.is_custom:
        return policy
    return AdjustedPolicy(policy)


def _searchable_mixture(policy: Mixture) -> Parametric:
    parts = merged(list(components(policy)))
    if len(parts) == 1:
        only_part, _ = parts[0]
        return searchable(only_part)
    if any(isinstance(part, Parametric) for part, _ in parts):
        return Shifted(mix(parts), policy.observation_space, is_count=policy.traits.is_open_ended)
    # Shifting a deterministic component does nothing, but a correction of the whole mixture can
    # still choose among such components. The result is Parametric, so however often it is mixed and
    # moved again, this branch is taken only once.
    return AdjustedPolicy(mix(parts))
