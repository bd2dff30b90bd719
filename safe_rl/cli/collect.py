"""`safe-rl collect`."""

import argparse
import dataclasses
import json
import warnings
from pathlib import Path

import numpy as np

from safe_rl import _parallel
from safe_rl.cli import arguments, models
from safe_rl.data import files, tables
from safe_rl.data.behavior import replay
from safe_rl.data.collect.rollout import collect
from safe_rl.data.episodes import Episodes
from safe_rl.env_checks import conditions
from safe_rl.envs import baseline_policy
from safe_rl.policies import Policy


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    add = parser.add_argument
    arguments.add_env(parser)
    add("--policy", help="a saved policy, SB3 zip or rl-zoo run (default: the env's baseline)")
    add("--episodes", type=int, default=1000)
    add("--seed", type=int, help="random by default")
    add("-o", "--output", type=Path, required=True, help="a new .zip, .csv or .parquet file")
    add("--candidate", help="a policy to score in a column candidate_log_prob")
    add("--candidate-vec-normalize", metavar="PKL", help="its statistics, if not the policy's")
    add("--signals", nargs="+", default=[], metavar="KEY", help="to keep of each step's info")
    add("--groups", nargs="+", default=[], metavar="KEY", help="to keep of the info of reset")
    add("--json", action="store_true", help="print the summary as JSON")
    add_probe(parser)
    arguments.add_parallel(parser)
    models.add_sb3(parser)
    arguments.add_spec(parser)


def add_probe(parser: argparse.ArgumentParser) -> None:
    """Add `--no-probe`."""
    parser.add_argument(
        "--no-probe",
        dest="probe",
        action="store_false",
        help="do not check that the env keeps no state from one episode to the next",
    )


def run(args: argparse.Namespace) -> int:
    """Run a policy, and write its log."""
    if args.output.suffix not in (".zip", ".csv", ".parquet") or args.output.exists():
        raise ValueError(f"{args.output} must be a new .zip, .csv or .parquet file; name another")
    output = arguments.anchored(args.output)
    arguments.import_packages(args.gym_packages)
    policy = args.policy and models.load(args.policy, args)
    candidate = args.candidate and models.load(args.candidate, args, args.candidate_vec_normalize)
    env = models.env_for(args, models.recipe_of(policy, candidate))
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
        data = _with_column(data, candidate)
    if args.output.suffix == ".zip":
        data.save(output)
    else:
        files.write(tables.to_frame(data), output)
        for assumption in data.assumptions:
            warnings.warn(f"a table does not keep this note: {assumption}", stacklevel=1)
    mean = float(data.returns.mean())
    if args.json:
        summary = {"episodes": len(data), "steps": len(data.rewards), "mean_return": mean}
        print(
            json.dumps(
                summary | {"fingerprint": data.fingerprint, "output": str(args.output)}, indent=2
            )
        )
    else:
        print(f"Wrote {len(data):,} episodes with a mean return of {mean:.5g} to {args.output}")
    return 0


def _with_column(data: Episodes, candidate: Policy) -> Episodes:
    """A column no longer shows which env its policy needs, so that is checked now."""
    conditions.check(candidate.env_recipe, data.conditions, data.lengths.max())
    column = np.concatenate([d.log_prob(data.actions[rows]) for rows, d in replay(candidate, data)])
    return dataclasses.replace(
        data, columns=data.columns | {"candidate_log_prob": column}, rows=np.arange(len(column))
    )
