"""The Policy base class: an actor that cannot change, with a fingerprint and a stored form."""

import copy
import hashlib
import importlib
import json
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeAlias

import numpy as np

from safe_rl import _cells, _spaces, _trees, identity
from safe_rl._types import CustomObjects, PathLike, SB3Model
from safe_rl.policies import point, probes
from safe_rl.policies.acting import Actor
from safe_rl.policies.acting import Step as Step
from safe_rl.policies.probes import probe_inputs as probe_inputs
from safe_rl.storage import archive

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm

_MARKS = ("fitted_on", "env_recipe")


class Policy(Actor):
    """An immutable distribution over actions. To write your own, define `distribution`.

    Args:
        observation_space: Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of them.
        action_space: Discrete, MultiDiscrete, MultiBinary or a real-valued Box.

    Attributes:
        memory: How many of the latest observations it reads.
        needs_masks: Whether it must be told which actions are allowed.
        deterministic: Whether it is known always to take one action in a given situation.
        action_labels: What `act` gives for each action, if not its number.
        fitted_on: The episodes that it is known to depend on, which a gate will not test it on.
        env_recipe: For a policy from an rl-zoo run, how that run built its env.

    Examples:
        >>> import numpy as np, safe_rl as srl
        >>> from gymnasium import spaces
        >>> class Lean(srl.Policy):
        ...     def distribution(self, observations):
        ...         right = np.where(observations[:, 0] > 0, 0.9, 0.1)
        ...         return srl.policies.Categorical(probs=np.stack([1 - right, right], axis=1))
        >>> step = Lean(spaces.Box(-1, 1, (1,)), spaces.Discrete(2)).act([0.5], rng=0)
        >>> step.action, round(step.log_prob, 3)
        (1, -0.105)
    """

    fitted_on: identity.Ledger = ()
    env_recipe: dict[str, Any] | None = None
    _lacks_statistics: bool = False  # holds an SB3 network, but no VecNormalize statistics

    def _built_from(self, *parts: "Policy") -> None:
        if any(part._is_a_point for part in parts):
            raise ValueError(point.REFUSAL)
        if len({part.action_labels for part in parts}) > 1:
            raise ValueError("these policies differ in their action labels or in their order")
        if parts[0].action_labels is not None:
            vars(self)["action_labels"] = parts[0].action_labels
        networks = {n.fingerprint: n for part in parts for n in part._recurrent}
        self._recurrent = tuple(networks.values())
        self.memory = max(part.memory for part in parts)
        self.needs_masks = any(part.needs_masks for part in parts)
        self.fitted_on = identity.merge(*(part.fitted_on for part in parts))
        self.env_recipe = next((part.env_recipe for part in parts if part.env_recipe), None)
        self._lacks_statistics = any(part._lacks_statistics for part in parts)
        if all(part._open_ended for part in parts):
            self._open_ended = True

    def frozen(self) -> Self:
        """A policy that nobody else can change: this one, or a deep copy of a user's class."""
        return (
            copy.deepcopy(self, {id(self.fitted_on): self.fitted_on}) if self._is_custom else self
        )

    def fitted(self, ledger: identity.Ledger) -> Self:
        """The same policy, marked as depending on more episodes.

        Args:
            ledger: Blocks of their identities, such as `(episodes.identities,)`.
        """
        marked = copy.copy(self)
        vars(marked)["fitted_on"] = identity.merge(self.fitted_on, ledger)
        return marked

    def _standing_for(self, other: "Policy") -> Self:
        """The same policy, with the marks of the one that it was derived from."""
        marked = self.fitted(other.fitted_on)
        vars(marked)["env_recipe"] = other.env_recipe or self.env_recipe
        return marked

    @property
    def _is_custom(self) -> bool:
        return not type(self).__module__.startswith("safe_rl.")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) and not name.startswith("_") and not self._is_custom:
            raise AttributeError(f"a policy is immutable; build a new one to change its {name}")
        super().__setattr__(name, value)

    @property
    def fingerprint(self) -> str:
        """16 hex digits that change whenever the distribution over actions does."""
        if self._is_custom:  # nothing stops it from being changed, so it is probed each time
            import joblib

            held = [
                v
                for k, v in vars(self).items()
                if isinstance(v, list | tuple | dict) and k not in _MARKS
            ]
            return digest([self._custom_state(), joblib.hash(held), self.probe().round(9)])
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        return digest([type(self).__name__, self._essence()])

    def _essence(self) -> Any:
        return self._state()

    def probe(self) -> np.ndarray:
        """Log-probabilities on fixed inputs, to check that a stored policy came back the same."""
        return probes.probe(self, whole=True) if self._is_custom else self._probe

    @cached_property
    def _probe(self) -> np.ndarray:
        if isinstance(
            self.observation_space, _cells.Rows
        ):  # a user's model may refuse made-up rows
            return np.zeros(32)
        return _trees.frozen(probes.probe(self, whole=False))

    def _state(self) -> dict[str, Any]:
        """Policies that this one holds go under the key "original", or as a list under "parts"."""
        raise NotImplementedError

    @classmethod
    def _from_state(cls, state: dict[str, Any], custom_objects: CustomObjects) -> "Policy":
        """The inverse of `_state`, given the policies that it holds rebuilt, or else its spaces."""
        raise NotImplementedError

    def _custom_state(self) -> dict[str, Any]:
        plain = (bool, int, float, str, np.ndarray, np.generic)
        return {k: v for k, v in vars(self).items() if isinstance(v, plain) and k != "_warned"}

    def to_state(self) -> dict[str, Any]:
        """Everything that `save` stores."""
        return {
            "class": type(self).__name__,
            "custom": self._is_custom,
            "spaces": [_spaces.to_state(s) for s in (self.observation_space, self.action_space)],
            "state": self._custom_state() if self._is_custom else self._state(),
            "probe": self.probe(),
            "fitted_on": self.fitted_on,
            "env_recipe": self.env_recipe,
        }

    def save(self, path: PathLike) -> None:
        """Write the policy atomically, without pickles. `load_policy` reads it.

        Args:
            path: The file to write.
        """
        archive.save(path, "policy", self.to_state())

    def to_sb3(self, *, device: str = "auto") -> "BaseAlgorithm":
        """A plain SB3 model that acts alike on raw observations, however it is called.

        It samples even under `deterministic=True`, unless this policy is deterministic, and then
        it never does. It has no env, and loads with SB3 alone.

        Args:
            device: As in SB3.
        """
        raise ValueError(
            f"a {type(self).__name__} is not an SB3 network; train with SafePPO or search='sb3' "
            "to get one, or serve this policy's own predict"
        )

    def export(self, path: PathLike) -> None:
        """Write an ONNX model that acts alike on raw observations. It needs the `onnx` extra.

        Unless the policy is deterministic, the model also takes `noise`: fresh uniform numbers in
        [0, 1) at every call, from which it works out the action.

        Args:
            path: The file to write, such as "policy.onnx".
        """
        importlib.import_module("safe_rl.policies.onnx").export(self, path)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.fingerprint}>"


class HasPolicy(Protocol):
    """An agent or a deployment, which stands for the policy that it runs."""

    @property
    def policy(self) -> Policy: ...


PolicyLike: TypeAlias = Policy | HasPolicy | SB3Model | PathLike
"""A policy, an agent, a deployment or an SB3 model; or the path of one, or of an rl-zoo run."""


def digest(content: Any) -> str:
    """16 hex digits for nested lists, dicts, scalars and arrays."""

    def summary(value: np.ndarray) -> list[Any]:
        return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()]

    return hashlib.sha256(json.dumps(content, default=summary).encode()).hexdigest()[:16]
