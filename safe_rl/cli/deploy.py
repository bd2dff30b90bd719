"""`safe-rl deploy`."""

import argparse
from pathlib import Path

from safe_rl import _parallel
from safe_rl.agents.deployment import SafeDeployment, resume_or_start
from safe_rl.agents.proposals import Grounds
from safe_rl.cli import arguments, models, verdict
from safe_rl.data.episodes import Episodes
from safe_rl.gate import Decision
from safe_rl.returns import AUTO, unmeasured


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    add = parser.add_argument
    for role in ("incumbent", "candidate"):
        add(f"--{role}", required=True, help="an SB3 zip, an rl-zoo run folder or a saved policy")
        add(f"--{role}-vec-normalize", type=Path, metavar="PKL", help="a lone zip's statistics")
    arguments.add_env(parser)
    add("--episodes", type=int, default=2000, help="the most to run of each policy")
    add("--data", type=Path, help="saved episodes to use instead")
    add("--blend", action="store_true", help="allow a mixture of the two")
    add("--run-candidate", action="store_true", help="run it too, until the test is settled")
    add("--report", type=Path, metavar="HTML", help="write a page for sign-off")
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
    verdict.check_outputs(
        [args.output, args.report], args.record, inputs[1:] if is_its_own else inputs
    )
    output, report, record = map(arguments.anchored, (args.output, args.report, args.record))
    arguments.import_packages(args.gym_packages)
    incumbent = models.load(args.incumbent, args, args.incumbent_vec_normalize)
    candidate = models.load(args.candidate, args, args.candidate_vec_normalize)
    if args.data and args.data.suffix in (".csv", ".parquet"):
        raise ValueError(
            "--data takes a .zip from safe-rl collect; for a table, use safe-rl evaluate"
        )
    data = None if args.data is None else Episodes.load(args.data)
    recipe = models.recipe_of(incumbent, candidate)
    if recipe and args.run_candidate:  # each policy brings its own wrappers
        recipe = recipe | {"env_wrapper": [], "vec_env_wrapper": []}
    env = models.env_for(args, recipe) if data is None else None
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

        def draft(decision: Decision, grounds: Grounds) -> None:
            drafts.add_policy(decision, output)
            inputs = {"Incumbent": args.incumbent, "Incumbent's fingerprint": running.fingerprint}
            inputs |= {
                "Candidate": args.candidate,
                "Env or log": env.recipe["id"] if env else str(args.data),
            }
            drafts.add_report(decision, grounds, inputs, report)

        proposal = (candidate, episodes, data, args.blend, args.run_candidate)
        decision = live._propose(*proposal, expected=running, prepare=draft)
    return verdict.announce(decision, args, args.output)
