"""Reading a candidate policy that is given as columns of a log."""

import numpy as np

from safe_rl._cells import find, fold
from safe_rl.data import implied
from safe_rl.data.labelled import CATEGORY, FEATURE
from safe_rl.data.ragged import Ragged
from safe_rl.data.steps import rounding
from safe_rl.data.steps.cells import Steps
from safe_rl.data.steps.probabilities import TOLERANCE

_SUM_TOLERANCE = 1e-8  # NumPy's default absolute tolerance, to which rounding's share is added


def log_probs(name: str, data: Ragged) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a candidate's log-probabilities of the action taken, and of every action.

    They come from the column `name`, from the columns `name_0`, `name_1`, …, or from both, in any
    letter case. Where two actions were declared, the one column gives the other action's too.

    The second result is None if the log lacks it. It is also None if the column `name` is there,
    and the logging policy's whole table is not.
    """
    by_folded_name = {fold(key): values for key, values in data.columns.items()}
    column = data.columns.get(name, by_folded_name.get(fold(name)))
    columns_by_action = implied.columns_for_each_action(name, data)
    if column is None and not columns_by_action:
        raise ValueError(
            f"the log has no column {name!r}; name one of {list(data.columns)!s:.300}, "
            "or pass a policy"
        )
    role = data.roles.get(find(name, data.roles) or "")
    if column is not None and role in (FEATURE, CATEGORY, "obs"):
        raise ValueError(
            f"{name!r} is read as a feature, and as a policy's probability of the action taken, "
            "which nobody knows before acting; leave it out of features, or name another column"
        )
    taken = None if column is None else _as_log_probs(name, column, data)
    n_actions = None if data.all_log_probs is None else data.all_log_probs.shape[1]

    if taken is not None and (n_actions is None or len(columns_by_action) < n_actions):
        if n_actions == 2 and implied.has_two_declared_actions(data):
            return taken, implied.table_of_two(taken, data.actions)
        return taken, None

    log_columns = [
        _as_log_probs(f"{name}_{action}", cells, data)
        for action, cells in enumerate(columns_by_action[:n_actions])
    ]
    table = np.array(log_columns).T
    taken = _checked_taken(name, table, data, n_columns=len(columns_by_action), stated=taken)
    return taken, table


def _checked_taken(
    name: str, table: np.ndarray, data: Ragged, *, n_columns: int, stated: np.ndarray | None
) -> np.ndarray:
    """Return the entries of a candidate's table for the actions taken, after checking the table.

    Args:
        name: The stem of the columns' names.
        table: The candidate's log-probabilities, with shape (steps, actions).
        data: The log.
        n_columns: The number of columns `name_0`, `name_1`, … that the log has.
        stated: The log-probabilities from the column `name`, if the log has that too.
    """
    actions = data.actions
    has_one_a_row = actions is not None and actions.size == len(table)
    if not has_one_a_row or not np.isin(actions, range(n_columns)).all():
        raise ValueError(
            f"the columns {name}_0 to {name}_{n_columns - 1} need an action column with those "
            f"numbers; map it with columns and action_labels, or add a column {name!r}"
        )
    taken = table[np.arange(len(table)), actions.astype(int).ravel()]

    # A rounded column is taken at its lower limit, up to a whole unit below its true value.
    lost = 0 if data.column_decimals is None else n_columns * 10.0**-data.column_decimals
    sums_to_one = np.allclose(np.exp(table).sum(axis=1), 1, atol=lost + _SUM_TOLERANCE)
    agrees = stated is None or np.allclose(taken, stated, rtol=0, atol=TOLERANCE)
    if not (sums_to_one and agrees):
        also = "" if stated is None else f" and agree with {name}"
        raise ValueError(f"the columns {name}_0, … must sum to 1{also}; fix them")
    return taken


def _as_log_probs(name: str, column: np.ndarray, data: Ragged) -> np.ndarray:
    """Return a column as log-probabilities. One with `log_prob` in its name holds them already."""
    if column.ndim != 1:
        raise ValueError(f"column {name!r} must hold one number a row; it has shape {column.shape}")
    row_numbers = range(len(column)) if data.rows is None else data.rows
    steps = Steps(
        roles={name: column},
        others={},
        describe_row=lambda row: f"row {row_numbers[row]}",
        decimal=None,
    )
    values = steps.numbers(name)

    if "logprob" not in fold(name).replace("_", ""):
        steps.refuse(name, values < 0, "is negative; name a column of logarithms '…_log_prob'")
        if data.column_decimals is None:
            rounding.warn_if_rounded(name, values)
        elif rounding.on_grid(values, 10.0**data.column_decimals).all():
            # The lower limit of a rounded probability can only lower the bound.
            values = np.maximum(values - rounding.half_unit(data.column_decimals), 0)
        with np.errstate(divide="ignore"):
            values = np.log(values)

    is_above_one = values > TOLERANCE
    if is_above_one.any() and not data.has_densities:
        steps.refuse(name, is_above_one, "means a probability above 1; fix the column")
    return values
