"""Samples of the gap between two subgroups, whose episodes are matched at random."""

from dataclasses import dataclass

import numpy as np

from safe_rl import identity
from safe_rl.data.episodes import Episodes
from safe_rl.data.subgroups import Group

_SPLIT_NUMBER = 4  # each use of `identity.position` has its own number, so splits are unrelated


@dataclass(frozen=True)
class Matching:
    """A `Matching` says on which side of a gap each episode lies, and in what order it is matched.

    Attributes:
        in_second: Whether the episode is in the subgroup whose mean is subtracted.
        positions: A number that is unrelated to what happened. The log's own order may not be.
    """

    in_second: np.ndarray
    positions: np.ndarray

    @classmethod
    def of(cls, data: Episodes, first: Group, second: Group) -> "Matching":
        """Return the matching of a log's episodes, after checking that none is on both sides."""
        in_second = second.members(data)
        if (in_second & first.members(data)).any():
            raise ValueError(
                f"some episodes are both where {first} and where {second}; a gap needs two "
                "subgroups that do not overlap"
            )
        return cls(in_second, identity.position(data.identities, _SPLIT_NUMBER))

    def __getitem__(self, index: np.ndarray) -> "Matching":
        return Matching(self.in_second[index], self.positions[index])

    @classmethod
    def joined(cls, parts: list["Matching"]) -> "Matching":
        """Return the matching of a whole log, from those of its parts."""
        return cls(
            in_second=np.concatenate([part.in_second for part in parts]),
            positions=np.concatenate([part.positions for part in parts]),
        )
