"""What the table classes ask of a database, whichever engine runs it."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar, Protocol

from safe_rl.storage.database.locations import Location

FORMAT_VERSION = 3  # of records and portable files alike; docs/files.md describes it
# The seconds to wait for another process's transaction. It is a choice: far longer than a commit
# takes, and short enough for a server to notice that another process hangs.
DEFAULT_TIMEOUT = 60


class OpenTransaction(Protocol):
    """An engine's transaction, from its beginning to its commit."""

    writing: bool

    @property
    def inherited(self) -> bool:
        """Whether this process is a child that was forked during the transaction."""

    @property
    def has_changes(self) -> bool:
        """Whether any row has been written."""

    def execute(self, statement: str, values: Sequence[Any] = ()) -> list[Any]:
        """Run one statement, with a question mark for each value, and return its rows."""


class EventLog(Protocol):
    """The part of a database that takes live traffic. It waits for no transaction of the record."""

    def create_tables(self) -> None:
        """Create the tables of `Events`, unless they exist."""

    def read(self, statement: str, *values: Any) -> list[Any]:
        """Run one query, and return its rows."""

    def write(self, statement: str, rows: Sequence[Sequence[Any]]) -> int:
        """Run a statement for each row, commit that durably, and return how many rows changed."""

    def last_final_number(self) -> int:
        """Return the latest event's number, once no event with a lower one can still appear."""

    def continue_numbers(self) -> None:
        """Have new events numbered after those that were inserted with their own numbers."""


class _ThreadState(threading.local):
    """The transaction that the calling thread has open, if any."""

    transaction: OpenTransaction | None = None


class Database(ABC):
    """A database that any number of threads and processes may use at once.

    Only one transaction writes at a time, and none commits while another reads. A damaged database
    raises `ValueError`, and one that cannot be used raises `OSError`.

    Attributes:
        path: The file or the server's URL, or None for a database in memory.
        schema: For each group of tables, the statements that create it.
    """

    schema: ClassVar[Mapping[str, Sequence[str]]]
    _engine_errors: tuple[type[Exception], ...]

    def __init__(self, path: Location | None) -> None:
        self.path = path
        self._thread = _ThreadState()

    @abstractmethod
    def close(self) -> None:
        """Let go of the database. The next transaction opens it again."""

    @abstractmethod
    def check(self) -> None:
        """Raise if the database is damaged, or has a later format."""

    @abstractmethod
    def change_stamp(self) -> Hashable | None:
        """Return a cheap value that any later entry will change, or None if there is no telling."""

    @abstractmethod
    def event_log(self, *, create: bool = False) -> EventLog:
        """Return the log of live traffic that goes with this database."""

    @abstractmethod
    def _begin(self, *, writing: bool) -> AbstractContextManager[OpenTransaction]:
        """Return a context that yields a transaction, and commits it if the block ends well."""

    @abstractmethod
    def _translated(self, error: Any) -> Exception:
        """Return the `ValueError` or `OSError` that stands for an error of the engine's."""

    def using_index(self, name: str) -> str:
        """Return what must follow a table's name, if anything, for a query to use an index."""
        return ""

    def create_tables(self, group: str) -> None:
        """Create one group of the schema's tables, inside a transaction."""
        for statement in self.schema[group]:
            self.execute(statement)

    def damage_error(self) -> ValueError:
        """Return the error for a record that fails a check."""
        return ValueError(
            f"the record {self.path} is damaged; restore it from a copy, by moving that into place"
        )

    @property
    def _transaction(self) -> OpenTransaction | None:
        """The calling thread's transaction. One that was open at a fork is the parent's alone."""
        transaction = self._thread.transaction
        return None if transaction is None or transaction.inherited else transaction

    @property
    def in_transaction(self) -> bool:
        """Whether the calling thread is in a transaction."""
        return self._transaction is not None

    @property
    def has_changes(self) -> bool:
        """Whether the calling thread's transaction has written any row."""
        return self._transaction is not None and self._transaction.has_changes

    def execute(self, statement: str, *values: Any) -> list[Any]:
        """Run one statement for a table's class, and return its rows.

        A statement that writes must be inside a transaction.
        """
        transaction = self._transaction
        if transaction is None:
            with self.transaction(writing=False):
                return self.execute(statement, *values)
        try:
            return transaction.execute(statement, values)
        except self._engine_errors as error:
            raise self._translated(error) from None  # the engine's message may hold a password

    @contextmanager
    def transaction(self, *, writing: bool = True) -> Iterator[None]:
        """Commit all of the block or none of it, while no other process commits.

        Inside another transaction of the same thread, the block becomes part of the outer one.
        """
        outer = self._transaction
        if outer is not None:
            if writing and not outer.writing:
                raise RuntimeError("a transaction that only reads cannot hold one that writes")
            yield
            return
        # The user's code may run in the block and use other databases. Their errors pass unchanged.
        error_of_the_block = None
        try:
            with self._begin(writing=writing) as transaction:
                self._thread.transaction = transaction
                try:
                    yield
                except Exception as error:
                    error_of_the_block = error
                    raise
                finally:
                    self._thread.transaction = None
        except self._engine_errors as error:
            if error is error_of_the_block:
                raise
            raise self._translated(error) from None
