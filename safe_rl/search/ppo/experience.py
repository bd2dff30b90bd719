"""Logged episodes as PPO's `train` wants them: as if the running policy had just played them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import log_ndtr, ndtri_exp

from safe_rl import _spaces, _trees
from safe_rl.data import scoring
from safe_rl.data.episodes import Episodes
from safe_rl.policies.gaussian import Gaussian
from safe_rl.policies.sb3.policy import SB3Policy
from safe_rl.policies.view import View, blocks
from safe_rl.search.critic import capped_ratios

# Converting each minibatch would slow a small network, whose inputs take little room anyway.
_MOST_BYTES_CONVERTED_AHEAD = 32e6


def unclipped(draw: Gaussian, actions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the actions as PPO's buffer would hold them, which is before they were clipped.

    The log has only the clipped action. So one on an edge of its space is replaced by a fresh draw
    from the Gaussian's tail beyond that edge.
    """
    actions = actions.reshape(draw.mean.shape).astype(float)
    if draw.squash:  # such actions are never clipped, and PPO takes them in [−1, 1]
        return 2 * (actions - draw.low) / (draw.high - draw.low) - 1
    sides = 1.0 * (actions >= draw.high) - (actions <= draw.low)  # +1, −1, or 0 for the inside
    on_edge = sides != 0
    side = sides[on_edge]
    mean = draw.mean[on_edge]
    std = np.exp(draw.log_std[on_edge])
    # Invert the tail's distribution function, in logarithms because the tail may be very thin.
    log_tail_mass = log_ndtr(side * (mean - actions[on_edge]) / std)
    log_uniform = np.log1p(-rng.random(len(log_tail_mass)))
    actions[on_edge] = mean - side * std * ndtri_exp(log_tail_mass + log_uniform - 1e-12)
    return actions


class Minibatch(NamedTuple):
    """A `Minibatch` holds what the `train` of PPO, or of MaskablePPO, reads at some steps."""

    observations: Any
    actions: torch.Tensor
    old_values: torch.Tensor
    old_log_prob: torch.Tensor
    advantages: torch.Tensor
    returns: torch.Tensor
    action_masks: torch.Tensor | None


class Experience:
    """An `Experience` stands in for PPO's rollout buffer.

    Large observations, such as images, stay where the log has them. They are turned into the
    network's inputs a minibatch at a time.

    Attributes:
        size: The number of steps.
        ratios: The capped importance ratios of the running policy to the one that took each action.
        batches: How many minibatches make an epoch.
    """

    def __init__(
        self, network: Any, policy: SB3Policy, data: Episodes, rng: np.random.Generator
    ) -> None:
        self._network = network
        self._policy = policy
        self._data = scoring.readable(policy, data)
        self._rng = rng
        self._blocks = blocks(self._data.observations, policy.memory)
        self.size = len(data.rewards)
        self.batches = 1

        log_probs = []
        actions = []
        for rows, distribution in scoring.replay(policy, data):
            taken = data.actions[rows]
            log_probs.append(distribution.log_prob(taken))
            if isinstance(distribution, Gaussian):
                taken = unclipped(distribution, taken, rng)
            actions.append(taken)
        self.ratios = capped_ratios(np.concatenate(log_probs) - data.log_probs)
        self._actions = self.tensor(np.concatenate(actions).reshape(self.size, -1))
        self._masks = None
        if policy.needs_masks:
            self._masks = torch.tensor(data.masks, device=network.device)

        self._inputs = None
        if self.size * input_bytes(policy) <= _MOST_BYTES_CONVERTED_AHEAD:
            self._inputs = self._converted(slice(None))

    def tensor(self, values: np.ndarray) -> torch.Tensor:
        """Return the values as float32, on the learner's device."""
        return torch.as_tensor(values, dtype=torch.float32, device=self._network.device)

    def observations(self, rows: slice | torch.Tensor) -> Any:
        """Return the network's inputs at some rows."""
        if self._inputs is not None:
            return _trees.map(lambda x: x[rows], self._inputs)
        return self._converted(rows if isinstance(rows, slice) else rows.numpy())

    def _converted(self, rows: slice | np.ndarray) -> Any:
        memory = self._policy.memory
        steps = self._data.steps if memory > 1 else None
        view = View.of_rows(self._data.observations, None, steps, rows, memory)
        return self._policy.inputs(view, self._network)

    def random_rows(self, count: int) -> torch.Tensor:
        """Return the numbers of some rows, drawn at random with replacement."""
        return torch.as_tensor(self._rng.integers(self.size, size=count))

    @torch.no_grad()
    def predicted_values(self) -> np.ndarray:
        """Return the critic's value at every row."""
        values = np.empty(self.size)
        for rows in self._blocks:
            values[rows] = self._network.predict_values(self.observations(rows)).ravel().cpu()
        return values

    @torch.no_grad()
    def fill(self, values: np.ndarray, advantages: np.ndarray, *, with_actor: bool) -> None:
        """Set what PPO learns from. The network must still act as the running policy does.

        Args:
            with_actor: Set all that `train` reads, and not only the critic's targets in `returns`.
        """
        self.values = values
        self.returns = values + np.minimum(self.ratios, 1) * advantages
        if not with_actor:
            return
        self._log_probs = self.tensor(np.empty(self.size))
        for rows in self._blocks:
            self._log_probs[rows] = self._log_probs_at(rows)
        self._values = self.tensor(values)
        self._advantages = self.tensor(self.ratios * advantages)
        self._returns = self.tensor(self.returns)

    def _log_probs_at(self, rows: slice) -> torch.Tensor:
        """Return the network's log-probabilities of the actions at some rows."""
        distribution = self._network.get_distribution(self.observations(rows))
        if self._masks is not None:
            distribution.apply_masking(self._masks[rows])
        actions = self._actions[rows]
        is_scalar = not self._network.action_space.shape
        return distribution.log_prob(actions.squeeze(1) if is_scalar else actions)

    def get(self, batch_size: int) -> Iterator[Minibatch]:
        """Yield one epoch's minibatches. PPO's `train` calls this by its name."""
        for _ in range(self.batches):
            rows = self.random_rows(batch_size)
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
    """Return the size of one observation, once the network has made it float32."""
    parts = _trees.leaves(policy.blueprint.observation_space)
    return 4 * sum(_spaces.values(part) for part in parts)
