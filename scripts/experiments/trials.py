"""Independent trials, run in parallel and kept on disk so that an interrupted study resumes."""

import argparse
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import joblib
from tqdm.auto import tqdm

from safe_rl import _parallel
from safe_rl.storage import archive


@dataclass(frozen=True)
class Study:
    """Where results go, how hard to work, and on how many workers."""

    out: Path
    quick: bool = False
    n_jobs: int | None = None
    more: int = 1

    def size(self, quick: Any, full: Any) -> Any:
        """The one for this mode."""
        return quick if self.quick else full

    def seeds(self, quick: int, full: int) -> range:
        """A seed for each trial."""
        return range(self.size(quick, full) * self.more)

    def map(self, function: Callable[..., Any], cases: Iterable[tuple], label: str) -> list[Any]:
        """`function(*case)` for each case. Results must be numbers, arrays, lists or dicts."""
        cases = list(cases)
        name = f"{function.__module__}.{function.__name__}"
        files = [self.out / "trials" / name / f"{joblib.hash(repr(case))}.zip" for case in cases]
        todo = [(case, file) for case, file in zip(cases, files, strict=True) if not file.exists()]
        results = _parallel.imap(
            functools.partial(_star, function), [c for c, _ in todo], self.n_jobs
        )
        with tqdm(desc=label, total=len(cases), initial=len(cases) - len(todo)) as bar:
            for (_, file), result in zip(todo, results, strict=True):
                archive.save(file, "trial", result)
                bar.update()
        return [archive.load(file, {"trial": lambda content: content}) for file in files]

    def table(self, name: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> bool:
        """Print a Markdown table, and keep it as `<name>.md`. Returns whether no row missed.

        A cell past the header's last says whether its row reached its target, and is not shown.
        """
        rows = list(rows)
        width = len(header)
        lines = [header, ["---"] * width, *(row[:width] for row in rows)]
        text = "".join("| " + " | ".join(map(str, line)) + " |\n" for line in lines)
        archive.write_text(self.out / f"{name}.md", text)
        missed = [f"MISSED: {row[0]}\n" for row in rows if not all(row[width:])]
        print(f"\n{text}", *missed, sep="", flush=True)
        return not missed


def _star(function: Callable[..., Any], case: tuple) -> Any:
    return function(*case)


def main(description: str, parts: dict[str, Callable[[Study], bool | None]], out: str) -> int:
    """Run the chosen parts; exit with 1 if any returns False, which means a missed target."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(parts)} (default: all)")
    parser.add_argument("--quick", action="store_true", help="fewer and smaller trials")
    parser.add_argument("--more", type=int, default=1, help="multiply the number of trials")
    parser.add_argument("--out", type=Path, default=out, help="delete it to start afresh")
    parser.add_argument("--n-jobs", type=int, default=-1, help="worker processes")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="run the trials on a Dask cluster")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"unknown part {unknown.pop()!r}; choose from {', '.join(parts)}")
    study = Study(args.out, args.quick, args.n_jobs, args.more)
    with _parallel.cluster(args.scheduler):
        outcomes = [parts[name](study) for name in args.parts or parts]
    return int(any(outcome is not None and not outcome for outcome in outcomes))
