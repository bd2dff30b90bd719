"""Regressions on a log's steps, for the estimators that use a model.

A poor model makes those estimators noisier, but never invalid. So the settings here are not
derived from anything: they trade the time that a fit takes against its accuracy.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from safe_rl import _parallel, identity
from safe_rl.data import labelled
from safe_rl.data.episodes import Episodes
from safe_rl.estimators.trace import running_sum
from safe_rl.objectives.outcomes import Outcome
from safe_rl.policies.rows.encoding import Encoding

_MAX_TRAINING_ROWS = 50_000
_MAX_OBSERVATION_COLUMNS = 100
_SPLIT_NUMBER = 3  # each use of `identity.position` has its own number, so splits are unrelated


def earned_before(data: Episodes, outcome: Outcome) -> np.ndarray:
    """Return, for each step, the outcome's discounted sum over the episode's earlier steps."""
    discounted = outcome.discounted(data)
    return running_sum(discounted.copy(), data.offsets) - discounted


def in_first_half(data: Episodes) -> np.ndarray:
    """Split the episodes in two at random, and return a mask of the steps of the first half."""
    return (identity.position(data.identities, _SPLIT_NUMBER) < 0.5).repeat(data.lengths)


@dataclass(frozen=True)
class StateFeatures:
    """`StateFeatures` turn each step's observation and its index into a row of numbers.

    Attributes:
        encoding: How observations become numbers. If None, they are left out.
    """

    encoding: Encoding | None

    @classmethod
    def fitted_to(cls, data: Episodes) -> "StateFeatures":
        """Return features for these episodes. Wide observations, such as images, are left out."""
        columns = {} if data.observations is None else labelled.rows_of(data)
        if not 0 < len(columns) <= _MAX_OBSERVATION_COLUMNS:
            return cls(encoding=None)
        return cls(Encoding.fitted(columns, labelled.categories_of(data)))

    def __call__(self, data: Episodes) -> np.ndarray:
        if self.encoding is None:
            return np.column_stack([data.steps])
        return np.column_stack([self.encoding.plain(labelled.rows_of(data)), data.steps])


@_parallel.one_thread()
def fit(inputs: np.ndarray, targets: np.ndarray) -> Any:
    """Return boosted trees fitted to the targets, or the constant 0 if there are too few."""
    # scikit-learn is slow to import.
    from sklearn.dummy import DummyRegressor
    from sklearn.ensemble import HistGradientBoostingRegressor

    if len(targets) < 2:
        return DummyRegressor(strategy="constant", constant=0).fit(np.zeros((1, 1)), [0])
    stride = 1 + len(targets) // _MAX_TRAINING_ROWS
    # Trees grow with the data, up to scikit-learn's default of 31 leaves.
    leaves = int(np.clip(len(targets) ** 0.5 / 6, 4, 31))
    trees = HistGradientBoostingRegressor(
        max_iter=30, learning_rate=0.15, max_leaf_nodes=leaves, early_stopping=False, random_state=0
    )
    return trees.fit(inputs[::stride], targets[::stride])


@_parallel.one_thread()
def predict(model: Any, inputs: np.ndarray) -> np.ndarray:
    """Return the model's predictions. Unlike scikit-learn, this accepts an input with no rows."""
    return model.predict(inputs) if len(inputs) else np.zeros(0)
