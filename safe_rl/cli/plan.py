"""`safe-rl plan` says how many episodes a test needs, or the least gain that a size can show."""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

from safe_rl.cli import arguments, logs, models
from safe_rl.evaluation.planning.request import plan
from safe_rl.gate import GateOptions
from safe_rl.objectives.comparators import Column


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    add = parser.add_argument_group("the trial").add_argument
    add("--gain", type=float, help="the true gain to show; give this, --episodes or both")
    add("--episodes", type=float, help="the size of the whole log")
    add("--power", type=float, help="the chance of a pass that is wanted (default: 0.8)")
    add("--baseline", type=float, help="the mean outcome of what the candidate is compared with")
    add("--actions", type=int, help="the number of even arms (default: the pilot's, or 2)")
    add("--std", type=float, help="the standard deviation of an outcome such as spending")
    add(
        "--against",
        default="incumbent",
        help="'incumbent' for the trial's randomisation, or 'action' for another arm; with a "
        "candidate, also a number or a policy's file (default: incumbent)",
    )
    add("--against-column", metavar="NAME", help="with a candidate, the comparator's column")
    add("--disagreement", type=float, help="against 'action', the share of rows that differ")
    add("--train-fraction", type=float, default=0.0, help="the share that improve will search on")
    add("--margin", type=float, default=0.0, help="how much worse the candidate may be")
    add("--delta", type=float, default=GateOptions.delta, help="the chance of a false pass")
    add("--json", action="store_true", help="print the plan as JSON")
    add("--pilot", dest="log", type=Path, metavar="LOG", help="a log like the one to come")
    candidate = parser.add_mutually_exclusive_group()
    candidate.add_argument(
        "--policy", type=arguments.model_place, help="a candidate to score on it"
    )
    candidate.add_argument("--column", help="such a candidate, as a column of the pilot")
    logs.add_options(parser)
    models.add_sb3(parser)


def run(args: argparse.Namespace) -> int:
    """Print the plan, with what it assumes."""
    candidate = args.column if args.policy is None else models.load(args.policy, args)
    against = _against(args, has_candidate=candidate is not None)
    source: dict[str, Any]
    if args.log is None:
        source = {"spec": _spec(args)}
    else:
        source = {"pilot": logs.read(args, [candidate, against], may_stream=False)}
    names = ("gain", "episodes", "power", "baseline", "actions", "std", "disagreement", "margin")
    found = plan(
        **source,
        **{name: getattr(args, name) for name in names},
        against=against,
        candidate=candidate,
        delta=args.delta,
        train_fraction=args.train_fraction,
    )
    if args.json:
        print(json.dumps(dataclasses.asdict(found), indent=2))
    else:
        print(found, *(f"  - {assumption}" for assumption in found.assumptions), sep="\n")
    return 0


def _against(args: argparse.Namespace, *, has_candidate: bool) -> Any:
    """Return what `plan` takes as `against`."""
    if args.against_column is not None:
        if "against" in args.typed:
            raise ValueError("give either --against or --against-column")
        return Column(args.against_column)
    against = arguments.literal(args.against)
    is_a_file = has_candidate and isinstance(against, str) and against != "incumbent"
    return models.load(against, args) if is_a_file else against


def _spec(args: argparse.Namespace) -> Any:
    """Return the spec that the flags declare, in which an episode has one step unless they say."""
    if args.horizon is None and (args.reward_range or args.return_range):
        args.horizon = 1
    return arguments.spec_from(args)
