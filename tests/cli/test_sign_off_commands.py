"""`plan`, and the flags of `evaluate` and `improve` for trials, comparators and rules."""

import json
from pathlib import Path

import numpy as np
import pytest

import safe_rl as srl
from experiments import trial_logs

LOG = ["trial.csv", "--horizon", 1, "--reward-range", 0, 1, "--propensities", "none=1/2,mail=0.5"]
ARMS = ["none", "mail"]


@pytest.fixture(autouse=True)
def _trial():
    rng = np.random.default_rng(0)
    rows = trial_logs.customers(3000, rng, features=4)
    chances = np.column_stack([np.full(len(rows), 0.4), 0.1 + 0.6 * rows["is_new"]])
    table = trial_logs.run_trial(rows, chances, ARMS, rng)
    table.assign(old=table["treated"], new=1 * (table["treated"] == rows["is_new"])).to_csv(
        "trial.csv", index=False
    )


def test_rules_are_found_printed_exported_and_then_compared_with(cli):
    search = ["improve", *LOG, "--features", "is_new", "x0", "--policy", "RulePolicy"]
    exports = ["--export", "rules.sql", "--export", "rules.json", "-o", "rules.zip"]
    code, out, _ = cli(*search, "--rho-minus", "best_action", "--exploration", 0.1, *exports)
    policy = srl.load_policy("rules.zip")
    assert code == 0
    assert "if is_new is True: 'mail'" in out
    assert Path("rules.sql").read_text().strip() == policy.to_sql()
    assert json.loads(Path("rules.json").read_text())["fingerprint"] == policy.fingerprint

    code, out, _ = cli("evaluate", *LOG, "--column", "old", "--against", "rules.json", "--json")
    assert (code, json.loads(out)["rho_minus"]["fingerprint"]) == (1, policy.fingerprint)


def test_constraints_take_ranges_gaps_and_comparators(cli):
    srl.RulePolicy.always("mail", ARMS).save("mail.zip")
    limits = [
        "treated at_most:column=old limits:0,1 where:x0=-1..0.5",
        "return at_least:policy=mail.zip where:x0=1..",
        "treated at_most:0.2 limits:0,1 where:x0=..0 minus:x0=0..",
    ]
    flags = [part for limit in limits for part in ("--constraint", *limit.split())]
    compare = ["--column", "new", "--against-column", "old", "--action-labels", *ARMS]
    code, out, _ = cli("evaluate", *LOG, "--features", "x0", *compare, *flags)
    assert code == 0
    assert "expected treated <= that of the column 'old' where -1 <= x0 < 0.5" in out
    assert "where x0 < 0, less that where 0 <= x0, <= 0.2" in out


def test_plan_gives_what_python_gives(cli):
    code, out, _ = cli("plan", "--baseline", 0.15, "--gain", 0.01, "--actions", 3, "--json")
    assert (code, json.loads(out)["episodes"]) == (
        0,
        srl.plan(baseline=0.15, gain=0.01, actions=3).episodes,
    )
    spend = srl.plan(spec=srl.ReturnSpec(1, (0, 500)), baseline=2, std=15, episodes=10**4)
    _, out, _ = cli(
        "plan", "--reward-range", 0, 500, "--baseline", 2, "--std", 15, "--episodes", "1e4"
    )
    assert out.startswith(str(spend))
    _, out, _ = cli("plan", "--pilot", *LOG, "--column", "new", "--against-column", "old")
    assert "The pilot estimates a gain of 0.1" in out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["plan", "--baseline", 0.15, "--gain", 0], "no number of episodes"),
        (["evaluate", *LOG[:-1], "none=0.5,mail=0.6", "--column", "new"], "sum to 1.1"),
        (["evaluate", *LOG[:-1], "half", "--column", "new"], "is none of"),
        (
            ["evaluate", *LOG, "--column", "new", "--against-column", "old", "--rho-minus", 0],
            "give one",
        ),
        (["improve", *LOG, "--export", "rules.sql"], "only rules export"),
        (["improve", *LOG, "--policy", "RulePolicy", "--export", "rules.txt"], ".sql or .json"),
    ],
)
def test_mistakes_exit_with_2_and_name_their_cause(cli, command, message):
    code, _, error = cli(*command)
    assert code == 2
    assert message in error
