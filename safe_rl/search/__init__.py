"""Candidate selection. A search is handed training episodes only."""

import numpy as np

from safe_rl import _parallel
from safe_rl.data.behavior import readable
from safe_rl.data.episodes import Episodes
from safe_rl.policies.base import Policy
from safe_rl.policies.parametric import searchable
from safe_rl.search import evolution, gradient
from safe_rl.search.goal import Goal, Proposal

SEARCHES = ("gradient", "cma", "cma-kfold")


@_parallel.one_thread()
def propose(
    search: str, policy: Policy, train: Episodes, goal: Goal, seed: int, n_jobs: int | None
) -> Proposal:
    """Candidates near `policy`, by the named search."""
    start, rng = searchable(policy), np.random.default_rng(seed)
    train = readable(start, train)
    if search == "gradient":
        return gradient.search(start, train, goal, rng)
    if search == "cma":
        return evolution.search(start, train, goal, rng)
    return evolution.search_kfold(start, train, goal, rng, n_jobs)


def train_fraction(search: str) -> float:
    """The default share of training episodes: the thesis's fifth for its searches."""
    return 0.35 if search == "gradient" else 0.2
