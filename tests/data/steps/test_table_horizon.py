"""The horizon and the worst return of a table under `spec="auto"`."""

import numpy as np
import pandas as pd
import pytest

import safe_rl as srl

EPISODE, STEP = np.divmod(np.arange(300), 3)
LOG = pd.DataFrame({"episode": EPISODE, "step": STEP, "action_prob": 0.5, "new": 0.5})
LOG["reward"] = np.random.default_rng(0).integers(1, 4, size=300)
IS_LAST = STEP == 2


@pytest.mark.parametrize(
    "endings",
    [
        {"done": False},
        {"done": IS_LAST & (EPISODE != 40)},
        {"terminated": False},
        {"terminated": False, "truncated": IS_LAST & (EPISODE != 40)},
    ],
    ids=["none done", "one not done", "none terminated", "one neither"],
)
def test_unfinished_episodes_ask_for_the_horizon(endings):
    frame = LOG.assign(**endings)
    with pytest.raises(ValueError, match=r"unfinished episode.*horizon= \(--horizon\)"):
        srl.read_episodes(frame, spec="auto")
    data = srl.read_episodes(frame, spec="auto", horizon=2)
    assert (data.spec.horizon, data.spec.automatic) == (2, True)
    assert data.returns.tolist() == LOG[STEP < 2].groupby("episode").reward.sum().tolist()
    with pytest.raises(ValueError, match="short of the horizon of 4"):
        srl.read_episodes(frame, spec="auto", horizon=4)


def test_an_envs_own_time_limit_ends_an_episode():
    frame = LOG.assign(terminated=False, truncated=IS_LAST)
    assert srl.read_episodes(frame, spec="auto").spec.horizon == 3
    cut_earlier = frame.drop(index=2).assign(truncated=lambda x: x.truncated | (x.index == 1))
    with pytest.raises(ValueError, match=r"row 1.*unfinished.*horizon="):
        srl.read_episodes(cut_earlier, spec="auto")


def test_terminated_can_be_named():
    frame = LOG.assign(over=IS_LAST, truncated=IS_LAST)
    spec = srl.ReturnSpec(5, (0, 3))
    for columns in ({"terminated": "over"}, {"over": "terminated"}):
        assert srl.read_episodes(frame, spec=spec, columns=columns).terminated.all()
    with pytest.raises(ValueError, match="unfinished"):
        srl.read_episodes(frame, spec=spec, columns={"done": "over"})


def test_files_and_sums_whose_episodes_were_cut_at_different_steps(tmp_path):
    frame = LOG.assign(terminated=False, truncated=IS_LAST)
    short = frame[(EPISODE < 50) & ~IS_LAST].assign(truncated=lambda x: x.step == 1)
    short.to_csv(tmp_path / "a.csv", index=False)
    frame[EPISODE >= 50].to_csv(tmp_path / "b.csv", index=False)
    with pytest.raises(ValueError, match="horizon"):
        srl.hcope("new", srl.Shards(tmp_path, spec="auto"))
    first, second = (srl.read_episodes(path, spec="auto") for path in sorted(tmp_path.iterdir()))
    with pytest.raises(ValueError, match="same horizon="):
        first + second
    assert srl.Shards(tmp_path, spec="auto", horizon=2).spec.horizon == 2


def test_a_worst_return_is_the_ranges_low_end_and_is_checked(tmp_path):
    LOG.to_csv(tmp_path / "log.csv", index=False)
    arrays = {name: LOG[name] for name in ("episode", "reward", "action_prob")}
    srl.read_episodes(LOG, spec="auto").save(tmp_path / "_saved.zip")
    for load in (
        lambda worst: srl.read_episodes(LOG, spec="auto", worst_return=worst),
        lambda worst: srl.read_episodes(tmp_path / "_saved.zip", worst_return=worst),
        lambda worst: srl.Shards(tmp_path, spec="auto", worst_return=worst),
        lambda worst: srl.Episodes.from_steps(**arrays, spec="auto", worst_return=worst),
    ):
        assert (load(-5).spec.low, load(-5).spec.conditional) == (-5, False)
        with pytest.raises(ValueError, match="below worst_return=4"):
            load(4)
    for option in ({"worst_return": -5}, {"horizon": 2}):
        with pytest.raises(ValueError, match="goes with spec='auto'"):
            srl.read_episodes(LOG, spec=srl.ReturnSpec(3, (0, 3)), **option)


def test_the_commands_take_a_horizon_beside_auto(cli, tmp_path):
    LOG.assign(done=0).to_csv(tmp_path / "log.csv", index=False)
    command = ["evaluate", tmp_path / "log.csv", "--column", "new", "--rho-minus", 3]
    code, _, error = cli(*command, "--spec", "auto")
    assert (code, "--horizon" in error) == (2, True)
    assert cli(*command, "--spec", "auto", "--horizon", 3)[0] == 0
    assert cli(*command, "--spec", "auto", "--horizon", 3, "--worst-return", -1000)[0] == 1
