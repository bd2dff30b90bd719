"""Estimating the logging policy's probabilities, for a log that lacks them.

No result on such a log is exact. The figures in this module are choices that favour a quick and
steady fit over the closest possible one, and no guarantee rests on them.
"""

import dataclasses
import warnings
from typing import Any

import numpy as np

from safe_rl import _parallel, identity
from safe_rl.data import labelled
from safe_rl.data.labelled import Data
from safe_rl.policies.rows.encoding import Encoding

_FOLDS = 3  # each fold's probabilities come from a classifier that was fitted on the other folds
_FOLD_PURPOSE = 2  # makes the folds independent of other splits of the same episodes
_MOST_ROWS = 60_000  # to fit one classifier on, which limits the time on a large log
_MOST_ACTIONS = 100  # the classifier grows trees for each action, so its time grows with them
_LEAST_COUNT = 10  # of each action, so that every fit is likely to see it
_LEAST_PROB = 1e-3  # keeps an importance weight below about 1,000 a step


@_parallel.one_thread()
def estimated(data: Data) -> Data:
    """Return the episodes with probabilities that a calibrated classifier has estimated."""
    if data.observations is None or data.actions is None:
        raise ValueError(
            "estimating propensities needs the log's action and its features; name them"
        )
    labels, actions = labelled.labels_of(data)
    counts = np.bincount(actions, minlength=len(labels))
    is_logged = counts > 0
    if not 2 <= is_logged.sum() <= _MOST_ACTIONS or counts[is_logged].min() < _LEAST_COUNT:
        raise ValueError(
            f"estimating propensities needs 2 to {_MOST_ACTIONS} actions, each logged at least "
            f"{_LEAST_COUNT} times; merge the rare ones"
        )

    probs = _cross_fitted_probs(data, actions, n_actions=len(labels))
    probs = np.where(is_logged, np.maximum(probs, _LEAST_PROB), 0)
    if data.masks is not None:
        probs = probs * data.masks
    with np.errstate(divide="ignore"):
        table = np.log(probs / probs.sum(axis=1, keepdims=True))

    were_numbered = labels == list(range(len(labels)))
    return dataclasses.replace(
        data,
        actions=actions,
        action_labels=data.action_labels if were_numbered else tuple(labels),
        log_probs=table[np.arange(len(table)), actions],
        all_log_probs=table,
        estimated=True,
    )


def _cross_fitted_probs(data: Data, actions: np.ndarray, n_actions: int) -> np.ndarray:
    """Return every action's probability at each step, from classifiers that never saw the step."""
    rows = labelled.rows_of(data)
    features = Encoding.fitted(rows, labelled.categories_of(data)).plain(rows)
    inputs = np.column_stack([features, data.steps])
    fold_of_episode = (identity.position(data.identities, _FOLD_PURPOSE) * _FOLDS).astype(int)
    fold_of_row = fold_of_episode.repeat(data.lengths)

    probs = np.zeros((len(actions), n_actions))
    for fold in range(_FOLDS):
        is_held_out = fold_of_row == fold
        train = np.flatnonzero(~is_held_out)
        train = train[:: 1 + len(train) // _MOST_ROWS]
        model = _fit_classifier(inputs[train], actions[train])
        probs[np.ix_(is_held_out, model.classes_)] = model.predict_proba(inputs[is_held_out])
    return probs


def _fit_classifier(inputs: np.ndarray, actions: np.ndarray) -> Any:
    # scikit-learn is slow to import, and most logs never need it.
    from sklearn.calibration import CalibratedClassifierCV
    from sklearn.ensemble import HistGradientBoostingClassifier

    trees = HistGradientBoostingClassifier(
        max_iter=40, max_leaf_nodes=8, min_samples_leaf=50, early_stopping=False, random_state=0
    )
    with warnings.catch_warnings(action="ignore"):
        return CalibratedClassifierCV(trees, method="sigmoid", cv=3).fit(inputs, actions)
