"""Checks that importance weights can be what they claim to be.

True importance weights average at most 1, so one mistyped probability can often be caught. These
checks only refuse a log or lower a bound. Their constants are therefore judgement calls that the
guarantee does not depend on: stricter ones would catch more mistakes, and trouble more sound logs.
"""

import numpy as np

from safe_rl.bounds import gaffke
from safe_rl.estimators.samples import Samples
from safe_rl.estimators.trace import Candidate, Trace, capped
from safe_rl.policies.tabular import probability_table

# Levels for the p-value of "the weights average at most 1".
_REFUSAL_LEVEL = 1e-6  # below this the log is refused, as one sound log in a million would be
_DOUBT_LEVEL = 0.1  # below this, heavy episodes earn the candidate nothing
# That p-value is costly, so it is computed only if some episode is heavy, or if the mean weight is
# this many standard errors above 1.
_SUSPECT_STANDARD_ERRORS = 3
# An episode is heavy if its weight exceeds both this number and this share of the episode count.
_LEAST_HEAVY_WEIGHT = 20
_HEAVY_SHARE = 1 / 20
_DOMINANT_SHARE = 1 / 10  # an error blames one episode if it has this share of all the weight
_WEIGHT_ROUNDING = 1e-4  # a network's float32 probabilities may lift the mean weight by this much
_LOG_RATIO_ROUNDING = 1e-9  # room for floating-point error in the logarithm of a ratio

RARE = 0.02  # an action whose estimated probability is lower counts as not covered by the log
ESTIMATED = (
    "The propensities were estimated, so this is approximate. It assumes no hidden confounding: "
    "whatever swayed both the logged action and the reward is among the features."
)


def overlap(scored: Trace) -> np.ndarray:
    """Return two counts: all steps, and those in which the candidate would take a covered action.

    The second is an expected number. An action is covered unless it is `RARE` in the log. Both
    counts add up over the parts of a log, and their ratio is the overlap that a result reports.
    """
    data = scored.data
    if scored.tables and data.all_log_probs is not None:
        covered = np.exp(scored.table)[data.all_log_probs >= np.log(RARE)].sum()
    else:
        covered = capped(scored.log_ratios)[data.log_probs >= np.log(RARE)].sum()
    return np.array([len(data.rewards), covered])


def outliers(samples: Samples) -> np.ndarray:
    """Return the indices of the episodes that are too heavy to trust.

    A few episodes that take the mean weight well past 1 are far likelier to hold a wrong
    probability than to be luck, and they would carry a pass by themselves.

    Raises:
        ValueError: If the mean weight is provably above 1.
    """
    weights = capped(samples.log_weights)
    size = len(samples)
    heavy = max(_LEAST_HEAVY_WEIGHT, _HEAVY_SHARE * size)
    weights_seen = weights
    if np.isfinite(samples.low) and samples.values.max() > heavy:
        # A weight can soar and fall again within an episode, which shows only in a per-decision
        # sample. Scaled like this, true samples also average at most 1.
        scaled = np.maximum(samples.values - samples.low, 0) / (1 - samples.low)
        _require_mean_at_most_one(scaled)
        weights_seen = np.where(scaled > heavy, np.maximum(scaled, weights), weights)
    found = np.flatnonzero(weights_seen > heavy)
    lowest_mean = weights.mean() - _SUSPECT_STANDARD_ERRORS * weights.std() / np.sqrt(size)
    if len(found) or lowest_mean > 1:
        _require_mean_at_most_one(weights)
    if len(found) and _p_value(weights_seen) < _DOUBT_LEVEL:
        return found
    return np.empty(0, dtype=found.dtype)


def _p_value(weights: np.ndarray) -> float:
    """Return the p-value of "the weights average at most 1", by Gaffke's test."""
    if weights.mean() > 1:
        return gaffke.tail_probability(weights, 1 + _WEIGHT_ROUNDING)
    return 1.0


def _require_mean_at_most_one(weights: np.ndarray) -> None:
    if _p_value(weights) >= _REFUSAL_LEVEL:
        return
    if weights.max() > _DOMINANT_SHARE * weights.sum():
        remedy = f"one episode alone weighs {weights.max():.3g}, so look for a tiny action_prob"
    else:
        remedy = (
            "log them exactly, or pass prob_decimals= if they are rounded. A policy's own "
            "probabilities must also sum to 1 over the actions"
        )
    raise ValueError(
        f"the mean importance weight is {weights.mean():.4g}, provably above 1, so the logged "
        f"probabilities are wrong; {remedy}"
    )


def largest_ratio(
    candidate: Candidate, scored: Trace, *, declared: float | None, needed_by: str
) -> float:
    """Return the largest possible ratio of action probabilities, ς of thesis equation (3.14).

    The ratio is either declared or worked out from the tables of tabular policies. It is never
    estimated from the episodes, since they may not show the largest one.

    Args:
        candidate: The policy whose probabilities are the numerators.
        scored: The candidate's scores on the episodes, which must not contradict the ratio.
        declared: The user's `max_ratio`, if any.
        needed_by: The name of the method that needs the ratio, for an error message.
    """
    ratio = _ratio_of_tables(candidate, scored) if declared is None else declared
    if ratio is None or ratio == np.inf:
        cause = (
            "unknown here" if ratio is None else "infinite, as the logs lack support for an action"
        )
        raise ValueError(
            f"{needed_by} needs the largest possible ratio of action probabilities, which is "
            f"{cause}; pass max_ratio=, or use npdis with gaffke"
        )
    seen = scored.log_ratios if scored.log_max_ratios is None else scored.log_max_ratios
    if seen.max() > np.log(ratio) + _LOG_RATIO_ROUNDING:
        raise ValueError(f"the log shows a ratio above max_ratio={ratio:g}; pass the true largest")
    return ratio


def _ratio_of_tables(candidate: Candidate, scored: Trace) -> float | None:
    """Return the largest ratio if the candidate and every behaviour policy are tabular."""
    data = scored.data
    table = probability_table(candidate)
    behavior_tables = [data.behavior_tables.get(f"{tag:016x}") for tag in np.unique(data.behaviors)]
    if table is None or any(each is None for each in behavior_tables):
        return None
    with np.errstate(divide="ignore", invalid="ignore"):  # 0/0 is an action that neither takes
        return max(1.0, float(np.nanmax(table / np.array(behavior_tables))))
