"""The budgeted estimator, which truncates the correction to the weights and not the weights."""

from dataclasses import dataclass, replace

import numpy as np

from safe_rl.bounds.base import BoundMethod
from safe_rl.estimators.importance import IS
from safe_rl.estimators.samples import Samples
from safe_rl.estimators.stopped import Corrected
from safe_rl.estimators.trace import Trace, capped
from safe_rl.objectives.outcomes import Outcome

_BLOCK = 1 << 20  # numbers in the tables of the steps that are worked through at a time


def pieces(
    chances: np.ndarray, ratios: np.ndarray, taken: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The lines whose least gives the next reserve: R′ = (minⱼ R·slopeⱼ + w·offsetⱼ)⁺.

    R′ = w·(k − ratio taken)⁺, for the k at which Σ π_b(a)·w·(k − ratio(a))⁺ = R. So its mean is R.
    That sum is the greatest of its partial sums over the j least ratios, each linear in k.
    """
    order = np.argsort(np.where(chances > 0, ratios, np.inf), axis=1)
    chances, ratios = (np.take_along_axis(x, order, axis=1) for x in (chances, ratios))
    mass = np.cumsum(chances, axis=1)
    return mass[:, -1:] / mass, np.cumsum(chances * ratios, axis=1) / mass - taken[:, None]


def corrections(trace: Trace, caps: np.ndarray, centres: np.ndarray | None = None) -> np.ndarray:
    """Each episode's correction, shape (caps, episodes). Its mean is 0, and it is below its cap.

    It is cap − 1 − R, for a reserve R ≥ 0 that starts at cap − 1. Until some action could take the
    weight past the cap, nothing is truncated and R = cap − w.

    Args:
        centres: A factor on each step's part of it, which was known before that step's action.
    """
    data, result = trace.data, np.tile(capped(trace.final_log_weights) - 1, (len(caps), 1))
    first = data.offsets[:-1]
    if trace.log_max_ratios is not None and centres is None:
        first = trace.first_risk(caps.min())
    left = data.offsets[1:] - first
    episodes = np.argsort(-left, kind="stable")[: np.count_nonzero(left > 0)]
    size = np.cumsum(left[episodes]) * trace.width // _BLOCK
    for some in np.split(episodes, np.flatnonzero(np.diff(size)) + 1) if len(episodes) else ():
        result[:, some] = (
            caps[:, None] - 1 - _reserves(trace, caps, first[some], left[some], centres)
        )
    return result


def _reserves(
    trace: Trace, caps: np.ndarray, first: np.ndarray, left: np.ndarray, centres: np.ndarray | None
) -> np.ndarray:
    """At the ends of episodes that have `left` steps from the rows `first`, the longest first."""
    counts = np.searchsorted(-left, -np.arange(left[0]))  # of the episodes that last past each step
    ends = np.cumsum(counts)
    steps = np.repeat(np.arange(len(counts)), counts)
    rows = first[np.arange(ends[-1]) - (ends - counts)[steps]] + steps
    slopes, offsets = pieces(*trace.choices(rows), capped(trace.log_ratios[rows]))
    offsets *= capped(trace.log_weights_at(rows))[:, None]
    offsets *= 1 if centres is None else centres[rows, None]
    slopes, offsets = (np.ascontiguousarray(x.T)[:, None] for x in (slopes, offsets))
    reserve = np.maximum(caps[:, None] - capped(trace.log_weights_at(first)), 0)
    for count, end in zip(counts.tolist(), ends.tolist(), strict=True):
        now, live = slice(end - count, end), reserve[:, :count]
        np.minimum.reduce(live * slopes[..., now] + offsets[..., now], out=live, axis=0)
        np.maximum(live, 0, out=live)
    return reserve


@dataclass(frozen=True)
class Budgeted(Corrected):
    """The budgeted estimator, X = W·G − centre·C. Choose it without the tested episodes.

    C follows W − 1, and is truncated at each step just enough to stay below cap − 1, with a mean of
    0. So X has the mean of IS, and one rare action with a large ratio does not stop an episode.

    Args:
        cap: Above 1. The samples' floor is −centre·(cap − 1).
        centre: A guess at the candidate's return, as a share of the return range.

    Examples:
        >>> import safe_rl as srl
        >>> policy = srl.envs.gridworld_policy(2)
        >>> data = srl.collect("SafeRL/Gridworld-v0", policy, 200, seed=0)
        >>> srl.hcope(policy, data, estimator=srl.estimators.Budgeted(5, 0.9)).estimator
        'budgeted(cap=5, centre=0.9)'
    """

    name, needs_tables = "budgeted", True

    def samples(self, trace: Trace, outcome: Outcome, max_ratio: float = np.inf) -> Samples:
        return self.corrected(IS.samples(trace, outcome), for_caps(trace, [self.cap])[0])

    def corrected(self, plain: Samples, correction: np.ndarray) -> Samples:
        """The samples, from those of IS and the correction at this cap."""
        values, low = plain.values - self.centre * correction, -self.centre * (self.cap - 1)
        return replace(plain, values=values, low=low, high=np.inf)

    def objection(self, bound: BoundMethod) -> str | None:
        if bound.needs_ceiling:
            return "its samples have no ceiling; use gaffke, betting or cut"
        return super().objection(bound)

    def to_state(self) -> dict[str, float | str]:
        return {"name": self.name, "cap": self.cap, "centre": self.centre}


def for_caps(trace: Trace, caps: list[float]) -> list[np.ndarray]:
    """`corrections`, which do not depend on the outcome, and so are kept with the trace."""
    if new := [cap for cap in caps if ("budgeted", cap) not in trace.memo]:
        found = corrections(trace, np.array(new, dtype=float))
        trace.memo.update({("budgeted", cap): row for cap, row in zip(new, found, strict=True)})
    return [trace.memo["budgeted", cap] for cap in caps]
