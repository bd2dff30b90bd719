"""The doubly robust estimators, which correct a model of the return by importance sampling.

DR is from Jiang and Li (2016), and WDR from Thomas and Brunskill (2016). Both give an estimate
only. Their terms share a fitted model and have no floor, so no exact bound applies to them.
"""

from collections.abc import Callable

import numpy as np

from safe_rl.bounds.base import BoundMethod
from safe_rl.data.offsets import sums_to_go
from safe_rl.estimators import models
from safe_rl.estimators.base import Estimator
from safe_rl.estimators.samples import Samples
from safe_rl.estimators.trace import Trace, capped
from safe_rl.estimators.weighted import SelfNormalisedSum
from safe_rl.objectives.outcomes import Outcome

# The model predicts once for each action at each step. With more actions than this, it ignores the
# action and sees only the state. The limit is a choice that keeps an estimate quick.
_MAX_MODELLED_ACTIONS = 32


def td_errors(
    rewards: np.ndarray, *, q: np.ndarray, v: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """Return γᵗ·(rₜ + γ·V̂ₜ₊₁ − Q̂ₜ) for each step, from arrays that include their discounts."""
    next_v = np.roll(v, -1)
    next_v[offsets[1:] - 1] = 0
    return rewards + next_v - q


def doubly_robust(trace: Trace, errors: np.ndarray, start_values: np.ndarray) -> float:
    """Return DR, the episodes' mean of V̂₀ + Σₜ wₜ·errorₜ. It is unbiased for any fixed model."""
    return float(start_values.mean() + capped(trace.log_weights) @ errors / len(start_values))


def weighted_doubly_robust(trace: Trace, errors: np.ndarray, start_values: np.ndarray) -> float:
    """Return WDR, which is DR with the weights at each step scaled to a mean of 1."""
    weighted_errors = SelfNormalisedSum(
        trace.log_weights,
        rewards=errors,
        offsets=trace.data.offsets,
        worst=np.zeros(trace.data.spec.horizon),
    )
    return float(start_values.mean() + weighted_errors.estimate())


def cross_fitted_values(trace: Trace, rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each step's Q̂ of the action taken, and V̂, the mean of Q̂ under the candidate.

    The episodes are split in two, and each half gets the predictions of a model of the other.
    """
    data = trace.data
    rewards_to_go = sums_to_go(rewards, data.offsets)
    states = models.StateFeatures.fitted_to(data)(data)
    actions, candidate_probs = _modelled_actions(trace)
    num_actions = candidate_probs.shape[1]
    one_hot = np.eye(num_actions)

    # The log may hold actions that the candidate lacks. They share a last column, whose Q̂ stays 0.
    q_table = np.zeros((len(rewards), num_actions + 1))
    candidate_has_action = actions < num_actions
    first_half = models.in_first_half(data)
    for held_out in (first_half, ~first_half):
        train = ~held_out & candidate_has_action
        inputs = np.hstack([states[train], one_hot[actions[train]]])
        model = models.fit(inputs, rewards_to_go[train])
        for action in range(num_actions):
            action_columns = np.broadcast_to(one_hot[action], (held_out.sum(), num_actions))
            inputs = np.hstack([states[held_out], action_columns])
            q_table[held_out, action] = models.predict(model, inputs)

    q = q_table[np.arange(len(actions)), np.minimum(actions, num_actions)]
    v = (candidate_probs * q_table[:, :-1]).sum(axis=1)
    return q, v


def _modelled_actions(trace: Trace) -> tuple[np.ndarray, np.ndarray]:
    """Return the actions as the model sees them, and the candidate's probability of each one.

    Where the actions cannot be listed or are too many, they all count as one action.
    """
    actions = trace.data.actions
    if actions is not None and actions.ndim == 1 and actions.dtype.kind in "iu":
        log_probs = trace.candidate_log_probs
        if log_probs is not None and log_probs.shape[1] <= _MAX_MODELLED_ACTIONS:
            return actions, np.exp(log_probs)
    steps = len(trace.log_ratios)
    return np.zeros(steps, int), np.ones((steps, 1))


class DoublyRobust(Estimator):
    """A `DoublyRobust` estimator fits a model to the log, and applies the formula of DR or WDR."""

    needs_memory = True
    needs_tables = True

    def __init__(
        self, name: str, formula: Callable[[Trace, np.ndarray, np.ndarray], float]
    ) -> None:
        self.name = name  # type: ignore[misc]
        self._formula = formula

    def samples(self, trace: Trace, outcome: Outcome, max_ratio: float = np.inf) -> Samples:
        raise ValueError(self.objection(None))

    def objection(self, bound: BoundMethod | None) -> str:
        return f"{self.name} gives an estimate only; for a bound with a model, use 'modelled'"

    def _estimate(self, trace: Trace, outcome: Outcome) -> float:
        data = trace.data
        spec = outcome.spec
        rewards = outcome.discounted(data).copy()
        if spec.clip:  # the last reward takes up the difference that clipping makes to the return
            totals = outcome.totals(data)
            rewards[data.offsets[1:] - 1] += totals.clip(spec.low, spec.high) - totals
        if ("model", outcome) not in trace.memo:
            trace.memo["model", outcome] = cross_fitted_values(trace, rewards)
        q, v = trace.memo["model", outcome]
        errors = td_errors(rewards, q=q, v=v, offsets=data.offsets)
        return self._formula(trace, errors, v[data.offsets[:-1]])


DR = DoublyRobust("dr", doubly_robust)
WDR = DoublyRobust("wdr", weighted_doubly_robust)
ESTIMATORS = [DR, WDR]
