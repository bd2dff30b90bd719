"""The flags that describe a log, and the function that reads the log accordingly."""

import argparse
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, cast

from safe_rl.cli import arguments, environments
from safe_rl.data.returns import AUTO, SpecLike, of_env
from safe_rl.data.shards import Shards
from safe_rl.data.steps.allocation import ESTIMATE, Propensities
from safe_rl.data.tables import folders, formats, read_episodes, roles
from safe_rl.data.tables.reader import ReadOptions
from safe_rl.env_checks.recipes import make_env
from safe_rl.policies.rows.policy import RowPolicy
from safe_rl.policies.rules import RulePolicy
from safe_rl.storage import archive

# A folder with more rows than this is read one file at a time. The value is a round number: it
# changes only how much memory is used, and not the result.
_MAX_ROWS_WITHOUT_STREAMING = 5_000_000


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Add the log itself, and the flags that say how it is read."""
    parser.add_argument(
        "log", type=Path, help="a CSV, Excel, JSON Lines, Parquet or episodes file, or a folder"
    )
    add_options(parser)


def add_options(parser: argparse.ArgumentParser) -> None:
    """Add the flags that say how a log is read. Each key of `ReadOptions` has one of its name."""
    add = parser.add_argument_group("the log").add_argument
    add(
        "--columns",
        nargs="+",
        action="extend",
        default=[],
        metavar="ROLE:NAME",
        help="which column plays which role, such as reward:click obs:age,visits unit:user_id "
        "weight:sample_weight count:n; a role with no name, such as unit:, says that the log has "
        "no such column",
    )
    add("--max-weight", type=float, help="with a weight column, the largest weight possible")
    add("--features", nargs="+", default=(), metavar="NAME", help="the columns that a policy reads")
    add(
        "--propensities",
        type=_parse_propensities,
        help="for a log without probabilities: a trial's allocation, as 1/3 or as "
        "email=0.8,none=0.2; or 'estimate', after which the result is approximate",
    )
    add("--signals", nargs="+", default=(), metavar="NAME", help="the columns that constraints use")
    add("--action-labels", nargs="+", help="the action column's labels, in the policy's order")
    add("--behavior", metavar="NAME", help="declare that this one policy wrote the whole log")
    add("--prob-decimals", type=int, help="how many decimals the probabilities were rounded to")
    add(
        "--clipped",
        choices=("mass", "draw"),
        help="what was logged for an action that was clipped to its limit: the probability mass "
        "at that limit, or the density of the draw before clipping",
    )
    add("--time-format", help="how date-times are written, such as '%%d/%%m/%%Y %%H:%%M'")
    add(
        "--in-start-order",
        action="store_true",
        help="declare that the oldest episodes come first, which can tighten --bound betting",
    )
    add("--sep", help="a CSV's column separator (default: detected)")
    add("--decimal", default=".", help="a CSV's decimal mark (default: a point)")
    add("--thousands", help="a CSV's separator of thousands")
    add("--skip-rows", type=int, default=0, help="the lines above the header (default: detected)")
    add("--sheet", help="which of a workbook's sheets holds the log")
    add("--encoding", default="utf-8-sig", help="a text file's encoding (default: UTF-8)")
    add("--max-rows", type=int, default=formats.MAX_ROWS, help="the most rows to hold in memory")
    arguments.add_spec(parser)
    arguments.add_env(parser)


def read(args: argparse.Namespace, policies: Sequence[Any], *, may_stream: bool) -> Any:
    """Return the log as `Episodes`, or as `Shards` that are read one file at a time.

    Args:
        args: The parsed flags.
        policies: The candidates. Without `--features`, the columns that they read are the features.
        may_stream: Whether the caller accepts `Shards`. They are then used for a folder that is
            large, or when the flags ask for workers.
    """
    spec, horizon = _spec_and_horizon(args)
    worst_return = args.worst_return
    path = archive.existing(args.log)
    original_folder = Path.cwd()
    environments.import_packages(args.gym_packages)

    # Saved episodes carry their own spec. A table can take one from the env of --env.
    if spec in (None, AUTO) and args.env and horizon is None and not archive.kind(path):
        env = make_env(args.env, **(args.env_kwargs or {}))
        env_spec = of_env(env, spec, worst_return)
        if env_spec.automatic:
            horizon = env_spec.horizon
        else:
            spec = env_spec
            worst_return = None  # the env's spec now allows for it
    if Path.cwd() != original_folder:  # importing or making an env can change the current folder
        path = original_folder / path

    flags = {name: getattr(args, name) for name in ReadOptions.__annotations__}
    flags["horizon"] = horizon
    flags["worst_return"] = worst_return
    flags["features"] = _features(args, policies, path)
    flags["columns"] = dict(map(_parse_role, args.columns)) or None
    options = cast(ReadOptions, flags)

    if may_stream and spec is not None and path.is_dir():
        rows = folders.rough_rows(folders.find(path))
        is_large = rows > min(_MAX_ROWS_WITHOUT_STREAMING, args.max_rows)
        if is_large or args.n_jobs or args.scheduler:
            return Shards(path, spec=spec, **options)
    return read_episodes(path, spec=spec, **options)


def _spec_and_horizon(args: argparse.Namespace) -> tuple[SpecLike | None, int | None]:
    """Return the spec that the flags declare and, if that spec is "auto", any `--horizon`."""
    declares_a_range = args.reward_range or args.return_range or args.clip
    asks_to_measure = args.spec == AUTO or args.worst_return is not None
    if asks_to_measure and not declares_a_range and args.gamma is None:
        return "auto", args.horizon
    return arguments.spec_from(args), None


def _features(args: argparse.Namespace, policies: Sequence[Any], path: Path) -> tuple[str, ...]:
    """Return the columns of `--features`, or else those that the policies read from a table."""
    if args.features:
        return tuple(name for item in args.features for name in item.split(","))
    if archive.kind(path):  # saved episodes have their observations already
        return ()
    row_policies = [policy for policy in policies if isinstance(policy, RowPolicy | RulePolicy)]
    return tuple(dict.fromkeys(name for policy in row_policies for name in policy.features))


def _parse_propensities(text: str) -> Propensities:
    """Return the `propensities` that a flag spells."""
    if text == ESTIMATE:
        return text
    pairs = [item.rpartition("=") for item in text.split(",")]
    try:
        if "=" not in text:
            return float(Fraction(text))
        return {label: float(Fraction(chance)) for label, _, chance in pairs}
    except (ValueError, ZeroDivisionError):
        raise argparse.ArgumentTypeError(
            f"{text!r} is none of 'estimate', a probability such as 1/3, and email=0.8,none=0.2"
        ) from None


def _parse_role(item: str) -> tuple[str, str | list[str]]:
    """Return the role and the column or columns that one `ROLE:NAME` pair spells."""
    role, colon, names = item.partition(":")
    if not colon:
        raise ValueError(f"--columns takes ROLE:NAME pairs, not {item!r}; write reward:click")
    if role in roles.NUMBERED:
        return role, names.split(",")
    return role, names
