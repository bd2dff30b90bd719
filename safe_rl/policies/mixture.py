"""The mixed policy of the thesis's §5.4.2, and how to keep it small as it is mixed again."""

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
from safe_rl.policies.distributions import Distribution, Movable, Tied, blend, tied
from safe_rl.policies.linear import LinearPolicy
from safe_rl.policies.tabular import TabularPolicy
from safe_rl.policies.view import View

Shares = list[tuple[Policy, float]]
MOST_COMPONENTS = 4  # on each side of a mixture that `towards` builds
_NEGLIGIBLE = 1e-12


class Mixture(Policy):
    """At each step, follow `other` with probability `weight`, and `base` otherwise.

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
        host, guest = (other, base) if _strictness(other) > _strictness(base) else (base, other)
        super().__init__(host.observation_space, base.action_space)
        guest.check_spaces(host.observation_space, host.action_space)
        self.base, self.other = base.frozen(), other.frozen()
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


def _strictness(policy: Policy) -> float:
    """An open-ended policy fits into a declared space, or into a larger open-ended one."""
    space = policy.observation_space
    return (
        int(space.n)
        if policy.traits.is_open_ended and isinstance(space, spaces.Discrete)
        else np.inf
    )


class Shifted(AdjustedPolicy):
    """A policy with one linear correction added to each of its components alike.

    It is itself a flat mixture of corrected components, and corrections of those add up. So
    moving and mixing in turn never nest one mixture inside another.
    """

    _reads_hidden = False

    def __init__(
        self,
        original: Policy,
        space: spaces.Space,
        is_count: bool,
        layers: network.Layers | None = None,
    ) -> None:
        Policy.__init__(self, space, original.action_space)
        self._hold(original, layers, is_count)

    def _base(self, view: View) -> Movable:
        def apart(policy: Policy) -> Movable:
            if type(policy) is Mixture:
                return Tied(apart(policy.base), apart(policy.other), policy.weight)
            return tied(policy.at(view))

        return apart(self.original)

    def applied_to(self, part: Any) -> Policy:
        """One component with this correction."""
        adds_up = type(part) is Shifted or type(part) is LinearPolicy
        if adds_up and digest(part.features.terms) == digest(self.features.terms):
            return part.moved(self.layers[0].ravel()).derived_from(self)
        shifted = Shifted(part, self.observation_space, self._is_count, self.layers)
        return shifted.derived_from(self)

    def _state(self) -> dict[str, Any]:
        space = _spaces.to_state(self.observation_space)
        return super()._state() | {"space": space, "is_count": self._is_count}

    def _fingerprinted(self) -> Any:
        return [super()._fingerprinted(), self.features.terms]

    @classmethod
    def rebuild(cls, state: dict[str, Any], custom_objects: CustomObjects) -> Policy:
        space = _spaces.from_state(state["space"])
        return cls(state["original"], space, state["is_count"], state["layers"])


def towards(incumbent: Policy, candidate: Policy, weight: float) -> Mixture:
    """`Mixture(incumbent, candidate, weight)`, at a size that further steps do not raise.

    A side that has more than `MOST_COMPONENTS` is flattened, its equal components are merged, and
    its tables become one. That changes no probability. If too many are left, the share of a small
    one goes to one that acts much like it. That does, so the result is what must be tested.
    """
    return Mixture(_bounded(incumbent), _bounded(candidate), weight)


def _bounded(policy: Policy) -> Policy:
    found = list(components(policy))
    if len(found) <= MOST_COMPONENTS:
        return policy
    return mix(_reduced(merged(found))).derived_from(policy)


def components(policy: Policy, share: float = 1.0) -> Iterator[tuple[Policy, float]]:
    """The policies that `policy` chooses among, with their shares. Some may be equal."""
    if type(policy) is Mixture:
        yield from components(policy.base, share * (1 - policy.weight))
        yield from components(policy.other, share * policy.weight)
    elif type(policy) is Shifted and type(policy.original) is Mixture:
        yield from ((policy.applied_to(p), s) for p, s in components(policy.original, share))
    else:
        yield policy, share


def merged(parts: Shares) -> Shares:
    """The same mixture with each policy once, and with one table in place of several."""
    groups: dict[Any, Shares] = {}
    for policy, share in parts:
        if share > _NEGLIGIBLE:
            table = type(policy) is TabularPolicy and (
                policy.layers[0].shape,
                policy.traits.is_open_ended,
            )
            groups.setdefault(table or policy.fingerprint, []).append((policy, share))
    return [(_one(group), sum(share for _, share in group)) for group in groups.values()]


def _one(group: Shares) -> Policy:
    policy = group[0][0]
    if len(group) > 1 and type(policy) is TabularPolicy:
        tables = [p.layers[0] + np.log(s) for p, s in group if isinstance(p, TabularPolicy)]
        policy = policy.with_logits(np.logaddexp.reduce(tables))
    return policy.fitted(tuple(block for part, _ in group for block in part.fitted_on))


def _reduced(parts: Shares) -> Shares:
    """Hand over one share at a time: the one whose move changes the probabilities least."""
    probes = np.maximum([policy.probe() for policy, _ in parts], -1e300)
    distances = np.tanh(np.abs(probes[:, None] - probes) / 2).mean(axis=2)  # |p − q| / (p + q)
    shares = dict(enumerate(share for _, share in parts))
    while len(shares) > MOST_COMPONENTS:
        pairs = itertools.permutations(shares, 2)
        giver, taker = min(pairs, key=lambda pair: shares[pair[0]] * (distances[pair] + 1e-6))
        shares[taker] += shares.pop(giver)
    return [(parts[index][0], share) for index, share in shares.items()]


def mix(parts: Shares) -> Policy:
    """The mixture of policies in these proportions."""
    if len(parts) == 1:
        return parts[0][0]
    halves = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    first, second = (sum(share for _, share in half) for half in halves)
    return Mixture(mix(halves[0]), mix(halves[1]), second / (first + second))
