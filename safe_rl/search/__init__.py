"""Candidate selection. A search is handed training episodes only."""

from safe_rl import _checks
from safe_rl.search import evolution, gradient
from safe_rl.search.base import LocalSearch, Search
from safe_rl.search.ppo import PPOSearch

_CMA = LocalSearch(
    lambda start, train, goal, rng, _: evolution.search(start, train, goal, rng), 0.2
)
SEARCHES: dict[str, Search] = {
    "gradient": LocalSearch(
        lambda start, train, goal, rng, _: gradient.search(start, train, goal, rng),
        0.35,
        climbs=True,
    ),
    "cma": _CMA,
    "cma-kfold": LocalSearch(evolution.search_kfold, 0.2, after_a_pass=_CMA),
    "sb3": PPOSearch(),
}


def named(search: str) -> Search:
    """The search of that name."""
    return SEARCHES[_checks.choice("search", search, SEARCHES)]
