import json
import zipfile

import numpy as np
import pytest
from gymnasium import spaces

import safe_rl as srl
from helpers import SIMPLE, AnySpaces, as_steps, baseline_log

DATA = baseline_log(60)


def test_slices_and_sums_keep_episodes_whole():
    joined = DATA[:20] + DATA[20:]
    np.testing.assert_array_equal(joined.observations, DATA.observations)
    np.testing.assert_array_equal(DATA[[7, 3]].returns, DATA.returns[[7, 3]])
    assert joined.fingerprint == DATA[::-1].fingerprint != DATA[1:].fingerprint


def test_a_split_is_permanent(tmp_path):
    DATA[::-1][:40].save(tmp_path / "d")
    train = set(DATA.split(0.4)[0].identities[:, 0])
    again, rest = srl.Episodes.load(tmp_path / "d").split(0.4)
    assert set(again.identities[:, 0]) <= train
    assert not set(rest.identities[:, 0]) & train


def test_repeated_episodes_are_refused():
    imported = srl.Episodes.from_steps(**as_steps(DATA))
    longer_export = srl.Episodes.from_steps(**as_steps(DATA + baseline_log(9, seed=1)))
    for join in (
        lambda: DATA + DATA[:1],
        lambda: DATA + baseline_log(7),
        lambda: DATA[[1, 1]],
        lambda: imported + longer_export,
    ):
        with pytest.raises(ValueError, match="repeated"):
            join()
    # Another log that also numbers its episodes from 0 holds other episodes.
    assert len(imported + srl.Episodes.from_steps(**as_steps(baseline_log(60, seed=1)))) == 120


def test_nested_observations_survive_a_file(tmp_path):
    space = spaces.Dict(a=spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2,))]))
    env = AnySpaces(space, spaces.MultiBinary(2))
    data = srl.collect(env, srl.baseline_policy(env), 5, seed=0)
    data.save(tmp_path / "d")
    loaded = srl.Episodes.load(tmp_path / "d")
    np.testing.assert_array_equal(loaded.observations["a"][1], data.observations["a"][1])
    assert (loaded.spec, loaded.observation_space) == (data.spec, space)


def test_damage_anywhere_is_reported_or_harmless(tmp_path):
    path = tmp_path / "d"
    DATA.save(path)
    whole = path.read_bytes()
    for at in range(0, len(whole), 397):
        for content in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :]):
            path.write_bytes(content)
            try:
                outcome = srl.Episodes.load(path).log_probs.tolist()
            except ValueError as error:
                outcome = "damaged" in str(error)
            assert outcome in (True, DATA.log_probs.tolist())


def test_other_files_are_named(tmp_path):
    srl.baseline_policy(SIMPLE).save(tmp_path / "p")
    with zipfile.ZipFile(tmp_path / "new", "w") as archive:
        archive.writestr("safe_rl.json", json.dumps({"format": 99, "kind": "", "content": 0}))
    for name, message in (("p", "saved policy"), ("new", "upgrade"), ("none", "does not exist")):
        with pytest.raises(ValueError, match=message):
            srl.Episodes.load(tmp_path / name)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def disk_full(*_, **__):
        raise OSError("no space")

    DATA.save(tmp_path / "d")
    monkeypatch.setattr(np.lib.format, "write_array", disk_full)
    with pytest.raises(OSError, match="no space"):
        DATA[:5].save(tmp_path / "d")
    assert len(srl.Episodes.load(tmp_path / "d")) == 60
    assert len(list(tmp_path.iterdir())) == 1


def test_rows_may_come_in_any_order():
    steps = as_steps(DATA)
    order = np.random.default_rng(0).permutation(len(DATA.rewards))
    shuffled = {key: value if key == "spec" else value[order] for key, value in steps.items()}
    assert (
        srl.Episodes.from_steps(**shuffled).fingerprint
        == srl.Episodes.from_steps(**steps).fingerprint
    )


def test_long_episodes_are_cut_and_unchecked_endings_are_stated():
    short = srl.Episodes.from_steps(
        **as_steps(DATA) | {"spec": srl.ReturnSpec(4, (-1, 0), gamma=0.5)}
    )
    assert set(short.returns) == {-1.875}
    unchecked = srl.Episodes.from_steps(**as_steps(DATA) | {"done": None})
    assert "complete" in " ".join(srl.hcope(srl.baseline_policy(SIMPLE), unchecked).notes)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("action_prob", 0, "is 0"),
        ("action_prob", 1.2, "above 1"),
        ("action_prob", -0.7, "log-probabilities"),
        ("action_prob", np.nan, "missing"),
        ("reward", np.nan, "NaN"),
        ("reward", 3, "outside the declared range"),
        ("step", 3.5, "gap"),
        ("done", 1, "later rows"),
    ],
)
def test_bad_cells_are_named(column, value, message):
    steps = as_steps(DATA)
    steps[column] = steps[column].astype(float)
    steps[column][3] = value
    with pytest.raises(ValueError, match=f"row 3, column '{column}'.*{message}"):
        srl.Episodes.from_steps(**steps)


def test_cut_off_episodes_and_missing_probabilities_are_refused():
    cut = {key: value if key == "spec" else value[:-2] for key, value in as_steps(DATA).items()}
    with pytest.raises(ValueError, match="unfinished"):
        srl.Episodes.from_steps(**cut)
    with pytest.raises(ValueError, match="voids the guarantee"):
        srl.Episodes.from_steps(**as_steps(DATA) | {"action_prob": None})
