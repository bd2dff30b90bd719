"""The paired estimator of a candidate's gain over another policy, for episodes of one step.

Write w and v for the two policies' weights, G for the normalised outcome, and D(a) for the
candidate's probability of action a less the comparator's. Two samples have a mean of at most the
gain, with an action that the log never takes counted as worst for the candidate:

    plain:    (w − v)⁺·G + (v − w)⁺·(1 − G) − d,   where d = Σₐ D(a)⁻,
    centred:  (w − v)·(G − b) + b·Σ_logged D(a) − Σ_not logged D(a)⁻,   for any b.

The first is at least −1. The second is far less noisy when b is near G, but it can be lower. Each
row takes as much of the second as a floor that was fixed beforehand allows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from safe_rl import _checks
from safe_rl.bounds.base import BoundMethod
from safe_rl.data.episodes import Episodes
from safe_rl.data.returns import ReturnSpec
from safe_rl.estimators.base import Estimator
from safe_rl.estimators.design import Design
from safe_rl.estimators.paired_tables import PairedTables
from safe_rl.estimators.samples import Samples
from safe_rl.estimators.trace import Trace, capped
from safe_rl.objectives.outcomes import Outcome

_REFUSAL_LEVEL = 1e-6  # the share of sound logs that `check_adds_up` refuses, at most


@dataclass(frozen=True)
class Form:
    """A `Form` is one way to turn each row into a sample.

    Attributes:
        values: The samples.
        lowest: The least sample that each row could have given, whatever its action and outcome.
            It is −inf for a row in which the form is not valid.
    """

    values: np.ndarray
    lowest: np.ndarray


@dataclass(frozen=True, eq=False)
class Paired(Estimator):
    """The paired estimator compares a candidate with another policy, on episodes of one step.

    Rows on which the two act alike add no noise. `estimator="auto"` tunes it on a few episodes.
    Give it yourself with `bound="betting"`, for which none can be set aside.

    Args:
        centre: A guess at the outcome, as a share of its range. It may be a function that gives
            one for each row. Choose it without looking at the episodes that will be tested.
        floor: The least sample possible, at most −1. With k equally likely actions, no row needs
            a lower one than −k.

    Examples:
        >>> import safe_rl as srl
        >>> data = srl.Episodes.from_steps(
        ...     obs=[0] * 60,
        ...     action=[0, 1] * 30,
        ...     reward=[0, 1] * 30,
        ...     action_prob=0.5,
        ...     spec=srl.ReturnSpec(1, (0, 1)),
        ... )
        >>> old, new = (srl.RulePolicy.always(action, [0, 1]) for action in (0, 1))
        >>> gate = srl.SafetyGate(old, bound="betting", estimator=srl.estimators.Paired(0.5, -1))
        >>> gate.test(new, data).passed
        True
    """

    centre: float | Callable[[Episodes], np.ndarray]
    floor: float

    name = "paired"
    exact = True
    needs_support = False
    takes_rounded = True  # it then uses only the plain form, which never falls as a weight rises
    needs_tables = True

    def __post_init__(self) -> None:
        if not callable(self.centre):
            _checks.fraction("centre", self.centre, closed=True)
        if _checks.finite("floor", self.floor) > -1:
            raise ValueError(f"floor is {self.floor!r}; pass a number of at most -1")

    def __str__(self) -> str:
        centre = "a model" if callable(self.centre) else f"{self.centre:.3g}"
        return f"paired(centre={centre}, floor={self.floor:.3g})"

    def check_applies(self, spec: ReturnSpec) -> None:
        if spec.horizon > 1:
            raise ValueError(f"{self} is for episodes of one step; use estimator='auto'")

    def samples(self, trace: Trace, outcome: Outcome, max_ratio: float = np.inf) -> Samples:
        raise ValueError(f"{self} needs a policy or a Column as rho_minus; use estimator='auto'")

    def gain_samples(self, candidate: Trace, comparator: Trace, outcome: Outcome) -> Samples:
        centres = self.centre(candidate.data) if callable(self.centre) else self.centre
        return PairedRows(candidate, comparator, outcome).samples(centres, self.floor)

    def needs_max_ratio(self, bound: BoundMethod, spec: ReturnSpec) -> bool:
        return False

    def to_state(self) -> dict[str, Any]:
        centre = "model" if callable(self.centre) else float(self.centre)
        return {"name": self.name, "centre": centre, "floor": float(self.floor)}


class PairedRows:
    """`PairedRows` holds two policies' scores on the same one-step episodes.

    Attributes:
        tables: What was known before each action.
        outcomes: Each row's G.
        differences: Each row's w − v.
    """

    def __init__(self, candidate: Trace, comparator: Trace, outcome: Outcome) -> None:
        self._candidate = candidate
        self._comparator = comparator
        self.tables = PairedTables.of(candidate, comparator)
        self.outcomes = outcome.normalised(candidate.data)
        self._w = capped(candidate.final_log_weights)
        self._v = capped(comparator.final_log_weights)
        self.differences = self._w - self._v

    def samples(self, centres: np.ndarray | float, floor: float) -> Samples:
        """Return the samples for a centre b, or one for each row, and a floor of at most −1."""
        plain = self._plain()
        centred = self.centred(centres)
        return Samples(
            values=plain.values if centred is None else mixed(plain, centred, floor),
            low=-1.0 if centred is None else floor,
            high=np.inf,
            log_weights=self._candidate.final_log_weights,
            outcomes=self.outcomes,
            is_gain=True,
            comparator_log_weights=self._comparator.final_log_weights,
            comparator_outcomes=self.outcomes,
        )

    def _plain(self) -> Form:
        """Return the plain form. Without both tables, 1 − min(w, v) estimates d from above."""
        tables = self.tables
        gains = np.maximum(self.differences, 0) * self.outcomes
        gains += np.maximum(-self.differences, 0) * (1 - self.outcomes)
        if tables.candidate is None or tables.comparator is None:
            return Form(gains + np.minimum(self._w, self._v) - 1, np.full(len(gains), -1.0))
        variation = np.maximum(tables.comparator - tables.candidate, 0).sum(axis=1)
        return Form(gains - variation, lowest=-variation)

    def centred(self, centres: np.ndarray | float) -> Form | None:
        """Return the centred form, or None if the log does not say enough for it."""
        tables = self.tables
        if not tables.allows_centring:
            return None
        assert tables.logger is not None
        b = np.nan_to_num(np.broadcast_to(centres, self.outcomes.shape)).clip(0, 1)
        is_logged = tables.logger > 0
        inverse = np.divide(1, tables.logger, out=np.zeros_like(tables.logger), where=is_logged)

        # Where a policy's probability of an action is unknown, it lies between 0 and 1.
        least_own, most_own = _between(tables.candidate)
        least_other, most_other = _between(tables.comparator)
        highest_ratio = ((most_own - least_other) * inverse).max(axis=1)
        lowest_ratio = ((least_own - most_other) * inverse).min(axis=1)
        largest_drop = np.maximum(highest_ratio * b, -lowest_ratio * (1 - b))

        own_cover = _cover(tables, tables.candidate)
        other_cover = _cover(tables, tables.comparator)
        unlogged_loss = (np.maximum(least_other - least_own, 0) * ~is_logged).sum(axis=1)
        offset = b * (own_cover - other_cover) - unlogged_loss
        is_valid = ~np.isnan(offset)
        offset[~is_valid] = 0
        return Form(
            values=self.differences * (self.outcomes - b) + offset,
            lowest=np.where(is_valid, offset - largest_drop, -np.inf),
        )


def _cover(tables: PairedTables, table: np.ndarray | None) -> np.ndarray:
    """Return a policy's chance of an action that the log takes too, or NaN where it is unknown."""
    assert tables.logger is not None
    is_logged = tables.logger > 0
    if table is not None:
        return np.asarray((table * is_logged).sum(axis=1))
    return np.where(is_logged[:, tables.is_declared].all(axis=1), 1.0, np.nan)


def _between(table: np.ndarray | None) -> tuple[np.ndarray | float, np.ndarray | float]:
    """Return the least and the greatest that a policy's probabilities can be."""
    return (0.0, 1.0) if table is None else (table, table)


def mixed(plain: Form, centred: Form, floor: float) -> np.ndarray:
    """Return λ·centred + (1 − λ)·plain, with each row's λ as large as the floor allows.

    λ depends on neither the row's action nor its outcome, so the mean stays at most the gain.
    """
    shares = np.ones(len(plain.values))
    is_too_low = centred.lowest < floor
    room = np.maximum(plain.lowest[is_too_low] - floor, 0)
    shares[is_too_low] = room / (room + floor - centred.lowest[is_too_low])
    return np.asarray(plain.values + shares * (centred.values - plain.values))


def shortfalls(candidate: Trace, comparator: Trace) -> np.ndarray:
    """Return sums that show whether each policy's weights average 1, where that is taken on trust.

    Each policy has three, which add up over the parts of a log: of 1 − w, of a bound on the
    variance of that, and of the rows. A row counts by its sampling weight.
    """
    tables = PairedTables.of(candidate, comparator)
    sums = np.zeros((2, 3))
    if tables.logger is None or not tables.allows_centring:
        return sums
    design = Design.of(candidate.data)
    shares = design.shares(len(candidate.data))
    # A unit's rows may all have one action, so together they may vary as one row of their weight.
    spreads = shares**2 if design.units is None else shares
    largest_weights = 1 / np.where(tables.logger > 0, tables.logger, 1).min(axis=1)
    sides = ((tables.candidate, candidate), (tables.comparator, comparator))
    for side, (table, scored) in enumerate(sides):
        if table is None:
            is_trusted = _cover(tables, None) == 1
            misses = shares * (1 - capped(scored.final_log_weights))
            sums[side] = np.array([misses, spreads * largest_weights, shares]) @ is_trusted
    return sums


def check_adds_up(sums: np.ndarray) -> None:
    """Refuse a column whose weights plainly average below 1, given a whole log's `shortfalls`.

    Weights are never negative, so their sum falls t short with a chance of at most
    exp(−t²/(2·Σ E[w²])) (Maurer, 2003). Each E[w²] is at most the row's largest possible weight.
    """
    for shortfall, variance, rows in sums:
        if shortfall > np.sqrt(-2 * np.log(_REFUSAL_LEVEL) * variance):
            raise ValueError(
                "a column's probabilities of the declared actions add up to about "
                f"{1 - shortfall / rows:.3g}, and must sum to 1; fix the column, or add the action "
                "that is missing to action_labels"
            )
