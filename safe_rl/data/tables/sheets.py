"""Reading workbooks, whose header need not be their first row."""

import zipfile
from pathlib import Path
from typing import IO

import pandas as pd

from safe_rl.data.tables import stray_cells
from safe_rl.data.tables.dialect import MOST_TITLE_ROWS, Dialect

# Round guesses, by which a workbook that is far too large is refused before it is read.
_XML_BYTES_A_ROW = 400  # ten cells of some 40 bytes, in an unpacked .xlsx or .ods file
_BINARY_BYTES_A_ROW = 40  # in an .xls file


def read_workbook(file: IO[bytes], dialect: Dialect, max_rows: int) -> pd.DataFrame:
    """Return at most `max_rows` rows of the log's sheet, each indexed by the rows above it."""
    grid = _read_grid(file, dialect.sheet)
    grid = grid[grid.index >= dialect.skip_rows]
    grid = grid.dropna(how="all").dropna(how="all", axis=1)
    if grid.empty:
        return grid

    top_rows = [row.dropna().tolist() for _, row in grid.head(MOST_TITLE_ROWS).iterrows()]
    header_position = dialect.header_among(top_rows)
    header = grid.iloc[header_position].dropna()
    body = grid.iloc[header_position + 1 :]
    frame = body[header.index].dropna(how="all").head(max_rows).infer_objects()
    for column, name in header.items():
        is_text = pd.api.types.infer_dtype(frame[column]) == "string"
        if is_text and not dialect.keeps_as_text(name):
            frame[column] = dialect.numbers(frame[column])
    return frame.set_axis(list(map(str, header)), axis=1)


def _read_grid(file: IO[bytes], sheet: str | None) -> pd.DataFrame:
    """Return all the cells of a sheet, with each row indexed by the number of rows above it."""
    compact = stray_cells.compacted(file)
    with pd.ExcelFile(compact.file, engine="calamine") as book:
        grid = pd.read_excel(
            book,
            _choose_sheet(book, sheet),
            header=None,
            dtype=object,
            keep_default_na=False,  # "NA" and "None" are ids and labels like any other
            na_values=[""],
        )
    grid.index = compact.original_rows(grid.index.to_numpy())
    return grid


def _choose_sheet(book: pd.ExcelFile, named: str | None) -> str:
    """Return the sheet that the user named, or else the only one that holds anything."""
    names = book.sheet_names
    if named in names:
        return str(named)
    if named is None:
        if len(names) > 1:
            filled = [name for name in names if book.book.get_sheet_by_name(name).height]
            names = filled or names[:1]
        if len(names) <= 1:
            return names[0]
    raise ValueError(f"it has the sheets {names}; name one with sheet= (--sheet)")


def workbook_rows(path: Path) -> int:
    """Estimate a workbook's rows from its unpacked size."""
    if not zipfile.is_zipfile(path):
        return path.stat().st_size // _BINARY_BYTES_A_ROW
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist()) // _XML_BYTES_A_ROW
