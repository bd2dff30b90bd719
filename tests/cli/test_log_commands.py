import json
import re
import shlex
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import safe_rl as srl
from helpers import ROOT

EXAMPLE = ROOT / "examples" / "website_log.csv"
LOG = shlex.split(
    "--columns episode:user obs:bargain action:shown reward:click --horizon 3 --reward-range 0 1"
)


def test_the_docs_page_runs_from_the_example_to_the_report(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "logs.md").read_text(encoding="utf-8").split("## Columns")[0]
    commands = re.findall(r"^safe-rl (.*)", page.replace("\\\n", ""), re.M)
    assert [cli(*shlex.split(command))[0] for command in commands] == [0, 0, 0]
    assert Path("website_log.csv").read_bytes() == EXAMPLE.read_bytes()
    assert "no worse than the policy that wrote the log" in Path("report.html").read_text(
        encoding="utf-8"
    )
    discount = srl.load_policy("certified_policy.zip").log_prob([0, 4], [0, 0])
    assert discount[0] < np.log(0.35) < np.log(0.65) < discount[1]  # the site's are 0.4 and 0.6


def test_exit_codes_json_and_the_record(cli, tmp_path):
    command = ["evaluate", EXAMPLE, *LOG, "--column", "new_prob", "--json", "--rho-minus"]
    code, out, _ = cli(*command, 0.6)
    assert (code, json.loads(out)["passed"], json.loads(out)["exact"]) == (0, True, True)
    code, out, _ = cli(*command, 1.5, "--record", tmp_path / "record.zip")
    assert (code, json.loads(out)["reason"]) == (1, "looks_worse")
    for flags, message in (
        ([0.6, "--record", tmp_path / "record.zip"], "already tested"),
        (["incumbent"], "--behavior"),
        ([0.6, "--report", EXAMPLE], "is an input"),
        ([4], "unreachable"),
    ):
        code, out, err = cli(*command, *flags)
        assert (code, out, err.count("\n")) == (2, "", 1)
        assert message in err


@pytest.mark.parametrize("more", [[], ["--bound", "bca"], ["--bound", "cut", "--rho-minus", 2]])
def test_the_report_stands_alone_and_keeps_text_as_text(cli, tmp_path, more):
    hostile = "<script>alert(1)</script>$^$"
    pd.read_csv(EXAMPLE).rename(columns={"new_prob": hostile}).to_csv(
        tmp_path / "<img src=x>.csv", index=False
    )
    flags = ["--column", hostile, "--behavior", hostile, "--report", tmp_path / "r.html", *more]
    code, _, _ = cli("evaluate", tmp_path / "<img src=x>.csv", *LOG, *flags)
    parser, tags, text = HTMLParser(), [], []
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attrs: tags.append((tag, dict(attrs))),
        text.append,
    )
    parser.feed((tmp_path / "r.html").read_text(encoding="utf-8"))
    assert not {"script", "link", "a"} & {tag for tag, _ in tags}
    assert [attrs["src"][:14] for tag, attrs in tags if tag == "img"] == ["data:image/png"] * 5
    assert hostile in "".join(text)
    assert ("Passed" in text) == (code == 0) == ("cut" not in more)
    assert ("The test is approximate:" in text) == ("bca" in more)
