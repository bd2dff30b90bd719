"""One validated entrance to every bound (thesis Algorithm 4.7)."""

import dataclasses
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq
from scipy.special import expit

from safe_rl import _checks, _plugins
from safe_rl._types import RngLike
from safe_rl.bounds.base import BoundMethod, Shifted
from safe_rl.bounds.cut import CUT

_ALL: dict[str, BoundMethod] = _plugins.gather("safe_rl.bounds", "BOUNDS")
METHODS = {name: method for name, method in _ALL.items() if not method.needs_weights}  # for arrays


def named(
    name: str, argument: str = "bound", able: Callable[[BoundMethod], object] = bool
) -> BoundMethod:
    """The bound of that name, among those that `able` accepts."""
    return _ALL[_checks.choice(argument, name, [n for n, m in _ALL.items() if able(m)])]


def _for_arrays(name: str) -> BoundMethod:
    return METHODS[_checks.choice("method", name, METHODS)]


def lower_bound(
    x: ArrayLike,
    delta: float,
    method: str = "gaffke",
    *,
    low: float = 0.0,
    high: ArrayLike | None = None,
    seed: RngLike = None,
    thresholds: ArrayLike | None = None,
) -> float:
    """A 1−δ lower confidence bound on the mean of independent samples.

    Args:
        x: The samples, shape (n,). `betting` reads them in this order.
        delta: The chance that the bound exceeds the mean.
        method: gaffke, betting, cut, cut+am, ch, mpeb, am or bm, which are exact; or ttest or bca.
        low: The least value that a sample could have taken, known before seeing any.
        high: The greatest, for `ch`, `mpeb` and `bm`; one number or one a sample.
        seed: For the methods that draw: `cut`, `cut+am` and `bca`.
        thresholds: For `cut`, where to collapse each sample. They must not depend on `x`.

    Examples:
        >>> import safe_rl as srl
        >>> round(srl.bounds.lower_bound([1] * 30 + [0] * 70, 0.05), 3)
        0.225
    """
    bound, delta = _for_arrays(method), _checks.fraction("delta", delta)
    shifted, low = shift(x, bound, low, high, seed, thresholds)
    return low + bound.lower(shifted, delta)


def upper_bound(
    x: ArrayLike,
    delta: float,
    method: str = "gaffke",
    *,
    high: float,
    low: float | None = None,
    seed: RngLike = None,
) -> float:
    """A 1−δ upper confidence bound on the mean, by reflection (§4.9.2).

    Args:
        x: The samples, shape (n,).
        delta: The chance that the bound falls below the mean.
        method: As in `lower_bound`.
        high: The greatest value that a sample could have taken, known before seeing any.
        low: The least, for `ch`, `mpeb` and `bm`.
        seed: For the methods that draw.

    Examples:
        >>> import safe_rl as srl
        >>> round(srl.bounds.upper_bound([0] * 100, 0.05, high=1), 3)
        0.03
    """
    x = _flat(x, _for_arrays(method))
    _ceiling(x, high)
    ceiling = None if low is None else -low
    return -lower_bound(-x, delta, method, low=-high, high=ceiling, seed=seed)


def confidence(
    x: ArrayLike,
    value: float,
    method: str = "gaffke",
    *,
    low: float = 0.0,
    high: ArrayLike | None = None,
    seed: RngLike = None,
    thresholds: ArrayLike | None = None,
) -> float:
    """The largest 1−δ at which `lower_bound` reaches `value` (Corollary 7, for any method).

    Args:
        x: The samples, shape (n,).
        value: The lower bound to be confident in.
        method: As in `lower_bound`.
        low: The least value that a sample could have taken.
        high: The greatest, for `ch`, `mpeb` and `bm`.
        seed: For the methods that draw.
        thresholds: For `cut`. Without them it uses the one that it would choose at δ = 0.05.

    Examples:
        >>> import safe_rl as srl
        >>> round(srl.bounds.confidence([1] * 30 + [0] * 70, 0.225), 2)
        0.95
    """
    bound, fixed = _for_arrays(method), int(np.random.default_rng(seed).integers(2**63))
    shifted, low = shift(x, bound, low, high, fixed, thresholds)
    value = _checks.finite("value", value) - low
    if bound.confidence is not None:
        return bound.confidence(shifted, value)
    return invert(lambda delta: bound.lower(shifted, delta) - value, -30, 30)


def invert(excess: Callable[[float], float], least: float, most: float) -> float:
    """1−δ for the δ at which `excess` rises through 0, between two log-odds of δ."""
    if excess(expit(least)) >= 0:
        return float(expit(-least))
    if excess(expit(most)) < 0:
        return 0.0
    return float(expit(-brentq(lambda log_odds: excess(expit(log_odds)), least, most, xtol=1e-9)))


def predicted_bound(
    x: ArrayLike,
    delta: float,
    method: str = "gaffke",
    *,
    size: int,
    low: float = 0.0,
    seed: RngLike = None,
) -> float:
    """The bound that `size` samples like `x` are predicted to give (Algorithms 5.1 and 5.2).

    A prediction carries no guarantee.

    Args:
        x: The samples at hand, shape (n,).
        delta: That of the bound to predict.
        method: gaffke, betting, cut, cut+am, ttest or bca.
        size: How many samples the bound would get.
        low: The least value that a sample could have taken.
        seed: For the methods that draw.

    Examples:
        >>> import safe_rl as srl
        >>> round(srl.bounds.predicted_bound([1] * 30 + [0] * 70, 0.05, size=10_000), 2)
        0.29
    """
    bound = named(method, "method for a prediction", lambda method: method.predict)
    delta, size = _checks.fraction("delta", delta), _checks.count("size", size, least=2)
    shifted, low = shift(x, bound, low, None, seed)
    return low + bound.predict(shifted, delta, size)  # type: ignore[misc]


def shift(
    x: ArrayLike,
    bound: BoundMethod,
    low: float,
    high: ArrayLike | None,
    seed: RngLike,
    thresholds: ArrayLike | None = None,
) -> tuple[Shifted, float]:
    """Check the samples and move their floor to 0. Returns them and the shift."""
    x = _flat(x, bound)
    low = _checks.finite("low", low) if bound.needs_floor else 0.0
    if bound.needs_floor and x.min() < low:
        raise ValueError(
            f"a sample is {x.min():g}, below low={low:g}; pass the least value possible as low"
        )
    if high is None and bound.needs_ceiling:
        raise ValueError(
            f"{bound.name} needs high, the greatest value that a sample could have taken "
            "(the largest one seen would void the guarantee); pass it, or use gaffke"
        )
    shifted = Shifted(x - low, None if high is None else _ceiling(x, high) - low, seed)
    if thresholds is None:
        return shifted, low
    c = np.asarray(thresholds, dtype=float) - low
    if bound is not CUT or c.shape not in ((), x.shape) or not (np.isfinite(c) & (c > 0)).all():
        raise ValueError("thresholds go with method='cut': pass one, or one a sample, above low")
    return dataclasses.replace(shifted, thresholds=c), low


def _flat(x: ArrayLike, bound: BoundMethod) -> np.ndarray:
    x = np.asarray(x, dtype=float)
    if x.ndim != 1 or len(x) < bound.least_samples:
        raise ValueError(
            f"too few samples, or the wrong shape: got {x.shape}; "
            f"pass {bound.name} a flat array of at least {bound.least_samples}"
        )
    if not np.isfinite(x).all():
        raise ValueError(f"sample {np.argmin(np.isfinite(x))} is NaN or infinite; fix its source")
    return x


def _ceiling(x: np.ndarray, high: ArrayLike) -> np.ndarray:
    high = np.asarray(high, dtype=float)
    if not (np.isfinite(high) & (x <= high)).all():
        raise ValueError(
            f"high must be finite and at least every sample (the largest is {x.max():g}); "
            "pass the greatest value possible"
        )
    return high
