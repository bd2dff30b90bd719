"""The order of an episode's rows, and of the episodes."""

import numpy as np
import pandas as pd
import pytest

import safe_rl as srl
from helpers import baseline_log
from safe_rl.data.joining import concatenate

SPEC = srl.ReturnSpec(2, (0, 1), gamma=0.5)
# Each user clicks on the first of two visits, which are 20 days apart. So every return is 1.
STARTS = pd.date_range("2026-01-01 09:00", periods=40, freq="7h")
LOG = pd.DataFrame(
    {
        "episode": np.tile(np.arange(40), 2),
        "at": STARTS.append(STARTS + pd.Timedelta(days=20)),
        "reward": np.repeat([1, 0], 40),
        "action_prob": 0.5,
        "new": 0.5,
    }
)
NEWEST_FIRST = LOG[::-1]


def read(source, **options):
    return srl.read_episodes(source, spec=SPEC, **options)


def is_assumed(data):
    return any("order of its steps" in text for text in data.assumptions)


def written(frame, form):
    return frame.assign(at=frame["at"].dt.strftime(form))


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%S.%fZ",
        "%Y/%m/%d",
        "%d/%m/%Y %H:%M",
        "%m/%d/%y %I:%M %p",
        "%d.%m.%Y",
        "%d %b %Y",
        "%B %d, %Y",
        "%a, %d %b %Y %H:%M:%S GMT",
    ],
)
def test_date_time_text_orders_the_steps(form, tmp_path):
    written(NEWEST_FIRST, form).to_csv(tmp_path / "log.csv", index=False)
    data = read(tmp_path / "log.csv")
    assert (set(data.returns), is_assumed(data)) == ({1}, False)


def test_typed_times_offsets_and_json(tmp_path):
    zoned = NEWEST_FIRST.assign(at=NEWEST_FIRST["at"].dt.tz_localize("Asia/Tokyo"))
    zoned.to_parquet(tmp_path / "log.parquet")
    zoned.to_json(tmp_path / "log.jsonl", orient="records", lines=True, date_format="iso")
    for source in (NEWEST_FIRST, tmp_path / "log.parquet", tmp_path / "log.jsonl"):
        assert read(source).fingerprint == read(LOG).fingerprint
    clocks_go_back = ["2026-10-25T02:10+01:00", "2026-10-25T02:50+02:00"]
    assert list(read(LOG.iloc[[40, 0]].assign(at=clocks_go_back)).returns) == [1]


def test_a_number_is_a_time_only_if_it_is_named():
    frame = NEWEST_FIRST.drop(columns="at").assign(time=NEWEST_FIRST.index)
    assert (set(read(frame).returns), is_assumed(read(frame))) == ({0.5}, True)
    named = read(frame, columns={"time": "time"})
    assert (set(named.returns), is_assumed(named)) == ({1}, False)
    arrays = {name: frame[name].to_numpy() for name in ("episode", "reward", "action_prob")}
    for time in (frame.time, list(NEWEST_FIRST["at"]), NEWEST_FIRST["at"].astype(str)):
        assert set(srl.Episodes.from_steps(**arrays, time=time, spec=SPEC).returns) == {1}


def test_day_or_month_first_is_asked_only_where_it_matters():
    frame = LOG.iloc[[40, 0]].assign(at=["01/02/2026", "02/01/2026"])
    with pytest.raises(ValueError, match="day or its month first"):
        read(frame)
    assert list(read(frame, time_format="%d/%m/%Y").returns) == [1]
    assert list(read(frame, time_format="%m/%d/%Y").returns) == [0.5]
    assert list(read(frame.assign(at=["03/02/2026", "02/01/2026"])).returns) == [1]


def test_a_date_with_the_year_first_does_not_settle_the_order_of_day_and_month():
    """2026 is above 12, but it is no day."""
    frame = LOG.iloc[[40, 0, 41, 1]]
    frame = frame.assign(at=["01/02/2026", "02/01/2026", "03/03/2026", "2026-04-04"])
    with pytest.raises(ValueError, match="day or its month first"):
        read(frame)


def test_several_date_time_columns_must_agree_unless_one_is_named():
    frame = NEWEST_FIRST.assign(born=STARTS[NEWEST_FIRST.episode], day=LOG["at"].dt.floor("30D"))
    assert set(read(frame).returns) == {1}
    frame["edited"] = LOG["at"].to_numpy()
    with pytest.raises(ValueError, match="name the time"):
        read(frame)
    assert set(read(frame, columns={"time": "at"}).returns) == {1}


def test_ties_are_assumed_in_order_only_in_a_log_that_runs_forward():
    days = LOG.assign(at=STARTS.floor("D")[LOG.episode]).sort_values("at", kind="stable")
    assert (set(read(days).returns), is_assumed(read(days))) == ({1}, True)
    one_tie = NEWEST_FIRST.assign(at=LOG["at"].mask(LOG.episode == 3, STARTS[3]))
    for frame in (days[::-1], one_tie):
        with pytest.raises(ValueError, match="order is unknown"):
            read(frame)


def test_a_missing_time_does_not_hide_the_order():
    frame = written(LOG, "%Y-%m-%d")
    frame.loc[5, "at"] = None
    assert is_assumed(read(frame))
    for options in ({}, {"columns": {"time": "at"}}):
        with pytest.raises(ValueError, match="row 74, column 'at'"):
            read(frame[::-1], **options)


def test_times_that_contradict_the_steps_are_refused(cli, tmp_path):
    LOG.assign(step=LOG.reward).to_csv(tmp_path / "log.csv", index=False)
    command = ["evaluate", tmp_path / "log.csv", "--column", "new", "--rho-minus", 0.1]
    command += ["--horizon", 2, "--reward-range", 0, 1]
    code, _, err = cli(*command)
    assert (code, "earlier than the step before" in err) == (2, True)
    assert cli(*command, "--columns", "time:")[0] == 0


def test_start_order_is_declared_and_never_inferred():
    assert not read(LOG).in_start_order
    assert read(LOG, in_start_order=True).in_start_order
    with pytest.raises(ValueError, match="against in_start_order"):
        read(NEWEST_FIRST, in_start_order=True)
    data = baseline_log(10)
    assert concatenate([data[:4], data[4:]]).in_start_order
    assert not (data[4:] + data[:4]).in_start_order


def test_files_in_start_order(tmp_path):
    for part in range(8, 12):
        LOG[LOG.episode // 10 == part - 8].to_csv(tmp_path / f"part-{part}.csv", index=False)
    shards = srl.Shards(tmp_path, spec=SPEC, in_start_order=True)
    assert list(shards.map(lambda data: data.identities[0, 0])) == [0, 10, 20, 30]
    assert not any(srl.Shards(tmp_path, spec=SPEC).map(lambda data: data.in_start_order))
    (tmp_path / "part-8.csv").rename(tmp_path / "part-12.csv")
    for load in (srl.Shards, srl.read_episodes):
        with pytest.raises(ValueError, match=r"part-12\.csv.*against in_start_order"):
            srl.hcope("new", load(tmp_path, spec=SPEC, in_start_order=True))


def test_the_split_of_a_sorted_log_without_ids_is_unbiased():
    def sorted_log(wins):
        reward, half = 1.0 * (np.arange(200) < wins), np.full(200, 0.5)
        return srl.Episodes.from_steps(
            reward=reward, action_prob=half, spec=srl.ReturnSpec(1, (0, 1))
        )

    logs = [sorted_log(wins) for wins in range(20, 180)]
    sides = [np.isin(np.arange(200), data.split(0.5)[0].identities[:, 0]) for data in logs]
    assert np.abs(np.mean(sides, axis=0) - 0.5).max() < 0.17  # 4.3 standard errors
    whole = logs[0]
    assert whole[::-1].split(0.5)[0].fingerprint == whole.split(0.5)[0].fingerprint
    assert list(whole[:90].split(0.5)[0].identities[:, 0]) == list(np.flatnonzero(sides[0][:90]))


@pytest.mark.parametrize("form", ["%d/%b/%Y:%H:%M:%S %z", "%Y-%m-%d_%H-%M-%S", "%Y-%m-%d %X PST"])
def test_date_times_of_an_unknown_form_cannot_run_backwards_unnoticed(form):
    moments = pd.date_range("2026-03-01", periods=3, freq="s", tz="UTC").strftime(form)
    log = pd.DataFrame({"episode": 0, "at": moments, "reward": [0, 0, 1], "action_prob": 0.5})
    log["born"], spec = "1990-01-01", srl.ReturnSpec(3, (0, 1), gamma=0.5)
    assert srl.read_episodes(log, spec=spec).returns == 0.25
    with pytest.raises(ValueError, match=r"column 'at'.*set time_format"):
        srl.read_episodes(log[::-1], spec=spec)
    assert srl.read_episodes(log[::-1], spec=spec, time_format=form).returns == 0.25
    assert srl.read_episodes(log[::-1], spec=spec, columns={"time": None}).returns == 1
