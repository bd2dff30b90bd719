"""From any policy to one that a search can move."""

from safe_rl import _spaces
from safe_rl.policies import masks
from safe_rl.policies.adjusted import AdjustedPolicy
from safe_rl.policies.base import Policy
from safe_rl.policies.layered import Parametric
from safe_rl.policies.mixture import Mixture, Shifted, components, merged, mix


def searchable(policy: Policy, *, masked: bool = False) -> Parametric:
    """A policy that acts like `policy` and that a search can move.

    Args:
        masked: Whether the log has action masks, which it and its neighbours must then keep to.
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
        return searchable(parts[0][0])
    if any(isinstance(part, Parametric) for part, _ in parts):
        return Shifted(mix(parts), policy.observation_space, policy.traits.is_open_ended)
    # A correction of the whole can also choose among components that are deterministic. The result
    # is Parametric, so this happens once however often it is mixed and moved again.
    return AdjustedPolicy(mix(parts))
