"""Writing files safely, and our portable format: a zip of one JSON document and NumPy arrays."""

import json
import os
import tempfile
import uuid
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from safe_rl._types import PathLike
from safe_rl.storage.database import (
    FORMAT_VERSION,
    Documents,
    Location,
    LocationLike,
    Url,
    connect,
    is_record,
    is_url,
    location,
    open_database,
)
from safe_rl.storage.database.documents import KIND_KEY, RUNNING_KEY

T = TypeVar("T")
_DOCUMENT = "safe_rl.json"
# What reading a zip raises if the file is damaged, or is another program's.
_ERRORS_OF_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    OSError,
    KeyError,
    ValueError,
    RuntimeError,
    TypeError,
)
# A small file must not claim much memory. We store members uncompressed, so a zip of ours unpacks
# to its own size. These two limits are choices that leave room for a file that was zipped anew.
_BYTES_ALWAYS_ALLOWED = 16 * 2**20
_MOST_GROWTH = 20
# `atomic` adds 38 characters to a file's name. `tempfile` adds 8, and `check_writable` adds two
# dots and this padding, so that a name which is too long for the disk fails the check too.
_PADDING = "0" * 28


class MissingFileError(FileNotFoundError, ValueError):
    """A path does not exist."""


class _OversizedError(ValueError):
    """A zip unpacks to far more than its size. The remedy differs from that for damage."""


class _Stored(NamedTuple):
    """What a file of ours holds."""

    version: Any
    kind: str
    content: Any


def existing(path: PathLike) -> Path:
    """Return `path` if it exists, or else `path` with `.zip` added, as SB3 does."""
    _check_is_no_url(path)
    for option in (Path(path), Path(f"{path}.zip")):
        if option.exists():
            return option
    raise MissingFileError(f"{path} does not exist; check the path")


def existing_location(path: LocationLike) -> Location:
    """Return what `existing` does for a file, or the URL of a record on a server."""
    found = location(path)
    if not isinstance(found, Url):
        return existing(found)
    if not is_record(found):
        raise MissingFileError(f"{found} holds no record; check the URL")
    return found


def _check_is_no_url(path: PathLike) -> None:
    """Refuse a URL in place of a file, without letting its password into a name or a message."""
    if is_url(path):
        raise ValueError("only a record can be on PostgreSQL; name a file here")


def check_replaceable(path: PathLike) -> None:
    """Raise if `path` is a folder or a record, which no output may replace."""
    _check_is_no_url(path)
    if Path(path).is_dir():
        raise ValueError(f"{path} is a folder; name a file")
    if is_record(Path(path)):
        raise ValueError(f"{path} is a record, which would be lost; write to another file")


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path to write to. It replaces `path` only if the block ends well."""
    check_replaceable(path)
    path = Path(path)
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
    """Raise now if `atomic` could not write to `path` later, after some long piece of work."""
    check_replaceable(path)
    folder = next(parent for parent in Path(path).absolute().parents if os.path.lexists(parent))
    try:
        with tempfile.NamedTemporaryFile(dir=folder, prefix=f".{Path(path).name}.{_PADDING}"):
            pass
    except OSError as error:
        raise ValueError(f"cannot write {path} ({error.strerror}); name another file") from error


def write_text(path: PathLike, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def encode(content: Any) -> tuple[str, list[np.ndarray]]:
    """Return the content as JSON, and its arrays. The JSON refers to each by its place in the list.

    An array that occurs twice is listed once.
    """
    arrays: list[np.ndarray] = []
    places: dict[int, int] = {}  # by the array's id

    def refer(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray) or value.dtype.hasobject:
            raise ValueError(f"cannot store a {type(value).__name__}; use numbers, text or arrays")
        if id(value) not in places:
            places[id(value)] = len(arrays)
            arrays.append(value)
        return {"$array": places[id(value)]}

    return json.dumps(content, default=refer), arrays


def save(path: PathLike, kind: str, content: Any) -> None:
    """Write nested dicts, lists, scalars and arrays to a zip. `kind` says what they are."""
    document, arrays = encode({"format": FORMAT_VERSION, "kind": kind, "content": content})
    with atomic(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_DOCUMENT), document)
        for index, array in enumerate(arrays):
            with archive.open(f"{index}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def kind(path: LocationLike) -> str | None:
    """Return the kind of a file of ours, or None for any other, such as SB3's zip or a table."""
    path = location(path)
    if is_record(path):
        return Documents(connect(path)).get(KIND_KEY)
    if isinstance(path, Url):
        return None
    try:
        with _open_zip(path) as archive:
            return json.loads(archive.read(_DOCUMENT))["kind"]
    except _OversizedError:
        raise
    except _ERRORS_OF_DAMAGE:
        return None


def load(path: LocationLike, readers: dict[str, Callable[[Any], T]]) -> T:
    """Read a file of ours, and return what the reader for its kind makes of the content.

    Args:
        path: A zip; or a record, which stands for its running policy.
        readers: A function for each kind of file that the caller accepts.
    """
    path = existing_location(path)
    damaged = f"{path} is damaged or was not written by safe_rl; restore it from a copy"
    if isinstance(path, Url) or is_record(path):
        stored = _read_record(path, accepted_kinds=readers)
    else:
        try:
            stored = _read_zip(path)
        except _OversizedError:
            raise
        except (*_ERRORS_OF_DAMAGE, MemoryError) as error:  # an array's header can claim any shape
            raise ValueError(damaged) from error
    if stored.version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{path} has format version {stored.version}; upgrade daedalus-rl to read it"
        )
    if stored.kind not in readers:
        raise ValueError(f"{path} is a saved {stored.kind}; pass a saved {' or '.join(readers)}")
    try:
        return readers[stored.kind](stored.content)
    except (KeyError, TypeError, IndexError) as error:
        raise ValueError(damaged) from error


@contextmanager
def _open_zip(path: PathLike) -> Iterator[zipfile.ZipFile]:
    """Open a zip. Raise if it is not one of ours, or if it unpacks to far more than its size."""
    with zipfile.ZipFile(path) as archive:
        archive.getinfo(_DOCUMENT)
        unpacked = sum(member.file_size for member in archive.infolist())
        if unpacked > max(_BYTES_ALWAYS_ALLOWED, _MOST_GROWTH * os.path.getsize(path)):
            raise _OversizedError(
                f"{path} unpacks to {unpacked / 1e6:,.0f} MB, past the limit of {_MOST_GROWTH} "
                "times its size, so it is damaged or compressed; use it as safe_rl wrote it"
            )
        yield archive


def _read_zip(path: Path) -> _Stored:
    """Return what a zip holds, after verifying its checksums."""
    arrays: dict[str, np.ndarray] = {}

    def resolve(node: dict[str, Any]) -> Any:
        if "$array" not in node:
            return node
        name = f"{node['$array']}.npy"
        if name not in arrays:
            with archive.open(name) as member:
                arrays[name] = np.lib.format.read_array(member, allow_pickle=False)
        return arrays[name]

    with _open_zip(path) as archive:
        if archive.testzip() is not None:
            raise zipfile.BadZipFile("a checksum is wrong")
        document = json.loads(archive.read(_DOCUMENT), object_hook=resolve)
    return _Stored(version=document["format"], kind=document["kind"], content=document["content"])


def _read_record(path: Location, accepted_kinds: Collection[str]) -> _Stored:
    """Return a record's running policy if a policy is accepted, and otherwise only its kind."""
    documents = Documents(open_database(path))
    if "policy" not in accepted_kinds:
        return _Stored(FORMAT_VERSION, kind=f"record of a {documents.get(KIND_KEY)}", content=None)
    if not documents.has(RUNNING_KEY):
        raise ValueError(f"no policy has passed the gate that keeps {path}; name a saved policy")
    return _Stored(FORMAT_VERSION, kind="policy", content=documents.get(documents.get(RUNNING_KEY)))
