"""Whole episodes, laid out as the steps of a VecEnv for SB3's callbacks."""

import time
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from safe_rl import _trees
from safe_rl.data.collect.drivers import LAST_OBSERVATION
from safe_rl.data.episodes import Episodes


@dataclass
class _Queued:
    """A `_Queued` episode has the rows from `row` up to `end` still to show to the callbacks."""

    data: Episodes
    infos: np.ndarray
    row: int
    end: int


class Lanes:
    """`Lanes` holds one queue of episodes, called a lane, for each env of a VecEnv.

    An episode joins the shortest queue, and a step takes the next row of every queue. So the steps
    of an episode stay together in one lane. Some may have to wait for the next iteration's
    episodes to fill the other lanes, as SB3's episodes go on from one rollout into the next.
    """

    def __init__(self, num_envs: int) -> None:
        self._queues: list[deque[_Queued]] = [deque() for _ in range(num_envs)]
        self._lengths = np.zeros(num_envs, dtype=np.int64)
        self._began = time.monotonic()

    @property
    def ready(self) -> int:
        """How many steps of all the lanes together can be taken."""
        return int(self._lengths.min())

    @property
    def waiting(self) -> int:
        """How many rows all the queues hold."""
        return int(self._lengths.sum())

    def add(self, data: Episodes, infos: np.ndarray) -> None:
        """Queue some episodes. `infos` has the env's info for each of their rows."""
        for number in range(len(data)):
            start, end = data.offsets[number : number + 2].tolist()
            last_info = infos[end - 1]
            last_info["TimeLimit.truncated"] = not data.terminated[number]
            summary = {
                "r": float(data.rewards[start:end].sum()),
                "l": end - start,
                "t": round(time.monotonic() - self._began, 6),
            }
            last_info.setdefault("episode", summary)  # as SB3's Monitor gives it
            lane = int(self._lengths.argmin())
            self._queues[lane].append(_Queued(data=data, infos=infos, row=start, end=end))
            self._lengths[lane] += end - start

    def step(self) -> dict[str, Any]:
        """Take the next step of every lane, and return it as the variables of SB3's rollout."""
        rows = [_next_row(queue) for queue in self._queues]
        self._lengths -= 1
        variables: dict[str, Any] = {
            name: np.array([row[name] for row in rows])
            for name in ("actions", "log_probs", "rewards", "dones")
        }
        variables["clipped_actions"] = variables[
            "actions"
        ]  # ours lie within their space when drawn
        variables["new_obs"] = _trees.map(_stacked, *(row["new_obs"] for row in rows))
        variables["infos"] = [row["info"] for row in rows]
        return variables


def _stacked(*parts: Any) -> np.ndarray:
    return np.array(parts)


def _next_row(queue: deque[_Queued]) -> dict[str, Any]:
    """Take the next step off a lane."""
    episode = queue[0]
    data = episode.data
    row = episode.row
    info = episode.infos[row]
    episode.row += 1
    done = episode.row == episode.end
    if done:
        queue.popleft()
    if queue:  # after an ending, a VecEnv shows the first observation of the next episode
        new_obs = _trees.take(queue[0].data.observations, queue[0].row)
    else:
        new_obs = info.get(LAST_OBSERVATION, _trees.take(data.observations, row))
    return {
        "actions": data.actions[row],
        "log_probs": data.log_probs[row],
        "rewards": data.rewards[row],
        "dones": done,
        "new_obs": new_obs,
        "info": info,
    }
