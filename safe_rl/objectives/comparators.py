"""What a candidate is compared with: a number, a policy, or itself in another subgroup.

Against a number, a test bounds the candidate's own expected outcome. Against a policy, it bounds
the gain, which is the candidate's expected outcome less that policy's.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

from safe_rl import _checks
from safe_rl.data.returns import ReturnSpec
from safe_rl.data.subgroups import Group
from safe_rl.policies.base import Policy, PolicyLike
from safe_rl.policies.coercion import as_policy
from safe_rl.policies.rules import RulePolicy

INCUMBENT = "incumbent"  # how a user asks for a comparison with the behaviour policy
BEST_ACTION = "best_action"  # and for one with the best single action, which `improve` chooses


@dataclass(frozen=True)
class Column:
    """A `Column` stands for the policy whose action probabilities a log holds under some name.

    It goes where text would mean something else: as `rho_minus`, `at_least` or `at_most`.

    Args:
        name: The column with that policy's probability of each logged action. As for a candidate,
            `name_0`, `name_1` and so on may give its probability of every action.

    Examples:
        >>> import pandas as pd, safe_rl as srl
        >>> log = pd.DataFrame({"action": [0, 1] * 50, "action_prob": 0.5, "reward": [0, 1] * 50})
        >>> log = log.assign(old_prob=1 - log["action"], new_prob=log["action"])
        >>> data = srl.read_episodes(log, spec=srl.ReturnSpec(1, (0, 1)), action_labels=[0, 1])
        >>> srl.SafetyGate(srl.Column("old_prob")).test("new_prob", data).passed
        True
    """

    name: str

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise ValueError(f"Column takes the name of a log's column, and got {self.name!r:.60}")


@dataclass(frozen=True)
class NamedPolicy:
    """A `NamedPolicy` is what a stored decision keeps of the policy that it compared with."""

    fingerprint: str
    name: str


LimitLike: TypeAlias = float | str | Column | PolicyLike
"""A number, "incumbent", "best_action", a `Column`, or a policy in any form."""

Limit: TypeAlias = float | str | Column | Policy | NamedPolicy


class Comparator:
    """A `Comparator` is the other side of a constraint, which the candidate has to match.

    Attributes:
        is_policy: Whether the other side is a policy, so that bounds concern a gain.
        is_logger: Whether that policy is the one that logged the episodes.
        is_difference: Whether bounds concern a difference of two means, as a gain is.
    """

    is_policy: ClassVar[bool] = False
    is_logger: ClassVar[bool] = False
    is_difference: ClassVar[bool] = True

    @property
    def least(self) -> float:
        """The least value of what is bounded, in normalised units. The greatest is 1."""
        return -1.0 if self.is_difference else 0.0

    def origin(self, spec: ReturnSpec) -> float:
        """Return the value, in the user's units, that 0 stands for in normalised units."""
        return 0.0 if self.is_difference else spec.low

    def threshold(self, limit: Any, *, margin: float, direction: int) -> float:
        """Return the number that a bound must reach or stay within, in the user's units.

        Args:
            limit: The constraint's `at_least` or `at_most`.
            margin: How much worse than a policy the candidate may be.
            direction: 1 for `at_least`, and −1 for `at_most`.
        """
        if self.is_policy:
            return 0.0 - direction * margin  # subtracting from 0.0 avoids a result of −0.0
        return float(limit)

    @property
    def name(self) -> str:
        """How messages name the policy on the other side, if there is one."""
        return ""

    def describe(self, limit: Any) -> str:
        """Return a constraint's `at_least` or `at_most` in words."""
        return f"that of {self.name}" if self.is_policy else f"{limit:g}"


@dataclass(frozen=True)
class FixedLimit(Comparator):
    """A `FixedLimit` compares the candidate with the number that the constraint gives."""

    is_difference = False


@dataclass(frozen=True)
class BehaviorPolicy(Comparator):
    """A `BehaviorPolicy` compares the candidate with the policy that logged the episodes."""

    is_policy = True
    is_logger = True

    @property
    def name(self) -> str:
        return "the incumbent"

    def describe(self, limit: Any) -> str:
        return "the incumbent's"


@dataclass(frozen=True)
class OtherPolicy(Comparator):
    """An `OtherPolicy` compares the candidate with a policy that need never have run.

    Attributes:
        given: That policy, or what stands for it.
    """

    given: Policy | Column | NamedPolicy | str

    is_policy = True

    @property
    def policy(self) -> Policy | str:
        """What to score on a log: a policy, or the name of a column of its probabilities."""
        if isinstance(self.given, Policy):
            return self.given
        if isinstance(self.given, Column):
            return self.given.name
        if isinstance(self.given, NamedPolicy):
            raise ValueError(f"{self.name} was stored by name alone; pass the policy itself again")
        raise ValueError(
            f"{BEST_ACTION!r} is chosen on training episodes, so only improve takes it; to test "
            "against an action that you chose beforehand, pass RulePolicy.always(action, actions)"
        )

    @property
    def name(self) -> str:
        given = self.given
        if isinstance(given, Column):
            return f"the column {given.name!r}"
        if isinstance(given, NamedPolicy):
            return given.name
        if isinstance(given, RulePolicy) and given.only_action is not None:
            return str(given)
        return f"policy {given.fingerprint}" if isinstance(given, Policy) else "the best action"


@dataclass(frozen=True)
class OtherSubgroup(Comparator):
    """An `OtherSubgroup` subtracts the candidate's own mean in a second subgroup, to give a gap."""

    group: Group


FIXED_LIMIT = FixedLimit()
BEHAVIOR_POLICY = BehaviorPolicy()


def comparator_for(limit: object) -> Comparator:
    """Return the comparator that a checked `rho_minus`, `at_least` or `at_most` asks for."""
    if limit == INCUMBENT:
        return BEHAVIOR_POLICY
    if isinstance(limit, Policy | Column | NamedPolicy):
        return OtherPolicy(limit)
    return OtherPolicy(BEST_ACTION) if limit == BEST_ACTION else FIXED_LIMIT


def policies_among(comparators: Iterable[Comparator]) -> list[Policy]:
    """Return the `Policy` objects that some comparators hold."""
    others = (each.given for each in comparators if isinstance(each, OtherPolicy))
    return [given for given in others if isinstance(given, Policy)]


def checked_limit(name: str, limit: Any) -> Limit:
    """Return a user's limit, or one that `limit_to_state` gave, as a `Limit`."""
    if isinstance(limit, str):
        if limit not in (INCUMBENT, BEST_ACTION):
            raise ValueError(
                f"{name} is {limit!r}; pass a number or 'incumbent', or on a log 'best_action', "
                "Column(name), or a policy such as RulePolicy.always(action, actions)"
            )
        return limit
    if isinstance(limit, Column | NamedPolicy):
        return limit
    if isinstance(limit, Mapping) and limit.keys() == {"column"}:
        return Column(limit["column"])
    if isinstance(limit, Mapping) and limit.keys() == {"fingerprint", "name"}:
        return NamedPolicy(**limit)
    if isinstance(limit, Policy | os.PathLike) or hasattr(limit, "policy"):
        return as_policy(limit).frozen()
    return _checks.finite(name, limit)


def limit_to_state(limit: Any) -> Any:
    """Return a limit as plain values for JSON. Of a policy they hold only its name."""
    if isinstance(limit, Column):
        return {"column": limit.name}
    if isinstance(limit, Policy | NamedPolicy):
        return {"fingerprint": limit.fingerprint, "name": OtherPolicy(limit).name}
    return limit
