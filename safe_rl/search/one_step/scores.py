"""Doubly robust scores: a number for each row and action, whose mean is what the action is worth.

The score of action a in a row with action A, probability p and outcome G is

    m(x, a) + 1{A = a}·(G − m(x, a))/p,

as in Athey and Wager, *Policy Learning with Observational Data* (2021). Any model m gives the right
mean, and a better one gives less noise. The constants here are tuned choices.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from safe_rl.data.episodes import Episodes
from safe_rl.estimators.comparator_trace import comparator_trace
from safe_rl.estimators.design import Design
from safe_rl.estimators.paired_tables import table_for
from safe_rl.estimators.quantity import Quantity
from safe_rl.estimators.trace import capped
from safe_rl.objectives.comparators import OtherPolicy
from safe_rl.search.upcoming import UpcomingTest

_MOST_WEIGHT = 20.0  # the cap on 1/p, as a multiple of a uniform policy's
_SIGNIFICANCE = 3.0  # standard deviations by which a feature must beat noise to enter the model


@dataclass(frozen=True)
class Scores:
    """`Scores` hold each check's scores in normalised units, as (checks, rows, actions).

    A policy's value in a check is the mean, over all rows, of the scores of its actions.

    Attributes:
        modelled: The model's part of each score.
        residual: The part that corrects the model.
        thresholds: For each check, the value that a policy's bound must reach.
    """

    modelled: np.ndarray
    residual: np.ndarray
    thresholds: np.ndarray

    @classmethod
    def of(
        cls, train: Episodes, upcoming: UpcomingTest, codes: Sequence[np.ndarray], n_actions: int
    ) -> "Scores":
        """Return the scores of a log whose actions are numbered by its labels.

        Args:
            codes: For each feature, the number of the bin that each row lies in.
        """
        shares = Design.of(train).shares(len(train))
        shares = shares / shares.mean()
        is_taken = train.actions.reshape(-1, 1) == np.arange(n_actions)
        weights = is_taken * np.minimum(np.exp(-train.log_probs), _MOST_WEIGHT * n_actions)[:, None]
        modelled = []
        residual = []
        thresholds = []
        for check in upcoming.checks:
            quantity = check.plan.quantity
            outcomes = quantity.outcome.normalised(train)
            model = _model(outcomes, is_taken, codes)
            factors = (shares * quantity.factors(train))[:, None]
            if (
                train.all_log_probs is not None
            ):  # the test counts an action never taken as the worst
                model = np.where(train.all_log_probs > -np.inf, model, factors < 0)
            modelled.append(factors * model)
            residual.append(factors * weights * (outcomes[:, None] - model))
            own = modelled[-1] + residual[-1]
            subtracted = _comparator_value(quantity, train, own, logged=factors[:, 0] * outcomes)
            thresholds.append(check.threshold + subtracted)
        return cls(np.array(modelled), np.array(residual), np.array(thresholds))

    @property
    def total(self) -> np.ndarray:
        """The scores themselves."""
        return np.asarray(self.modelled + self.residual)

    def corrected_on(self, is_held_out: np.ndarray) -> np.ndarray:
        """Return scores that only some rows correct, for a policy that was fitted to the others."""
        factors = is_held_out / max(is_held_out.mean(), 1 / len(is_held_out))
        return np.asarray(self.modelled + self.residual * factors[:, None])


def _model(outcomes: np.ndarray, is_taken: np.ndarray, codes: Sequence[np.ndarray]) -> np.ndarray:
    """Predict each row's outcome under each action: by effects that all share, and then its own."""
    counts = is_taken.sum(axis=0)
    action_means = (outcomes @ is_taken + outcomes.mean() * (counts == 0)) / np.maximum(counts, 1)
    everyone = np.arange(len(outcomes))
    shared = _additive_fit(outcomes - is_taken @ action_means, everyone, codes)
    model = action_means + shared[:, None]
    for action in np.flatnonzero(counts):
        rows = np.flatnonzero(is_taken[:, action])
        model[:, action] += _additive_fit(outcomes[rows] - model[rows, action], rows, codes)
    return np.asarray(model.clip(0, 1))


def _additive_fit(targets: np.ndarray, rows: np.ndarray, codes: Sequence[np.ndarray]) -> np.ndarray:
    """Fit a sum of one effect for each feature to some rows' targets, and predict for all rows.

    A feature's effects are its bins' means, shrunk by how little they exceed noise (James–Stein).
    """
    predictions = np.zeros(len(codes[0]))
    for code in codes:
        residuals = targets - predictions[rows]
        noise = residuals.var()
        counts = np.bincount(code[rows], minlength=code.max() + 1)
        n_bins = np.count_nonzero(counts)
        if n_bins < 2 or noise < 1e-18:
            continue
        sums = np.bincount(code[rows], residuals - residuals.mean(), minlength=len(counts))
        means = sums / np.maximum(counts, 1)
        ratio = means @ sums / (n_bins - 1) / noise  # about 1 if the bins do not differ
        if ratio > 1 + _SIGNIFICANCE * np.sqrt(2 / (n_bins - 1)):
            predictions += (1 - 1 / ratio) * means[code]
    return predictions


def _comparator_value(
    quantity: Quantity, train: Episodes, scores: np.ndarray, logged: np.ndarray
) -> float:
    """Return the value of the policy that a check compares with, or 0 if it has none.

    Args:
        logged: Each row's outcome, weighted as its scores are.
    """
    comparator = quantity.comparator
    if not isinstance(comparator, OtherPolicy):
        return float(logged.mean()) if comparator.is_logger else 0.0
    scored = comparator_trace(comparator, train)
    table = table_for(scored, train.action_labels or range(scores.shape[1]))
    if table is not None:
        return float((table[:, : scores.shape[1]] * scores).sum(axis=1).mean())
    weights = capped(scored.final_log_weights)
    return float(weights @ logged / max(weights.sum(), 1e-12))
