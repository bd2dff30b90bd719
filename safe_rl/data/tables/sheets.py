"""Reading CSV files and workbooks, whose header need not be their first row."""

import dataclasses
import functools
import tempfile
import warnings
import zipfile
from pathlib import Path
from typing import IO

import pandas as pd

from safe_rl._cells import fold
from safe_rl.data.tables.dialect import Dialect

_SAMPLE, _TITLE_ROWS = 1 << 16, 50  # bytes that show a dialect; rows that may hold the header


def _sniffed(file: IO[bytes], dialect: Dialect, usual: str) -> Dialect:
    """With the separator and the lines above the header, by DuckDB, unless the user gave them."""
    sample = file.read(_SAMPLE)
    file.seek(0)
    text = sample.decode(dialect.encoding, "replace")
    lines = text.split("\n")[dialect.skip_rows : None if len(sample) < _SAMPLE else -1]
    given = "\t" if dialect.sep == r"\t" else dialect.sep
    names = (fold(name.strip(' "\r')) for name in "".join(lines[:1]).split(given or usual))
    if not lines or len(given or usual) > 1 or set(names) & set(dialect.landmarks):
        return dataclasses.replace(dialect, sep=given or usual)
    sep, skipped = _sniff("\n".join(line.rstrip("\r") for line in lines), given)
    # A title that a spreadsheet has padded with separators looks like a row to the sniffer.
    cells = (line.split(sep) for line in lines[:_TITLE_ROWS])
    rows = [{fold(cell.strip(' "\r')) for cell in row} - {""} for row in cells]
    named = [at for at, row in enumerate(rows) if row & set(dialect.landmarks)]
    wide = [at for at, row in enumerate(rows) if at >= skipped and len(row) > 1]
    skipped = [*named, *wide, skipped][0]
    return dataclasses.replace(dialect, sep=sep, skip_rows=dialect.skip_rows + skipped)


def _sniff(sample: str, sep: str | None) -> tuple[str, int]:
    import duckdb

    with tempfile.TemporaryDirectory() as folder, duckdb.connect() as connection:
        Path(folder, "sample.csv").write_text(sample, "utf-8")
        options = "null_padding = true, ignore_errors = true" + ", delim = ?" * bool(sep)
        query = f"SELECT Delimiter, SkipRows FROM sniff_csv(?, {options})"
        try:
            return connection.execute(
                query, [f"{folder}/sample.csv", *[sep] * bool(sep)]
            ).fetchall()[0]
        except duckdb.Error as error:
            raise ValueError("its rows have no separator in common") from error


def read_csv(file: IO[bytes], dialect: Dialect, rows: int, sep: str = ",") -> pd.DataFrame:
    """At most so many rows, indexed by the rows above each."""
    dialect = _sniffed(file, dialect, sep)
    options = {
        "sep": dialect.sep,
        "skiprows": dialect.skip_rows,
        "encoding": dialect.encoding,
        "index_col": False,
        "skipinitialspace": True,
        "keep_default_na": False,  # "NA" and "None" are ids and labels like any other
    }
    with warnings.catch_warnings():
        warnings.simplefilter("error", pd.errors.ParserWarning)  # it would drop surplus cells
        header = pd.read_csv(file, header=None, nrows=1, dtype=str, **options).iloc[0].tolist()
        file.seek(0)
        frame = pd.read_csv(
            file,
            dtype={name: str for name in header if fold(name) in dialect.as_text},
            decimal=dialect.decimal,
            na_values=[""],
            low_memory=False,
            nrows=rows,
            **options,
        )
    for name, original in zip(frame, header, strict=True):
        if dialect.thousands and frame[name].dtype.kind == "O":
            keep = fold(original) in dialect.as_text
            frame[name] = frame[name] if keep else dialect.numbers(frame[name])
    frame.columns = header  # pandas would rename a repeated column, and hide the clash
    frame.index += 1 + dialect.skip_rows
    return frame.loc[:, [bool(name.strip()) for name in header]]


read_tsv = functools.partial(read_csv, sep="\t")


def read_workbook(file: IO[bytes], dialect: Dialect, rows: int) -> pd.DataFrame:
    """The same for the one sheet that holds anything, or the one that is named."""
    options = {"header": None, "dtype": object, "keep_default_na": False, "na_values": [""]}
    with pd.ExcelFile(file, engine="calamine") as book:
        names = book.sheet_names
        if dialect.sheet is None and len(names) > 1:
            names = [name for name in names if book.book.get_sheet_by_name(name).height] or names[
                :1
            ]
        if (len(names) > 1 and dialect.sheet is None) or dialect.sheet not in (None, *names):
            raise ValueError(f"it has the sheets {names}; name one with sheet= (--sheet)")
        grid = pd.read_excel(book, dialect.sheet or names[0], **options).iloc[dialect.skip_rows :]
    if (grid := grid.dropna(how="all").dropna(how="all", axis=1)).empty:
        return grid
    top = grid.head(_TITLE_ROWS).map(fold).isin(dialect.landmarks).any(axis=1)
    header = grid.loc[top.idxmax()].dropna()
    frame = grid.loc[top.idxmax() + 1 :, header.index].head(rows).infer_objects()
    for place, name in header.items():
        is_text = pd.api.types.infer_dtype(frame[place]) == "string"
        if is_text and fold(name) not in dialect.as_text:
            frame[place] = dialect.numbers(frame[place])
    return frame.set_axis(list(map(str, header)), axis=1)


def workbook_rows(path: Path) -> int:
    """A figure for its rows from its unpacked size, in which a cell takes some 40 bytes."""
    if not zipfile.is_zipfile(path):
        return path.stat().st_size // 40
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist()) // 400
