"""The table of log formats. A file's name alone says which it is."""

import gzip
import io
import itertools
import json
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, cast

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from python_calamine import CalamineError

from safe_rl.data.steps.assemble import MAX_ROWS as MAX_ROWS
from safe_rl.data.tables import delimited, sheets
from safe_rl.data.tables.dialect import HINT, Dialect

_BYTES_A_ROW = 100  # turns the limit on rows into one on the size of text, which is known at once
_UNPACKING = (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, RuntimeError)
_DAMAGED = "It is damaged; export it again"


def _read_json_lines(file: IO[bytes], dialect: Dialect, rows: int) -> pd.DataFrame:
    """Not by pandas, which would turn numbers into dates by their column's name."""
    lines, records = enumerate(io.TextIOWrapper(file, dialect.encoding)), {}
    for number, line in itertools.islice(((n, text) for n, text in lines if text.strip()), rows):
        with suppress(json.JSONDecodeError):
            records[number] = json.loads(line)
        if not isinstance(records.get(number), dict):
            raise ValueError(f"line {number + 1} is not a JSON object")
    return pd.DataFrame(list(records.values()), index=list(records))


def _read_parquet(file: IO[bytes], dialect: Dialect, rows: int) -> pd.DataFrame:
    frame = pd.read_parquet(file)
    return without_index(frame).drop(columns="__null_dask_index__", errors="ignore")


def without_index(frame: pd.DataFrame) -> pd.DataFrame:
    """The frame with rows numbered from 0, and a named index turned into columns."""
    named = any(name is not None and name not in frame.columns for name in frame.index.names)
    return frame.reset_index(drop=not named)


@dataclass(frozen=True)
class Format:
    """One kind of log file.

    Attributes:
        read: Gives at most so many rows of an open file, indexed by the rows above each.
        remedy: What to try if that fails.
        count: Gives a file's rows without reading them. A format that cannot is text, is measured
            by its size, and may also come as `.gz` or `.zip`.
    """

    suffixes: tuple[str, ...]
    read: Callable[[IO[bytes], Dialect, int], pd.DataFrame]
    remedy: str
    count: Callable[[Path], int] | None = None


FORMATS = (
    Format((".csv", ".txt"), delimited.read_csv, HINT),
    Format((".tsv",), delimited.read_tsv, HINT),
    Format(
        (".jsonl", ".ndjson", ".json"), _read_json_lines, "Write one whole JSON object on each line"
    ),
    Format((".parquet", ".pq"), _read_parquet, _DAMAGED, lambda p: pq.read_metadata(p).num_rows),
    Format(
        (".xlsx", ".xlsm", ".xls", ".ods"),
        sheets.read_workbook,
        "Or save it as CSV",
        sheets.workbook_rows,
    ),
)
KNOWN = ", ".join(kind.suffixes[0] for kind in FORMATS) + ", or such text as .gz or .zip"


def find(path: Path) -> Format | None:
    """A file's format. A zip has that of the one file in it."""
    name, suffix = path.name.lower(), path.suffix.lower()
    if suffix == ".zip":
        with _explained(path, _DAMAGED), zipfile.ZipFile(path) as archive:
            member = _member(archive)
        if member is None:
            return None
        # pandas may leave the inner file without a suffix.
        name = member.filename.lower() if "." in member.filename else path.stem.lower()
    elif suffix == ".gz":
        name = path.stem.lower()
    found = (kind for kind in FORMATS if name.endswith(kind.suffixes))
    return next((kind for kind in found if not (kind.count and _is_packed(path))), None)


def _is_packed(path: Path) -> bool:
    return path.suffix.lower() in (".gz", ".zip")


def _member(archive: zipfile.ZipFile) -> zipfile.ZipInfo | None:
    """The only file in a zip, leaving out the hidden ones that macOS adds."""
    files = [info for info in archive.infolist() if not info.is_dir()]
    files = [info for info in files if not PurePosixPath(info.filename).name.startswith(".")]
    return files[0] if len(files) == 1 else None


@contextmanager
def _open(path: Path) -> Iterator[IO[bytes]]:
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive, archive.open(_member(archive) or "") as file:
            yield file
    else:
        with (gzip.open if _is_packed(path) else open)(path, "rb") as opened:
            yield cast(IO[bytes], opened)


def rough_rows(path: Path, kind: Format) -> int:
    """A file's rows from its footer, or a figure from the size that it gives for its text."""
    with _explained(path, _DAMAGED):
        size = path.stat().st_size
        if kind.count:
            return kind.count(path)
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive:
                size = getattr(_member(archive), "file_size", 0)
        return size // _BYTES_A_ROW


def check_size(rows: int, max_rows: int) -> None:
    """Refuse a log past the limit."""
    if rows > max_rows:
        raise ValueError(
            f"the log is past the limit of {max_rows:,} rows in memory, or of {_BYTES_A_ROW} bytes "
            "of text for each; split it into a folder of shards and use safe_rl.Shards, "
            "or raise max_rows"
        )


def unpacked_rows(path: Path, kind: Format, most: int) -> int:
    """As `rough_rows`, but a compressed file is unpacked and its lines counted, up to `most`."""
    rows, lines, size = rough_rows(path, kind), 0, 0
    if _is_packed(path):
        with _explained(path, _DAMAGED), _open(path) as file:
            while rows <= most and (block := file.read(1 << 22)):
                lines, size = lines + block.count(b"\n"), size + len(block)
                rows = max(rows, lines - 1, size // _BYTES_A_ROW)
    return rows


def read(path: Path, kind: Format, dialect: Dialect, max_rows: int) -> pd.DataFrame:
    """One file, indexed by the row numbers that a user would see."""
    with _explained(path, kind.remedy, dialect.encoding), _open(path) as file:
        frame = kind.read(file, dialect, max_rows + 1)
    check_size(len(frame), max_rows)
    frame.index += 1
    return frame


@contextmanager
def _explained(path: Path, remedy: str, encoding: str = "") -> Iterator[None]:
    """Turn a library's error into one that names the file and what to do."""
    known = (
        ValueError,
        LookupError,
        TypeError,
        OSError,
        pa.ArrowException,
        CalamineError,
        pd.errors.ParserWarning,
    )
    try:
        yield
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding} text; save it as UTF-8, or set encoding (--encoding)"
        ) from error
    except PermissionError as error:
        raise ValueError(f"cannot read {path}: permission denied; make it readable") from error
    except (*known, *_UNPACKING) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        remedy = _DAMAGED if isinstance(error, _UNPACKING) else remedy
        raise ValueError(f"cannot read {path}: {cause}. {remedy}") from error
