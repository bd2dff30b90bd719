"""Reading CSV and other delimited text.

pandas does all the parsing. This module finds the header and the separator for it, and makes sure
that a stray quote has not made it merge several rows into one cell.
"""

import csv
import functools
import io
import itertools
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa

from safe_rl.data.tables.dialect import MOST_TITLE_ROWS, Dialect

_SEPARATORS = (",", ";", "\t", "|")
_ANY_SPACE = r"\s+"  # pandas's own name for columns that are aligned by spaces
_STAND_IN = "\x1f"  # ASCII's unit separator, in place of a separator of several characters
_PARSER_ERRORS = (pd.errors.ParserError, pd.errors.ParserWarning)
_BLOCK_CHARACTERS = 2**16  # scanned at a time: few enough to stay in the processor's cache
_NUMBER = re.compile(r"\s*[-+]?[\d.,]+([eE][-+]?\d+)?\s*")
# Asked for `str`, pandas makes a Python string of each cell. Asked for this type, it makes none.
_ARROW_TEXT = pd.ArrowDtype(pa.large_string())


@dataclass(frozen=True)
class _Layout:
    """A `_Layout` holds what is found out about a file before pandas parses it.

    Attributes:
        sep: The separator.
        title_lines: The number of lines above the header.
        may_have_spaces: Whether pandas must skip spaces after separators, which slows it by a
            quarter. It is false only if the file is known to have no space at all.
    """

    sep: str
    title_lines: int
    may_have_spaces: bool = True


def read_csv(
    file: IO[bytes], dialect: Dialect, max_rows: int, usual_sep: str = ","
) -> pd.DataFrame:
    """Return at most `max_rows` rows of a file, each indexed by the number of rows above it."""
    with io.TextIOWrapper(file, dialect.encoding, newline="") as text:
        layout = _find_layout(text, dialect, usual_sep)
        if isinstance(file, io.BufferedReader):  # a compressed file would be unpacked once more
            layout = replace(layout, may_have_spaces=_has_spaces(text))
        if len(layout.sep) > 1 and layout.sep != _ANY_SPACE:
            frame = _parse_with_long_separator(text, dialect, layout, max_rows)
        else:
            frame = _parse_allowing_stray_quotes(text, dialect, layout, max_rows)

    if dialect.thousands:
        for position, name in enumerate(frame.columns):
            column = frame.iloc[:, position]
            if column.dtype.kind == "O" and not dialect.keeps_as_text(name):
                frame.isetitem(position, dialect.numbers(column))
    frame.index += 1 + layout.title_lines
    has_name = [bool(name.strip()) for name in frame.columns]
    return frame.loc[:, has_name]


read_tsv = functools.partial(read_csv, usual_sep="\t")


def _find_layout(text: IO[str], dialect: Dialect, usual_sep: str) -> _Layout:
    """Return the line and the separator that together make the likeliest header.

    Only the header decides the separator, so the commas in a cell of text cannot mislead.
    """
    if dialect.sep:
        separators = ["\t" if dialect.sep == r"\t" else dialect.sep]  # as typed in a shell
    else:
        separators = list(dict.fromkeys([usual_sep, *_SEPARATORS]))
    lines = list(itertools.islice(text, dialect.skip_rows, dialect.skip_rows + MOST_TITLE_ROWS))
    if not lines:
        return _Layout(separators[0], dialect.skip_rows)

    likely = [number for number, line in enumerate(lines) if dialect.may_be_header(line)]
    layouts = []
    headers = []
    for number in likely or range(len(lines)):
        for sep in separators:
            layouts.append(_Layout(sep, title_lines=dialect.skip_rows + number))
            headers.append(_split(lines[number], sep))
    return layouts[dialect.header_among(headers)]


def _has_spaces(text: IO[str]) -> bool:
    text.seek(0)
    while block := text.read(_BLOCK_CHARACTERS):
        if " " in block:
            return True
    return False


def _split(line: str, sep: str) -> list[str]:
    """Split a line roughly, without regard to quotes. That is enough to judge what it is."""
    cells = line.split() if sep == _ANY_SPACE else line.split(sep)
    return [cell.strip(' "\r\n\ufeff') for cell in cells]


def _parse_with_long_separator(
    text: IO[str], dialect: Dialect, layout: _Layout, max_rows: int
) -> pd.DataFrame:
    """Parse a file whose separator has several characters, by swapping it for a single one.

    pandas would take the separator for a regular expression, and would then ignore quotes.
    """
    text.seek(0)
    swapped = io.StringIO(text.read().replace(layout.sep, _STAND_IN), newline="")
    swapped_layout = replace(layout, sep=_STAND_IN)
    frame = _parse_allowing_stray_quotes(swapped, dialect, swapped_layout, max_rows)
    return frame.replace(_STAND_IN, layout.sep.replace("\\", r"\\"), regex=True)


def _parse_allowing_stray_quotes(
    text: IO[str], dialect: Dialect, layout: _Layout, max_rows: int
) -> pd.DataFrame:
    """Parse a file whose quotes either enclose cells or are plain text, as inch marks are.

    A quote that opens a cell and is never meant to close it swallows the rows that follow. If that
    happens, the file is parsed again with quotes as plain text. A file that has both kinds of
    quote cannot be read either way, and is refused.
    """
    problem: Exception
    try:
        frame = _parse(text, dialect, layout, max_rows, quoting=csv.QUOTE_MINIMAL)
    except _PARSER_ERRORS as error:
        problem = _unclosed_quote_error("a cell") if "EOF inside string" in str(error) else error
    else:
        row = _row_that_swallows_others(frame, layout.sep)
        if row is None:
            return frame
        header_number = layout.title_lines + 1
        problem = _unclosed_quote_error(f"a cell in row {header_number + 1 + row}")

    with suppress(*_PARSER_ERRORS):
        frame = _parse(text, dialect, layout, max_rows, quoting=csv.QUOTE_NONE)
        if not _has_quoted_cells(frame):
            return frame
    raise problem


def _unclosed_quote_error(cell: str) -> ValueError:
    return ValueError(
        f'{cell} begins with a quote (") that does not close in its row, and so takes in the '
        'rows after it; put that cell in quotes, and write the quotes inside it twice ("")'
    )


def _parse(
    text: IO[str], dialect: Dialect, layout: _Layout, max_rows: int, *, quoting: int
) -> pd.DataFrame:
    """Parse a file with pandas, and keep the column names exactly as the header has them."""

    def read(**options: Any) -> pd.DataFrame:
        text.seek(0)
        for _ in range(layout.title_lines):  # pandas would let a quote in a title hide the header
            text.readline()
        return pd.read_csv(
            text,
            sep=layout.sep,
            quoting=quoting,
            index_col=False,
            skipinitialspace=layout.may_have_spaces,
            keep_default_na=False,  # "NA" and "None" are ids and labels like any other
            **options,
        )

    with warnings.catch_warnings():
        warnings.simplefilter("error", pd.errors.ParserWarning)  # it would drop surplus cells
        header = read(header=None, nrows=1, dtype=str).iloc[0].tolist()
        frame = read(
            dtype={name: _ARROW_TEXT for name in header if dialect.keeps_as_text(name)},
            decimal=dialect.decimal,
            na_values=[""],
            low_memory=False,  # so that each column's type is settled on the whole file
            nrows=max_rows,
        )
    for name, column in frame.items():
        if column.dtype == _ARROW_TEXT:  # the rest of the code expects pandas's usual text
            frame[name] = column.astype(str).mask(column.isna())
    frame.columns = header  # pandas would rename a repeated column, and hide the clash
    return frame


def _text_columns(frame: pd.DataFrame) -> list[pd.Series]:
    return [column for _, column in frame.items() if pd.api.types.infer_dtype(column) == "string"]


def _row_that_swallows_others(frame: pd.DataFrame, sep: str) -> int | None:
    """Return the first row that spans several lines, most of which are whole rows themselves."""
    spans_lines = np.zeros(len(frame), dtype=bool)
    for column in filter(_may_hold_line_ends, _text_columns(frame)):
        for line_end in "\n\r":
            spans_lines |= column.str.contains(line_end, regex=False, na=False).to_numpy(bool)

    joint = " " if sep == _ANY_SPACE else sep
    rows = np.flatnonzero(spans_lines)
    for row, cells in zip(rows, frame.take(rows).itertuples(index=False, name=None), strict=True):
        as_in_file = joint.join("" if pd.isna(cell) else str(cell) for cell in cells)
        lines = re.split(r"[\r\n]+", as_in_file)
        whole_rows = sum(_is_whole_row(_split(line, sep), width=len(cells)) for line in lines)
        # Text that really spans lines leaves its row's cells on the first or last line alone.
        if whole_rows >= 2 and 2 * whole_rows > len(lines):
            return int(row)
    return None


def _may_hold_line_ends(column: pd.Series) -> bool:
    """Return whether a column of text has a character that sorts no later than the line ends.

    Arrow keeps all the cells in one run of bytes, which is far quicker to scan than each cell.
    """
    for chunk in pa.chunked_array(pa.array(column, pa.large_string())).chunks:
        _gaps, _offsets, characters = chunk.buffers()
        if characters and np.frombuffer(characters, np.uint8).min() <= ord("\r"):
            return True
    return False


def _is_whole_row(cells: list[str], width: int) -> bool:
    """Return whether a line has a cell for each column, with at least two numbers among them.

    Every row of a log has two numbers: a reward and a probability.
    """
    numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
    return len(cells) >= width and not any(cells[width:]) and numbers >= 2


def _has_quoted_cells(frame: pd.DataFrame) -> bool:
    """Return whether a frame that was read with quotes as text has a cell enclosed in quotes."""
    columns = [pd.Series(frame.columns), *_text_columns(frame)]
    return any(column.str.fullmatch('".*"', na=False).any() for column in columns)
