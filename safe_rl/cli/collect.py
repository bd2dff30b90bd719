"""`safe-rl collect` runs a policy, and writes its episodes to a file."""

import argparse
import dataclasses
import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from safe_rl import _parallel
from safe_rl.cli import arguments, environments, models
from safe_rl.data import files
from safe_rl.data.collect.rollout import collect
from safe_rl.data.episodes import Episodes
from safe_rl.data.scoring import replay
from safe_rl.env_checks import conditions
from safe_rl.envs import baseline_policy
from safe_rl.policies import Policy


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    add = parser.add_argument
    arguments.add_env(parser)
    add(
        "--policy",
        type=arguments.model_place,
        help="a saved policy, SB3 zip or rl-zoo run (default: the env's baseline)",
    )
    add("--episodes", type=int, default=1000, help="how many to run (default: %(default)s)")
    add("--seed", type=int, help="the random seed (default: a new one each time)")
    add("-o", "--output", type=Path, required=True, help="a new .zip, .csv or .parquet file")
    add(
        "--candidate",
        help="another policy; its log-probabilities of the actions that were taken are written "
        "in the column candidate_log_prob",
    )
    add(
        "--candidate-vec-normalize",
        metavar="PKL",
        help="the candidate's VecNormalize statistics, if they are not those of --vec-normalize",
    )
    keys: dict[str, Any] = {"nargs": "+", "default": [], "metavar": "KEY"}
    add("--signals", **keys, help="keys to keep from the info that each step returns")
    add("--groups", **keys, help="keys to keep from the info that each reset returns")
    add("--json", action="store_true", help="print the summary as JSON")
    arguments.add_probe(parser)
    arguments.add_parallel(parser)
    models.add_sb3(parser)
    arguments.add_spec(parser)


def run(args: argparse.Namespace) -> int:
    """Run the policy, write its episodes, and print a summary."""
    if args.output.suffix not in (".zip", ".csv", ".parquet") or args.output.exists():
        raise ValueError(f"{args.output} must be a new .zip, .csv or .parquet file; name another")
    output = arguments.absolute(args.output)
    environments.import_packages(args.gym_packages)
    policy = models.load(args.policy, args) if args.policy else None
    candidate = None
    if args.candidate:
        candidate = models.load(args.candidate, args, args.candidate_vec_normalize)
    env = environments.factory_from(args, environments.first_recipe(policy, candidate))
    with _parallel.cluster(args.scheduler):
        data = collect(
            env,
            policy or baseline_policy(env),
            args.episodes,
            seed=args.seed,
            spec=arguments.spec_from(args),
            worst_return=args.worst_return,
            signals=args.signals,
            groups=args.groups,
            n_jobs=args.n_jobs,
            probe=args.probe,
        )
    if candidate:
        data = _with_candidate_column(data, candidate)
    _write(data, output)
    _print_summary(data, args)
    return 0


def _with_candidate_column(data: Episodes, candidate: Policy) -> Episodes:
    """Return the episodes with a column of the candidate's log-probabilities of their actions."""
    # A column does not say which env its policy needs, so this is the last chance to check that.
    conditions.check(candidate.env_recipe, data.conditions, data.lengths.max())
    log_probs = np.concatenate(
        [
            distribution.log_prob(data.actions[rows])
            for rows, distribution in replay(candidate, data)
        ]
    )
    return dataclasses.replace(
        data,
        columns=data.columns | {"candidate_log_prob": log_probs},
        rows=np.arange(len(log_probs)),
    )


def _write(data: Episodes, path: Path) -> None:
    if path.suffix == ".zip":
        data.save(path)
        return
    files.write(data.to_frame(), path)
    for assumption in data.assumptions:
        warnings.warn(f"a table does not keep this note: {assumption}", stacklevel=1)


def _print_summary(data: Episodes, args: argparse.Namespace) -> None:
    mean = float(data.returns.mean())
    if args.json:
        summary = {
            "episodes": len(data),
            "steps": len(data.rewards),
            "mean_return": mean,
            "fingerprint": data.fingerprint,
            "output": str(args.output),
        }
        print(json.dumps(summary, indent=2))
    else:
        print(f"Wrote {len(data):,} episodes with a mean return of {mean:.5g} to {args.output}")
