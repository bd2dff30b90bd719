"""Flags that several commands share.

An `add_*` function adds a group of flags to a parser, and the `*_from` function beside it turns
the parsed flags into what the library takes.
"""

import argparse
import ast
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safe_rl.data.returns import AUTO, ReturnSpec, SpecLike
from safe_rl.gate import GateOptions
from safe_rl.objectives import constraints
from safe_rl.objectives.comparators import Column
from safe_rl.storage import archive
from safe_rl.storage.database import Location, Url, location

_CONSTRAINT_EXAMPLE = "cost at_most:25 limits:0,100 where:country=DE"
_NUMBER = r"-?\d+(?:\.\d+)?(?:e-?\d+)?"
_RANGE = re.compile(rf"(?P<at_least>{_NUMBER})?\.\.(?P<below>{_NUMBER})?")


def literal(value: Any) -> Any:
    """Return the Python literal that a string spells, without running any code.

    `dict(a=1)`, `true` and `false` count as literals too. Any other value is returned unchanged.
    """
    if not isinstance(value, str):
        return value
    text = value.capitalize() if value.lower() in ("true", "false") else value
    try:
        return _evaluate_literal(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError):
        return value
    except TypeError as error:
        raise ValueError(f"{value} is not a valid literal ({error}); correct it") from error


def _evaluate_literal(node: ast.expr) -> Any:
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict" and not node.args:
        return {keyword.arg: _evaluate_literal(keyword.value) for keyword in node.keywords}
    return ast.literal_eval(node)


class KeyValues(argparse.Action):
    """An action that collects rl-zoo's `key:value` pairs in a dict, reading values as literals."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        pairs = dict(getattr(namespace, self.dest) or {})
        for item in values:
            key, colon, value = item.partition(":")
            if not colon:
                parser.error(f"{option} takes key:value pairs, not {item!r}")
            pairs[key] = literal(value)
        setattr(namespace, self.dest, pairs)


def flag_name(attribute: str) -> str:
    """Return the flag that sets an attribute of `args`, such as "--n-jobs" for "n_jobs"."""
    return "--" + attribute.replace("_", "-")


def absolute(path: Any) -> Any:
    """Return the absolute form of a path, or else None or a URL as it is.

    Commands call this before they make an env, because some simulators change the current folder.
    """
    return path if path is None or isinstance(path, Url) else Path(path).absolute()


def add_env(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    """Add the flags for an env's id, its arguments and the packages that register it."""
    add = parser.add_argument
    add("--env", default=default, help="the environment's Gymnasium id")
    add(
        "--env-kwargs",
        nargs="+",
        action=KeyValues,
        metavar="KEY:VALUE",
        help="keyword arguments for the environment",
    )
    add("--gym-packages", nargs="+", default=[], help="packages to import, which register envs")


def add_probe(parser: argparse.ArgumentParser) -> None:
    """Add `--no-probe`."""
    parser.add_argument(
        "--no-probe",
        dest="probe",
        action="store_false",
        help="skip the check that the env keeps no state from one episode to the next",
    )


def add_parallel(parser: argparse.ArgumentParser) -> None:
    """Add the flags that say where parallel work runs."""
    add = parser.add_argument
    add("--n-jobs", type=int, help="the number of worker processes; -1 for one per core")
    add("--scheduler", metavar="ADDRESS", help="a Dask scheduler to send the work to")


def add_gate(parser: argparse.ArgumentParser) -> None:
    """Add the settings of the safety test, and `--json`."""
    add = parser.add_argument_group("the safety test").add_argument
    add(
        "--rho-minus",
        type=literal,
        default="incumbent",
        help="the mean return that the candidate must reach: a number, or 'incumbent' for that of "
        "the policy that runs now; improve also takes 'best_action' (default: incumbent)",
    )
    add(
        "--delta",
        type=float,
        default=GateOptions.delta,
        help="the chance of a false pass (default: %(default)s)",
    )
    add(
        "--margin",
        type=float,
        default=GateOptions.margin,
        help="against a policy, how much worse the candidate may be (default: %(default)s)",
    )
    add_constraints(add)
    add(
        "--estimator",
        default=GateOptions.estimator,
        help="the off-policy estimator (default: %(default)s)",
    )
    add("--bound", default=GateOptions.bound, help="the confidence bound (default: %(default)s)")
    add(
        "--max-ratio",
        type=float,
        help="the largest possible ratio of the candidate's probability of an action to the "
        "logged one; the bounds ch, mpeb and bm need it",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def gate_options_from(args: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments of `SafetyGate` that the flags of `add_gate` give."""
    return {
        "rho_minus": args.rho_minus,
        "delta": args.delta,
        "margin": args.margin,
        "estimator": args.estimator,
        "bound": args.bound,
        "max_ratio": args.max_ratio,
        "constraints": _constraints(args),
    }


def add_constraints(add_argument: Callable[..., object]) -> None:
    """Add `--constraint`, through the `add_argument` of a parser or of one of its groups."""
    add_argument(
        "--constraint",
        nargs="+",
        action="append",
        metavar=("NAME", "KEY:VALUE"),
        help=f"a further limit that a policy must meet, such as: {_CONSTRAINT_EXAMPLE}; "
        "repeat the flag for each limit",
    )


def constraints_from(args: argparse.Namespace) -> list[dict[str, Any]]:
    """Return the checked arguments of a `Constraint` for each `--constraint`."""
    return [constraints.to_state(constraint) for constraint in _constraints(args)]


def _constraints(args: argparse.Namespace) -> tuple[constraints.Constraint, ...]:
    parsed = [_parse_constraint(outcome, pairs) for outcome, *pairs in args.constraint or ()]
    return constraints.checked(parsed)


def _parse_constraint(outcome: str, pairs: list[str]) -> dict[str, Any]:
    """Return the arguments that one `--constraint OUTCOME KEY:VALUE ...` spells."""
    parsed: dict[str, Any] = {"outcome": outcome}

    def set_once(mapping: dict[str, Any], key: str, value: Any) -> None:
        if key in mapping:
            raise ValueError(f"--constraint {outcome} gives {key} twice; give it once")
        mapping[key] = value

    for pair in pairs:
        key, colon, value = pair.partition(":")
        key = key.replace("-", "_")
        if not colon or (key in ("where", "minus") and "=" not in value):
            raise ValueError(
                "--constraint takes a name and then KEY:VALUE pairs, "
                f"not {key + colon + value!r}; write them as in: {_CONSTRAINT_EXAMPLE}"
            )
        if key in ("where", "minus"):
            column, _, accepted = value.partition("=")
            set_once(parsed.setdefault(key, {}), column, _parse_accepted(accepted))
        elif value.startswith("column="):
            set_once(parsed, key, Column(value.removeprefix("column=")))
        elif value.startswith("policy="):
            set_once(parsed, key, Path(value.removeprefix("policy=")))
        else:
            set_once(parsed, key, literal(value))
    return parsed


def _parse_accepted(text: str) -> list[str] | dict[str, float]:
    """Return a subgroup's values, as in "DE,FR", or its range, as in "18..30" for 18 <= x < 30."""
    match = _RANGE.fullmatch(text)
    if match is None or not any(match.groups()):
        return text.split(",")
    return {key: float(end) for key, end in match.groupdict().items() if end}


def place(text: str) -> Location:
    """Read a flag that names a record. Its error does not quote it, as argparse's own would."""
    try:
        return location(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def model_place(text: str) -> str | Url:
    """Read a flag that names a model. A record stands for its running policy, and may be a URL."""
    found = place(text)
    return found if isinstance(found, Url) else text


def add_record(parser: argparse.ArgumentParser) -> None:
    """Add a deployment's record, which may be given alone or, as for `deploy`, after `--record`."""
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add(
        "file", nargs="?", type=place, metavar="RECORD", help="a record's file or postgresql:// URL"
    )
    add("--record", type=place, help="another way to give RECORD")


def record_from(args: argparse.Namespace) -> Location:
    """Return the record that the flags of `add_record` name. It must exist."""
    return archive.existing_location(args.file or args.record)


def add_spec(parser: argparse.ArgumentParser) -> None:
    """Add the flags that declare a `ReturnSpec`."""
    group = parser.add_argument_group("the return, if the env or the file does not declare it")
    add = group.add_argument
    add("--spec", choices=[AUTO], help="measure the range of returns, and clip returns to it")
    add(
        "--worst-return",
        type=float,
        help="with --spec auto, the lowest return possible; without it, a pass is conditional",
    )
    add("--horizon", type=int, help="the most steps that count towards a return")
    limits: dict[str, Any] = {"type": float, "nargs": 2, "metavar": ("LOW", "HIGH")}
    add("--reward-range", **limits, help="the lowest and highest reward possible in one step")
    add("--return-range", **limits, help="the lowest and highest return possible in one episode")
    add("--gamma", type=float, help="the discount (default: 1)")
    add("--clip", action="store_true", help="clip returns to --return-range")


def spec_from(args: argparse.Namespace) -> SpecLike | None:
    """Return the spec that the flags of `add_spec` declare: a `ReturnSpec`, "auto" or None."""
    fields = (args.horizon, args.reward_range, args.return_range, args.gamma)
    if not args.clip and all(field is None for field in fields):
        return args.spec
    if args.spec:
        raise ValueError("--spec auto finds the horizon and the range itself; leave it or them out")
    if args.horizon is None or not (args.reward_range or args.return_range):
        raise ValueError(
            "declaring a return takes both --horizon and --reward-range or --return-range; "
            "add them, or pass --spec auto alone"
        )
    return ReturnSpec(
        horizon=args.horizon,
        reward_range=args.reward_range,
        return_range=args.return_range,
        gamma=1.0 if args.gamma is None else args.gamma,
        clip=args.clip,
    )
