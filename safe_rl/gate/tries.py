"""Trying one candidate again on fresh episodes, which must not buy it many more chances.

The first try gets δ, and the j-th δ/(j(j+1)). Those later shares add up to a half, so all the tries
of one candidate together err at most 1.5 δ.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from safe_rl._cells import fold
from safe_rl.estimators.trace import Candidate


@dataclass(frozen=True)
class Tries:
    """`Tries` counts the tests that one candidate has had.

    Attributes:
        count: How many tests there were.
        delta: The sum of the δ of those tests.
    """

    count: int = 0
    delta: float = 0.0

    def after(self, delta: float) -> "Tries":
        """Return the tries after one more, at this δ."""
        return Tries(self.count + 1, self.delta + delta)


def delta_of_try(delta: float, number: int) -> float:
    """Return the δ of a candidate's try with this number, counted from 1."""
    return delta if number == 1 else delta / (number * (number + 1))


def name_of(candidate: Candidate) -> str:
    """Return the name under which a candidate's tries are counted."""
    if isinstance(candidate, str):
        return f"column {fold(candidate)}"
    return candidate.fingerprint


def names(candidates: Sequence[Candidate], candidate_id: str | None) -> list[str]:
    """Return the name of each candidate of one test. `candidate_id` names a single candidate."""
    if candidate_id is None:
        return [name_of(candidate) for candidate in candidates]
    if not isinstance(candidate_id, str) or not candidate_id:
        raise ValueError(f"candidate_id is {candidate_id!r}; pass a name, such as 'model-7'")
    if len(candidates) > 1:
        raise ValueError("candidate_id names one candidate; give several columns their own names")
    return [candidate_id]
