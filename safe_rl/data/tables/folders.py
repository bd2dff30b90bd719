"""Which files of a folder make up a log."""

import hashlib
import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

import pandas as pd

from safe_rl import identity
from safe_rl._cells import fold
from safe_rl._types import PathLike
from safe_rl.data.tables import formats
from safe_rl.data.tables.dialect import Dialect
from safe_rl.storage import archive

# What lies beside logs and cannot be one: notes, pictures, code, and the companions of a record.
_BESIDE = re.compile(
    r"(readme|licen[cs]e|makefile)(\.\w+)?|thumbs\.db|~\$.*|.*-(wal|shm|journal)"
    r"|.*\.(md|rst|html?|pdf|png|jpe?g|svg|ya?ml|toml|ini|py|ipynb|sh|sql|crc|md5|sha256|lock)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class LogFile:
    """One file of a log.

    Attributes:
        number: Its place in the folder by name, which labels its rows if they have no ids.
        partitions: The columns that its folders' names hold, as `day=3/` does.
    """

    path: Path
    format: formats.Format
    number: int
    partitions: dict[str, str | None]

    def resolved(self) -> "LogFile":
        """With a path that a worker in another folder can open."""
        return replace(self, path=self.path.absolute())

    def read(self, dialect: Dialect, max_rows: int) -> pd.DataFrame:
        """Its rows that are not blank, by the numbers that a user would see."""
        frame = formats.read(self.path, self.format, dialect, max_rows).dropna(how="all")
        own = set(map(fold, frame.columns))
        for name, value in self.partitions.items():
            if fold(name) not in own:
                cell = pd.Series([value], dtype=object)
                cell = cell if fold(name) in dialect.as_text else Dialect().numbers(cell)
                frame[name] = cell.to_numpy().repeat(len(frame))
        return frame


def find(path: PathLike) -> list[LogFile]:
    """The file itself, or the tables in a folder and below it, without hidden ones."""
    root = archive.existing(path)
    files: list[LogFile] = []
    for file in [root] if root.is_file() else sorted(root.rglob("*")):
        parts = file.relative_to(root).parts
        if file.is_dir() or any(part.startswith((".", "_")) for part in parts):
            continue
        if parts and (_BESIDE.fullmatch(file.name) or _is_ours(file)):
            continue
        if (kind := formats.find(file)) is None:
            aside = ", or if it is no part of the log, move it or start its name with _"
            inside = " (the one file in a zip needs its suffix)" * (file.suffix.lower() == ".zip")
            raise ValueError(
                f"{file} is not a log in a known format{inside}; save each table as a file of its "
                f"own ({formats.KNOWN}){aside * bool(parts)}"
            )
        pairs = (part.split("=", 1) for part in parts[:-1] if "=" in part)
        partitions = {
            unquote(name): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
            for name, value in pairs
        }
        files.append(LogFile(file, kind, len(files), partitions))
    if not files:
        raise ValueError(f"{root} holds no log; pass a file ({formats.KNOWN}) or a folder of them")
    return files


def _is_ours(path: Path) -> bool:
    """Whether it is a policy or a record, which the commands may have written beside the log."""
    if path.suffix.lower() != ".zip" and formats.find(path):
        return False
    return archive.kind(path) not in (None, "set of episodes")


def in_natural_order(files: list[LogFile]) -> list[LogFile]:
    """With numbers in their names compared as numbers: part-2 comes before part-10."""

    def key(file: LogFile) -> list[int | str]:
        pieces = re.split(r"(\d+)", file.path.as_posix())
        return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]

    return sorted(files, key=key)


def rough_rows(files: list[LogFile]) -> int:
    """About how many rows the files hold, without reading them."""
    return sum(formats.rough_rows(file.path, file.format) for file in files)


def refuse_copies(files: list[LogFile], dialect: Dialect) -> None:
    """Refuse a file that is another one byte for byte, unless it has no rows."""
    sizes = [file.path.stat().st_size for file in files]
    counts = Counter(sizes)
    seen: dict[object, LogFile] = {}
    for file, size in zip(files, sizes, strict=True):
        if counts[size] > 1:
            with file.path.open("rb") as opened:
                key = (hashlib.file_digest(opened, "sha1").digest(), *file.partitions.items())
            first = seen.setdefault(key, file)
            if first is not file and len(file.read(dialect, formats.MAX_ROWS)):
                raise identity.copy_error(first.path, file.path)
