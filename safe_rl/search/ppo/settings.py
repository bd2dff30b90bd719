"""`learner_kwargs`: PPO's arguments, checked and in a form that can be stored without pickles.

The commands read this module at start-up, so it loads torch only where it must.
"""

from typing import Any

import numpy as np

from safe_rl import _checks

# Where these differ from PPO's own, it is because the learner sees many steps at once.
DEFAULTS: dict[str, Any] = {
    "learning_rate": 1e-3,
    "n_steps": 512,
    "batch_size": 512,
    "n_epochs": 15,
    "gamma": 0.99,
    "gae_lambda": 0.9,
    "clip_range": 0.08,
    "clip_range_vf": None,
    "normalize_advantage": True,
    "ent_coef": 0.005,
    "vf_coef": 0.5,
    "max_grad_norm": 0.5,
    "target_kl": 0.04,
}
OPTIMISER = ("optimizer_class", "optimizer_kwargs")
_SCHEDULES = ("learning_rate", "clip_range", "clip_range_vf")
_REMAINING = np.linspace(0, 1, 101)  # where a schedule is tabulated


def storable(options: dict[str, Any]) -> dict[str, Any]:
    """The options as plain values: a schedule as a table, and an optimiser by its name."""
    known = (*DEFAULTS, *OPTIMISER)
    return {
        key: _plain(_checks.choice("learner argument", key, known), value)
        for key, value in options.items()
    }


def _plain(key: str, value: Any) -> Any:
    if value is None and key in ("clip_range_vf", "target_kl", *OPTIMISER):
        return None
    if key in _SCHEDULES:
        return _schedule(key, value)
    if key in ("n_steps", "batch_size", "n_epochs"):
        return _checks.count(key, value, least=1 + (key == "batch_size"))
    if key in ("gamma", "gae_lambda"):
        return _checks.fraction(key, value, closed=True)
    if key == "normalize_advantage":
        return _checks.flag(key, value)
    if key == "optimizer_class":
        import torch

        name = getattr(value, "__name__", value)
        found = getattr(torch.optim, str(name), None)
        if not isinstance(found, type) or value not in (name, found):
            raise ValueError(f"optimizer_class is {value!r}; pass one from torch.optim")
        return name
    return dict(value) if key == "optimizer_kwargs" else _not_negative(key, value)


def _schedule(key: str, value: Any) -> float | list[float]:
    if isinstance(value, str) and value.startswith("lin_"):  # as rl-zoo writes it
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
    """The arguments of PPO, and those of its policy that only training needs."""
    given = DEFAULTS | options
    for key in _SCHEDULES:
        if isinstance(table := given[key], list):
            given[key] = lambda left, table=table: float(np.interp(left, _REMAINING, table))
    optimiser = {key: value for key in OPTIMISER if (value := given.pop(key, None))}
    if "optimizer_class" in optimiser:
        import torch

        optimiser["optimizer_class"] = getattr(torch.optim, optimiser["optimizer_class"])
    return given, optimiser


def device(name: Any) -> str:
    """The device's name, if PyTorch can use it here."""
    if name == "auto":
        return name
    import torch

    try:
        torch.zeros(1, device=name).cpu()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ValueError(f"PyTorch cannot use the device {name!r} here; pass 'cpu'") from error
    return str(name)
