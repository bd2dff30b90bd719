"""What `Episodes` in memory and `Shards` on disk share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import numpy as np

from safe_rl.data.returns import ReturnSpec
from safe_rl.policies.base import Policy

T = TypeVar("T")
Part = TypeVar("Part")  # `Episodes`, which is itself a log


class Log(ABC, Generic[Part]):
    """Logged episodes that can be read a part at a time: `Episodes` or `Shards`."""

    spec: ReturnSpec

    @abstractmethod
    def first(self) -> Part:
        """The first part, which shows what the log holds."""

    @abstractmethod
    def map(self, function: Callable[[Part], T], n_jobs: int | None = None) -> Iterable[T]:
        """`function` of each part, in order, on `n_jobs` workers."""

    @abstractmethod
    def in_memory(self) -> Part | None:
        """All the episodes, if they are held at once."""

    @abstractmethod
    def check_identities(self, identities: np.ndarray) -> None:
        """Refuse the log if its parts, whose `identities` are joined here, repeat an episode."""

    @abstractmethod
    def prepare_for(self, candidate: Policy | str) -> None:
        """Learn whatever scoring this candidate on one part needs to know of the whole log."""


def as_log(data: object) -> Log:
    """`data`, if it is a log."""
    if not isinstance(data, Log):
        raise ValueError(f"data is a {type(data).__name__}; build it with collect or read_episodes")
    return data
