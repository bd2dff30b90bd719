"""What a policy may look at when it acts."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from safe_rl import _trees
from safe_rl._trees import Tree


@dataclass(frozen=True)
class View:
    """A batch of n situations.

    Attributes:
        observations: The current ones.
        masks: Which actions are allowed, shape (n, actions).
        frames: For policies with memory, the latest observations, shape (n, memory, ...), the
            current one last. Those from before the episode began hold anything.
        steps: With `frames`, how many steps of its episode came before each situation.
        states: For each recurrent network by its fingerprint, its state after these observations.
    """

    observations: Tree
    masks: np.ndarray | None = None
    frames: Tree = None
    steps: np.ndarray | None = None
    states: dict[str, np.ndarray] | None = None

    def __len__(self) -> int:
        if isinstance(self.observations, np.ndarray):
            return len(self.observations)
        return len(_trees.leaves(self.observations)[0])

    def __getitem__(self, index: Any) -> "View":
        if self.masks is None and self.frames is None and self.states is None:
            return View(_trees.take(self.observations, index))
        return View(*[None if x is None else _trees.take(x, index) for x in vars(self).values()])

    @classmethod
    def of_rows(
        cls, observations: Tree, masks: Any, steps: Any, rows: slice | np.ndarray, memory: int
    ) -> "View":
        """The view at some rows of a table that holds whole episodes, one after another."""
        current, masks = _trees.take(observations, rows), _trees.take(masks, rows)
        if memory == 1:
            return cls(current, masks)
        numbers = np.arange(*rows.indices(len(steps))) if isinstance(rows, slice) else rows
        past = numbers[:, None] + np.arange(1 - memory, 1)
        return cls(current, masks, _trees.take(observations, np.maximum(past, 0)), steps[rows])

    @classmethod
    def after(
        cls, previous: "View | None", observations: Tree, masks: Any, starts: Any, memory: int
    ) -> "View":
        """The view one step after `previous`; the rows marked in `starts` begin an episode."""
        if memory == 1:
            return cls(observations, masks)
        kept = (
            previous and previous.frames is not None and _trees.leaves(previous.frames)[0].shape[1]
        )
        if previous is None or previous.steps is None or kept != memory:
            frames = _trees.map(lambda now: np.repeat(now[:, None], memory, 1), observations)
            return cls(observations, masks, frames, np.zeros(len(cls(observations)), dtype=int))
        frames = _trees.map(
            lambda old, now: np.concatenate([old[:, 1:], now[:, None]], axis=1),
            previous.frames,
            observations,
        )
        return cls(observations, masks, frames, np.where(starts, 0, previous.steps + 1))


def blocks(observations: Tree, memory: int, outputs: int = 0) -> list[slice]:
    """Slices that cover a table in pieces small enough to score in bounded memory.

    Args:
        outputs: How many numbers the scoring of a row gives, such as one for each action.
    """
    leaves = _trees.leaves(observations)
    width = memory * sum(leaf[:1].size for leaf in leaves) + outputs
    size = int(np.clip((1 << 21) // max(width, 1), 16, 8192))
    return [slice(start, start + size) for start in range(0, len(leaves[0]), size)]
