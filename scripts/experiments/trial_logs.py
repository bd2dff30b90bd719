"""Simulated trials of one step with even arms, whose true values are known."""

import numpy as np
import pandas as pd

import safe_rl as srl

CLICK = srl.ReturnSpec(1, (0, 1))
SPEND = srl.ReturnSpec(1, (0, 500))
_MEAN_PURCHASE = 116.86  # of the clipped log-normal in `purchases`


def always(action: int, actions: int) -> srl.Policy:
    """Return the policy that always takes one of some numbered actions."""
    return srl.TabularPolicy.from_probs(np.eye(actions)[[action]])


def purchases(size: int, rng: np.random.Generator) -> np.ndarray:
    """Draw what buyers spend, which is log-normal and cut at the top of `SPEND`."""
    return np.minimum(rng.lognormal(4.4, 0.9, size), SPEND.high)


def arms(means: list[float], size: int, seed: int, spec: srl.ReturnSpec = CLICK) -> srl.Episodes:
    """Return a trial whose arms have these means. Under `SPEND`, they differ in their buyers."""
    rng = np.random.default_rng(seed)
    actions = rng.integers(len(means), size=size)
    if spec == SPEND:
        buys = rng.random(size) < np.take(means, actions) / _MEAN_PURCHASE
        rewards = buys * purchases(size, rng)
    else:
        rewards = rng.random(size) < np.take(means, actions)
    return srl.Episodes.from_steps(
        obs=np.zeros(size, dtype=int),
        action=actions,
        reward=rewards,
        action_prob=1 / len(means),
        spec=spec,
        behavior="trial",
    )


def customers(size: int, rng: np.random.Generator, features: int) -> pd.DataFrame:
    """Draw rows with a category, a skewed number with gaps, a flag, and further numbers."""
    columns = {
        "region": rng.choice(["north", "south", "east", "d'ouest", None], size),
        "spend": np.where(rng.random(size) < 0.1, np.nan, rng.lognormal(5, 1, size).round(2)),
        "is_new": rng.random(size) < 0.5,
    }
    columns |= {f"x{number}": rng.normal(size=size).round(4) for number in range(features - 3)}
    return pd.DataFrame(columns)


def run_trial(
    rows: pd.DataFrame, chances: np.ndarray, labels: list[str], rng: np.random.Generator
) -> pd.DataFrame:
    """Give each row an arm at random. `chances` has its chance of a reward under each arm."""
    arm = rng.integers(len(labels), size=len(rows))
    rewards = rng.random(len(rows)) < chances[np.arange(len(rows)), arm]
    return rows.assign(action=np.take(labels, arm), reward=1 * rewards, treated=1 * (arm > 0))


def probabilities(policy: srl.Policy, rows: pd.DataFrame, labels: list[str]) -> np.ndarray:
    """Return a policy's probability of each action, with shape (rows, actions)."""
    return np.exp([policy.log_prob(rows, [label] * len(rows)) for label in labels]).T
