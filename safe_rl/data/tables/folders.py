"""Which files of a folder make up a log."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

import pandas as pd

from safe_rl import identity
from safe_rl._cells import fold
from safe_rl._types import PathLike
from safe_rl.data.tables import formats
from safe_rl.data.tables.dialect import Dialect
from safe_rl.identity.layout import FILE_BITS
from safe_rl.storage import archive

# Files that lie beside logs and cannot be one: notes, pictures, code, and SQLite's journals.
_NOT_A_LOG = re.compile(
    r"(readme|licen[cs]e|makefile)(\.\w+)?|thumbs\.db|~\$.*|.*-(wal|shm|journal)"
    r"|.*\.(md|rst|html?|pdf|png|jpe?g|svg|ya?ml|toml|ini|py|ipynb|sh|sql|crc|md5|sha256|lock)",
    re.IGNORECASE,
)
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"  # Hive's and Spark's name for a missing value


@dataclass(frozen=True)
class LogFile:
    """A `LogFile` is one file of a log.

    Attributes:
        path: Where the file is.
        format: How to read the file.
        number: The file's position in its folder, by name.
        partitions: The columns that the names of its folders give it, as `day=3/` does.
    """

    path: Path
    format: formats.Format
    number: int
    partitions: dict[str, str | None]

    @property
    def first_label(self) -> int:
        """The label of the file's first episode, in a log without ids. The others count up."""
        return self.number << FILE_BITS

    def resolved(self) -> "LogFile":
        """Return the file with an absolute path, which a worker in another folder can open."""
        return replace(self, path=self.path.absolute())

    def read(self, dialect: Dialect, max_rows: int) -> pd.DataFrame:
        """Return the rows that are not blank, indexed by the row numbers that a user would see."""
        frame = formats.without_blank_rows(formats.read(self.path, self.format, dialect, max_rows))
        own_columns = set(map(fold, frame.columns))
        for name, value in self.partitions.items():
            if fold(name) in own_columns:
                continue
            cell = pd.Series([value], dtype=object)
            if not dialect.keeps_as_text(name):
                cell = Dialect().numbers(cell)  # the file's decimal mark does not apply to folders
            frame[name] = cell.to_numpy().repeat(len(frame))
        return frame


def find(path: PathLike) -> list[LogFile]:
    """Return the file at a path, or the tables in a folder and below it.

    A file of an unknown format is refused and not skipped, since it may hold episodes.
    """
    root = archive.existing(path)
    files: list[LogFile] = []
    for file in [root] if root.is_file() else sorted(root.rglob("*")):
        parts = file.relative_to(root).parts
        is_in_folder = bool(parts)
        is_hidden = any(part.startswith((".", "_")) for part in parts)
        if file.is_dir() or is_hidden:
            continue
        if is_in_folder and (_NOT_A_LOG.fullmatch(file.name) or _is_policy_or_record(file)):
            continue
        file_format = formats.find(file)
        if file_format is None:
            raise _unknown_format_error(file, is_in_folder=is_in_folder)
        partitions = _partitions(folder_names=parts[:-1])
        files.append(LogFile(file, file_format, number=len(files), partitions=partitions))
    if not files:
        raise ValueError(f"{root} holds no log; pass a file ({formats.KNOWN}) or a folder of them")
    return files


def _is_policy_or_record(path: Path) -> bool:
    """Return whether a file is one that our own commands may have written beside the log."""
    if path.suffix.lower() != ".zip" and formats.find(path):
        return False
    return archive.kind(path) not in (None, "set of episodes")


def _unknown_format_error(file: Path, *, is_in_folder: bool) -> ValueError:
    problem = f"{file} is not a log in a known format"
    if file.suffix.lower() == ".zip":
        problem += " (the one file in a zip needs its suffix)"
    remedy = f"save each table as a file of its own ({formats.KNOWN})"
    if is_in_folder:
        remedy += ", or if it is no part of the log, move it or start its name with _"
    return ValueError(f"{problem}; {remedy}")


def _partitions(folder_names: Sequence[str]) -> dict[str, str | None]:
    """Return the column and the value that each folder named like `day=3` stands for."""
    partitions = {}
    for folder_name in folder_names:
        name, equals, value = folder_name.partition("=")
        if equals:
            partitions[unquote(name)] = None if value == _NULL_PARTITION else unquote(value)
    return partitions


def in_natural_order(files: list[LogFile]) -> list[LogFile]:
    """Sort files by name, comparing digits as numbers, so that part-2 comes before part-10."""

    def key(file: LogFile) -> list[int | str]:
        pieces = re.split(r"(\d+)", file.path.as_posix())  # text and digits take turns
        return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]

    return sorted(files, key=key)


def rough_rows(files: list[LogFile]) -> int:
    """Estimate how many rows some files hold, without reading them."""
    return sum(formats.rough_rows(file.path, file.format) for file in files)


def refuse_copies(files: list[LogFile], dialect: Dialect) -> None:
    """Refuse a file that equals another byte for byte, unless it has no rows."""
    sizes = [file.path.stat().st_size for file in files]
    files_of_size = Counter(sizes)
    first_by_content: dict[object, LogFile] = {}
    for file, size in zip(files, sizes, strict=True):
        if files_of_size[size] == 1:
            continue
        with file.path.open("rb") as opened:
            digest = hashlib.file_digest(opened, "sha1").digest()
        first = first_by_content.setdefault((digest, *file.partitions.items()), file)
        if first is not file and len(file.read(dialect, formats.MAX_ROWS)):
            raise identity.copy_error(first.path, file.path)
