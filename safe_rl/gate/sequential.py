"""Testing a candidate on episodes of its own, until the test is settled either way."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from safe_rl.bounds.base import BoundMethod
from safe_rl.bounds.betting import BETTING, betting
from safe_rl.data.episodes import Episodes
from safe_rl.estimators.base import Quantity
from safe_rl.estimators.samples import Samples
from safe_rl.gate import diagnosis
from safe_rl.gate.check import LOOKS_WORSE, TOO_LITTLE_EVIDENCE, Check, judge
from safe_rl.gate.decision import Decision
from safe_rl.gate.gate import SafetyGate
from safe_rl.policies import Policy
from safe_rl.results import Bound, Clipping
from safe_rl.returns import ReturnSpec

_GROWTH = 1.03  # of the episodes between looks, at the least


@dataclass(frozen=True)
class Runs:
    """What a sequential test saw, in the env's units.

    Attributes:
        outcomes: Unclipped, by episode, policy and constraint. The candidate comes first, and so
            does the return. They are NaN outside a subgroup.
        limits: At each look, the lower and the upper bound of each constraint.
        sizes: The episodes at each look.
    """

    spec: ReturnSpec
    outcomes: np.ndarray
    limits: np.ndarray
    sizes: np.ndarray

    @property
    def returns(self) -> np.ndarray:
        """A row an episode: the candidate's, then any of the incumbent's."""
        return self.outcomes[..., 0]

    @property
    def looks(self) -> np.ndarray:
        """A row for each: the episodes so far, and the return's lower and upper bound."""
        return np.column_stack([self.sizes, self.limits[:, 0]])


def _outcomes(quantities: Sequence[Quantity], data: Episodes) -> np.ndarray:
    columns = (
        np.where(q.group is None or q.group.members(data), q.outcome.totals(data), np.nan)
        for q in quantities
    )
    return np.column_stack(list(columns))


class SequentialTest:
    """Spends δ as it is made, since a test that is given up has still had its chance to pass.

    Half of δ goes to a betting bound, which holds at every moment. The other half goes to the
    gate's own bound, which is tighter but may be used only once all the episodes have run.

    Args:
        pivots: For each constraint, any that other episodes chose.
    """

    def __init__(
        self, gate: SafetyGate, spec: ReturnSpec, episodes: int, pivots: Sequence[float | None] = ()
    ) -> None:
        self._gate, self._spec, self._episodes = gate, spec, episodes
        gate.normalised_threshold(spec)
        self._demands, own = gate._demands, gate.method.bound
        pairs = zip(self._demands, pivots or [None] * len(self._demands), strict=True)
        self._quantities = [demand.quantity(spec, pivot) for demand, pivot in pairs]
        usable = own.exact and not own.anytime and episodes >= max(own.least_samples, 2)
        self._final: BoundMethod | None = own if usable else None
        self._delta = gate.spend()
        self._each = self._delta / (2 if usable else 1)

    @property
    def measure(self) -> Callable[[Episodes], np.ndarray]:
        """From one policy's episodes to their part of a batch. It can be sent to workers."""
        return functools.partial(_outcomes, self._quantities)

    def _rows(self, outcomes: np.ndarray, at: int) -> np.ndarray:
        """Of one constraint, with a column for each policy that it concerns."""
        rows = outcomes[:, : 1 + self._quantities[at].relative, at]
        return rows[~np.isnan(rows).any(axis=1)]

    def _samples(self, outcomes: np.ndarray, at: int) -> Samples:
        quantity = self._quantities[at]
        x = quantity.outcome.spec.normalise(self._rows(outcomes, at)).clip(0, 1)
        return quantity.of(Samples(x[:, 0], 0.0, 1.0, np.zeros(len(x)), x[:, -1]))

    def _limits(self, outcomes: np.ndarray, at: int) -> list[float]:
        x = self._samples(outcomes, at)
        lower, upper = x.low, 1.0
        if len(x):
            lower += betting(x.values - x.low, self._each)
            upper -= betting(1 - x.values, self._each)
        final = self._final if len(outcomes) == self._episodes else None
        if final and len(x) >= max(final.least_samples, 2):
            lower = max(lower, x.lower(final, self._each, self._gate.method.seed, True))
        return list(map(self._quantities[at].in_user_units, (lower, upper)))

    def run(self, batches: Iterable[np.ndarray]) -> Runs:
        """Take batches of outcomes, in an order fixed beforehand, for as long as is needed."""
        parts, limits, sizes, n = [], [], [0], 0
        floors = np.array([demand.floor for demand in self._demands])
        for batch in batches:
            parts.append(np.atleast_3d(batch))
            if (n := n + len(batch)) < min(_GROWTH * sizes[-1], self._episodes):
                continue
            parts = [np.concatenate(parts)]
            limits.append(np.array([self._limits(parts[0], at) for at in range(len(floors))]))
            sizes.append(n)
            lower, upper = limits[-1].T
            if (lower >= floors).all() or ((upper < floors) & (lower < floors)).any():
                break
        return Runs(self._spec, np.concatenate(parts), np.array(limits), np.array(sizes[1:]))

    def conclude(self, policy: Policy, runs: Runs, notes: tuple[str, ...]) -> Decision:
        """The gate's verdict on what `run` gave."""
        pairs = list(zip(self._demands, self._quantities, strict=True))
        checks = tuple(self._check(runs, at, notes) for at in range(len(pairs)))
        empty = [
            q.group for q, c in zip(self._quantities, checks, strict=True) if not c.bound.episodes
        ]
        return self._gate._conclude(
            policy,
            checks,
            certifies_nothing=all(d.level(q) <= q.least for d, q in pairs),
            remedy="".join(f"The subgroup where {group} is empty." for group in empty[:1]),
        )

    def _check(self, runs: Runs, at: int, notes: tuple[str, ...]) -> Check:
        demand, quantity = self._demands[at], self._quantities[at]
        x, (lower, upper) = self._samples(runs.outcomes, at), runs.limits[-1, at].tolist()
        mean = quantity.in_user_units(x.estimate) if len(x) else lower
        spec, clipping, notes = quantity.outcome.spec, None, (*quantity.outcome.notes, *notes)
        if spec.clip and len(rows := self._rows(runs.outcomes, at)):
            counts, means = (
                (int((rows < spec.low).sum()), int((rows > spec.high).sum())),
                rows.mean(0),
            )
            raw = float(means[0] - means[1:].sum())
            clipping = Clipping(spec.low, spec.high, *counts, spec.automatic, raw)
            notes += (f"What is certified is the return {clipping}.",)
        final = self._final if len(runs.outcomes) == self._episodes else None
        method = f"{BETTING.name} and {final.name}" if final else BETTING.name
        bound = Bound.on_policy(
            lower, mean, len(x), self._delta, x.is_gain, notes, clipping, method
        )
        reason = LOOKS_WORSE if upper < demand.floor else TOO_LITTLE_EVIDENCE
        check = judge(demand, bound, self._spec if at else None, reason)
        if check.reason != TOO_LITTLE_EVIDENCE or mean <= demand.floor:
            return check
        needed = diagnosis.least_size(x, BETTING, demand.level(quantity), self._each, len(x))
        return dataclasses.replace(
            check, episodes_needed=needed and needed * len(runs.outcomes) // len(x)
        )
