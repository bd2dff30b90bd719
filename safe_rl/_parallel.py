"""Ordered parallel maps through joblib, whose results do not depend on the number of workers."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

T = TypeVar("T")

_CONNECT_SECONDS = 10  # a choice: long enough for a busy scheduler, short for a wrong address


@functools.cache
def _thread_pools() -> ThreadpoolController:
    # The controller finds only libraries that are loaded, and SciPy has a BLAS of its own.
    import scipy.linalg  # noqa: F401

    return ThreadpoolController()


@contextmanager
def one_thread() -> Iterator[None]:
    """Limit BLAS to one thread within the block.

    With several threads, the order of its sums and so its last digits depend on their number. They
    also slow it down on the narrow arrays that this package uses.
    """
    with _thread_pools().limit(limits=1, user_api="blas"):
        yield


def _call_on_one_thread(function: Callable[[Any], T], item: Any) -> T:
    with one_thread():
        return function(item)


def _check_n_jobs(n_jobs: int | None) -> None:
    if n_jobs is not None and (not isinstance(n_jobs, int) or n_jobs == 0):
        raise ValueError(f"n_jobs is {n_jobs!r}; pass a number of workers, or -1 for one a core")


def workers(n_jobs: int | None) -> int:
    """Return how many items `imap` works on at a time."""
    import joblib

    _check_n_jobs(n_jobs)
    return max(joblib.effective_n_jobs(n_jobs), 1)


def imap(function: Callable[[Any], T], items: Iterable[Any], n_jobs: int | None) -> Iterator[T]:
    """Yield `function(item)` in order. With `n_jobs=None`, an enclosing `cluster` decides."""
    import joblib

    _check_n_jobs(n_jobs)
    parallel = joblib.Parallel(n_jobs=n_jobs, return_as="generator", batch_size=1)
    return parallel(joblib.delayed(_call_on_one_thread)(function, item) for item in items)


@contextmanager
def cluster(address: str | None) -> Iterator[None]:
    """Send the parallel work of the block to the Dask scheduler at `address`, if one is given."""
    if address is None:
        yield
        return
    import joblib

    try:
        from distributed import Client
    except ImportError as error:
        raise ValueError("a scheduler needs Dask; run pip install 'dask[distributed]'") from error
    try:
        client = Client(address, timeout=_CONNECT_SECONDS)
    except OSError as error:
        raise ValueError(f"no Dask scheduler answers at {address}; start one there") from error
    with client, joblib.parallel_config(backend="dask", n_jobs=-1):
        yield
