"""The flags that describe a log, and reading it by them."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from safe_rl.cli import arguments
from safe_rl.data.returns import AUTO, SpecLike, of_env
from safe_rl.data.shards import Shards
from safe_rl.data.tables import folders, formats, read_episodes, roles
from safe_rl.data.tables.reader import ReadOptions
from safe_rl.env_checks.recipes import make_env
from safe_rl.policies.rows.policy import RowPolicy
from safe_rl.storage import archive

_STREAM_FROM = 5_000_000  # rows


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the flags that describe a log."""
    parser.add_argument(
        "log", type=Path, help="a CSV, Excel, JSON Lines, Parquet or episodes file, or a folder"
    )
    add = parser.add_argument_group("the log").add_argument
    add(
        "--columns",
        nargs="+",
        action="extend",
        default=[],
        metavar="ROLE:NAME",
        help="such as reward:click obs:age,visits unit:user_id weight:sample_weight count:n; "
        "a role with no name, such as unit:, says that the log has no such column",
    )
    add("--max-weight", type=float, help="with a weight column, the largest weight possible")
    add("--features", nargs="+", default=(), metavar="NAME", help="the columns that a policy reads")
    add("--propensities", choices=["estimate"], help="for a log that lacks them; approximate")
    add("--signals", nargs="+", default=(), metavar="NAME", help="columns for constraints")
    add("--action-labels", nargs="+", help="the action column's labels, in the policy's order")
    add("--behavior", metavar="NAME", help="declare that this one policy wrote the whole log")
    add("--prob-decimals", type=int, help="the decimals that probabilities were rounded to")
    add(
        "--clipped",
        choices=("mass", "draw"),
        help="whether clipped actions have the mass of their edge, or the raw draw's density",
    )
    add("--time-format", help="how date-times are written, such as '%%d/%%m/%%Y %%H:%%M'")
    add("--in-start-order", action="store_true", help="declare it, for --bound betting")
    add("--sep", help="a CSV's separator, if it is not found")
    add("--decimal", default=".", help="a CSV's decimal mark (default: a point)")
    add("--thousands", help="a CSV's separator of thousands")
    add("--skip-rows", type=int, default=0, help="lines above the header, if it is not found")
    add("--sheet", help="which of a workbook's sheets holds the log")
    add("--encoding", default="utf-8-sig", help="a text file's encoding (default: UTF-8)")
    add("--max-rows", type=int, default=formats.MAX_ROWS, help="the most rows to hold in memory")
    arguments.add_spec(parser)
    arguments.add_env(parser)


def read(args: argparse.Namespace, policies: Sequence[Any], *, may_stream: bool) -> Any:
    """The log as `Episodes`; as `Shards` if it is a folder that is large or is given workers.

    Without `--features`, it has those that the policies read.
    """
    spec, horizon = _spec_and_horizon(args)
    path = archive.existing(args.log)
    worst_return = args.worst_return
    here = Path.cwd()
    arguments.import_packages(args.gym_packages)
    if spec in (None, AUTO) and args.env and horizon is None and not archive.kind(path):
        own = of_env(make_env(args.env, **args.env_kwargs or {}), spec, worst_return)
        if own.automatic:
            horizon = own.horizon
        else:
            spec = own
            worst_return = None  # the env's spec now allows for it
    path = path if Path.cwd() == here else here / path  # an env may change the current folder
    given = {name: getattr(args, name) for name in ReadOptions.__annotations__}
    given |= {"horizon": horizon, "worst_return": worst_return}
    known = [name for p in policies if isinstance(p, RowPolicy) for name in p.features]
    known = [] if archive.kind(path) else known
    given["features"] = tuple(name for item in args.features for name in item.split(",")) or tuple(
        known
    )
    options = cast(ReadOptions, given | {"columns": dict(map(_role, args.columns)) or None})
    if may_stream and spec is not None and path.is_dir():
        rows = folders.rough_rows(folders.find(path))
        if args.n_jobs or args.scheduler or rows > min(_STREAM_FROM, args.max_rows):
            return Shards(path, spec=spec, **options)
    return read_episodes(path, spec=spec, **options)


def _spec_and_horizon(args: argparse.Namespace) -> tuple[SpecLike | None, int | None]:
    """The spec that the flags declare, and the horizon that may stand beside an automatic one."""
    declares_a_range = args.reward_range or args.return_range or args.clip
    is_measured = args.spec == AUTO or args.worst_return is not None
    if is_measured and not declares_a_range and args.gamma is None:
        return "auto", args.horizon
    return arguments.spec_from(args), None


def _role(item: str) -> tuple[str, str | list[str]]:
    role, colon, names = item.partition(":")
    if not colon:
        raise ValueError(f"--columns takes ROLE:NAME pairs, not {item!r}; write reward:click")
    return role, names.split(",") if role in roles.NUMBERED else names
