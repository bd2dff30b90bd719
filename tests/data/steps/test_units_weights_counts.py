"""The roles `unit`, `weight` and `count`, and the errors for columns that look like them."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import safe_rl as srl
from safe_rl import identity

SPEC = srl.ReturnSpec(1, (0, 1))
ROWS = 120
RNG = np.random.default_rng(0)
LOG = pd.DataFrame(
    {
        "episode": np.arange(ROWS),
        "action": RNG.integers(2, size=ROWS),
        "reward": RNG.integers(2, size=ROWS),
        "action_prob": 0.5,
        "new": 0.5,
    }
)
THIRTY_IDS = np.arange(ROWS) % 30
ONE_OR_TEN = np.where(LOG.reward == 1, 1, 10)


def read(source, **options):
    return srl.read_episodes(source, **{"spec": SPEC} | options)


def units(data):
    return data.identities[:, identity.UNIT]


def clopper_pearson(wins, trials):
    return stats.beta.ppf(0.05, wins, trials - wins + 1)


def test_copies_of_a_users_row_are_no_more_evidence_than_one():
    users = LOG.assign(who=LOG.episode)
    copied = users.loc[users.index.repeat(5)].assign(episode=np.arange(5 * ROWS))
    bound = srl.hcope("new", read(copied, columns={"unit": "who"}))
    assert bound.lower == pytest.approx(clopper_pearson(LOG.reward.sum(), ROWS))


def test_a_unit_has_one_hash_however_its_id_is_stored(tmp_path):
    expected = units(read(LOG.assign(who=THIRTY_IDS), columns={"unit": "who"}))
    assert len(set(expected)) == 30
    assert expected.all()
    for ids in (1.0 * THIRTY_IDS, THIRTY_IDS.astype(str), [f" {x:03}" for x in THIRTY_IDS]):
        frame = LOG.assign(who=ids)
        frame.to_csv(tmp_path / "log.csv", index=False)
        for source in (frame, tmp_path / "log.csv"):
            np.testing.assert_array_equal(units(read(source, columns={"unit": "who"})), expected)


def test_long_ids_of_units_agree_between_numbers_and_text():
    ids = np.array([7, 6 * 10**17, 2**62])[np.arange(ROWS) % 3]
    as_numbers = units(read(LOG.assign(who=ids), columns={"unit": "who"}))
    as_text = units(read(LOG.assign(who=ids.astype(str)), columns={"unit": "who"}))
    small_only = units(read(LOG.assign(who=7), columns={"unit": "who"}))
    np.testing.assert_array_equal(as_numbers, as_text)
    assert (len(set(as_numbers)), as_numbers[0]) == (3, small_only[0])


def test_naming_a_unit_or_a_weight_leaves_the_rest_of_an_identity_as_it_was():
    frame = LOG.assign(who=THIRTY_IDS, s=ONE_OR_TEN)
    plain = read(frame).identities
    np.testing.assert_array_equal(read(frame, columns={"unit": "who"}).identities[:, :4], plain)
    weighted = read(frame, columns={"weight": "s"}, max_weight=10)
    np.testing.assert_array_equal(weighted.identities, plain)


@pytest.mark.parametrize(
    ("role", "name", "cells"),
    [
        ("weight", "s", ONE_OR_TEN),
        ("pdrop", "q", 1 - 1 / ONE_OR_TEN),
        ("weight", "pdrop", (1 - 1 / ONE_OR_TEN).astype(np.float32)),
        ("weight", "sampling_prob", 1 / ONE_OR_TEN),
        ("weight", "sample_rate", ONE_OR_TEN),
    ],
)
def test_a_weight_is_one_over_the_chance_of_being_kept(role, name, cells):
    data = read(LOG.assign(**{name: cells}), columns={role: name}, max_weight=10)
    assert data.sampling_weights == pytest.approx(ONE_OR_TEN, rel=1e-5)
    assert data.sampling_weights.max() <= data.max_weight == 10
    true_rate = LOG.reward.sum() / ONE_OR_TEN.sum()
    assert srl.hcope("new", data).estimate == pytest.approx(true_rate, rel=1e-5)


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (ONE_OR_TEN, {"columns": {"weight": "x"}}, "need max_weight"),
        (ONE_OR_TEN, {"columns": {"weight": "x"}, "max_weight": 9}, "above max_weight=9"),
        (ONE_OR_TEN, {"columns": {"weight": "x"}, "max_weight": np.inf}, "finite"),
        (ONE_OR_TEN, {"max_weight": 10}, "no column of sampling weights"),
        (ONE_OR_TEN - 1, {"columns": {"weight": "x"}, "max_weight": 10}, "not positive"),
        (ONE_OR_TEN / 10, {"columns": {"pdrop": "x"}, "max_weight": 10}, r"\[0, 1\)"),
        (ONE_OR_TEN, {"columns": {"weight": "x", "unit": "x"}, "max_weight": 10}, "both"),
        (ONE_OR_TEN / 4, {"columns": {"count": "x"}}, "whole number"),
        (-ONE_OR_TEN, {"columns": {"count": "x"}}, "whole number"),
        (0, {"columns": {"count": "x"}}, "every count is 0"),
        (1e15, {"columns": {"count": "x"}}, "past the limit"),
        (2, {"columns": {"count": "x"}, "max_rows": 239}, "240 rows"),
        (2, {"columns": {"count": "x"}, "in_start_order": True}, "lost their order"),
        (["a", None] * 60, {"columns": {"unit": "x"}}, "row 1, column 'x'.*missing"),
        (1e17 + 32 * THIRTY_IDS, {"columns": {"unit": "x"}}, "lost digits"),
    ],
    ids=range(15),
)
def test_bad_units_weights_and_counts(cells, options, message):
    with pytest.raises(ValueError, match=message):
        read(LOG.assign(x=cells), **options)


@pytest.mark.parametrize("role", ["unit", "weight", "count"])
def test_an_episode_has_one_unit_one_weight_and_one_count(role):
    frame = LOG.assign(episode=LOG.episode // 2, x=2)
    options = {"spec": srl.ReturnSpec(2, (0, 1)), "columns": {role: "x"}}
    options |= {"max_weight": 5} if role == "weight" else {}
    assert len(read(frame, **options)) == (120 if role == "count" else 60)
    frame.loc[7, "x"] = 3
    with pytest.raises(ValueError, match="row 7, column 'x': 3 differs"):
        read(frame, **options)


@pytest.mark.parametrize("ids", [{}, {"episode": list("abc")}])
def test_a_count_is_that_many_episodes(ids):
    frame = pd.DataFrame({"reward": [1, 0, 1], "n": [30, 70, 0], "action_prob": 0.5, "new": 0.5})
    data = read(frame.assign(**ids), columns={"count": "n"})
    assert len(set(data.identities[:, identity.LABEL])) == 100
    assert srl.hcope("new", data).lower == pytest.approx(clopper_pearson(30, 100))
    assert len(read(data.to_frame())) == 100
    with pytest.raises(ValueError, match="repeated"):
        data + read(frame.assign(**ids), columns={"count": "n"})


def test_counted_episodes_of_several_steps_keep_their_steps():
    data = srl.Episodes.from_steps(
        episode=["a", "b", "a"],
        step=[1, 0, 0],
        reward=[1, 1, 0],
        action_prob=[0.5] * 3,
        count=[2, 3, 2],
        spec=srl.ReturnSpec(2, (0, 1), gamma=0.5),
    )
    assert data.returns.tolist() == [0.5, 0.5, 1, 1, 1]


@pytest.mark.parametrize("ids", [{}, {"episode": [0, 1]}])
def test_the_split_of_counted_rows_favours_no_row(ids):
    """If every table were split at the same copies, the first 40 would always lean one way."""
    frame = pd.DataFrame({"reward": [1, 0], "action_prob": 0.5, **ids})
    shares = []
    for wins in range(40, 100):
        data = read(frame.assign(n=[wins, 50]), columns={"count": "n"})
        shares.append(identity.position(data.identities[1:40]) < 0.5)
    assert np.abs(np.mean(shares, axis=0) - 0.5).max() < 0.26  # four standard errors


@pytest.mark.parametrize("role", ["unit", "weight"])
def test_roles_survive_slices_sums_files_and_tables(role, tmp_path):
    frame = LOG.assign(user_id=1 + THIRTY_IDS, seq=ROWS - LOG.episode)
    options = {"max_weight": 30} if role == "weight" else {}
    no_unit = {"unit": None} if role == "weight" else {}
    data = read(frame, columns={role: "user_id", "time": "seq"} | no_unit, **options)
    data.save(tmp_path / "saved.zip")
    data.to_frame().drop(columns="user_id").to_csv(tmp_path / "table.csv", index=False)
    copies = [data[:50] + data[50:], read(tmp_path / "saved.zip"), read(tmp_path / "table.csv")]
    for copy in copies:
        assert srl.hcope("new", copy).lower == pytest.approx(srl.hcope("new", data).lower)
        assert copy.start_times.tolist() == frame.seq.tolist()
        assert copy.max_weight == data.max_weight
    assert srl.hcope("new", data).lower != pytest.approx(srl.hcope("new", read(LOG)).lower)


def test_weighted_episodes_do_not_join_unweighted_ones():
    weighted = read(LOG[:60].assign(s=2), columns={"weight": "s"}, max_weight=2)
    with pytest.raises(ValueError, match="only some"):
        weighted + read(LOG[60:])
    heavier = read(LOG[60:].assign(s=5), columns={"weight": "s"}, max_weight=7)
    assert (weighted + heavier).max_weight == 7


UNITS = "user_id UserID user.id userId uid customer visitor_uuid cust_no device_id cookie patient"
UNITS += " hashed_user_id user_pseudo_id household school_id id_client account_number username"
WEIGHTS = "sample_weight SamplingWeight survey_wt weights pweight sample_rate downsampling_factor"
COUNTS = "count Count n freq n_rows row_count num_episodes multiplicity"
HARMLESS = "item_id product_id campaign_id variant_id ad_unit_id experiment_id sku weight weight_kg"
HARMLESS += " body_weight birth_weight click_count n_items user_age user_segment device_type county"
HARMLESS += " household_size fluid_id discount"


@pytest.mark.parametrize(
    ("role", "names"), [("unit", UNITS), ("weight", WEIGHTS), ("count", COUNTS)]
)
def test_a_column_that_looks_like_a_role_is_an_error_until_it_is_answered(role, names):
    for name in names.split():
        frame = LOG.assign(**{name: 1 + THIRTY_IDS})
        with pytest.raises(ValueError, match=f"'{role}': '{name}'.*'{role}': None"):
            read(frame)
    assert len(read(frame, columns={role: None})) == ROWS
    assert len(read(frame, features=[name])) == ROWS
    assert len(read(frame, signals=[name])) == ROWS
    assert len(read(frame.assign(**{name: 3}))) == ROWS


def test_harmless_columns_raise_nothing():
    frame = LOG.assign(**dict.fromkeys(HARMLESS.split(), THIRTY_IDS))
    frame["device"] = RNG.choice(["mobile", "Smart TV", "other"], ROWS)
    frame["customer"] = RNG.choice(["new", "returning"], ROWS)
    frame["member"] = RNG.integers(2, size=ROWS)
    frame["subject"] = RNG.choice(["Hello there", "50% off"], ROWS)
    frame["account"] = RNG.choice([10.5, 99.95], ROWS)
    frame["user_id"] = [f"u{row}" if row % 2 else None for row in range(ROWS)]
    assert len(read(frame)) == ROWS


def test_an_id_must_repeat_across_episodes_and_not_only_within_one():
    frame = LOG.assign(episode=LOG.episode // 2, user_id=LOG.episode // 2)
    assert len(read(frame, spec=srl.ReturnSpec(2, (0, 1)))) == 60
    frame.loc[9, "user_id"] = 0
    with pytest.raises(ValueError, match="'user_id' repeats"):
        read(frame, spec=srl.ReturnSpec(2, (0, 1)))


def test_few_named_schools_a_chance_of_dropping_and_weights_with_gaps():
    for column in (
        {"school": RNG.choice(["North", "South", "Hill"], ROWS)},
        {"pdrop": 0.9 * LOG.reward},
        {"sample_weight": np.where(LOG.reward == 1, np.nan, 10)},
    ):
        with pytest.raises(ValueError, match=f"the column '{min(column)}'"):
            read(LOG.assign(**column))


@pytest.mark.parametrize(
    ("column", "name"),
    [
        ({"user_id": [bytes([255, number]) for number in THIRTY_IDS + 100]}, "user_id"),
        ({"context": [{"user": {"id": number}} for number in THIRTY_IDS]}, "context.user.id"),
    ],
)
def test_ids_in_bytes_and_in_records(column, name):
    with pytest.raises(ValueError, match=f"'unit': '{name}'"):
        read(LOG.assign(**column))
    assert len(set(units(read(LOG.assign(**column), columns={"unit": name})))) == 30
    declined = read(LOG.assign(**column), columns={"unit": None})
    np.testing.assert_array_equal(declined.identities, read(LOG).identities)


def test_arrays_are_asked_too():
    arrays = {"reward": LOG.reward, "action_prob": LOG.action_prob, "spec": SPEC}
    arrays["columns"] = {"user_id": THIRTY_IDS}
    with pytest.raises(ValueError, match=r"pass unit=.*pass unit=False"):
        srl.Episodes.from_steps(**arrays)
    assert len(set(units(srl.Episodes.from_steps(**arrays, unit=THIRTY_IDS)))) == 30
    assert identity.units(srl.Episodes.from_steps(**arrays, unit=False).identities) is None


@pytest.mark.parametrize("load", [srl.read_episodes, srl.Shards])
@pytest.mark.parametrize(
    ("name", "cells", "options"),
    [
        ("user_id", np.arange(ROWS) % 60, {"columns": {"unit": "user_id"}}),
        ("school_id", np.arange(ROWS) // 60, {"columns": {"unit": "school_id"}}),
        ("count", 1 + np.arange(ROWS) // 60, {"columns": {"count": "count"}}),
        (
            "sample_weight",
            1 + np.arange(ROWS) // 60,
            {"columns": {"weight": "sample_weight"}, "max_weight": 2},
        ),
    ],
)
def test_what_shows_only_across_files(load, name, cells, options, tmp_path):
    frame = LOG.assign(**{name: cells})
    frame[:60].to_csv(tmp_path / "a.csv", index=False)
    frame[60:].to_parquet(tmp_path / "b.parquet")
    assert len(read(tmp_path / "a.csv")) == 60
    with pytest.raises(ValueError, match=f"the column '{name}'"):
        srl.hcope("new", load(tmp_path, spec=SPEC))
    found = srl.hcope("new", load(tmp_path, spec=SPEC, **options))
    assert found.lower == pytest.approx(srl.hcope("new", read(frame, **options)).lower)


def test_a_role_set_to_none_is_not_looked_for():
    frame = LOG.assign(done="maybe", step=7, obs="text")
    data = read(frame, columns={"done": None, "step": None, "obs": None, "episode": None})
    assert data.observations is None
    assert {"done", "step", "obs", "episode"} <= set(data.columns)
    with pytest.raises(ValueError, match="reward no name"):
        read(frame, columns={"reward": None})


def test_a_column_called_count_or_weight_can_still_be_renamed_to_a_role():
    frame = LOG.rename(columns={"reward": "count"}).assign(weight=THIRTY_IDS)
    data = read(frame, columns={"count": "reward", "weight": "obs"})
    assert data.rewards.tolist() == LOG.reward.tolist()
    assert data.observations.tolist() == THIRTY_IDS.tolist()


def test_the_commands_take_the_roles(cli, tmp_path):
    LOG.assign(sample_weight=ONE_OR_TEN).to_csv(tmp_path / "log.csv", index=False)
    command = ["evaluate", tmp_path / "log.csv", "--column", "new", "--rho-minus", 0.3]
    command += ["--horizon", 1, "--reward-range", 0, 1, "--columns", "reward:reward"]
    code, _, error = cli(*command)
    assert (code, "--columns weight:sample_weight --max-weight" in error) == (2, True)
    assert cli(*command, "--columns", "weight:")[0] == 0
    assert cli(*command, "weight:sample_weight", "--max-weight", 10)[0] == 1
