"""Regressions on a log's steps. Their errors cost precision, and never validity."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from safe_rl import _parallel, identity
from safe_rl.data import labelled
from safe_rl.data.episodes import Episodes
from safe_rl.estimators.trace import running_sum
from safe_rl.objectives.outcomes import Outcome
from safe_rl.policies.rows.encoding import Encoding

_MOST_ROWS, _MOST_COLUMNS = 50_000, 100


def so_far(data: Episodes, outcome: Outcome) -> np.ndarray:
    """The outcome's discounted sum before each step."""
    steps = outcome.discounted(data)
    return running_sum(steps.copy(), data.offsets) - steps


def halves(data: Episodes) -> np.ndarray:
    """A flag for each step, by a split of the episodes that is unrelated to any other."""
    return (identity.position(data.identities, 3) < 0.5).repeat(data.lengths)


@dataclass(frozen=True)
class Situation:
    """What is known before a step's action, as numbers: the observation and the time."""

    encoding: Encoding | None

    @classmethod
    def of(cls, data: Episodes) -> "Situation":
        """Observations that are missing or very wide, as images are, are left out."""
        rows = {} if data.observations is None else labelled.rows_of(data)
        usable = 0 < len(rows) <= _MOST_COLUMNS
        return cls(Encoding.fitted(rows, labelled.categories_of(data)) if usable else None)

    def __call__(self, data: Episodes) -> np.ndarray:
        seen = [] if self.encoding is None else [self.encoding.plain(labelled.rows_of(data))]
        return np.column_stack([*seen, data.steps])


@_parallel.one_thread()
def fit(inputs: np.ndarray, targets: np.ndarray) -> Any:
    """Boosted trees, by scikit-learn; a constant if there is nothing to fit them to."""
    from sklearn.dummy import DummyRegressor
    from sklearn.ensemble import HistGradientBoostingRegressor

    if len(targets) < 2:
        return DummyRegressor(strategy="constant", constant=0).fit(np.zeros((1, 1)), [0])
    some = slice(None, None, 1 + len(targets) // _MOST_ROWS)
    leaves = int(np.clip(len(targets) ** 0.5 / 6, 4, 31))
    trees = HistGradientBoostingRegressor(
        max_iter=30, learning_rate=0.15, max_leaf_nodes=leaves, early_stopping=False, random_state=0
    )
    return trees.fit(inputs[some], targets[some])


@_parallel.one_thread()
def predict(model: Any, inputs: np.ndarray) -> np.ndarray:
    """For any number of rows."""
    return model.predict(inputs) if len(inputs) else np.zeros(0)
