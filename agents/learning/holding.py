"""The episodes that an agent holds: how many it keeps, and how to join them with few copies."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from gymnasium import Space
from gymnasium.vector.utils import create_empty_array

from safe_rl import _trees
from safe_rl._cells import Rows
from safe_rl.agents.learning.settings import AgentSettings
from safe_rl.data.episodes import Episodes
from safe_rl.data.joining import concatenate
from safe_rl.data.ragged import BY_EPISODE, BY_STEP
from safe_rl.search.base import Search

# The most bytes of observations that a search is given: 9,000 stacks of four 84×84 frames.
MAX_TRAIN_BYTES = 256_000_000
# A raw row declares no size. This is a guess, at some tens of features.
_BYTES_PER_ROW = 1000
# The most iterations whose episodes wait for a test by default. It bounds the cost of a test.
MAX_WAITING_ITERATIONS = 100
# The usual training window. Its size is a tuned choice: older episodes come from policies so unlike
# the running one that they add cost and little else.
_RECENT_ITERATIONS = 10
_MIN_RECENT_EPISODES = 500
# A search needs some episodes however long they are, so the caps give way to arbitrary floors.
_MIN_EPISODES = 10  # whatever `max_train_steps` says
_MIN_LARGE_EPISODES = 2  # whatever `MAX_TRAIN_BYTES` says
# Where rewards are rare, the window reaches back for this many of them, within a number of steps.
# Both were tuned on FrozenLake-v1, where a third as many rewards left one seed in three stalled.
_RARE_KEPT = 600
_MAX_RARE_STEPS = 150_000
# A return is rare this many interquartile ranges from the median: 6.7 σ for normal returns.
_RARE_DISTANCE = 5


def bytes_per_step(observation_space: Space) -> int:
    """Return the size of one observation."""
    if isinstance(observation_space, Rows):
        return _BYTES_PER_ROW
    arrays = _trees.leaves(create_empty_array(observation_space, n=1))
    return sum(array.nbytes for array in arrays)


def stretch(episodes: Episodes, start: int, stop: int | None = None) -> Episodes:
    """Return `episodes[start:stop]` as views, which copy no observation."""
    stop = len(episodes) if stop is None else stop
    if start == 0 and stop == len(episodes):
        return episodes
    offsets = episodes.offsets[start : stop + 1]
    rows = slice(offsets[0], offsets[-1])
    views = {name: _trees.take(getattr(episodes, name), rows) for name in (*BY_STEP, "columns")}
    for name in BY_EPISODE:
        views[name] = _trees.take(getattr(episodes, name), slice(start, stop))
    return dataclasses.replace(episodes, offsets=offsets - offsets[0], **views)


def picked(episodes: Episodes, flags: np.ndarray) -> Episodes:
    """Return the flagged episodes, as views if they lie together. At least one must be flagged."""
    places = np.flatnonzero(flags)
    start = int(places[0])
    stop = int(places[-1]) + 1
    return stretch(episodes, start, stop) if stop - start == len(places) else episodes[places]


def latest(parts: Sequence[Episodes], count: int) -> Episodes:
    """Return the last `count` episodes of some parts. Only those are copied."""
    excess = sum(len(part) for part in parts) - count
    kept = list(parts)
    while excess >= len(kept[0]):
        excess -= len(kept.pop(0))
    if excess <= 0:
        return concatenate(kept)
    if len(kept) == 1:
        return kept[0][excess:]  # a view would keep the dropped episodes in memory
    return concatenate([stretch(kept[0], excess), *kept[1:]])


def usual_window(size: int) -> int:
    """Return how many episodes a search is given, at that many an iteration, if nothing is rare."""
    return max(_RECENT_ITERATIONS * size, _MIN_RECENT_EPISODES)


def training_window(
    parts: Sequence[Episodes], settings: AgentSettings, search: Search, *, size: int, waited: int
) -> Episodes:
    """Return the latest of some training episodes, as many as the search is to be given.

    Args:
        parts: The episodes, oldest first.
        size: How many episodes an iteration has.
        waited: The iterations since the last test. A longer wait keeps more episodes.
    """
    outline = concatenate([_without_bulk(part) for part in parts])
    window_steps = search.window(outline)
    if window_steps is None:
        since_test = int(settings.train_fraction * min(waited, MAX_WAITING_ITERATIONS) * size)
        count = max(usual_window(size), since_test, _reach_for_rare(outline))
    else:
        count = _episodes_within(outline, window_steps)
    count = max(min(count, _episodes_within(outline, settings.max_train_steps)), _MIN_EPISODES)
    affordable_steps = MAX_TRAIN_BYTES // bytes_per_step(outline.observation_space)
    count = min(count, max(_episodes_within(outline, affordable_steps), _MIN_LARGE_EPISODES))
    return dataclasses.replace(latest(parts, count), in_start_order=False, behavior_policy=None)


def max_test_steps(settings: AgentSettings, observation_space: Space) -> int:
    """Return how many steps' observations fit into `max_test_bytes`."""
    return settings.max_test_bytes // bytes_per_step(observation_space)


def max_waiting(settings: AgentSettings, size: int, train: Episodes | None) -> int:
    """Return how many episodes may wait for a test.

    The cap on bytes goes by the length of the training episodes. The lengths of the waiting ones
    follow their returns, so they must not decide which of them are tested.
    """
    per_iteration = (1 - settings.train_fraction) * size
    most = settings.max_test_episodes or round(MAX_WAITING_ITERATIONS * per_iteration)
    if train is None:
        return most
    return min(most, int(max_test_steps(settings, train.observation_space) / train.lengths.mean()))


def _without_bulk(episodes: Episodes) -> Episodes:
    """Return the episodes without their large columns, so that joining them is cheap."""
    return dataclasses.replace(episodes, observations=None, all_log_probs=None, masks=None)


def _episodes_within(episodes: Episodes, steps: int) -> int:
    """Return how many of the latest episodes fit into that many steps."""
    return len(episodes) - int(np.searchsorted(episodes.offsets, len(episodes.rewards) - steps))


def rare_episodes(returns: np.ndarray) -> np.ndarray:
    """Return the places of the rare rewards and the rare large penalties among some returns.

    A policy that has been learnt still slips now and then. So a low return counts only if it is
    further below the median than the median's own size.
    """
    lower, median, upper = np.percentile(returns, [25, 50, 75])
    usual_distance = _RARE_DISTANCE * (upper - lower)
    rewarded = returns > median + usual_distance
    penalised = returns < median - max(usual_distance, abs(median))
    return np.flatnonzero(rewarded | penalised)


def _reach_for_rare(episodes: Episodes) -> int:
    """Return how many of the latest episodes it takes to hold enough of the rare ones.

    The usual episodes between them stay too, so that the window remains a fair sample.
    """
    rare = rare_episodes(episodes.returns)
    if not len(rare):
        return 0
    first = rare[-_RARE_KEPT] if len(rare) >= _RARE_KEPT else 0
    return min(len(episodes) - int(first), _episodes_within(episodes, _MAX_RARE_STEPS))
