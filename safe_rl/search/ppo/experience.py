"""Logged episodes as PPO's `train` wants them: as if the running policy had just played them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import log_ndtr, ndtri_exp

from safe_rl import _spaces, _trees
from safe_rl.data import behavior
from safe_rl.data.episodes import Episodes
from safe_rl.policies.gaussian import Gaussian
from safe_rl.policies.sb3.policy import SB3Policy
from safe_rl.policies.view import View, blocks

_LARGEST_RATIO = 2.0
# Converting each minibatch would slow a small network, whose inputs take little room anyway.
_MOST_BYTES_CONVERTED_AHEAD = 32e6


def unclipped(draw: Gaussian, actions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draws that are clipped to these actions. PPO would score one on an edge as a density."""
    actions = actions.reshape(draw.mean.shape).astype(float)
    side = 1.0 * (actions >= draw.high) - (actions <= draw.low)
    if draw.squash:  # PPO takes such actions in [−1, 1]
        return 2 * (actions - draw.low) / (draw.high - draw.low) - 1
    edge = side != 0
    side, mean, deviation = side[edge], draw.mean[edge], np.exp(draw.log_std[edge])
    tail = log_ndtr(side * (mean - actions[edge]) / deviation)
    actions[edge] = mean - side * deviation * ndtri_exp(
        tail + np.log1p(-rng.random(len(tail))) - 1e-12
    )
    return actions


class Minibatch(NamedTuple):
    """What the `train` of PPO, or of MaskablePPO, reads at some steps."""

    observations: Any
    actions: torch.Tensor
    old_values: torch.Tensor
    old_log_prob: torch.Tensor
    advantages: torch.Tensor
    returns: torch.Tensor
    action_masks: torch.Tensor | None


class Experience:
    """Stands in for PPO's rollout buffer.

    Large observations, such as images, stay where the log has them. They are turned into the
    network's inputs a minibatch at a time.

    Attributes:
        size: The number of steps.
        ratios: Of the running policy to the one that took each action, capped.
        batches: How many minibatches make an epoch.
    """

    def __init__(
        self, network: Any, policy: SB3Policy, data: Episodes, rng: np.random.Generator
    ) -> None:
        self._network = network
        self._policy = policy
        self._data = behavior.readable(policy, data)
        self._rng = rng
        self._blocks = blocks(self._data.observations, policy.memory)
        self.size = len(data.rewards)
        self.batches = 1

        log_probs = []
        actions = []
        for rows, distribution in behavior.replay(policy, data):
            taken = data.actions[rows]
            log_probs.append(distribution.log_prob(taken))
            if isinstance(distribution, Gaussian):
                taken = unclipped(distribution, taken, rng)
            actions.append(taken)
        log_ratios = np.concatenate(log_probs) - data.log_probs
        self.ratios = np.exp(np.minimum(log_ratios, np.log(_LARGEST_RATIO)))
        self._actions = self.tensor(np.concatenate(actions).reshape(self.size, -1))
        self._masks = None
        if policy.needs_masks:
            self._masks = torch.tensor(data.masks, device=network.device)

        self._inputs = None
        if self.size * input_bytes(policy) <= _MOST_BYTES_CONVERTED_AHEAD:
            self._inputs = self._converted(slice(None))

    def tensor(self, values: np.ndarray) -> torch.Tensor:
        """The values as float32, on the learner's device."""
        return torch.as_tensor(values, dtype=torch.float32, device=self._network.device)

    def observations(self, rows: slice | torch.Tensor) -> Any:
        """The network's inputs at some rows."""
        if self._inputs is not None:
            return _trees.map(lambda x: x[rows], self._inputs)
        return self._converted(rows if isinstance(rows, slice) else rows.numpy())

    def _converted(self, rows: slice | np.ndarray) -> Any:
        memory = self._policy.memory
        steps = self._data.steps if memory > 1 else None
        view = View.of_rows(self._data.observations, None, steps, rows, memory)
        return self._policy.inputs(view, self._network)

    def some_rows(self, count: int) -> torch.Tensor:
        """Rows drawn at random."""
        return torch.as_tensor(self._rng.integers(self.size, size=count))

    @torch.no_grad()
    def predicted_values(self) -> np.ndarray:
        """The critic's values, at every row."""
        values = np.empty(self.size)
        for rows in self._blocks:
            values[rows] = self._network.predict_values(self.observations(rows)).ravel().cpu()
        return values

    @torch.no_grad()
    def fill(self, values: np.ndarray, advantages: np.ndarray, *, with_actor: bool) -> None:
        """Set what PPO learns from. The network must still act as the running policy does."""
        self.values = values
        self.returns = values + np.minimum(self.ratios, 1) * advantages
        if not with_actor:
            return
        self._log_probs = self.tensor(np.empty(self.size))
        for rows in self._blocks:
            self._log_probs[rows] = self._scored(rows)
        self._values = self.tensor(values)
        self._advantages = self.tensor(self.ratios * advantages)
        self._returns = self.tensor(self.returns)

    def _scored(self, rows: slice) -> torch.Tensor:
        """The network's log-probabilities of the actions at some rows."""
        distribution = self._network.get_distribution(self.observations(rows))
        if self._masks is not None:
            distribution.apply_masking(self._masks[rows])
        actions = self._actions[rows]
        is_scalar = not self._network.action_space.shape
        return distribution.log_prob(actions.squeeze(1) if is_scalar else actions)

    def get(self, batch_size: int) -> Iterator[Minibatch]:
        """One epoch's minibatches."""
        for _ in range(self.batches):
            rows = self.some_rows(batch_size)
            yield Minibatch(
                observations=self.observations(rows),
                actions=self._actions[rows],
                old_values=self._values[rows],
                old_log_prob=self._log_probs[rows],
                advantages=self._advantages[rows],
                returns=self._returns[rows],
                action_masks=None if self._masks is None else self._masks[rows],
            )


def input_bytes(policy: SB3Policy) -> int:
    """The size of one observation once the network has made it float32."""
    parts = _trees.leaves(policy.blueprint.observation_space)
    return 4 * sum(_spaces.values(part) for part in parts)
