"""The mixed policy of the thesis's §5.4.2, and how to keep it small as it is mixed again.

An agent mixes each candidate into its running policy, so mixtures nest. The *components* are the
policies at the leaves of that tree, and a component's *share* is its chance of being followed.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from safe_rl import _checks, _spaces
from safe_rl._types import CustomObjects
from safe_rl.policies import network
from safe_rl.policies.adjusted import AdjustedPolicy
from safe_rl.policies.base import Policy, digest
from safe_rl.policies.blends import FINITE_LOG_ZERO, TiedBlend, blend, tied
from safe_rl.policies.distributions import Distribution, Movable
from safe_rl.policies.linear import LinearPolicy
from safe_rl.policies.tabular import TabularPolicy
from safe_rl.policies.view import View

Shares = list[tuple[Policy, float]]

# On each side of a mixture that `towards` builds. The number is arbitrary: more components keep the
# side closer to what it was, and each one costs a forward pass at every step.
MOST_COMPONENTS = 4
_NEGLIGIBLE_SHARE = 1e-12  # no test could notice that such a component was dropped
_LEAST_DISTANCE = 1e-6  # among components that act alike, this lets the smallest share go first


class Mixture(Policy):
    """A `Mixture` follows `other` with probability `weight` at each step, and otherwise `base`.

    Args:
        base: A policy.
        other: A policy for the same observations and actions.
        weight: The share of `other`, in [0, 1].

    Examples:
        >>> import numpy as np, safe_rl as srl
        >>> left, right = (srl.TabularPolicy.from_probs([row]) for row in ([1, 0], [0, 1]))
        >>> np.exp(srl.Mixture(left, right, weight=0.25).log_prob([0, 0], [0, 1])).tolist()
        [0.75, 0.25]
    """

    def __init__(self, base: Policy, other: Policy, weight: float = 0.5) -> None:
        if not (isinstance(base, Policy) and isinstance(other, Policy)):
            raise ValueError("Mixture takes two policies; convert SB3 models with from_sb3")
        # The mixture takes the observation space of one side, and the other side must fit it.
        if _observation_rank(other) > _observation_rank(base):
            leading = other
            fitting = base
        else:
            leading = base
            fitting = other
        super().__init__(leading.observation_space, base.action_space)
        fitting.check_spaces(leading.observation_space, leading.action_space)
        self.base = base.frozen()
        self.other = other.frozen()
        self.weight = _checks.fraction("weight", weight, closed=True)
        self._inherit_from(base, other)

    def at(self, view: View) -> Distribution:
        return blend(self.base.at(view), self.other.at(view), self.weight)

    def _state(self) -> dict[str, Any]:
        return {"parts": [self.base.to_state(), self.other.to_state()], "weight": self.weight}

    def _fingerprinted(self) -> Any:
        return [self.base.fingerprint, self.other.fingerprint, self.weight]

    @classmethod
    def rebuild(cls, state: dict[str, Any], custom_objects: CustomObjects) -> Policy:
        base, other = state["parts"]
        return cls(base, other, state["weight"])


def _observation_rank(policy: Policy) -> float:
    """Return a number that is greater for the policy whose observation space a mixture takes.

    A declared space comes first, and then the larger of two spaces that were read off logs.
    """
    space = policy.observation_space
    if policy.traits.is_open_ended and isinstance(space, spaces.Discrete):
        return int(space.n)
    return np.inf


class Shifted(AdjustedPolicy):
    """A `Shifted` policy adds one linear correction to each component of a mixture alike.

    So it equals a flat mixture of corrected components, and corrections of those add up. Moving and
    mixing in turn therefore never nest one mixture inside another.

    Args:
        original: A mixture, or one component of a mixture.
        space: The whole mixture's observation space, which defines the correction's features.
        is_count: Whether those features treat the observation as a count.
        layers: As in `AdjustedPolicy`.
    """

    _reads_hidden_layer = False  # the components must all read the same features

    def __init__(
        self,
        original: Policy,
        space: spaces.Space,
        is_count: bool,
        layers: network.Layers | None = None,
    ) -> None:
        Policy.__init__(self, space, original.action_space)
        self._set_up(original, layers, is_count=is_count)

    def _base(self, view: View) -> Movable:
        return _tied_components(self.original, view)

    def applied_to(self, component: Any) -> Policy:
        """Return one component of the mixture, with this policy's correction."""
        is_linear = type(component) is Shifted or type(component) is LinearPolicy
        if is_linear and digest(component.features.definition) == digest(self.features.definition):
            # The component reads the same features, so the correction adds to its own weights.
            return component.moved(self.layers[0].ravel()).derived_from(self)
        shifted = Shifted(component, self.observation_space, self._is_count, self.layers)
        return shifted.derived_from(self)

    def _state(self) -> dict[str, Any]:
        space = _spaces.to_state(self.observation_space)
        return super()._state() | {"space": space, "is_count": self._is_count}

    def _fingerprinted(self) -> Any:
        return [super()._fingerprinted(), self.features.definition]

    @classmethod
    def rebuild(cls, state: dict[str, Any], custom_objects: CustomObjects) -> Policy:
        space = _spaces.from_state(state["space"])
        return cls(state["original"], space, state["is_count"], state["layers"])


def _tied_components(policy: Policy, view: View) -> Movable:
    """Return a policy's distribution, in a form that shifts each component before it mixes them."""
    if type(policy) is Mixture:
        base = _tied_components(policy.base, view)
        other = _tied_components(policy.other, view)
        return TiedBlend(base, other, policy.weight)
    return tied(policy.at(view))


def towards(incumbent: Policy, candidate: Policy, weight: float) -> Mixture:
    """Return `Mixture(incumbent, candidate, weight)`, at a size that further steps do not raise.

    A side with more than `MOST_COMPONENTS` is flattened, its equal components are merged, and its
    tables become one. None of that changes a probability. If too many components are left, a small
    one gives its share to one that acts much like it. That does change probabilities, so the policy
    to test is the one that this function returns.
    """
    return Mixture(_with_few_components(incumbent), _with_few_components(candidate), weight)


def _with_few_components(policy: Policy) -> Policy:
    parts = list(components(policy))
    if len(parts) <= MOST_COMPONENTS:
        return policy
    return mix(_reduced(merged(parts))).derived_from(policy)


def components(policy: Policy, share: float = 1.0) -> Iterator[tuple[Policy, float]]:
    """Yield the policies that `policy` chooses among, with their shares. Some may be equal."""
    if type(policy) is Mixture:
        yield from components(policy.base, share * (1 - policy.weight))
        yield from components(policy.other, share * policy.weight)
    elif type(policy) is Shifted and type(policy.original) is Mixture:
        for part, part_share in components(policy.original, share):
            yield policy.applied_to(part), part_share
    else:
        yield policy, share


def merged(parts: Shares) -> Shares:
    """Return the same mixture with each policy once, and with one table in place of several."""
    groups: dict[Any, Shares] = {}
    for policy, share in parts:
        if share > _NEGLIGIBLE_SHARE:
            groups.setdefault(_merging_key(policy), []).append((policy, share))
    return [(_as_one_policy(group), _total_share(group)) for group in groups.values()]


def _merging_key(policy: Policy) -> Any:
    """Return a value that is equal for the policies that can become one."""
    if type(policy) is TabularPolicy:
        return policy.layers[0].shape, policy.traits.is_open_ended
    return policy.fingerprint


def _as_one_policy(group: Shares) -> Policy:
    """Return the mixture of equal policies, or of tables, marked with the episodes of them all."""
    policy, _ = group[0]
    if len(group) > 1 and type(policy) is TabularPolicy:
        weighted_tables = [
            table.layers[0] + np.log(share)
            for table, share in group
            if isinstance(table, TabularPolicy)
        ]
        policy = policy.with_logits(np.logaddexp.reduce(weighted_tables))
    return policy.fitted(tuple(block for part, _ in group for block in part.fitted_on))


def _reduced(parts: Shares) -> Shares:
    """Return at most `MOST_COMPONENTS` of the parts, which take over the shares of the others.

    One share moves at a time: the one whose move changes the probabilities on the probe least.
    """
    probes = np.maximum([policy.probe() for policy, _ in parts], FINITE_LOG_ZERO)
    # tanh(|log p − log q| / 2) is |p − q| / (p + q).
    distances = np.tanh(np.abs(probes[:, None] - probes) / 2).mean(axis=2)
    shares = {index: share for index, (_, share) in enumerate(parts)}

    def cost(move: tuple[int, ...]) -> float:
        giver, taker = move
        return shares[giver] * (distances[giver, taker] + _LEAST_DISTANCE)

    while len(shares) > MOST_COMPONENTS:
        giver, taker = min(itertools.permutations(shares, 2), key=cost)
        shares[taker] += shares.pop(giver)
    return [(parts[index][0], share) for index, share in shares.items()]


def mix(parts: Shares) -> Policy:
    """Return the mixture of policies in these proportions, as a balanced tree of `Mixture`s."""
    if len(parts) == 1:
        return parts[0][0]
    first = parts[: len(parts) // 2]
    second = parts[len(parts) // 2 :]
    weight = _total_share(second) / (_total_share(first) + _total_share(second))
    return Mixture(mix(first), mix(second), weight)


def _total_share(parts: Shares) -> float:
    return sum(share for _, share in parts)
