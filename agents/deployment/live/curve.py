"""The learning curve of a deployment's agent, from the entries of its record."""

from dataclasses import dataclass, field

from safe_rl.agents.learning.iteration import Iteration
from safe_rl.gate.record import Record
from safe_rl.storage.database import Entry

_TYPE = "iteration"


@dataclass
class CurvePoint:
    """One iteration of the agent.

    Attributes:
        episodes: How many episodes the agent had had by its end.
        mean_return: The mean return of its episodes.
        floor: The floor in force, or None against "incumbent".
        marks: Each "promotion", "rollback" and "alarm" between this iteration and the next.
    """

    episodes: int
    mean_return: float
    floor: float | None
    marks: set[str] = field(default_factory=set)


def entry_for(iteration: Iteration) -> Entry:
    """Return the entry that adds an iteration to the curve."""
    decision = iteration.decision
    return {
        "type": _TYPE,
        "episodes": iteration.episodes,
        "mean_return": iteration.mean_return,
        "floor": None if decision.bound.relative else decision.threshold,
    }


def curve_of(record: Record) -> list[CurvePoint]:
    """Return a point for each iteration that a record holds."""
    points: list[CurvePoint] = []
    for entry in record.entries():
        if entry["type"] == _TYPE:
            points.append(CurvePoint(entry["episodes"], entry["mean_return"], entry["floor"]))
        elif entry["type"] == "event" and points:
            event = entry["event"]
            points[-1].marks.add("promotion" if event["policy"] else event["action"])
    return points
