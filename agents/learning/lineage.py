"""The policies that led to the one an agent runs, which are those that it can go back to."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from safe_rl.gate import Decision
from safe_rl.gate.floors import Tally
from safe_rl.policies import Policy

# Every network costs time in each checkpoint, so only the latest ones all stay: a dozen small
# ones, or about four for images.
_LATEST_NETWORKS = 12
_LATEST_BYTES = 32_000_000


@dataclass(frozen=True)
class Tenure:
    """A `Tenure` holds a policy, and what is known of its time as the running policy.

    Attributes:
        depth: How many deployments led to it. The starting policy has 0.
        floor: The return that its test certified, if any. Against "incumbent", this is its
            predecessor's level (mean less two standard errors) less the margin.
        test_size: How many episodes that test had.
        within_limits: Whether it passed every constraint, and has not been seen to break one.
        returns: The returns of its own episodes, since it last began to run or the env changed.
        broke_range: Whether one of those returns fell below the measured range.
    """

    policy: Policy
    depth: int = 0
    floor: float | None = None
    test_size: int = 0
    within_limits: bool = False
    returns: Tally = dataclasses.field(default_factory=Tally)
    broke_range: bool = False

    @property
    def is_recovering(self) -> bool:
        """Whether the policy was deployed by a test, but is not known to meet every limit."""
        return self.depth > 0 and not self.within_limits

    def afresh(self) -> "Tenure":
        """Return the same tenure with none of the policy's own episodes counted."""
        return dataclasses.replace(self, returns=Tally(), broke_range=False)

    def to_state(self) -> dict[str, Any]:
        """Return the stored form, which names the policy by its fingerprint."""
        state = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        state["policy"] = self.policy.fingerprint
        state["returns"] = dataclasses.asdict(self.returns)
        return state

    @classmethod
    def from_state(cls, state: dict[str, Any], policies: Mapping[str, Policy]) -> "Tenure":
        """Rebuild a tenure from what `to_state` gave."""
        fields = dict(state)
        fields["policy"] = policies[state["policy"]]
        fields["returns"] = Tally(**state["returns"])
        return cls(**fields)


Lineage: TypeAlias = tuple[Tenure, ...]
"""Tenures from the starting policy's to the running policy's."""


def extended(lineage: Lineage, policy: Policy, decision: Decision) -> Lineage:
    """Return the lineage once a decision has deployed a policy."""
    predecessor = lineage[-1]
    floor: float | None = decision.threshold
    if decision.certifies_nothing:
        floor = None
    elif decision.bound.relative:
        is_measured = predecessor.returns.count >= 2
        floor = predecessor.returns.level + decision.threshold if is_measured else None
    newest = Tenure(
        policy=policy,
        depth=predecessor.depth + 1,
        floor=floor,
        test_size=decision.bound.episodes,
        within_limits=decision.passed,
    )
    return (*(tenure for tenure in lineage if _stays(tenure, newest.depth)), newest)


def network_bytes(policy: Policy) -> int:
    """Return the size of a policy's SB3 network, or 0 if it is not one."""
    weights = getattr(getattr(policy, "blueprint", None), "weights", {})
    return sum(array.nbytes for array in weights.values())


def _stays(tenure: Tenure, newest_depth: int) -> bool:
    """Return whether a tenure stays in the lineage.

    Every policy that is not an SB3 network stays, and so do the latest networks. Of the older
    networks, the start stays and one for each doubling of the age.
    """
    age = newest_depth - tenure.depth
    size = network_bytes(tenure.policy)
    if size == 0 or (age < _LATEST_NETWORKS and age * size < _LATEST_BYTES):
        return True
    spacing = 2 ** (age.bit_length() - 1)  # the greatest power of 2 that is at most the age
    return tenure.depth % spacing == 0
