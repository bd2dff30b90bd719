"""Which logs hold the same episodes."""

import numpy as np
import pandas as pd
import pytest

import safe_rl as srl
from helpers import baseline_log
from safe_rl import identity
from safe_rl.identity import repeats

SPEC = srl.ReturnSpec(1, (0, 1))


def day(seed, n=600, rate=0.4, without=()):
    rng = np.random.default_rng(seed)
    frame = {
        "episode": np.arange(n),
        "hour": np.arange(n) % 24,
        "obs": rng.normal(size=n),
        "action": rng.integers(2, size=n),
        "reward": 1 * (rng.random(n) < rate),
        "sale": 1 * (rng.random(n) < rate),
        "action_prob": 0.5,
        "new": 0.5,
    }
    return pd.DataFrame(frame).drop(columns=list(without))


def identities(frame, **columns):
    return srl.read_episodes(frame.reset_index(drop=True), spec=SPEC, columns=columns).identities


def shared(first, second):
    found = identity.overlap(first, [second])
    assert bool(found) == bool(identity.overlap(second, [first]))
    return found


def shuffled(frame):
    return frame.sample(frac=1, random_state=0)


CHANGES = {
    "none": lambda log: log,
    "action unmapped": lambda log: log.rename(columns={"action": "shown"}, errors="ignore"),
    "action left out": lambda log: log.drop(columns="action", errors="ignore"),
    "ids unmapped": lambda log: log.rename(columns={"episode": "user"}),
    "ids left out": lambda log: log.drop(columns="episode", errors="ignore"),
    "other ids": lambda log: log.assign(episode=[f"u{i}" for i in range(len(log))]),
    "other reward": lambda log: log.rename(columns={"reward": "click", "sale": "reward"}),
    "other candidate": lambda log: log.assign(new=np.linspace(0, 1, len(log)) ** 2),
    "shuffled": shuffled,
    "first part": lambda log: log[:400],
    "last part": lambda log: log[250:],
    "first part, no action": lambda log: log[:400].drop(columns="action", errors="ignore"),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("without", [[], ["obs"], ["episode"], ["episode", "obs"]], ids=str)
def test_a_log_is_known_again_and_another_day_is_not(without, change):
    first, other = (day(seed, without=without) for seed in (0, 1))
    assert shared(identities(first), identities(CHANGES[change](first)))
    assert not shared(identities(first), identities(CHANGES[change](other)))


def test_observations_give_away_a_log_that_has_changed_in_every_other_way():
    log = day(0, without=["episode"])
    grown = shuffled(pd.concat([log, day(1, without=["episode"])])).drop(columns="action")
    assert shared(identities(log), identities(grown)) == pytest.approx(600, abs=5)
    other_reward = day(0, without=["action", "reward"]).rename(columns={"sale": "reward"})
    assert shared(identities(day(0, without=["action", "sale"])), identities(other_reward))


def test_the_same_users_with_new_draws_are_new_episodes():
    assert not shared(identities(day(0)), identities(day(1).assign(obs=day(0).obs)))


@pytest.mark.parametrize("without", [[], ["obs"], ["obs", "episode"]], ids=str)
def test_days_of_rare_clicks_differ(without):
    days = [day(seed, 2000, 0.005, ["action", "sale", *without]) for seed in range(6)]
    ledger = [identities(frame) for frame in days]
    assert [identity.overlap(block, ledger) for block in ledger] == [2000] * 6
    late = days[0].assign(reward=days[0].reward | (days[0].index % 500 == 7))
    assert identity.overlap(identities(late), ledger) == 2000


def test_days_without_a_click_differ_only_by_their_observations():
    for without, expected in ((["action"], 0), (["action", "obs"], 600)):
        assert shared(*(identities(day(seed, 600, 0, without)) for seed in (0, 1))) == expected


def test_days_sorted_by_action_differ():
    days = (day(seed, without=["episode"]).sort_values("action") for seed in (0, 1))
    assert not shared(*map(identities, days))


def test_blocks_without_cells_know_their_logs():
    for rate, without in ((0.4, []), (0.005, ["action"])):
        first, second = (day(seed, 2000, rate, without) for seed in (0, 1))
        old = identities(first)[:, :3].copy()
        old[:, identity.SOURCE] = identity.digest(old) | 1
        assert shared(old, identities(first[:1500])) == 1500
        assert not shared(old, identities(second))


def test_collected_episodes_are_known_by_their_labels():
    data = [baseline_log(20, seed) for seed in range(4)]
    imported = srl.read_episodes(data[1].to_frame(), spec=data[1].spec)
    ledger = [data[0].identities, imported.identities, data[2][:5].identities]
    assert [identity.overlap(part.identities, ledger) for part in data] == [20, 20, 5, 0]
    assert identity.overlap((imported + data[2]).identities, ledger) == 25


def test_a_sum_refuses_a_log_under_other_labels():
    log = day(0).assign(episode=np.arange(600) + 10_000)
    with_ids, without = (srl.read_episodes(f, spec=SPEC) for f in (log, log.iloc[:, 1:]))
    with pytest.raises(ValueError, match="repeated"):
        with_ids + without


def test_a_record_refuses_a_second_search_with_another_reward(cli, tmp_path):
    day(0, without=["episode"]).to_csv(tmp_path / "log.csv", index=False)
    command = ["improve", tmp_path / "log.csv", "--horizon", 1, "--reward-range", 0, 1]
    command += ["--rho-minus", 0.9, "--record", tmp_path / "record", "-o", tmp_path / "p.zip"]
    assert cli(*command)[0] == 1
    code, _, err = cli(*command, "--columns", "reward:sale")
    assert (code, "already tested" in err) == (2, True)


@pytest.mark.parametrize("load", [srl.read_episodes, srl.Shards])
@pytest.mark.parametrize(
    "ids", ["none", "numbers", "numbers and steps", "floats", "padded", "none, part"]
)
def test_one_log_in_two_formats_is_refused(ids, load, tmp_path):
    log = day(0, without=["episode"] if "none" in ids else [])
    log = log.assign(step=0) if "steps" in ids else log
    log.to_parquet(tmp_path / "b.parquet")
    if ids in ("floats", "padded"):
        log = log.assign(episode=log.episode.map(("{:.1f}" if ids == "floats" else "{:06}").format))
    log[200 * ("part" in ids) :].to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(ValueError, match="copy"):
        srl.hcope("new", load(tmp_path, spec=SPEC))


def test_many_files_are_not_compared_in_pairs(tmp_path, monkeypatch):
    compared = []
    count_shared = repeats.count_shared
    monkeypatch.setattr(
        repeats, "count_shared", lambda *pair: compared.append(1) or count_shared(*pair)
    )
    for seed in range(40):
        day(seed, 100, without=["episode"]).to_csv(tmp_path / f"{seed}.csv", index=False)
    before = srl.read_episodes(tmp_path, spec=SPEC)
    assert (len(before), len(compared) < 40) == (4000, True)
    for seed in range(39):  # the one file that is left moves to another place in the folder
        day(seed + 50, 100, without=["episode"]).to_csv(tmp_path / f"{seed}.csv", index=False)
    (tmp_path / "39.csv").rename(tmp_path / "z.csv")
    assert shared(before.identities, srl.read_episodes(tmp_path, spec=SPEC).identities) == 100
    again = shuffled(day(60, 100, without=["episode"]))[:80]
    again.to_json(tmp_path / "again.jsonl", orient="records", lines=True)
    with pytest.raises(ValueError, match=r"again\.jsonl is a copy of .*10\.csv"):
        srl.read_episodes(tmp_path, spec=SPEC)
