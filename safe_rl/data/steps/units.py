"""The unit that each episode belongs to, such as a user or a school."""

import numpy as np
import pandas as pd

from safe_rl._cells import is_text, text_array
from safe_rl._random import mix
from safe_rl.data.steps.cells import Steps, as_arrays
from safe_rl.data.steps.order import Grouping, per_episode

# A whole number as exports write it: 7, 007 or 7.0. Eighteen digits always fit into an int64.
_WHOLE_NUMBER = r"^([-+]?\d{1,18})(?:\.0*)?$"
_LARGEST_WHOLE_NUMBER = 10**18 - 1
_MISSING = ("", "nan", "none", "null", "<na>", "nat", "n/a", "#n/a", "\\n")


def hashes(cells: np.ndarray) -> np.ndarray:
    """A nonzero hash of each id, or 0 where the id is missing.

    One id has one hash, whether a file stores it as an integer, as a float or as text.
    """
    if cells.dtype.kind in "iu" and np.abs(cells.astype(float)).max() < _LARGEST_WHOLE_NUMBER / 2:
        return _nonzero(mix(cells.astype(np.int64).view(np.uint64)))
    if not is_text(cells):
        codes, distinct = pd.factorize(cells, use_na_sentinel=False)
        return hashes(text_array(distinct.tolist()))[codes]
    ids = pd.Series(cells.astype(object), dtype="string[pyarrow]").str.strip()
    whole = ids.str.match(_WHOLE_NUMBER).to_numpy(bool)
    digits = ids[whole].str.replace(r"^\+|\.0*$", "", regex=True)
    keys = np.empty(len(ids), dtype=np.uint64)
    keys[whole] = digits.astype("int64[pyarrow]").to_numpy(np.int64).view(np.uint64)
    keys[~whole] = pd.util.hash_array(ids[~whole].to_numpy(object), categorize=False)
    missing = ids.str.lower().isin(_MISSING).to_numpy(bool)
    return np.where(missing, np.uint64(0), _nonzero(mix(keys)))


def _nonzero(values: np.ndarray) -> np.ndarray:
    return np.maximum(values, np.uint64(1))


def as_written(units: np.ndarray) -> np.ndarray:
    """Hashes as text for a table, where a spreadsheet would round so long a number."""
    return np.array([f"unit-{unit:016x}" for unit in units.tolist()], dtype=object)


def hashes_as_written(cells: np.ndarray) -> np.ndarray:
    """The hashes that `as_written` gave these cells."""
    codes, distinct = pd.factorize(cells, use_na_sentinel=False)
    try:
        units = [int(str(cell).removeprefix("unit-"), 16) for cell in distinct]
        return np.array(units, dtype=np.uint64)[codes]
    except (ValueError, OverflowError) as error:
        raise ValueError(
            "the column of units that to_frame wrote has been changed; write it again, or name "
            "another with columns={'unit': ...}"
        ) from error


def of_episodes(steps: Steps, rows: Grouping) -> np.ndarray | None:
    """The hash of each episode's unit, if the log has units."""
    if steps.unit_hashes is not None:
        return steps.unit_hashes[rows.first_rows]
    if "unit" not in steps.roles:
        return None
    cells = as_arrays(steps.roles["unit"])
    units = hashes(cells)
    steps.refuse("unit", units == 0, "is missing; give every row the id of its unit")
    if cells.dtype.kind == "f":
        steps.refuse(
            "unit",
            np.spacing(np.abs(cells)) > 1,
            "has lost digits, so that several ids may have become one; export the ids as text",
        )
    return per_episode(steps, rows, "unit", units)
