"""Whether a log's actions occur as often as its probabilities say that they should.

If they do not, rows were dropped or the probabilities are wrong, and either voids a bound.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc, ndtr

from safe_rl import identity
from safe_rl.data.episodes import Episodes

REFUSAL_LEVEL = 0.001  # the share of sound logs that are refused for their sample ratio
NOTE_LEVEL = 0.05
_GROUPS = 16  # actions are counted in at most so many groups, which bounds the work
_LEAST_VARIANCE = 5  # of a count, for the normal approximation to hold; Cochran's rule


@dataclass(frozen=True)
class Balance:
    """Each group of actions' count less its expectation, summed over the steps of a log.

    Attributes:
        listed: Whether every action's probability is known. A step then adds s·(1{a} − p(a)) to
            action a, for its sampling weight s, and that has a mean of 0. Otherwise it adds
            s·(1{a}/p(a) − 1), whose mean is at most 0.
        excess: Those sums, shape (rows, groups): one row, or one for each of `units`.
        units: In a log with units, the unit of each row.
        observed: The sum over the steps of the outer product of what they add.
        expected: What the probabilities say that this sum should be, if they are listed.
    """

    listed: bool
    excess: np.ndarray
    units: np.ndarray | None
    observed: np.ndarray
    expected: np.ndarray


def balance(data: Episodes) -> Balance | None:
    """Count a log's actions. Episodes that we drew, and real-valued actions, give None."""
    if not data.identities[:, identity.SOURCE].any() or data.estimated:
        return None
    if data.actions is None or data.actions[:1].size != 1 or data.has_densities:
        return None
    actions = data.actions.ravel()
    weights = np.ones(len(data)) if data.sampling_weights is None else data.sampling_weights
    weights = np.repeat(weights / weights.mean(), data.lengths)[:, None]
    if data.all_log_probs is None:
        added = weights * _inverse_probability_terms(actions, data.log_probs)
        expected = np.zeros((added.shape[1],) * 2)
    else:
        chances = _grouped(np.exp(data.all_log_probs))
        taken = np.eye(chances.shape[1])[actions.astype(int) % _GROUPS]
        added = weights * (taken - chances)
        scaled = weights * chances
        expected = np.diag((weights * scaled).sum(axis=0)) - scaled.T @ scaled

    units = identity.units(data.identities)
    if units is None:
        excess = added.sum(axis=0, keepdims=True)
    else:
        units, excess = _by_unit(np.repeat(units, data.lengths), added)
    return Balance(
        listed=data.all_log_probs is not None,
        excess=_padded(excess, rows=len(excess)),
        units=units,
        observed=_padded(added.T @ added, rows=_GROUPS),
        expected=_padded(expected, rows=_GROUPS),
    )


def _inverse_probability_terms(actions: np.ndarray, log_probs: np.ndarray) -> np.ndarray:
    """Return 1{a}/p(a) − 1 at each step, for each of the first few actions a."""
    kinds = np.unique(actions)[:_GROUPS]
    # A lower weight keeps the mean at most 0, and this limit keeps its square finite.
    inverse = np.exp(np.minimum(-log_probs, 100))
    return (actions[:, None] == kinds) * inverse[:, None] - 1


def _grouped(chances: np.ndarray) -> np.ndarray:
    """Add up the chances of actions whose numbers are equal modulo `_GROUPS`."""
    if chances.shape[1] <= _GROUPS:
        return chances
    return np.column_stack([chances[:, group::_GROUPS].sum(axis=1) for group in range(_GROUPS)])


def _padded(table: np.ndarray, rows: int) -> np.ndarray:
    return np.pad(table, [(0, rows - len(table)), (0, _GROUPS - table.shape[1])])


def _by_unit(units: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct units, and the sum of each one's rows."""
    distinct, codes = np.unique(units, return_inverse=True)
    return distinct, np.column_stack([np.bincount(codes, column) for column in rows.T])


def p_value(parts: Sequence[Balance | None]) -> float:
    """Return the chance that a sound log with these parts would be as far out of balance."""
    known = [part for part in parts if part is not None]
    if not known:
        return 1.0
    # A few parts may list their probabilities where the rest do not. The larger kind is tested.
    listed = 2 * sum(part.listed for part in known) >= len(known)
    known = [part for part in known if part.listed == listed]
    rows = np.concatenate([part.excess for part in known])
    observed = np.sum([part.observed for part in known], axis=0)
    units = [part.units for part in known if part.units is not None]
    if len(units) == len(known):
        # One draw may have set the action of a whole unit, so the noise is measured across units.
        rows = _by_unit(np.concatenate(units), rows)[1]
        observed = rows.T @ rows
    excess = rows.sum(axis=0)
    if not listed:
        return _one_sided(excess, np.diag(observed))
    expected = np.sum([part.expected for part in known], axis=0)
    # Units and weights can make the expected variance too small, and a rare action the observed.
    return max(_chi_squared(excess, expected), _chi_squared(excess, observed, least=1e-9))


def _chi_squared(
    excess: np.ndarray, covariance: np.ndarray, least: float = _LEAST_VARIANCE
) -> float:
    """Return the p-value of Pearson's test, over the directions with at least that variance."""
    variances, directions = np.linalg.eigh(covariance)
    usable = variances > max(least, 1e-9 * variances.max())
    if not usable.any():
        return 1.0
    statistic = np.sum((excess @ directions[:, usable]) ** 2 / variances[usable])
    return float(chdtrc(usable.sum(), statistic))


def _one_sided(excess: np.ndarray, variances: np.ndarray) -> float:
    """Return the p-value of the action that is most in excess, with Bonferroni's correction."""
    usable = variances > 0
    if not usable.any():
        return 1.0
    largest = np.max(excess[usable] / np.sqrt(variances[usable]))
    return float(min(usable.sum() * ndtr(-largest), 1.0))
