"""What a user's function gives on made-up rows. A file holds that in place of the function's code.

A function does not say what its features hold, so the made-up rows are modelled on a sample of the
rows that it has scored.
"""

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

RowFunction = Callable[[Table], np.ndarray]  # from rows to their action probabilities

_TOLERANCE = 1e-5  # of a probability: another machine sums float32 in another order
_SMALLEST_BATCH = 16  # rows: fewer say little of the features, and are a server's calls
_SAMPLE_ROWS = 8192  # among so many, a category of one row in a thousand nearly always shows
_FIRST_PROBE_ROWS = 256  # the first probe only has to notice a change within this process
_MOST_PROBE_ROWS = 4096  # a change on one row in a thousand then shows 98 times in 100
_MOST_PROBE_CELLS = 1 << 18  # so that a file on wide rows stays near 2 MB
# For each row scored, so that a slow function is not called far more than it was anyway.
_MOST_PROBE_ROWS_PER_ROW = 4
_MOST_CALLS = 200  # an arbitrary limit on the search for the rows that a function accepts


@dataclass(frozen=True)
class RowProbe:
    """A `RowProbe` holds made-up rows, and the probabilities that a function gave for them."""

    rows: Table
    probs: np.ndarray

    @classmethod
    def of(cls, function: RowFunction, frame: "pd.DataFrame", count: int) -> "RowProbe | None":
        """Probe a function on up to `count` rows that are like those of `frame`.

        Return None if the function refuses them all, or does not answer alike twice.
        """
        rows = made_up.rows_like(frame, min(count, _MOST_PROBE_ROWS_PER_ROW * len(frame)))
        probs = _try_call(function, rows)
        if probs is None:
            rows = _trees.take(rows, _accepted_rows(function, rows))
            probs = _try_call(function, rows)
        if probs is None or not len(probs):
            return None
        probe = cls(rows, probs)
        return probe if probe.matches(function) else None

    def matches(self, function: RowFunction) -> bool:
        """Return whether a function gives these probabilities for these rows."""
        probs = _try_call(function, self.rows)
        if probs is None or probs.shape != self.probs.shape:
            return False
        return np.allclose(probs, self.probs, rtol=0, atol=_TOLERANCE)

    def to_state(self) -> dict[str, Any]:
        """Return the probe as plain values and arrays."""
        return {"rows": _trees.to_state(self.rows), "probs": self.probs}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "RowProbe":
        """Return the probe that `to_state` described."""
        return cls(_trees.from_state(state["rows"]), state["probs"])


def _try_call(function: RowFunction, rows: Table) -> np.ndarray | None:
    """Return the function's probabilities, or None if it refuses the rows."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return function(rows)
    except Exception:  # the user's code may raise anything at a row that cannot occur
        return None


def _accepted_rows(function: RowFunction, rows: Table) -> np.ndarray:
    """Return the numbers of some rows that the function does not refuse, found by halving."""
    pending = [np.arange(_trees.length(rows))]
    accepted: list[int] = []
    for _ in range(_MOST_CALLS):
        if not pending:
            break
        numbers = pending.pop()
        if _try_call(function, _trees.take(rows, numbers)) is not None:
            accepted.extend(numbers)
        elif len(numbers) > 1:
            pending.extend(np.array_split(numbers, 2))
    return np.array(accepted, dtype=int)


@dataclass(frozen=True)
class _RowSample:
    """A uniform sample of rows: each row drew a random rank, and the lowest ranks are kept."""

    frame: "pd.DataFrame"
    ranks: np.ndarray  # in ascending order


class ProbeRecorder:
    """A `ProbeRecorder` watches the rows that one function scores, and makes its probes.

    The copies of the function's policy share one recorder. It keeps a sample of the rows in memory,
    which is neither stored nor pickled.

    Args:
        stored: The probes of a policy that was loaded. Nothing is added to them.
    """

    def __init__(self, stored: list[RowProbe] | None = None) -> None:
        self._first_probes = stored or []
        self._was_loaded = bool(stored)
        self._rng = np.random.default_rng(0)
        self._sample: _RowSample | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sample": None}

    def note(self, frame: "pd.DataFrame", function: RowFunction) -> None:
        """Take in a batch that the function has scored. The first batch also gets a probe."""
        if self._was_loaded or len(frame) < _SMALLEST_BATCH:
            return
        if self._sample is None and not self._first_probes:
            probe = RowProbe.of(function, frame, _FIRST_PROBE_ROWS)
            if probe is not None:
                self._first_probes = [probe]
        self._sample = self._sample_with(frame)

    def _sample_with(self, frame: "pd.DataFrame") -> _RowSample:
        """Return a uniform sample of all the rows so far, and of `frame`."""
        import pandas as pd

        ranks = self._rng.random(len(frame))
        earlier = self._sample
        if earlier is not None and set(earlier.frame.columns) == set(frame.columns):
            if len(earlier.frame) == _SAMPLE_ROWS and ranks.min() > earlier.ranks[-1]:
                return earlier
            frame = pd.concat([earlier.frame, frame], ignore_index=True)
            ranks = np.append(earlier.ranks, ranks)
        kept = np.argsort(ranks)[:_SAMPLE_ROWS]
        return _RowSample(frame.iloc[kept], ranks[kept])

    def probes(self, function: RowFunction) -> list[RowProbe]:
        """Return the probes to store: the first, and one that spans all the rows scored since."""
        if not all(probe.matches(function) for probe in self._first_probes):
            raise ValueError(
                "the function, or something that it reads, has changed since this policy was first "
                "used; it is another policy now, so call from_function again and test that"
            )
        if self._sample is None:
            return self._first_probes
        frame = self._sample.frame
        affordable_rows = _MOST_PROBE_CELLS // frame.shape[1]
        count = int(np.clip(affordable_rows, _FIRST_PROBE_ROWS, _MOST_PROBE_ROWS))
        spanning = RowProbe.of(function, frame, count)
        return self._first_probes if spanning is None else [*self._first_probes, spanning]
