"""What a log says about one candidate, reduced to a few numbers an episode."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from safe_rl import _checks, _parallel, identity
from safe_rl.bounds import classical, gaffke, methods
from safe_rl.data.behavior import tag
from safe_rl.data.episodes import Episodes, as_episodes, concatenate
from safe_rl.estimators import auto, samples, weighted
from safe_rl.estimators.samples import Estimator, Stopped
from safe_rl.estimators.trace import Candidate, capped, trace
from safe_rl.policies.tabular import probability_table
from safe_rl.returns import ReturnSpec

ESTIMATORS = ("is", "pdis", "npdis", "wis", "wpdis", "cwpdis")
WEIGHTED = ("wis", "cwpdis")
BOUNDS = methods.METHODS | {
    "bea": methods.Method(exact=False, needs_floor=False, needs_identical=True, least_samples=5)
}
_PILOT, _ORDER = 1, 2  # purposes of identity.position, apart from the permanent split
_IMPOSSIBLE = 1e-6  # the chance of refusing a sound log for its mean weight


@dataclass(frozen=True)
class Method:
    """An estimator and a bound that go together. With `relative`, on the gain over the log."""

    estimator: Estimator = "auto"
    bound: str = "gaffke"
    seed: int | None = 0
    max_ratio: float | None = None
    relative: bool = False

    def __post_init__(self) -> None:
        estimator, bound = self.estimator, _checks.choice("bound", self.bound, BOUNDS)
        if not isinstance(estimator, Stopped):
            _checks.choice("estimator", estimator, ("auto", *ESTIMATORS))
        if self.seed is not None:
            _checks.count("seed", self.seed, least=0)
        if self.max_ratio is not None and _checks.finite("max_ratio", self.max_ratio) < 1:
            raise ValueError(f"max_ratio is {self.max_ratio}; the largest ratio is at least 1")
        if estimator == "wpdis":
            reason = "WPDIS is inconsistent, so it bounds nothing; use cwpdis with bca"
        elif estimator in WEIGHTED and bound != "bca":
            reason = (
                "a weighted estimator is biased and has no per-episode samples; use bound='bca'"
            )
        elif estimator == "pdis" and bound in ("cut", "cut+am"):
            reason = "CUT needs samples with a floor near the mean, which PDIS lacks; use npdis"
        elif bound == "bea" and (estimator not in ("auto", "is") or self.relative):
            reason = "BEA clips whole-episode weights; use estimator='is' and a numeric rho_minus"
        else:
            return
        raise ValueError(f"{estimator} cannot go with {bound}: {reason}")


@dataclass(frozen=True)
class Evidence:
    """One row for each episode that is tested, in normalised units.

    Attributes:
        method: With the estimator that "auto" stood for.
        values: The samples; for a weighted estimator, the linearisation of WIS.
        identities: Of every episode used, including any that chose the estimator.
        behaviors: The distinct fingerprints of the logging policies.
        per_decision: For CWPDIS, which needs every step.
    """

    method: Method
    spec: ReturnSpec
    values: np.ndarray
    log_weights: np.ndarray
    returns: np.ndarray
    identities: np.ndarray
    behaviors: np.ndarray
    max_ratio: float
    uncovered: bool
    assumptions: tuple[str, ...]
    in_start_order: bool
    per_decision: weighted.Weighted | None = None

    def in_user_units(self, value: float) -> float:
        """A normalised value or gain as a return or a difference of returns."""
        return float(value * self.spec.span + (0 if self.method.relative else self.spec.low))

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest sample possible."""
        arguments = (self.method.estimator, self.spec, self.max_ratio)
        return samples.floor(*arguments) - self.method.relative, samples.ceiling(*arguments)

    @property
    def weights_fingerprint(self) -> str:
        """Stands for a candidate that is known only by a column of probabilities."""
        rounded = self.log_weights.round(6) + 0.0
        return f"{identity.mix(rounded.view(np.uint64)).sum():016x}"

    @functools.cached_property
    def _weighted(self) -> weighted.Weighted:
        less = self.returns * self.method.relative
        return self.per_decision or weighted.Weighted.whole(self.log_weights, self.returns, less)

    @property
    def estimate(self) -> float:
        """The estimator's own estimate."""
        if self.method.estimator in WEIGHTED:
            return self._weighted.estimate()
        return float(self.values.mean())

    @property
    def weighted_estimate(self) -> float:
        """WIS, which is steadier than the samples' mean."""
        own = self.returns.mean() * self.method.relative
        return weighted.weighted_mean(self.log_weights, self.returns) - own

    @_parallel.one_thread()
    def lower(self, delta: float, size: int | None = None) -> float:
        """The 1−δ lower bound, kept within what is possible; with `size`, a prediction."""
        least = -1.0 if self.method.relative else 0.0
        bound = self._unclipped(delta, size)
        return float(np.clip(bound, least, 1)) if np.isfinite(bound) else least

    def _unclipped(self, delta: float, size: int | None) -> float:
        bound, seed, n = self.method.bound, self.method.seed, len(self.values)
        if self.method.estimator in WEIGHTED:
            return self._weighted.bca(
                delta, weighted.recounts(n, size or n, np.random.default_rng(seed))
            )
        if bound == "bea":
            return classical.bottou(capped(self.log_weights), self.returns, delta)
        needs, values, (low, high) = BOUNDS[bound], self.values, self.limits
        if (needs.needs_floor and low < -1e150) or (needs.needs_ceiling and high > 1e150):
            return -np.inf
        if needs.needs_floor:  # rounding aside, the samples are within their limits already
            values = np.clip(values, low, high if needs.needs_ceiling else np.inf)
        if size is not None:
            return methods.predicted_bound(values, delta, bound, size=size, low=low, seed=seed)
        if bound == "bm" or (bound == "betting" and not self.in_start_order):
            # These two read the samples in order, and a log's own order may follow the outcomes.
            values = values[np.argsort(identity.position(self.identities, _ORDER))]
        limit = high if needs.needs_ceiling else None
        return methods.lower_bound(values, delta, bound, low=low, high=limit, seed=seed)

    def subset(self, index: Any) -> "Evidence":
        """The evidence of some of the tested episodes. CWPDIS becomes WIS."""
        picked = {name: getattr(self, name)[index] for name in ("values", "log_weights", "returns")}
        if len(self.identities) == len(self.values):
            picked["identities"] = self.identities[index]
        return dataclasses.replace(self, per_decision=None, **picked)


@_parallel.one_thread()
def gather(
    candidate: Candidate, data: Any, method: Method, delta: float, n_jobs: int | None = None
) -> Evidence:
    """Score a candidate on `Episodes` or `Shards`, and refuse what would void the bound."""
    if not hasattr(data, "check_identities"):  # Shards, whose module loads pandas
        data = as_episodes(data)
    if isinstance(data, Episodes):
        _check_size(len(data), method)
    cutoff = -1.0
    if method.estimator == "auto":
        estimator, cutoff = _choose(candidate, data, method, delta, n_jobs)
        method = dataclasses.replace(method, estimator=estimator)
    if method.estimator == "cwpdis" and not isinstance(data, Episodes):
        raise ValueError("CWPDIS needs every step in memory; use read_episodes, or estimator='wis'")
    parts = list(data.map(functools.partial(_reduce, candidate, method, cutoff), n_jobs))
    evidence = _merge(parts)
    if not isinstance(data, Episodes):
        data.check_identities(evidence.identities)
    _check(evidence)
    return evidence


def _choose(
    candidate: Candidate, data: Any, method: Method, delta: float, n_jobs: int | None
) -> tuple[Estimator, float]:
    """The estimator for "auto", and the position up to which episodes were spent on choosing it."""
    in_memory = isinstance(data, Episodes)
    first = data if in_memory else data.first()
    by_size = auto.from_size(method.bound, data.spec, len(data) if in_memory else 10**6)
    if method.bound != "gaffke":
        return by_size, -1.0
    if in_memory and not isinstance(candidate, str) and (data.behaviors == tag(candidate)).all():
        return "is", -1.0  # on-policy: the samples are the returns themselves
    if not auto.has_rivals(trace(candidate, first[:1])):
        return by_size, -1.0
    total, pilot = 0, first[:0]
    for size, part in data.map(_earliest, n_jobs):
        total, pilot = total + size, _earliest(concatenate([pilot, part]))[1]
    if total < auto.LEAST_FOR_PILOT:
        return auto.from_size(method.bound, data.spec, total), -1.0
    positions = identity.position(pilot.identities, _PILOT)
    cutoff = np.sort(positions)[min(int(auto.PILOT_SHARE * total), len(pilot)) - 1]
    pilot = pilot[np.argsort(positions)[: np.sum(positions <= cutoff)]]
    return auto.choose(trace(candidate, pilot), delta, total - len(pilot), method.relative), cutoff


def _earliest(data: Episodes) -> tuple[int, Episodes]:
    """The number of episodes, and those first in line for the pilot."""
    if len(data) <= auto.LARGEST_PILOT:
        return len(data), data
    positions = identity.position(data.identities, _PILOT)
    last = np.partition(positions, auto.LARGEST_PILOT - 1)[auto.LARGEST_PILOT - 1]
    return len(data), data[positions <= last]


def _reduce(candidate: Candidate, method: Method, cutoff: float, data: Episodes) -> Evidence:
    estimator, scored = method.estimator, trace(candidate, data)
    if data.prob_decimals is not None and estimator not in ("is", "npdis"):
        raise ValueError(
            f"rounded probabilities are allowed for by is and npdis only, not {estimator}"
        )
    returns, per_decision = samples.normalised_returns(scored), None
    less = returns * method.relative
    if estimator == "cwpdis":
        per_decision = weighted.Weighted.per_decision(scored, less)
    values = returns if estimator in WEIGHTED else samples.samples(scored, estimator) - less
    tested = identity.position(data.identities, _PILOT) > cutoff if cutoff >= 0 else slice(None)
    return Evidence(
        method,
        data.spec,
        values[tested],
        scored.final_log_weights[tested],
        returns[tested],
        data.identities,
        np.unique(data.behaviors),
        _max_ratio(candidate, data, method, scored),
        scored.uncovered,
        data.assumptions,
        data.in_start_order,
        per_decision,
    )


def _max_ratio(candidate: Candidate, data: Episodes, method: Method, scored: Any) -> float:
    """ς of (3.14), if the method needs it. It is never estimated from the episodes."""
    needs = BOUNDS[method.bound]
    negative = method.estimator == "pdis" and needs.needs_floor and data.spec.reward_range[0] < 0
    if isinstance(method.estimator, Stopped) or not (needs.needs_ceiling or negative):
        return np.inf
    ratio, table = method.max_ratio, probability_table(candidate)
    logging = [data.behavior_tables.get(f"{tag:016x}") for tag in np.unique(data.behaviors)]
    if ratio is None and table is not None and all(t is not None for t in logging):
        with np.errstate(divide="ignore", invalid="ignore"):
            ratio = max(1.0, float(np.nanmax(table / np.array(logging))))
    if ratio is None or ratio == np.inf:
        cause = (
            "unknown here" if ratio is None else "infinite, as the logs lack support for an action"
        )
        raise ValueError(
            f"{method.estimator} with {method.bound} needs the largest possible ratio of action "
            f"probabilities, which is {cause}; pass max_ratio=, or use npdis with gaffke"
        )
    seen = scored.log_ratios if scored.log_max_ratios is None else scored.log_max_ratios
    if seen.max() > np.log(ratio) + 1e-9:
        raise ValueError(f"the log shows a ratio above max_ratio={ratio:g}; pass the true largest")
    return ratio


def _merge(parts: list[Evidence]) -> Evidence:
    evidence = parts[0]
    if len(parts) > 1:
        names = ("values", "log_weights", "returns", "identities", "behaviors")
        joined: dict[str, Any] = {n: np.concatenate([getattr(p, n) for p in parts]) for n in names}
        joined["behaviors"] = np.unique(joined["behaviors"])
        evidence = dataclasses.replace(
            evidence,
            **joined,
            max_ratio=max(part.max_ratio for part in parts),
            in_start_order=all(part.in_start_order for part in parts),
            uncovered=any(part.uncovered for part in parts),
            assumptions=tuple(dict.fromkeys(text for part in parts for text in part.assumptions)),
        )
        parts.clear()
    if evidence.method.estimator in WEIGHTED:
        own = evidence.returns * evidence.method.relative
        values = linearised(evidence.log_weights, evidence.returns) - own
        evidence = dataclasses.replace(evidence, values=values)
    return evidence


def linearised(log_weights: np.ndarray, returns: np.ndarray) -> np.ndarray:
    """Per-episode terms whose mean is WIS, and whose spread gives its standard error."""
    weights, centre = (
        weighted.relative_weights(log_weights),
        weighted.weighted_mean(log_weights, returns),
    )
    return centre + weights * (returns - centre) * len(weights) / max(weights.sum(), 1)


def _check_size(n: int, method: Method) -> None:
    least = max(2, BOUNDS[method.bound].least_samples)
    if n < least:
        raise ValueError(
            f"too few episodes: got {n}; collect at least {least}, and usually hundreds"
        )


def _check(evidence: Evidence) -> None:
    method = evidence.method
    _check_size(len(evidence.values), method)
    if BOUNDS[method.bound].needs_identical and len(evidence.behaviors) > 1:
        raise ValueError(
            f"{method.bound} needs a single behaviour policy, and these episodes come from "
            f"{len(evidence.behaviors)}; use gaffke or cut"
        )
    if method.relative and (len(evidence.behaviors) > 1 or evidence.behaviors[0] == 0):
        raise ValueError(
            "rho_minus='incumbent' needs episodes that all come from that one policy; collect them "
            "with it, declare an imported log's with behavior= (--behavior), or pass a number"
        )
    weights = capped(evidence.log_weights)
    suspect = weights.mean() - 3 * weights.std() / np.sqrt(len(weights)) > 1
    if suspect and gaffke.tail_probability(weights, 1 + 1e-4) < _IMPOSSIBLE:
        raise ValueError(
            f"the mean importance weight is {weights.mean():.4g}, provably above 1, so the logged "
            "probabilities are wrong; log them exactly, or pass prob_decimals= if they are rounded"
        )
