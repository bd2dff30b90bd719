"""What the gradient and CMA-ES searches share: they move the parameters of the given policy."""

from abc import abstractmethod

import numpy as np

from safe_rl import _parallel
from safe_rl._cells import Rows
from safe_rl.data.episodes import Episodes
from safe_rl.data.labelled import has_features
from safe_rl.data.scoring import readable
from safe_rl.policies.base import Policy
from safe_rl.policies.masks import masked
from safe_rl.policies.parametric import Parametric
from safe_rl.policies.searchable import searchable
from safe_rl.search import rows
from safe_rl.search.base import Search
from safe_rl.search.proposal import Proposal
from safe_rl.search.upcoming import UpcomingTest

# On a log with raw features, the training episodes must also fit an encoding and forests. The value
# is a tuned choice: more gives a better candidate, and leaves fewer episodes to certify it.
_TRAIN_FRACTION_WITH_FEATURES = 0.5


class LocalSearch(Search):
    """A `LocalSearch` moves a policy's parameters, or those of a correction to the policy."""

    @abstractmethod
    def search_from(
        self,
        start: Parametric,
        train: Episodes,
        upcoming: UpcomingTest,
        rng: np.random.Generator,
        n_jobs: int | None,
    ) -> Proposal:
        """Return candidates near `start`, a policy that has parameters and can read `train`."""

    @_parallel.one_thread()
    def propose(
        self, policy: Policy, train: Episodes, upcoming: UpcomingTest, seed: int, n_jobs: int | None
    ) -> Proposal:
        start = rows.movable(policy, train, upcoming) if _reads_rows(policy) else searchable(policy)
        rng = np.random.default_rng(seed)
        return self.search_from(start, readable(start, train), upcoming, rng, n_jobs)

    def train_fraction_for(self, log: Episodes) -> float:
        return _TRAIN_FRACTION_WITH_FEATURES if has_features(log) else self.train_fraction

    def start_for(self, policy: Policy, log: Episodes) -> Policy:
        if log.masks is None:
            return policy
        return masked(policy) if _reads_rows(policy) else searchable(policy, masked=True)


def _reads_rows(policy: Policy) -> bool:
    """Return whether the policy observes a table's raw rows, and not arrays of numbers."""
    return isinstance(policy.observation_space, Rows)
