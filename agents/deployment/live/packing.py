"""The stored form of an event's contents: a checksum, JSON, and then the bytes of any arrays.

It is part of the stored format. Only the first level of the contents may have keys, so that
nothing which a user passes can be taken for a reference to an array.
"""

import json
import zlib
from typing import Any

import numpy as np

_CHECKSUM_BYTES = 4
_END_OF_JSON = b"\n"  # JSON writes this character only as an escape


def pack(content: dict[str, Any]) -> bytes:
    """Return the bytes of a dict whose values are made of lists, scalars and arrays."""
    arrays = bytearray()

    def refer(array: np.ndarray) -> dict[str, Any]:
        start = len(arrays)
        arrays.extend(array.tobytes())
        return {"$array": [array.dtype.str, array.shape, start]}

    text = json.dumps(content, default=refer, separators=(",", ":"), check_circular=False)
    body = b"".join([text.encode(), _END_OF_JSON, arrays])
    return zlib.crc32(body).to_bytes(_CHECKSUM_BYTES) + body


def unpack(packed: bytes) -> dict[str, Any]:
    """Return what `pack` was given, after checking that the bytes are whole."""
    body = packed[_CHECKSUM_BYTES:]
    if packed[:_CHECKSUM_BYTES] != zlib.crc32(body).to_bytes(_CHECKSUM_BYTES):
        raise ValueError("a stored step is damaged; restore the deployment's episodes from a copy")
    text, _, arrays = body.partition(_END_OF_JSON)
    if not arrays:
        return json.loads(text)

    def resolve(node: dict[str, Any]) -> Any:
        if "$array" not in node:
            return node
        dtype, shape, start = node["$array"]
        return np.ndarray(shape, dtype, buffer=arrays, offset=start)

    return json.loads(text, object_hook=resolve)
