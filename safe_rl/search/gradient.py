"""A ladder of steps along the natural gradient."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from safe_rl.data import behavior
from safe_rl.data.episodes import Episodes
from safe_rl.estimators.trace import Trace, capped, ratios
from safe_rl.policies import network
from safe_rl.policies.layered import Parametric
from safe_rl.search import critic, ladder, tables, tradeoff
from safe_rl.search.fisher import Fisher, Slopes, pieces
from safe_rl.search.goal import Proposal, TestForecast

# A step of 1 gives episodes' log-weights a standard deviation of about 1.
_STEPS = [0.125 * 2 ** (rung / 2) for rung in range(15)]
_USUAL_STEPS = 11  # where episodes have several steps, longer ones would leave no weight
_FOLDS = 4
_LARGEST_RATIO = 2.0
_TRUST = 0.2  # in what a gradient does to the episodes that fitted it, beside the held-out ones


def search(
    policy: Parametric, train: Episodes, goal: TestForecast, rng: np.random.Generator
) -> Proposal:
    """Fit a direction on all the training episodes, and forecast it by cross-fitting.

    A forecast on the episodes that fitted the direction would flatter it, and waste tests.
    """
    alike = np.isin(train.behaviors, goal.behaviors)
    if alike.sum() < 2:
        alike[:] = True
    steps = _STEPS[: _USUAL_STEPS if train.lengths.mean() >= 2 else None]
    slopes = _Gradients(policy, train, alike, goal, rng)
    forecast = _forecaster(policy, train if alike.all() else train[alike], slopes, alike, steps)

    def build(step: float) -> Parametric:
        return policy.moved(slopes.amounts(step) @ slopes.whole)

    if (errors := slopes.errors) is None:
        return ladder.lay(steps, forecast, build, goal, climbing=True)
    start = forecast(0)
    standing = goal.value(start)

    def value(scored: Trace) -> float:
        """To first order. A small gain would be lost in the noise of whole episodes' weights."""
        changes = capped(scored.log_ratios) - capped(start.log_ratios)
        return standing + float(changes @ errors) / len(scored.data)

    return ladder.lay(steps, forecast, build, goal, climbing=True, value_of=value)


class _Gradients:
    """The natural gradient of the return, and of each constraint's outcome.

    Their lengths are measured on the episodes that are `alike` the test's in their behaviour.

    Attributes:
        whole: From all the episodes, one a row.
        by_fold: The same from all but each fold.
        folds: Each episode's.
        errors: For a large table, the normalised temporal differences of the steps that are alike.
    """

    def __init__(
        self,
        policy: Parametric,
        train: Episodes,
        alike: np.ndarray,
        goal: TestForecast,
        rng: np.random.Generator,
    ) -> None:
        inputs, log_probs, slopes = [], [], []
        for rows in pieces(policy, train):
            near = policy.neighbourhood(behavior.view(policy, train, rows))
            here = near.at()
            inputs.append(near.inputs)
            log_probs.append(here.log_prob(train.actions[rows]))
            slopes.append(Slopes(near, here.score(train.actions[rows])))
        log_ratios = np.concatenate(log_probs) - train.log_probs
        ratio, fisher = np.exp(np.minimum(log_ratios, np.log(_LARGEST_RATIO))), Fisher(slopes)
        goals = [goal, *goal.limits]
        logs = [tradeoff.as_rewards(each, train) for each in goals] if goal.limits else [train]
        features = _stacked(inputs)
        states = tables.states_of(policy, features, train)
        if states is None:
            advantages = np.array([critic.advantages(features, x, ratio, rng) for x in logs])
            uphill: Any = fisher.natural_gradient
        else:
            advantages = np.array([tables.errors(states, x, ratio) for x in logs])
            pairs = states * policy.layers[0].shape[1] + train.actions.astype(int)
            uphill = functools.partial(tables.tilt, pairs, policy.n_parameters)
        unit = 1 if goal.limits else train.spec.span
        self.errors = (
            None if states is None else advantages[0][np.repeat(alike, train.lengths)] / unit
        )
        self.folds = rng.permutation(len(train)) % _FOLDS
        typical = ratio * np.repeat(alike, train.lengths) / alike.sum()

        def directions(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """With what each does to every step's log-probability."""
            steps = np.array([uphill(each, weights) for each in advantages])
            changes = np.array([fisher.times(step) for step in steps])
            spreads = np.sqrt(changes**2 @ typical)[:, None]
            spreads[spreads == 0] = 1
            return steps / spreads, changes / spreads

        self.by_fold, unseen = [], np.zeros(advantages.shape)
        for fold in range(_FOLDS):
            held_out = np.repeat(self.folds == fold, train.lengths)
            steps, changes = directions(ratio * ~held_out)
            self.by_fold.append(steps)
            unseen[:, held_out] = changes[:, held_out]
        self.whole, changes = directions(ratio)
        self._spreads = changes * typical @ changes.T
        self._effects = advantages * ratio @ (unseen + _TRUST * (changes - unseen)).T / len(train)
        self._needs, self._amounts = (
            np.array([each.need for each in goals]),
            {0.0: 0 * self._spreads[0]},
        )

    def amounts(self, step: float) -> np.ndarray:
        """How much of each gradient makes a step of that size."""
        if len(self.whole) == 1:
            return np.array([step])
        if step not in self._amounts:
            self._amounts[step] = tradeoff.weigh(self._effects, self._spreads, self._needs, step)
        return self._amounts[step]


def _stacked(inputs: list[Any]) -> Any:
    if len(inputs) == 1:
        return inputs[0]
    if sparse.issparse(inputs[0]):
        return sparse.vstack(inputs, format="csr")
    if all(isinstance(piece, np.ndarray) for piece in inputs):
        return np.concatenate(inputs)
    return np.ones((sum(piece.shape[0] for piece in inputs), 1))  # a critic of the time alone


def _forecaster(
    policy: Parametric, data: Episodes, slopes: _Gradients, alike: np.ndarray, sizes: list[float]
) -> Callable[[float], Trace]:
    """The trace of a step, with each episode moved along the direction that did not see it."""
    cuts, folds = pieces(policy, data), np.repeat(slopes.folds[alike], data.lengths)

    def line(rows: slice) -> Callable[[float], tuple[Any, ...]]:
        near = policy.neighbourhood(behavior.view(policy, data, rows))
        here, push = near.at(), network.pushforward(near.layers, near.inputs)
        changes = [np.zeros((len(folds[rows]), here.size), order="F") for _ in slopes.whole]
        for fold, directions in enumerate(slopes.by_fold):
            for change, direction in zip(changes, directions, strict=True):
                np.copyto(change, push(direction), where=(folds[rows] == fold)[:, None])

        def at(step: float) -> tuple[Any, ...]:
            parts = (x * change for x, change in zip(slopes.amounts(step), changes, strict=True))
            return ratios(here.shifted(functools.reduce(np.add, parts)), data, rows)

        return at

    def columns(rows: slice, steps: list[float]) -> list[tuple[Any, ...]]:
        return [found[:2] for found in map(line(rows), steps)]

    if len(cuts) == 1:
        whole = line(slice(None))
        return lambda step: Trace(data, *whole(step))
    steps, traces = [0.0, *sizes], {}  # all at once, so that no piece's table need be kept
    for step, *found in zip(steps, *(columns(rows, steps) for rows in cuts), strict=True):
        taken, largest = zip(*found, strict=True)
        listed = None if largest[0] is None else np.concatenate(largest)
        traces[step] = Trace(data, np.concatenate(taken), listed)
    return traces.__getitem__
