"""Which columns of a table play which role, and their cells as arrays."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from safe_rl import _checks
from safe_rl._cells import fold
from safe_rl.data.steps.cells import Steps
from safe_rl.data.tables.dialect import HINT

ROLES = (
    *("episode", "step", "time", "obs", "action", "reward", "action_prob", "action_log_prob"),
    *("action_probs", "action_masks", "done", "truncated", "cost"),
)
# The roles that may span numbered columns, and those columns' stem.
NUMBERED = {
    "obs": "obs",
    "action": "action",
    "action_probs": "action_prob",
    "action_masks": "action_mask",
}
Columns: TypeAlias = Mapping[str, str | Sequence[str] | None]


def mapping(columns: Columns | None) -> dict[str, list[str]]:
    """Folded names by role. A pair written as for `DataFrame.rename` is turned round."""
    if not isinstance(columns or {}, Mapping):
        raise ValueError("columns must map roles to your names, such as {'reward': 'click'}")
    found = {}
    for pair in (columns or {}).items():
        turned = pair[0] not in ROLES[:-1] and pair[1] in ROLES
        role, given = pair[::-1] if turned else pair
        role = _checks.choice("role in columns", role, ROLES)
        names = given if isinstance(given, list | tuple) else [given]
        found[role] = [fold(name) for name in names if name not in (None, "")]
        if len(found[role]) > 1 and role not in NUMBERED:
            raise ValueError(f"{role} takes one column, not {list(names)}; join them into one")
        if not found[role] and role != "time":
            raise ValueError(f"columns gives {role} no name; name its column, or leave it out")
    if {"cost", "reward"} <= found.keys():
        raise ValueError(
            "columns names both a reward and a cost; a limit on a cost is a Constraint"
        )
    return found


def find(header: Sequence[Any], named: dict[str, list[str]], source: str) -> dict[str, list[Any]]:
    """A table's columns for each role that it has. Times take theirs later, by their cells."""
    by_last_resort = sorted(header, key=lambda name: fold(name) == str(name).strip().lower())
    folded = {fold(name): name for name in by_last_resort}
    named = {"reward" if role == "cost" else role: names for role, names in named.items()}
    found: dict[str, list[Any]] = {}
    for role in sorted(ROLES, key=lambda role: role not in named):
        names = named[role] if role in named else _usual(role, folded)
        missing = [name for name in names if name not in folded]
        if missing and (role in named or role == "reward"):
            raise ValueError(
                f"{source} has no column {missing[0]!r}; its header reads "
                f"{list(map(str, header))!s:.200}. Map it with columns (--columns), as "
                f"{role}:NAME{', or as cost:NAME if less is better' * (role == 'reward')}. {HINT}"
            )
        taken = [name for others in found.values() for name in others]
        if names and not missing and (role in named or folded[names[0]] not in taken):
            found[role] = [folded[name] for name in names]
    both = {"action_prob", "action_log_prob"}
    if both <= set(found) and len(unnamed := both - set(named)) == 1:
        del found[unnamed.pop()]
    if [fold(name) for name in found.get("done", [])] == ["terminated"]:
        found.pop("truncated", None)
    return found


def _usual(role: str, folded: Mapping[str, Any]) -> list[str]:
    if role in ("time", "cost"):
        return []
    if role == "done" and "terminated" in folded:
        return ["terminated"]
    if role in folded or role not in NUMBERED:
        return [role]
    matches = (re.fullmatch(rf"{NUMBERED[role]}_(\d+)", name) for name in folded)
    return [match[0] for match in sorted(filter(None, matches), key=lambda match: int(match[1]))]


def check_numbering(found: dict[str, list[Any]], named: dict[str, list[str]]) -> None:
    """Refuse columns for each action whose numbers are not the actions' own."""
    for role in {"action_probs", "action_masks"} & set(found) - set(named):
        numbers = [fold(name).rpartition("_")[2] for name in found[role]]
        if numbers[0].isdigit() and list(map(int, numbers)) != list(range(len(numbers))):
            raise ValueError(
                f"the columns {found[role]!s:.200} do not count up from 0; add any that is "
                "missing, or list the actions that they stand for in action_labels"
            )


def values(
    frame: pd.DataFrame, role: str, names: list[Any], place: Callable[[int], str], decimal: str
) -> Any:
    """The cells of a role's columns."""
    if role == "episode":
        series = frame[names[0]]
        is_text = pd.api.types.infer_dtype(series) == "string"
        return series.str.strip().array if is_text else series.array
    if len(names) == 1:
        return column(frame[names[0]])
    parts = Steps({name: column(frame[name]) for name in names}, {}, place=place, decimal=decimal)
    read = parts.flags if role == "action_masks" else parts.numbers
    return np.column_stack([read(name) for name in names])


def kept(frame: pd.DataFrame, names: list[Any]) -> dict[str, np.ndarray]:
    """The columns without a role, except those that no array of numbers or text can hold."""
    found = {}
    for name in names:
        if not isinstance(_first(frame[name]), bytes | dict):
            with suppress(ValueError):
                cells = _texts(frame[name]) if frame[name].dtype == "str" else column(frame[name])
                if not (cells.ndim > 1 and cells.size and isinstance(cells.flat[0], bytes)):
                    found[str(name).strip()] = cells
    return found


def _texts(series: pd.Series) -> np.ndarray:
    """Without a Python object for each cell."""
    codes, seen = pd.factorize(series, use_na_sentinel=False)
    return seen.to_numpy(object).astype(str)[codes]


def column(series: pd.Series) -> Any:
    """A column as an array. Cells that hold lists become rows, and records a dict of arrays."""
    first = _first(series)
    if isinstance(first, list | tuple | np.ndarray | dict):
        try:
            return _stack(series.tolist())
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(
                f"column {series.name!r} holds lists of unequal length, or has an empty cell; "
                "pad them"
            ) from error
    if isinstance(first, bytes):
        return series.str.decode("utf-8", "backslashreplace").to_numpy()
    if isinstance(series.dtype, pd.DatetimeTZDtype):
        return series.dt.tz_convert(None).to_numpy()
    if isinstance(first, Decimal) or (pd.api.types.is_numeric_dtype(series) and series.hasnans):
        return series.to_numpy(float, na_value=np.nan)
    return series.to_numpy()


def _first(series: pd.Series) -> object:
    """The first cell that is not empty, of a column of Python objects."""
    present = series.notna().to_numpy() if series.dtype == object else np.zeros(0)
    return series.iloc[present.argmax()] if present.any() else None


def _stack(cells: list[Any]) -> Any:
    if isinstance(cells[0], dict):
        return {key: _stack([cell[key] for cell in cells]) for key in cells[0]}
    array = np.array(cells)
    # Parquet gives a nested list as an array of arrays.
    if array.dtype == object and array.size and isinstance(array.flat[0], np.ndarray):
        inner = _stack(array.ravel().tolist())
        return inner.reshape(*array.shape, *inner.shape[1:])
    return array
