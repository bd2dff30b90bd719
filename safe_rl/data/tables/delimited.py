"""Reading CSV and other delimited text. pandas parses it, from the line that holds the header."""

import csv
import functools
import io
import itertools
import re
import warnings
from contextlib import suppress
from typing import IO, Any

import numpy as np
import pandas as pd

from safe_rl._cells import fold
from safe_rl.data.tables.dialect import TITLE_ROWS, Dialect

_SEPARATORS = (",", ";", "\t", "|")
_ANY_SPACE = r"\s+"  # pandas's own name for columns that are aligned by spaces
_STAND_IN = "\x1f"  # ASCII's unit separator, in place of a separator of several characters
_UNPARSED = (pd.errors.ParserError, pd.errors.ParserWarning)
_NUMBER = re.compile(r"\s*[-+]?[\d.,]+([eE][-+]?\d+)?\s*")


def read_csv(file: IO[bytes], dialect: Dialect, rows: int, usual_sep: str = ",") -> pd.DataFrame:
    """At most so many rows, indexed by the number of rows above each."""
    text: IO[str] = io.TextIOWrapper(file, dialect.encoding, newline="")
    sep, title_lines = _find_header(text, dialect, usual_sep)
    if len(sep) > 1 and sep != _ANY_SPACE:
        # pandas would take it for a regular expression, and would then ignore quotes.
        text.seek(0)
        text = io.StringIO(text.read().replace(sep, _STAND_IN), newline="")
        frame = _parse_with_stray_quotes(text, dialect, _STAND_IN, title_lines, rows)
        frame = frame.replace(_STAND_IN, sep.replace("\\", r"\\"), regex=True)
    else:
        frame = _parse_with_stray_quotes(text, dialect, sep, title_lines, rows)
    for place, name in enumerate(frame.columns):
        column = frame.iloc[:, place]
        if dialect.thousands and column.dtype.kind == "O" and fold(name) not in dialect.as_text:
            frame.isetitem(place, dialect.numbers(column))
    frame.index += 1 + title_lines
    return frame.loc[:, [bool(name.strip()) for name in frame.columns]]


read_tsv = functools.partial(read_csv, usual_sep="\t")


def _find_header(text: IO[str], dialect: Dialect, usual_sep: str) -> tuple[str, int]:
    """The separator, and the number of lines above the header.

    Only the header decides the separator, so the commas in a cell of text cannot mislead.
    """
    given = "\t" if dialect.sep == r"\t" else dialect.sep
    separators = [given] if given else list(dict.fromkeys([usual_sep, *_SEPARATORS]))
    lines = list(itertools.islice(text, dialect.skip_rows, dialect.skip_rows + TITLE_ROWS))
    places = [place for place, line in enumerate(lines) if dialect.may_be_header(line)]
    readings = [(sep, place) for place in places or range(len(lines)) for sep in separators]
    if not readings:
        return separators[0], dialect.skip_rows
    sep, place = readings[dialect.header_among([_split(lines[at], sep) for sep, at in readings])]
    return sep, dialect.skip_rows + place


def _split(line: str, sep: str) -> list[str]:
    cells = line.split() if sep == _ANY_SPACE else line.split(sep)
    return [cell.strip(' "\r\n\ufeff') for cell in cells]


def _parse_with_stray_quotes(
    text: IO[str], dialect: Dialect, sep: str, title_lines: int, rows: int
) -> pd.DataFrame:
    """The table, whether its quotes enclose cells or are plain text, as inch marks are.

    A quote that opens a cell and is never meant to close it would swallow the rows that follow.
    """
    parse = functools.partial(_parse, text, dialect, sep, title_lines, rows)
    problem: Exception
    try:
        frame = parse(quoting=csv.QUOTE_MINIMAL)
    except _UNPARSED as error:
        problem = _unclosed_quote("a cell") if "EOF inside string" in str(error) else error
    else:
        if (row := _row_that_swallows_others(frame, sep)) is None:
            return frame
        problem = _unclosed_quote(f"a cell in row {title_lines + row + 2}")
    with suppress(*_UNPARSED):
        frame = parse(quoting=csv.QUOTE_NONE)
        if not _has_quoted_cells(frame):
            return frame
    raise problem


def _unclosed_quote(cell: str) -> ValueError:
    return ValueError(
        f'{cell} begins with a quote (") that does not close in its row, and so takes in the '
        'rows after it; put that cell in quotes, and write the quotes inside it twice ("")'
    )


def _parse(
    text: IO[str], dialect: Dialect, sep: str, title_lines: int, rows: int, *, quoting: int
) -> pd.DataFrame:
    """The table under the header's own names."""

    def read(**options: Any) -> pd.DataFrame:
        text.seek(0)
        for _ in range(title_lines):  # pandas would let a quote in a title hide the header
            text.readline()
        return pd.read_csv(
            text,
            sep=sep,
            quoting=quoting,
            index_col=False,
            skipinitialspace=True,
            keep_default_na=False,  # "NA" and "None" are ids and labels like any other
            **options,
        )

    with warnings.catch_warnings():
        warnings.simplefilter("error", pd.errors.ParserWarning)  # it would drop surplus cells
        header = read(header=None, nrows=1, dtype=str).iloc[0].tolist()
        frame = read(
            dtype={name: str for name in header if fold(name) in dialect.as_text},
            decimal=dialect.decimal,
            na_values=[""],
            low_memory=False,
            nrows=rows,
        )
    frame.columns = header  # pandas would rename a repeated column, and hide the clash
    return frame


def _text_columns(frame: pd.DataFrame) -> list[pd.Series]:
    columns = (frame.iloc[:, place] for place in range(frame.shape[1]))
    return [column for column in columns if pd.api.types.infer_dtype(column) == "string"]


def _row_that_swallows_others(frame: pd.DataFrame, sep: str) -> int | None:
    """The first row that spans several lines which are each a whole row in their own right."""
    spans_lines = np.zeros(len(frame), dtype=bool)
    for column in _text_columns(frame):
        for line_end in "\n\r":
            spans_lines |= column.str.contains(line_end, regex=False, na=False).to_numpy(bool)
    width = frame.shape[1]
    rows = np.flatnonzero(spans_lines)
    cell_rows = frame.take(rows).itertuples(index=False, name=None)
    for row, cells in zip(rows, cell_rows, strict=True):
        joint = " " if sep == _ANY_SPACE else sep
        record = joint.join("" if pd.isna(cell) else str(cell) for cell in cells)
        lines = [_split(line, sep) for line in re.split(r"[\r\n]+", record)]
        whole = [_is_whole_row(line, width) for line in lines]
        # Text that really spans lines leaves its row's cells on the first or last line alone.
        if sum(whole) >= 2 and 2 * sum(whole) > len(whole):
            return int(row)
    return None


def _is_whole_row(cells: list[str], width: int) -> bool:
    """Whether a line has a cell for each column, with a reward and a probability among them."""
    numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
    return len(cells) >= width and not any(cells[width:]) and numbers >= 2


def _has_quoted_cells(frame: pd.DataFrame) -> bool:
    """Whether some cell that was read with its quotes is enclosed by them."""
    columns = [pd.Series(frame.columns), *_text_columns(frame)]
    return any(column.str.fullmatch('".*"', na=False).any() for column in columns)
