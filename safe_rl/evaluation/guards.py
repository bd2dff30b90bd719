"""Checks that importance weights can be what they claim to be."""

import numpy as np

from safe_rl.bounds import gaffke
from safe_rl.estimators.samples import Samples
from safe_rl.estimators.trace import Candidate, Trace, capped
from safe_rl.policies.tabular import probability_table

_IMPOSSIBLE = 1e-6  # the chance of refusing a sound log for its mean weight
_DOUBTFUL = 0.1
_LEAST_OUTLIER, _OUTLIER_SHARE = 20, 1 / 20  # a weight, and a share of the whole log's
RARE = 0.02
ESTIMATED = (
    "The propensities were estimated, so this is approximate. It assumes no hidden confounding: "
    "whatever swayed both the logged action and the reward is among the features."
)


def overlap(scored: Trace) -> np.ndarray:
    """The steps, and the candidate's total chance in them of actions that are not rare."""
    data = scored.data
    if scored.tables and data.all_log_probs is not None:
        covered = np.exp(scored.table)[data.all_log_probs >= np.log(RARE)].sum()
    else:
        covered = capped(scored.log_ratios)[data.log_probs >= np.log(RARE)].sum()
    return np.array([len(data.rewards), covered])


def outliers(samples: Samples) -> np.ndarray:
    """The episodes too heavy to trust; an error if the weights' mean is provably above 1.

    True weights average at most 1. A few episodes that take the mean well past that are far
    likelier to hold a wrong probability than to be luck, and would carry a pass by themselves.
    """
    weights, n = capped(samples.log_weights), len(samples)
    heavy = max(_LEAST_OUTLIER, _OUTLIER_SHARE * n)
    if np.isfinite(samples.low) and samples.values.max() > heavy:
        # A weight can soar and fall again within an episode. Scaled so, samples average 1 at most.
        scaled = np.maximum(samples.values - samples.low, 0) / (1 - samples.low)
        _require_mean_of_one(scaled)
        weights_seen = np.where(scaled > heavy, np.maximum(scaled, weights), weights)
    else:
        weights_seen = weights
    found = np.flatnonzero(weights_seen > heavy)
    if len(found) or weights.mean() - 3 * weights.std() / np.sqrt(n) > 1:
        _require_mean_of_one(weights)
    return found if len(found) and _chance(weights_seen) < _DOUBTFUL else found[:0]


def _chance(weights: np.ndarray) -> float:
    """The p-value of "their mean is at most 1", with room for a network's rounding."""
    return gaffke.tail_probability(weights, 1 + 1e-4) if weights.mean() > 1 else 1.0


def _require_mean_of_one(weights: np.ndarray) -> None:
    if _chance(weights) >= _IMPOSSIBLE:
        return
    if weights.max() > weights.sum() / 10:
        remedy = f"one episode alone weighs {weights.max():.3g}, so look for a tiny action_prob"
    else:
        remedy = "log them exactly, or pass prob_decimals= if they are rounded"
    raise ValueError(
        f"the mean importance weight is {weights.mean():.4g}, provably above 1, so the logged "
        f"probabilities are wrong; {remedy}"
    )


def largest_ratio(candidate: Candidate, scored: Trace, declared: float | None, user: str) -> float:
    """ς of (3.14), as declared or from two tables. It is never estimated from the episodes."""
    data, ratio, table = scored.data, declared, probability_table(candidate)
    logging = [data.behavior_tables.get(f"{tag:016x}") for tag in np.unique(data.behaviors)]
    if ratio is None and table is not None and all(t is not None for t in logging):
        with np.errstate(divide="ignore", invalid="ignore"):
            ratio = max(1.0, float(np.nanmax(table / np.array(logging))))
    if ratio is None or ratio == np.inf:
        cause = (
            "unknown here" if ratio is None else "infinite, as the logs lack support for an action"
        )
        raise ValueError(
            f"{user} needs the largest possible ratio of action probabilities, which is {cause}; "
            "pass max_ratio=, or use npdis with gaffke"
        )
    seen = scored.log_ratios if scored.log_max_ratios is None else scored.log_max_ratios
    if seen.max() > np.log(ratio) + 1e-9:
        raise ValueError(f"the log shows a ratio above max_ratio={ratio:g}; pass the true largest")
    return ratio
