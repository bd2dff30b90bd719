"""What the evaluation functions return, in the env's own units."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Clipping:
    """Says that a result concerns the clipped return, and what the clipping did.

    Attributes:
        low: The least return that counts.
        high: The greatest.
        below: How many of the episodes were raised to `low`.
        above: How many were lowered to `high`.
        automatic: Whether `spec="auto"` chose the range.
        unclipped_estimate: The WIS estimate on the returns as they were.

    Examples:
        >>> import safe_rl as srl
        >>> policy = srl.baseline_policy("CartPole-v1")
        >>> spec = srl.ReturnSpec(500, return_range=(0, 8), clip=True)
        >>> data = srl.collect("CartPole-v1", policy, 30, seed=0, spec=spec)
        >>> print(srl.hcope(policy, data).clipping)
        clipped to [0, 8]: 0 episodes from below, 30 from above
    """

    low: float
    high: float
    below: int
    above: int
    automatic: bool
    unclipped_estimate: float

    def hides_a_loss(self, threshold: float, relative: bool = False) -> bool:
        """Whether a range that the user did not choose is what lifts the estimate to a threshold.

        Args:
            threshold: What the bound has to reach.
            relative: Whether it concerns a gain, which cutting the incumbent's wins lifts too.
        """
        cut = self.below > 0 or (relative and self.above > 0)
        return self.automatic and cut and not self.unclipped_estimate >= threshold

    def negated(self) -> "Clipping":
        """The same for the negated rewards."""
        ends = (-self.high, -self.low, self.above, self.below)
        return Clipping(*ends, self.automatic, -self.unclipped_estimate)

    def __str__(self) -> str:
        return (
            f"clipped to [{self.low:.5g}, {self.high:.5g}]: "
            f"{self.below:,} episodes from below, {self.above:,} from above"
        )


@dataclass(frozen=True)
class Bound:
    """A lower confidence bound on a policy's expected return, from `hcope` or a `Decision`.

    Attributes:
        lower: Below the true value with probability 1−δ, if `exact`.
        estimate: The estimator's own estimate. It can be noisy enough to leave the return range.
        weighted_estimate: The WIS estimate, which is steadier but biased.
        exact: False if the error rate may exceed δ.
        delta: The chance that `lower` is too high.
        estimator: The estimator's name; for "auto", that of the one it chose.
        method: The bound's name.
        episodes: How many entered the bound. "auto" may set some aside to choose the estimator.
        effective_sample_size: How many episodes the weights are worth.
        mean_weight: Near 1 when the log covers the policy.
        relative: Whether the three figures are gains over the logging policy, not returns.
        notes: What the bound concerns and assumes.
        clipping: If it concerns the clipped return, the range and the episodes outside it.
        subject: In the check of a constraint, what it concerns in place of the return.
        upper: In the check of a limit from above, the bound. `lower` is then the least possible.
        overlap: With estimated propensities, the share of the candidate's choices that the log had
            at least a 2% chance of making.

    Examples:
        >>> import safe_rl as srl
        >>> policy = srl.baseline_policy("CartPole-v1")
        >>> bound = srl.hcope(policy, srl.collect("CartPole-v1", policy, 100, seed=0))
        >>> bound.exact, bound.episodes, bound.lower < bound.steady_estimate
        (True, 100, True)
    """

    lower: float
    estimate: float
    weighted_estimate: float
    exact: bool
    delta: float
    estimator: str
    method: str
    episodes: int
    effective_sample_size: float
    mean_weight: float
    relative: bool = False
    notes: tuple[str, ...] = ()
    clipping: Clipping | None = None
    subject: str = ""
    upper: float | None = None
    overlap: float | None = None

    @classmethod
    def on_policy(
        cls,
        lower: float,
        mean: float,
        episodes: int,
        delta: float,
        relative: bool,
        notes: tuple[str, ...],
        clipping: Clipping | None,
        method: str = "betting",
    ) -> "Bound":
        """An exact bound from episodes that the candidate ran itself, and so need no weights.

        Args:
            lower: The bound.
            mean: Of the samples.
            episodes: Their number.
            delta: The chance that `lower` is too high.
            relative: Whether they are gains.
            notes: What it assumes.
            clipping: What was clipped.
            method: The bound's name.
        """
        how = ("on-policy", method, episodes, float(episodes), 1.0)
        return cls(lower, mean, mean, True, delta, *how, relative, notes, clipping)

    @property
    def steady_estimate(self) -> float:
        """The estimate that is printed: `weighted_estimate`, moved within the bound if need be."""
        return min(
            max(self.weighted_estimate, self.lower), np.inf if self.upper is None else self.upper
        )

    def __str__(self) -> str:
        what = "clipped " * bool(self.clipping) + ("gain" if self.relative else "return")
        what = "change in " * self.relative + self.subject if self.subject else what
        claim = f">= {self.lower:.5g}" if self.upper is None else f"<= {self.upper:.5g}"
        return f"{what} {claim} {self._grounds}"

    @property
    def _grounds(self) -> str:
        clipped = f"; returns {self.clipping}" if self.clipping else ""
        return (
            "with confidence "
            f"{100 * (1 - self.delta):.6g}% ({'exact' if self.exact else 'approximate'}; "
            f"estimate {self.steady_estimate:.5g}, {self.episodes:,} episodes, "
            f"effective {self.effective_sample_size:,.0f}{clipped})"
        )


@dataclass(frozen=True)
class UpperBound:
    """An upper confidence bound on a policy's expected return, from `hcope_upper`.

    Attributes:
        upper: Above the true value with probability 1−δ, if `exact`.
        estimate: The estimator's own estimate.
        exact: False if the error rate may exceed δ.
        delta: The chance that `upper` is too low.
        clipping: As in `Bound`.

    Examples:
        >>> import safe_rl as srl
        >>> policy = srl.baseline_policy("CartPole-v1")
        >>> bound = srl.hcope_upper(policy, srl.collect("CartPole-v1", policy, 100, seed=0))
        >>> bound.estimate < bound.upper
        True
    """

    upper: float
    estimate: float
    exact: bool
    delta: float
    clipping: Clipping | None = None


@dataclass(frozen=True)
class RiskCurve:
    """The bound at each δ (§4.10.4), from `risk_curve`. Each point holds alone, not all at once.

    Attributes:
        deltas: The values of δ.
        lower: The lower bound at each.
        estimate: The candidate's WIS estimate.
        behavior_estimate: The mean return in the log.
        exact: False if a point's error rate may exceed its δ.
        clipping: As in `Bound`.

    Examples:
        >>> import safe_rl as srl
        >>> policy = srl.baseline_policy("CartPole-v1")
        >>> curve = srl.risk_curve(policy, srl.collect("CartPole-v1", policy, 100, seed=0))
        >>> curve.deltas.shape == curve.lower.shape
        True
    """

    deltas: np.ndarray
    lower: np.ndarray
    estimate: float
    behavior_estimate: float
    exact: bool
    clipping: Clipping | None = None
