"""What a search returns."""

from dataclasses import dataclass, field
from typing import Any

from safe_rl.gate import Rung

# The advice in a refusal, when the logs do not cover a candidate that a search has found.
EXPLORE = "More episodes, or a logging policy that explores more, would help."


@dataclass(frozen=True)
class Proposal:
    """A `Proposal` holds the candidates that a search has found.

    Attributes:
        rungs: The candidates, in the order in which the gate is to test them.
        promising: Whether the first candidate is predicted to pass.
        memory: Numbers and arrays that the search wants back at its next call.
        figures: What the search has to tell a logger, such as PPO's losses.
        obstacle: The reason why there is no candidate, if there is none.
    """

    rungs: list[Rung]
    promising: bool
    memory: dict[str, Any] | None = None
    figures: dict[str, float] = field(default_factory=dict)
    obstacle: str = ""
