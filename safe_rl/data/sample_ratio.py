"""The sample-ratio test: do a log's actions occur as often as its probabilities say they should?

If they do not, rows were dropped or the probabilities are wrong, and either fault voids a bound.
`balance` counts the actions in one part of a log, and `p_value` tests all the parts together.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc, ndtr

from safe_rl import identity
from safe_rl.data.episodes import Episodes

# The p-values below which a log is refused, and below which a result gets a note. Each is the share
# of sound logs that are treated so, and is a choice between false alarms and missed faults.
REFUSAL_LEVEL = 0.001
NOTE_LEVEL = 0.05

_GROUPS = 16  # actions are counted in at most this many groups, which bounds the work
_LEAST_VARIANCE = 5  # that a count needs for the normal approximation to hold (Cochran's rule)
_NEGLIGIBLE = 1e-9  # a variance this small, or this share of the largest, is rounding error
_LARGEST_LOG_WEIGHT = 100  # keeps the square of an inverse probability finite


@dataclass(frozen=True)
class Balance:
    """A `Balance` holds how far the count of each group of actions exceeds its expectation.

    Each step adds a term for each action a. With s for the step's sampling weight, that term is
    s·(1{a taken} − p(a)) if every action's probability is known, and its mean is then 0. Otherwise
    the term is s·(1{a taken}/p(a) − 1), whose mean is at most 0.

    Attributes:
        listed: Whether every action's probability is known.
        excess: The sums of the terms, with shape (rows, groups). There is one row, or in a log with
            units a row for each unit.
        units: The unit of each row of `excess`, or None if the log has no units.
        observed: The covariance of the sums as measured: the sum of each step's outer product.
        expected: That covariance as the probabilities predict it, or zeros if they are not listed.
    """

    listed: bool
    excess: np.ndarray
    units: np.ndarray | None
    observed: np.ndarray
    expected: np.ndarray


def balance(data: Episodes) -> Balance | None:
    """Count the actions of some episodes, or return None if the test does not apply to them.

    It does not apply to episodes from `collect`, whose actions we drew ourselves, to estimated
    probabilities, or to actions that are real numbers or have several parts.
    """
    is_collected = not data.identities[:, identity.SOURCE].any()
    if is_collected or data.estimated:
        return None
    if data.actions is None or data.actions[:1].size != 1 or data.has_densities:
        return None

    actions = data.actions.ravel()
    weights = np.ones(len(data)) if data.sampling_weights is None else data.sampling_weights
    weights = np.repeat(weights / weights.mean(), data.lengths)[:, None]
    if data.all_log_probs is None:
        terms = weights * _inverse_probability_terms(actions, data.log_probs)
        expected = np.zeros((terms.shape[1], terms.shape[1]))
    else:
        probs = _grouped(np.exp(data.all_log_probs))
        taken = np.eye(probs.shape[1])[actions.astype(int) % _GROUPS]
        terms = weights * (taken - probs)
        # The covariance of one multinomial draw is diag(p) − p·pᵀ.
        weighted_probs = weights * probs
        diagonal = (weights * weighted_probs).sum(axis=0)
        expected = np.diag(diagonal) - weighted_probs.T @ weighted_probs

    units = identity.units(data.identities)
    if units is None:
        excess = terms.sum(axis=0, keepdims=True)
    else:
        units, excess = _sums_by_unit(np.repeat(units, data.lengths), terms)
    return Balance(
        listed=data.all_log_probs is not None,
        excess=_padded(excess, rows=len(excess)),
        units=units,
        observed=_padded(terms.T @ terms, rows=_GROUPS),
        expected=_padded(expected, rows=_GROUPS),
    )


def p_value(parts: Sequence[Balance | None]) -> float:
    """Return the chance that a sound log would be as far out of balance as these parts are."""
    balances = [part for part in parts if part is not None]
    if not balances:
        return 1.0
    # Some parts may list their probabilities while others do not. The commoner kind is tested.
    listed = 2 * sum(part.listed for part in balances) >= len(balances)
    balances = [part for part in balances if part.listed == listed]

    rows = np.concatenate([part.excess for part in balances])
    observed = np.sum([part.observed for part in balances], axis=0)
    units = [part.units for part in balances if part.units is not None]
    if len(units) == len(balances):
        # One draw may have set the action of a whole unit, so the noise is measured across units.
        _, rows = _sums_by_unit(np.concatenate(units), rows)
        observed = rows.T @ rows
    excess = rows.sum(axis=0)
    if not listed:
        return _one_sided_p_value(excess, np.diag(observed))

    # Units and weights can make the expected variance too small, and a rare action can make the
    # observed variance too small. So the more lenient of the two tests counts.
    expected = np.sum([part.expected for part in balances], axis=0)
    return max(
        _chi_squared_p_value(excess, expected, least_variance=_LEAST_VARIANCE),
        _chi_squared_p_value(excess, observed, least_variance=_NEGLIGIBLE),
    )


def _inverse_probability_terms(actions: np.ndarray, log_probs: np.ndarray) -> np.ndarray:
    """Return 1{a taken}/p(a) − 1 at each step, for each of the first `_GROUPS` actions a."""
    counted_actions = np.unique(actions)[:_GROUPS]
    # Capping 1/p can only lower a term, so the terms' mean stays at most 0.
    inverse = np.exp(np.minimum(-log_probs, _LARGEST_LOG_WEIGHT))
    return (actions[:, None] == counted_actions) * inverse[:, None] - 1


def _grouped(probs: np.ndarray) -> np.ndarray:
    """Add up the probabilities of actions whose numbers are equal modulo `_GROUPS`."""
    if probs.shape[1] <= _GROUPS:
        return probs
    return np.column_stack([probs[:, group::_GROUPS].sum(axis=1) for group in range(_GROUPS)])


def _padded(table: np.ndarray, rows: int) -> np.ndarray:
    """Pad a table with zeros to the shape (rows, `_GROUPS`), so that parts can be added up."""
    return np.pad(table, [(0, rows - len(table)), (0, _GROUPS - table.shape[1])])


def _sums_by_unit(units: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct units, and the sum of each unit's rows."""
    distinct, codes = np.unique(units, return_inverse=True)
    return distinct, np.column_stack([np.bincount(codes, column) for column in rows.T])


def _chi_squared_p_value(
    excess: np.ndarray, covariance: np.ndarray, *, least_variance: float
) -> float:
    """Return the p-value of Pearson's test, over the directions that have enough variance."""
    variances, directions = np.linalg.eigh(covariance)
    usable = variances > max(least_variance, _NEGLIGIBLE * variances.max())
    if not usable.any():
        return 1.0
    statistic = np.sum((excess @ directions[:, usable]) ** 2 / variances[usable])
    return float(chdtrc(usable.sum(), statistic))


def _one_sided_p_value(excess: np.ndarray, variances: np.ndarray) -> float:
    """Return the p-value of the action that is most in excess, with Bonferroni's correction."""
    usable = variances > 0
    if not usable.any():
        return 1.0
    largest_z = np.max(excess[usable] / np.sqrt(variances[usable]))
    return float(min(usable.sum() * ndtr(-largest_z), 1.0))
