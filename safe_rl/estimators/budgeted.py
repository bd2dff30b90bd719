"""The budgeted estimator, which subtracts the noise of the weights without changing the weights.

It subtracts a *correction* C, which follows W − 1 for an episode's weight W as closely as it can
while keeping a mean of 0 and staying at most cap − 1. The room that is left, R = cap − 1 − C, is
the *reserve*. The reserve starts at cap − 1. At a step that is entered with weight w, it becomes

    R′ = w·(k − the ratio of the action taken)⁺,   where k solves Σₐ π_b(a)·w·(k − ratio(a))⁺ = R.

So R′ is never negative, and its mean is R. Until some action could take the weight past the cap,
this gives R = cap − w, and C is exactly w − 1.
"""

from dataclasses import dataclass, replace

import numpy as np

from safe_rl.bounds.base import BoundMethod
from safe_rl.estimators.importance import IS
from safe_rl.estimators.samples import Samples
from safe_rl.estimators.stopped import CappedControlVariate
from safe_rl.estimators.trace import Trace, capped
from safe_rl.objectives.outcomes import Outcome

_BLOCK = 1 << 20  # about how many (step, action) pairs are in memory at once


@dataclass(frozen=True)
class Budgeted(CappedControlVariate):
    """The budgeted estimator gives each episode the sample X = W·G − centre·C.

    W is the episode's importance weight and G its normalised return. The correction C follows
    W − 1, but is truncated at each step just enough to stay below cap − 1 with a mean of 0. So X
    has the mean of plain importance sampling. Unlike with `Stopped`, one rare action with a large
    ratio does not cost the rest of an episode.

    Choose `cap` and `centre` without looking at the episodes that will be tested.

    Args:
        cap: A number above 1. The least sample possible is −centre·(cap − 1).
        centre: A guess at the candidate's return, as a share of the return range.

    Examples:
        >>> import safe_rl as srl
        >>> policy = srl.envs.gridworld_policy(2)
        >>> data = srl.collect("SafeRL/Gridworld-v0", policy, 200, seed=0)
        >>> srl.hcope(policy, data, estimator=srl.estimators.Budgeted(5, 0.9)).estimator
        'budgeted(cap=5, centre=0.9)'
    """

    name = "budgeted"
    needs_tables = True

    def samples(self, trace: Trace, outcome: Outcome, max_ratio: float = np.inf) -> Samples:
        plain = IS.samples(trace, outcome)
        return self.corrected(plain, cached_corrections(trace, [self.cap])[0])

    def corrected(self, plain: Samples, correction: np.ndarray) -> Samples:
        """Return this estimator's samples, given those of IS and the corrections for its cap."""
        return replace(
            plain,
            values=plain.values - self.centre * correction,
            low=-self.centre * (self.cap - 1),
            high=np.inf,
        )

    def objection(self, bound: BoundMethod) -> str | None:
        if bound.needs_ceiling:
            return "its samples have no ceiling; use gaffke, betting or cut"
        return super().objection(bound)

    def to_state(self) -> dict[str, float | str]:
        return {"name": self.name, "cap": self.cap, "centre": self.centre}


def cached_corrections(trace: Trace, caps: list[float]) -> list[np.ndarray]:
    """Return the `corrections` for each cap. They serve every outcome, so the trace keeps them."""
    new_caps = [cap for cap in caps if ("budgeted", cap) not in trace.memo]
    if new_caps:
        rows = corrections(trace, np.array(new_caps, dtype=float))
        for cap, row in zip(new_caps, rows, strict=True):
            trace.memo["budgeted", cap] = row
    return [trace.memo["budgeted", cap] for cap in caps]


def corrections(trace: Trace, caps: np.ndarray, centres: np.ndarray | None = None) -> np.ndarray:
    """Return the correction C for each cap and each episode, in the shape (caps, episodes).

    Args:
        trace: The candidate's weights. It must have its `tables`.
        caps: The caps.
        centres: For each step, a factor in [0, 1] on that step's part of the correction. It must
            have been known before the step's action. By default every factor is 1.
    """
    offsets = trace.data.offsets
    result = np.tile(capped(trace.final_log_weights) - 1, (len(caps), 1))  # if nothing is truncated
    if trace.log_max_ratios is not None and centres is None:
        first_rows = trace.first_rows_at_risk(caps.min())  # up to here, R is simply cap − w
    else:
        first_rows = offsets[:-1]
    steps_left = offsets[1:] - first_rows
    longest_first = np.argsort(-steps_left, kind="stable")
    episodes = longest_first[: np.count_nonzero(steps_left > 0)]
    block_numbers = np.cumsum(steps_left[episodes]) * trace.num_alternatives // _BLOCK
    if len(episodes) == 0:
        return result
    for block in np.split(episodes, np.flatnonzero(np.diff(block_numbers)) + 1):
        reserves = _final_reserves(
            trace, caps, first_rows=first_rows[block], steps_left=steps_left[block], centres=centres
        )
        result[:, block] = caps[:, None] - 1 - reserves
    return result


def _final_reserves(
    trace: Trace,
    caps: np.ndarray,
    *,
    first_rows: np.ndarray,
    steps_left: np.ndarray,
    centres: np.ndarray | None,
) -> np.ndarray:
    """Return the reserves at the ends of some episodes, in the shape (caps, episodes).

    Each episode is followed from its entry of `first_rows`, for its entry of `steps_left`. The
    episodes must be sorted with the most steps first. Those that are still running at any step
    are then a prefix, and all of them can be advanced at once.
    """
    # List the rows by step: the first row of every episode, then every second row, and so on.
    running_counts = np.searchsorted(-steps_left, -np.arange(steps_left[0]))
    step_ends = np.cumsum(running_counts)
    step_of_row = np.repeat(np.arange(len(running_counts)), running_counts)
    episode_of_row = np.arange(step_ends[-1]) - (step_ends - running_counts)[step_of_row]
    rows = first_rows[episode_of_row] + step_of_row

    chances, ratios = trace.alternatives(rows)
    slopes, intercepts = _reserve_lines(chances, ratios, taken=capped(trace.log_ratios[rows]))
    intercepts *= capped(trace.log_weights_before(rows))[:, None]
    if centres is not None:
        intercepts *= centres[rows, None]
    # The shape (lines, 1, rows) broadcasts against the reserves' (caps, episodes).
    slopes = np.ascontiguousarray(slopes.T)[:, None]
    intercepts = np.ascontiguousarray(intercepts.T)[:, None]

    reserves = np.maximum(caps[:, None] - capped(trace.log_weights_before(first_rows)), 0)
    for count, end in zip(running_counts.tolist(), step_ends.tolist(), strict=True):
        step = slice(end - count, end)
        running = reserves[:, :count]  # a view, which the next two lines update in place
        np.minimum.reduce(running * slopes[..., step] + intercepts[..., step], out=running, axis=0)
        np.maximum(running, 0, out=running)
    return reserves


def _reserve_lines(
    chances: np.ndarray, ratios: np.ndarray, *, taken: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the slopes and intercepts for which R′ = (minⱼ R·slopeⱼ + w·interceptⱼ)⁺.

    This solves the module's equation for k without a search. The sum Σₐ π_b(a)·w·(k − ratio(a))⁺
    is the greatest of its partial sums over the j smallest ratios, and each of those is linear in
    k. So k is the least of the solutions of those linear equations.

    Args:
        chances: The behaviour policy's chance of each action, shape (rows, actions).
        ratios: The ratio of each action, in the same shape.
        taken: The ratio of the action that was taken, shape (rows,).
    """
    order = np.argsort(np.where(chances > 0, ratios, np.inf), axis=1)
    chances = np.take_along_axis(chances, order, axis=1)
    ratios = np.take_along_axis(ratios, order, axis=1)
    partial_chance = np.cumsum(chances, axis=1)
    slopes = partial_chance[:, -1:] / partial_chance
    intercepts = np.cumsum(chances * ratios, axis=1) / partial_chance - taken[:, None]
    return slopes, intercepts
