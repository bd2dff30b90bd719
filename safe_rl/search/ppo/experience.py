"""Logged episodes as PPO's `train` wants them: as if the running policy had just played them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from scipy.special import log_ndtr, ndtri_exp
from stable_baselines3.common.type_aliases import RolloutBufferSamples

from safe_rl import _trees
from safe_rl.data import behavior
from safe_rl.data.behavior import replay
from safe_rl.data.episodes import Episodes
from safe_rl.policies.gaussian import Gaussian
from safe_rl.policies.sb3.policy import SB3Policy
from safe_rl.policies.view import blocks

_LARGEST_RATIO = 2.0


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


class Experience:
    """Stands in for PPO's rollout buffer.

    Attributes:
        ratios: Of the running policy to the one that took each action, capped.
        batches: How many minibatches make an epoch.
    """

    def __init__(
        self, network: Any, policy: SB3Policy, data: Episodes, rng: np.random.Generator
    ) -> None:
        self._network, self._rng, self.size, self.batches = network, rng, len(data.rewards), 1
        log_probs, actions, inputs = [], [], []
        for rows, distribution in replay(policy, data):
            taken = data.actions[rows]
            log_probs.append(distribution.log_prob(taken))
            is_gaussian = isinstance(distribution, Gaussian)
            actions.append(unclipped(distribution, taken, rng) if is_gaussian else taken)  # type: ignore[arg-type]
            inputs.append(policy.inputs(behavior.view(policy, data, rows), network))
        log_ratios = np.concatenate(log_probs) - data.log_probs
        self.ratios = np.exp(np.minimum(log_ratios, np.log(_LARGEST_RATIO)))
        self._observations = _trees.map(lambda *parts: torch.cat(parts), *inputs)
        self._actions = self.tensor(np.concatenate(actions).reshape(self.size, -1))
        self._blocks = list(blocks(data.observations, policy.memory))

    def tensor(self, values: np.ndarray) -> torch.Tensor:
        """On the learner's device."""
        return torch.as_tensor(values, dtype=torch.float32, device=self._network.device)

    def observations(self, rows: Any) -> Any:
        """The network's inputs at some rows."""
        return _trees.map(lambda x: x[rows], self._observations)

    def some_rows(self, count: int) -> torch.Tensor:
        """Rows drawn at random."""
        return torch.as_tensor(self._rng.integers(self.size, size=count))

    @torch.no_grad()
    def predicted_values(self) -> np.ndarray:
        """The critic's, at every row."""
        parts = [self._network.predict_values(self.observations(rows)) for rows in self._blocks]
        return torch.cat(parts).ravel().cpu().numpy().astype(float)

    @torch.no_grad()
    def fill(self, values: np.ndarray, advantages: np.ndarray, *, with_actor: bool) -> None:
        """Set what PPO learns from. The network must still act as the running policy does."""
        self.values, self.returns = values, values + np.minimum(self.ratios, 1) * advantages
        if not with_actor:
            return
        network, actions = self._network, self._actions
        actions = actions.squeeze(1) if not network.action_space.shape else actions
        scored = [
            network.get_distribution(self.observations(rows)).log_prob(actions[rows])
            for rows in self._blocks
        ]
        rest = (self.tensor(x) for x in (self.ratios * advantages, self.returns))
        self._columns = (self._actions, self.tensor(values), torch.cat(scored), *rest)

    def get(self, batch_size: int) -> Iterator[RolloutBufferSamples]:
        """One epoch's minibatches."""
        for _ in range(self.batches):
            rows = self.some_rows(batch_size)
            yield RolloutBufferSamples(self.observations(rows), *(x[rows] for x in self._columns))
