"""A stored function policy loads with the function that was certified, and with no other."""

import subprocess
import sys
import threading
import zipfile

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier

import safe_rl as srl
from safe_rl.policies.rows import made_up

LABELS = ["email", "letter"]
FEATURES = ["age", "income", "city"]
SETTINGS = {"age": 40, "income": 90_000, "city": "Oslo"}


def customers(count):
    """Sorted by age, so that the first rows do not span it."""
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "age": np.sort(rng.integers(18, 70, count)),
            "income": rng.lognormal(10.5, 0.5, count),
            "city": rng.choice(["Lyon", "Oslo", "Cork"], count, p=[0.9, 0.095, 0.005]),
            "action": rng.choice(LABELS, count),
            "action_prob": 0.5,
            "reward": 1.0 * (rng.random(count) < 0.7),
        }
    )


TABLE = customers(10_000)


def read(table, features=FEATURES):
    spec = srl.ReturnSpec(1, (0, 1))
    return srl.read_episodes(table, spec=spec, features=features, action_labels=LABELS)


def rule(rows):
    emails = (rows.age < SETTINGS["age"]) ^ (rows.income > SETTINGS["income"])
    emails ^= rows.city == SETTINGS["city"]
    return np.where(emails.to_numpy()[:, None], [0.9, 0.1], [0.1, 0.9])


def wrapped(function):
    return srl.from_function(function, labels=LABELS)


def certified(function, data=None):
    policy = wrapped(function)
    assert srl.SafetyGate(0.3, record="gate.db").test(policy, data or read(TABLE))
    return policy


def loaded(function, path="gate.db"):
    return srl.load_policy(path, custom_objects={"f": wrapped(function)})


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("change", [{"age": 41}, {"income": 95_000}, {"city": "Cork"}])
def test_a_small_change_makes_another_policy(change, monkeypatch):
    policy = certified(rule)
    wrapped(rule).save("unused.zip")
    for path in ("gate.db", "unused.zip"):
        assert loaded(rule, path).fingerprint == policy.fingerprint
    monkeypatch.setitem(SETTINGS, *change.popitem())
    assert wrapped(rule).fingerprint != policy.fingerprint
    for path in ("gate.db", "unused.zip"):
        with pytest.raises(ValueError, match="none in custom_objects"):
            loaded(rule, path)
    with pytest.raises(ValueError, match="has changed since"):
        policy.save("changed.zip")


@pytest.mark.parametrize("rows", ["age == 69", "city == 'Cork'", "income > 200_000"])
def test_the_probes_reach_the_last_rows_and_the_rare_ones(rows):
    def changed(frame):
        return np.where(frame.eval(rows).to_numpy()[:, None], 0.5, rule(frame))

    certified(rule)
    with pytest.raises(ValueError, match="acts as it did"):
        loaded(changed)


def test_other_code_that_acts_alike_loads_and_is_stored_again():
    policy = certified(rule)
    loaded(lambda rows: rule(rows).tolist()).save("again.zip")
    assert loaded(rule, "again.zip").fingerprint == policy.fingerprint
    with pytest.raises(ValueError, match="acts as it did"):
        loaded(lambda rows: rule(rows)[:, ::-1], "again.zip")
    with pytest.raises(ValueError, match="labels"):
        srl.load_policy("gate.db", custom_objects={"f": srl.from_function(rule, labels=[1, 0])})


def test_a_forest_loads_in_another_process():
    def forest(seed):
        model = RandomForestClassifier(5, max_depth=5, random_state=seed)
        return model.fit(TABLE[["age", "income"]][::20], TABLE.action[::20])

    joblib.dump(forest(0), "forest.joblib")
    policy = certified(forest(0).predict_proba)
    code = (
        "import joblib, safe_rl as srl; "
        "policy = srl.from_function(joblib.load('forest.joblib').predict_proba); "
        "print(policy.fingerprint, srl.load_policy('gate.db', custom_objects={'f': policy}))"
    )
    printed = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True).stdout
    assert printed.decode().count(policy.fingerprint) == 2
    with pytest.raises(ValueError, match="acts as it did"):
        loaded(forest(1).predict_proba)


def test_a_function_that_refuses_some_made_up_rows_and_holds_a_lock():
    def strict(age):
        lock = threading.Lock()

        def function(rows):
            if ((rows.age > 60) & (rows.city == "Oslo")).any():
                raise KeyError("there is no such customer")
            with lock:
                return np.where(rows[["age"]] < age, [0.9, 0.1], [0.1, 0.9])

        return function

    policy = certified(strict(40), read(TABLE.query("age <= 60 or city != 'Oslo'")))
    assert loaded(strict(40)).fingerprint == policy.fingerprint
    with pytest.raises(ValueError, match="acts as it did"):
        loaded(strict(45))


def test_a_file_holds_no_ones_own_values():
    table = TABLE[::20].assign(mail=[f"someone{number}@example.org" for number in range(500)])
    certified(rule, read(table, [*FEATURES, "mail"])).save("policy.zip")
    with zipfile.ZipFile("policy.zip") as file:
        content = b"".join(file.read(name) for name in file.namelist())
    assert "Lyon".encode("utf-32-le") in content
    assert "someone".encode("utf-32-le") not in content
    assert b"someone" not in content
    assert not any(income.tobytes() in content for income in table.income.to_numpy())


def test_made_up_rows_keep_each_columns_type_gaps_and_range():
    frame = pd.DataFrame(
        {
            "flag": np.arange(100) == 3,
            "count": np.arange(100),
            "share": np.where(np.arange(100) == 7, np.nan, np.linspace(-1, 1, 100)),
            "day": np.arange(100).astype("datetime64[D]").astype("datetime64[s]"),
        }
    )
    rows = pd.DataFrame(made_up.rows_like(frame, 400))
    assert rows.dtypes.tolist() == frame.dtypes.tolist()
    assert rows.flag.any()
    assert rows.share.isna().any()
    assert (rows["count"].min(), rows["count"].max()) == (0, 99)
    assert rows.day.between(frame.day.min(), frame.day.max()).all()
