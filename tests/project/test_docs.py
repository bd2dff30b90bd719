"""The manual: its examples run, its links lead somewhere, and it leaves no public name out."""

import importlib
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import safe_rl as srl
from helpers import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
PUBLIC_MODULES = ("", ".bounds", ".envs", ".estimators", ".policies")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text("utf-8"), re.S)


def run(page):
    """The names that a page's examples leave behind."""
    names = {"__name__": "example"}
    for code in blocks(page):
        exec(code, names)
    return names


@pytest.mark.parametrize(
    "page",
    [
        "constraints.md",
        "environments.md",
        "models.md",
        "safelearner.md",
        "safeppo.md",
        "training.md",
    ],
)
def test_the_examples_run(page):
    assert len(run(page)["data"])


def test_the_tutorial_goes_as_it_says(capsys):
    names = run("tutorial.md")
    assert names["decision"].passed
    assert "already tested" in capsys.readouterr().out
    assert (names["refusal"].reason, names["refusal"].delta_spent) == ("looks_worse", 0.1)
    assert names["server"].policy.fingerprint == names["improved"].policy.fingerprint
    assert srl.envs.exact_value(names["env"], names["agent"].policy) > -6.5


def test_looking_again_spends_one_delta():
    names = run("guarantee.md")
    assert names["decision"].passed
    assert 50 < names["size"] < 2000
    assert names["watching"].delta_spent == 0.05


def test_the_live_guides_learn():
    assert any(event.decision for event in run("live.md")["live"].history)
    best_setting = run("daily.md")["agent"].policy.probs[range(4), [0, 1, 2, 0]]
    assert best_setting.mean() > 0.8


def test_the_record_page(capsys):
    names = run("record.md")
    assert capsys.readouterr().out.split() == ["1", "0.05", "True", "True"]
    assert names["certified"].fingerprint == names["candidate"].fingerprint
    assert names["copy"].trial.unfinished == []
    assert Path("snapshot.zip.original").exists()


def test_the_logs_page(cli):
    shutil.copy(ROOT / "examples" / "website_log.csv", ".")
    names = run("logs.md")
    assert names["bound"].lower == pytest.approx(srl.hcope("new_prob", names["data"]).lower)
    look = shlex.split(blocks("logs.md", "sh")[-1].replace("\\\n", ""))[1:]
    assert [cli(*look)[0] for _ in range(2)] == [0, 0]
    assert srl.SafetyGate(0, record="looks.db").delta_spent == 0.05


def test_the_guide_to_signing_off(cli):
    commands = (shlex.split(block.replace("\\\n", ""))[1:] for block in blocks("analysis.md", "sh"))
    assert [cli(*command)[0] for command in commands] == [0, 0, 0]
    assert Path("offers.csv").read_text().startswith(blocks("analysis.md", "text")[0])
    names = run("analysis.md")
    assert f"{names['rules']}\n" == blocks("analysis.md", "text")[1]
    assert names["step"].action == "coupon"
    assert all(names[name].passed for name in ("decision", "thrifty", "against_today", "choice"))
    assert not names["rough"].exact


def test_a_bound_is_added_as_one_file():
    shutil.copytree(ROOT / "safe_rl", "safe_rl")  # found first, as it is in the current folder
    module, use = blocks("development.md")
    Path("safe_rl/bounds/markov.py").write_text(module, "utf-8")
    command = "evaluate log.zip --policy policy.zip --rho-minus incumbent --bound markov"
    use += f"""
from safe_rl.cli import main
data.save("log.zip"), policy.save("policy.zip")
assert main({command.split()}) == 1
"""
    done = subprocess.run([sys.executable, "-c", use], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("REFUSED: gain")


def test_the_layers_shown_are_those_that_are_enforced():
    tools = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]
    layers = tools["importlinter"]["contracts"][0]["layers"]
    [diagram] = blocks("development.md", "text")
    shown = [re.findall(r"\w+", line[:40]) for line in diagram.splitlines()]
    enforced = [[name for name in layer.split(" | ") if name[0] != "_"] for layer in layers]
    assert [row for row in shown if row] == [row for row in enforced if row]


def test_the_guide_names_files_that_exist_and_tables_that_take_what_it_says():
    text = (DOCS / "development.md").read_text("utf-8").split("## The packages")[1]
    folders = [ROOT, ROOT / "safe_rl", ROOT / "agents/learning/budgeted"]
    for path in set(re.findall(r"`([\w/]+\.pyi?)`", text)) - {"safe_rl/bounds/markov.py"}:
        assert any((folder / path).exists() for folder in folders), path
    rows = re.findall(r"^\| A .*?`(\w+)`.* \| `(\w+)` in `(.*?)(?:/__init__)?\.py` \|", text, re.M)
    assert len(rows) == 3
    for kind, name, path in rows:
        module = importlib.import_module(path.replace("/", "."))
        table = getattr(module, name)
        entries = table.values() if isinstance(table, dict) else table
        assert all(isinstance(entry, getattr(module, kind)) for entry in entries)


@pytest.mark.parametrize("suffix", PUBLIC_MODULES)
def test_the_reference_has_every_public_name(suffix):
    text = "".join(page.read_text("utf-8") for page in (DOCS / "api").glob("*.md"))
    paths = re.findall(r"^::: (.*)\.(\w+)$", text, re.M)
    shown = [getattr(importlib.import_module(module), name) for module, name in paths]
    shown += [importlib.import_module(f"safe_rl{other}") for other in PUBLIC_MODULES]
    module = importlib.import_module(f"safe_rl{suffix}")
    assert [n for n in module.__all__ if not any(getattr(module, n) is s for s in shown)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
