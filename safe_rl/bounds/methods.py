"""The public functions, which check their input and call a bound by name (Algorithm 4.7)."""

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
# The bounds that work on a plain array
METHODS = {name: method for name, method in _ALL.items() if not method.needs_weights}


def named(
    name: str, argument: str = "bound", able: Callable[[BoundMethod], object] = bool
) -> BoundMethod:
    """Return the bound of that name.

    Args:
        name: The bound's name.
        argument: What an error message calls the user's argument.
        able: A test that the bound must pass, such as having a `predict` function.
    """
    allowed = [key for key, method in _ALL.items() if able(method)]
    return _ALL[_checks.choice(argument, name, allowed)]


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
    """Return a 1−δ lower confidence bound on the mean of independent samples.

    Args:
        x: The samples, shape (n,). `betting` reads them in this order.
        delta: The chance that the bound exceeds the mean.
        method: gaffke, betting, cut, cut+am, ch, mpeb, am or bm, which are exact; or ttest or bca.
        low: The least value that a sample could have taken, known before seeing any.
        high: The greatest, for `ch`, `mpeb` and `bm`; one number, or one per sample.
        seed: For the methods that draw random numbers: `cut`, `cut+am` and `bca`.
        thresholds: For `cut`, where to truncate each sample. It must not depend on `x`.

    Examples:
        >>> import safe_rl as srl
        >>> round(srl.bounds.lower_bound([1] * 30 + [0] * 70, 0.05), 3)
        0.225
    """
    bound = _for_arrays(method)
    delta = _checks.fraction("delta", delta)
    shifted, low = shift(x, bound, low=low, high=high, seed=seed, thresholds=thresholds)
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
    """Return a 1−δ upper confidence bound on the mean, from the lower bound on −x (§4.9.2).

    Args:
        x: The samples, shape (n,).
        delta: The chance that the bound falls below the mean.
        method: As in `lower_bound`.
        high: The greatest value that a sample could have taken, known before seeing any.
        low: The least, for `ch`, `mpeb` and `bm`.
        seed: For the methods that draw random numbers.

    Examples:
        >>> import safe_rl as srl
        >>> round(srl.bounds.upper_bound([0] * 100, 0.05, high=1), 3)
        0.03
    """
    x = _checked_samples(x, _for_arrays(method))
    _checked_ceiling(x, high)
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
    """Return the largest 1−δ at which `lower_bound` reaches `value` (Corollary 7, for any method).

    Args:
        x: The samples, shape (n,).
        value: The lower bound to be confident in.
        method: As in `lower_bound`.
        low: The least value that a sample could have taken.
        high: The greatest, for `ch`, `mpeb` and `bm`.
        seed: For the methods that draw random numbers.
        thresholds: For `cut`. Without them it uses the one that it would choose at δ = 0.05.

    Examples:
        >>> import safe_rl as srl
        >>> round(srl.bounds.confidence([1] * 30 + [0] * 70, 0.225), 2)
        0.95
    """
    bound = _for_arrays(method)
    # The bound is evaluated at many values of δ, and must make the same draws each time.
    fixed_seed = int(np.random.default_rng(seed).integers(2**63))
    shifted, low = shift(x, bound, low=low, high=high, seed=fixed_seed, thresholds=thresholds)
    value = _checks.finite("value", value) - low
    if bound.confidence is not None:
        return bound.confidence(shifted, value)
    return invert(lambda delta: bound.lower(shifted, delta) - value, least=-30, most=30)


def invert(excess: Callable[[float], float], least: float, most: float) -> float:
    """Return 1−δ for the δ at which `excess(δ)` rises through 0.

    The search runs over the log-odds of δ, from `least` to `most`.
    """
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
    """Return the bound that `size` samples like `x` are predicted to give (Algorithms 5.1, 5.2).

    A prediction carries no guarantee.

    Args:
        x: The samples at hand, shape (n,).
        delta: The δ of the bound to predict.
        method: gaffke, betting, cut, cut+am, ttest or bca.
        size: How many samples the bound would get.
        low: The least value that a sample could have taken.
        seed: For the methods that draw random numbers.

    Examples:
        >>> import safe_rl as srl
        >>> round(srl.bounds.predicted_bound([1] * 30 + [0] * 70, 0.05, size=10_000), 2)
        0.29
    """
    bound = named(method, "method for a prediction", lambda method: method.predict)
    delta = _checks.fraction("delta", delta)
    size = _checks.count("size", size, least=2)
    shifted, low = shift(x, bound, low=low, high=None, seed=seed)
    return low + bound.predict(shifted, delta, size)  # type: ignore[misc]


def shift(
    x: ArrayLike,
    bound: BoundMethod,
    low: float,
    high: ArrayLike | None,
    seed: RngLike,
    thresholds: ArrayLike | None = None,
) -> tuple[Shifted, float]:
    """Check the samples and move their floor to 0. Return them, and the amount subtracted."""
    x = _checked_samples(x, bound)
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
    width = None if high is None else _checked_ceiling(x, high) - low
    shifted = Shifted(x - low, width=width, seed=seed)
    if thresholds is None:
        return shifted, low
    c = np.asarray(thresholds, dtype=float) - low
    if bound is not CUT or c.shape not in ((), x.shape) or not (np.isfinite(c) & (c > 0)).all():
        raise ValueError("thresholds go with method='cut': pass one, or one a sample, above low")
    return dataclasses.replace(shifted, thresholds=c), low


def _checked_samples(x: ArrayLike, bound: BoundMethod) -> np.ndarray:
    x = np.asarray(x, dtype=float)
    if x.ndim != 1 or len(x) < bound.least_samples:
        raise ValueError(
            f"too few samples, or the wrong shape: got {x.shape}; "
            f"pass {bound.name} a flat array of at least {bound.least_samples}"
        )
    if not np.isfinite(x).all():
        raise ValueError(f"sample {np.argmin(np.isfinite(x))} is NaN or infinite; fix its source")
    return x


def _checked_ceiling(x: np.ndarray, high: ArrayLike) -> np.ndarray:
    high = np.asarray(high, dtype=float)
    if not (np.isfinite(high) & (x <= high)).all():
        raise ValueError(
            f"high must be finite and at least every sample (the largest is {x.max():g}); "
            "pass the greatest value possible"
        )
    return high
