"""The formats that a log's files may have, and how each is opened, measured and read.

A file's name alone says which format it has. To add a format, add a row to `FORMATS`.
"""

import gzip
import io
import itertools
import json
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any, cast

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from python_calamine import CalamineError

from safe_rl.data.steps.assemble import MAX_ROWS as MAX_ROWS
from safe_rl.data.tables import delimited, sheets
from safe_rl.data.tables.dialect import HEADER_HINT, Dialect

# A round guess at the length of a row of text. It turns the limit on rows into a limit on a file's
# size, which is known without reading the file.
_BYTES_A_ROW = 100
_BLOCK_BYTES = 4 * 2**20  # unpacked at a time to count lines; any moderate size would do
_DAMAGED = "It is damaged; export it again"
_UNPACKING_ERRORS = (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, RuntimeError)
_READING_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    OSError,
    pa.ArrowException,
    CalamineError,
    pd.errors.ParserWarning,
)


@dataclass(frozen=True)
class Format:
    """A `Format` is one kind of log file.

    Attributes:
        suffixes: The endings of such a file's name.
        read: Takes an open file, a dialect and a limit on rows. It returns the rows, each indexed
            by the number of rows above it.
        remedy: What the user should try if reading fails.
        count: Returns about how many rows a file has, without reading them. A format without it is
            text, which is measured by its size and may also come as `.gz` or `.zip`.
    """

    suffixes: tuple[str, ...]
    read: Callable[[IO[bytes], Dialect, int], pd.DataFrame]
    remedy: str
    count: Callable[[Path], int] | None = None


def _read_json_lines(file: IO[bytes], dialect: Dialect, max_rows: int) -> pd.DataFrame:
    """Read an object from each line. pandas would turn numbers into dates by a column's name."""
    with io.TextIOWrapper(file, dialect.encoding) as text:
        lines = ((number, line) for number, line in enumerate(text) if line.strip())
        records = {
            number: _parse_json_object(line, line_number=number + 1)
            for number, line in itertools.islice(lines, max_rows)
        }
    return pd.DataFrame(list(records.values()), index=list(records))


def _parse_json_object(line: str, line_number: int) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except json.JSONDecodeError:
        record = None
    if not isinstance(record, dict):
        raise ValueError(f"line {line_number} is not a JSON object")
    return record


def _read_parquet(file: IO[bytes], dialect: Dialect, max_rows: int) -> pd.DataFrame:
    """Read a whole Parquet file, whose number of rows was checked beforehand in its footer."""
    frame = pd.read_parquet(file)
    return without_index(frame).drop(columns="__null_dask_index__", errors="ignore")


def _parquet_rows(path: Path) -> int:
    return pq.read_metadata(path).num_rows


FORMATS = (
    Format(suffixes=(".csv", ".txt"), read=delimited.read_csv, remedy=HEADER_HINT),
    Format(suffixes=(".tsv",), read=delimited.read_tsv, remedy=HEADER_HINT),
    Format(
        suffixes=(".jsonl", ".ndjson", ".json"),
        read=_read_json_lines,
        remedy="Write one whole JSON object on each line",
    ),
    Format(suffixes=(".parquet", ".pq"), read=_read_parquet, remedy=_DAMAGED, count=_parquet_rows),
    Format(
        suffixes=(".xlsx", ".xlsm", ".xls", ".ods"),
        read=sheets.read_workbook,
        remedy="Or save it as CSV",
        count=sheets.workbook_rows,
    ),
)
KNOWN = ", ".join(each.suffixes[0] for each in FORMATS) + ", or such text as .gz or .zip"


def find(path: Path) -> Format | None:
    """Return a file's format, or None if it is unknown. A zip has that of the one file in it."""
    name = path.stem if _is_compressed(path) else path.name
    if _is_zip(path):
        with _explained(path, _DAMAGED), zipfile.ZipFile(path) as archive:
            member = _only_member(archive)
        if member is None:
            return None
        if "." in member.filename:  # pandas may leave the inner file without a suffix
            name = member.filename

    for file_format in FORMATS:
        is_text = file_format.count is None
        if name.lower().endswith(file_format.suffixes) and (is_text or not _is_compressed(path)):
            return file_format
    return None


def read(path: Path, file_format: Format, dialect: Dialect, max_rows: int) -> pd.DataFrame:
    """Return a file's rows, indexed by the row numbers that a user would see."""
    with _explained(path, file_format.remedy, dialect.encoding), _open(path) as file:
        frame = file_format.read(file, dialect, max_rows + 1)  # one more shows that it is too long
    check_size(len(frame), max_rows)
    frame.index += 1
    return frame


def without_index(frame: pd.DataFrame) -> pd.DataFrame:
    """Return a frame with its rows numbered from 0, and a named index turned into columns."""
    is_named = any(name is not None and name not in frame.columns for name in frame.index.names)
    return frame.reset_index(drop=not is_named)


def without_blank_rows(frame: pd.DataFrame) -> pd.DataFrame:
    """Return a frame without the rows in which every cell is empty."""
    has_a_full_column = any(not column.hasnans for _, column in frame.items())
    return frame if has_a_full_column else frame.dropna(how="all")


def rough_rows(path: Path, file_format: Format) -> int:
    """Estimate a file's rows without reading them. A `.gz` file is judged by its packed size."""
    with _explained(path, _DAMAGED):
        size = path.stat().st_size
        if file_format.count:
            return file_format.count(path)
        if _is_zip(path):
            with zipfile.ZipFile(path) as archive:
                member = _only_member(archive)
            size = 0 if member is None else member.file_size
        return size // _BYTES_A_ROW


def unpacked_rows(path: Path, file_format: Format, limit: int) -> int:
    """Estimate a file's rows, counting a compressed file's lines until they pass the limit."""
    rows = rough_rows(path, file_format)
    if not _is_compressed(path):
        return rows
    lines = 0
    size = 0
    with _explained(path, _DAMAGED), _open(path) as file:
        while rows <= limit and (block := file.read(_BLOCK_BYTES)):
            lines += block.count(b"\n")
            size += len(block)
            rows = max(rows, lines - 1, size // _BYTES_A_ROW)
    return rows


def check_size(rows: int, max_rows: int) -> None:
    """Refuse a log that has more than `max_rows` rows."""
    if rows > max_rows:
        raise ValueError(
            f"the log is past the limit of {max_rows:,} rows in memory, or of {_BYTES_A_ROW} bytes "
            "of text for each; split it into a folder of shards and use safe_rl.Shards, "
            "or raise max_rows"
        )


def _is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip"


def _is_compressed(path: Path) -> bool:
    return path.suffix.lower() in (".gz", ".zip")


def _only_member(archive: zipfile.ZipFile) -> zipfile.ZipInfo | None:
    """Return the only file in a zip, not counting the hidden ones that macOS adds."""
    files = [info for info in archive.infolist() if not info.is_dir()]
    visible = [info for info in files if not PurePosixPath(info.filename).name.startswith(".")]
    return visible[0] if len(visible) == 1 else None


@contextmanager
def _open(path: Path) -> Iterator[IO[bytes]]:
    """Open a file for reading bytes, and unpack it on the way if it is compressed."""
    if _is_zip(path):
        with zipfile.ZipFile(path) as archive, archive.open(_only_member(archive) or "") as file:
            yield file
    elif _is_compressed(path):
        with gzip.open(path, "rb") as unpacked:
            yield cast(IO[bytes], unpacked)
    else:
        with path.open("rb") as file:
            yield file


@contextmanager
def _explained(path: Path, remedy: str, encoding: str = "") -> Iterator[None]:
    """Turn a library's error into one that names the file and says what to do."""
    try:
        yield
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding} text; save it as UTF-8, or set encoding (--encoding)"
        ) from error
    except PermissionError as error:
        raise ValueError(f"cannot read {path}: permission denied; make it readable") from error
    except (*_READING_ERRORS, *_UNPACKING_ERRORS) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        if isinstance(error, _UNPACKING_ERRORS):
            remedy = _DAMAGED
        raise ValueError(f"cannot read {path}: {cause}. {remedy}") from error
