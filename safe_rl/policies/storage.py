"""Reading stored policies back, and checking that they act as they did when they were saved."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from inspect import isclass
from typing import Any

import numpy as np

from safe_rl import _spaces
from safe_rl._types import CustomObjects
from safe_rl.env_checks.recipes import check_recipe
from safe_rl.policies import probes
from safe_rl.policies.adjusted import AdjustedPolicy
from safe_rl.policies.allowance import Allowance
from safe_rl.policies.base import Policy, custom_policy_from_state
from safe_rl.policies.exploration import Uniform
from safe_rl.policies.linear import LinearPolicy, MlpPolicy
from safe_rl.policies.masks import Masked
from safe_rl.policies.mixture import Mixture, Shifted
from safe_rl.policies.rows.function import FunctionPolicy
from safe_rl.policies.rows.policy import RowPolicy
from safe_rl.policies.rules import RulePolicy
from safe_rl.policies.tabular import TabularPolicy
from safe_rl.storage import archive
from safe_rl.storage.database import LocationLike

# The built-in classes that need no torch, by the names that files hold.
_CLASSES: dict[str, type[Policy]] = {
    kind.__name__: kind
    for kind in (
        TabularPolicy,
        LinearPolicy,
        MlpPolicy,
        AdjustedPolicy,
        Mixture,
        Shifted,
        Masked,
        RowPolicy,
        FunctionPolicy,
        RulePolicy,
        Uniform,
    )
}
_NETWORK_CLASSES = ("SB3Policy", "RecurrentPolicy")
# How far a loaded policy's probe may lie from the stored one: another machine, or another version
# of torch, sums float32 in another order.
_RELATIVE_TOLERANCE = 1e-3
_ABSOLUTE_TOLERANCE = 1e-4


def load_policy(path: LocationLike, *, custom_objects: CustomObjects | None = None) -> Policy:
    """Read a saved policy, or the running policy of a saved agent or deployment.

    Args:
        path: The file, whose `.zip` may be left out; or the URL of a record.
        custom_objects: Your own classes by name: a Policy subclass (or an instance of it), a
            features extractor, an SB3 policy class or an env wrapper. A policy of `from_function`
            goes here too, under any name.

    Examples:
        >>> import safe_rl as srl
        >>> policy = srl.TabularPolicy.from_probs([[0.2, 0.8]])
        >>> policy.save("policy.zip")
        >>> srl.load_policy("policy.zip").fingerprint == policy.fingerprint
        True
    """

    def read_policy(state: dict[str, Any]) -> Policy:
        return from_state(state, custom_objects)

    def read_running_policy(state: dict[str, Any]) -> Policy:
        return read_policy(state["policies"][state["running"]])

    readers: dict[str, Callable[[Any], Policy]] = {
        "policy": read_policy,
        "agent": read_running_policy,
        "learner": read_running_policy,
        "deployment": read_running_policy,
    }
    return archive.load(path, readers)


def from_state(stored: dict[str, Any], custom_objects: CustomObjects | None) -> Policy:
    """Return the policy that `Policy.to_state` described, checked against its stored probe."""
    return _PolicyReader(stored, custom_objects).read(stored).policy


def custom_objects_in(policy: Policy) -> dict[str, Any]:
    """Return the `custom_objects` with which a policy, and those made from it, can be read back."""
    if policy.traits.is_custom:
        return {type(policy).__name__: policy}
    if isinstance(policy, FunctionPolicy):
        return {policy.fingerprint: policy}
    found: dict[str, Any] = {}
    if blueprint := getattr(policy, "blueprint", None):  # an SB3 network
        classes = [each for each in (blueprint.kind, *blueprint.kwargs.values()) if isclass(each)]
        found = {each.__name__: each for each in classes}
    for part in vars(policy).values():
        if isinstance(part, Policy):
            found |= custom_objects_in(part)
    return found


def to_shelf(policies: list[Policy]) -> dict[str, Any]:
    """Return the states of several policies by fingerprint. Of equal policies the last is kept."""
    distinct = {policy.fingerprint: policy for policy in policies}
    return {fingerprint: policy.to_state() for fingerprint, policy in distinct.items()}


def from_shelf(shelf: dict[str, Any], custom_objects: CustomObjects | None) -> dict[str, Policy]:
    """Return the policies that `to_shelf` described, under the same keys."""
    reader = _PolicyReader(shelf, custom_objects)
    return {key: reader.read(stored).policy for key, stored in shelf.items()}


@dataclass(frozen=True)
class _ReadPolicy:
    """A policy from a file, with a short label that only the policies stored alike share."""

    policy: Policy
    label: list[Any]


class _PolicyReader:
    """A `_PolicyReader` builds each distinct policy of a file once, however many others hold it."""

    def __init__(self, content: Any, custom_objects: CustomObjects | None) -> None:
        self._custom_objects = custom_objects or {}
        self._allowance = Allowance(content)
        self._built: dict[str, tuple[int, Policy]] = {}  # with a serial number, by description

    def read(self, stored: dict[str, Any]) -> _ReadPolicy:
        """Return the policy that `Policy.to_state` described, after those that it holds."""
        own_state = dict(stored["state"])
        stored_parts = [] if stored["custom"] else _pop_held_policies(own_state)
        parts = [self.read(part) for part in stored_parts]

        description = [stored["class"], stored["custom"], stored["spaces"], own_state]
        key = json.dumps([description, [part.label for part in parts]], default=_by_reference)
        if key not in self._built:
            policy = self._build(stored, own_state, [part.policy for part in parts])
            self._built[key] = (len(self._built), policy)
        number, policy = self._built[key]
        _check_probe(policy, stored)

        policy = policy.fitted(tuple(stored["fitted_on"]))
        if stored["env_recipe"] is not None:
            recipe = check_recipe(stored["env_recipe"], self._custom_objects)
            policy = policy.with_provenance(env_recipe=recipe)
        return _ReadPolicy(policy, label=[number, stored["fitted_on"], stored["env_recipe"]])

    def _build(self, stored: dict[str, Any], state: dict[str, Any], parts: list[Policy]) -> Policy:
        """Return a new policy, given its own state and the policies that it holds."""
        if parts:  # such a policy takes its spaces from its parts
            state |= {"parts": parts, "original": parts[0]}
            self._allowance.count_copies(state)
        else:
            self._allowance.count_copies([state, stored["spaces"]])
            observation_space, action_space = map(_spaces.from_state, stored["spaces"])
            state |= {"observation_space": observation_space, "action_space": action_space}
        name = stored["class"]
        if stored["custom"]:
            return self._build_custom(name, state)
        if name in _NETWORK_CLASSES:
            with Allowance(state).counting_parameters():
                return _network_class(name).rebuild(state, self._custom_objects)
        return _CLASSES[name].rebuild(state, self._custom_objects)

    def _build_custom(self, name: str, state: dict[str, Any]) -> Policy:
        """Return the instance that the user gave, or a new one of the user's class."""
        if name not in self._custom_objects:
            raise ValueError(
                f"the policy is your own class; pass custom_objects={{{name!r}: {name}}}"
            )
        given = self._custom_objects[name]
        if isinstance(given, Policy):
            return given
        policy = custom_policy_from_state(given, state)
        self._allowance.check(probes.probe_bytes(policy))
        return policy


def _network_class(name: str) -> type[Policy]:
    """Return one of the `_NETWORK_CLASSES`. They need torch, so they are imported only now."""
    from safe_rl.policies.sb3.policy import SB3Policy
    from safe_rl.policies.sb3.recurrent import RecurrentPolicy

    return RecurrentPolicy if name == RecurrentPolicy.__name__ else SB3Policy


def _pop_held_policies(state: dict[str, Any]) -> list[dict[str, Any]]:
    """Remove the stored policies that a policy's state holds, and return them."""
    if "original" in state:
        return [state.pop("original")]
    return state.pop("parts", [])


def _by_reference(value: Any) -> Any:
    """Describe an array to JSON by its id. An array that a file shares is read as one object."""
    return value.item() if isinstance(value, np.generic) else {"$array": id(value)}


def _check_probe(policy: Policy, stored: dict[str, Any]) -> None:
    """Refuse a policy that does not give the probe that was stored with it."""
    name = stored["class"]
    try:
        found = policy.probe()
    except AttributeError as error:  # a custom class reads an attribute that could not be stored
        raise ValueError(
            f"{name} holds more than numbers and arrays; pass an instance in custom_objects"
        ) from error
    saved = stored["probe"]
    is_same = np.shape(saved) == found.shape and np.allclose(
        found, saved, rtol=_RELATIVE_TOLERANCE, atol=_ABSOLUTE_TOLERANCE
    )
    if not is_same:
        raise ValueError(
            f"the loaded {name} does not act as the saved one did; "
            "pass the classes that it was saved with in custom_objects"
        )
