"""Handing freed memory back to the system, where the C library would keep it.

A network for images takes and frees megabytes at every call. glibc cannot reuse such an aligned
block once anything small has been put beside it, so a run would grow by one block a step: by
1.3 GB while it collects 339 MB of frames. Other systems' allocators need no help.
"""

import ctypes
import sys

# This many bytes may be lost between two trims. A trim costs far less than scoring them does.
_BYTES_BETWEEN_TRIMS = 16_000_000
# glibc's function, or None where there is none.
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_untrimmed_bytes = 0


def note_garbage(size: int) -> None:
    """Count `size` bytes that are freed after use, and trim the heap once enough have been."""
    global _untrimmed_bytes
    _untrimmed_bytes += size
    if _untrimmed_bytes >= _BYTES_BETWEEN_TRIMS and _trim is not None:
        _untrimmed_bytes = 0
        _trim(ctypes.c_size_t(0))
