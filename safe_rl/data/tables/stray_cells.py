"""Workbooks with a stray cell far from the table.

The library that reads workbooks holds a sheet as a full grid up to its furthest cell, so one cell
at Z1048576 would cost over a gigabyte. An .xlsx or .ods file is a zip of XML, and this module takes
the empty rows and columns out of that XML before the library sees it.
"""

import io
import re
import zipfile
from dataclasses import dataclass
from typing import IO

import numpy as np

# These three are judgements, which trade memory against the time that rewriting a sheet takes.
_SMALL_GRID = 200_000  # cells, at about 60 bytes each: a grid of this size is left alone
_LEAST_FILLED = 0.25  # a large grid that is emptier than this is compacted
_LEAST_FILLED_AFTERWARDS = 0.01  # and one that is then still emptier than this is no table

_SHEET = re.compile(r"xl/worksheets/[^/]+\.xml", re.IGNORECASE)
_EMPTY_CELL = re.compile(rb"<(?:\w+:)?c(?: [^>]*)?/>")
# The start of a cell's tag as far as its address, such as <c r="B7.
_CELL = re.compile(rb"""(?P<tag><(?:\w+:)?c (?:[^>]*? )?r=["'])(?P<column>[A-Z]+)(?P<row>\d+)""")
_CELL_END = re.compile(rb"</(?:\w+:)?c>")

_ODS_CONTENT = "content.xml"
# OpenDocument writes a run of empty rows or cells once, with its length. These match runs of a
# thousand or more.
_ODS_EMPTY_ROWS = re.compile(
    rb'(<table:table-row [^>]*number-rows-repeated=")\d{4,}'
    rb'("[^>]*(?:/>|>(?:\s*<table:table-cell[^>]*/>)*\s*</table:table-row>))'
)
_ODS_FAR_CELLS = re.compile(
    rb'<table:table-cell (?![^>]*value)[^>]*number-columns-repeated="\d{4,}"[^>]*/>'
    rb".*?(?=</table:table-row>)",
    re.DOTALL,
)


@dataclass(frozen=True)
class Compacted:
    """A `Compacted` is a workbook to read in place of the user's own.

    Attributes:
        file: The workbook.
        rows: For each of its rows, the number of rows above that row in the user's workbook.
            It is None if no row was renumbered.
    """

    file: IO[bytes]
    rows: np.ndarray | None = None

    def original_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return where these rows stand in the user's workbook."""
        return rows if self.rows is None else self.rows[rows]


@dataclass(frozen=True)
class _Extent:
    """An `_Extent` holds the number of a sheet's filled cells, and their rows and columns."""

    cells: int
    rows: list[int]
    columns: list[bytes]

    @classmethod
    def of(cls, sheet: bytes) -> "_Extent":
        cells = 0
        rows = set()
        columns = set()
        for match in _CELL.finditer(sheet):
            cells += 1
            columns.add(match["column"])
            rows.add(match["row"])
        return cls(cells, rows=sorted(map(int, rows)), columns=sorted(columns, key=_column_number))

    @property
    def is_sparse(self) -> bool:
        """Whether the grid up to the furthest cell is both large and mostly empty."""
        grid = self.rows[-1] * _column_number(self.columns[-1]) if self.cells else 0
        return grid > max(_SMALL_GRID, self.cells / _LEAST_FILLED)


def compacted(file: IO[bytes]) -> Compacted:
    """Return a workbook without the empty stretches that lead to its stray cells, if any."""
    compact = Compacted(file)
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            if _ODS_CONTENT in archive.namelist():
                compact = _compacted_ods(archive)
            else:
                compact = _compacted_xlsx(archive) or compact
    compact.file.seek(0)
    return compact


def _compacted_xlsx(archive: zipfile.ZipFile) -> Compacted | None:
    """Return the workbook with its cells moved together, or None to read it as it is."""
    names = filter(_SHEET.fullmatch, archive.namelist())
    sheets = {name: _EMPTY_CELL.sub(b"", archive.read(name)) for name in names}
    extents = {name: _Extent.of(sheet) for name, sheet in sheets.items()}
    if not any(extent.is_sparse for extent in extents.values()):
        return None
    if any(len(_CELL_END.findall(sheets[name])) > extents[name].cells for name in sheets):
        return None  # some cells say only that they follow the one before, so none can be moved
    rows = sorted({row for extent in extents.values() for row in extent.rows})
    renumbered = {name: _renumbered(sheets[name], extents[name], rows) for name in sheets}
    return Compacted(_with_members(archive, renumbered), np.array(rows) - 1)


def _renumbered(sheet: bytes, extent: _Extent, rows: list[int]) -> bytes:
    """Return a sheet's XML with only the given rows and its filled columns, numbered from 1."""
    new_row = {row: place + 1 for place, row in enumerate(rows)}
    new_column = {column: _column_letters(place + 1) for place, column in enumerate(extent.columns)}
    grid = new_row[extent.rows[-1]] * len(extent.columns) if extent.cells else 0
    if grid > max(_SMALL_GRID, extent.cells / _LEAST_FILLED_AFTERWARDS):
        raise ValueError(
            f"a sheet has {extent.cells:,} cells scattered over {len(extent.rows):,} rows and "
            f"{len(extent.columns):,} columns; clear those outside the table"
        )

    renumbered = io.BytesIO()  # `re.sub` would hold every piece at once, at several times the size
    copied_up_to = 0
    for cell in _CELL.finditer(sheet):
        renumbered.write(sheet[copied_up_to : cell.end("tag")])
        renumbered.write(b"%s%d" % (new_column[cell["column"]], new_row[int(cell["row"])]))
        copied_up_to = cell.end()
    renumbered.write(sheet[copied_up_to:])
    return renumbered.getvalue()


def _compacted_ods(archive: zipfile.ZipFile) -> Compacted:
    """Drop the cells beyond a long run of empty cells, and shorten long runs of empty rows."""
    content = _ODS_FAR_CELLS.sub(b"<table:table-cell/>", archive.read(_ODS_CONTENT))
    content = _ODS_EMPTY_ROWS.sub(rb"\g<1>1\g<2>", content)
    return Compacted(_with_members(archive, {_ODS_CONTENT: content}))


def _with_members(archive: zipfile.ZipFile, replaced: dict[str, bytes]) -> IO[bytes]:
    """Return a copy of a zip in memory, with some of its members replaced."""
    copy = io.BytesIO()
    with zipfile.ZipFile(copy, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as written:
        for name in archive.namelist():
            written.writestr(name, replaced[name] if name in replaced else archive.read(name))
    return copy


def _column_number(letters: bytes) -> int:
    """Return the number of a spreadsheet's column: 1 for A, and 27 for AA."""
    number = 0
    for letter in letters:
        number = 26 * number + letter - ord("A") + 1
    return number


def _column_letters(number: int) -> bytes:
    """Return the letters of a spreadsheet's column: A for 1, and AA for 27."""
    letters = b""
    while number:
        number, remainder = divmod(number - 1, 26)
        letters = bytes([ord("A") + remainder]) + letters
    return letters
