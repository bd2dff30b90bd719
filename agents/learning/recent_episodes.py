"""The latest episodes, in the form that SB3 keeps them for its logger and for callbacks."""

import time
from collections import deque
from typing import Any

import numpy as np

from safe_rl import _checks
from safe_rl.data.episodes import Episodes

_DEFAULT_WINDOW = 100  # as in SB3


class RecentEpisodes:
    """`RecentEpisodes` holds an agent's `ep_info_buffer` and `ep_success_buffer`.

    Args:
        window: The user's `stats_window_size`, or None if there is none.
    """

    def __init__(self, window: int | None = None) -> None:
        self._has_own_window = window is not None
        self._size = (
            _DEFAULT_WINDOW if window is None else _checks.count("stats_window_size", window)
        )
        self._began = time.monotonic()
        self.infos: deque[dict[str, float]] = deque(maxlen=self._size)
        self.successes: deque[Any] = deque(maxlen=self._size)

    def add(self, episodes: Episodes) -> None:
        """Add the summaries that SB3's `Monitor` would give of these episodes."""
        offsets = episodes.offsets[-self._size - 1 :]
        totals = np.add.reduceat(episodes.rewards, offsets[:-1]).tolist()
        seconds = round(time.monotonic() - self._began, 6)
        for total, length in zip(totals, np.diff(offsets).tolist(), strict=True):
            self.infos.append({"r": total, "l": length, "t": seconds})

    def figures(self) -> dict[str, float]:
        """Return the logger's means over the window. By default, returns go by iteration."""
        figures = {}
        if self._has_own_window and self.infos:
            figures["rollout/ep_rew_mean"] = float(np.mean([info["r"] for info in self.infos]))
            figures["rollout/ep_len_mean"] = float(np.mean([info["l"] for info in self.infos]))
        if self.successes:
            figures["rollout/success_rate"] = float(np.mean(self.successes))
        return figures
