"""`safe-rl deploy`."""

import argparse
import functools
from pathlib import Path

from safe_rl import _parallel
from safe_rl.agents.deployment import SafeDeployment, resume_or_start
from safe_rl.cli import arguments, models, verdict
from safe_rl.data.episodes import Episodes
from safe_rl.returns import AUTO, unmeasured


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    add = parser.add_argument
    for role in ("incumbent", "candidate"):
        add(f"--{role}", required=True, help="an SB3 zip, an rl-zoo run folder or a saved policy")
        add(f"--{role}-vec-normalize", type=Path, metavar="PKL", help="a lone zip's statistics")
    arguments.add_env(parser)
    add("--episodes", type=int, default=2000, help="episodes of the incumbent to run")
    add("--data", type=Path, help="saved episodes to use instead")
    add("--blend", action="store_true", help="allow a mixture of the two")
    add("--seed", type=int, help="random by default; trying candidates on one seed reuses episodes")
    add("-o", "--output", type=Path, default=Path("certified_policy.zip"), help="written on a pass")
    add(
        "--record",
        type=Path,
        help="a file that keeps the history and the gate's memory across calls",
    )
    arguments.add_parallel(parser)
    models.add_sb3(parser)
    verdict.add_gate(parser, default="incumbent")
    arguments.add_spec(parser)


def run(args: argparse.Namespace) -> int:
    """Test the candidate against the incumbent."""
    inputs = [args.incumbent, args.candidate, args.data]
    is_its_own = args.record and Path(args.incumbent).resolve() == args.record.resolve()
    verdict.check_outputs([args.output], args.record, inputs[1:] if is_its_own else inputs)
    output, record = arguments.anchored(args.output), arguments.anchored(args.record)
    arguments.import_packages(args.gym_packages)
    incumbent = models.load(args.incumbent, args, args.incumbent_vec_normalize)
    candidate = models.load(args.candidate, args, args.candidate_vec_normalize)
    if args.data and args.data.suffix in (".csv", ".parquet"):
        raise ValueError(
            "--data takes a .zip from safe-rl collect; for a table, use safe-rl evaluate"
        )
    data = None if args.data is None else Episodes.load(args.data)
    env = models.env_for(args, models.recipe_of(incumbent, candidate)) if data is None else None
    spec = arguments.spec_from(args)
    if data is not None and spec in (None, AUTO):
        spec = unmeasured(data.spec.horizon) if data.spec.automatic else data.spec
    options = verdict.gate_options(args)
    options |= {"seed": args.seed, "spec": spec, "n_jobs": args.n_jobs}
    if record is None:
        live = SafeDeployment(incumbent, env, **options)
    else:
        live = resume_or_start(record, incumbent, env, **options)
    running = live.policy
    if running.fingerprint != incumbent.fingerprint:
        raise ValueError(
            f"{args.record} has another running policy; pass the record itself as --incumbent, "
            "or start a new record"
        )
    episodes = args.episodes if data is None else None
    with _parallel.cluster(args.scheduler), verdict.Drafts() as drafts:
        draft = functools.partial(drafts.add_policy, path=output)
        proposal = (candidate, episodes, data, args.blend)
        decision = live._propose(*proposal, expected=running, prepare=draft)
    return verdict.announce(decision, args, args.output)
