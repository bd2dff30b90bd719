"""Estimates of the logging policy's probabilities, for a log that lacks them."""

import dataclasses
import warnings
from typing import Any

import numpy as np

from safe_rl import _parallel, identity
from safe_rl.data import labelled
from safe_rl.data.labelled import Data
from safe_rl.policies.rows.encoding import Encoding

_FOLDS, _MOST_ROWS, _MOST_ACTIONS, _LEAST_COUNT = 3, 60_000, 100, 10
_FLOOR = 1e-3


@_parallel.one_thread()
def estimated(data: Data) -> Data:
    """Each episode's probabilities, by a calibrated classifier that was fitted on the others."""
    if data.observations is None or data.actions is None:
        raise ValueError(
            "estimating propensities needs the log's action and its features; name them"
        )
    labels, actions = labelled.labels_of(data)
    counts = np.bincount(actions, minlength=len(labels))
    if (
        not 2 <= np.count_nonzero(counts) <= _MOST_ACTIONS
        or counts[counts > 0].min() < _LEAST_COUNT
    ):
        raise ValueError(
            f"estimating propensities needs 2 to {_MOST_ACTIONS} actions, each logged at least "
            f"{_LEAST_COUNT} times; merge the rare ones"
        )
    rows = labelled.rows_of(data)
    inputs = Encoding.fitted(rows, labelled.categories_of(data)).plain(rows)
    inputs = np.column_stack([inputs, data.steps])
    folds = (identity.position(data.identities, 2) * _FOLDS).astype(int).repeat(data.lengths)
    probs = np.zeros((len(actions), len(labels)))
    for fold in range(_FOLDS):
        train = np.flatnonzero(folds != fold)
        train = train[:: 1 + len(train) // _MOST_ROWS]
        model = _classifier(inputs[train], actions[train])
        probs[np.ix_(folds == fold, model.classes_)] = model.predict_proba(inputs[folds == fold])
    probs = np.where(counts > 0, np.maximum(probs, _FLOOR), 0) * (
        True if data.masks is None else data.masks
    )
    with np.errstate(divide="ignore"):
        table = np.log(probs / probs.sum(axis=1, keepdims=True))
    taken = table[np.arange(len(table)), actions]
    numbered = {"actions": actions, "action_labels": tuple(labels), "all_log_probs": table}
    if labels == list(range(len(labels))):
        numbered["action_labels"] = data.action_labels
    return dataclasses.replace(data, log_probs=taken, estimated=True, **numbered)


def _classifier(inputs: np.ndarray, actions: np.ndarray) -> Any:
    from sklearn.calibration import CalibratedClassifierCV
    from sklearn.ensemble import HistGradientBoostingClassifier

    trees = HistGradientBoostingClassifier(
        max_iter=40, max_leaf_nodes=8, min_samples_leaf=50, early_stopping=False, random_state=0
    )
    with warnings.catch_warnings(action="ignore"):
        return CalibratedClassifierCV(trees, method="sigmoid", cv=3).fit(inputs, actions)
