"""Keeps `os.fork` from copying SQLite in a state that the child could not undo.

SQLite keeps a table of the process's locks in memory, and a child inherits that table without the
threads that would release them. The child can clear an entry by closing the inherited connection,
but only if no statement was running and nothing had been written: otherwise closing it would
delete the parent's journal. So a fork waits for those moments to pass, and the child closes the
connections that are left.
"""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

# The most seconds that a fork waits. It is as long as a deployment waits for its turn to write.
_TIMEOUT = 60


class _Postponement:
    """While any thread is inside this context, a fork by another thread waits. It may be nested."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._depths: dict[int, int] = {}  # how deeply each thread inside is nested
        self._waiting_forks = 0

    def __enter__(self) -> None:
        thread = threading.get_ident()
        with self._changed:
            while self._waiting_forks and thread not in self._depths:
                self._changed.wait()
            self._depths[thread] = self._depths.get(thread, 0) + 1

    def __exit__(self, *_: object) -> None:
        thread = threading.get_ident()
        with self._changed:
            self._depths[thread] -= 1
            if not self._depths[thread]:
                del self._depths[thread]
                if self._waiting_forks:
                    self._changed.notify_all()

    def before_fork(self) -> None:
        """Wait until no other thread is inside, and keep them out."""
        this_thread = {threading.get_ident()}
        self._changed.acquire()
        self._waiting_forks += 1
        self._changed.wait_for(lambda: self._depths.keys() <= this_thread, timeout=_TIMEOUT)
        for holder in list(closed_before_a_fork):
            holder.close()

    def after_fork_in_parent(self) -> None:
        """Let the other threads in again."""
        self._waiting_forks -= 1
        self._changed.notify_all()
        self._changed.release()

    def after_fork_in_child(self) -> None:
        """Forget the threads that the child does not have, and let go of what they held."""
        thread = threading.get_ident()
        self._changed = threading.Condition()
        self._depths = {thread: self._depths[thread]} if thread in self._depths else {}
        self._waiting_forks = 0
        for clean_up in list(child_cleanups):
            clean_up()


# Write `with forks.postponed:` around anything that a fork must not interrupt.
postponed = _Postponement()

# A child calls each of these as it starts. Add and remove them while forks are postponed.
child_cleanups: set[Callable[[], None]] = set()


# A parent closes each of these before it forks. They open again when they are next used.
closed_before_a_fork: weakref.WeakSet[Any] = weakref.WeakSet()


class ProcessLock:
    """A lock among the threads of a process. It is free in a forked child, whoever held it."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.Lock] = {}

    def of_this_process(self) -> threading.Lock:
        """Return this process's lock."""
        process = os.getpid()
        return self._locks.get(process) or self._locks.setdefault(process, threading.Lock())


if hasattr(os, "register_at_fork"):  # Windows does not fork
    os.register_at_fork(
        before=postponed.before_fork,
        after_in_parent=postponed.after_fork_in_parent,
        after_in_child=postponed.after_fork_in_child,
    )
