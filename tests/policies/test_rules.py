"""`RulePolicy`: what it does, and that its text, SQL and JSON say the same."""

import json
import sqlite3
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import safe_rl as srl

LABELS = ['it\'s "new"', "'); DROP TABLE rows; --", "line\nbreak", "0"]
ODD_NAME = 'spend "€"; --'


def split(condition, then, otherwise):
    branches = [each if isinstance(each, dict) else {"action": each} for each in (then, otherwise)]
    return {"if": condition, "then": branches[0], "else": branches[1]}


RULES = split(
    {"feature": "town", "one_of": ["L'Aquila", "Besançon", "7"], "missing": True},
    split(
        {"feature": ODD_NAME, "at_most": 0.1, "missing": True},
        split({"feature": "member", "one_of": [True]}, LABELS[0], LABELS[1]),
        split({"feature": "zone", "one_of": [3, 5]}, LABELS[2], LABELS[3]),
    ),
    split(
        {"feature": ODD_NAME, "at_most": -2},
        split({"feature": "zone", "one_of": [], "missing": True}, LABELS[3], LABELS[0]),
        split({"feature": "member", "one_of": [False], "missing": True}, LABELS[1], LABELS[2]),
    ),
)
CELLS = {
    "town": [
        "L'Aquila",
        " L'Aquila ",
        "l'aquila",
        "Besançon",
        "Besanc\u0327on",
        "7",
        "new",
        "",
        None,
    ],
    ODD_NAME: [0.1, 0.1000001, -2, -2.5, 1e300, None],
    "member": [True, False, None],
    "zone": [3, 4, 5, None],
    "exploration_draw": [0.0, 0.049, 0.05, 0.12, 0.199, 0.2, 0.9],
}
ROWS = pd.MultiIndex.from_product(CELLS.values(), names=CELLS).to_frame(index=False)


def in_sqlite(*expressions):
    with sqlite3.connect(":memory:") as database:
        ROWS.to_sql("rows", database)
        return database.execute(f"SELECT {', '.join(expressions)} FROM rows").fetchall()


def test_the_rules_act_as_they_read():
    policy = srl.RulePolicy(RULES, LABELS)
    row = {"town": None, ODD_NAME: 0.1, "member": True, "zone": None}
    assert policy.act(row).action == LABELS[0]
    assert policy.act(row | {"member": None}).action == LABELS[1]
    assert policy.act(row | {ODD_NAME: 3, "zone": 5}).action == LABELS[2]
    assert policy.act(row | {"town": "Rome", ODD_NAME: -2}).action == LABELS[3]
    assert policy.act(row).log_prob == 0
    assert str(policy).splitlines()[:3] == [
        "if town is \"L'Aquila\" or 'Besançon' or '7' or missing:",
        f"    if {ODD_NAME} <= 0.1 or missing:",
        f"        if member is True: {LABELS[0]!r}",
    ]


def test_sqlite_picks_the_same_action_on_every_row():
    policy = srl.RulePolicy(RULES, LABELS)
    expected = list(policy.act(ROWS).action)
    assert set(expected) == set(LABELS)
    for table in (None, "rows"):
        assert [action for (action,) in in_sqlite(policy.to_sql(table=table))] == expected


def test_postgres_does_too(postgres):
    import psycopg

    policy = srl.RulePolicy(RULES, LABELS)
    rows = ROWS.astype(object).where(ROWS.notna(), None).to_numpy().tolist()
    with psycopg.connect(postgres.new_url().partition("?")[0]) as database:
        database.execute(
            'CREATE TEMP TABLE rows (n serial, town text, "spend ""€""; --" float8, member bool, '
            "zone float8, exploration_draw float8)"
        )
        for row in rows[::7]:
            database.execute("INSERT INTO rows VALUES (DEFAULT, %s, %s, %s, %s, %s)", row)
        found = database.execute(f"SELECT {policy.to_sql()} FROM rows ORDER BY n").fetchall()
    assert [action for (action,) in found] == list(policy.act(ROWS[::7]).action)


def test_exploring_rules_draw_and_log_in_sql_as_they_were_certified():
    policy = srl.RulePolicy(RULES, LABELS, exploration=0.2)
    actions, probs = zip(*in_sqlite(policy.to_sql(), policy.probability_sql()), strict=True)
    draws = ROWS["exploration_draw"].to_numpy()
    greedy = srl.RulePolicy(RULES, LABELS).act(ROWS).action
    drawn = np.take(LABELS, np.minimum(draws / 0.05 + 1e-9, 3).astype(int))
    assert list(actions) == list(np.where(draws < 0.2, drawn, greedy))
    assert probs == pytest.approx(np.exp(policy.log_prob(ROWS, list(actions))))
    assert sorted(set(np.round(probs, 9))) == [0.05, 0.85]


@pytest.mark.parametrize("labels", [[1, 2.5], [True, False]])
def test_labels_that_are_not_text_keep_their_kind(labels):
    policy = srl.RulePolicy(split({"feature": "zone", "at_most": 3}, *labels), labels)
    assert [action for (action,) in in_sqlite(policy.to_sql())] == list(policy.act(ROWS).action)


def test_every_file_gives_the_same_policy_back():
    policy = srl.RulePolicy(RULES, LABELS, exploration=0.1)
    policy.save("rules.zip")
    policy.export("rules.json")
    policy.export("rules.sql")
    text = Path("rules.json").read_text("utf-8")
    for copy in (srl.load_policy("rules.zip"), srl.RulePolicy.from_json(text)):
        assert (copy.fingerprint, str(copy)) == (policy.fingerprint, str(policy))
    assert Path("rules.sql").read_text("utf-8") == policy.to_sql() + "\n"
    with pytest.raises(ValueError, match="have changed"):
        srl.RulePolicy.from_json(json.dumps(json.loads(text) | {"exploration": 0}))


def test_a_policy_with_no_faithful_export_is_refused_by_name():
    function = srl.from_function(lambda rows: [[1, 0]] * len(rows), labels=["a", "b"])
    for name in ("policy.onnx", "policy.sql", "policy.json"):
        with pytest.raises(ValueError, match=r"FunctionPolicy cannot be exported.*RulePolicy"):
            function.export(name)
    with pytest.raises(ValueError, match="Mixture cannot be exported as SQL"):
        srl.policies.exploring(function, 0.1).to_sql()
    with pytest.raises(ValueError, match=r"\.sql or \.json"):
        srl.RulePolicy.always("a", ["a"]).export("policy.onnx")
    assert not list(Path().glob("policy.*"))


@pytest.mark.parametrize(
    ("rules", "match"),
    [
        ({"action": "c"}, "not among"),
        ({"then": "a"}, "give it 'action'"),
        (split({"feature": "x"}, "a", "b"), "a condition is"),
        (split({"feature": "x", "at_most": "5"}, "a", "b"), "finite number"),
        (split({"feature": "x", "one_of": "DE"}, "a", "b"), "list of values"),
        (split({"feature": "x", "one_of": ["DE", 1]}, "a", "b"), "finite number"),
        (split({"feature": "x", "one_of": [""]}, "a", "b"), "is a gap"),
    ],
)
def test_malformed_rules_are_refused(rules, match):
    with pytest.raises(ValueError, match=match):
        srl.RulePolicy(rules, ["a", "b"])


@pytest.mark.parametrize("form", [str, "category", "csv"])
def test_codes_with_leading_zeros_are_tested_as_they_are_served(form):
    rng = np.random.default_rng(0)
    codes = rng.choice(["02134", "07030", "10001"], 900)
    actions = rng.choice(["a", "b"], 900)
    rows = pd.DataFrame({"zip": codes, "action": actions})
    rows["reward"] = 1 * ((codes == "07030") == (actions == "a"))
    if form == "csv":
        rows.to_csv("log.csv", index=False)
    source = "log.csv" if form == "csv" else rows.astype({"zip": form})
    spec = srl.ReturnSpec(1, (0, 1))
    data = srl.read_episodes(source, spec=spec, features=["zip"], propensities=0.5)
    by_hand = srl.RulePolicy(split({"feature": "zip", "one_of": ["07030"]}, "a", "b"), ["a", "b"])
    assert srl.estimate(by_hand, data) == pytest.approx(1)

    found = srl.improve("RulePolicy", data, "best_action").policy
    with sqlite3.connect(":memory:") as database:
        rows.to_sql("rows", database)
        in_sql = database.execute(f"SELECT {found.to_sql()} FROM rows").fetchall()
    assert list(np.ravel(in_sql)) == list(found.act(rows).action) == list(by_hand.act(rows).action)


def test_a_table_that_was_imported_as_text_gets_the_same_actions():
    policy = srl.RulePolicy(RULES, LABELS)
    as_text = ROWS.astype(object).where(ROWS.notna(), "").astype(str)
    with sqlite3.connect(":memory:") as database:
        as_text.to_sql("rows", database)
        found = database.execute(f"SELECT {policy.to_sql()} FROM rows").fetchall()
    assert list(np.ravel(found)) == list(policy.act(ROWS).action)
