"""Ordered parallel maps through joblib, whose results do not depend on the number of workers."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

T = TypeVar("T")


@functools.cache
def _thread_pools() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  SciPy's BLAS must be loaded to be found

    return ThreadpoolController()


@contextmanager
def one_thread() -> Iterator[None]:
    """BLAS sums in an order that depends on its threads, and is slower with them on thin arrays."""
    with _thread_pools().limit(limits=1, user_api="blas"):
        yield


def _call(function: Callable[[Any], T], item: Any) -> T:
    with one_thread():
        return function(item)


def _check(n_jobs: int | None) -> None:
    if n_jobs is not None and (not isinstance(n_jobs, int) or n_jobs == 0):
        raise ValueError(f"n_jobs is {n_jobs!r}; pass a number of workers, or -1 for one a core")


def workers(n_jobs: int | None) -> int:
    """How many items `imap` works on at a time."""
    import joblib

    _check(n_jobs)
    return max(joblib.effective_n_jobs(n_jobs), 1)


def imap(function: Callable[[Any], T], items: Iterable[Any], n_jobs: int | None) -> Iterator[T]:
    """Yield `function(item)` in order. With `n_jobs=None`, an enclosing `cluster` decides."""
    import joblib

    _check(n_jobs)
    parallel = joblib.Parallel(n_jobs=n_jobs, return_as="generator", batch_size=1)
    return parallel(joblib.delayed(_call)(function, item) for item in items)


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
        client = Client(address, timeout=10)
    except OSError as error:
        raise ValueError(f"no Dask scheduler answers at {address}; start one there") from error
    with client, joblib.parallel_config(backend="dask", n_jobs=-1):
        yield
