"""The flags and the output of the commands that end in a decision."""

import argparse
import functools
import json
from pathlib import Path
from typing import Any

from safe_rl import _archive
from safe_rl.cli import arguments
from safe_rl.gate import Decision
from safe_rl.policies import Policy
from safe_rl.policies.sb3 import as_policy, from_sb3, zoo


def add_gate(parser: argparse.ArgumentParser, *, default: str | None) -> None:
    """The gate's settings, and `--json`."""
    add = parser.add_argument_group("the test").add_argument
    add("--rho-minus", type=arguments.literal, default=default, help="a return, or 'incumbent'")
    add("--delta", type=float, default=0.05, help="the chance of a false pass (default: 0.05)")
    add("--margin", type=float, default=0.0, help="with 'incumbent', the loss that is tolerated")
    add("--estimator", default="auto")
    add("--bound", default="gaffke")
    add("--max-ratio", type=float, help="the largest ratio of probabilities, for ch, mpeb and bm")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def gate_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `SafetyGate`, but for its seed."""
    names = ("rho_minus", "delta", "margin", "estimator", "bound", "max_ratio")
    return {name: getattr(args, name) for name in names}


def add_sb3(parser: argparse.ArgumentParser) -> None:
    """How to run deterministic SB3 models."""
    parser.add_argument("--epsilon", type=float, help="run SB3 models ε-greedily (DQN needs it)")
    parser.add_argument("--noise", type=float, help="add Gaussian action noise (TD3, DDPG need it)")


def load(path: str, args: argparse.Namespace, vec_normalize: Path | None = None) -> Policy:
    """A policy from a file or run folder of ours, of SB3 or of rl-zoo."""
    options = {"epsilon": args.epsilon, "noise": args.noise, "vec_normalize": vec_normalize}
    if _archive.kind(_archive.existing(path)) or all(v is None for v in options.values()):
        return as_policy(path)
    return from_sb3(path, **options)


def env_for(args: argparse.Namespace, recipe: zoo.Recipe | None) -> Any:
    """A function that makes the env of `--env`, or else of a zoo run, under that run's wrappers."""
    if not (args.env or recipe):
        raise ValueError("only an rl-zoo run names its own env; pass --env")
    recipe = recipe or {"id": None, "kwargs": {}, "env_wrapper": [], "vec_env_wrapper": []}
    changes = {"id": args.env or recipe["id"], "kwargs": recipe["kwargs"] | (args.env_kwargs or {})}
    return functools.partial(zoo.make, recipe | changes)


def check_outputs(outputs: list[Any], inputs: list[Any]) -> None:
    """Refuse to write over an input, before any work is done."""
    taken = {Path(f"{path}{end}").resolve() for path in inputs if path for end in ("", ".zip")}
    for path in filter(None, outputs):
        if Path(path).resolve() in taken or Path(path).is_dir():
            raise ValueError(f"{path} is an input or a folder; write to a file of another name")
        taken.add(Path(path).resolve())


def announce(decision: Decision, args: argparse.Namespace, output: Path | None = None) -> int:
    """Write the policy if it passed, print the verdict, and return the exit code."""
    written = output if decision else None
    if written:
        decision.policy.save(written)
    if args.json:
        extra = {
            "exact": decision.exact,
            "advice": decision.advice,
            "output": written and str(written),
        }
        print(json.dumps(decision.to_dict() | extra, indent=2))
    else:
        print(decision, *(f"  - {note}" for note in decision.bound.notes), sep="\n")
        if written:
            print(f"Wrote the certified policy to {written}")
    return 0 if decision else 1
