"""The container of every portable file: a zip of one JSON document and NumPy arrays."""

import json
import os
import tempfile
import uuid
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from safe_rl._types import PathLike
from safe_rl.storage import database
from safe_rl.storage.database import FORMAT_VERSION

T = TypeVar("T")
_DOCUMENT = "safe_rl.json"
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, KeyError, ValueError, RuntimeError)
# We store members uncompressed. These leave room for a file that someone has zipped anew.
_ALWAYS_ALLOWED, _MOST_GROWTH = 1 << 24, 20


class MissingFileError(FileNotFoundError, ValueError):
    """A path that does not exist."""


def existing(path: PathLike) -> Path:
    """`path`, or `path` with `.zip` added as SB3 does, whichever exists."""
    for option in (Path(path), Path(f"{path}.zip")):
        if option.exists():
            return option
    raise MissingFileError(f"{path} does not exist; check the path")


def check_replaceable(path: PathLike) -> None:
    """Refuse a path that no file of ours may be written to."""
    if Path(path).is_dir():
        raise ValueError(f"{path} is a folder; name a file")
    if database.is_record(Path(path)):
        raise ValueError(f"{path} is a record, which would be lost; write to another file")


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once it has been written whole."""
    path = Path(path)
    check_replaceable(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def check_writable(path: PathLike) -> None:
    """Refuse now a path that `atomic` could not write to later."""
    check_replaceable(path)
    folder = next(parent for parent in Path(path).absolute().parents if os.path.lexists(parent))
    try:
        with tempfile.NamedTemporaryFile(dir=folder, prefix=f".{Path(path).name}.{'0' * 28}"):
            pass
    except OSError as error:
        raise ValueError(f"cannot write {path} ({error.strerror}); name another file") from error


def write_text(path: PathLike, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def encode(content: Any) -> tuple[str, list[np.ndarray]]:
    """JSON with a reference in place of each array. An array met twice is listed once."""
    arrays: dict[int, tuple[int, np.ndarray]] = {}

    def refer(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray) or value.dtype.hasobject:
            raise ValueError(f"cannot store a {type(value).__name__}; use numbers, text or arrays")
        return {"$array": arrays.setdefault(id(value), (len(arrays), value))[0]}

    return json.dumps(content, default=refer), [array for _, array in arrays.values()]


def save(path: PathLike, kind: str, content: Any) -> None:
    """Store nested dicts, lists, scalars and arrays."""
    document, arrays = encode({"format": FORMAT_VERSION, "kind": kind, "content": content})
    with atomic(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_DOCUMENT), document)
        for index, array in enumerate(arrays):
            with archive.open(f"{index}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


@contextmanager
def _open(path: PathLike) -> Iterator[zipfile.ZipFile]:
    """A zip of ours, unless it unpacks to far more than its size."""
    with zipfile.ZipFile(path) as archive:
        archive.getinfo(_DOCUMENT)
        unpacked = sum(member.file_size for member in archive.infolist())
        if unpacked > max(_ALWAYS_ALLOWED, _MOST_GROWTH * os.path.getsize(path)):
            raise _Oversized(
                f"{path} unpacks to {unpacked / 1e6:,.0f} MB, past the limit of {_MOST_GROWTH} "
                "times its size, so it is damaged or compressed; use it as safe_rl wrote it"
            )
        yield archive


class _Oversized(ValueError):
    """Kept apart from damage, which has another remedy."""


def kind(path: PathLike) -> str | None:
    """What a file of ours holds; None for any other file, such as SB3's zip or a table."""
    if database.is_record(Path(path)):
        return database.Database(Path(path)).get("kind")
    try:
        with _open(path) as archive:
            return json.loads(archive.read(_DOCUMENT))["kind"]
    except _Oversized:
        raise
    except (*_DAMAGE, TypeError):
        return None


def _read_zip(path: Path) -> tuple[Any, str, Any]:
    arrays: dict[str, np.ndarray] = {}

    def resolve(node: dict[str, Any]) -> Any:
        if "$array" not in node:
            return node
        if (name := f"{node['$array']}.npy") not in arrays:
            with archive.open(name) as member:
                arrays[name] = np.lib.format.read_array(member, allow_pickle=False)
        return arrays[name]

    with _open(path) as archive:
        if archive.testzip() is not None:
            raise zipfile.BadZipFile("a checksum is wrong")
        document = json.loads(archive.read(_DOCUMENT), object_hook=resolve)
    return document["format"], document["kind"], document["content"]


def _read_record(path: Path, wanted: Collection[str]) -> tuple[Any, str, Any]:
    """To anything but its own class, a record stands for the last policy that it let run."""
    record = database.Database.open(path)
    if "policy" in wanted and record.has("running"):
        return FORMAT_VERSION, "policy", record.get(record.get("running"))
    if "policy" in wanted:
        raise ValueError(f"no policy has passed the gate that keeps {path}; name a saved policy")
    return FORMAT_VERSION, f"record of a {record.get('kind')}", None


def load(path: PathLike, readers: dict[str, Callable[[Any], T]]) -> T:
    """Read a file and hand its content to the reader for its kind."""
    path = existing(path)
    damaged = f"{path} is damaged or was not written by safe_rl; restore it from a copy"
    if database.is_record(path):
        version, kind, content = _read_record(path, readers)
    else:
        try:
            version, kind, content = _read_zip(path)
        except _Oversized:
            raise
        except (*_DAMAGE, TypeError, MemoryError) as error:  # a header can claim any shape
            raise ValueError(damaged) from error
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(f"{path} has format version {version}; upgrade daedalus-rl to read it")
    if kind not in readers:
        raise ValueError(f"{path} is a saved {kind}; pass a saved {' or '.join(readers)}")
    try:
        return readers[kind](content)
    except (KeyError, TypeError, IndexError) as error:
        raise ValueError(damaged) from error
