"""How a text file or a workbook lays out its header and writes its numbers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from safe_rl._cells import fold

# The header is searched for among this many rows. The number is arbitrary: it is far more than a
# title takes, and few enough to search quickly.
MOST_TITLE_ROWS = 200
_FIRST_CELLS = 100  # are tried alone, so that a long column of words is given up on at once
_SPACES = "[ \xa0\u202f]"  # plain, no-break and narrow no-break: all are used between thousands

HEADER_HINT = (
    "If the file's separator or its header was not found, set sep or skip_rows (--sep, --skip-rows)"
)


@dataclass(frozen=True)
class Dialect:
    """A `Dialect` holds what is needed to turn a file into a DataFrame.

    The first six fields are options of `read_episodes`. The others hold folded column names.

    Attributes:
        text_columns: The columns that must stay text even if they look like numbers.
        reward_names: The names that the reward may have. The header is a row with one of them.
        known_names: Other names that a header is likely to have.
    """

    sep: str | None = None
    decimal: str = "."
    thousands: str | None = None
    skip_rows: int = 0
    encoding: str = "utf-8-sig"
    sheet: str | None = None
    text_columns: tuple[str, ...] = ()
    reward_names: tuple[str, ...] = ()
    known_names: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if len(self.decimal) != 1 or len(self.thousands or " ") != 1:
            raise ValueError("decimal and thousands are one character each, such as ',' and '.'")
        if self.thousands == self.decimal:
            raise ValueError(f"thousands and decimal are both {self.decimal!r}; set both, apart")

    def keeps_as_text(self, name: object) -> bool:
        """Return whether a column must stay text even if it looks like numbers."""
        return fold(name) in self.text_columns

    def may_be_header(self, line: str) -> bool:
        """Return whether a line mentions the reward anywhere, which is quick to see."""
        folded = fold(line)
        return any(name in folded for name in self.reward_names)

    def header_among(self, rows: Sequence[Sequence[object]]) -> int:
        """Return the position of the header among some rows.

        A title may name the reward too, so the header is the first row that names the reward and
        the most other known columns. If no row names the reward, reading is going to fail, and the
        widest row makes the most helpful error message.
        """

        def score(row: Sequence[object]) -> tuple[bool, int, int]:
            names = {fold(cell) for cell in row} - {""}
            names_reward = not names.isdisjoint(self.reward_names)
            known = len(names.intersection(self.known_names))
            width = 0 if names_reward else len(names)
            return names_reward, known, width

        return max(range(len(rows)), key=lambda position: score(rows[position]))

    def numbers(self, column: pd.Series) -> pd.Series:
        """Return a column of text as numbers if every cell is one, and otherwise unchanged."""
        if len(column) > _FIRST_CELLS:
            first_cells = self.numbers(column[:_FIRST_CELLS])
            if not pd.api.types.is_numeric_dtype(first_cells):
                return column

        text = column.astype(object).where(column.notna(), "").astype(str).str.strip()
        if self.thousands:
            text = _without_thousands(text, thousands=self.thousands, decimal=self.decimal)
        if self.decimal != ".":
            if text.str.contains(".", regex=False).any():
                return column  # a dot could be a decimal point or a thousands separator
            text = text.str.replace(self.decimal, ".", regex=False)

        numbers = pd.to_numeric(text.astype(object), errors="coerce")
        is_unread = numbers.isna() & (text != "")
        return column if is_unread.any() else numbers


def _without_thousands(text: pd.Series, *, thousands: str, decimal: str) -> pd.Series:
    """Remove the thousands separator from the cells in which it marks groups of three digits.

    pandas's own option removes it everywhere, and so would read 0.5 as 5 beside 1.250.
    """
    mark = _SPACES if thousands.isspace() else f"[{re.escape(thousands)}]"
    grouped = rf"[-+]?[1-9]\d{{0,2}}({mark}\d{{3}})+([{re.escape(decimal)}]\d*)?"
    return text.mask(text.str.fullmatch(grouped), text.str.replace(mark, "", regex=True))
