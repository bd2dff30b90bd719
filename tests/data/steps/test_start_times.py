"""When a log's episodes began, which the test for drift reads."""

import numpy as np
import pandas as pd
import pytest

import safe_rl as srl

SPEC = srl.ReturnSpec(1, (0, 1))
RNG = np.random.default_rng(0)
MOMENTS = pd.date_range("2026-01-05", periods=40, freq="D")[RNG.permutation(40)]
SECONDS = (MOMENTS - pd.Timestamp(0)).total_seconds().to_numpy()
LOG = pd.DataFrame({"episode": np.arange(40), "reward": RNG.integers(2, size=40)})
LOG["action_prob"] = 0.5


def starts(frame, **options):
    return srl.read_episodes(frame, **{"spec": SPEC} | options).start_times


@pytest.mark.parametrize(
    "form",
    ["%Y-%m-%dT%H:%M:%SZ", "%d/%m/%Y", "%m/%d/%y %I:%M %p", "%d %b %Y", "%Y-%m-%d %X PST"],
)
def test_date_times_become_seconds(form):
    assert starts(LOG.assign(seen=MOMENTS.strftime(form))).tolist() == SECONDS.tolist()


@pytest.mark.parametrize("form", ["%d/%m/%Y", "%m/%d/%Y"])
def test_a_few_dates_with_the_year_first_keep_their_month(form):
    seen = MOMENTS.strftime(form).where(MOMENTS != "2026-02-03", "2026-02-03")
    assert starts(LOG.assign(seen=seen)).tolist() == SECONDS.tolist()


@pytest.mark.parametrize("cell", ["20260301", "1.2.3", "10.2.14", "1-2-3"])
def test_ids_and_versions_that_a_date_parser_accepts_are_no_times(cell):
    assert starts(LOG.assign(build=cell)) is None


@pytest.mark.parametrize("cell", ["15 janvier 2026", "0000-00-00"])
def test_dates_that_no_parser_reads_are_refused_and_not_ignored(cell):
    with pytest.raises(ValueError, match="unknown form"):
        starts(LOG.assign(date=cell))


def test_an_episode_starts_with_its_first_step():
    first = LOG.assign(at=MOMENTS)
    frame = pd.concat([first.assign(at=MOMENTS + pd.Timedelta(days=90)), first])
    assert starts(frame, spec=srl.ReturnSpec(2, (0, 1))).tolist() == SECONDS.tolist()


def test_the_time_column_is_chosen_by_its_name_and_its_cells():
    born = MOMENTS - pd.Timedelta(days=9000)
    bought = MOMENTS.where(LOG.reward == 1)
    frame = LOG.assign(birthDate=born, bought=bought, time=RNG.exponential(size=40))
    assert starts(frame) is None
    assert starts(frame.assign(seen=MOMENTS)).tolist() == SECONDS.tolist()
    assert starts(frame.assign(seen=born, created_at=MOMENTS)).tolist() == SECONDS.tolist()
    assert starts(frame.assign(seen=MOMENTS), columns={"time": None}) is None
    assert starts(frame, columns={"time": "time"}).tolist() == frame.time.tolist()


@pytest.mark.parametrize(
    ("name", "cells"),
    [("time", 1000 * SECONDS), ("timestamp", SECONDS - SECONDS.min()), ("day", np.arange(40) // 7)],
)
def test_numbers_that_are_plainly_moments_are_start_times(name, cells):
    assert starts(LOG.assign(**{name: cells})).tolist() == cells.tolist()


def test_unknown_times_are_nan_and_unreadable_ones_an_error():
    timed = srl.read_episodes(
        LOG[:20].assign(time=MOMENTS[:20].where(LOG.index[:20] > 0)), spec=SPEC
    )
    joined = timed + srl.read_episodes(LOG[20:], spec=SPEC)
    assert np.flatnonzero(~np.isnan(joined.start_times)).tolist() == list(range(1, 20))
    with pytest.raises(ValueError, match=r"'note' holds times of an unknown form"):
        starts(LOG.assign(note="soon"), columns={"time": "note"})


def test_every_shard_reads_its_days_and_months_alike(tmp_path):
    days = pd.to_datetime(["2026-01-12", "2026-02-01", "2026-02-03", "2026-02-20"])
    for number, day in enumerate(days):
        part = LOG[10 * number : 10 * number + 10].assign(date=day.strftime("%d/%m/%Y"))
        part.to_csv(tmp_path / f"{number}.csv", index=False)
    found = srl.Shards(tmp_path, spec=SPEC).map(lambda data: data.start_times[0])
    assert list(found) == [day.timestamp() for day in days]
    (tmp_path / "3.csv").unlink()
    for load in (srl.read_episodes, srl.Shards):
        with pytest.raises(ValueError, match="day or its month first"):
            load(tmp_path, spec=SPEC).first()


def test_zone_names_are_never_dropped_to_order_steps():
    """The clocks went back between these steps, so without their zones they would swap."""
    frame = pd.DataFrame({"episode": 0, "reward": [1, 0], "action_prob": 0.5})
    frame["at"] = ["2026-11-01 01:50 PDT", "2026-11-01 01:10 PST"]
    with pytest.raises(ValueError, match="unknown form"):
        srl.read_episodes(frame, spec=srl.ReturnSpec(2, (0, 1), gamma=0.5))
