"""`write_report`: what the page says, against figures worked out from the table."""

import html
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import safe_rl as srl
from helpers import SIMPLE, baseline_log

CLICK = srl.ReturnSpec(1, (0, 1))
HOSTILE = "<script>$x^$</script>"
ARMS = ["none", HOSTILE]
YOUNG = {"feature": f"age {HOSTILE}", "at_most": 40}
RULES = srl.RulePolicy({"if": YOUNG, "then": {"action": HOSTILE}, "else": {"action": "none"}}, ARMS)


def table(size=4000):
    """The treatment adds 0.4 for the young, who are a third, and takes 0.1 from the others."""
    rng = np.random.default_rng(0)
    ages = rng.choice([30, 50, 70], size)
    treated = rng.integers(2, size=size)
    return pd.DataFrame(
        {
            "episode": np.arange(size),
            "date": pd.Timestamp("2026-03-01") + pd.to_timedelta(np.arange(size) * 31 // size, "D"),
            YOUNG["feature"]: ages,
            "action": np.take(ARMS, treated),
            "reward": 1 * (rng.random(size) < 0.3 + treated * np.where(ages == 30, 0.4, -0.1)),
        }
    )


def read(rows, features=(YOUNG["feature"],), spec=CLICK):
    return srl.read_episodes(rows, spec=spec, features=features, propensities=0.5)


def report(decision, data, **options):
    """Return the page's words, with a bar between cells."""
    srl.write_report(decision, data, "report.html", **options)
    page = Path("report.html").read_text("utf-8")
    assert "<script" not in page
    body = re.sub(r"</t[dh]>", "|", page.partition("<body>")[2])
    return html.unescape(re.sub(r"<[^>]+>", "", body))


def test_the_page_opens_with_what_was_tested_and_shows_who_gets_what():
    rows = table()
    data = read(rows)
    text = report(srl.SafetyGate(srl.RulePolicy.always("none", ARMS)).test(RULES, data), data)
    opening = text.partition("Who gets which action")[0]
    assert "Compared with|always 'none'|" in opening
    assert "4,000 logged episodes" in opening
    assert "2026-03-01 to 2026-03-31" in opening
    assert "estimated to be worse" not in text

    is_young = rows[YOUNG["feature"]] == 30
    assert f"about {is_young.mean():.1%}|" in opening
    assert str(RULES) in text
    assert "|100.0%|0.0%|no change|" in text
    assert f"The candidate|{1 - is_young.mean():.1%}|{is_young.mean():.1%}|" in text
    means = rows[is_young].groupby("action")["reward"].mean()
    assert (
        f"up to 30|{is_young.mean():.1%}|0.0%|100.0%|{means[HOSTILE] - means['none']:+.3f} ±"
        in text
    )
    assert f"none|{(rows['action'] == 'none').sum():,}|" in text
    assert "date|the time|" in text
    assert "The counts agree" in text
    assert "alike in every feature" in text
    assert "estimated gain over always 'none' in each period" in text
    assert "No rows were dropped" in text
    assert "recorded before the action" in text
    assert "How single episodes went" not in text  # a 0/1 outcome has no histogram


def test_a_pass_that_is_estimated_below_the_running_policy_says_so_first():
    rows = table()
    data = read(rows)
    decision = srl.SafetyGate(0.2).test(srl.RulePolicy.always("none", ARMS), data)
    header = report(decision, data).partition("What was tested")[0]
    assert "Passed" in header
    shortfall = float(
        re.search(r"worse than the policy that wrote the log, by ([\d.]+\d)", header)[1]
    )
    none = rows["reward"][rows["action"] == "none"].mean()
    assert shortfall == pytest.approx(rows["reward"].mean() - none, abs=0.01)


def test_a_feature_that_was_recorded_after_the_action_is_pointed_out():
    rows = table()
    rows["opened"] = (rows["action"] == HOSTILE) & (rows.index % 3 == 0)
    data = read(rows, features=[YOUNG["feature"], "opened"])
    text = report(srl.SafetyGate(0.2).test(RULES, data), data)
    assert "is out of balance where opened is" in text


@pytest.mark.parametrize("spec", [CLICK, "auto"])
@pytest.mark.parametrize("margin", [0, -0.5])
def test_a_search_is_reported_on_the_rows_that_it_left_whether_or_not_it_passed(spec, margin):
    data = read(table(), spec=spec)
    decision = srl.improve("RulePolicy", data, "best_action", margin=margin)
    text = report(decision, data, inputs={"Log": HOSTILE})
    assert ("Refused" in text) == bool(margin)
    assert f"{len(data.split(0.5)[1]):,} logged episodes" in text
    assert "the best single action" in text
    assert f"Log|{HOSTILE}|" in text
    with pytest.raises(ValueError, match="not the episodes"):
        srl.write_report(decision, data[::2], "other.html")
    assert not Path("other.html").exists()


def test_shards_and_columns_are_reported_too(tmp_path):
    rows = table()
    rows = rows.assign(
        new=1 * (rows["action"] == RULES.act(rows).action), old=1 * (rows["action"] == "none")
    )
    (tmp_path / "days").mkdir()
    for part in range(2):
        rows[part::2].to_csv(tmp_path / "days" / f"{part}.csv", index=False)
    data = srl.Shards(tmp_path / "days", spec=CLICK, propensities=0.5)
    text = report(srl.SafetyGate(srl.Column("old")).test("new", data), data)
    assert "Candidate|the column 'new'|" in text
    assert "old|the comparator's probability|" in text
    assert "The comparator|0.0%|100.0%|" in text


def test_a_stored_refusal_needs_its_candidate():
    data = baseline_log(200)
    candidate = srl.baseline_policy(SIMPLE)
    refusal = srl.Decision.from_dict(srl.SafetyGate(-7).test(candidate, data).to_dict(), None)
    with pytest.raises(ValueError, match="pass that as candidate="):
        srl.write_report(refusal, data, "report.html")
    with pytest.raises(ValueError, match="concerns policy"):
        srl.write_report(refusal, data, "report.html", candidate=RULES)
    text = report(refusal, data, candidate=candidate)
    assert "How single episodes went" in text
    assert "the log has no times" in text
