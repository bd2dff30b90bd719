"""RecurrentPPO's networks. Their state is carried from step to step, or replayed from a log."""

from typing import Any

import numpy as np
import torch
from torch.nn.utils import rnn

from safe_rl.policies.sb3 import outputs
from safe_rl.policies.sb3.policy import SB3Policy
from safe_rl.policies.view import View, blocks


class RecurrentPolicy(SB3Policy):
    """A `RecurrentPolicy` is what `from_sb3` builds for a network with an LSTM.

    Its state has the shape (n, 2·layers, width): the cells of each layer, then the output of each.
    Acting reads only the last of these, which is the top layer's output.
    """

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
        """Return the state once each row has seen its observation. Zeros begin an episode."""
        if network is None:
            network = self._network
        lstm = network.lstm_actor
        features = self._features(view, network)
        if state is None:
            state = np.zeros((len(view), 2 * lstm.num_layers, lstm.hidden_size), np.float32)
        cells, hidden = features.new_tensor(state).transpose(0, 1).contiguous().chunk(2)
        _, (hidden, cells) = lstm(features[None], (hidden, cells))
        return torch.cat([cells, hidden]).transpose(0, 1).cpu().numpy()

    @torch.no_grad()
    def replayed(self, view: View, steps: np.ndarray) -> np.ndarray:
        """Return the top layer's output, shape (n, 1, width), at each row of whole episodes."""
        episode_starts = np.flatnonzero(steps == 0)[1:].tolist()

        def packed(rows: torch.Tensor) -> rnn.PackedSequence:
            return rnn.pack_sequence(list(rows.tensor_split(episode_starts)), enforce_sorted=False)

        lstm_outputs, _ = self._network.lstm_actor(packed(self._features(view, self._network)))
        # Packing the rows' numbers alike shows where each output belongs, without padding.
        row_numbers = packed(torch.arange(len(steps))).data
        in_order = torch.empty(len(steps), lstm_outputs.data.shape[1])
        in_order[row_numbers] = lstm_outputs.data
        return in_order[:, None].numpy()

    def _parameters(self, view: View, network: Any) -> list[torch.Tensor]:
        if view.states is None or self.fingerprint not in view.states:
            raise ValueError("this policy is recurrent; call its act, predict or log_prob")
        state = view.states[self.fingerprint]
        if network is not self._network:  # another network has a state of its own
            state = self.stepped(view, None, network)
        return outputs.of_actor(network, torch.tensor(state[:, -1], device=network.device))
