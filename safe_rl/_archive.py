"""The container of every file we write: a zip of one JSON document and NumPy arrays."""

import json
import os
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from safe_rl._types import PathLike

FORMAT_VERSION = 2
T = TypeVar("T")
_DOCUMENT = "safe_rl.json"
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, KeyError, ValueError, RuntimeError)


class MissingFileError(FileNotFoundError, ValueError):
    """A path that does not exist."""


def existing(path: PathLike) -> Path:
    """`path`, or `path` with `.zip` added as SB3 does, whichever exists."""
    for option in (Path(path), Path(f"{path}.zip")):
        if option.exists():
            return option
    raise MissingFileError(f"{path} does not exist; check the path")


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once it has been written whole."""
    path = Path(path)
    if path.is_dir():
        raise ValueError(f"{path} is a folder; name a file")
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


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


def kind(path: PathLike) -> str | None:
    """What a file of ours holds; None for any other file, such as SB3's zip or a table."""
    try:
        with zipfile.ZipFile(path) as archive:
            return json.loads(archive.read(_DOCUMENT))["kind"]
    except _DAMAGE:
        return None


def load(path: PathLike, readers: dict[str, Callable[[Any], T]]) -> T:
    """Read a file and hand its content to the reader for its kind."""
    path = existing(path)
    damaged = f"{path} is damaged or was not written by safe_rl; restore it from a copy"
    arrays: dict[int, np.ndarray] = {}

    def resolve(node: dict[str, Any]) -> Any:
        if "$array" not in node:
            return node
        if (index := node["$array"]) not in arrays:
            with archive.open(f"{index}.npy") as member:
                arrays[index] = np.lib.format.read_array(member, allow_pickle=False)
        return arrays[index]

    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                raise zipfile.BadZipFile("a checksum is wrong")
            document = json.loads(archive.read(_DOCUMENT), object_hook=resolve)
        version, kind, content = document["format"], document["kind"], document["content"]
    except (*_DAMAGE, TypeError) as error:
        raise ValueError(damaged) from error
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(f"{path} has format version {version}; upgrade daedalus-rl to read it")
    if kind not in readers:
        raise ValueError(f"{path} is a saved {kind}; pass a saved {' or '.join(readers)}")
    try:
        return readers[kind](content)
    except (KeyError, TypeError, IndexError) as error:
        raise ValueError(damaged) from error
