"""How a text file writes its cells."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from safe_rl._cells import fold

TITLE_ROWS = 200  # the most rows that are searched for the header

HINT = (
    "If the file's separator or its header was not found, set sep or skip_rows (--sep, --skip-rows)"
)


@dataclass(frozen=True)
class Dialect:
    """The options of `read_episodes` for text files, and the columns that must stay text.

    Attributes:
        landmarks: A header has one of these folded names.
        known_names: It probably has several of these.
    """

    sep: str | None = None
    decimal: str = "."
    thousands: str | None = None
    skip_rows: int = 0
    encoding: str = "utf-8-sig"
    as_text: tuple[str, ...] = ()
    landmarks: tuple[str, ...] = ()
    known_names: tuple[str, ...] = ()
    sheet: str | None = None

    def __post_init__(self) -> None:
        if len(self.decimal) != 1 or len(self.thousands or " ") != 1:
            raise ValueError("decimal and thousands are one character each, such as ',' and '.'")
        if self.thousands == self.decimal:
            raise ValueError(f"thousands and decimal are both {self.decimal!r}; set both, apart")

    def may_be_header(self, line: str) -> bool:
        """Whether a line of text holds a landmark anywhere, which is quick to see."""
        folded = fold(line)
        return any(landmark in folded for landmark in self.landmarks)

    def header_among(self, rows: Sequence[Sequence[object]]) -> int:
        """Which of some rows is the header: the first of those that name the most columns.

        A title may mention the reward too. If no row does, the widest makes the best message.
        """

        def likeness(row: Sequence[object]) -> tuple[bool, int, int]:
            names = {fold(cell) for cell in row} - {""}
            has_landmark = not names.isdisjoint(self.landmarks)
            known = len(names.intersection(self.known_names))
            return has_landmark, known, 0 if has_landmark else len(names)

        return max(range(len(rows)), key=lambda place: likeness(rows[place]))

    def numbers(self, column: pd.Series) -> pd.Series:
        """A column of text as numbers, if every cell is one; otherwise as it is.

        Only groups of three digits count as thousands. pandas would read 0.5 as 5 beside 1.250.
        """
        if len(column) > 100 and not pd.api.types.is_numeric_dtype(self.numbers(column[:100])):
            return column
        text = column.astype(object).where(column.notna(), "").astype(str).str.strip()
        if self.thousands:
            mark = "[ \xa0\u202f]" if self.thousands.isspace() else f"[{re.escape(self.thousands)}]"
            grouped = rf"[-+]?[1-9]\d{{0,2}}({mark}\d{{3}})+([{re.escape(self.decimal)}]\d*)?"
            text = text.mask(text.str.fullmatch(grouped), text.str.replace(mark, "", regex=True))
        if self.decimal != ".":
            if text.str.contains(".", regex=False).any():
                return column
            text = text.str.replace(self.decimal, ".", regex=False)
        numbers = pd.to_numeric(text.astype(object), errors="coerce")
        return column if (numbers.isna() & (text != "")).any() else numbers
