"""Flags that several commands share."""

import argparse
import ast
import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safe_rl.data.returns import AUTO, ReturnSpec, SpecLike
from safe_rl.objectives import constraints
from safe_rl.storage import archive


def literal(value: Any) -> Any:
    """Text as the Python literal or `dict(...)` of literals that it spells; else as it is."""

    def read(node: ast.expr) -> Any:
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict" and not node.args:
            return {keyword.arg: read(keyword.value) for keyword in node.keywords}
        return ast.literal_eval(node)

    if not isinstance(value, str):
        return value
    text = value.capitalize() if value.lower() in ("true", "false") else value
    try:
        return read(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError):
        return value
    except TypeError as error:
        raise ValueError(f"{value} is not a valid literal ({error}); correct it") from error


class KeyValues(argparse.Action):
    """rl-zoo's `key:value` pairs. Values are read as literals, never run."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        pairs = dict(getattr(namespace, self.dest) or {})
        for item in values:
            key, colon, value = item.partition(":")
            if not colon:
                parser.error(f"{option} takes key:value pairs, not {item!r}")
            pairs[key] = literal(value)
        setattr(namespace, self.dest, pairs)


def anchored(path: Any) -> Any:
    """A path that keeps its meaning if an env changes the current folder, as simulators do."""
    return None if path is None else Path(path).absolute()


def add_env(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    """The env's id, arguments and packages."""
    parser.add_argument("--env", default=default, help="environment id")
    parser.add_argument("--env-kwargs", nargs="+", action=KeyValues, metavar="KEY:VALUE")
    parser.add_argument(
        "--gym-packages", nargs="+", default=[], help="packages to import, which register envs"
    )


def import_packages(names: list[str], folder: str | None = None) -> None:
    """Import the packages of `--gym-packages`, installed or in `folder`: by default this one."""
    folder = folder or os.getcwd()
    if names and folder not in sys.path:
        sys.path.append(folder)
    for name in names:
        if not name or name.startswith("."):
            raise ValueError(f"cannot import {name!r}; name a module, not a path")
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            raise ValueError(
                f"cannot import {name} ({error}); install it, or run from the folder that holds it"
            ) from error


def add_zoo_compatibility(parser: argparse.ArgumentParser) -> None:
    """Flags that rl-zoo's scripts are usually called with."""
    parser.add_argument("--algo", default="daedalus", choices=["daedalus", "daedalus2", "safeppo"])
    parser.add_argument("--verbose", type=int, default=1, help="0 is quiet")
    parser.add_argument("-P", "--progress", action="store_true", help="show a progress bar")
    parser.add_argument("--device", default="auto", help="where an SB3 learner trains")
    parser.add_argument("--num-threads", type=int, default=-1, help="threads for PyTorch")


def set_threads(threads: int) -> None:
    """Apply `--num-threads`."""
    if threads > 0:
        import torch

        torch.set_num_threads(threads)


def add_parallel(parser: argparse.ArgumentParser) -> None:
    """Where parallel work goes."""
    parser.add_argument("--n-jobs", type=int, help="worker processes; -1 for one a core")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="a Dask scheduler to send work to")


def add_constraints(add: Callable[..., object]) -> None:
    """`--constraint`, which may be repeated."""
    add(
        "--constraint",
        nargs="+",
        action="append",
        metavar=("NAME", "KEY:VALUE"),
        help="a further limit, such as: cost at_most:25 limits:0,100 where:country=DE",
    )


def constraints_from(args: argparse.Namespace) -> list[dict[str, Any]]:
    """The arguments of each `Constraint` that those give."""
    found = []
    for outcome, *pairs in args.constraint or ():
        given: dict[str, Any] = {"outcome": outcome}
        for key, colon, value in (pair.partition(":") for pair in pairs):
            key, (column, equals, values) = key.replace("-", "_"), value.partition("=")
            if not colon or (key == "where" and not equals):
                raise ValueError(
                    "--constraint takes a name and then KEY:VALUE pairs, "
                    f"not {key + colon + value!r}; "
                    "write them as in: cost at_most:25 limits:0,100 where:country=DE"
                )
            holder, key = (given.setdefault(key, {}), column) if key == "where" else (given, key)
            if key in holder:
                raise ValueError(f"--constraint {outcome} gives {key} twice; give it once")
            holder[key] = literal(value) if holder is given else values.split(",")
        found.append(given)
    return list(map(constraints.to_state, constraints.checked(found)))


def add_record(parser: argparse.ArgumentParser) -> None:
    """A deployment's record, with or without the flag that `deploy` takes it by."""
    group = parser.add_mutually_exclusive_group(required=True)
    group.add_argument("file", nargs="?", type=Path, metavar="RECORD", help="a deployment's record")
    group.add_argument("--record", type=Path, help="the same")


def record_from(args: argparse.Namespace) -> Path:
    """The file that those name."""
    return archive.existing(args.file or args.record)


def add_spec(parser: argparse.ArgumentParser) -> None:
    """The fields of a ReturnSpec."""
    group = parser.add_argument_group("the return, where the env or file does not declare it")
    group.add_argument("--spec", choices=[AUTO], help="measure a range, and clip returns to it")
    group.add_argument(
        "--worst-return",
        type=float,
        help="with --spec auto, the least return possible; without it a pass is conditional",
    )
    group.add_argument("--horizon", type=int, help="steps that count towards a return")
    group.add_argument("--reward-range", type=float, nargs=2, metavar=("LOW", "HIGH"))
    group.add_argument("--return-range", type=float, nargs=2, metavar=("LOW", "HIGH"))
    group.add_argument("--gamma", type=float, help="the discount (default: 1)")
    group.add_argument("--clip", action="store_true", help="clip returns to --return-range")


def spec_from(args: argparse.Namespace) -> SpecLike | None:
    """The spec that the flags declare, if they declare one."""
    fields = ("horizon", "reward_range", "return_range", "gamma")
    if not args.clip and all(getattr(args, field) is None for field in fields):
        return args.spec
    if args.spec:
        raise ValueError("--spec auto finds the horizon and the range itself; leave it or them out")
    if args.horizon is None or not (args.reward_range or args.return_range):
        raise ValueError(
            "declaring a return takes both --horizon and --reward-range or --return-range; "
            "add them, or pass --spec auto alone"
        )
    gamma = 1.0 if args.gamma is None else args.gamma
    limits = {"return_range": args.return_range, "clip": args.clip}
    return ReturnSpec(args.horizon, args.reward_range, gamma=gamma, **limits)
