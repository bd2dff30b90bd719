"""The facts about a policy on which collection, evaluation and deployment branch."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from safe_rl.policies.view import View


class RecurrentPart(Protocol):
    """A recurrent network, whose state a `View` carries under the network's fingerprint."""

    @property
    def fingerprint(self) -> str: ...

    def stepped(self, view: View, state: np.ndarray | None) -> np.ndarray:
        """Return the state once each row has seen its observation."""

    def replayed(self, view: View, steps: np.ndarray) -> np.ndarray:
        """Return the state at each row of a view that holds episodes from their start."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Traits:
    """`Policy.traits` holds the facts that follow from how a policy was built.

    Args:
        has_state: Whether the policy stacks frames or is recurrent, so that its action depends on
            the earlier steps of the episode.
        recurrent_parts: The recurrent networks that the policy is, or is built from.
        is_point_mass: Whether the policy is deterministic and has Box actions. Such an action has
            neither a probability nor a density, so importance sampling cannot weigh it.
        is_open_ended: Whether the policy's Discrete spaces were read off a log, so that it must
            accept values beyond them.
        lacks_statistics: Whether the policy holds an SB3 network without the observation
            statistics of a `VecNormalize`.
        is_custom: Whether the policy's class is defined outside this package. Nothing stops such a
            policy from being changed.

    Examples:
        >>> import safe_rl as srl
        >>> srl.TabularPolicy.from_probs([[0.5, 0.5]]).traits.has_state
        False
    """

    has_state: bool
    recurrent_parts: tuple[RecurrentPart, ...]
    is_point_mass: bool
    is_open_ended: bool
    lacks_statistics: bool
    is_custom: bool
