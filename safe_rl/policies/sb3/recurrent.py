"""RecurrentPPO's networks. Their state is carried from step to step, or replayed from a log."""

from typing import Any

import numpy as np
import torch
from torch.nn.utils import rnn

from safe_rl.policies.sb3 import outputs
from safe_rl.policies.sb3.policy import SB3Policy
from safe_rl.policies.view import View, blocks


class RecurrentPolicy(SB3Policy):
    """Built by `from_sb3`. A row of its state is the LSTM's cells, then its layers' outputs."""

    @property
    def _recurrent(self) -> tuple["RecurrentPolicy", ...]:  # type: ignore[override]
        return (self,)

    def _features(self, view: View, network: Any) -> torch.Tensor:
        pieces = (
            self.inputs(view[rows], network) for rows in blocks(view.observations, self.memory)
        )
        return torch.cat([outputs.actor_features(network, piece) for piece in pieces])

    @torch.no_grad()
    def stepped(self, view: View, state: np.ndarray | None, network: Any = None) -> np.ndarray:
        """The state once each row has seen its observation; a row of zeros begins an episode."""
        network = self._network if network is None else network
        lstm, features = network.lstm_actor, self._features(view, network)
        if state is None:
            state = np.zeros((len(view), 2 * lstm.num_layers, lstm.hidden_size), np.float32)
        cells, hidden = features.new_tensor(state).transpose(0, 1).contiguous().chunk(2)
        hidden, cells = lstm(features[None], (hidden, cells))[1]
        return torch.cat([cells, hidden]).transpose(0, 1).cpu().numpy()

    @torch.no_grad()
    def replayed(self, view: View, steps: np.ndarray) -> np.ndarray:
        """The LSTM's output at rows that hold episodes from their start; shape (n, 1, width)."""
        starts = np.flatnonzero(steps == 0)[1:].tolist()
        episodes = list(self._features(view, self._network).tensor_split(starts))
        packed = self._network.lstm_actor(rnn.pack_sequence(episodes, enforce_sorted=False))[0]
        data = torch.empty(len(steps), packed.data.shape[1])
        # Packing the rows' numbers alike shows where each output belongs, without padding.
        numbers = list(torch.arange(len(steps)).tensor_split(starts))
        data[rnn.pack_sequence(numbers, enforce_sorted=False).data] = packed.data
        return data[:, None].numpy()

    def _parameters(self, view: View, network: Any) -> list[torch.Tensor]:
        if view.states is None or self.fingerprint not in view.states:
            raise ValueError("this policy is recurrent; call its act, predict or log_prob")
        state = view.states[self.fingerprint]
        if network is not self._network:  # another network has a state of its own
            state = self.stepped(view, None, network)
        return outputs.of_actor(network, torch.tensor(state[:, -1], device=network.device))
