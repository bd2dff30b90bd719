"""Reading policies back."""

import importlib
from typing import Any

import numpy as np

from safe_rl import _archive, _spaces
from safe_rl.policies.base import Policy

_MODULES = {
    "TabularPolicy": "tabular",
    "LinearPolicy": "parametric",
    "MlpPolicy": "parametric",
    "AdjustedPolicy": "parametric",
    "Mixture": "mixture",
    "SB3Policy": "sb3.policy",
}


def load_policy(path: _archive.PathLike, *, custom_objects: dict[str, Any] | None = None) -> Policy:
    """Read a saved policy, or the running policy of a saved agent or deployment.

    Args:
        custom_objects: Your own classes by name: a Policy subclass (or an instance of it), a
            features extractor, an SB3 policy class or an env wrapper.
    """

    def read(state: dict[str, Any]) -> Policy:
        return from_state(state, custom_objects or {})

    def running(state: dict[str, Any]) -> Policy:
        return read(state["policies"][state["running"]])

    return _archive.load(path, {"policy": read, "agent": running, "deployment": running})


def from_state(stored: dict[str, Any], custom_objects: dict[str, Any]) -> Policy:
    """Rebuild a policy, and check it against the outputs that were stored with it."""
    name = stored["class"]
    observation_space, action_space = map(_spaces.from_state, stored["spaces"])
    state = stored["state"] | {"observation_space": observation_space, "action_space": action_space}
    if not stored["custom"]:
        module = importlib.import_module(f"safe_rl.policies.{_MODULES[name]}")
        policy = getattr(module, name)._from_state(state, custom_objects)
    elif name not in custom_objects:
        raise ValueError(f"the policy is your own class; pass custom_objects={{{name!r}: {name}}}")
    elif isinstance(custom_objects[name], Policy):
        policy = custom_objects[name]
    else:
        policy = object.__new__(custom_objects[name])
        vars(policy).update(state)
    try:
        same = np.allclose(policy.probe(), stored["probe"], rtol=1e-3, atol=1e-4)
    except AttributeError as error:
        raise ValueError(
            f"{name} holds more than numbers and arrays; pass an instance in custom_objects"
        ) from error
    if not same:
        raise ValueError(
            f"the loaded {name} does not act as the saved one did; "
            "pass the classes that it was saved with in custom_objects"
        )
    policy = policy.fitted(tuple(stored["fitted_on"]))
    if stored["env_recipe"] is not None:
        from safe_rl.policies.sb3.zoo import check_recipe

        vars(policy)["env_recipe"] = check_recipe(stored["env_recipe"], custom_objects)
    return policy


def to_shelf(policies: list[Policy]) -> dict[str, Any]:
    """The states of several policies by fingerprint; of equal ones, the last."""
    return {key: p.to_state() for key, p in {p.fingerprint: p for p in policies}.items()}


def from_shelf(shelf: dict[str, Any], custom_objects: dict[str, Any] | None) -> dict[str, Policy]:
    """The inverse of `to_shelf`."""
    return {key: from_state(state, custom_objects or {}) for key, state in shelf.items()}
