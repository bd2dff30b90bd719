"""Raw features, users' own models, and choosing among several."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import safe_rl as srl
from helpers import assert_mean
from safe_rl.envs import offers
from safe_rl.policies.rows.forest import Forest

NAMES = {"episode": "customer", "action": "offer", "reward": "sale"}
TABLE, EARLIER = offers.log(8000, 0), offers.log(3000, 1)
ROW = {"country": "DE", "income": 20_000, "age": 31, "member": False}


def read(source=TABLE, **options):
    usual = {"columns": NAMES, "features": offers.FEATURES, "behavior": "v1"}
    return srl.read_episodes(source, spec=srl.ReturnSpec(1, (0, 1)), **usual | options)


def fixed(*probs, labels=offers.OFFERS):
    return srl.from_function(lambda rows: np.tile(probs, (len(rows), 1)), labels=labels)


def oracle(rows):
    return np.eye(3)[offers.chances(rows).argmax(axis=1)]


DATA = read()


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def found():
    return srl.improve("LinearPolicy", DATA, "incumbent").policy


def share_of_the_gain(policy):
    rows = offers.customers(3000, np.random.default_rng(9))
    probs = np.exp([policy.log_prob(rows, [x] * len(rows)) for x in offers.OFFERS]).T
    old, new, best = (
        (p * offers.chances(rows)).sum() for p in (offers.logging_probs(rows), probs, oracle(rows))
    )
    return (new - old) / (best - old)


def test_improve_finds_the_category_and_the_threshold(found):
    assert share_of_the_gain(found) > 0.7


def test_the_policy_takes_raw_rows_and_gives_labels_after_loading_too(found):
    found.save("policy")
    policy = srl.load_policy("policy")
    assert policy.fingerprint == found.fingerprint
    step = policy.act(ROW, rng=0)
    assert step.action == "coupon"
    for alike in (pd.Series(ROW), ROW | {"age": "31", "member": "false", "tags": ["a", "b"]}):
        assert policy.act(alike, rng=0) == step
    assert policy.log_prob(ROW, "coupon") == pytest.approx(step.log_prob)
    odd = [
        ROW | {"country": "Mars"},
        ROW | {"country": None, "income": np.nan},
        ROW | {"age": 1e99},
    ]
    for batch in (odd, pd.DataFrame(odd)):
        assert set(policy.predict(batch, rng=0)[0]) <= set(offers.OFFERS)
    assert srl.SafeDeployment(policy, spec=DATA.spec).act(ROW, rng=0) == step
    for row, message in (
        ({"country": "DE"}, "reads 'income'"),
        (ROW | {"age": "old"}, "age is 'old'"),
        ([1, 2], "named features"),
    ):
        with pytest.raises(ValueError, match=message):
            policy.act(row)


def test_what_is_served_is_what_was_tested_and_no_test_row_shaped_it(found):
    fresh = read(EARLIER.iloc[::-1], action_labels=["email", "call", "coupon"])
    ratios = np.exp(found.log_prob(EARLIER, EARLIER.offer)) / EARLIER.action_prob
    assert srl.estimate(found, fresh, estimator="is") == pytest.approx(
        (ratios * EARLIER.sale).mean()
    )
    tested = ~np.isin(DATA.identities[:, 0], DATA.split(0.5)[0].identities[:, 0])
    altered = TABLE.assign(
        income=TABLE.income.mask(tested, 1), country=TABLE.country.mask(tested, "X")
    )
    other = srl.improve("LinearPolicy", read(altered), -1).policy
    assert json.dumps(other.encoding.to_state(), default=np.ndarray.tolist) == json.dumps(
        found.encoding.to_state(), default=np.ndarray.tolist
    )


def test_a_forest_as_arrays_predicts_as_scikit_learn_does(monkeypatch):
    models, fit = [], RandomForestRegressor.fit
    monkeypatch.setattr(RandomForestRegressor, "fit", lambda m, *x: models.append(m) or fit(m, *x))
    x = np.random.default_rng(0).normal(size=(900, 3))
    forest = Forest.fitted(x[:600], np.sin(3 * x[:600, :2]))
    assert forest(x[600:]) == pytest.approx(models[0].predict(x[600:]))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("MlpPolicy", {"search": "cma"}),
        ("TabularPolicy", {"features": ["country", "member"]}),
        (fixed(0.3, 0.35, 0.35), {}),
    ],
    ids=["network", "table", "function"],
)
def test_other_starts_and_numbers_as_labels(name, options):
    search = options.pop("search", "gradient")
    table = TABLE.assign(offer=TABLE.offer.map({"call": 10, "coupon": 0.5, "email": 30}))
    data = read(table if isinstance(name, str) else TABLE, **options)
    decision = srl.improve(name, data, TABLE.sale.mean(), search=search)
    coupon = 0.5 if isinstance(name, str) else "coupon"
    assert np.exp(decision.policy.log_prob(ROW, coupon)) > 0.5


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx", "zip"])
def test_features_come_back_alike_from_every_format(suffix):
    table = TABLE[:200].assign(member=TABLE.member[:200].astype(object).mask(TABLE.age[:200] > 70))
    table.loc[5, "country"], table.loc[6, "country"] = None, "NA"
    clean, path = read(table), f"log.{suffix}"
    if suffix == "zip":
        clean.save(path)
    else:
        options = {"na_rep": ""} if suffix != "parquet" else {}
        getattr(table, f"to_{suffix}".replace("xlsx", "excel"))(path, index=False, **options)
    again = srl.Episodes.load(path) if suffix == "zip" else read(path)
    np.testing.assert_equal(again.observations, clean.observations)
    assert again.observations["country"][5:7].tolist() == ["", "NA"]
    assert again.fingerprint == read(table, features=[]).fingerprint


def test_gaps_written_as_words_are_gaps_and_ambiguous_numbers_are_errors():
    income = TABLE.income.astype(object)
    words = read(TABLE.assign(income=income.fillna("NA").astype(str)))
    np.testing.assert_equal(words.observations["income"], TABLE.income.to_numpy())
    for cells, message in (
        (income.map("{:.1f}".format).str.replace(".", ","), "decimal=','"),
        (income.mask(TABLE.index == 9, "lots"), "row 9, column 'income': 'lots'"),
    ):
        with pytest.raises(ValueError, match=message):
            read(TABLE.assign(income=cells))


@pytest.mark.parametrize(
    ("feature", "message"),
    [
        ("offer", "also the log's action"),
        ("Sale", "also the log's reward"),
        ("action_prob", "also the log's action_prob"),
        ("bought", "a copy of the reward"),
        ("customer", "episode's id"),
        ("height", "no column 'height'"),
    ],
)
def test_features_that_no_policy_could_have(feature, message):
    with pytest.raises(ValueError, match=message):
        read(TABLE[:99].assign(bought=TABLE.sale[:99]), features=["age", feature])


def pipelines():
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    columns = make_column_transformer((OneHotEncoder(), ["country"]), (numbers, ["age", "income"]))
    trees = HistGradientBoostingClassifier(max_iter=10, categorical_features=["country"])
    return make_pipeline(columns, LogisticRegression()), trees


@pytest.mark.parametrize("model", pipelines(), ids=["pipeline", "boosting"])
def test_a_scikit_learn_model_is_scored_as_it_predicts(model):
    sold, columns = EARLIER[EARLIER.sale == 1], ["income", "age", "country"]
    model.fit(sold[columns], sold.offer)
    policy = srl.from_function(model.predict_proba, labels=model.classes_)
    probs = model.predict_proba(TABLE[columns])
    taken = probs[np.arange(len(TABLE)), np.searchsorted(model.classes_, TABLE.offer)]
    model.fit(EARLIER[columns], EARLIER.offer)  # which must not reach the policy
    by_column = srl.hcope("new", read(TABLE.assign(new=taken)))
    assert srl.hcope(policy, DATA).lower == pytest.approx(by_column.lower)
    assert policy.act(ROW | {"income": None}).action in offers.OFFERS
    policy.save("model")
    assert (
        srl.load_policy("model", custom_objects={"model": policy}).fingerprint == policy.fingerprint
    )
    with pytest.raises(ValueError, match="holds a function"):
        srl.load_policy("model", custom_objects={"model": fixed(1, 0, 0)})


def test_labels_may_come_in_any_order_or_leave_an_action_out():
    names = [f"p_{offer}" for offer in offers.OFFERS]
    table = TABLE.assign(**dict(zip(names, offers.logging_probs(TABLE).T, strict=True)))
    listed = read(table, columns=NAMES | {"action_probs": names}, action_labels=offers.OFFERS)
    alike = [
        fixed(0.7, 0, 0.3),
        fixed(0.3, 0.7, 0, labels=["email", "call", "coupon"]),
        fixed(0.3, 0.7, labels=["email", "call"]),
    ]
    for data in (DATA, listed):
        assert len({round(srl.hcope(p, data, estimator="is").lower, 9) for p in alike}) == 1
    budgeted = srl.estimators.Budgeted(2, 0.3)
    first, second = (srl.hcope(p, listed, estimator=budgeted).lower for p in alike[:2])
    assert first == pytest.approx(second)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (fixed(0.5, 0.4, 0.3), "sum to 1"),
        (fixed(1.5, -0.5, 0), "at least 0"),
        (fixed(np.nan, 0.5, 0.5), "sum to 1"),
        (fixed(0.5, 0.5), "a column of probabilities for each"),
        (fixed(0.2, 0.3, 0.5, labels=["call", "Coupon", "email"]), "do not match"),
        (fixed(0.2, 0.3, 0.5, labels=[0, 1, 2]), "do not match"),
        (fixed(0.2, 0.3, 0.4, 0.1, labels=[*offers.OFFERS, "visit"]), "do not match"),
        (fixed(0.2, 0.3, 0.5, labels=None), "labels"),
        (
            srl.from_function(lambda rows: ["call"] * len(rows), labels=offers.OFFERS),
            "predict_proba",
        ),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_functions_that_are_no_policy_for_the_log(policy, message):
    with pytest.raises(ValueError, match=message):
        srl.hcope(policy, DATA)


def test_select_ships_the_best_for_one_delta_and_only_once():
    best = srl.from_function(oracle, labels=offers.OFFERS)
    candidates, gate = [fixed(1, 0, 0), best, fixed(0, 1, 0)], srl.SafetyGate("incumbent")
    decision = gate.select(candidates, DATA)
    assert (decision.policy, decision.choice, gate.delta_spent) == (best, 1, 0.05)
    assert (
        decision.bound.lower == srl.SafetyGate("incumbent", 0.05 / 3).test(best, DATA).bound.lower
    )
    with pytest.raises(ValueError, match="already tested"):
        gate.select(candidates[:2], DATA)


def test_select_among_twenty_that_fall_just_short_errs_at_most_delta():
    from experiments.audit_tables import selections

    chosen, naive = selections(range(25), 200, delta=0.2)
    assert (
        stats.binomtest(chosen, 25, 0.2, "greater").pvalue
        > 0.01
        > stats.binomtest(naive, 25, 0.2, "greater").pvalue
    )


def test_estimated_propensities_are_near_the_truth_and_never_exact():
    bare = TABLE.drop(columns="action_prob")
    with pytest.raises(ValueError, match="propensities='estimate'"):
        read(bare)
    data, best = (
        read(bare, propensities="estimate"),
        srl.from_function(oracle, labels=offers.OFFERS),
    )
    assert np.abs(np.exp(data.log_probs) - TABLE.action_prob).mean() < 0.04
    data.save("log.zip")
    exported = srl.read_episodes(data.to_frame(), spec=data.spec, features=offers.FEATURES)
    for log, policy in (
        (srl.Episodes.load("log.zip"), best),
        (exported, fixed(1, 0, 0, labels=None)),
    ):
        decision = srl.SafetyGate(0.2).test(policy, log)
        assert (decision.passed, decision.exact, decision.bound.overlap) == (
            True,
            False,
            pytest.approx(1),
        )
        assert "no hidden confounding" in " ".join(decision.notes)
    assert not srl.risk_curve(best, data).exact
    assert not srl.return_band(best, data[:90]).exact
    with pytest.warns(UserWarning, match="approximate"):
        assert srl.estimate(best, data) == pytest.approx(
            offers.chances(TABLE).max(axis=1).mean(), abs=0.03
        )


def test_the_overlap_shows_choices_that_the_log_never_makes():
    table = TABLE[(TABLE.country != "DE") | (TABLE.offer != "call")].drop(columns="action_prob")
    bound = srl.hcope(fixed(1, 0, 0), read(table[:4000], propensities="estimate"))
    assert bound.overlap == pytest.approx((table.country != "DE").mean(), abs=0.1)


def test_several_columns_on_the_command_line_and_the_report(cli):
    taken = np.searchsorted(offers.OFFERS, TABLE.offer)
    good = oracle(TABLE)[np.arange(len(TABLE)), taken]
    table = TABLE.assign(
        calls=1 * (taken == 0), good=good, country=TABLE.country.replace("ES", "<b>ES")
    )
    table.rename(columns={"age": "<i>age"}).to_csv("log.csv", index=False)
    log = "log.csv --columns episode:customer action:offer reward:sale --behavior v1 --horizon 1"
    log = [*log.split(), "--reward-range", 0, 1, "--features", "country", "income", "<i>age"]
    code, out, _ = cli(
        "evaluate", *log, "--column", "calls", "--column", "good", "--report", "r.html"
    )
    assert (code, "candidate number 2, 'good'" in out) == (0, True)
    page = Path("r.html").read_text("utf-8")
    for text in ("&lt;b&gt;ES", "&lt;i&gt;age", "% missing", "(WDR)", "on which the verdict rests"):
        assert text in page
    assert "<b>" not in page
    assert "<i>" not in page
    assert_mean(good / TABLE.action_prob, 1)
