"""Envs that have no time limit, and end their episodes themselves.

The horizon of such an env is a constant, so no episode has a say in it. No episode is cut there
either: one that would reach it is an error. So a return is always that of a whole episode.
"""

from dataclasses import dataclass

import numpy as np

# This is an arbitrary choice, beyond the 27,000 steps at which an Atari game truncates itself.
HORIZON = 100_000
# The most steps that the unfinished episodes may have together. This is a choice too: it bounds the
# wait for an error when many copies never end, and allows about 31,000 steps to each of 32.
MOST_UNFINISHED_STEPS = 1_000_000

WHOLE_EPISODES = (
    "The env has no time limit, so the return sums every reward until the env itself ends the "
    "episode."
)


@dataclass(frozen=True)
class EndingCheck:
    """An `EndingCheck` stops a collection whose episodes do not end, before they fill the memory.

    Attributes:
        affordable_steps: How many steps of unfinished episodes there is memory for.
    """

    affordable_steps: int

    def check(self, lengths: np.ndarray) -> None:
        """Raise `ValueError` if the unfinished episodes, which have these lengths, are too long."""
        longest = int(lengths.max(initial=0))
        total = int(lengths.sum())
        if longest + 1 >= HORIZON:
            other_way_out = ""
        elif total > MOST_UNFINISHED_STEPS:
            other_way_out = ". If they do end, play fewer side by side (n_envs)"
        elif total > self.affordable_steps:
            other_way_out = ". If they do end, raise max_test_bytes to make room for them"
        else:
            return
        raise ValueError(
            f"the env has no time limit, and an episode has not ended after {longest:,} steps; "
            "make the env truncate its episodes, make it with max_episode_steps= (--env-kwargs "
            f"max_episode_steps:N), or wrap it in gymnasium.wrappers.TimeLimit{other_way_out}"
        )
