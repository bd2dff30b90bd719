"""`RulePolicy`'s share of the possible gain, its time and its SQL; and searches under a budget."""

import sqlite3
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

import safe_rl as srl
from experiments import trial_logs
from experiments.trial_logs import CLICK
from experiments.trials import Study

_ARMS = ["none", "men's", 'women\'s "new"']
_FRESH_ROWS = 20_000
_LEAST_SHARE_OF_GAIN = 0.9
_MOST_TIME_RATIO = 10

# For each problem, the number of the arm that lifts a row's chance of a reward.
_BEST_ARMS: dict[str, Callable[[pd.DataFrame], np.ndarray]] = {
    "A category, then a number with gaps": lambda rows: np.where(
        rows["region"].isin(["south", "d'ouest"]),
        np.where(rows["spend"] > 200, 0, 1),
        np.where(rows["x3"] > -0.4, 2, 1),
    ),
    "Two numbers, neither telling alone": lambda rows: 1 + ((rows["x0"] > 0) ^ (rows["x7"] > 0)),
    "A tenth of the rows": lambda rows: np.where(~rows["is_new"] & (rows["x1"] > 0.84), 2, 1),
}


def _chances(problem: str, rows: pd.DataFrame) -> np.ndarray:
    is_best = np.asarray(_BEST_ARMS[problem](rows))[:, None] == np.arange(len(_ARMS))
    return 0.1 + 0.1 * (rows[["x2"]].to_numpy() > 0) + 0.08 * is_best


def rule_trial(problem: str, size: int, seed: int) -> list[float]:
    """Return the share of the possible gain, the ratio of times, and the rows where SQL differs."""
    rng = np.random.default_rng(seed)
    rows = trial_logs.customers(size, rng, features=20)
    table = trial_logs.run_trial(rows, _chances(problem, rows), _ARMS, rng)
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(Path(folder, "trial.csv"), index=False)
        began = time.process_time()
        options = {"spec": CLICK, "features": list(rows), "propensities": 1 / 3}
        data = srl.read_episodes(Path(folder, "trial.csv"), **options)
        reading = time.process_time() - began
    decision = srl.improve("RulePolicy", data, "best_action")
    time_ratio = (time.process_time() - began) / reading - 1
    if not decision.passed:
        return [0.0, time_ratio, 0]

    fresh = trial_logs.customers(_FRESH_ROWS, rng, features=20)
    chances = _chances(problem, fresh)
    value = (trial_logs.probabilities(decision.policy, fresh, _ARMS) * chances).sum(axis=1).mean()
    best_action = chances.mean(axis=0).max()
    share = (value - best_action) / (chances.max(axis=1).mean() - best_action)

    fresh.loc[::50, "region"] = "never seen"
    fresh.loc[::7, list(fresh.columns[3:])] = np.nan
    with sqlite3.connect(":memory:") as database:
        fresh.to_sql("customers", database)
        found = database.execute(f"SELECT {decision.policy.to_sql()} FROM customers").fetchall()
    return [share, time_ratio, int((np.ravel(found) != decision.policy.act(fresh).action).sum())]


def rules(study: Study) -> bool:
    """Print how rules of depth 2 do against the best single action, where such a tree is best."""
    size = study.size(20_000, 100_000)
    table = []
    for problem in _BEST_ARMS:
        cases = [(problem, size, seed) for seed in study.seeds(1, 5)]
        shares, ratios, differences = np.transpose(study.map(rule_trial, cases, problem))
        is_met = np.mean(shares) >= _LEAST_SHARE_OF_GAIN and np.median(ratios) <= _MOST_TIME_RATIO
        table.append(
            [
                problem,
                f"{shares.mean():.0%} (least {shares.min():.0%})",
                f"{np.median(ratios):.1f}×",
                int(differences.sum()),
                (is_met or study.quick) and not differences.any(),
            ]
        )
    return study.table("rules", ["Best tree", "Gain", "Time", "Rows where SQL differs"], table)


_BUDGET = srl.Constraint("treated", at_most=0.3, limits=(0, 1))
_TOP_QUARTER = 0.6745  # of a standard normal
_LEAST_PASS_SHARE = 0.8
# For each problem: its rows, and what each arm but "none" adds to a row's chance of a reward.
_LIFTS: dict[str, tuple[int, Callable[[pd.DataFrame], list[np.ndarray]]]] = {
    "Gain rises with a number": (8000, lambda rows: [0.2 / (1 + np.exp(-2 * rows["x0"]))]),
    "Gain in one segment": (8000, lambda rows: [0.02 + 0.15 * (rows["x0"] > 0.25)]),
    "Two e-mails, weak differences": (
        64_000,
        lambda rows: [0.07 + 0.03 * (rows["x0"] > 0), 0.02 + 0.05 * rows["is_new"]],
    ),
}


def budget_trial(problem: str, policy: str, seed: int) -> list[float]:
    """Return whether a hand rule and the search pass, and the search's share and two gains.

    The gains are over treating nobody: the search's, and that of giving the same share of rows
    the best treatment at random. The hand rule is tested on as many rows as the search's policy.
    """
    size, lifts_of = _LIFTS[problem]
    rng = np.random.default_rng(seed)

    def draw(n_rows: int) -> tuple[pd.DataFrame, np.ndarray]:
        rows = trial_logs.customers(n_rows, rng, features=6)
        return rows, np.column_stack([np.zeros(n_rows), *lifts_of(rows)])

    rows, lifts = draw(size)
    labels = _ARMS[: lifts.shape[1]]
    table = trial_logs.run_trial(rows, 0.1 + lifts, labels, rng)
    data = srl.read_episodes(table, spec=CLICK, features=list(rows), propensities=1 / len(labels))
    nobody = srl.RulePolicy.always("none", labels)
    low = {"feature": "x0", "at_most": _TOP_QUARTER}
    by_hand = srl.RulePolicy(
        {"if": low, "then": {"action": "none"}, "else": {"action": labels[1]}}, labels
    )
    hand_passes = srl.SafetyGate(nobody, constraints=[_BUDGET]).test(by_hand, data.split(0.5)[1])
    decision = srl.improve(policy, data, nobody, constraints=[_BUDGET])
    if not decision.passed:
        return [hand_passes.passed, False, np.nan, np.nan, np.nan]
    fresh, lifts = draw(_FRESH_ROWS)
    probs = trial_logs.probabilities(decision.policy, fresh, labels)
    share = 1 - probs[:, 0].mean()
    gain = (probs * lifts).sum(axis=1).mean()
    return [hand_passes.passed, True, share, gain, share * lifts.mean(axis=0).max()]


def budgets(study: Study) -> bool:
    """Print how often each search passes under "treat at most 30%", and what it then gains."""
    table = []
    for problem, (size, _) in _LIFTS.items():
        for policy in ("RulePolicy", "LinearPolicy"):
            cases = [(problem, policy, seed) for seed in study.seeds(2, 20 if size < 10**4 else 10)]
            results = np.array(study.map(budget_trial, cases, problem), dtype=float)
            by_hand, searched = results[:, :2].mean(axis=0)
            share, gain, at_random = np.nanmean(results[:, 2:], axis=0)
            is_met = study.quick or (searched >= _LEAST_PASS_SHARE and gain > at_random)
            figures = [
                f"{by_hand:.0%}",
                f"{searched:.0%}",
                f"{share:.1%}",
                f"{gain / at_random:.2f}×",
            ]
            table.append([problem, f"{size:,}", f'`"{policy}"`', *figures, is_met])
    header = ["Trial", "Rows", "Search", "Hand rule passes", "Search passes", "Treated", "Gain"]
    return study.table("budgets", header, table)
