"""The documents of a deployment that learns. Their fields' names are keys of the stored form."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

from gymnasium import Space

from safe_rl import _spaces
from safe_rl._cells import Cell
from safe_rl.data.returns import ReturnSpec
from safe_rl.gate.floors import Floor
from safe_rl.storage.database import Documents

TERMS_KEY = "live/terms"
STANDING_KEY = "live/standing"
AGENT_KEY = "live/agent"  # the bytes of the saved agent
WATCHED_KEY = "live/watched"  # the number of the last episode that the watch has had


class Place(NamedTuple):
    """A place among the episodes, which are in start order.

    Attributes:
        number: The number of the episode before it, or 0 at the beginning.
        count: How many episodes there have been before it.
    """

    number: int = 0
    count: int = 0  # type: ignore[assignment]


@dataclass(frozen=True)
class LiveTerms:
    """What is fixed for all of a deployment's live episodes.

    Attributes:
        wait: As in `Daedalus.deploy`, as are `default_reward` and `max_open`.
        first_label: The label of the first episode. The others count up from it.
    """

    wait: float
    default_reward: float | None
    max_open: int
    first_label: int
    observation_space: Space
    action_space: Space
    action_labels: tuple[Cell, ...] | None
    needs_masks: bool

    def to_state(self) -> dict[str, Any]:
        """Return the stored form."""
        return vars(self) | {
            "observation_space": _spaces.to_state(self.observation_space),
            "action_space": _spaces.to_state(self.action_space),
        }

    @classmethod
    def read(cls, documents: Documents) -> "LiveTerms":
        """Return the terms that a record holds."""
        state = documents.get(TERMS_KEY)
        for name in ("observation_space", "action_space"):
            state[name] = _spaces.from_state(state[name])
        if state["action_labels"] is not None:
            state["action_labels"] = tuple(state["action_labels"])
        return cls(**state)


@dataclass(frozen=True)
class Standing:
    """Where the agent stands. This is small, so it can be read without loading the agent.

    Attributes:
        version: A random text that changes with the saved agent.
        taken: The place up to which the agent has had the episodes.
        missing: How many more episodes its next iteration needs.
        waiting: How many episodes it holds for its next test.
        tests: How many tests the deployment's gate had had, when the agent last went on.
        floor: What the agent has measured for its threshold.
        spec: The agent's spec, whose range may have widened.
        last_decision: The stored form of its latest decision, if it has made one.
    """

    version: str
    taken: Place
    missing: int
    waiting: int
    tests: int
    floor: Floor
    spec: ReturnSpec
    last_decision: dict[str, Any] | None

    def to_state(self) -> dict[str, Any]:
        """Return the stored form."""
        return dataclasses.asdict(self)

    @classmethod
    def read(cls, documents: Documents) -> "Standing":
        """Return the standing that a record holds."""
        state = documents.get(STANDING_KEY)
        state["taken"] = Place(*state["taken"])
        state["floor"] = Floor.from_state(state["floor"])
        state["spec"] = ReturnSpec(**state["spec"])
        return cls(**state)


def is_live(documents: Documents) -> bool:
    """Return whether an agent deployed this record."""
    return documents.has(TERMS_KEY)
