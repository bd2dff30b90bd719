"""Candidate selection: searches that propose policies from training episodes alone.

`base.py` says what a `Search` is. A search is told of the `UpcomingTest`, but never sees that
test's episodes, and returns a `Proposal`. The searches are in `gradient.py`, `evolution.py`,
`ppo/`, `one_step/` and `blend.py`. The other modules are parts that they share.
"""

from safe_rl import _checks
from safe_rl.search.base import Search
from safe_rl.search.evolution import CMASearch, KFoldCMASearch
from safe_rl.search.gradient import GradientSearch
from safe_rl.search.ppo import PPOSearch

SEARCHES: dict[str, Search] = {
    "gradient": GradientSearch(),
    "cma": CMASearch(),
    "cma-kfold": KFoldCMASearch(),
    "sb3": PPOSearch(),
}


def named(search: str) -> Search:
    """Return the search that `SEARCHES` lists under a name."""
    return SEARCHES[_checks.choice("search", search, SEARCHES)]
