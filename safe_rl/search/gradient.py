"""A ladder of steps along the natural gradient."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from safe_rl.data import behavior
from safe_rl.data.episodes import Episodes
from safe_rl.estimators.trace import Trace, ratios
from safe_rl.policies import network
from safe_rl.policies.distributions import Movable
from safe_rl.policies.layered import Parametric
from safe_rl.search import critic, ladder
from safe_rl.search.fisher import Fisher, Slopes, pieces
from safe_rl.search.goal import Goal, Proposal

# A step of 1 gives episodes' log-weights a standard deviation of about 1.
_STEPS = [0.125 * 2 ** (rung / 2) for rung in range(11)]
_FOLDS = 4
_LARGEST_RATIO = 2.0


def search(policy: Parametric, train: Episodes, goal: Goal, rng: np.random.Generator) -> Proposal:
    """Fit a direction on all the training episodes, and forecast it by cross-fitting.

    A forecast on the episodes that fitted the direction would flatter it, and waste tests.
    """
    alike = np.isin(train.behaviors, goal.behaviors)
    if alike.sum() < 2:
        alike[:] = True
    whole, by_fold, folds = _directions(policy, train, alike, rng)
    forecast = _forecaster(policy, train if alike.all() else train[alike], by_fold, folds[alike])
    return ladder.lay(_STEPS, forecast, lambda s: policy.moved(s * whole), goal, climbing=True)


def _directions(
    policy: Parametric, train: Episodes, alike: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, list[np.ndarray], np.ndarray]:
    """The direction from all the episodes, one from all but each fold, and the episodes' folds.

    Their lengths are measured on the episodes that are `alike` the test's in their behaviour.
    """
    inputs, log_probs, slopes = [], [], []
    for rows in pieces(policy, train):
        near = policy.neighbourhood(behavior.view(policy, train, rows))
        here = near.at()
        inputs.append(near.inputs)
        log_probs.append(here.log_prob(train.actions[rows]))
        slopes.append(Slopes(near, here.score(train.actions[rows])))
    ratio = np.exp(np.minimum(np.concatenate(log_probs) - train.log_probs, np.log(_LARGEST_RATIO)))
    advantage, fisher = critic.advantages(_stacked(inputs), train, ratio, rng), Fisher(slopes)
    alike_rows, folds = np.repeat(alike, train.lengths), rng.permutation(len(train)) % _FOLDS

    def direction(weights: np.ndarray) -> np.ndarray:
        step = fisher.natural_gradient(advantage, weights)
        spread = np.sum(ratio * alike_rows * fisher.times(step) ** 2) / alike.sum()
        return step / np.sqrt(spread) if spread > 0 else step

    by_fold = [direction(ratio * np.repeat(folds != fold, train.lengths)) for fold in range(_FOLDS)]
    return direction(ratio), by_fold, folds


def _stacked(inputs: list[Any]) -> Any:
    if len(inputs) == 1:
        return inputs[0]
    if sparse.issparse(inputs[0]):
        return sparse.vstack(inputs, format="csr")
    if all(isinstance(piece, np.ndarray) for piece in inputs):
        return np.concatenate(inputs)
    return np.ones((sum(piece.shape[0] for piece in inputs), 1))  # a critic of the time alone


def _forecaster(
    policy: Parametric, data: Episodes, by_fold: list[np.ndarray], folds: np.ndarray
) -> Callable[[float], Trace]:
    """The trace of a step, with each episode moved along the direction that did not see it."""
    cuts, folds = pieces(policy, data), np.repeat(folds, data.lengths)

    def line(rows: slice) -> tuple[Movable, np.ndarray]:
        near = policy.neighbourhood(behavior.view(policy, data, rows))
        here, push = near.at(), network.pushforward(near.layers, near.inputs)
        change = np.zeros((len(folds[rows]), here.size), order="F")
        for fold, direction in enumerate(by_fold):
            np.copyto(change, push(direction), where=(folds[rows] == fold)[:, None])
        return here, change

    def columns(rows: slice, steps: list[float]) -> list[tuple[np.ndarray, Any]]:
        here, change = line(rows)
        return [ratios(here.shifted(step * change), data, rows) for step in steps]

    if len(cuts) == 1:
        here, change = line(slice(None))
        return lambda step: Trace(data, *ratios(here.shifted(step * change), data))
    steps, traces = [0.0, *_STEPS], {}  # all at once, so that no piece's table need be kept
    for step, *found in zip(steps, *(columns(rows, steps) for rows in cuts), strict=True):
        taken, largest = zip(*found, strict=True)
        listed = None if largest[0] is None else np.concatenate(largest)
        traces[step] = Trace(data, np.concatenate(taken), listed)
    return traces.__getitem__
