"""A log's columns by role, read as numbers or flags, with errors that point at a cell."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from safe_rl import _trees
from safe_rl._cells import text_array

_FLAGS = {"true": 1, "1": 1, "1.0": 1, "yes": 1, "false": 0, "0": 0, "0.0": 0, "no": 0}
_NOT_A_FLAG = -1
# Ways to write a number that are refused, each with advice of its own.
_WITH_THOUSANDS = r"[-+]?[1-9]\d{0,2}(?:([.,'’ \xa0\u202f])\d{3})+(?:[.,]\d+)?"  # 1,250.5 or 1 250
_WITH_DOTTED_THOUSANDS = r"[-+]?[1-9]\d{0,2}(?:\.\d{3})+"  # 1.250
_WITH_DECIMAL_COMMA = r"[-+]?\d*,\d+(?:[eE][-+]?\d+)?"  # 0,5
_PERCENTAGE = r"[-+\d.,\s]+%"


@dataclass
class Steps:
    """A `Steps` holds a log's columns, with a row for each step, in the order of the log.

    It also knows how the user would name each cell, so that an error can point at it.

    Attributes:
        roles: The cells of each role, such as "reward". A role whose value is None is left out.
        others: The other columns by name, which `Episodes.columns` keeps.
        names: The user's name for each role's column, where it differs.
        describe_row: Names a row for the user, given its position.
        row_numbers: The numbers by which the user knows the rows; their positions by default.
        row_labels: Episode labels for a log without an episode column; positions by default.
        file_ends: For each file's name, the position at which its rows end.
        decimal: The decimal mark that the log was read with, or None if that is not known.
        logged_actions: The actions before any labels became numbers.
        column_roles: The role of each of the user's columns that has one.
        features: Raw cells by name, which take the place of the observations.
        action_labels: The action labels, if the user listed them.
        unit_hashes: Each row's unit, in a table that `to_frame` wrote.
        start_times: The start of each row's episode, in a table that `to_frame` wrote.
        done_means_terminated: Whether `done` marks terminal states only, and not time limits.
        unhashed: The names in `others` that play no part in an episode's identity.
    """

    roles: dict[str, Any]
    others: Mapping[str, Any]
    names: Mapping[str, str] = field(default_factory=dict)
    describe_row: Callable[[int], str] = lambda row: f"row {row}"
    row_numbers: Any = None
    row_labels: np.ndarray | None = None
    file_ends: Mapping[str, int] = field(default_factory=dict)
    decimal: str | None = "."
    logged_actions: Any = None
    column_roles: dict[str, str] = field(default_factory=dict)
    features: dict[str, np.ndarray] = field(default_factory=dict)
    action_labels: tuple[Any, ...] | None = None
    unit_hashes: np.ndarray | None = None
    start_times: np.ndarray | None = None
    done_means_terminated: bool = False
    unhashed: Collection[str] = ()

    def __post_init__(self) -> None:
        self.roles = {role: values for role, values in self.roles.items() if values is not None}
        if self.logged_actions is None:
            self.logged_actions = self.roles.get("action")

    @property
    def rewards_are_costs(self) -> bool:
        """Whether the role "reward" holds costs, whose negatives are the rewards."""
        return "cost" in self.column_roles.values()

    def name_of(self, role: str) -> str:
        """Return the user's name for a role's column."""
        return self.names.get(role, role)

    def file_of(self, rows: np.ndarray) -> np.ndarray:
        """Return the number of the file that holds each of these rows."""
        return np.searchsorted(list(self.file_ends.values()), rows, "right")

    def refuse(self, role: str, wrong: np.ndarray, problem: str, rows: Any = None) -> None:
        """Raise a `ValueError` that points at the first wrong cell, if there is one.

        Args:
            role: A role, or the name of one of the other columns.
            wrong: Marks the wrong cells.
            problem: Ends the message, whose subject is the cell: "is negative; fix it".
            rows: The position in the log of each row of `wrong`, if they are not the same.
        """
        if not wrong.any():
            return
        first = int(np.argwhere(wrong)[0, 0])
        row = first if rows is None else int(rows[first])
        column = self.roles[role] if role in self.roles else self.others[role]
        cell = _trees.leaves(as_arrays(column))[0][row : row + 1]
        if cell.dtype.kind in "mM":
            cell = cell.astype(str)
        raise ValueError(
            f"{self.describe_row(row)}, column {self.name_of(role)!r}: "
            f"{cell.tolist()[0]!r:.60} {problem}"
        )

    def numbers(self, role: str) -> np.ndarray:
        """Return a role's cells as floats, and refuse any that is missing or is no number."""
        values = np.asarray(self.roles[role])
        if values.dtype.kind in "mM":
            self.refuse(role, np.ones(len(values), bool), "is a time, not a number; convert it")
        if values.dtype.kind not in "biuf":
            values = self._parse_numbers(role, values)
        values = values.astype(float, copy=False)
        self.refuse(role, np.isnan(values), "is missing or NaN; fill it in")
        return values

    def _parse_numbers(self, role: str, cells: np.ndarray) -> np.ndarray:
        """Return text as numbers, or refuse the cell that is to blame with advice that fits it."""
        series = pd.Series(cells.ravel(), dtype=object)
        values = pd.to_numeric(series, errors="coerce").to_numpy(float, na_value=np.nan)
        unread = np.isnan(values) & series.notna().to_numpy()
        if unread.any() or self.decimal != ".":
            for wrong, problem in _problems_with_numbers(series, unread, self.decimal):
                self.refuse(role, wrong.reshape(cells.shape), problem)
        return values.reshape(cells.shape)

    def flags(self, role: str) -> np.ndarray:
        """Return a role's cells as booleans, and refuse any that is neither true nor false."""
        cells = np.asarray(self.roles[role])
        if cells.dtype == bool:
            return cells
        codes, levels = pd.factorize(cells.ravel())
        by_code = [_FLAGS.get(str(level).strip().lower(), _NOT_A_FLAG) for level in levels]
        by_code.append(_NOT_A_FLAG)  # for the code −1, which an empty cell has
        flags = np.array(by_code, dtype=np.int8)[codes].reshape(cells.shape)
        problem = "is neither true nor false; write true, false, 1 or 0"
        self.refuse(role, flags == _NOT_A_FLAG, problem)
        return flags == 1


def _problems_with_numbers(
    cells: pd.Series, unread: np.ndarray, decimal: str | None
) -> list[tuple[np.ndarray, str]]:
    """Return each way that cells can fail to be numbers: a mask of those cells, and the advice.

    The plainest causes come first, because one bad cell leaves its whole column as text.
    """
    is_text = cells.map(type).isin([str, np.str_])
    text = cells.where(is_text, "").astype(object).str.strip()

    def matching(pattern: str) -> np.ndarray:
        return text.str.fullmatch(pattern).to_numpy(bool)

    has_thousands = matching(_WITH_THOUSANDS)
    has_comma = matching(_WITH_DECIMAL_COMMA)
    # A cell such as 0.5 shows that the column's dots are decimal points.
    dots_are_decimal = decimal == "." or (matching(r".*\..*") & ~has_thousands).any()
    has_ambiguous_dot = matching(_WITH_DOTTED_THOUSANDS) & (not dots_are_decimal)

    if decimal == ",":
        comma = "has a decimal comma, unlike others in its column; write them all alike"
    else:
        comma = "has a decimal comma; set decimal=',' (--decimal ,) for decimal commas"
    thousands = "has a thousands separator; name it with thousands= (--thousands)"
    return [
        (matching(_PERCENTAGE), "is a percentage; write it as a fraction, such as 0.5 for 50%"),
        (unread & ~has_thousands & ~has_comma, "is not a number; fix it, or name another column"),
        (unread & has_thousands & ~has_comma, thousands),
        (has_ambiguous_dot, f"is ambiguous. If it {thousands}"),
        (has_comma & ~has_thousands, comma),
        (has_comma, f"is ambiguous. Either it {comma}. Or it {thousands}"),
    ]


def as_arrays(column: Any) -> Any:
    """Return a column as arrays of numbers, times or text. A list of dicts becomes a dict."""
    if isinstance(column, list) and column and isinstance(column[0], Mapping):
        column = {key: [row[key] for row in column] for key in column[0]}
    return _trees.map(_as_array, column)


def _as_array(cells: Any) -> np.ndarray:
    # Left to itself, NumPy would pad every text in a list to the longest.
    is_listed_text = isinstance(cells, list) and cells and isinstance(cells[0], str)
    values = np.asarray(cells, dtype=object if is_listed_text else None)
    if not values.dtype.hasobject:
        return values

    if values.size and isinstance(values.flat[0], str):  # a quick path for text without gaps
        with suppress(TypeError):  # a list among the text
            codes, levels = pd.factorize(values.ravel())
            if codes.min() >= 0 and pd.api.types.infer_dtype(levels) == "string":
                return text_array(levels)[codes].reshape(values.shape)

    flat = pd.Series(values.ravel()).infer_objects().to_numpy()
    if flat.dtype.hasobject:
        flat = text_array(cell.decode() if isinstance(cell, bytes) else cell for cell in flat)
    return flat.reshape(values.shape)
