"""A candidate that is given as columns of a log."""

import numpy as np

from safe_rl._cells import fold
from safe_rl.data import implied
from safe_rl.data.ragged import Ragged
from safe_rl.data.steps import rounding
from safe_rl.data.steps.cells import Steps


def log_probs(name: str, data: Ragged) -> tuple[np.ndarray, np.ndarray | None]:
    """Of the action taken, and of every action if the log's own are there to compare them with.

    They come from the column `name`, from `name_0`, `name_1`, …, or from both, in any letter case.
    Where two actions were declared, the one column gives the other action's too.
    """
    columns = {fold(key): values for key, values in data.columns.items()}
    stem = fold(name)
    own = data.columns.get(name, columns.get(stem))
    each = implied.columns_for_each_action(name, data)
    if own is None and not each:
        raise ValueError(
            f"the log has no column {name!r}; name one of {list(data.columns)!s:.300}, "
            "or pass a policy"
        )
    taken = None if own is None else _column(name, own, data)
    width = None if data.all_log_probs is None else data.all_log_probs.shape[1]
    if taken is not None and (width is None or len(each) < width):
        if width == 2 and implied.has_two_declared_actions(data):
            return taken, implied.table_of_two(taken, data.actions)
        return taken, None
    table = np.array([_column(f"{name}_{a}", c, data) for a, c in enumerate(each[:width])]).T
    actions = data.actions
    if (
        actions is None
        or actions.size != len(table)
        or not np.isin(actions, range(len(each))).all()
    ):
        raise ValueError(
            f"the columns {name}_0 to {name}_{len(each) - 1} need an action column with those "
            f"numbers; map it with columns and action_labels, or add a column {name!r}"
        )
    listed = table[np.arange(len(table)), actions.astype(int).ravel()]
    lowered = 0 if data.column_decimals is None else len(each) * 10.0**-data.column_decimals
    sums_to_one = np.allclose(np.exp(table).sum(axis=1), 1, atol=lowered + 1e-8)
    if not sums_to_one or not (taken is None or np.allclose(listed, taken, rtol=0, atol=1e-6)):
        also = "" if taken is None else f" and agree with {name}"
        raise ValueError(f"the columns {name}_0, … must sum to 1{also}; fix them")
    return listed, None if width is None else table


def _column(name: str, column: np.ndarray, data: Ragged) -> np.ndarray:
    """As log-probabilities. A column named with `log_prob` holds them already."""
    rows = range(len(column)) if data.rows is None else data.rows
    steps = Steps({name: column}, {}, place=lambda row: f"row {rows[row]}", decimal=None)
    if column.ndim != 1:
        raise ValueError(f"column {name!r} must hold one number a row; it has shape {column.shape}")
    values = steps.numbers(name)
    if "logprob" not in fold(name).replace("_", ""):
        steps.refuse(name, values < 0, "is negative; name a column of logarithms '…_log_prob'")
        if data.column_decimals is None:
            rounding.warn_if_rounded(name, values)
        elif rounding.on_grid(values, 10.0**data.column_decimals).all():
            values = np.maximum(values - rounding.half_unit(data.column_decimals), 0)
        with np.errstate(divide="ignore"):
            values = np.log(values)
    if (above := values > 1e-6).any() and not data.has_densities:
        steps.refuse(name, above, "means a probability above 1; fix the column")
    return values
