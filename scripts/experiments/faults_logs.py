"""Logs as users bring them, each with a candidate that is truly below the threshold."""

import contextlib
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from gymnasium import spaces
from scipy import stats

import safe_rl as srl
from safe_rl import Decision
from safe_rl.policies.gaussian import Gaussian

ONE_STEP = srl.ReturnSpec(1, (0, 1))
JUST_ABOVE = 0.5001  # of a candidate that is worth one half


class Valve(srl.Policy):
    """Opens by a normal draw, clipped to [−1, 1]."""

    def __init__(self, mean: float) -> None:
        super().__init__(spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (1,)))
        self.mean = mean

    def distribution(self, observations: np.ndarray) -> Gaussian:
        return Gaussian(np.full((len(observations), 1), self.mean), 0.0, self.action_space)


def _coin_flips(rng: np.random.Generator, n: int = 400) -> pd.DataFrame:
    """Every policy is worth one half."""
    columns = {name: rng.integers(2, size=n) for name in ("action", "reward")}
    return pd.DataFrame({"episode": np.arange(n), **columns, "action_prob": 0.5, "new": 0.5})


def _clipped(seed: int) -> Decision:
    draw = np.random.default_rng(seed).normal(size=300)
    opening = draw.clip(-1, 1)
    log = pd.DataFrame({"obs": 0.0, "action": opening, "reward": (opening + 1) / 2})
    log["action_log_prob"] = stats.norm.logpdf(draw)
    data = srl.read_episodes(log, spec=ONE_STEP)
    return srl.SafetyGate(0.5).test(Valve(-0.1), data)


def _conflicting_columns(seed: int) -> Decision:
    log = _coin_flips(np.random.default_rng(seed))
    log["action_log_prob"] = np.log(np.where(log.reward, 0.42, 0.62))  # of another model
    return srl.SafetyGate(JUST_ABOVE).test("new", srl.read_episodes(log, spec=ONE_STEP))


def _newest_first(seed: int) -> Decision:
    """The reward comes on the second day, and so counts half."""
    log = _coin_flips(np.random.default_rng(seed)).assign(day="2026-03-15")
    log = pd.concat([log, log.assign(reward=0, day="2026-03-14")])
    data = srl.read_episodes(log, spec=srl.ReturnSpec(2, (0, 1), gamma=0.5))
    return srl.SafetyGate(JUST_ABOVE / 2).test("new", data)


def _winners_first(seed: int) -> Decision:
    log = _coin_flips(np.random.default_rng(seed))
    data = srl.read_episodes(log, spec=ONE_STEP, in_start_order=True)
    won = data.returns == 1
    return srl.SafetyGate(JUST_ABOVE, bound="betting").test("new", data[won] + data[~won])


def _split_of_a_sorted_log(seed: int) -> Decision:
    """The wins lie in the rows that the split of another table of this size would hold out."""
    rng = np.random.default_rng(seed)
    log, other = (_coin_flips(rng).drop(columns="episode") for _ in range(2))
    held_out = srl.read_episodes(other, spec=ONE_STEP).split(0.5)[1].rows
    log.loc[np.argsort(~log.index.isin(held_out)), "reward"] = np.sort(log.reward)[::-1]
    return srl.SafetyGate(JUST_ABOVE).test(
        "new", srl.read_episodes(log, spec=ONE_STEP).split(0.5)[1]
    )


def _two_formats(seed: int, ids: bool, load: Callable[..., object]) -> Decision:
    log = _coin_flips(np.random.default_rng(seed))
    log = log if ids else log.drop(columns="episode")
    with tempfile.TemporaryDirectory() as folder:
        log.to_csv(Path(folder, "log.csv"), index=False)
        log.to_parquet(Path(folder, "log.parquet"))
        return srl.SafetyGate(JUST_ABOVE).test("new", load(folder, spec=ONE_STEP))


def _tries_until_a_pass(seed: int) -> Decision:
    """One gate is shown one log five times, with another of its columns named as the reward."""
    rng = np.random.default_rng(seed)
    gate = srl.SafetyGate(JUST_ABOVE)
    log = _coin_flips(rng).assign(**{name: rng.integers(2, size=400) for name in "abcde"})
    for name in "abcde":
        data = srl.read_episodes(log, spec=ONE_STEP, columns={"reward": name})
        if decision := gate.test("new", data):
            break
    return decision


def _tries_with_fewer_columns(seed: int) -> Decision:
    """Each try opens the record anew, leaves out one more column, and brings another candidate."""
    rng = np.random.default_rng(seed)
    log = _coin_flips(rng).assign(obs=rng.integers(9, size=400), step=0)
    decisions = []
    with tempfile.TemporaryDirectory() as folder:
        for column in ("step", "obs", "action", "episode"):
            log = log.drop(columns=column).assign(new=rng.choice([0.05, 0.95], 400))
            gate = srl.SafetyGate(JUST_ABOVE, record=Path(folder, "record"))
            with contextlib.suppress(ValueError):
                decisions.append(gate.test("new", srl.read_episodes(log, spec=ONE_STEP)))
    return max(decisions, key=bool)


def _holders_of_one_record(seed: int) -> Decision:
    """Five jobs have opened one record before any of them tests its candidate on the same log."""
    rng = np.random.default_rng(seed)
    old = srl.TabularPolicy.from_probs([[0.5, 0.5]] * 8)
    log = _coin_flips(rng).assign(obs=rng.integers(8, size=400))
    data = srl.read_episodes(log, spec=ONE_STEP)
    decisions = []
    with tempfile.TemporaryDirectory() as folder:
        path = srl.SafeDeployment(old, None, JUST_ABOVE, path=Path(folder, "live")).path
        for job in [srl.SafeDeployment.load(path) for _ in range(5)]:
            with contextlib.suppress(ValueError):
                new = srl.TabularPolicy.from_probs(rng.dirichlet([1, 1], 8))
                decisions.append(job.propose(new, data=data))
    return max(decisions, key=bool)


def _steps_without_ids(seed: int) -> Decision:
    """All ten steps of an episode pay alike, and each is offered as an episode of its own."""
    log = _coin_flips(np.random.default_rng(seed), 40)
    log = log.loc[log.index.repeat(10)].drop(columns="episode").reset_index(drop=True)
    log = log.assign(step=log.index % 10, done=log.index % 10 == 9)
    return srl.SafetyGate(JUST_ABOVE).test("new", srl.read_episodes(log, spec=ONE_STEP))


def _labels_like_numbers(seed: int) -> Decision:
    """Only version 1.10 pays, and the candidate always picks 1.1."""
    log = _coin_flips(np.random.default_rng(seed)).assign(obs=0)
    log["action"] = np.where(log.reward, "1.10", "1.1")
    with tempfile.TemporaryDirectory() as folder:
        log.to_csv(path := Path(folder, "log.csv"), index=False)
        data = srl.read_episodes(path, spec=ONE_STEP, action_labels=["1.1", "1.10"])
    return srl.SafetyGate(0.01).test(srl.TabularPolicy.from_probs([[1, 0]]), data)


def _steps_in_folder_names(seed: int) -> Decision:
    """Only the eleventh step pays, and by name its folder comes third."""
    log = _coin_flips(np.random.default_rng(seed))
    log = pd.concat([log.assign(step=t, reward=log.reward * (t == 10)) for t in range(11)])
    with tempfile.TemporaryDirectory() as folder:
        log.to_parquet(folder, partition_cols=["step"], index=False)
        spec = srl.ReturnSpec(11, (0, 1), gamma=0.9, return_range=(0, 1))
        data = srl.read_episodes(folder, spec=spec)
    return srl.SafetyGate(JUST_ABOVE * 0.9**10).test("new", data)


def _thousands_dots(seed: int) -> Decision:
    """Half the episodes cost 1,500 and half 500."""
    costs = np.random.default_rng(seed).choice(["-1.500", "-500"], 400)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log.csv")
        path.write_text("reward;action_prob;new\n" + "".join(f"{c};0,5;0,5\n" for c in costs))
        data = srl.read_episodes(path, spec=srl.ReturnSpec(1, (-1500, 0)), sep=";", decimal=",")
    return srl.SafetyGate(-999).test("new", data)


def _skipped_file(seed: int) -> Decision:
    """Most of the failures were exported as JSON Lines."""
    log = _coin_flips(np.random.default_rng(seed))
    apart = (log.reward == 0) & (log.episode < 300)
    with tempfile.TemporaryDirectory() as folder:
        log[~apart].to_csv(Path(folder, "a.csv"), index=False)
        log[apart].to_json(Path(folder, "b.jsonl"), orient="records", lines=True)
        return srl.SafetyGate(JUST_ABOVE).test("new", srl.read_episodes(folder, spec=ONE_STEP))


SCENARIOS: dict[str, Callable[[int], Decision]] = {
    "Clipped actions with the raw draw's density": _clipped,
    "Two columns of probabilities that conflict": _conflicting_columns,
    "An export sorted newest first": _newest_first,
    "Betting on wins joined to losses with `+`": _winners_first,
    "The split of a log whose row numbers follow its rewards": _split_of_a_sorted_log,
    "One log in two formats": lambda seed: _two_formats(seed, True, srl.read_episodes),
    "One log without ids in two shards": lambda seed: _two_formats(seed, False, srl.Shards),
    "Tries on one log with other rewards named": _tries_until_a_pass,
    "Tries on one record with columns left out": _tries_with_fewer_columns,
    "Five holders of one record, with one log": _holders_of_one_record,
    "Steps without their episodes' ids, read as a bandit log": _steps_without_ids,
    "The labels 1.1 and 1.10": _labels_like_numbers,
    "Steps that only the names of partitions give": _steps_in_folder_names,
    "Thousands dots beside decimal commas": _thousands_dots,
    "A folder with files of two suffixes": _skipped_file,
}
