"""Testing a candidate on episodes of its own, until the test is settled either way."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from safe_rl.bounds.base import BoundMethod
from safe_rl.bounds.betting import BETTING, betting
from safe_rl.estimators.samples import Samples
from safe_rl.gate import diagnosis
from safe_rl.gate.decision import LOOKS_WORSE, TOO_LITTLE_EVIDENCE, Decision
from safe_rl.gate.gate import SafetyGate
from safe_rl.policies import Policy
from safe_rl.results import Bound, Clipping
from safe_rl.returns import ReturnSpec

_GROWTH = 1.03  # of the episodes between looks, at the least


@dataclass(frozen=True)
class Runs:
    """What a sequential test saw, in the env's units.

    Attributes:
        returns: Unclipped, a row an episode: the candidate's, then any of the incumbent's.
        looks: A row for each: the episodes so far, the lower bound and the upper.
    """

    spec: ReturnSpec
    returns: np.ndarray
    looks: np.ndarray


class SequentialTest:
    """Spends δ as it is made, since a test that is given up has still had its chance to pass.

    Half of δ goes to a betting bound, which holds at every moment. The other half goes to the
    gate's own bound, which is tighter but may be used only once all the episodes have run.
    """

    def __init__(self, gate: SafetyGate, spec: ReturnSpec, episodes: int) -> None:
        self._gate, self._spec, self._episodes = gate, spec, episodes
        self._quantity = gate.constraints[0].quantity(spec)
        self._level, own = gate.normalised_threshold(spec), gate.method.bound
        usable = own.exact and not own.anytime and episodes >= max(own.least_samples, 2)
        self._final: BoundMethod | None = own if usable else None
        self._delta = gate.spend()
        self._each = self._delta / (2 if usable else 1)

    def _samples(self, returns: np.ndarray) -> Samples:
        raw = self._spec.normalise(returns)
        x = raw.clip(0, 1)
        return self._quantity.of(Samples(x[:, 0], 0.0, 1.0, np.zeros(len(x)), x[:, -1]))

    def run(self, batches: Iterable[np.ndarray]) -> Runs:
        """Take batches of returns, in an order fixed beforehand, for as long as is needed."""
        parts, looks, n, due = [], [], 0, 0.0
        for batch in batches:
            parts.append(batch)
            if (n := n + len(batch)) < min(due, self._episodes):
                continue
            parts, due = [np.concatenate(parts)], _GROWTH * n
            x = self._samples(parts[0])
            lower = x.low + betting(x.values - x.low, self._each)
            upper = 1 - betting(1 - x.values, self._each)
            if n == self._episodes and self._final:
                lower = max(lower, x.lower(self._final, self._each, self._gate.method.seed, True))
            looks.append([n, *map(self._quantity.in_user_units, (lower, upper))])
            if not looks[-1][1] < self._gate.threshold <= looks[-1][2]:
                break
        return Runs(self._spec, np.concatenate(parts), np.array(looks))

    def conclude(self, policy: Policy, runs: Runs, notes: tuple[str, ...]) -> Decision:
        """The gate's verdict on what `run` gave."""
        x, (_, lower, upper), spec = self._samples(runs.returns), runs.looks[-1], self._spec
        mean, clipping = self._quantity.in_user_units(x.estimate), None
        notes = (f"The return sums {spec.described}.", *notes)
        if spec.clip:
            counts = int((runs.returns < spec.low).sum()), int((runs.returns > spec.high).sum())
            means = runs.returns.mean(axis=0)
            raw = float(means[0] - means[1:].sum())
            clipping = Clipping(spec.low, spec.high, *counts, spec.automatic, raw)
            notes += (f"What is certified is the return {clipping}.",)
        final = self._final if len(x) == self._episodes else None
        bound = Bound.on_policy(
            float(lower),
            mean,
            len(x),
            self._delta,
            x.is_gain,
            notes,
            clipping,
            method=f"{BETTING.name} and {final.name}" if final else BETTING.name,
        )
        worse, needed = upper < self._gate.threshold, None
        if not worse and lower < self._gate.threshold < mean:
            needed = diagnosis.least_size(x, BETTING, self._level, self._each, len(x))
        return self._gate._conclude(
            policy,
            bound,
            LOOKS_WORSE if worse else TOO_LITTLE_EVIDENCE,
            episodes_needed=needed,
            certifies_nothing=self._level <= self._quantity.least,
        )
