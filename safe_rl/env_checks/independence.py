"""Refusing envs whose episodes are not independent. Every bound counts an episode as a fresh draw.

`check_layers` looks at the wrappers before any episode is played. `check_unrelated` looks at the
episodes afterwards, for shared noise whose generator `noise` could not find and reseed.
"""

from typing import Any

import numpy as np
from scipy import special

from safe_rl.env_checks import wrappers

REMEDY = "draw all noise from self.np_random, after super().reset(seed=seed)"

# The chance that `check_unrelated` refuses independent episodes. It is chosen to be tiny, because
# the check runs on every collection.
_FALSE_ALARM = 1e-6
# The values of a + b in the Beta priors of the turns' rates. They cover turns that are nearly
# identical, and turns that are only somewhat alike.
_CONCENTRATIONS = (0.1, 1, 10)


def check_layers(env: Any) -> None:
    """Refuse an env under wrappers that carry something from one episode to the next.

    This looks into every copy, and does not copy, reset or step the env.
    """
    _check_wrappers(wrappers.over_copies(env))
    wrappers.by_process(env, _check_copies)


def _check_copies(copies: list[Any], process_number: int) -> None:
    """Check the wrappers of the copies in one process, and that the copies are distinct objects."""
    stacks = [wrappers.shell(copy) for copy in copies]
    if len({id(stack[-1]) for stack in stacks}) < len(stacks):
        raise ValueError("the factory returns one env again and again; pass that env")
    _check_wrappers([wrapper for stack in stacks for wrapper in stack[:-1]])


def _check_wrappers(stack: list[Any]) -> None:
    for wrapper in stack:
        if wrappers.is_a(wrapper, "EpisodicLifeEnv"):
            raise ValueError(
                "EpisodicLifeEnv makes several episodes of one game, which voids the guarantee; "
                "leave it out, or give AtariWrapper terminal_on_life_loss=False"
            )
        # A VecEnv is not asked, because it would pass the question on to what it wraps.
        updates_statistics = not wrappers.is_vec_env(wrapper) and getattr(
            wrapper, "update_running_mean", False
        )
        if updates_statistics or wrappers.is_a(wrapper, "VecNormalize"):
            raise ValueError(
                f"{type(wrapper).__name__} makes each episode depend on earlier ones, which voids "
                "the guarantee; pass the raw env, and freeze any statistics inside the policy"
            )


def check_unrelated(values: np.ndarray, turns: np.ndarray) -> None:
    """Refuse episodes that show the copies of an env going through the same episodes in step.

    If the copies share their noise, their first episodes are alike, and so are their second ones.
    To test for that, mark the episodes whose value is above the median. If the episodes are
    independent, all placings of the marks are equally likely. By Markov's inequality, any other
    model then finds the actual placing 1/α times as likely with probability at most α. Our other
    model draws a rate of marks for each turn from a Beta distribution.

    Args:
        values: A number for each episode, such as its return.
        turns: For each episode, how many episodes its copy of the env had played before it.
    """
    median = np.median(values)
    marked = values > median if (values > median).any() else values < median
    n_episodes = len(marked)
    n_marked = marked.sum()
    if n_marked == 0:
        return
    episodes_by_turn = np.bincount(turns)
    marked_by_turn = np.bincount(turns, marked)

    # The beta-binomial likelihood of the placing, with a row for each prior.
    rate = n_marked / n_episodes
    concentrations = np.array(_CONCENTRATIONS)[:, None]
    a = rate * concentrations
    b = (1 - rate) * concentrations
    log_posterior_norm = special.betaln(a + marked_by_turn, b + episodes_by_turn - marked_by_turn)
    log_likelihoods = (log_posterior_norm - special.betaln(a, b)).sum(axis=1)
    # The likelihood under independence is 1 / C(n, k), which equals (n + 1)·B(k + 1, n − k + 1).
    log_uniform = special.betaln(n_marked + 1, n_episodes - n_marked + 1) + np.log(n_episodes + 1)
    # The priors share the chance of a false alarm, by the union bound.
    if log_likelihoods.max() - log_uniform > np.log(len(_CONCENTRATIONS) / _FALSE_ALARM):
        raise ValueError(
            "the copies of this env go through the same episodes in step, so they are not "
            f"independent, which voids the guarantee; {REMEDY}, or pass one env object"
        )
