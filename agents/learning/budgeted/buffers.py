"""Keeping the learner's buffers true when other policies play in some of its envs."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback

from safe_rl import _trees
from safe_rl.agents.learning.budgeted.lanes import SharedLanes

# The arrays of a rollout buffer that have a row for each step and a column for each env.
_SAMPLE_ARRAYS = (
    "observations",
    "actions",
    "rewards",
    "returns",
    "episode_starts",
    "values",
    "log_probs",
    "advantages",
    "action_masks",
)
# RecurrentPPO's further arrays, which have an axis of layers between those two.
_MEMORY_ARRAYS = ("hidden_states_pi", "cell_states_pi", "hidden_states_vf", "cell_states_vf")


class StoreActionsTaken(BaseCallback):
    """Makes an off-policy learner store the action that was taken, not the one that it chose."""

    def __init__(self, lanes: SharedLanes) -> None:
        super().__init__()
        self._lanes = lanes

    def _on_step(self) -> bool:
        others = ~self._lanes.learner_acted
        if others.any():
            taken = self._lanes.actions[others]
            if isinstance(self.model.action_space, spaces.Box):
                taken = self.model.policy.scale_action(taken)
            self.locals["buffer_actions"][others] = taken
        return True


class KeepOwnSamples(BaseCallback):
    """Makes an on-policy learner train only on steps that its present weights played.

    With one env, it never sees the steps of other policies. With several, it sees them in the envs
    beside its own, and they are overwritten with copies of its own before each update.
    """

    def __init__(self, lanes: SharedLanes, rng: np.random.Generator) -> None:
        super().__init__()
        self._lanes = lanes
        self._rng = rng
        self.has_filled_a_rollout = False
        self._is_own: list[np.ndarray] = []
        self._stale_steps = 0

    def forget_samples(self) -> None:
        """Disown the rollout so far, with the step under way, since the weights have changed."""
        self._stale_steps = len(self._is_own) + 1

    def _on_rollout_start(self) -> None:
        self._is_own = []
        self._stale_steps = 0

    def _on_step(self) -> bool:
        self._is_own.append(self._lanes.learner_acted)
        return True

    def _on_rollout_end(self) -> None:
        self.has_filled_a_rollout = True
        is_own = np.array(self._is_own)
        is_own[: self._stale_steps] = False
        overwrite_foreign_samples(self.locals["rollout_buffer"], is_own, self._rng)


def overwrite_foreign_samples(
    buffer: RolloutBuffer, is_own: np.ndarray, rng: np.random.Generator
) -> None:
    """Overwrite the samples of a full rollout buffer that are not marked, with marked ones.

    The copies are consecutive steps, so that a recurrent network still reads sequences.

    Args:
        buffer: Its advantages have been computed.
        is_own: A flag for each step and env.
        rng: It chooses where the copying starts.
    """
    if is_own.all():
        return
    if not is_own.any():  # there is nothing to learn from
        buffer.advantages[:] = 0
        buffer.returns[:] = buffer.values
        return
    own_envs, own_steps = np.nonzero(is_own.T)
    envs, steps = np.nonzero(~is_own.T)
    chosen = (rng.integers(len(own_steps)) + np.arange(len(steps))) % len(own_steps)
    from_steps = own_steps[chosen]
    from_envs = own_envs[chosen]
    for samples in _arrays(buffer):
        samples[steps, envs] = samples[from_steps, from_envs]
    goes_on = (np.diff(steps, prepend=-2) == 1) & (np.diff(from_steps, prepend=-2) == 1)
    buffer.episode_starts[steps[~goes_on], envs[~goes_on]] = 1


def _arrays(buffer: Any) -> list[np.ndarray]:
    """Return views of all the buffer's arrays, each indexed by step and then by env."""
    held = vars(buffer)
    arrays = [part for name in _SAMPLE_ARRAYS if name in held for part in _trees.leaves(held[name])]
    return arrays + [held[name].swapaxes(1, 2) for name in _MEMORY_ARRAYS if name in held]
