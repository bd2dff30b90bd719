"""Spending a budget on the rows that gain most for each unit of cost.

Something predicts each action's advantage in each check: forests on raw rows, and otherwise the
natural gradient. The policy adds a priced sum of those to its logits. The constants are tuned.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from safe_rl import identity
from safe_rl.data import labelled, scoring
from safe_rl.data.episodes import Episodes
from safe_rl.policies import Policy
from safe_rl.policies.rows.encoding import Encoding
from safe_rl.policies.rows.policy import RowPolicy
from safe_rl.search import rows as raw_rows
from safe_rl.search.one_step import aiming
from safe_rl.search.one_step.scores import Scores
from safe_rl.search.one_step.splits import features_of
from safe_rl.search.proposal import Proposal
from safe_rl.search.upcoming import UpcomingTest

_BINS = 16  # of a number, in the scores' model
_MOST_FEATURES = 1000  # with more, as an image has, that model goes without them
_HELD_OUT_SHARE = 0.2  # of the training rows, which judge the predictions and are not fitted
_SPLIT_NUMBER = 5  # each use of `identity.position` has its own number, so splits are unrelated
# The logit that one standard deviation of predicted gain is worth. A sharper policy gains more, but
# where the log seldom took its actions, its weights are too noisy to show that.
_SHARPNESSES = (60.0, 4.0, 1.0)
_LEAD_FOR_SOFTER = 1.0  # standard errors by which a softer policy must be likelier to pass
_SURE_CLEARANCE = 2.0  # standard errors, beyond which no softer policy is tried
_HALVINGS = 24


@dataclass(frozen=True)
class Family:
    """A `Family` has a policy for any weights, of which there is one for each check's advantages.

    Attributes:
        probs: Gives that policy's probability of each action in each training row.
        policy: Gives the policy itself.
    """

    probs: Callable[[np.ndarray], np.ndarray]
    policy: Callable[[np.ndarray], Policy]


Fit = Callable[[np.ndarray, np.ndarray], Family]
"""Fits a family to the rows that a mask flags, given the scores of all the training rows."""


def propose(fit: Fit, train: Episodes, n_actions: int, upcoming: UpcomingTest) -> Proposal:
    """Return policies of one family, which come ever nearer to the limits."""
    ranking = _Ranking(fit, train, n_actions, upcoming)
    needs = aiming.first_needs(ranking.thresholds, upcoming)
    best_clearance = -np.inf
    for sharpness in _SHARPNESSES:
        weights = ranking.weights_for(needs, sharpness)
        found = ranking.found(weights)
        precision = aiming.Precision.of(found.policy, train, upcoming)
        # The held-out rows are too few to choose by, so this goes by all the rows.
        lead = ranking.value_in_sample(weights) - ranking.thresholds[0] - precision.widths[0]
        clearance = lead / max(precision.errors[0], 1e-12)
        if sharpness == _SHARPNESSES[0] or clearance > best_clearance + _LEAD_FOR_SOFTER:
            best_clearance = clearance
            best_sharpness = sharpness
            first_guess = found
            best_precision = precision
        if best_clearance > _SURE_CLEARANCE:
            break

    def best_for(needs: np.ndarray) -> aiming.Found:
        return ranking.found(ranking.weights_for(needs, best_sharpness))

    return aiming.ladder(best_for, first_guess, best_precision, ranking.thresholds, upcoming)


def propose_by_forests(policy: Policy, train: Episodes, upcoming: UpcomingTest) -> Proposal:
    """Do what `propose` does for a policy on raw rows, whose advantages forests predict."""
    train = raw_rows.thinned(scoring.readable(policy, train))
    labels = raw_rows.action_labels(train, policy)
    rows = labelled.rows_of(train)
    start_logits = np.asarray(policy.at(scoring.view(policy, train)).table())

    def fit(is_fitted: np.ndarray, scores: np.ndarray) -> Family:
        targets = (scores - scores.mean(axis=2, keepdims=True))[:, is_fitted]
        fitted_rows = {name: cells[is_fitted] for name, cells in rows.items()}
        encoding = Encoding.fitted(fitted_rows, labelled.categories_of(train))
        encoding = raw_rows.with_forests(encoding, fitted_rows, list(targets))
        inputs = encoding(rows)

        def layer(weights: np.ndarray) -> np.ndarray:
            return np.vstack(
                [np.kron(weights[:, None], np.eye(len(labels))), np.zeros(len(labels))]
            )

        return Family(
            probs=lambda weights: softmax(start_logits + inputs @ layer(weights), axis=1),
            policy=lambda weights: RowPolicy(encoding, labels, [layer(weights)], policy),
        )

    return propose(fit, train, len(labels), upcoming)


class _Ranking:
    """A `_Ranking` values the policies of a family on training rows."""

    def __init__(self, fit: Fit, train: Episodes, n_actions: int, upcoming: UpcomingTest) -> None:
        rows = labelled.rows_of(train)
        features = (
            features_of(rows, labelled.categories_of(train)) if len(rows) <= _MOST_FEATURES else []
        )
        codes = [feature.codes(_BINS) for feature in features] or [np.zeros(len(train), dtype=int)]
        scores = Scores.of(train, upcoming, codes, n_actions)
        self.thresholds = scores.thresholds
        is_held_out = identity.position(train.identities, _SPLIT_NUMBER) < _HELD_OUT_SHARE
        is_held_out[:2] = False  # so that even a tiny log has rows to fit
        self._scores = scores.corrected_on(is_held_out)
        self._return_scores = scores.total[0]
        self._family = fit(~is_held_out, scores.total)

    def _row_scores(self, weights: np.ndarray) -> np.ndarray:
        return np.asarray(np.einsum("cra,ra->cr", self._scores, self._family.probs(weights)))

    def weights_for(self, needs: np.ndarray, sharpness: float) -> np.ndarray:
        """Return the weights at the least prices that meet each limit's need."""

        def values_at(prices: np.ndarray) -> np.ndarray:
            return np.asarray(self._row_scores(sharpness * prices).mean(axis=1))

        return sharpness * aiming.prices_for(values_at, needs, _HALVINGS)

    def found(self, weights: np.ndarray) -> aiming.Found:
        """Return the policy with these weights, valued without the rows that fitted it."""
        return aiming.Found.of(self._family.policy(weights), self._row_scores(weights))

    def value_in_sample(self, weights: np.ndarray) -> float:
        """Return that policy's return on all the training rows."""
        return float((self._family.probs(weights) * self._return_scores).sum(axis=1).mean())
