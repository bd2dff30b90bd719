"""Reading back the columns in which `to_frame` writes what was declared about a log."""

from collections.abc import Collection
from typing import Any

import pandas as pd

from safe_rl.data import files
from safe_rl.data.ragged import Clipped
from safe_rl.data.steps import units
from safe_rl.data.steps.cells import Steps


def take_clipped(steps: Steps, first_frame: pd.DataFrame) -> Clipped | None:
    """Return how the table says that its clipped actions were scored, or None if it does not say.

    Args:
        steps: The table's columns. The column that says so is taken out of `steps.others`.
        first_frame: The rows of the log's first file.
    """
    written = _take(steps, [files.CLIPPED_COLUMN])
    scorings = set(written.get(files.CLIPPED_COLUMN, ()))
    if not scorings and files.is_collected(first_frame):
        return "mass"
    return scorings.pop() if scorings in ({"mass"}, {"draw"}) else None


def take_roles(steps: Steps, answered: Collection[str]) -> float | None:
    """Use the units, weights and times that `to_frame` wrote, unless the user names others.

    Args:
        steps: The table's columns. Those that `to_frame` added are taken out of `steps.others`.
        answered: The roles that the user has named a column for, or set to None.

    Returns:
        The largest possible sampling weight, if the table gives it.
    """
    written = _take(steps, files.ROLE_COLUMNS)
    if files.UNIT_COLUMN in written and "unit" not in answered:
        steps.unit_hashes = units.hashes_as_written(written[files.UNIT_COLUMN])
    if files.START_COLUMN in written and "time" not in answered:
        steps.start_times = written[files.START_COLUMN].astype(float)
    if files.WEIGHT_COLUMN in written and "weight" not in answered:
        steps.roles["weight"] = written[files.WEIGHT_COLUMN]

    is_weighted = "weight" in steps.roles or "pdrop" in steps.roles
    if is_weighted and files.MAX_WEIGHT_COLUMN in written:
        return float(written[files.MAX_WEIGHT_COLUMN].astype(float).max())
    return None


def _take(steps: Steps, names: Collection[str]) -> dict[str, Any]:
    """Remove these columns from `steps.others`, and return the ones that were there."""
    taken = {name: cells for name, cells in steps.others.items() if name in names}
    steps.others = {name: cells for name, cells in steps.others.items() if name not in taken}
    return taken
