"""What is known of a log besides its samples. These facts decide a result's label and notes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from safe_rl import identity
from safe_rl.data import sample_ratio


@dataclass(frozen=True)
class LogFacts:
    """`LogFacts` describe the episodes on which one candidate was scored.

    Attributes:
        identities: The identity of every episode used, including any that chose the estimator.
        behaviors: The distinct tags of the behaviour policies. A tag of 0 means "not declared".
        uncovered: Whether the candidate is seen to take an action that those policies never take.
        in_start_order: Whether the episodes are in the order in which they began.
        assumptions: Sentences that say what had to be taken on trust about the log.
        overlap: If the log's probabilities were estimated, what `guards.overlap` returned.
        balances: For each part of the log, its actions' counts against their probabilities.
    """

    identities: np.ndarray
    behaviors: np.ndarray
    uncovered: bool
    in_start_order: bool
    assumptions: tuple[str, ...]
    overlap: np.ndarray | None
    balances: tuple[sample_ratio.Balance | None, ...]

    @classmethod
    def joined(cls, parts: Sequence["LogFacts"]) -> "LogFacts":
        """Return the facts of a whole log, from those of its parts."""
        overlaps = [part.overlap for part in parts if part.overlap is not None]
        return cls(
            identities=identity.join([part.identities for part in parts]),
            behaviors=np.unique(np.concatenate([part.behaviors for part in parts])),
            uncovered=any(part.uncovered for part in parts),
            in_start_order=all(part.in_start_order for part in parts),
            assumptions=tuple(dict.fromkeys(text for part in parts for text in part.assumptions)),
            overlap=np.sum(overlaps, axis=0) if overlaps else None,
            balances=tuple(balance for part in parts for balance in part.balances),
        )

    @cached_property
    def sample_ratio_p(self) -> float:
        """The p-value of the actions' counts, given their logged probabilities."""
        return sample_ratio.p_value(self.balances)

    @property
    def is_unbalanced(self) -> bool:
        """Whether the actions' counts are too unlikely for the log to be trusted."""
        return self.sample_ratio_p < sample_ratio.REFUSAL_LEVEL
