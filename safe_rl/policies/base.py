"""The `Policy` base class: an actor that cannot change, with a fingerprint and a stored form."""

import copy
import hashlib
import json
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeAlias

import numpy as np
from gymnasium import spaces

from safe_rl import _cells, _spaces, _trees, identity
from safe_rl._types import CustomObjects, PathLike, SB3Model
from safe_rl.policies import point, probes
from safe_rl.policies.acting import Actor
from safe_rl.policies.traits import Traits
from safe_rl.storage import archive

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm

# Where a policy came from. This does not bear on how it acts, so the fingerprint leaves it out.
_PROVENANCE = ("fitted_on", "env_recipe")
# The attributes that have a default on the class. They are frozen even where that default applies.
_DECLARED = frozenset({"memory", "needs_masks", "deterministic", "action_labels", *_PROVENANCE})
# A fingerprint rounds a custom policy's probe to this many decimals, to ignore the last bits of
# float64. The number is arbitrary, but stored fingerprints depend on it.
_PROBE_DECIMALS = 9

Exporter = Callable[["Policy", PathLike], None]
_exporter: Exporter


def register_exporter(exporter: Exporter) -> None:
    """Name the function that `Policy.export` calls.

    The exporter must know every kind of policy, so this module cannot import it. The package's
    `__init__` registers it, which Python runs before any policy can exist.
    """
    global _exporter
    _exporter = exporter


class Policy(Actor):
    """A `Policy` is an immutable distribution over actions. To write one, define `distribution`.

    Args:
        observation_space: Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of them.
        action_space: Discrete, MultiDiscrete, MultiBinary or a real-valued Box.

    Attributes:
        memory: How many of the latest observations the policy reads.
        needs_masks: Whether the policy must be told which actions are allowed.
        deterministic: Whether the policy is known always to take one action in a given situation.
        action_labels: What `act` gives for each action, if not its number.
        fitted_on: The episodes that the policy is known to depend on. A gate will not test the
            policy on them.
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
    _lacks_statistics: bool = False  # see `Traits.lacks_statistics`

    # Traits and provenance

    @property
    def traits(self) -> Traits:
        """The facts that follow from how the policy was built, such as whether it has state."""
        return Traits(
            has_state=self._has_state,
            recurrent_parts=self._recurrent,
            is_point_mass=self.deterministic is True and isinstance(self.action_space, spaces.Box),
            is_open_ended=self._open_ended,
            lacks_statistics=self._lacks_statistics,
            is_custom=self._is_custom,
        )

    @property
    def _is_custom(self) -> bool:
        return not type(self).__module__.startswith("safe_rl.")

    def fitted(self, ledger: identity.Ledger) -> Self:
        """Return the same policy, marked as depending on more episodes.

        Args:
            ledger: Blocks of those episodes' identities, such as `(episodes.identities,)`.
        """
        return self.with_provenance(fitted_on=identity.merge(self.fitted_on, ledger))

    def derived_from(self, source: "Policy") -> Self:
        """Return the same policy, marked with the episodes and the env of the one it was made of.

        Args:
            source: The policy whose `fitted_on` is added, and whose `env_recipe` is taken over.
        """
        return self.with_provenance(
            fitted_on=identity.merge(self.fitted_on, source.fitted_on),
            env_recipe=source.env_recipe or self.env_recipe,
        )

    def with_provenance(
        self, *, fitted_on: identity.Ledger | None = None, env_recipe: dict[str, Any] | None = None
    ) -> Self:
        """Return a copy with another record of where it came from, and the same fingerprint.

        Args:
            fitted_on: Replaces the policy's own, so it must hold every episode that the policy
                depends on. To add episodes, call `fitted`. None keeps the policy's own.
            env_recipe: Replaces the policy's own. None keeps the policy's own.
        """
        return self._copy_with(
            fitted_on=self.fitted_on if fitted_on is None else fitted_on,
            env_recipe=self.env_recipe if env_recipe is None else env_recipe,
        )

    # Immutability

    def frozen(self) -> Self:
        """Return a policy that nobody else can change: this one, or a deep copy of a custom one."""
        if not self._is_custom:
            return self
        shared = {id(self.fitted_on): self.fitted_on}  # ledgers are merged by their blocks' ids
        return copy.deepcopy(self, shared)

    def __setattr__(self, name: str, value: Any) -> None:
        is_taken = name in _DECLARED or (name in vars(self) and not name.startswith("_"))
        if is_taken and not self._is_custom:
            raise AttributeError(f"a policy is immutable; build a new one to change its {name}")
        super().__setattr__(name, value)

    def _declare(self, **attributes: Any) -> None:
        """Set attributes that `__setattr__` would refuse. Only a constructor may call this."""
        vars(self).update(attributes)

    def _copy_with(self, **attributes: Any) -> Self:
        """Return a shallow copy with some attributes replaced."""
        duplicate = copy.copy(self)
        vars(duplicate).update(attributes)
        if not attributes.keys() <= set(_PROVENANCE):  # the copy may act otherwise
            vars(duplicate).pop("_fingerprint", None)
            vars(duplicate).pop("_probe", None)
        return duplicate

    def _inherit_from(self, *parts: "Policy") -> None:
        """Take on the traits and provenance of the policies that this one is being built from."""
        if any(part.traits.is_point_mass for part in parts):
            raise ValueError(point.REFUSAL)
        if len({part.action_labels for part in parts}) > 1:
            raise ValueError("these policies differ in their action labels or in their order")
        if parts[0].action_labels is not None:
            self._declare(action_labels=parts[0].action_labels)
        recurrent = {
            each.fingerprint: each for part in parts for each in part.traits.recurrent_parts
        }
        self._declare(
            _recurrent=tuple(recurrent.values()),
            memory=max(part.memory for part in parts),
            needs_masks=any(part.needs_masks for part in parts),
            fitted_on=identity.merge(*(part.fitted_on for part in parts)),
            env_recipe=next((part.env_recipe for part in parts if part.env_recipe), None),
            _lacks_statistics=any(part.traits.lacks_statistics for part in parts),
        )
        if all(part.traits.is_open_ended for part in parts):
            self._open_ended = True

    # The fingerprint

    @property
    def fingerprint(self) -> str:
        """16 hex digits that change whenever the distribution over actions does."""
        if self._is_custom:
            return self._custom_fingerprint()
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        return digest([type(self).__name__, self._fingerprinted()])

    def _fingerprinted(self) -> Any:
        """Return the values that decide how the policy acts. By default they are its `_state`."""
        return self._state()

    def _custom_fingerprint(self) -> str:
        """Hash a custom policy afresh, since its attributes or its probe may have changed."""
        import joblib

        containers = [
            value
            for name, value in vars(self).items()
            if isinstance(value, list | tuple | dict) and name not in _PROVENANCE
        ]
        probe = self.probe().round(_PROBE_DECIMALS)
        return digest([self._custom_state(), joblib.hash(containers), probe])

    def probe(self) -> np.ndarray:
        """Return log-probabilities on fixed inputs, to check that a loaded policy is the same."""
        if self._is_custom:
            return probes.probe(self, in_one_batch=True)
        return self._probe

    @cached_property
    def _probe(self) -> np.ndarray:
        if isinstance(self.observation_space, _cells.Rows):
            return np.zeros(probes.COUNT)  # a user's model may refuse made-up rows
        return _trees.frozen(probes.probe(self, in_one_batch=False))

    # The stored form

    def to_state(self) -> dict[str, Any]:
        """Return everything that `save` stores, as plain values and arrays."""
        return {
            "class": type(self).__name__,
            "custom": self._is_custom,
            "spaces": [
                _spaces.to_state(self.observation_space),
                _spaces.to_state(self.action_space),
            ],
            "state": self._custom_state() if self._is_custom else self._state(),
            "probe": self.probe(),
            "fitted_on": self.fitted_on,
            "env_recipe": self.env_recipe,
        }

    def _state(self) -> dict[str, Any]:
        """Return what a built-in class stores of its own.

        A policy that this one holds goes under the key "original", or several as a list under
        "parts". The reader looks for those two keys.
        """
        raise NotImplementedError

    def _custom_state(self) -> dict[str, Any]:
        """Return the attributes of a custom policy that can be stored without a pickle."""
        plain_types = (bool, int, float, str, np.ndarray, np.generic)
        return {
            name: value
            for name, value in vars(self).items()
            if isinstance(value, plain_types) and name != "_warned"
        }

    @classmethod
    def rebuild(cls, state: dict[str, Any], custom_objects: CustomObjects) -> "Policy":
        """Return a built-in policy from what its class stored. `load_policy` calls this.

        Args:
            state: The "state" entry of `to_state`, with the policies that it holds already rebuilt.
                If it holds none, it has "observation_space" and "action_space" added.
            custom_objects: As in `load_policy`.
        """
        raise NotImplementedError

    def save(self, path: PathLike) -> None:
        """Write the policy atomically, without pickles. `load_policy` reads the file.

        Args:
            path: The file to write.
        """
        archive.save(path, "policy", self.to_state())

    # Other formats

    def to_sb3(
        self, *, device: str = "auto", algorithm: "type[BaseAlgorithm] | None" = None
    ) -> "BaseAlgorithm":
        """Return a plain SB3 model that acts as this policy does, on raw observations.

        The model ignores the `deterministic` argument of `predict`: it samples if and only if this
        policy does. It has no env, and loads with SB3 alone.

        Args:
            device: As in SB3.
            algorithm: The class of the model, where several share the network, such as A2C or
                TRPO in place of PPO, or DDPG in place of TD3.
        """
        raise ValueError(
            f"a {type(self).__name__} is not an SB3 network; train with SafePPO or search='sb3' "
            "to get one, or serve this policy's own predict"
        )

    def to_sql(self, *, table: str | None = None) -> str:
        """Return a SQL expression for a row's action. Only a `RulePolicy` has one.

        Args:
            table: As in `RulePolicy.to_sql`.
        """
        raise ValueError(only_rules_export(self, "SQL"))

    def to_json(self) -> str:
        """Return the policy as JSON for other programs. Only a `RulePolicy` has that form."""
        raise ValueError(only_rules_export(self, "JSON"))

    def export(self, path: PathLike) -> None:
        """Write an ONNX model that acts as this policy does, on raw observations.

        This needs the `onnx` extra. Unless the policy is deterministic, the model also takes
        `noise`: fresh uniform numbers in [0, 1) at every call, from which it works out the action.

        Args:
            path: The file to write, such as "policy.onnx".
        """
        _exporter(self, path)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.fingerprint}>"


def only_rules_export(policy: Policy, form: str) -> str:
    """Return the error message for a policy that has no faithful form as SQL, JSON or ONNX."""
    return (
        f"a {type(policy).__name__} cannot be exported as {form}; serve its own predict, or "
        "certify rules with improve('RulePolicy', ...), which export as SQL and JSON"
    )


def custom_policy_from_state(policy_class: type[Policy], state: dict[str, Any]) -> Policy:
    """Return a new instance of a user's class, with the attributes that `to_state` stored.

    The constructor's arguments are unknown, so it is not called. That is also how pickle does it.
    """
    policy = object.__new__(policy_class)
    vars(policy).update(state)
    return policy


class HasPolicy(Protocol):
    """An agent or a deployment stands for the policy that it runs."""

    @property
    def policy(self) -> Policy: ...


PolicyLike: TypeAlias = Policy | HasPolicy | SB3Model | PathLike
"""A policy, an agent, a deployment or an SB3 model; or the path of one, or of an rl-zoo run."""


def digest(content: Any) -> str:
    """Return a hash of nested lists, dicts, scalars and arrays, as 16 hex digits."""

    def describe_array(array: np.ndarray) -> list[Any]:
        return [str(array.dtype), array.shape, hashlib.sha256(array.tobytes()).hexdigest()]

    text = json.dumps(content, default=describe_array)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
