"""`estimator="auto"`: the choice among NPDIS, IS and the stopped estimator.

Nothing here may see the episodes that are tested.
"""

from collections.abc import Callable

import numpy as np

from safe_rl.bounds import gaffke
from safe_rl.estimators import samples
from safe_rl.estimators.samples import Estimator, Stopped
from safe_rl.estimators.trace import Trace
from safe_rl.estimators.weighted import weighted_mean
from safe_rl.returns import ReturnSpec

PILOT_SHARE, LARGEST_PILOT, LEAST_FOR_PILOT = 0.1, 5000, 100
_CLEAR_GAIN = 0.75  # another estimator must cut the predicted loss to this share of the default's
_NEAR_BEST = 1.1


def from_size(bound: str, spec: ReturnSpec, size: int) -> str:
    """The choice without data: the thesis's for its bounds, else NPDIS if its floor is cheap."""
    if bound in ("bca", "bea"):
        return "cwpdis" if bound == "bca" else "is"
    size = 1000 if bound == "betting" else size  # a watched bound must not change as data arrives
    # A floor of −f costs an exact bound about 3f/n.
    return "is" if bound != "ttest" and -3 * samples.floor("npdis", spec) / size > 0.1 else "npdis"


def has_rivals(trace: Trace) -> bool:
    """Whether anything could beat NPDIS. It depends on what was logged, not on what happened."""
    return trace.log_max_ratios is not None or samples.floor("npdis", trace.data.spec) < -1e-9


def choose(trace: Trace, delta: float, size: int, relative: bool) -> Estimator:
    """The estimator whose Gaffke bound on `size` other episodes is predicted to lose least.

    The loss is the bound's distance below the samples' mean, plus the value that stopping gives up.
    The mean itself is left out: every estimator aims at the same one, and it is mostly noise.
    """
    spec, returns = trace.data.spec, samples.normalised_returns(trace)
    default = from_size("gaffke", spec, size)
    if not has_rivals(trace):
        return default
    names = [default, "is" if default == "npdis" else "npdis"]
    options: list[Estimator] = list(names)
    rows, given_up = [samples.samples(trace, name) for name in names], [0.0, 0.0]
    if trace.log_max_ratios is not None:
        value = weighted_mean(trace.final_log_weights, returns)
        stop_chance = _stop_chance(trace)
        # Weights near `size` are too rare to show up in a test, so even IS gives some value up.
        given_up = [value * stop_chance(size) / 2] * 2
        for cap in 1 + np.geomspace(0.25, max(size / 3, 1), 9):
            m, least = samples.stop(trace, cap)
            seen = m @ ((least < returns) * np.maximum(value - least, 0)) / len(m)
            for centre in (value, value / 2):
                options.append(Stopped(float(cap), min(centre, 1.0)))
                rows.append(samples.centred(m, least, centre))
                given_up.append(max(seen, value * stop_chance(cap)))
    x = np.array(rows) - np.array([samples.floor(option, spec) for option in options])[:, None]
    x = np.maximum(x + relative * (1 - returns), 0)
    values, counts = gaffke.summarise(x)
    bounds = gaffke.saddlepoint_bound(values, counts * size / len(returns), delta)
    losses = x.mean(axis=1) - bounds + given_up
    if losses.min() > _CLEAR_GAIN * losses[0]:
        return default
    # Of the near-best, the largest cap: stops too rare to show up here would still cost value.
    near = np.flatnonzero(losses <= max(_NEAR_BEST * losses.min(), losses.min()))
    return options[max(near, key=lambda i: (getattr(options[i], "cap", np.inf), -losses[i]))]


def _stop_chance(trace: Trace) -> Callable[[float], float]:
    """The chance that a cap stops an episode of the candidate, beyond what the log can show.

    Such episodes are `cap` times rarer in the log, so a small one seldom holds any. The tail of the
    episodes' peak weights is extrapolated instead, as a power law with Hill's exponent.
    """
    peaks = np.sort(np.fmax.reduceat(trace.log_reach, trace.data.offsets[:-1]))
    peaks = peaks[np.isfinite(peaks)]  # an action outside the log's support is lost at any cap
    tail = min(int(2 * np.sqrt(len(peaks))), len(peaks) - 1)
    if tail < 1:
        return lambda cap: 0.0
    start = peaks[-tail - 1]
    decay = max(1 / max(np.mean(peaks[-tail:] - start), 1e-9) - 1, 0)
    at_start = min(np.log(tail / len(trace.data)) + start, 0)
    return lambda cap: np.exp(at_start - decay * max(np.log(cap) - start, 0))
