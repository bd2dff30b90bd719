"""What a function does on probe rows. A file holds that in place of the function's code."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from safe_rl import _trees
from safe_rl._cells import Table
from safe_rl.policies.rows import made_up

if TYPE_CHECKING:
    import pandas as pd

Answer = Callable[[Table], np.ndarray]  # from rows to their probabilities

_TOLERANCE = 1e-5  # of a probability: another machine sums float32 in another order
_SMALLEST_BATCH = 16  # rows: fewer say little of the features, and are a server's calls
_SAMPLE_ROWS = 8192  # among which a category of one row in a thousand nearly always shows
_FIRST_PROBES = 256  # they only have to notice a change within this process
_MOST_PROBES = 4096  # a change on one row in a thousand then shows 98 times in 100
_MOST_CELLS = 1 << 18  # of the probes, so that a file on wide rows stays near 2 MB
_PROBES_A_ROW = 4  # at most, so that a slow function is not called far more than it was anyway
_MOST_CALLS = 200  # in search of the rows that a function accepts


@dataclass(frozen=True)
class Probes:
    """Made-up rows, and the probabilities that a function gave for them."""

    rows: Table
    probs: np.ndarray

    @classmethod
    def of(cls, answer: Answer, frame: "pd.DataFrame", count: int) -> "Probes | None":
        """Probes like the rows of `frame`. None if the function refuses them, or is random."""
        rows = made_up.rows_like(frame, min(count, _PROBES_A_ROW * len(frame)))
        probs = _answered(answer, rows)
        if probs is None:
            rows = _trees.take(rows, _accepted(answer, rows))
            probs = _answered(answer, rows)
        if probs is None or not len(probs):
            return None
        probes = cls(rows, probs)
        return probes if probes.match(answer) else None

    def match(self, answer: Answer) -> bool:
        """Whether a function gives these probabilities for these rows."""
        probs = _answered(answer, self.rows)
        if probs is None or probs.shape != self.probs.shape:
            return False
        return np.allclose(probs, self.probs, rtol=0, atol=_TOLERANCE)

    def to_state(self) -> dict[str, Any]:
        """Plain values and arrays."""
        return {"rows": _trees.to_state(self.rows), "probs": self.probs}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Probes":
        """The inverse of `to_state`."""
        return cls(_trees.from_state(state["rows"]), state["probs"])


def _answered(answer: Answer, rows: Table) -> np.ndarray | None:
    """The function's probabilities, or None if it refuses the rows."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return answer(rows)
    except Exception:  # the user's code may raise anything at a row that cannot occur
        return None


def _accepted(answer: Answer, rows: Table) -> np.ndarray:
    """The numbers of some rows that the function does not refuse, found by halving."""
    pending = [np.arange(len(_trees.leaves(rows)[0]))]
    accepted: list[int] = []
    for _ in range(_MOST_CALLS):
        if not pending:
            break
        numbers = pending.pop()
        if _answered(answer, _trees.take(rows, numbers)) is not None:
            accepted.extend(numbers)
        elif len(numbers) > 1:
            pending.extend(np.array_split(numbers, 2))
    return np.array(accepted, dtype=int)


class Conduct:
    """What is known of how one function acts. The copies of its policy share it.

    A function does not say what its features hold, so that is learnt from the rows that it scores.
    A sample of them is kept in memory, and is neither stored nor pickled.

    Args:
        stored: The probes of a policy that was loaded, to which nothing is added.
    """

    def __init__(self, stored: list[Probes] | None = None) -> None:
        self._first = stored or []
        self._is_settled = bool(stored)
        self._rng = np.random.default_rng(0)
        self._sample: tuple[pd.DataFrame, np.ndarray] | None = None  # with each row's random rank

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sample": None}

    def note(self, frame: "pd.DataFrame", answer: Answer) -> None:
        """Take in a batch that the function has scored. The first fixes how it acts."""
        if self._is_settled or len(frame) < _SMALLEST_BATCH:
            return
        is_first = self._sample is None and not self._first
        if is_first and (probes := Probes.of(answer, frame, _FIRST_PROBES)):
            self._first = [probes]
        self._sample = self._sampled_with(frame)

    def _sampled_with(self, frame: "pd.DataFrame") -> "tuple[pd.DataFrame, np.ndarray]":
        """A uniform sample of all the rows so far: those that drew the lowest ranks."""
        import pandas as pd

        ranks = self._rng.random(len(frame))
        if self._sample is not None and set(self._sample[0].columns) == set(frame.columns):
            earlier, earlier_ranks = self._sample
            if len(earlier) == _SAMPLE_ROWS and ranks.min() > earlier_ranks[-1]:
                return self._sample
            frame = pd.concat([earlier, frame], ignore_index=True)
            ranks = np.append(earlier_ranks, ranks)
        kept = np.argsort(ranks)[:_SAMPLE_ROWS]
        return frame.iloc[kept], ranks[kept]

    def probes(self, answer: Answer) -> list[Probes]:
        """The probes to store, which span all that the function has scored."""
        if not all(probes.match(answer) for probes in self._first):
            raise ValueError(
                "the function, or something that it reads, has changed since this policy was first "
                "used; it is another policy now, so call from_function again and test that"
            )
        if self._sample is None:
            return self._first
        frame = self._sample[0]
        count = int(np.clip(_MOST_CELLS // frame.shape[1], _FIRST_PROBES, _MOST_PROBES))
        spanning = Probes.of(answer, frame, count)
        return self._first if spanning is None else [*self._first, spanning]
