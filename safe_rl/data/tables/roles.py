"""Which columns of a table play which role, and their cells as arrays."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from safe_rl import _checks
from safe_rl._cells import fold, text_array
from safe_rl.data.steps.cells import Steps
from safe_rl.data.tables.dialect import HINT

# These roles are taken by a column of that name, or by one that `columns=` names.
_BY_NAME = (
    *("episode", "step", "obs", "action", "reward", "action_prob", "action_log_prob"),
    *("action_probs", "action_masks", "done", "truncated"),
)
# These are also ordinary names of columns, so only `columns=` gives them.
_BY_REQUEST = ("time", "cost", "terminated", "unit", "weight", "pdrop", "count")
ROLES = (*_BY_NAME, *_BY_REQUEST)
# The columns of these roles are kept beside the others, for subgroups and for `to_frame`.
KEPT = ("time", "unit", "weight", "pdrop")
# The roles that may span numbered columns, and those columns' stem.
NUMBERED = {
    "obs": "obs",
    "action": "action",
    "action_probs": "action_prob",
    "action_masks": "action_mask",
}
Columns: TypeAlias = Mapping[str, str | Sequence[str] | None]


def mapping(columns: Columns | None) -> dict[str, list[str]]:
    """Folded names by role. A role that is set to None has an empty list."""
    if not isinstance(columns or {}, Mapping):
        raise ValueError("columns must map roles to your names, such as {'reward': 'click'}")
    found = {}
    for key, value in (columns or {}).items():
        if (key, value) == ("terminated", "done"):
            continue  # whichever is the column's name, it takes that role unasked
        role, given = (value, key) if _is_turned_round(key, value) else (key, value)
        role = _checks.choice("role in columns", role, ROLES)
        names = given if isinstance(given, list | tuple) else [given]
        found[role] = [fold(name) for name in names if name not in (None, "")]
        if len(found[role]) > 1 and role not in NUMBERED:
            raise ValueError(f"{role} takes one column, not {list(names)}; join them into one")
    if found.get("reward") == [] and not found.get("cost"):
        raise ValueError("columns gives reward no name; name its column, or leave it out")
    if found.get("cost") and found.get("reward"):
        raise ValueError(
            "columns names both a reward and a cost; a limit on a cost is a Constraint"
        )
    for first, second in (("weight", "pdrop"), ("done", "terminated")):
        if found.get(first) and found.get(second):
            raise ValueError(f"columns names both {first} and {second}; keep one of them")
    return found


def _is_turned_round(key: object, value: object) -> bool:
    """Whether a pair is written as for `DataFrame.rename`, with the column's name first."""
    if key in (*_BY_NAME, "time") or value not in ROLES:
        return False
    return key not in ROLES or value in (*_BY_NAME, "time") or value == "cost"


def answered(named: dict[str, list[str]]) -> set[str]:
    """The roles that the user has given a column, or has said that the log lacks."""
    return {"weight" if role == "pdrop" else role for role in named}


def find(header: Sequence[Any], named: dict[str, list[str]], source: str) -> dict[str, list[Any]]:
    """A table's columns for each role that it has. Times take theirs later, by their cells."""
    by_last_resort = sorted(header, key=lambda name: fold(name) == str(name).strip().lower())
    folded = {fold(name): name for name in by_last_resort}
    named = dict(named)
    for alias, role in (("cost", "reward"), ("terminated", "done")):
        if named.get(alias):
            named[role] = named.pop(alias)
    if named.get("terminated") == []:
        named.setdefault("done", ["done"] if "done" in folded else [])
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
    return found


def means_terminated(found: dict[str, list[Any]], named: dict[str, list[str]]) -> bool:
    """Whether the column that ends episodes marks terminal states only, as Gymnasium's does."""
    names = [fold(name) for name in found.get("done", [])]
    return bool(named.get("terminated")) or names == ["terminated"]


def _usual(role: str, folded: Mapping[str, Any]) -> list[str]:
    if role in _BY_REQUEST:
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
        if not isinstance(first_filled(frame[name]), bytes | dict):
            with suppress(ValueError):
                cells = _texts(frame[name]) if frame[name].dtype == "str" else column(frame[name])
                if not (cells.ndim > 1 and cells.size and isinstance(cells.flat[0], bytes)):
                    found[str(name).strip()] = cells
    return found


def _texts(series: pd.Series) -> np.ndarray:
    """Without a Python object for each cell."""
    codes, seen = pd.factorize(series, use_na_sentinel=False)
    return text_array(seen.to_numpy(object))[codes]


def column(series: pd.Series) -> Any:
    """A column as an array. Cells that hold lists become rows, and records a dict of arrays."""
    first = first_filled(series)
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


def first_filled(series: pd.Series) -> object:
    """The first cell that is not empty, of a column of Python objects."""
    present = series.notna().to_numpy() if series.dtype == object else np.zeros(0)
    return series.iloc[present.argmax()] if present.any() else None


def _stack(cells: list[Any]) -> Any:
    if isinstance(cells[0], dict):
        return {key: _stack([cell[key] for cell in cells]) for key in cells[0]}
    innermost = cells
    while isinstance(innermost, list | tuple) and innermost:
        innermost = innermost[0]
    if isinstance(innermost, str):  # NumPy would pad every text to the longest
        array = np.array(cells, dtype=object)
        if any(isinstance(cell, list | tuple) for cell in array.flat):
            raise ValueError("the lists differ in length")
        return text_array(array.flat).reshape(array.shape)
    array = np.array(cells)
    # Parquet gives a nested list as an array of arrays.
    if array.dtype == object and array.size and isinstance(array.flat[0], np.ndarray):
        inner = _stack(array.ravel().tolist())
        return inner.reshape(*array.shape, *inner.shape[1:])
    return array
