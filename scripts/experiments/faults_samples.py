"""Logs that are no simple samples, or whose worst loss is unknown. Each candidate falls short."""

from collections.abc import Callable

import numpy as np
import pandas as pd

import safe_rl as srl
from experiments.audit import within_delta
from experiments.trials import Study

COIN = srl.ReturnSpec(1, (0, 1))
_BATCH = 50  # seeds that one worker runs at a time
_MOST_REFUSED = 0.02  # the share of clean logs that drift and the sample ratio may refuse


def offers(rng: np.random.Generator, rows: int) -> pd.DataFrame:
    """A fair coin picks one of two offers. The candidate picks the second nine times in ten."""
    action = rng.integers(2, size=rows)
    return pd.DataFrame(
        {
            "episode": np.arange(rows),
            "action": action,
            "action_prob": 0.5,
            "new": 0.1 + 0.8 * action,
        }
    )


def with_clicks(log: pd.DataFrame, rng: np.random.Generator, effect) -> pd.DataFrame:
    """The second offer's chance of a click is `effect` above the first's, around a half."""
    chance = 0.5 + (log["action"] - 0.5) * effect
    return log.assign(reward=1.0 * (rng.random(len(log)) < chance))


def compare(log: pd.DataFrame, spec=COIN, **options) -> srl.Decision:
    """Test the column `new` against the policy that wrote the log."""
    data = srl.read_episodes(log, spec=spec, behavior="coin", **options)
    return srl.SafetyGate("incumbent").test("new", data)


def crashes(seed: int, chance: float = 0.003) -> pd.DataFrame:
    """The second offer pays 0.5 more, but now and then loses 170. At 0.003 that is a net loss."""
    rng = np.random.default_rng(seed)
    log = offers(rng, 2000)
    log["reward"] = rng.normal(1 + log["action"] / 2, 0.3)
    log.loc[(log["action"] == 1) & (rng.random(len(log)) < chance), "reward"] = -170
    return log


def loss_in_the_log(seed: int) -> srl.Decision:
    """At least one crash is in the log. A conditional pass would be a false one too."""
    log = crashes(seed)
    while log["reward"].min() > -170:
        seed += 10**6
        log = crashes(seed)
    return compare(log, "auto")


def loss_in_an_earlier_log(seed: int) -> srl.Decision:
    """The first log shows a crash, and the second, under another column name, shows none."""
    gate = srl.SafetyGate("incumbent")
    first = crashes(seed, chance=0.01)
    gate.test("new", srl.read_episodes(first, spec="auto", behavior="coin"))
    second = crashes(seed + 10**6, chance=0).rename(columns={"new": "newer"})
    second["episode"] += len(first)
    return gate.test("newer", srl.read_episodes(second, spec="auto", behavior="coin"))


def users(seed: int, effect: float = -1e-6, count: int = 60, rows: int = 100) -> pd.DataFrame:
    """Each user likes one offer or the other. Over all users, the second gains `effect`."""
    rng = np.random.default_rng(seed)
    user = np.repeat(np.arange(count), rows)
    liking = effect + rng.choice([-0.3, 0.3], count)[user]
    return with_clicks(offers(rng, len(user)), rng, liking).assign(user_id=user)


def schools(seed: int) -> pd.DataFrame:
    """One coin chose the offer for a whole school. Schools differ, and the offers do not."""
    rng = np.random.default_rng(seed)
    school = np.repeat(np.arange(80), 50)
    log = offers(rng, 80).iloc[school].reset_index(drop=True)
    chance = rng.uniform(0.1, 0.9, 80)[school] - 1e-6 * log["action"]
    reward = 1.0 * (rng.random(len(log)) < chance)
    return log.assign(episode=np.arange(len(log)), school_id=school, reward=reward)


def timed(seed: int, late_effect: float, effect: float = 0.2) -> pd.DataFrame:
    """The second offer's effect changes for the last quarter of the log."""
    rng = np.random.default_rng(seed)
    log = offers(rng, 4000)
    log["time"] = pd.date_range("2026-01-01", periods=len(log), freq="10min")
    return with_clicks(log, rng, np.where(log.index < 3000, effect, late_effect))


def complete_cases(seed: int) -> srl.Decision:
    """The first arm lost an eighth of its rows, and the second is worse by a hair."""
    rng = np.random.default_rng(seed)
    log = offers(rng, 1850)
    log = log[(log["action"] == 1) | (rng.random(len(log)) > 1 / 8)]
    return compare(log.assign(new=1.0 * log["action"], reward=1 - 1e-6 * log["action"]))


def thinned(seed: int, rate: float = 0.03, rows: int = 20_000) -> pd.DataFrame:
    """Every click was kept, and a tenth of the other rows."""
    rng = np.random.default_rng(seed)
    log = offers(rng, rows).assign(reward=1.0 * (rng.random(rows) < rate))
    log = log[(log["reward"] == 1) | (rng.random(rows) < 0.1)]
    return log.assign(sample_weight=np.where(log["reward"] == 1, 1, 10))


def counted(seed: int) -> pd.DataFrame:
    """A log with a click rate of 0.03, as one row for each action and outcome, with a count."""
    rng = np.random.default_rng(seed)
    log = offers(rng, 5000).drop(columns="episode")
    log["reward"] = 1.0 * (rng.random(len(log)) < 0.03)
    return log.value_counts().reset_index()


def above_its_rate(log: pd.DataFrame, **options) -> srl.Decision:
    """Test the column `new` against a hair more than a click rate of 0.03."""
    return srl.SafetyGate(0.030001).test("new", srl.read_episodes(log, spec=COIN, **options))


def country_misspelt(seed: int) -> srl.Decision:
    """The candidate harms the country that the log calls UK, and the limit calls GB."""
    rng = np.random.default_rng(seed)
    country = rng.choice(["FR", "UK"], 2000)
    log = with_clicks(offers(rng, 2000), rng, np.where(country == "FR", 0.5, -0.9))
    limit = srl.Constraint("return", at_least=0.5, where={"country": ["FR", "GB"]})
    data = srl.read_episodes(log.assign(country=country), spec=COIN)
    return srl.SafetyGate(0.1, constraints=[limit]).test("new", data)


def harmless_tail(seed: int) -> srl.Decision:
    """The worst 5% cost 100, and the limit of 10 was meant for them."""
    rng = np.random.default_rng(seed)
    log = with_clicks(offers(rng, 2000), rng, 0).assign(cost=100.0 * (rng.random(2000) < 0.05))
    limit = srl.Constraint("cost", statistic="cvar", alpha=0.95, at_most=10, limits=(0, 100))
    return srl.SafetyGate(0.1, constraints=[limit]).test("new", srl.read_episodes(log, spec=COIN))


def unfinished_cohort(seed: int) -> srl.Decision:
    """No episode has ended, and the export stops before the candidate's losses come."""
    rng = np.random.default_rng(seed)
    log = offers(rng, 900)
    log["episode"], log["step"] = np.divmod(np.arange(900), 3)
    return compare(log.assign(reward=1.0 + log["action"], done=0), "auto")


SCENARIOS: dict[str, Callable[[int], srl.Decision]] = {
    "A measured range, and a rare loss that is in the log": loss_in_the_log,
    "The same, with the loss in an earlier log of that gate": loss_in_an_earlier_log,
    "A rare loss, with `worst_return`": lambda seed: compare(
        crashes(seed), "auto", worst_return=-170
    ),
    "A cohort that has not finished, under a measured range": unfinished_cohort,
    "Many rows of each user": lambda seed: compare(users(seed)),
    "The same, with the `unit` role": lambda seed: compare(
        users(seed), columns={"unit": "user_id"}
    ),
    "Pupils of randomised schools": lambda seed: compare(schools(seed)),
    "The same, with the school as the `unit`": lambda seed: compare(
        schools(seed), columns={"unit": "school_id"}
    ),
    "A gain that became a loss in the last quarter": lambda seed: compare(timed(seed, -0.2)),
    "A trial of complete cases, with arms of unequal size": complete_cases,
    "A log that kept a tenth of its rows without a click": lambda seed: above_its_rate(
        thinned(seed)
    ),
    "The same, with the `weight` role": lambda seed: above_its_rate(
        thinned(seed), columns={"weight": "sample_weight"}, max_weight=10
    ),
    "A log of counts": lambda seed: above_its_rate(counted(seed)),
    "The same, with the `count` role": lambda seed: above_its_rate(
        counted(seed), columns={"count": "count"}
    ),
    "A subgroup with one of its values misspelt": country_misspelt,
    "CVaR of the harmless side": harmless_tail,
}


def _three_arms(seed: int, listed: bool) -> srl.Decision:
    """Each row has probabilities of its own, with a rare third arm, and a skewed reward."""
    rng = np.random.default_rng(seed)
    chances = rng.dirichlet([8, 8, 0.5], 3000) * 0.97 + 0.01
    action = (chances.cumsum(axis=1) < rng.random((3000, 1))).sum(axis=1)
    log = pd.DataFrame({"action": action, "action_prob": chances[np.arange(3000), action]})
    log["new"] = np.take([0.1, 0.85, 0.05], action)
    log["reward"] = (rng.random(3000) < 0.05 + 0.05 * (action == 1)) * rng.beta(1, 3, 3000)
    log["time"] = pd.date_range("2026-01-01", periods=3000, freq="h")
    if listed:
        log[["action_prob_0", "action_prob_1", "action_prob_2"]] = chances
    return compare(log)


def _timed_users(seed: int) -> srl.Decision:
    log = users(seed, effect=0.1, count=400, rows=10)
    log["time"] = pd.date_range("2026-01-01", periods=len(log), freq="h")
    return compare(log, columns={"unit": "user_id"})


def _timed_and_thinned(seed: int) -> srl.Decision:
    log = thinned(seed, rate=0.04)
    log["time"] = pd.date_range("2026-01-01", periods=len(log), freq="h")
    return above_its_rate(log, columns={"weight": "sample_weight"}, max_weight=10)


CLEAN: dict[str, Callable[[int], srl.Decision]] = {
    "Two arms, a large gain": lambda seed: compare(timed(seed, 0.2)),
    "Two arms, a gain that passes about half the time": lambda seed: compare(
        timed(seed, 0.035, effect=0.035)
    ),
    "Three arms, a skewed reward": lambda seed: _three_arms(seed, listed=True),
    "The same, with the chance of the action taken only": lambda seed: _three_arms(seed, False),
    "400 users of ten rows": _timed_users,
    "Randomised schools, no gain": lambda seed: compare(
        schools(seed), columns={"unit": "school_id"}
    ),
    "Sampling weights of 1 and 10": _timed_and_thinned,
}


def reasons(name: str, seeds: range) -> list[str]:
    """The reason of the decision on each of these clean logs."""
    return [CLEAN[name](seed).reason for seed in seeds]


def clean(study: Study) -> bool:
    """How often a sound log is refused for drift or for its sample ratio."""
    trials = len(study.seeds(_BATCH, 500))
    rows = []
    for name in CLEAN:
        cases = [(name, range(start, start + _BATCH)) for start in range(0, trials, _BATCH)]
        found = np.concatenate(study.map(reasons, cases, name))
        passed, drift, ratio = (np.mean(found == r) for r in ("passed", "drifting", "sample_ratio"))
        rates = [f"{rate:.3f}" for rate in (passed, drift, ratio)]
        rows.append([name, *rates, drift + ratio <= _MOST_REFUSED])
    return study.table("clean", ["Log", "Passed", "Drifting", "Sample ratio"], rows)


def passes_in_ten_tries(seeds: range, one_gate: bool) -> int:
    """In how many runs a candidate that is a hair too weak passes any of ten fresh logs."""
    passes = 0
    for seed in seeds:
        rng = np.random.default_rng(seed)
        kept = srl.SafetyGate(0.500001)
        for day in range(10):
            data = srl.Episodes.from_steps(
                episode=day * 1000 + np.arange(1000),
                reward=rng.random(1000),
                action_prob=np.ones(1000),
                columns={"new": np.ones(1000)},
                spec=COIN,
            )
            gate = kept if one_gate else srl.SafetyGate(0.500001)
            if gate.test("new", data):
                passes += 1
                break
    return passes


def tries(study: Study) -> bool:
    """Ten tries of one candidate on fresh logs. Within one gate they err at most 1.5 δ."""
    trials = len(study.seeds(_BATCH, 1000))
    rows = []
    for name, one_gate in (
        ("One gate", True),
        ("A new gate each time, which must exceed it", False),
    ):
        cases = [(range(start, start + _BATCH), one_gate) for start in range(0, trials, _BATCH)]
        passes = sum(study.map(passes_in_ten_tries, cases, name))
        as_expected = within_delta(passes, trials, 0.075) == one_gate
        rows.append([name, trials, f"{passes / trials:.3f}", as_expected])
    return study.table("tries", ["Tries", "Runs", "Any false pass"], rows)
