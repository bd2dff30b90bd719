"""The logging policy's probabilities, from whichever columns give them."""

from typing import NamedTuple

import numpy as np

from safe_rl.data.steps import rounding
from safe_rl.data.steps.cells import Steps


class Probabilities(NamedTuple):
    """Of the action taken, as logged and as a logarithm to weight by; and of every action."""

    logged: np.ndarray
    log_probs: np.ndarray
    all_log_probs: np.ndarray | None


def read(
    steps: Steps, actions: np.ndarray | None, decimals: int | None, densities: bool
) -> Probabilities:
    """Check each column, and check them against one another."""
    half = 0.0 if decimals is None else rounding.half_unit(decimals)
    probs, log_probs = _plain(steps, actions, densities), _logarithms(steps, densities)
    if log_probs is not None:
        if probs is None and half:
            raise ValueError(
                "prob_decimals describes action_prob; leave it out for log-probabilities"
            )
        logged = np.exp(log_probs)
        if probs is None or (_logarithms_are_finer(steps, probs, log_probs, half) and not half):
            return Probabilities(logged, log_probs, _all_log_probs(steps, actions, log_probs))
    elif probs is None:
        raise ValueError(
            "the log has no action_prob or action_log_prob column. The bound reweights each "
            "episode by the probability that the logging policy gave each action, and estimating "
            "it afterwards voids the guarantee; log it when acting, or name it in columns=. For "
            "an approximate result, pass propensities='estimate' (--propensities estimate)"
        )
    else:
        logged = probs
    role = "action_prob" if "action_prob" in steps.roles else "action_probs"
    steps.refuse(role, probs == 0, "is 0, yet the action was taken; log more digits")
    if half:
        return Probabilities(logged, np.log(np.where(probs == 1, 1, probs + half)), None)
    rounding.warn_if_rounded(steps.names.get(role, role), probs)
    log_probs = np.log(probs)
    return Probabilities(logged, log_probs, _all_log_probs(steps, actions, log_probs))


def _plain(steps: Steps, actions: np.ndarray | None, densities: bool) -> np.ndarray | None:
    if "action_prob" in steps.roles:
        role, probs = "action_prob", steps.numbers("action_prob")
    elif "action_probs" in steps.roles and "action_log_prob" not in steps.roles:
        role, probs = "action_probs", _taken(steps, steps.numbers("action_probs"), actions)
    else:
        return None
    steps.refuse(role, probs < 0, "is negative; pass log-probabilities as action_log_prob")
    steps.refuse(role, np.isinf(probs), "is infinite; log the action's true probability")
    if not densities:
        steps.refuse(role, probs > 1 + 1e-6, _above_one("log fractions"))
    return probs


def _logarithms(steps: Steps, densities: bool) -> np.ndarray | None:
    if (role := "action_log_prob") not in steps.roles:
        return None
    log_probs = steps.numbers(role)
    steps.refuse(role, np.isinf(log_probs), "is infinite; log the action's true probability")
    if not densities:
        steps.refuse(role, log_probs > 1e-6, _above_one("pass probabilities as action_prob"))
    return log_probs


def _above_one(remedy: str) -> str:
    return f"means a probability above 1; {remedy}, or declare real-valued actions with clipped="


def _logarithms_are_finer(
    steps: Steps, probs: np.ndarray, log_probs: np.ndarray, half: float
) -> bool:
    """Refuse columns that differ by more than their rounding, and say which to go by."""
    plain, logged = (
        0.5 * 10.0**-decimals if (decimals := rounding.apparent_decimals(values, 6)) else 0.0
        for values in (probs, log_probs)
    )
    slack = max(half, plain) + probs * (logged + 1e-5) + 1e-7 * (probs > 1e-3) + 1e-10
    steps.refuse(
        "action_log_prob",
        np.abs(np.exp(log_probs) - probs) > slack,
        f"is not the logarithm of {steps.names.get('action_prob', 'action_prob')!r}; "
        "keep the column that is right, or name it in columns=",
    )
    return not logged or (plain > logged * probs.min() and not rounding.look_chosen(probs))


def _taken(steps: Steps, table: np.ndarray, actions: np.ndarray | None) -> np.ndarray:
    if table.ndim != 2 or actions is None or actions.dtype.kind not in "biuf" or actions.ndim != 1:
        raise ValueError("action_probs needs a column for each action, and numbered actions")
    steps.refuse(
        "action", ~np.isin(actions, np.arange(table.shape[1])), "has no probability column"
    )
    return table[np.arange(len(table)), actions.astype(int)]


def _all_log_probs(
    steps: Steps, actions: np.ndarray | None, log_probs: np.ndarray
) -> np.ndarray | None:
    if "action_probs" not in steps.roles:
        return None
    table = steps.numbers("action_probs")
    taken = _taken(steps, table, actions)
    wrong = (table < 0) | (np.abs(table @ np.ones(table.shape[1]) - 1) > 1e-6)[:, None]
    steps.refuse("action_probs", wrong, "are not probabilities that sum to 1; log more digits")
    with np.errstate(divide="ignore"):
        wrong = np.abs(np.log(taken) - log_probs) > 1e-6
        steps.refuse("action_probs", wrong, "disagree with action_prob")
        return np.log(table)
