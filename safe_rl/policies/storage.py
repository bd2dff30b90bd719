"""Reading policies back."""

import importlib
import json
from typing import Any

import numpy as np

from safe_rl import _spaces
from safe_rl._types import CustomObjects, PathLike
from safe_rl.policies import probes
from safe_rl.policies.adjusted import AdjustedPolicy
from safe_rl.policies.allowance import Allowance
from safe_rl.policies.base import Policy
from safe_rl.policies.linear import LinearPolicy, MlpPolicy
from safe_rl.policies.masks import Masked
from safe_rl.policies.mixture import Mixture, Shifted
from safe_rl.policies.rows.function import FunctionPolicy
from safe_rl.policies.rows.policy import RowPolicy
from safe_rl.policies.tabular import TabularPolicy
from safe_rl.storage import archive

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
    )
}
_NETWORKS = {"SB3Policy": "policy", "RecurrentPolicy": "recurrent"}  # and their modules


def load_policy(path: PathLike, *, custom_objects: CustomObjects | None = None) -> Policy:
    """Read a saved policy, or the running policy of a saved agent or deployment.

    Args:
        path: The file. `.zip` may be left out.
        custom_objects: Your own classes by name: a Policy subclass (or an instance of it), a
            features extractor, an SB3 policy class or an env wrapper. Under any name, a policy
            of `from_function`.

    Examples:
        >>> import safe_rl as srl
        >>> policy = srl.TabularPolicy.from_probs([[0.2, 0.8]])
        >>> policy.save("policy.zip")
        >>> srl.load_policy("policy.zip").fingerprint == policy.fingerprint
        True
    """

    def read(state: dict[str, Any]) -> Policy:
        return from_state(state, custom_objects or {})

    def running(state: dict[str, Any]) -> Policy:
        return read(state["policies"][state["running"]])

    return archive.load(path, {"policy": read, "agent": running, "deployment": running})


def from_state(stored: dict[str, Any], custom_objects: CustomObjects | None) -> Policy:
    """Rebuild a policy, and check it against the outputs that were stored with it."""
    return from_shelf({"": stored}, custom_objects)[""]


def to_shelf(policies: list[Policy]) -> dict[str, Any]:
    """The states of several policies by fingerprint; of equal ones, the last."""
    return {key: p.to_state() for key, p in {p.fingerprint: p for p in policies}.items()}


def from_shelf(shelf: dict[str, Any], custom_objects: CustomObjects | None) -> dict[str, Policy]:
    """The inverse of `to_shelf`."""
    reader = _Reader(custom_objects or {}, Allowance(shelf))
    return {key: reader.read(stored)[1] for key, stored in shelf.items()}


class _Reader:
    """Builds each distinct policy of a file once, however many others hold it."""

    def __init__(self, custom_objects: CustomObjects, allowance: Allowance) -> None:
        self._custom_objects, self._allowance = custom_objects, allowance
        self._built: dict[str, tuple[int, Policy]] = {}

    def read(self, stored: dict[str, Any]) -> tuple[list[Any], Policy]:
        """A short label that only policies stored alike share, and the policy."""
        own = dict(stored["state"])
        parts = [] if stored["custom"] else [self.read(part) for part in _take_held(own)]
        description = [stored["class"], stored["custom"], stored["spaces"], own]
        key = json.dumps([description, [label for label, _ in parts]], default=_reference)
        if key not in self._built:
            policy = self._build(stored, own, [policy for _, policy in parts])
            self._built[key] = len(self._built), policy
        number, policy = self._built[key]
        _check(policy, stored)
        policy = policy.fitted(tuple(stored["fitted_on"]))
        if stored["env_recipe"] is not None:
            recipe = _sb3("zoo").check_recipe(stored["env_recipe"], self._custom_objects)
            policy = policy.with_provenance(env_recipe=recipe)
        return [number, stored["fitted_on"], stored["env_recipe"]], policy

    def _build(self, stored: dict[str, Any], state: dict[str, Any], parts: list[Policy]) -> Policy:
        name = stored["class"]
        if parts:  # these take their spaces from their parts
            state |= {"parts": parts, "original": parts[0]}
            self._allowance.copy(state)
        else:
            self._allowance.copy([state, stored["spaces"]])
            both = map(_spaces.from_state, stored["spaces"])
            state["observation_space"], state["action_space"] = both
        if stored["custom"]:
            return self._custom(name, state)
        if name not in _NETWORKS:
            return _CLASSES[name].rebuild(state, self._custom_objects)
        with Allowance(state).network():
            return getattr(_sb3(_NETWORKS[name]), name).rebuild(state, self._custom_objects)

    def _custom(self, name: str, state: dict[str, Any]) -> Policy:
        if name not in self._custom_objects:
            raise ValueError(
                f"the policy is your own class; pass custom_objects={{{name!r}: {name}}}"
            )
        if isinstance(given := self._custom_objects[name], Policy):
            return given
        policy = object.__new__(given)
        vars(policy).update(state)
        self._allowance.check(probes.probe_bytes(policy))
        return policy


def _take_held(state: dict[str, Any]) -> list[dict[str, Any]]:
    return [state.pop("original")] if "original" in state else state.pop("parts", [])


def _reference(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else {"$array": id(value)}


def _sb3(module: str) -> Any:
    """Imported on first use: that package reads our files too, and part of it needs torch."""
    return importlib.import_module(f"safe_rl.policies.sb3.{module}")


def _check(policy: Policy, stored: dict[str, Any]) -> None:
    name = stored["class"]
    try:
        found = policy.probe()
    except AttributeError as error:
        raise ValueError(
            f"{name} holds more than numbers and arrays; pass an instance in custom_objects"
        ) from error
    saved = stored["probe"]
    if np.shape(saved) != found.shape or not np.allclose(found, saved, rtol=1e-3, atol=1e-4):
        raise ValueError(
            f"the loaded {name} does not act as the saved one did; "
            "pass the classes that it was saved with in custom_objects"
        )
