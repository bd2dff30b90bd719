"""`learner_kwargs`: PPO's arguments, checked and in a form that can be stored without pickles.

The commands read this module at start-up, so it loads torch only where it must.
"""

import functools
from typing import Any

import numpy as np

from safe_rl import _checks

# The values with a comment differ from PPO's own, and are tuned choices. The learner sees many
# steps at once, and must find a good direction in a short step.
DEFAULTS: dict[str, Any] = {
    "learning_rate": 1e-3,  # PPO has 3e-4
    "n_steps": 512,  # PPO has 2,048; here it is only the fewest steps of an iteration
    "batch_size": 512,  # PPO has 64
    "n_epochs": 15,  # PPO has 10
    "gamma": 0.99,
    "gae_lambda": 0.9,  # PPO has 0.95
    "clip_range": 0.08,  # PPO has 0.2
    "clip_range_vf": None,
    "normalize_advantage": True,
    "ent_coef": 0.005,  # PPO has 0
    "vf_coef": 0.5,
    "max_grad_norm": 0.5,
    "target_kl": 0.04,  # PPO has none
}
OPTIMISER_KEYS = ("optimizer_class", "optimizer_kwargs")
_SCHEDULE_KEYS = ("learning_rate", "clip_range", "clip_range_vf")
_OPTIONAL_KEYS = ("clip_range_vf", "target_kl", *OPTIMISER_KEYS)
# A schedule is stored as its values at each per cent of the run that may remain.
_REMAINING = np.linspace(0, 1, 101)


def storable(options: dict[str, Any]) -> dict[str, Any]:
    """Check the options, and return them with each schedule as a table and an optimiser by name."""
    stored = {}
    for key, value in options.items():
        _checks.choice("learner argument", key, (*DEFAULTS, *OPTIMISER_KEYS))
        stored[key] = _plain_value(key, value)
    return stored


def _plain_value(key: str, value: Any) -> Any:
    if value is None and key in _OPTIONAL_KEYS:
        return None
    if key in _SCHEDULE_KEYS:
        return _tabulated(key, value)
    if key in ("n_steps", "n_epochs"):
        return _checks.count(key, value, least=1)
    if key == "batch_size":
        return _checks.count(key, value, least=2)  # PPO divides by the spread of a batch
    if key in ("gamma", "gae_lambda"):
        return _checks.fraction(key, value, closed=True)
    if key == "normalize_advantage":
        return _checks.flag(key, value)
    if key == "optimizer_class":
        return _optimiser_name(value)
    if key == "optimizer_kwargs":
        return dict(value)
    return _not_negative(key, value)


def _optimiser_name(value: Any) -> str:
    """Return the name of a class in `torch.optim`, given that class or its name."""
    import torch

    name = getattr(value, "__name__", value)
    found = getattr(torch.optim, str(name), None)
    if not isinstance(found, type) or value not in (name, found):
        raise ValueError(f"optimizer_class is {value!r}; pass one from torch.optim")
    return name


def _tabulated(key: str, value: Any) -> float | list[float]:
    """Return a constant as it is, and a schedule as its values at `_REMAINING`."""
    if isinstance(value, str) and value.startswith("lin_"):  # as rl-zoo writes a linear decay
        value = (float(value.removeprefix("lin_")) * _REMAINING).tolist()
    elif callable(value):
        value = [value(remaining) for remaining in _REMAINING.tolist()]
    if isinstance(value, list) and len(value) == len(_REMAINING):
        return [_not_negative(key, entry) for entry in value]
    return _not_negative(key, value)


def _not_negative(key: str, value: Any) -> float:
    if _checks.finite(key, value) < 0:
        raise ValueError(f"{key} is {value}; pass a number of at least 0")
    return float(value)


def for_ppo(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Turn stored options into PPO's arguments, and the optimiser's part of `policy_kwargs`."""
    arguments = DEFAULTS | options
    for key in _SCHEDULE_KEYS:
        if isinstance(arguments[key], list):
            arguments[key] = functools.partial(_interpolated, arguments[key])
    optimiser = {}
    for key in OPTIMISER_KEYS:
        if value := arguments.pop(key, None):
            optimiser[key] = value
    if "optimizer_class" in optimiser:
        import torch

        optimiser["optimizer_class"] = getattr(torch.optim, optimiser["optimizer_class"])
    return arguments, optimiser


def _interpolated(table: list[float], remaining: float) -> float:
    return float(np.interp(remaining, _REMAINING, table))


def device(name: Any) -> str:
    """Return the device's name, or raise `ValueError` if PyTorch cannot use that device here."""
    if name == "auto":
        return name
    import torch

    try:
        torch.zeros(1, device=name).cpu()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ValueError(f"PyTorch cannot use the device {name!r} here; pass 'cpu'") from error
    return str(name)
