"""Log files as DataFrames. pandas reads them; nothing here guesses at a format."""

import filecmp
import itertools
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from safe_rl import _archive

MAX_ROWS = 50_000_000
_BYTES_A_ROW = 100  # turns the limit on rows into one on a CSV's size, which is known at once
_PARQUET, _TEXT = (".parquet", ".pq"), (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz")
HINT = (
    "If the file has another separator, decimal commas or a title above the header, "
    "set sep, decimal or skip_rows (--sep, --decimal, --skip-rows)"
)


@dataclass(frozen=True)
class Dialect:
    """How a CSV file is written. `sep` is a comma by default, and a tab in a `.tsv`."""

    sep: str | None = None
    decimal: str = "."
    skip_rows: int = 0
    encoding: str = "utf-8-sig"


def fold(name: object) -> str:
    """A column's name without its letter case and surrounding spaces."""
    return str(name).strip().lower()


def is_parquet(path: Path) -> bool:
    """Judged by the name alone."""
    return path.name.lower().endswith(_PARQUET)


def shards(path: _archive.PathLike) -> list[Path]:
    """The file itself, or the tables in a folder and below it, without hidden ones."""
    path = _archive.existing(path)
    found = [path] if path.is_file() else sorted(path.rglob("*"))
    found = [
        file
        for file in found
        if file.is_file()
        and file.name.lower().endswith(_PARQUET + _TEXT)
        and not any(part.startswith((".", "_")) for part in file.relative_to(path).parts)
    ]
    if not found:
        raise ValueError(
            f"{path} holds no log; pass a .csv, .tsv or .parquet file, or a folder of them"
        )
    by_size = sorted(found, key=_size)
    for _, alike in itertools.groupby(by_size, _size):
        for a, b in itertools.combinations(alike, 2):
            if filecmp.cmp(a, b, shallow=False):
                raise ValueError(f"{b} is a copy of {a}, so its episodes are repeated; remove it")
    return found


def _size(path: Path) -> int:
    return path.stat().st_size


def rough_rows(files: list[Path]) -> int:
    """The rows of Parquet files, from their footers, plus a figure from the size of CSV files."""
    total = 0
    for file in files:
        try:
            total += (
                pq.read_metadata(file).num_rows if is_parquet(file) else _size(file) // _BYTES_A_ROW
            )
        except (pa.ArrowException, OSError) as error:
            raise _unreadable(file, error) from error
    return total


def check_size(rows: int, max_rows: int) -> None:
    """Refuse a log past the limit."""
    if rows > max_rows:
        raise ValueError(
            f"the log is past the limit of {max_rows:,} rows in memory; "
            "split it into a folder of shards and use safe_rl.Shards, or raise max_rows"
        )


def read(path: Path, dialect: Dialect, as_text: Collection[str], max_rows: int) -> pd.DataFrame:
    """One file, indexed by the row numbers that a user would see. Ids in `as_text` stay text."""
    try:
        frame = (
            pd.read_parquet(path)
            if is_parquet(path)
            else _read_csv(path, dialect, as_text, max_rows)
        )
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {dialect.encoding} text; save it as UTF-8, or set encoding (--encoding)"
        ) from error
    except (
        ValueError,
        LookupError,
        OSError,
        EOFError,
        pa.ArrowException,
        pd.errors.ParserWarning,
    ) as error:
        raise _unreadable(path, error) from error
    check_size(len(frame), max_rows)
    first = 1 if is_parquet(path) else 2 + dialect.skip_rows
    return numbered(frame, first)


def numbered(frame: pd.DataFrame, first: int) -> pd.DataFrame:
    """The frame with a named index turned into columns, and rows numbered from `first`."""
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    return frame.set_axis(pd.RangeIndex(first, first + len(frame))).dropna(how="all")


def _read_csv(
    path: Path, dialect: Dialect, as_text: Collection[str], max_rows: int
) -> pd.DataFrame:
    sep = dialect.sep or ("\t" if ".tsv" in map(str.lower, path.suffixes) else ",")
    options = {
        "sep": "\t" if sep == r"\t" else sep,
        "skiprows": dialect.skip_rows,
        "encoding": dialect.encoding,
        "index_col": False,
        "skipinitialspace": True,
        "keep_default_na": False,  # "NA" and "None" are ids and labels like any other
    }
    with warnings.catch_warnings():
        warnings.simplefilter("error", pd.errors.ParserWarning)  # it would drop surplus cells
        header = pd.read_csv(path, header=None, nrows=1, dtype=str, **options).iloc[0].tolist()
        frame = pd.read_csv(
            path,
            dtype={name: str for name in header if fold(name) in as_text},
            decimal=dialect.decimal,
            na_values=[""],
            low_memory=False,
            nrows=max_rows + 1,
            **options,
        )
    frame.columns = header  # pandas would rename a repeated column, and hide the clash
    return frame.loc[:, [bool(name.strip()) for name in header]]


def _unreadable(path: Path, error: Exception) -> ValueError:
    remedy = "It is damaged; export it again" if is_parquet(path) else HINT
    return ValueError(f"cannot read {path}: {' '.join(str(error).split()).rstrip('.')}. {remedy}")


def write(frame: pd.DataFrame, path: Path) -> None:
    """Write a `.csv` or `.parquet` file atomically."""
    with _archive.atomic(path) as scratch:
        if is_parquet(path):
            frame.to_parquet(scratch, index=False)
        else:
            frame.to_csv(scratch, index=False, lineterminator="\n")
