"""What the evaluation functions return, in the env's own units."""

from dataclasses import dataclass

import numpy as np

from safe_rl.data.returns import ReturnSpec

# With 95% confidence, an event that n trials never showed has a chance of at most about 3/n.
_RULE_OF_THREE = 3


@dataclass(frozen=True)
class Clipping:
    """A `Clipping` says that a result concerns the clipped return, and what the clipping did.

    Attributes:
        low: The least return that counts.
        high: The greatest return that counts.
        below: How many of the episodes were raised to `low`.
        above: How many were lowered to `high`.
        automatic: Whether `spec="auto"` chose the range.
        unclipped_estimate: The estimate by weighted importance sampling (WIS) without clipping.
        assumed_worst: Under a measured range with no `worst_return`, the return that the result
            takes to be the worst possible. It lies beyond every loss that was seen.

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
    assumed_worst: float | None = None

    @classmethod
    def of(
        cls,
        spec: ReturnSpec,
        *,
        below: int,
        above: int,
        unclipped_estimate: float,
        widened: ReturnSpec | None = None,
    ) -> "Clipping":
        """Describe what clipping to a spec's range did.

        Args:
            spec: The spec whose range the returns were clipped to.
            below: How many episodes were raised.
            above: How many were lowered.
            unclipped_estimate: The estimate on the returns as they were.
            widened: A wider spec on which the bound was also required, if there is one.
        """
        return cls(
            low=spec.low,
            high=spec.high,
            below=below,
            above=above,
            automatic=spec.automatic,
            unclipped_estimate=unclipped_estimate,
            assumed_worst=(widened or spec).low if spec.conditional else None,
        )

    def hides_a_loss(self, threshold: float, relative: bool = False) -> bool:
        """Return whether the estimate misses a threshold once a measured range stops clipping it.

        A range that the user declared hides nothing, since the user chose to clip.

        Args:
            threshold: What the bound has to reach.
            relative: Whether the bound is on a gain, which clipping the incumbent's wins lifts too.
        """
        could_flatter = self.below > 0 or (relative and self.above > 0)
        reaches_unclipped = self.unclipped_estimate >= threshold  # false for NaN, which fails safe
        return self.automatic and could_flatter and not reaches_unclipped

    def note(self, episodes: int) -> str:
        """Say what the clipping means for a result.

        Args:
            episodes: How many episodes were tested.
        """
        shares = f"{self.below / episodes:.1%} and {self.above / episodes:.1%}"
        note = f"What is certified is the return {self} ({shares})."
        if self.automatic:
            note += " The range comes from episodes that were not tested."
        if self.automatic and self.below:
            note += " The bound also had to hold with the losses below it counted in full."
        return note

    def negated(self) -> "Clipping":
        """Return the description of the same clipping, for the negated rewards."""
        return Clipping(
            low=-self.high,
            high=-self.low,
            below=self.above,
            above=self.below,
            automatic=self.automatic,
            unclipped_estimate=-self.unclipped_estimate,
            assumed_worst=None if self.assumed_worst is None else -self.assumed_worst,
        )

    def __str__(self) -> str:
        return (
            f"clipped to [{self.low:.5g}, {self.high:.5g}]: "
            f"{self.below:,} episodes from below, {self.above:,} from above"
        )


@dataclass(frozen=True)
class Bound:
    """A `Bound` is a lower confidence bound on a policy's expected return, with its diagnostics.

    `hcope` returns one, and so does each check of a `Decision`.

    Attributes:
        lower: The bound. If `exact`, it lies below the true value with probability at least 1−δ.
        estimate: The estimator's own estimate. It can be noisy enough to leave the return range.
        weighted_estimate: The estimate by weighted importance sampling (WIS), which is steadier
            but biased.
        exact: False if the error rate may exceed δ, as it may under a measured range.
        delta: The chance that `lower` is too high.
        estimator: The estimator's name; for "auto", that of the one it chose.
        method: The bound's name.
        episodes: How many episodes entered the bound. "auto" may set some others aside, to choose
            the estimator.
        effective_sample_size: How many equally weighted episodes the weighted ones are worth.
        mean_weight: The mean importance weight, which is near 1 when the log covers the policy.
        relative: Whether the bound and the estimates are gains over another policy, and not
            returns.
        notes: What the bound concerns and assumes.
        clipping: If the bound concerns the clipped return, the range and the episodes outside it.
        subject: In the check of a constraint, what the bound concerns in place of the return.
        upper: In the check of a limit from above, the bound. `lower` is then the least possible.
        overlap: With estimated propensities, the share of the candidate's choices that the log had
            at least a 2% chance of making.
        conditional: Whether the bound is exact provided that its `condition` holds.
        units: In a log with a `unit`, how many units the episodes belong to.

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
    conditional: bool = False
    units: int | None = None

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
        """Build a bound from episodes that the candidate ran itself, which need no weights.

        Args:
            lower: The bound.
            mean: The mean of the samples.
            episodes: The number of samples.
            delta: The chance that `lower` is too high.
            relative: Whether the samples are gains over the incumbent.
            notes: What the bound assumes.
            clipping: What was clipped. It decides whether the bound is exact or conditional.
            method: The bound's name.
        """
        conditional = clipping is not None and clipping.assumed_worst is not None
        return cls(
            lower=lower,
            estimate=mean,
            weighted_estimate=mean,
            exact=not conditional,
            delta=delta,
            estimator="on-policy",
            method=method,
            episodes=episodes,
            effective_sample_size=float(episodes),
            mean_weight=1.0,
            relative=relative,
            notes=notes,
            clipping=clipping,
            conditional=conditional,
        )

    @property
    def steady_estimate(self) -> float:
        """The estimate that is printed, which is `weighted_estimate`."""
        return self.weighted_estimate

    @property
    def label(self) -> str:
        """One of "exact", "conditional" and "approximate"."""
        if self.exact:
            return "exact"
        return "conditional" if self.conditional else "approximate"

    @property
    def condition(self) -> str:
        """What a measured range makes the bound assume, in a sentence; empty if nothing."""
        if self.clipping is None or self.clipping.assumed_worst is None:
            return ""
        unseen = _RULE_OF_THREE / max(self.effective_sample_size, _RULE_OF_THREE)
        side = "less" if self.upper is None else "more"
        remedy = "worst_return= (--worst-return)" if self.upper is None else "limits="
        return (
            f"This is conditional on no episode being able to return {side} than "
            f"{self.clipping.assumed_worst:.5g}. None did, but up to about {100 * unseen:.2g}% "
            f"(3/n) still could; {remedy} removes the condition."
        )

    @property
    def claim(self) -> str:
        """The bound and its grounds in words, without any condition."""
        limit = f">= {self.lower:.5g}" if self.upper is None else f"<= {self.upper:.5g}"
        return f"{self._what_is_bounded} {limit} {self.grounds}"

    @property
    def _what_is_bounded(self) -> str:
        if self.subject:
            return f"change in {self.subject}" if self.relative else self.subject
        what = "gain" if self.relative else "return"
        return f"clipped {what}" if self.clipping else what

    def __str__(self) -> str:
        return f"{self.claim}. {self.condition}" if self.condition else self.claim

    @property
    def grounds(self) -> str:
        """The confidence, the label and the evidence, in words."""
        clipped = f"; returns {self.clipping}" if self.clipping else ""
        units = "" if self.units is None else f" of {self.units:,} units"
        return (
            f"with confidence {100 * (1 - self.delta):.6g}% ({self.label}; "
            f"estimate {self.steady_estimate:.5g}, {self.episodes:,} episodes{units}, "
            f"effective {self.effective_sample_size:,.0f}{clipped})"
        )


@dataclass(frozen=True)
class UpperBound:
    """An `UpperBound` is what `hcope_upper` returns: an upper bound on an expected return.

    Attributes:
        upper: The bound. If `exact`, it lies above the true value with probability at least 1−δ.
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
    """A `RiskCurve` is what `risk_curve` returns: the lower bound at each δ (thesis §4.10.4).

    Each point holds by itself. They do not all hold at once.

    Attributes:
        deltas: The values of δ.
        lower: The lower bound at each of those values.
        estimate: The candidate's estimate by weighted importance sampling.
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
