"""Reading the logging policy's probabilities, from whichever columns give them."""

from typing import NamedTuple

import numpy as np

from safe_rl.data.steps import rounding
from safe_rl.data.steps.cells import Steps

TOLERANCE = 1e-6  # room for probabilities that were computed or stored as float32
_MOST_SHOWN_DECIMALS = 6  # a column with more decimals is within `TOLERANCE` of unrounded


class Probabilities(NamedTuple):
    """A `Probabilities` holds the logging policy's probabilities for each row of a log.

    Attributes:
        logged: The probability of the action taken, as logged. Identities hash it.
        log_probs: The logarithm that importance weights use. If the log was rounded, it is that of
            the probability's upper limit.
        all_log_probs: The log-probability of every action, with shape (rows, actions), if known.
    """

    logged: np.ndarray
    log_probs: np.ndarray
    all_log_probs: np.ndarray | None


def read(
    steps: Steps, actions: np.ndarray | None, *, decimals: int | None, are_densities: bool
) -> Probabilities:
    """Return a log's probabilities, after checking each column and their agreement.

    Args:
        steps: The log's columns.
        actions: The actions taken, if they were logged.
        decimals: The number of decimals that the user says the probabilities were rounded to.
        are_densities: Whether the actions are real numbers, so that a value may exceed 1.
    """
    half_unit = 0.0 if decimals is None else rounding.half_unit(decimals)
    probs = _read_probs(steps, actions, are_densities)
    log_probs = _read_log_probs(steps, are_densities)

    if probs is None:
        if log_probs is None:
            raise ValueError(
                "the log has no action_prob or action_log_prob column. The bound reweights each "
                "episode by the probability that the logging policy gave each action, and "
                "estimating it afterwards voids the guarantee; log it when acting, or name it in "
                "columns=. For a trial, give its allocation as propensities= (--propensities). For "
                "an approximate result, pass propensities='estimate' (--propensities estimate)"
            )
        if half_unit:
            raise ValueError(
                "prob_decimals describes action_prob; leave it out for log-probabilities"
            )
        return _with_table(steps, actions, logged=np.exp(log_probs), log_probs=log_probs)

    logged = probs
    if log_probs is not None:
        prob_error = max(half_unit, _rounding_error(probs))
        log_error = _rounding_error(log_probs)
        _check_agreement(
            steps, probs=probs, log_probs=log_probs, prob_error=prob_error, log_error=log_error
        )
        logged = np.exp(log_probs)
        are_finer = _logarithms_are_finer(probs, prob_error=prob_error, log_error=log_error)
        if are_finer and not half_unit:
            return _with_table(steps, actions, logged=logged, log_probs=log_probs)

    role = "action_prob" if "action_prob" in steps.roles else "action_probs"
    steps.refuse(role, probs == 0, "is 0, yet the action was taken; log more digits")
    if half_unit:
        # The upper limit makes every importance weight smaller, which can only lower the bound.
        upper_limits = np.where(probs == 1, 1, probs + half_unit)
        return Probabilities(logged=logged, log_probs=np.log(upper_limits), all_log_probs=None)
    rounding.warn_if_rounded(steps.name_of(role), probs)
    return _with_table(steps, actions, logged=logged, log_probs=np.log(probs))


def _read_probs(steps: Steps, actions: np.ndarray | None, are_densities: bool) -> np.ndarray | None:
    """Return the probability of each action taken, from its own column or from the whole table."""
    if "action_prob" in steps.roles:
        role = "action_prob"
        probs = steps.numbers(role)
    elif "action_probs" in steps.roles and "action_log_prob" not in steps.roles:
        role = "action_probs"
        probs = _of_actions_taken(steps, steps.numbers(role), actions)
    else:
        return None
    steps.refuse(role, probs < 0, "is negative; pass log-probabilities as action_log_prob")
    steps.refuse(role, np.isinf(probs), "is infinite; log the action's true probability")
    if not are_densities:
        steps.refuse(role, probs > 1 + TOLERANCE, _above_one("log fractions"))
    return probs


def _read_log_probs(steps: Steps, are_densities: bool) -> np.ndarray | None:
    role = "action_log_prob"
    if role not in steps.roles:
        return None
    log_probs = steps.numbers(role)
    steps.refuse(role, np.isinf(log_probs), "is infinite; log the action's true probability")
    if not are_densities:
        steps.refuse(role, log_probs > TOLERANCE, _above_one("pass probabilities as action_prob"))
    return log_probs


def _above_one(remedy: str) -> str:
    return f"means a probability above 1; {remedy}, or declare real-valued actions with clipped="


def _rounding_error(values: np.ndarray) -> float:
    """Return half a unit in the last decimal that a column shows, or 0 if it looks unrounded."""
    decimals = rounding.apparent_decimals(values, most=_MOST_SHOWN_DECIMALS)
    return 0.0 if decimals is None else rounding.half_unit(decimals)


def _check_agreement(
    steps: Steps, *, probs: np.ndarray, log_probs: np.ndarray, prob_error: float, log_error: float
) -> None:
    """Refuse probabilities and logarithms that differ by more than their errors of rounding."""
    # An error e in a logarithm is an error of about p·e in the probability p. The small figures
    # are chosen to leave room for float32 arithmetic, without excusing a wrong tiny probability.
    slack = prob_error + probs * (log_error + 1e-5) + 1e-7 * (probs > 1e-3) + 1e-10
    steps.refuse(
        "action_log_prob",
        np.abs(np.exp(log_probs) - probs) > slack,
        f"is not the logarithm of {steps.name_of('action_prob')!r}; "
        "keep the column that is right, or name it in columns=",
    )


def _logarithms_are_finer(probs: np.ndarray, *, prob_error: float, log_error: float) -> bool:
    """Return whether the column of logarithms is more precise than that of probabilities."""
    if not log_error:
        return True
    return prob_error > log_error * probs.min() and not rounding.look_chosen(probs)


def _of_actions_taken(steps: Steps, table: np.ndarray, actions: np.ndarray | None) -> np.ndarray:
    """Return each row's entry for the action taken, in a table of every action's probability."""
    if table.ndim != 2 or actions is None or actions.dtype.kind not in "biuf" or actions.ndim != 1:
        raise ValueError("action_probs needs a column for each action, and numbered actions")
    has_column = np.isin(actions, np.arange(table.shape[1]))
    steps.refuse("action", ~has_column, "has no probability column")
    return table[np.arange(len(table)), actions.astype(int)]


def _with_table(
    steps: Steps, actions: np.ndarray | None, *, logged: np.ndarray, log_probs: np.ndarray
) -> Probabilities:
    """Return the result of `read`, with every action's probability if the log gives that."""
    if "action_probs" not in steps.roles:
        return Probabilities(logged=logged, log_probs=log_probs, all_log_probs=None)
    table = steps.numbers("action_probs")
    taken = _of_actions_taken(steps, table, actions)
    row_sums = table @ np.ones(table.shape[1])  # quicker than `sum` along a short axis
    is_wrong = (table < 0) | (np.abs(row_sums - 1) > TOLERANCE)[:, None]
    steps.refuse("action_probs", is_wrong, "are not probabilities that sum to 1; log more digits")
    with np.errstate(divide="ignore"):
        disagrees = np.abs(np.log(taken) - log_probs) > TOLERANCE
        steps.refuse("action_probs", disagrees, "disagree with action_prob")
        return Probabilities(logged=logged, log_probs=log_probs, all_log_probs=np.log(table))
