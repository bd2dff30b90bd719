"""Tables as people save them give the clean table's result, or a message that names the cause."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import safe_rl as srl
from safe_rl.cli.example import website_log

TABLE = website_log().iloc[:300].query("user < 'u0120'")
NAMES = {"episode": "user", "obs": "bargain", "action": "shown", "reward": "click"}
SPEC = srl.ReturnSpec(3, (0, 1))
TITLED = TABLE.rename(columns=lambda name: name.replace("_", " ").title())


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def result(source, **options):
    data = srl.read_episodes(source, **{"spec": SPEC, "columns": NAMES} | options)
    return data.fingerprint, round(srl.hcope("new_prob", data).lower, 9)


CLEAN = result(TABLE)


@pytest.mark.parametrize("sep", [",", ";", "\t", "|"])
@pytest.mark.parametrize(
    "title", ["", "Clicks, by visit\n\n", "Clicks{0}{0}{0}{0}{0}{0}{0}\r\nMay\n"]
)
def test_separators_titles_and_headers_with_spaces(sep, title):
    Path("log.csv").write_text(title.format(sep) + TITLED.to_csv(sep=sep, index=False), "utf-8-sig")
    assert result("log.csv") == CLEAN


def test_decimal_commas_are_not_guessed():
    TABLE.to_csv("log.csv", sep=";", decimal=",", index=False)
    with pytest.raises(ValueError, match="decimal=','"):
        result("log.csv")
    assert result("log.csv", decimal=",") == CLEAN


def test_a_workbook_is_read_from_its_one_filled_or_named_sheet():
    with pd.ExcelWriter("log.xlsx") as book:
        TITLED.to_excel(book, sheet_name="May", index=False, startrow=2, startcol=1)
        book.sheets["May"]["A1"] = "Clicks by visit"
        book.book.create_sheet("Sheet2")
    assert result("log.xlsx") == CLEAN
    with pd.ExcelWriter("log.xlsx", mode="a") as book:
        TABLE[:9].to_excel(book, sheet_name="June", index=False)
    for options in ({}, {"sheet": "July"}):
        with pytest.raises(ValueError, match=r"sheets \['May',.* 'June'\]; name one with sheet="):
            result("log.xlsx", **options)
    assert result("log.xlsx", sheet="May") == CLEAN
    with pytest.raises(ValueError, match="past the limit"):
        result("log.xlsx", sheet="May", max_rows=10)
    Path("bad.xlsx").write_bytes(Path("log.xlsx").read_bytes()[:2000])
    with pytest.raises(ValueError, match=r"cannot read bad\.xlsx"):
        result("bad.xlsx")


def test_costs_in_place_of_rewards():
    table, names = TABLE.rename(columns={"click": "cost"}), {"episode": "user"}
    data = srl.read_episodes(table, spec=SPEC.negated(), columns=names | {"cost": "cost"})
    assert data.rewards.tolist() == (-table.cost).tolist()
    assert "minus the column 'cost'" in " ".join(srl.hcope("new_prob", data).notes)
    renamed = srl.read_episodes(table, spec=SPEC, columns=names | {"cost": "reward"})
    assert renamed.rewards.tolist() == table.cost.tolist()
    for columns, message in ((names, "cost:NAME"), (names | {"cost": "cost"}, "minus the cost")):
        with pytest.raises(ValueError, match=message):
            srl.read_episodes(table, spec=SPEC, columns=columns)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_a_row_for_each_episode_is_unpacked_into_steps(suffix):
    table = TABLE.drop(columns=["step", "done"]).groupby("user", as_index=False).agg(list)
    table = table.assign(done=True, bargain=table.bargain.map(lambda x: [*x, 0]))
    if suffix == "jsonl":
        table.to_json("log.jsonl", orient="records", lines=True)
    else:
        getattr(table, f"to_{suffix}")(f"log.{suffix}", index=False)
    assert result(f"log.{suffix}") == CLEAN
    table.at[4, "action_prob"] = [0.5] * 7
    with pytest.raises(ValueError, match="'action_prob', row 4: there are 7 values"):
        result(table)


def test_batches_as_rllib_writes_them():
    policy = srl.baseline_policy("CartPole-v1")
    data, lines = srl.collect("CartPole-v1", policy, 12, seed=0), []
    for number, batch in enumerate((data[:1], data[1:5], data[5:])):
        columns = {"obs": batch.observations, "new_obs": batch.observations, "t": batch.steps}
        columns |= {
            "actions": batch.actions,
            "rewards": batch.rewards,
            "action_logp": batch.log_probs,
        }
        columns["eps_id"] = np.repeat(100 * number + np.arange(len(batch)), batch.lengths)
        columns["terminateds"] = batch.steps == np.repeat(batch.lengths - 1, batch.lengths)
        line = {name: x.tolist() for name, x in columns.items()}
        lines.append(json.dumps(line | {"type": "SampleBatch", "infos": [{}] * len(batch.steps)}))
    Path("output.json").write_text("\n".join(lines))
    again = srl.read_episodes("output.json", spec=data.spec, behavior=policy)
    assert again.returns.tolist() == data.returns.tolist()
    assert again.observations == pytest.approx(data.observations)
