"""A limit on the memory that a stored policy may claim, in proportion to what its file holds."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

_FREE = 1 << 27  # bytes; an SB3 network is built with its critics, which are not stored
_FREE_COPIES = 1 << 22
_TIMES = 32
_LEAST_TENSOR = 1 << 14  # bytes; a layer is also a few Python objects


def arrays(content: Any) -> Iterator[np.ndarray]:
    """The arrays in nested lists and dicts, as often as each occurs."""
    pending = [content]
    while pending:
        value = pending.pop()
        if isinstance(value, np.ndarray):
            yield value
        elif isinstance(value, dict | list | tuple):
            pending.extend(value.values() if isinstance(value, dict) else value)


class Allowance:
    """What the reading of `content` may allocate."""

    def __init__(self, content: Any) -> None:
        self._held = _TIMES * sum({id(a): a.nbytes for a in arrays(content)}.values())
        self._copied = 0

    def check(self, size: int, free: int = _FREE) -> None:
        """Refuse a need for `size` bytes that the file cannot account for."""
        if size > free + self._held:
            raise ValueError(
                "the stored policy claims far more memory than its file holds, so the file is "
                "damaged or was not written by safe_rl; restore it from a copy"
            )

    def copy(self, content: Any) -> None:
        """Count arrays that are about to be copied. One array may be referred to many times."""
        self._copied += sum(array.nbytes for array in arrays(content))
        self.check(self._copied, _FREE_COPIES)

    @contextmanager
    def network(self) -> Iterator[None]:
        """Count the parameters that torch creates in this thread, before it fills them."""
        from torch.nn.modules.module import register_module_parameter_registration_hook

        thread, size = threading.get_ident(), 0

        def count(module: Any, name: str, parameter: Any) -> None:
            nonlocal size
            if threading.get_ident() == thread:
                size += max(parameter.numel() * parameter.element_size(), _LEAST_TENSOR)
                self.check(size)

        with register_module_parameter_registration_hook(count):
            yield
