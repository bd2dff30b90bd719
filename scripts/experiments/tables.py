"""Tables with raw features: what `improve` gains on them, and what reading them costs."""

import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import duckdb
import numpy as np
import openpyxl
import pandas as pd

import safe_rl as srl
from experiments import speed
from experiments.trials import Study
from safe_rl.envs import offers

SPEC = srl.ReturnSpec(1, (0, 1))
_ROWS = 20_000
Rule = Callable[[pd.DataFrame], np.ndarray]


def _wide(n: int, rng: np.random.Generator) -> pd.DataFrame:
    noise = {f"x{i}": rng.standard_cauchy(n) * 10.0**i for i in range(6)}
    shops = {"shop": np.char.add("s", rng.integers(120, size=n).astype(str))}
    return offers.customers(n, rng).assign(**noise, **shops)


def _bonus(best: pd.Series, size: float) -> np.ndarray:
    return 0.3 + size * (best.to_numpy()[:, None] % 3 == np.arange(3))


# The customers of each table, and their chance of a sale after each offer.
TABLES: dict[str, tuple[Callable[..., pd.DataFrame], Rule]] = {
    "The guide's offers": (offers.customers, offers.chances),
    "Half that effect, and seven useless columns": (
        _wide,
        lambda x: _bonus((x.country == "DE") + 2 * (x.income > 45_000), 0.1),
    ),
    "Every country its own rule; gaps matter": (
        offers.customers,
        lambda x: _bonus(
            x.country.map({"DE": 0, "ES": 1, "FR": 2, "PL": 1})
            + (x.income > 25_000)
            + 2 * x.income.isna(),
            0.2,
        ),
    ),
    "120 shops": (_wide, lambda x: _bonus(x.shop.str[1:].astype(int) * (x.age > 25), 0.3)),
    "Smooth in age and income": (
        offers.customers,
        lambda x: (
            0.4
            + 0.15
            * np.column_stack(
                [(x.age - 49) / 31, np.tanh(np.log(x.income.fillna(3e4) / 3e4)), 0 * x.age]
            )
        ),
    ),
}


def gain(name: str, seed: int, policy: str = "LinearPolicy") -> float:
    """The share of the possible gain that `improve` gets; 0 after a refusal."""
    (people, rule), rng = TABLES[name], np.random.default_rng(seed)
    rows, at = people(_ROWS, rng), np.arange(_ROWS)
    probs = offers.logging_probs(rows)
    taken = (rng.random((_ROWS, 1)) > probs.cumsum(axis=1)[:, :-1]).sum(axis=1)
    log = rows.assign(action=np.array(offers.OFFERS)[taken], action_prob=probs[at, taken])
    log["reward"] = 1 * (rng.random(_ROWS) < rule(rows)[at, taken])
    with warnings.catch_warnings(action="ignore"):
        data = srl.read_episodes(log, spec=SPEC, features=list(rows), behavior="v1")
    if not (decision := srl.improve(policy, data, "incumbent")):
        return 0.0
    rows = people(_ROWS, rng)
    chances, old = rule(rows), offers.logging_probs(rows)
    new = np.exp([decision.policy.log_prob(rows, [x] * _ROWS) for x in offers.OFFERS]).T
    start = (old * chances).sum()
    return float(((new * chances).sum() - start) / (chances.max(axis=1).sum() - start))


def features(study: Study) -> bool:
    """Over seeds, on each table."""
    rows = []
    for name in list(TABLES)[: study.size(1, None)]:
        shares = np.array(study.map(gain, [(name, seed) for seed in study.seeds(1, 5)], name))
        cells = (f"{share:.0%}" for share in (np.median(shares), shares.min()))
        rows.append(
            [name, f"{np.count_nonzero(shares)} of {len(shares)}", *cells, np.median(shares) >= 0.7]
        )
    return study.table("features", ["Table", "Passed", "Of the possible gain", "Worst seed"], rows)


def reading(study: Study) -> bool:
    """Time `read_episodes` on a million rows, beside DuckDB and pandas reading the same file."""
    n_rows = study.size(20_000, 1_000_000)
    n_episodes = n_rows // 10

    def collected(env: str) -> tuple[pd.DataFrame, dict]:
        data = srl.collect(env, srl.baseline_policy(env), n_episodes, seed=0)
        return data.to_frame(), {"spec": data.spec}

    names = {"episode": "customer", "action": "offer", "reward": "sale"}
    cases = {
        "numbers, 10 steps an episode": collected("SafeRL/DigitalMarketing-v0"),
        "small whole numbers, 10 steps": collected("SafeRL/HazardRoad-v0"),
        "the guide's table, with text ids and features": (
            offers.log(n_rows, 0),
            {"spec": SPEC, "columns": names, "features": offers.FEATURES},
        ),
    }
    rows = []
    duck = duckdb.connect(config={"threads": 1})
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = Path(folder, "log.csv")
        for name, (frame, options) in cases.items():
            frame.to_csv(path, index=False)
            ours, ducks, pandas = speed.best_times(
                lambda options=options: srl.read_episodes(path, **options),
                lambda: duck.read_csv(str(path)).df(),
                lambda: pd.read_csv(path),
                repeats=3,
            )
            ratios = [f"{ours / ducks:.2f}×", f"{ours / pandas:.2f}×"]
            rows.append([f"{len(frame):,} rows of {name}", *ratios, ours <= 1.5 * ducks])
    return study.table("reading", ["File", "Over DuckDB's time", "Over pandas's"], rows)


# Prints the kilobytes by which reading a table raises the peak memory of a fresh process.
_READING = """
import pathlib, re, sys, safe_rl as srl
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
options = dict(spec=srl.ReturnSpec(1, (0, 1)), features=["city"])
srl.read_episodes(sys.argv[2], **options)
before = peak()
srl.read_episodes(sys.argv[1], **options)
print(peak() - before)
"""
_NOISE_MB = 5  # by which two processes that do the same may differ


def _added_megabytes(table: pd.DataFrame, path: Path, stray: str | None = None) -> float:
    """The memory that reading a table takes, once its first rows have loaded the libraries."""
    opening = path.with_stem("opening")
    for frame, file in ((table.head(5), opening), (table, path)):
        if file.suffix == ".xlsx":
            frame.to_excel(file, index=False)
        elif file.suffix == ".parquet":
            frame.to_parquet(file)
        else:
            frame.to_csv(file, index=False)
    if stray is not None:
        book = openpyxl.load_workbook(path)
        book.active[stray] = "stray"
        book.save(path)
    command = [sys.executable, "-c", _READING, str(path), str(opening)]
    return int(subprocess.run(command, capture_output=True, check=True).stdout) / 1000


def memory(study: Study) -> bool:
    """The memory that reading takes with one odd cell, beside the same table without it."""
    size = study.size(2_000, 20_000)
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"episode": np.arange(size), "action_prob": 0.5, "note": "plain"})
    table["city"] = rng.choice(["Lyon", "Leeds"], size)
    table["action"] = rng.choice(["mail", "none"], size)
    table["reward"] = rng.integers(2, size=size)

    def with_long_cell(column: str) -> pd.DataFrame:
        return table.assign(**{column: table[column].mask(table.index == 9, "x" * 10_000)})

    cases = [
        ("CSV, 10,000 characters in an unused cell", ".csv", with_long_cell("note"), None),
        ("CSV, as many in a feature", ".csv", with_long_cell("city"), None),
        ("CSV, as many in an action", ".csv", with_long_cell("action"), None),
        ("Parquet, as many in an unused cell", ".parquet", with_long_cell("note"), None),
        ("Workbook, a stray cell at Z1048576", ".xlsx", table, "Z1048576"),
    ]
    rows = []
    plain: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, suffix, frame, stray in cases:
            path = Path(folder, f"log{suffix}")
            if suffix not in plain:
                plain[suffix] = _added_megabytes(table, path)
            odd = _added_megabytes(frame, path, stray)
            reached = odd <= 2 * plain[suffix] + _NOISE_MB
            rows.append([name, f"{plain[suffix]:.0f} MB", f"{odd:.0f} MB", reached])
    return study.table("table_memory", [f"{size:,} rows", "Without that cell", "With it"], rows)
