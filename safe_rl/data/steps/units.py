"""The unit that each episode belongs to, such as a user or a school."""

import numpy as np
import pandas as pd

from safe_rl._cells import is_text, text_array
from safe_rl._random import mix
from safe_rl.data.steps.cells import Steps, as_arrays
from safe_rl.data.steps.grouping import LOST_DIGITS, Grouping, has_lost_digits, per_episode

# A whole number as exports write it: 7, 007 or 7.0. Eighteen digits always fit into an int64.
_WHOLE_NUMBER = r"^([-+]?\d{1,18})(?:\.0*)?$"
_LARGEST_WHOLE_NUMBER = 10**18 - 1
_MISSING = ("", "nan", "none", "null", "<na>", "nat", "n/a", "#n/a", "\\n")


def hashes(cells: np.ndarray) -> np.ndarray:
    """Return a nonzero hash of each id, or 0 where the id is missing.

    One id has one hash, whether a file stores it as an integer, as a float or as text.
    """
    # Half the limit leaves room for the rounding in the conversion to floats.
    if cells.dtype.kind in "iu" and np.abs(cells.astype(float)).max() < _LARGEST_WHOLE_NUMBER / 2:
        return _nonzero(mix(cells.astype(np.int64).view(np.uint64)))
    if not is_text(cells):
        codes, distinct = pd.factorize(cells, use_na_sentinel=False)
        return hashes(text_array(distinct.tolist()))[codes]
    ids = pd.Series(cells.astype(object), dtype="string[pyarrow]").str.strip()
    is_whole = ids.str.match(_WHOLE_NUMBER).to_numpy(bool)
    digits = ids[is_whole].str.replace(r"^\+|\.0*$", "", regex=True)
    keys = np.empty(len(ids), dtype=np.uint64)
    keys[is_whole] = digits.astype("int64[pyarrow]").to_numpy(np.int64).view(np.uint64)
    keys[~is_whole] = pd.util.hash_array(ids[~is_whole].to_numpy(object), categorize=False)
    is_missing = ids.str.lower().isin(_MISSING).to_numpy(bool)
    return np.where(is_missing, np.uint64(0), _nonzero(mix(keys)))


def _nonzero(values: np.ndarray) -> np.ndarray:
    return np.maximum(values, np.uint64(1))


def as_written(units: np.ndarray) -> np.ndarray:
    """Return hashes as text for a table, since a spreadsheet would round such long numbers."""
    return np.array([f"unit-{unit:016x}" for unit in units.tolist()], dtype=object)


def hashes_as_written(cells: np.ndarray) -> np.ndarray:
    """Return the hashes from which `as_written` made these cells."""
    codes, distinct = pd.factorize(cells, use_na_sentinel=False)
    try:
        units = [int(str(cell).removeprefix("unit-"), 16) for cell in distinct]
        return np.array(units, dtype=np.uint64)[codes]
    except (ValueError, OverflowError) as error:
        raise ValueError(
            "the column of units that to_frame wrote has been changed; write it again, or name "
            "another with columns={'unit': ...}"
        ) from error


def of_episodes(steps: Steps, episodes: Grouping) -> np.ndarray | None:
    """Return the hash of each episode's unit, or None if the log has no units."""
    if steps.unit_hashes is not None:
        return steps.unit_hashes[episodes.first_rows]
    if "unit" not in steps.roles:
        return None
    cells = as_arrays(steps.roles["unit"])
    units = hashes(cells)
    steps.refuse("unit", units == 0, "is missing; give every row the id of its unit")
    if cells.dtype.kind == "f":
        steps.refuse("unit", has_lost_digits(cells), LOST_DIGITS)
    return per_episode(steps, episodes, "unit", units)
