"""Misspelt actions, stray quotes, totals, and cells that are long or far away."""

import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

import safe_rl as srl
from safe_rl.policies.rows.encoding import Category

SPEC = srl.ReturnSpec(1, (0, 1))
RNG = np.random.default_rng(0)
LOG = pd.DataFrame(
    {
        "episode": np.arange(40),
        "note": "plain",
        "action": RNG.choice(["e-mail", "no offer"], 40),
        "action_prob": 0.5,
        "reward": RNG.integers(2, size=40),
        "remark": "plain",
    }
)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(source, **options):
    return srl.read_episodes(source, spec=SPEC, **options)


def changed(frame, column, cells):
    frame = frame.astype({column: object})
    for row, cell in cells.items():
        frame.loc[row, column] = cell
    return frame


def write_unquoted(frame, sep):
    rows = [frame.columns, *frame.astype(str).to_numpy()]
    Path("log.txt").write_text("\n".join(sep.join(row) for row in rows), "utf-8")
    return "log.txt"


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


CLEAN = read(LOG).fingerprint


@pytest.mark.parametrize(
    "cell", ["E-Mail", "e-mail.", "ｅ-ｍａｉｌ", "email", "é-mail", "no_offer", "no\u200b offer"]
)
def test_another_spelling_of_an_action_is_named(cell):
    frame = changed(LOG, "action", {7: cell})
    with pytest.raises(ValueError, match=r"row 7, column 'action'.*another spelling"):
        read(frame)
    assert read(frame, action_labels=["e-mail", "no offer", cell]).actions[7] == 2


def test_spaces_around_an_action_and_labels_that_really_differ():
    assert set(read(changed(LOG, "action", {7: "e-mail "})).actions) == {"e-mail", "no offer"}
    labels = ["A", "A+", "A-", "-1", "1", "10%", "10", "1-0"]
    assert len(set(read(LOG.assign(action=labels * 5)).actions)) == 8
    with pytest.raises(ValueError, match=r"row 7, column 'action'.*missing"):
        read(changed(LOG, "action", {7: None}))


def test_spellings_that_differ_between_shards_are_refused():
    LOG[:20].to_csv("a.csv", index=False)
    LOG[20:].replace("e-mail", "E-MAIL").to_csv("b.csv", index=False)
    with pytest.raises(ValueError, match=r"b\.csv: 'E-MAIL' looks like"):
        list(srl.Shards(".", spec=SPEC).map(len))


@pytest.mark.parametrize("cell", [np.inf, "-Infinity"])
def test_an_infinite_feature_is_refused(cell):
    frame = changed(LOG.assign(age=np.arange(40) % 3), "age", {5: cell})
    with pytest.raises(ValueError, match=r"row 5, column 'age'.*infinite"):
        read(frame, features=["age"])


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d.%m.%Y", "%b %d, %Y", "%Y-%m-%d %X PST"])
def test_a_date_is_no_feature_in_any_format(form):
    days = pd.date_range("2026-03-01", periods=40)
    LOG.assign(joined=days.strftime(form)).to_csv("log.csv", index=False)
    for source in ("log.csv", LOG.assign(joined=days), LOG.assign(joined=days.date)):
        with pytest.raises(ValueError, match="'joined' is a date or a time"):
            read(source, features=["joined"])


@pytest.mark.parametrize("sep", ["\t", ","])
@pytest.mark.parametrize(
    "cells",
    [
        {"note": {3: '"big', 9: 'tv 40"'}},
        {"remark": {3: '"', 4: '"'}},
        {"remark": {3: '"big'}},
        {"note": {3: '"big'}, "remark": {9: '40"'}},
        {"remark": {3: '"big'}, "note": {9: '40"'}},
    ],
    ids=["inches", "dittos", "unclosed", "closed further right", "closed further left"],
)
def test_stray_quotes_swallow_no_rows(cells, sep):
    frame = LOG
    for column, by_row in cells.items():
        frame = changed(frame, column, by_row)
    assert read(write_unquoted(frame, sep)).fingerprint == CLEAN


def test_stray_quotes_beside_real_ones_are_named():
    frame = changed(LOG, "note", {3: '"big', 9: 'tv 40"', 20: '"one, two"'})
    with pytest.raises(ValueError, match="row 5 begins with a quote"):
        read(write_unquoted(frame, ","))


@pytest.mark.parametrize("sep", [",", ";", "\t", "|"])
@pytest.mark.parametrize("column", ["note", "remark"])
def test_text_with_separators_and_lines_is_one_cell(sep, column):
    text = "a, b, c, d, e, f, g, h\n1; 2| 3\tand, so, on, and, so, on"
    LOG.assign(**{column: text}).to_csv("log.csv", sep=sep, index=False)
    data = read("log.csv")
    assert (data.fingerprint, set(data.columns[column])) == (CLEAN, {text})


def test_a_carriage_return_alone_can_end_the_rows_that_a_quote_swallows():
    path = Path(write_unquoted(changed(LOG, "note", {3: '"big', 9: 'tv 40"'}), ","))
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r"))
    assert read(path).fingerprint == CLEAN


@pytest.mark.parametrize("name", ["log.csv", "log.csv.gz"])
def test_a_space_after_a_separator_is_skipped_however_late_it_comes(name):
    frame = pd.DataFrame({"reward": np.arange(20_000) % 2, "action_prob": 0.5, "note": "plain"})
    changed(frame, "note", {19_999: " plain"}).to_csv(name, index=False)
    assert set(read(name).columns["note"]) == {"plain"}


def test_commas_in_unquoted_text_do_not_choose_the_separator():
    assert read(write_unquoted(LOG.assign(note="a," * 30), ";")).fingerprint == CLEAN


@pytest.mark.parametrize("sep", ["::", "||", " | ", "*.*"])
def test_a_separator_of_several_characters_respects_quotes(sep):
    data = read(write_unquoted(changed(LOG, "note", {3: f'"a{sep}b"'}), sep), sep=sep)
    assert (data.fingerprint, data.columns["note"][3]) == (CLEAN, f"a{sep}b")


def test_a_title_that_mentions_the_reward_or_opens_a_quote_is_skipped():
    Path("log.csv").write_text('Reward, by day\n"May\n' + LOG.to_csv(index=False, sep=";"))
    assert read("log.csv").fingerprint == CLEAN


@pytest.mark.parametrize(
    "row",
    [
        {"episode": "Total", "action_prob": 20, "reward": LOG.reward.sum()},
        {"episode": "Grand total:", "reward": LOG.reward.sum()},
        {"action_prob": 20, "reward": LOG.reward.sum()},
        {"episode": "Average", "action": "e-mail", "action_prob": 0.5, "reward": LOG.reward.mean()},
    ],
    ids=["labelled", "sparse", "unlabelled", "average"],
)
def test_a_row_of_totals_is_named(row):
    frame = pd.concat([LOG, pd.DataFrame([row])])
    frame.to_csv("log.csv", index=False)
    frame.to_excel("log.xlsx", index=False)
    for name in ("log.csv", "log.xlsx"):
        with pytest.raises(ValueError, match="row 42 is a row of totals"):
            read(name)


def test_a_word_such_as_total_in_an_ordinary_row_is_only_a_word():
    assert read(changed(LOG, "note", {39: "total"})).fingerprint == CLEAN
    near_its_mean = LOG.assign(reward=0.5 + LOG.episode / 10_000).drop(columns="episode")
    assert len(read(near_its_mean.assign(note="all"))) == 40


@pytest.mark.parametrize("column", ["note", "remark", "action", "episode", "who", "time"])
def test_memory_does_not_follow_the_longest_cell(column):
    """Padded to that cell, one column would take 160 MB."""
    frame = pd.concat([LOG] * 50, ignore_index=True)
    frame = frame.assign(episode=frame.index, who=frame.index, time="2026-03-01")
    changed(frame, column, {5: "x" * 20_000}).to_csv("log.csv", index=False)

    def read_and_store():
        data = read("log.csv", features=["note"], columns={"unit": "who"})
        (data[:9] + data[9:]).save("saved.zip")
        return srl.Episodes.load("saved.zip")

    again = read_and_store()
    assert peak_bytes(read_and_store) < 5e6
    cells = {"action": again.actions, **again.columns}
    assert column == "episode" or cells[column][5] == "x" * 20_000


def test_long_categories_stay_apart_and_are_short_in_a_policy():
    cells = np.array(["x" * 5000 + "a", "x" * 5000 + "b", "c"] * 5, dtype=object)
    category = Category.fitted("note", cells)
    assert category.levels.nbytes < 1000
    assert len(set(category.places({"note": cells}))) == 3
    stored_in_full = Category("note", np.unique(cells.astype(str)), category.flags, category.scores)
    assert stored_in_full.places({"note": cells[:3]}).tolist() == [1, 2, 0]


@pytest.mark.parametrize("stray", ["Z1048576", "XFD9", "XFD1048576"])
def test_a_stray_cell_in_a_workbook_costs_nothing(stray):
    LOG.to_excel("log.xlsx", index=False, startrow=2)
    book = openpyxl.load_workbook("log.xlsx")
    book.active[stray] = "oops"
    book.save("log.xlsx")
    assert read("log.xlsx", skip_rows=2).fingerprint == CLEAN
    assert peak_bytes(lambda: read("log.xlsx")) < 5e6
    book.active["A900000"] = "oops"
    book.save("log.xlsx")
    with pytest.raises(ValueError, match="row 900000"):
        read("log.xlsx")


def test_a_stray_cell_in_an_opendocument_sheet_costs_nothing():
    def row(*cells):
        return f"<table:table-row>{''.join(cells)}</table:table-row>"

    def text(value):
        kind = 'office:value-type="string"'
        return f"<table:table-cell {kind}><text:p>{value}</text:p></table:table-cell>"

    gap = '<table:table-cell table:number-columns-repeated="25"/>'
    rows = [row(*map(text, cells)) for cells in [LOG.columns, *LOG.to_numpy()]]
    rows += [f'<table:table-row table:number-rows-repeated="99000">{gap}</table:table-row>']
    rows += [row(gap, text("oops")), row(gap.replace("25", "16000"), text("oops"))]
    with zipfile.ZipFile("log.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        sheet = f'<table:table table:name="log">{"".join(rows)}</table:table>'
        archive.writestr("content.xml", f"<office:spreadsheet>{sheet}</office:spreadsheet>")
    assert read("log.ods").fingerprint == CLEAN
    assert peak_bytes(lambda: read("log.ods")) < 5e6
