"""Reading workbooks, whose header need not be their first row."""

import zipfile
from pathlib import Path
from typing import IO

import pandas as pd

from safe_rl._cells import fold
from safe_rl.data.tables import strays
from safe_rl.data.tables.dialect import TITLE_ROWS, Dialect


def read_workbook(file: IO[bytes], dialect: Dialect, rows: int) -> pd.DataFrame:
    """At most so many rows of the log's sheet, indexed by the number of rows above each."""
    compact = strays.compacted(file)
    with pd.ExcelFile(compact.file, engine="calamine") as book:
        sheet = _choose_sheet(book, dialect.sheet)
        grid = pd.read_excel(
            book, sheet, header=None, dtype=object, keep_default_na=False, na_values=[""]
        )
    grid.index = compact.original_rows(grid.index.to_numpy())
    grid = grid[grid.index >= dialect.skip_rows].dropna(how="all").dropna(how="all", axis=1)
    if grid.empty:
        return grid
    top = [row.dropna().tolist() for _, row in grid.head(TITLE_ROWS).iterrows()]
    header_place = dialect.header_among(top)
    header = grid.iloc[header_place].dropna()
    body = grid.iloc[header_place + 1 :]
    frame = body[header.index].dropna(how="all").head(rows).infer_objects()
    for place, name in header.items():
        is_text = pd.api.types.infer_dtype(frame[place]) == "string"
        if is_text and fold(name) not in dialect.as_text:
            frame[place] = dialect.numbers(frame[place])
    return frame.set_axis(list(map(str, header)), axis=1)


def _choose_sheet(book: pd.ExcelFile, named: str | None) -> str:
    """The sheet that is named, or else the only one that holds anything."""
    names = book.sheet_names
    if named is None and len(names) > 1:
        filled = [name for name in names if book.book.get_sheet_by_name(name).height]
        names = filled or names[:1]
    if (len(names) > 1 and named is None) or named not in (None, *names):
        raise ValueError(f"it has the sheets {names}; name one with sheet= (--sheet)")
    return named or names[0]


def workbook_rows(path: Path) -> int:
    """A figure for its rows from its unpacked size, in which a cell takes some 40 bytes."""
    if not zipfile.is_zipfile(path):
        return path.stat().st_size // 40
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist()) // 400
