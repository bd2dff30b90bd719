"""What a policy may look at when it acts, and how to cut a long table of it into blocks."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from safe_rl import _trees
from safe_rl._trees import Tree

# A block holds about this many numbers (16 MB of float64), within these limits on its rows. All
# three are arbitrary: larger blocks take more memory, and smaller ones more calls.
_BLOCK_NUMBERS = 1 << 21
FEWEST_BLOCK_ROWS = 16
_MOST_BLOCK_ROWS = 8192


@dataclass(frozen=True)
class View:
    """A `View` holds all that a policy may read in each of n situations.

    Attributes:
        observations: The current observations.
        masks: Which actions are allowed, shape (n, actions).
        frames: For a policy with memory, the latest observations, shape (n, memory, ...), the
            current one last. Frames from before the episode began hold anything.
        steps: With `frames`, how many steps of its episode came before each situation.
        states: The state of each recurrent network after these observations, under the network's
            fingerprint.
    """

    observations: Tree
    masks: np.ndarray | None = None
    frames: Tree = None
    steps: np.ndarray | None = None
    states: dict[str, np.ndarray] | None = None

    def __len__(self) -> int:
        return _trees.length(self.observations)

    def __getitem__(self, index: Any) -> "View":
        observations = _trees.take(self.observations, index)
        if self.masks is None and self.frames is None and self.states is None:  # the usual case
            return View(observations)
        return View(
            observations,
            masks=_trees.take(self.masks, index),
            frames=_trees.take(self.frames, index),
            steps=_trees.take(self.steps, index),
            states=_trees.take(self.states, index),
        )

    @classmethod
    def of_rows(
        cls, observations: Tree, masks: Any, steps: Any, rows: slice | np.ndarray, memory: int
    ) -> "View":
        """Return the view at some rows of a table that holds whole episodes, one after another."""
        current = _trees.take(observations, rows)
        masks = _trees.take(masks, rows)
        if memory == 1:
            return cls(current, masks)
        row_numbers = np.arange(*rows.indices(len(steps))) if isinstance(rows, slice) else rows
        frame_rows = row_numbers[:, None] + np.arange(1 - memory, 1)
        frames = _trees.take(observations, np.maximum(frame_rows, 0))
        return cls(current, masks, frames=frames, steps=steps[rows])

    @classmethod
    def after(
        cls, previous: "View | None", observations: Tree, masks: Any, starts: Any, memory: int
    ) -> "View":
        """Return the view one step after `previous`. Rows marked in `starts` begin an episode."""
        if memory == 1:
            return cls(observations, masks)
        # A state that a policy with another memory left behind cannot be carried on.
        if previous is None or previous.steps is None or _frame_count(previous) != memory:
            frames = _trees.map(lambda now: np.repeat(now[:, None], memory, 1), observations)
            steps = np.zeros(_trees.length(observations), dtype=int)
            return cls(observations, masks, frames=frames, steps=steps)
        frames = _trees.map(
            lambda old, now: np.concatenate([old[:, 1:], now[:, None]], axis=1),
            previous.frames,
            observations,
        )
        steps = np.where(starts, 0, previous.steps + 1)
        return cls(observations, masks, frames=frames, steps=steps)


def _frame_count(view: View) -> int:
    if not view or view.frames is None:
        return 0
    return _trees.leaves(view.frames)[0].shape[1]


def blocks(observations: Tree, memory: int, outputs: int = 0) -> list[slice]:
    """Return slices that cut a table into pieces small enough to score in bounded memory.

    Args:
        memory: How many observations the scoring of a row reads.
        outputs: How many numbers the scoring of a row gives, such as one for each action.
    """
    leaves = _trees.leaves(observations)
    row_width = memory * sum(leaf[:1].size for leaf in leaves) + outputs
    size = int(np.clip(_BLOCK_NUMBERS // max(row_width, 1), FEWEST_BLOCK_ROWS, _MOST_BLOCK_ROWS))
    return [slice(start, start + size) for start in range(0, len(leaves[0]), size)]
