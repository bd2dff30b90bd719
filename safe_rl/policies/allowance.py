"""A limit on the memory that a stored policy may claim, in proportion to what its file holds.

A few bytes of a damaged file can describe a huge space or network. The limit turns that into an
error before the memory is taken.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

# A policy may take this many times the bytes of its file's arrays, and a fixed amount besides. All
# three are generous round numbers, meant never to refuse a sound file.
_BYTES_PER_STORED_BYTE = 32
_FREE_BYTES = 1 << 27  # 134 MB: an SB3 network is built with its critics, which are not stored
_FREE_COPIED_BYTES = 1 << 22  # 4 MB
_LEAST_TENSOR_BYTES = 1 << 14  # what a tiny layer is charged, since it is also some Python objects


class Allowance:
    """An `Allowance` tracks what may be allocated while some stored content is read."""

    def __init__(self, content: Any) -> None:
        distinct_sizes = {id(array): array.nbytes for array in _arrays(content)}
        self._earned_bytes = _BYTES_PER_STORED_BYTE * sum(distinct_sizes.values())
        self._copied_bytes = 0

    def check(self, size: int, free: int = _FREE_BYTES) -> None:
        """Refuse a need for `size` bytes that the file cannot account for."""
        if size > free + self._earned_bytes:
            raise ValueError(
                "the stored policy claims far more memory than its file holds, so the file is "
                "damaged or was not written by safe_rl; restore it from a copy"
            )

    def count_copies(self, content: Any) -> None:
        """Count arrays that are about to be copied. A file may refer to one array many times."""
        self._copied_bytes += sum(array.nbytes for array in _arrays(content))
        self.check(self._copied_bytes, free=_FREE_COPIED_BYTES)

    @contextmanager
    def counting_parameters(self) -> Iterator[None]:
        """Count the parameters that torch creates in this thread, before it fills them."""
        from torch.nn.modules.module import register_module_parameter_registration_hook

        thread = threading.get_ident()
        size = 0

        def count(module: Any, name: str, parameter: Any) -> None:
            nonlocal size
            if threading.get_ident() == thread:  # the hook hears of every thread's networks
                size += max(parameter.numel() * parameter.element_size(), _LEAST_TENSOR_BYTES)
                self.check(size)

        with register_module_parameter_registration_hook(count):
            yield


def _arrays(content: Any) -> Iterator[np.ndarray]:
    """Yield the arrays in nested lists, tuples and dicts, as often as each occurs."""
    pending = [content]
    while pending:
        value = pending.pop()
        if isinstance(value, np.ndarray):
            yield value
        elif isinstance(value, dict):
            pending.extend(value.values())
        elif isinstance(value, list | tuple):
            pending.extend(value)
