"""The flags that describe a log, and reading it by them."""

import argparse
from pathlib import Path
from typing import Any

from safe_rl import _archive
from safe_rl.cli import arguments
from safe_rl.data import files
from safe_rl.data.shards import Shards
from safe_rl.data.tables import read_episodes
from safe_rl.returns import ReturnSpec, make_env

_STREAM_FROM = 5_000_000  # rows


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the flags that describe a log."""
    parser.add_argument(
        "log", type=Path, help="a CSV, Parquet or episodes file, or a folder of shards"
    )
    add = parser.add_argument_group("the log").add_argument
    add(
        "--columns",
        nargs="+",
        default=[],
        metavar="ROLE:NAME",
        help="such as reward:click obs:age,visits",
    )
    add("--action-labels", nargs="+", help="the action column's labels, in the policy's order")
    add("--behavior", metavar="NAME", help="declare that this one policy wrote the whole log")
    add("--prob-decimals", type=int, help="the decimals that probabilities were rounded to")
    add("--in-start-order", action="store_true", help="declare it, for --bound betting")
    add("--sep", help="a CSV's separator (default: a comma)")
    add("--decimal", default=".")
    add("--skip-rows", type=int, default=0, help="lines above the header")
    add("--encoding", default="utf-8-sig")
    add("--max-rows", type=int, default=files.MAX_ROWS, help="the most rows to hold in memory")
    arguments.add_spec(parser)
    arguments.add_env(parser)


def read(args: argparse.Namespace, *, may_stream: bool) -> Any:
    """The log as `Episodes`; as `Shards` if it is a folder that is large or is given workers."""
    spec, columns = arguments.spec_from(args), {}
    arguments.import_packages(args.gym_packages)
    if spec is None and args.env and not _archive.kind(args.log):
        spec = ReturnSpec.for_env(make_env(args.env, **args.env_kwargs or {}))
    for item in args.columns:
        role, colon, names = item.partition(":")
        if not colon:
            raise ValueError(f"--columns takes ROLE:NAME pairs, not {item!r}; write reward:click")
        columns[role] = (
            names.split(",") if role in ("obs", "action", "action_probs", "action_masks") else names
        )
    names = (
        "action_labels",
        "behavior",
        "prob_decimals",
        "in_start_order",
        "sep",
        "decimal",
        "skip_rows",
        "encoding",
        "max_rows",
    )
    options = {name: getattr(args, name) for name in names} | {"columns": columns or None}
    if may_stream and spec is not None and args.log.is_dir():
        rows = files.rough_rows(files.shards(args.log))
        if args.n_jobs or args.scheduler or rows > min(_STREAM_FROM, args.max_rows):
            return Shards(args.log, spec=spec, **options)
    return read_episodes(args.log, spec=spec, **options)
