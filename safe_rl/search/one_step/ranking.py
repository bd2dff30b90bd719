"""Spending a budget on the rows that gain most for each unit of cost, as forests predict both.

The constants here are tuned choices.
"""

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
_HELD_OUT_SHARE = 0.2  # of the training rows, which judge the forests and are not fitted
_SPLIT_NUMBER = 5  # each use of `identity.position` has its own number, so splits are unrelated
# The logit that one standard deviation of predicted gain is worth. A sharper policy gains more, but
# where the log seldom took its actions, its weights are too noisy to show that.
_SHARPNESSES = (60.0, 4.0, 1.0)
_LEAD_FOR_SOFTER = 1.0  # standard errors by which a softer policy must be likelier to pass
_SURE_CLEARANCE = 2.0  # standard errors, beyond which no softer policy is tried
_HALVINGS = 24


def propose(policy: Policy, train: Episodes, upcoming: UpcomingTest) -> Proposal:
    """Return corrections of a policy on raw rows, which come ever nearer to the limits."""
    ranking = _Ranking(policy, train, upcoming)
    needs = aiming.first_needs(ranking.thresholds, upcoming)
    best_clearance = -np.inf
    for sharpness in _SHARPNESSES:
        found = ranking.best_for(needs, sharpness)
        precision = aiming.Precision.of(found.policy, train, upcoming)
        # The held-out rows are too few to choose by, so this goes by all the rows.
        lead = ranking.value_in_sample(found.policy) - ranking.thresholds[0] - precision.widths[0]
        clearance = lead / max(precision.errors[0], 1e-12)
        if sharpness == _SHARPNESSES[0] or clearance > best_clearance + _LEAD_FOR_SOFTER:
            best_clearance = clearance
            best_sharpness, first_guess, best_precision = sharpness, found, precision
        if best_clearance > _SURE_CLEARANCE:
            break

    def best_for(needs: np.ndarray) -> aiming.Found:
        return ranking.best_for(needs, best_sharpness)

    return aiming.ladder(best_for, first_guess, best_precision, ranking.thresholds, upcoming)


class _Ranking:
    """A `_Ranking` holds each action's predicted advantage in each check, for training rows."""

    def __init__(self, policy: Policy, train: Episodes, upcoming: UpcomingTest) -> None:
        self._policy = policy
        train = raw_rows.thinned(scoring.readable(policy, train))
        self._labels = raw_rows.action_labels(train, policy)
        rows = labelled.rows_of(train)
        categories = labelled.categories_of(train)
        codes = [feature.codes(_BINS) for feature in features_of(rows, categories)]
        scores = Scores.of(train, upcoming, codes, len(self._labels))
        self.thresholds = scores.thresholds

        is_held_out = identity.position(train.identities, _SPLIT_NUMBER) < _HELD_OUT_SHARE
        if is_held_out.all():
            is_held_out[0] = False
        self._scores = scores.corrected_on(is_held_out)
        self._return_scores = scores.total[0]
        total = scores.total[:, ~is_held_out]
        fitted_rows = {name: cells[~is_held_out] for name, cells in rows.items()}
        encoding = Encoding.fitted(fitted_rows, categories)
        advantages = list(total - total.mean(axis=2, keepdims=True))
        self._encoding = raw_rows.with_forests(encoding, fitted_rows, advantages)
        outputs = self._encoding(rows)[:, :-1].reshape(len(train), len(total), len(self._labels))
        self._advantages = np.ascontiguousarray(outputs.transpose(1, 0, 2))
        whole = policy.at(scoring.view(policy, train))
        self._start_logits = np.asarray(whole.table())

    def _probs(self, layer_weights: np.ndarray) -> np.ndarray:
        """Return each row's probabilities, given the weight of each check's forest."""
        logits = self._start_logits + np.tensordot(layer_weights, self._advantages, 1)
        return np.asarray(softmax(logits, axis=1))

    def value_in_sample(self, policy: Policy) -> float:
        """Return the return of one of this ranking's policies, on all the training rows."""
        assert isinstance(policy, RowPolicy)
        layer_weights = policy.layers[0][: -1 : len(self._labels), 0]
        return float((self._probs(layer_weights) * self._return_scores).sum(axis=1).mean())

    def best_for(self, needs: np.ndarray, sharpness: float) -> aiming.Found:
        """Return the policy at the least prices that meet each limit's need."""

        def row_scores(prices: np.ndarray) -> np.ndarray:
            probs = self._probs(sharpness * prices)
            return np.asarray(np.einsum("cra,ra->cr", self._scores, probs))

        prices = aiming.prices_for(lambda each: row_scores(each).mean(axis=1), needs, _HALVINGS)
        n_actions = len(self._labels)
        layer = np.vstack(
            [np.kron(sharpness * prices[:, None], np.eye(n_actions)), np.zeros(n_actions)]
        )
        policy = RowPolicy(self._encoding, self._labels, [layer], self._policy)
        return aiming.Found.of(policy, row_scores(prices))
