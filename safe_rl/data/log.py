"""The interface that `Episodes` in memory and `Shards` on disk share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import numpy as np

from safe_rl.data.returns import ReturnSpec
from safe_rl.policies.base import Policy

T = TypeVar("T")
Part = TypeVar("Part")  # always `Episodes`, which this module cannot import without a circle


class Log(ABC, Generic[Part]):
    """A `Log` holds episodes that can be read one part at a time.

    An `Episodes` object is a log with a single part. In `Shards`, each file is a part.
    """

    spec: ReturnSpec

    @abstractmethod
    def first(self) -> Part:
        """Return the first part, which shows what columns and spaces the log has."""

    @abstractmethod
    def map(self, function: Callable[[Part], T], n_jobs: int | None = None) -> Iterable[T]:
        """Apply `function` to each part on `n_jobs` workers, and return the results in order."""

    @abstractmethod
    def in_memory(self) -> Part | None:
        """Return all the episodes if they are in memory together, and otherwise None."""

    @abstractmethod
    def check_identities(self, identities: np.ndarray) -> None:
        """Refuse a log that holds an episode twice, given the joined identities of its parts."""

    @abstractmethod
    def prepare_for(self, candidate: Policy | str) -> None:
        """Gather the facts about the whole log that scoring `candidate` on one part will need."""


def as_log(data: object) -> Log:
    """Return a user's `data` argument, after checking that it is a log."""
    if not isinstance(data, Log):
        raise ValueError(f"data is a {type(data).__name__}; build it with collect or read_episodes")
    return data
