"""The mixed policy of the thesis's §5.4.2."""

from typing import Any

from safe_rl import _checks
from safe_rl.policies import storage
from safe_rl.policies.base import Policy
from safe_rl.policies.distributions import Distribution, blend
from safe_rl.policies.view import View


class Mixture(Policy):
    """At each step, follow `other` with probability `weight`, and `base` otherwise."""

    def __init__(self, base: Policy, other: Policy, weight: float = 0.5) -> None:
        if not (isinstance(base, Policy) and isinstance(other, Policy)):
            raise ValueError("Mixture takes two policies; convert SB3 models with from_sb3")
        super().__init__(base.observation_space, base.action_space)
        other.check_spaces(base.observation_space, base.action_space)
        self.base, self.other = base.frozen(), other.frozen()
        self.weight = _checks.fraction("weight", weight, closed=True)
        self._built_from(base, other)

    def at(self, view: View) -> Distribution:
        return blend(self.base.at(view), self.other.at(view), self.weight)

    def _state(self) -> dict[str, Any]:
        return {"parts": [self.base.to_state(), self.other.to_state()], "weight": self.weight}

    def _essence(self) -> Any:
        return [self.base.fingerprint, self.other.fingerprint, self.weight]

    @classmethod
    def _from_state(cls, state: dict[str, Any], custom_objects: dict[str, Any]) -> Policy:
        base, other = (storage.from_state(part, custom_objects) for part in state["parts"])
        return cls(base, other, state["weight"])
