"""A log's columns by role, read as numbers or flags, with errors that point at a cell."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from safe_rl import _trees
from safe_rl._cells import text_array

_TRUTH = {"true": 1, "1": 1, "1.0": 1, "yes": 1, "false": 0, "0": 0, "0.0": 0, "no": 0}
_GROUPED = r"[-+]?[1-9]\d{0,2}(?:([.,'’ \xa0\u202f])\d{3})+(?:[.,]\d+)?"
_DOTTED = r"[-+]?[1-9]\d{0,2}(?:\.\d{3})+"
_COMMA = r"[-+]?\d*,\d+(?:[eE][-+]?\d+)?"


@dataclass
class Steps:
    """The columns of a log by their role, and how to point the user at one of its cells.

    Attributes:
        names: The user's name for each role, where it differs.
        place: Describes a row, given its index.
        row_numbers: The numbers by which the user knows the rows; their indices by default.
        row_labels: Episode labels for a log without an episode column; row numbers by default.
        files: The index at which each file's rows end, by its name.
        decimal: The decimal mark that the log was read with; None if that is not known.
        logged_actions: The actions before any labels became numbers.
        reading: The role of each of the user's columns that has one.
        features: Raw cells by name, which take the place of the observations.
        labels: The action labels, if they were listed.
        unit_hashes: Each row's unit, in a table that `to_frame` wrote.
        start_times: The start of each row's episode, in such a table.
        done_means_terminated: Whether `done` marks terminal states only, and not time limits.
        unhashed: Those of `others` that play no part in an episode's identity.
    """

    roles: dict[str, Any]
    others: Mapping[str, Any]
    names: Mapping[str, str] = field(default_factory=dict)
    place: Callable[[int], str] = lambda row: f"row {row}"
    row_numbers: Any = None
    row_labels: np.ndarray | None = None
    files: Mapping[str, int] = field(default_factory=dict)
    decimal: str | None = "."
    logged_actions: Any = None
    reading: dict[str, str] = field(default_factory=dict)
    features: dict[str, np.ndarray] = field(default_factory=dict)
    labels: tuple[Any, ...] | None = None
    unit_hashes: np.ndarray | None = None
    start_times: np.ndarray | None = None
    done_means_terminated: bool = False
    unhashed: Collection[str] = ()

    def __post_init__(self) -> None:
        self.roles = {role: values for role, values in self.roles.items() if values is not None}
        if self.logged_actions is None:
            self.logged_actions = self.roles.get("action")

    def file_of(self, rows: np.ndarray) -> np.ndarray:
        """The number of the file that holds each of these rows."""
        return np.searchsorted(list(self.files.values()), rows, "right")

    def refuse(self, role: str, wrong: np.ndarray, problem: str, rows: Any = None) -> None:
        """Raise for the first cell marked `wrong`; `rows` maps its position back to the log."""
        if wrong.any():
            row = int(np.argwhere(wrong)[0, 0])
            row = row if rows is None else int(rows[row])
            column = self.roles[role] if role in self.roles else self.others[role]
            cell = _trees.leaves(as_arrays(column))[0][row : row + 1]
            value = (cell.astype(str) if cell.dtype.kind in "mM" else cell).tolist()[0]
            raise ValueError(
                f"{self.place(row)}, column {self.names.get(role, role)!r}: {value!r:.60} {problem}"
            )

    def numbers(self, role: str) -> np.ndarray:
        """A column as floats, none of them missing."""
        values = np.asarray(self.roles[role])
        if values.dtype.kind in "mM":
            self.refuse(role, np.ones(len(values), bool), "is a time, not a number; convert it")
        if values.dtype.kind not in "biuf":
            values = self._parse(role, values)
        values = values.astype(float, copy=False)
        self.refuse(role, np.isnan(values), "is missing or NaN; fill it in")
        return values

    def _parse(self, role: str, cells: np.ndarray) -> np.ndarray:
        """Text as numbers. Where that fails, the advice is for the cell that is to blame."""
        series = pd.Series(cells.ravel(), dtype=object)
        values = pd.to_numeric(series, errors="coerce").to_numpy(float, na_value=np.nan)
        unread = np.isnan(values) & series.notna().to_numpy()
        if self.decimal == "." and not unread.any():
            return values.reshape(cells.shape)
        text = series.where(series.map(type).isin([str, np.str_]), "").astype(object).str.strip()
        grouped, dotted, comma, percent, point = (
            text.str.fullmatch(pattern).to_numpy(bool)
            for pattern in (_GROUPED, _DOTTED, _COMMA, r"[-+\d.,\s]+%", r".*\..*")
        )
        if (point & ~grouped).any():  # a cell such as 0.5 shows that the dots are decimal points
            dotted = np.zeros_like(dotted)
        commas = "has a decimal comma; set decimal=',' (--decimal ,) for decimal commas"
        if self.decimal == ",":
            commas = "has a decimal comma, unlike others in its column; write them all alike"
        separator = "has a thousands separator; name it with thousands= (--thousands)"
        for wrong, problem in (
            (percent, "is a percentage; write it as a fraction, such as 0.5 for 50%"),
            (unread & ~grouped & ~comma, "is not a number; fix it, or name another column"),
            (unread & grouped & ~comma, separator),
            (dotted & (self.decimal != "."), f"is ambiguous. If it {separator}"),
            (comma & ~grouped, commas),
            (comma, f"is ambiguous. Either it {commas}. Or it {separator}"),
        ):
            self.refuse(role, wrong.reshape(cells.shape), problem)
        return values.reshape(cells.shape)

    def flags(self, role: str) -> np.ndarray:
        """A column as booleans."""
        cells = np.asarray(self.roles[role])
        if cells.dtype == bool:
            return cells
        codes, values = pd.factorize(cells.ravel())
        truth = [_TRUTH.get(str(value).strip().lower(), -1) for value in values]
        flags = np.array([*truth, -1], dtype=np.int8)[codes].reshape(cells.shape)
        self.refuse(role, flags < 0, "is neither true nor false; write true, false, 1 or 0")
        return flags == 1


def as_arrays(column: Any) -> Any:
    """Arrays of numbers, times or text, and of no other Python objects."""
    if isinstance(column, list) and column and isinstance(column[0], Mapping):
        column = {key: [row[key] for row in column] for key in column[0]}
    return _trees.map(_as_array, column)


def _as_array(cells: Any) -> np.ndarray:
    is_listed_text = isinstance(cells, list) and cells and isinstance(cells[0], str)
    values = np.asarray(cells, dtype=object if is_listed_text else None)
    if not values.dtype.hasobject:
        return values
    if values.size and isinstance(values.flat[0], str):
        with suppress(TypeError):  # a list among the text
            codes, seen = pd.factorize(values.ravel())
            if codes.min() >= 0 and pd.api.types.infer_dtype(seen) == "string":
                return text_array(seen)[codes].reshape(values.shape)
    flat = pd.Series(values.ravel()).infer_objects().to_numpy()
    if flat.dtype.hasobject:
        flat = text_array(cell.decode() if isinstance(cell, bytes) else cell for cell in flat)
    return flat.reshape(values.shape)
