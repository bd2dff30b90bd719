"""SB3's `EvalCallback` and its relatives, among the callbacks that an agent is given."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from safe_rl.env_checks import wrappers


def among(callback: Any) -> Iterator[Any]:
    """Yield the callbacks that have an env to evaluate in, however deeply they are nested."""
    if hasattr(callback, "eval_env") and wrappers.is_vec_env(callback.eval_env):
        yield callback
    children = callback if isinstance(callback, list) else getattr(callback, "callbacks", [])
    for child in [*children, getattr(callback, "callback", None)]:
        if child is not None:
            yield from among(child)


def give_masks(callback: Any) -> None:
    """Have each evaluation keep to its env's action masks. Call it after `init_callback`."""
    for evaluator in among(callback):
        evaluator.model = with_masks_of(evaluator.eval_env, evaluator.model)


def with_masks_of(env: Any, actor: Any) -> Any:
    """Wrap an agent or a policy for SB3's `evaluate_policy`, which knows nothing of masks."""
    policy = getattr(actor, "policy", actor)
    if policy.needs_masks and env.has_attr("action_masks"):
        return _AskingForMasks(actor, env)
    return actor


class _AskingForMasks:
    """An `_AskingForMasks` stands for an agent or a policy, and gets its masks from a VecEnv."""

    def __init__(self, actor: Any, env: Any) -> None:
        self._actor = actor
        self._env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(self._actor, name)

    def predict(self, *args: Any, action_masks: Any = None, **kwargs: Any) -> Any:
        if action_masks is None:
            action_masks = np.stack(self._env.env_method("action_masks"))
        return self._actor.predict(*args, action_masks=action_masks, **kwargs)
