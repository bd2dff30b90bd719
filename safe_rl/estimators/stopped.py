"""The stopped estimator, which subtracts the noise of the importance weights and stays exact.

A weight W has a mean of 1, so centre·(W − 1) can be subtracted from a sample without changing its
mean. That removes much of the noise. But W has no upper limit, so the sample would lose its floor,
which an exact bound needs. This estimator therefore stops the weight before it can exceed a cap.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from safe_rl import _checks
from safe_rl.bounds.base import BoundMethod
from safe_rl.data.returns import ReturnSpec
from safe_rl.estimators.base import Estimator
from safe_rl.estimators.samples import Samples
from safe_rl.estimators.trace import Trace, capped, running_sum
from safe_rl.objectives.outcomes import Outcome


@dataclass(frozen=True)
class StoppedEpisodes:
    """`StoppedEpisodes` describe where a cap stops each episode. Each array has one entry for each.

    Attributes:
        weights: M, the weight at the stop, or the final weight if the episode was not stopped.
        secured: G, the least normalised outcome that was still possible at the stop, or the
            outcome itself if the episode was not stopped.
        is_stopped: Whether the episode was stopped.
        log_weights: The final log-weight, regardless of any stop.
        outcomes: The normalised outcome, regardless of any stop.
    """

    weights: np.ndarray
    secured: np.ndarray
    is_stopped: np.ndarray
    log_weights: np.ndarray
    outcomes: np.ndarray


def stop(
    trace: Trace, outcome: Outcome, cap: float, outcomes: np.ndarray | None = None
) -> StoppedEpisodes:
    """Stop each episode before the first step at which some action could take it past `cap`.

    The rule must not look at the action that was taken, or the stopped weight's mean would not be
    1. A caller that already has the normalised `outcomes` can pass them to save time.
    """
    data = trace.data
    spec = outcome.spec
    if outcomes is None:
        outcomes = outcome.normalised(data)
    if ("stopped", cap) not in trace.memo:
        trace.memo["stopped", cap] = _stopped_weights(trace, cap)
    weights, is_stopped, stop_rows = trace.memo["stopped", cap]

    secured = np.where(is_stopped, 0, outcomes)
    if len(stop_rows) and spec.reward_range is not None:
        # A stopped episode keeps its rewards so far, and gets the worst reward at each later step.
        if ("earned", outcome) not in trace.memo:
            discounted = outcome.discounted(data).copy()
            trace.memo["earned", outcome] = running_sum(discounted, data.offsets)
        earned = trace.memo["earned", outcome]
        steps_taken = stop_rows - data.offsets[:-1][is_stopped]
        worst_total = spec.step_limits[0] * spec.remaining[steps_taken]
        worst_total += np.where(steps_taken > 0, earned[stop_rows - 1], 0)
        worst_outcome = np.fmax(spec.normalise(worst_total), 0)
        secured[is_stopped] = np.minimum(worst_outcome, outcomes[is_stopped])
    return StoppedEpisodes(
        weights=weights,
        secured=secured,
        is_stopped=is_stopped,
        log_weights=trace.final_log_weights,
        outcomes=outcomes,
    )


def _stopped_weights(trace: Trace, cap: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each episode's M, a mask of the stopped episodes, and the rows at which they stop."""
    first_at_risk = trace.first_rows_at_risk(cap)
    is_stopped = first_at_risk < trace.data.offsets[1:]
    stop_rows = first_at_risk[is_stopped]
    log_weights = trace.final_log_weights.copy()
    log_weights[is_stopped] = trace.log_weights_before(stop_rows)
    return np.minimum(capped(log_weights), cap), is_stopped, stop_rows


def fit_stop_chance(trace: Trace) -> Callable[[float], float]:
    """Return a function that estimates the chance that a cap stops an episode of the candidate.

    Such episodes are about `cap` times rarer in the log than under the candidate, so a small log
    seldom holds any. Instead of counting them, this fits a power law to the tail of the episodes'
    peak weights, with Hill's estimator of its exponent.
    """
    log_peaks = np.sort(np.fmax.reduceat(trace.max_log_weights, trace.data.offsets[:-1]))
    log_peaks = log_peaks[np.isfinite(log_peaks)]  # an action that the log lacks is lost at any cap
    # The tail is the largest 2√n peaks. That is a rule of thumb: more add bias, and fewer noise.
    tail_size = min(int(2 * np.sqrt(len(log_peaks))), len(log_peaks) - 1)
    if tail_size < 1:
        return lambda cap: 0.0
    log_tail_start = log_peaks[-tail_size - 1]
    hill_exponent = 1 / max(np.mean(log_peaks[-tail_size:] - log_tail_start), 1e-9)
    # A chance under the candidate is the chance in the log times the weight. That raises the
    # chance at the start of the tail, and lowers the exponent by 1.
    log_chance_at_start = min(np.log(tail_size / len(trace.data)) + log_tail_start, 0)
    exponent = max(hill_exponent - 1, 0)
    return lambda cap: np.exp(log_chance_at_start - exponent * max(np.log(cap) - log_tail_start, 0))


@dataclass(frozen=True)
class CappedControlVariate(Estimator):
    """This is the base of `Stopped` and `Budgeted`, which subtract the noise of the weights.

    Each subtracts `centre` times a term that has a mean of 0 and is at most cap − 1. So the price
    of the lower noise is a floor of −centre·(cap − 1).
    """

    cap: float
    centre: float

    exact = True
    needs_support = False
    needs_every_action = True

    def __post_init__(self) -> None:
        _checks.fraction("centre", self.centre, closed=True)
        if _checks.finite("cap", self.cap) <= 1:
            raise ValueError(f"cap is {self.cap}; pass a number above 1")

    def __str__(self) -> str:
        return f"{self.name}(cap={self.cap:.3g}, centre={self.centre:.3g})"

    def needs_max_ratio(self, bound: BoundMethod, spec: ReturnSpec) -> bool:
        return False


@dataclass(frozen=True)
class Stopped(CappedControlVariate):
    """The stopped estimator gives each episode the sample X = M·G − centre·(M − 1).

    M is the episode's importance weight, stopped before the first step at which some action could
    take it past `cap`. G is the normalised return or, for an episode that was stopped, the least
    that was still possible. M has a mean of 1, so the second term removes noise but no value.

    Choose `cap` and `centre` without looking at the episodes that will be tested.

    Args:
        cap: The largest weight, above 1.
        centre: A guess at the candidate's return, as a share of the return range.

    Examples:
        >>> import safe_rl as srl
        >>> policy = srl.envs.gridworld_policy(2)
        >>> data = srl.collect("SafeRL/Gridworld-v0", policy, 200, seed=0)
        >>> srl.hcope(policy, data, estimator=srl.estimators.Stopped(5, 0.9)).estimator
        'stopped(cap=5, centre=0.9)'
    """

    name = "stopped"

    def samples(self, trace: Trace, outcome: Outcome, max_ratio: float = np.inf) -> Samples:
        return self.centred(stop(trace, outcome, self.cap))

    def centred(self, at: StoppedEpisodes) -> Samples:
        """Return the samples of episodes that have already been stopped at this estimator's cap."""
        return Samples(
            values=at.weights * at.secured - self.centre * (at.weights - 1),
            low=-self.centre * (self.cap - 1),
            high=self.cap * (1 - self.centre) + self.centre,
            log_weights=at.log_weights,
            outcomes=at.outcomes,
        )

    def to_state(self) -> dict[str, float]:
        return {"cap": self.cap, "centre": self.centre}
