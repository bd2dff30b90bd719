"""One validated entrance to every bound (thesis Algorithm 4.7)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq
from scipy.special import expit

from safe_rl import _checks
from safe_rl.bounds import bca, betting, classical, cut, gaffke


@dataclass(frozen=True)
class Method:
    """What a bound promises and what it needs."""

    exact: bool = True
    needs_floor: bool = True
    needs_ceiling: bool = False
    needs_identical: bool = False
    least_samples: int = 2


METHODS = {
    "gaffke": Method(least_samples=1),
    "betting": Method(least_samples=1),
    "cut": Method(),
    "cut+am": Method(needs_identical=True),
    "ch": Method(needs_ceiling=True, least_samples=1),
    "mpeb": Method(needs_ceiling=True),
    "am": Method(needs_identical=True, least_samples=1),
    "bm": Method(needs_ceiling=True, needs_identical=True),
    "ttest": Method(exact=False, needs_floor=False),
    "bca": Method(exact=False, needs_floor=False),
}
PREDICTABLE = ("gaffke", "cut", "ttest", "bca")


def lower_bound(
    x: ArrayLike,
    delta: float,
    method: str = "gaffke",
    *,
    low: float = 0.0,
    high: ArrayLike | None = None,
    seed: Any = None,
    thresholds: ArrayLike | None = None,
) -> float:
    """A 1−δ lower confidence bound on the mean of independent samples.

    Args:
        x: The samples, shape (n,). `betting` reads them in this order.
        delta: The chance that the bound exceeds the mean.
        method: One of `METHODS`. `ttest` and `bca` are approximate; the others are exact.
        low: The least value that a sample could have taken, known before seeing any.
        high: The greatest, for `ch`, `mpeb` and `bm`; one number or one a sample.
        seed: For the methods that draw: `cut`, `cut+am` and `bca`.
        thresholds: For `cut`, where to collapse each sample. They must not depend on `x`.
    """
    delta = _checks.fraction("delta", delta)
    y, low, width = _shifted(x, method, low, high)
    if thresholds is not None:
        return low + cut.cut_at(y, delta, _thresholds(thresholds, method, y, low))
    return low + _bound(y, delta, method, width, np.random.default_rng(seed))


def upper_bound(
    x: ArrayLike,
    delta: float,
    method: str = "gaffke",
    *,
    high: float,
    low: float | None = None,
    seed: Any = None,
) -> float:
    """A 1−δ upper confidence bound for samples at most `high`, by reflection (§4.9.2)."""
    x, _, _ = _shifted(x, "ttest", 0, high)
    ceiling = None if low is None else -low
    return -lower_bound(-x, delta, method, low=-high, high=ceiling, seed=seed)


def confidence(
    x: ArrayLike,
    value: float,
    method: str = "gaffke",
    *,
    low: float = 0.0,
    high: ArrayLike | None = None,
    seed: Any = None,
    thresholds: ArrayLike | None = None,
) -> float:
    """The largest 1−δ at which `lower_bound` reaches `value` (Corollary 7, for any method).

    Without `thresholds`, CUT uses the threshold that it would choose at δ = 0.05.
    """
    y, low, width = _shifted(x, method, low, high)
    value = _checks.finite("value", value) - low
    seed = np.random.default_rng(seed).integers(2**63)
    if thresholds is not None:
        return cut.confidence_at(y, value, _thresholds(thresholds, method, y, low))
    if method == "gaffke":
        return 1.0 if value <= 0 else 1 - gaffke.tail_probability(y, value)
    if method == "cut":
        post, c = cut.split_threshold(y, 0.05, np.random.default_rng(seed))
        return cut.confidence_at(post, value, c)

    def excess(log_odds: float) -> float:
        return _bound(y, expit(log_odds), method, width, np.random.default_rng(seed)) - value

    if excess(-30) >= 0:
        return float(expit(30))
    return 0.0 if excess(30) < 0 else float(expit(-brentq(excess, -30, 30)))


def predicted_bound(
    x: ArrayLike,
    delta: float,
    method: str = "gaffke",
    *,
    size: int,
    low: float = 0.0,
    seed: Any = None,
) -> float:
    """The bound that `size` samples like `x` are predicted to give (Algorithms 5.1 and 5.2).

    A prediction carries no guarantee.
    """
    _checks.choice("method for a prediction", method, PREDICTABLE)
    delta, size = _checks.fraction("delta", delta), _checks.count("size", size, least=2)
    y, low, _ = _shifted(x, method, low, None)
    return low + predict(y, delta, method, size, seed)


def predict(
    y: np.ndarray, delta: float, method: str, size: int, seed: Any, resamples: int = bca.RESAMPLES
) -> float:
    """`predicted_bound` for valid samples with the floor 0. Gaffke's stands in for the rest."""
    if method in ("cut", "cut+am"):
        return cut.predict_cut(y, delta, size, np.random.default_rng(seed))
    if method == "bca":
        return bca.bca(y, delta, np.random.default_rng(seed), size, resamples)
    if method == "ttest":
        return classical.student(y, delta, size)
    values, counts = gaffke.summarise(y)
    return float(gaffke.saddlepoint_bound(values, counts * (size / len(y)), delta))


def _bound(y: np.ndarray, delta: float, method: str, width: Any, rng: np.random.Generator) -> float:
    match method:
        case "gaffke":
            return gaffke.gaffke(y, delta)
        case "betting":
            return betting.betting(y, delta)
        case "cut":
            return cut.cut(y, delta, rng)
        case "cut+am":  # §4.11: each gets half of δ
            return max(cut.cut(y, delta / 2, rng), classical.anderson_massart(y, delta / 2))
        case "ch":
            return classical.chernoff_hoeffding(y, delta, width)
        case "mpeb":
            return classical.maurer_pontil(y, delta, width.max())
        case "am":
            return classical.anderson_massart(y, delta)
        case "bm":
            return classical.bubeck_maurer(y, delta, width.max())
        case "ttest":
            return classical.student(y, delta)
    return bca.bca(y, delta, rng)


def _shifted(
    x: ArrayLike, method: str, low: float, high: ArrayLike | None
) -> tuple[np.ndarray, float, np.ndarray | None]:
    """Check the samples and move their floor to 0. Returns them, the shift and their range."""
    needs = METHODS[_checks.choice("method", method, METHODS)]
    x = np.asarray(x, dtype=float)
    if x.ndim != 1 or len(x) < needs.least_samples:
        raise ValueError(
            f"too few samples, or the wrong shape: got {x.shape}; "
            f"pass {method} a flat array of at least {needs.least_samples}"
        )
    if not np.isfinite(x).all():
        raise ValueError(f"sample {np.argmin(np.isfinite(x))} is NaN or infinite; fix its source")
    low = _checks.finite("low", low) if needs.needs_floor else 0.0
    if needs.needs_floor and x.min() < low:
        raise ValueError(
            f"a sample is {x.min():g}, below low={low:g}; pass the least value possible as low"
        )
    if high is None:
        if needs.needs_ceiling:
            raise ValueError(
                f"{method} needs high, the greatest value that a sample could have taken "
                "(the largest one seen would void the guarantee); pass it, or use gaffke"
            )
        return x - low, low, None
    high = np.asarray(high, dtype=float)
    if not (np.isfinite(high) & (x <= high)).all():
        raise ValueError(
            f"high must be finite and at least every sample (the largest is {x.max():g}); "
            "pass the greatest value possible"
        )
    return x - low, low, high - low


def _thresholds(thresholds: ArrayLike, method: str, y: np.ndarray, low: float) -> np.ndarray:
    c = np.asarray(thresholds, dtype=float) - low
    if method != "cut" or c.shape not in ((), y.shape) or not (np.isfinite(c) & (c > 0)).all():
        raise ValueError("thresholds go with method='cut': pass one, or one a sample, above low")
    return c
