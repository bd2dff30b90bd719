"""Estimators with a model of the return: DR and WDR as estimates, and an exact one for bounds.

DR is from Jiang and Li (2016), and WDR from Thomas and Brunskill (2016).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from safe_rl.bounds.base import BoundMethod
from safe_rl.data import labelled
from safe_rl.data.episodes import Episodes
from safe_rl.data.returns import ReturnSpec
from safe_rl.estimators import models
from safe_rl.estimators.base import Estimator
from safe_rl.estimators.budgeted import corrections
from safe_rl.estimators.importance import IS
from safe_rl.estimators.samples import Samples
from safe_rl.estimators.trace import Trace, capped
from safe_rl.estimators.weighted import Weighted
from safe_rl.objectives.outcomes import Outcome

_MOST_ACTIONS = 32  # with more, or with unlisted ones, the model knows the situation alone


def residuals(rewards: np.ndarray, q: np.ndarray, v: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """γᵗ·(rₜ + γ·V̂ₜ₊₁ − Q̂ₜ), from terms that are discounted already."""
    following = np.roll(v, -1)
    following[offsets[1:] - 1] = 0
    return rewards + following - q


def doubly_robust(trace: Trace, errors: np.ndarray, first: np.ndarray) -> float:
    """DR: the mean of V̂₀ + Σₜ wₜ·errorₜ. It is unbiased whatever the model."""
    return float(first.mean() + capped(trace.log_weights) @ errors / len(first))


def weighted_doubly_robust(trace: Trace, errors: np.ndarray, first: np.ndarray) -> float:
    """WDR: the same, with the weights of each step scaled to a mean of 1."""
    nothing = np.zeros(trace.data.spec.horizon)
    return float(
        first.mean() + Weighted(trace.log_weights, errors, trace.data.offsets, nothing).estimate()
    )


def cross_fitted(trace: Trace, rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Q̂ of the action taken, and its mean V̂ under the candidate, from the other half of the log."""
    data = trace.data
    earned = np.cumsum(rewards) - rewards
    totals = np.add.reduceat(rewards, data.offsets[:-1])
    to_come = (earned[data.offsets[:-1]] + totals).repeat(data.lengths) - earned
    inputs, half = models.Situation.of(data)(data), models.halves(data)
    numbered = (
        data.actions is not None and data.actions.ndim == 1 and data.actions.dtype.kind in "iu"
    )
    listed = numbered and trace.listed is not None and trace.listed.shape[1] <= _MOST_ACTIONS
    probs = np.exp(trace.listed) if listed else np.ones((len(rewards), 1))  # type: ignore[arg-type]
    taken, codes = (
        data.actions * listed if listed else np.zeros(len(rewards), int),
        np.eye(probs.shape[1]),
    )
    values, known = np.zeros((len(rewards), len(codes) + 1)), taken < len(codes)
    for side in (half, ~half):
        train = ~side & known
        model = models.fit(np.hstack([inputs[train], codes[taken[train]]]), to_come[train])
        for action, code in enumerate(codes):
            rows = np.hstack([inputs[side], np.broadcast_to(code, (side.sum(), len(code)))])
            values[side, action] = models.predict(model, rows)
    q = values[np.arange(len(taken)), np.minimum(taken, len(codes))]
    return q, (probs * values[:, :-1]).sum(axis=1)


class DoublyRobust(Estimator):
    """An estimate only: its samples share a model, and have no floor."""

    needs_memory = needs_tables = True

    def __init__(self, name: str, mean: Callable[[Trace, np.ndarray, np.ndarray], float]) -> None:
        self.name, self._mean = name, mean  # type: ignore[misc]

    def samples(self, trace: Trace, outcome: Outcome, max_ratio: float = np.inf) -> Samples:
        raise ValueError(self.objection(None))

    def objection(self, bound: BoundMethod | None) -> str:
        return f"{self.name} gives an estimate only; for a bound with a model, use 'modelled'"

    def _estimate(self, trace: Trace, outcome: Outcome) -> float:
        data, spec = trace.data, outcome.spec
        rewards = outcome.discounted(data).copy()
        if spec.clip:
            rewards[data.offsets[1:] - 1] += (totals := outcome.totals(data)).clip(
                spec.low, spec.high
            ) - totals
        if ("model", outcome) not in trace.memo:
            trace.memo["model", outcome] = cross_fitted(trace, rewards)
        q, v = trace.memo["model", outcome]
        return self._mean(trace, residuals(rewards, q, v, data.offsets), v[data.offsets[:-1]])


DR, WDR = DoublyRobust("dr", doubly_robust), DoublyRobust("wdr", weighted_doubly_robust)
ESTIMATORS = [DR, WDR]


@dataclass(frozen=True)
class Centres:
    """Predicts an episode's normalised outcome at each step, from what came before its action."""

    situation: models.Situation
    outcome: Outcome
    halves: tuple[Any, Any]

    def inputs(self, data: Episodes) -> np.ndarray:
        """No action or reward of the step itself is among them."""
        earned = models.so_far(data, self.outcome).round(6)
        return np.column_stack([self.situation(data), np.where(data.steps > 0, earned, 0)])

    def __call__(self, data: Episodes) -> np.ndarray:
        inputs = self.inputs(data)
        return sum(models.predict(model, inputs) for model in self.halves) / 2  # type: ignore[return-value]


_FITTED: dict[Any, tuple[Centres, np.ndarray]] = {}  # the last few: a ladder asks for each rung


def fitted_centres(train: Episodes, outcome: Outcome) -> tuple[Centres, np.ndarray]:
    """The model, and its prediction for each training step by the half that did not see it."""
    targets = outcome.normalised(train).repeat(train.lengths)
    seen = (
        train.identities.tobytes(),
        targets.tobytes(),
        *(labelled.rows_of(train) if train.observations is not None else ()),
    )
    if (found := _FITTED.get(key := (hash(seen), outcome))) is not None:
        return found
    model = Centres(models.Situation.of(train), outcome, (None, None))
    inputs, half, unseen = model.inputs(train), models.halves(train), np.zeros(len(targets))
    first, second = (models.fit(inputs[side], targets[side]) for side in (half, ~half))
    unseen[~half], unseen[half] = (
        models.predict(first, inputs[~half]),
        models.predict(second, inputs[half]),
    )
    if len(_FITTED) >= 8:
        _FITTED.clear()
    _FITTED[key] = found = replace(model, halves=(first, second)), unseen.clip(0, 1)
    return found


@dataclass(frozen=True, eq=False)
class Modelled(Estimator):
    """The budgeted estimator, with a model's prediction at each step in place of one centre.

    Its samples have the mean of IS however wrong the model is, and a floor of 1 − cap.
    """

    cap: float
    model: Callable[[Episodes], np.ndarray]

    name, exact, needs_support = "modelled", True, False
    needs_every_action = needs_tables = True

    def __str__(self) -> str:
        return f"modelled(cap={self.cap:.3g})"

    def samples(self, trace: Trace, outcome: Outcome, max_ratio: float = np.inf) -> Samples:
        centres = np.nan_to_num(self.model(trace.data)).clip(0, 1)
        correction = corrections(trace, np.array([self.cap], dtype=float), centres)[0]
        return self.corrected(IS.samples(trace, outcome), correction)

    def corrected(self, plain: Samples, correction: np.ndarray) -> Samples:
        """The samples, from those of IS and the correction at this cap."""
        return replace(plain, values=plain.values - correction, low=1 - self.cap, high=np.inf)

    def needs_max_ratio(self, bound: BoundMethod, spec: ReturnSpec) -> bool:
        return False

    def to_state(self) -> Any:
        return [self.name, self.cap]
