"""Stacking the DataFrames of a log's files into one, without losing where each row came from."""

import itertools
from dataclasses import dataclass

import numpy as np
import pandas as pd

from safe_rl._cells import find


@dataclass(frozen=True)
class StackedFiles:
    """A `StackedFiles` holds the rows of all the files of a log, one file after another.

    Attributes:
        frame: The rows. Its index is each row's number in its own file, as the user would see it.
        ends: For each file's name, the position in `frame` at which the file's rows end.
    """

    frame: pd.DataFrame
    ends: dict[str, int]

    @property
    def first_source(self) -> str:
        """The name of the first file."""
        return next(iter(self.ends))

    def row_ranges(self) -> list[range]:
        """Return the positions of each file's rows."""
        return [range(start, stop) for start, stop in itertools.pairwise([0, *self.ends.values()])]

    def describe_row(self, row: int) -> str:
        """Return the file and the row number for a position, such as "log.csv, row 12"."""
        file_number = np.searchsorted(list(self.ends.values()), row, "right")
        return f"{list(self.ends)[file_number]}, row {self.frame.index[row]}"


def stack(frames: dict[str, pd.DataFrame], id_columns: list[str]) -> StackedFiles:
    """Stack the frames of several files, which must have the same columns.

    Args:
        frames: Each file's rows, by the name of the file.
        id_columns: The columns that hold the ids of episodes and units.
    """
    first = next(iter(frames.values()))
    names = {_caseless(name): name for name in first.columns}
    parts = [_with_names(frame, names, source) for source, frame in frames.items()]
    ends = dict(zip(frames, itertools.accumulate(map(len, parts)), strict=True))
    if len(parts) == 1:
        return StackedFiles(parts[0], ends)

    for id_column in id_columns:
        name = names.get(find(id_column, names) or "")
        if name is not None and len({part[name].dtype for part in parts}) > 1:
            # Stacked as they are, long whole numbers could turn into floats and lose digits.
            for part in parts:
                part[name] = part[name].convert_dtypes().astype("string").astype(object)
    return StackedFiles(pd.concat(parts), ends)


def _caseless(name: object) -> str:
    """Return a name in lower case. `fold` would not do: a table may have both "a b" and "a_b"."""
    return str(name).strip().lower()


def _with_names(frame: pd.DataFrame, names: dict[str, str], source: str) -> pd.DataFrame:
    """Return a file's frame with its columns spelt as in the first file, which `names` gives."""
    own = pd.Index([_caseless(name) for name in frame.columns])
    if own.has_duplicates:
        raise ValueError(f"{source} has two columns named {own[own.duplicated()][0]!r}; rename one")
    unshared = set(own) ^ set(names)
    if unshared:
        raise ValueError(
            f"{source} differs from the first shard in the column {min(unshared)!r}; align them"
        )
    return frame.set_axis([names[name] for name in own], axis=1)
