"""The roles that a table from `to_frame` states by itself."""

from collections.abc import Collection

from safe_rl.data import files
from safe_rl.data.steps import units
from safe_rl.data.steps.cells import Steps


def take_roles(steps: Steps, answered: Collection[str]) -> float | None:
    """Take up the units, weights and times that `to_frame` wrote, unless others are named.

    Args:
        steps: The table's columns. Those that `to_frame` added are taken out of its others.
        answered: The roles that the user has named a column for, or set to None.

    Returns:
        The largest possible weight, if the table says what that is.
    """
    written = {name: steps.others[name] for name in files.ROLE_COLUMNS if name in steps.others}
    steps.others = {name: x for name, x in steps.others.items() if name not in written}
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
