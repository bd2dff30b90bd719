"""Whether each episode of a log ended, or was cut off by the horizon or by the export."""

import numpy as np

from safe_rl.data.steps.cells import Steps
from safe_rl.data.steps.grouping import Grouping


def terminated(steps: Steps, episodes: Grouping, horizon: int) -> np.ndarray:
    """Return which episodes ended within the horizon, and refuse one that the export cut short.

    Without a done column, an episode that is shorter than the horizon is taken to have ended.
    """
    lengths = episodes.lengths
    last_rows = episodes.last_rows
    is_short = lengths < horizon
    if "done" not in steps.roles:
        if "truncated" in steps.roles:
            is_cut = steps.flags("truncated")[last_rows] & is_short
            problem = "marks an unfinished episode; export it whole"
            steps.refuse("truncated", is_cut, problem, last_rows)
        return is_short

    done = steps.flags("done")
    _refuse_early_endings(steps, episodes, done)
    ended = done[last_rows]
    if "truncated" in steps.roles and not steps.done_means_terminated:
        ended &= ~steps.flags("truncated")[last_rows]
    steps.refuse(
        "done",
        ~ended & is_short,
        f"is the last step of an unfinished episode, short of the horizon of {horizon}. "
        "Dropping it would bias the bound too; export all the episodes that began before some "
        "date, each to its end",
        last_rows,
    )
    return ended & (lengths <= horizon)


def _refuse_early_endings(steps: Steps, episodes: Grouping, done: np.ndarray) -> None:
    """Refuse a row that is marked as done and is not the last of its episode."""
    is_early = done[episodes.order]
    is_early[episodes.offsets[1:] - 1] = False
    remedy = "give each its own id"
    if episodes.order_is_assumed:
        remedy = f"add a step or time column if they are unsorted, or {remedy}"
    steps.refuse("done", is_early, f"ends an episode that has later rows; {remedy}", episodes.order)


def require_finished(steps: Steps, episodes: Grouping) -> None:
    """Refuse to take the longest episode for the horizon if the log says that some go on.

    An episode that is marked as truncated at that length has reached the env's own time limit, and
    so counts as finished.
    """
    if "done" not in steps.roles:
        return
    last_rows = episodes.last_rows
    finished = steps.flags("done")[last_rows]
    if "truncated" in steps.roles and not finished.all():
        is_longest = episodes.lengths == episodes.lengths.max()
        finished |= steps.flags("truncated")[last_rows] & is_longest
    steps.refuse(
        "done",
        ~finished,
        "is the last step of an unfinished episode, so spec='auto' cannot tell the horizon. Give "
        "the number of steps that count as horizon= (--horizon), and export every episode to its "
        "end or to that step",
        last_rows,
    )
