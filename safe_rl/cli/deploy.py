"""`safe-rl deploy` tests a candidate against the incumbent, which is the policy that runs now."""

import argparse
import json
from pathlib import Path

from safe_rl import _parallel
from safe_rl.agents.deployment.deciding import Grounds, PendingProposal
from safe_rl.agents.deployment.resuming import resume_or_start
from safe_rl.agents.deployment.safe_deployment import SafeDeployment
from safe_rl.cli import arguments, environments, models, outputs
from safe_rl.data.episodes import Episodes
from safe_rl.data.returns import AUTO, SpecLike, unmeasured
from safe_rl.gate import Decision
from safe_rl.policies import Policy


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    add = parser.add_argument
    for role, meaning in (("incumbent", "the policy that runs now"), ("candidate", "the new one")):
        add(
            f"--{role}",
            required=True,
            type=arguments.model_place,
            help=f"{meaning}: an SB3 zip, an rl-zoo run folder or a saved policy",
        )
        add(
            f"--{role}-vec-normalize",
            type=Path,
            metavar="PKL",
            help=f"the {role}'s VecNormalize statistics, for an SB3 zip outside a run folder",
        )
    arguments.add_env(parser)
    add(
        "--episodes",
        type=int,
        default=2000,
        help="the most episodes to run of each policy (default: %(default)s)",
    )
    add("--data", type=Path, help="test on these saved episodes, and run no env")
    add("--blend", action="store_true", help="allow a mixture of the two policies to pass")
    add(
        "--run-candidate",
        action="store_true",
        help="run the candidate in the env too, until the test passes or refuses it",
    )
    add("--report", type=Path, metavar="HTML", help="write a report for whoever signs off")
    add(
        "--seed",
        type=int,
        help="the random seed (default: a new one each time); calls with the same seed get the "
        "same episodes, so they are not independent tests",
    )
    add(
        "-o",
        "--output",
        type=Path,
        default=Path("certified_policy.zip"),
        help="where to write the policy if it passes (default: %(default)s)",
    )
    add(
        "--record",
        type=arguments.place,
        help="a file or a postgresql:// URL that remembers the history, the tested episodes and "
        "the δ spent across calls",
    )
    arguments.add_probe(parser)
    arguments.add_parallel(parser)
    models.add_sb3(parser)
    arguments.add_gate(parser)
    arguments.add_spec(parser)


def run(args: argparse.Namespace) -> int:
    """Test the candidate against the incumbent, write the outputs, and return the exit code."""
    _check_paths(args)
    policy_path = arguments.absolute(args.output)
    report_path = arguments.absolute(args.report)
    record_path = arguments.absolute(args.record)

    environments.import_packages(args.gym_packages)
    incumbent = models.load(args.incumbent, args, args.incumbent_vec_normalize)
    candidate = models.load(args.candidate, args, args.candidate_vec_normalize)
    data = _load_data(args.data)
    env = _env_factory(args, incumbent, candidate) if data is None else None

    options = {
        "spec": _spec(args, data),
        **arguments.gate_options_from(args),
        "seed": args.seed,
        "n_jobs": args.n_jobs,
        "worst_return": args.worst_return,
        "probe": args.probe,
    }
    if record_path is None:
        live = SafeDeployment(incumbent, env, **options)
    else:
        live = resume_or_start(record_path, incumbent, env, **options)
    running = live.policy
    if running.fingerprint != incumbent.fingerprint:
        raise ValueError(
            f"{args.record} has another running policy; pass the record itself as --incumbent, "
            "or start a new record"
        )

    inputs = {
        "Incumbent": args.incumbent,
        "Incumbent's fingerprint": running.fingerprint,
        "Candidate": args.candidate,
        "Env or log": env.recipe["id"] if env else str(args.data),
        "Record": str(args.record or outputs.NO_RECORD_WARNING),
    }
    with _parallel.cluster(args.scheduler):
        proposal = live.proposer.prepare(
            candidate,
            episodes=args.episodes if data is None else None,
            data=data,
            blend=args.blend,
            run_candidate=args.run_candidate,
            incumbent=running,
        )
        if record_path is None:
            decision, grounds = proposal.decide()
            with outputs.Drafts() as drafts:
                drafts.add_policy(decision, policy_path)
                drafts.add_report(decision, grounds, inputs, report_path)
        else:
            decision = _decide_on_record(
                proposal, args, inputs, policy_path=policy_path, report_path=report_path
            )
    outputs.print_decision(decision, args, args.output)
    return outputs.exit_code(decision)


def _check_paths(args: argparse.Namespace) -> None:
    inputs = [args.candidate, args.data]
    # The record may be given as the incumbent too, and then stands for the policy that it runs.
    are_files = isinstance(args.record, Path) and isinstance(args.incumbent, str)
    if not (are_files and Path(args.incumbent).resolve() == args.record.resolve()):
        inputs.append(args.incumbent)
    outputs.check_paths(outputs=[args.output, args.report], record=args.record, inputs=inputs)


def _load_data(path: Path | None) -> Episodes | None:
    if path is None:
        return None
    if path.suffix in (".csv", ".parquet"):
        raise ValueError(
            "--data takes a .zip from safe-rl collect; for a table, use safe-rl evaluate"
        )
    return Episodes.load(path)


def _env_factory(
    args: argparse.Namespace, incumbent: Policy, candidate: Policy
) -> environments.EnvFactory:
    recipe = environments.first_recipe(incumbent, candidate)
    if recipe and args.run_candidate:
        # Both policies will run, and each adds its own wrappers to the plain env.
        recipe = recipe | {"env_wrapper": [], "vec_env_wrapper": []}
    return environments.factory_from(args, recipe)


def _spec(args: argparse.Namespace, data: Episodes | None) -> SpecLike | None:
    """Return the spec that the flags declare, or else that of the saved episodes."""
    declared = arguments.spec_from(args)
    if data is None or declared not in (None, AUTO):
        return declared
    if data.spec.automatic:
        return unmeasured(data.spec.horizon, args.worst_return)
    return data.spec


def _decide_on_record(
    proposal: PendingProposal,
    args: argparse.Namespace,
    inputs: dict[str, str],
    *,
    policy_path: Path | None,
    report_path: Path | None,
) -> Decision:
    """Draft the outputs, commit the decision to the record, and then give the outputs their names.

    Drawing a report takes seconds, and servers must not wait that long for the record. So the
    report is drawn first, outside any transaction, from a rehearsal of the test that commits
    nothing. A failure to write the report then still spends no δ.
    """
    with outputs.Drafts() as report_draft:
        draft_path = None
        if report_path is not None:
            draft_path = report_draft.path_for(report_path)
            rehearsed, grounds = proposal.rehearse()
            _write_report(draft_path, rehearsed, grounds, inputs)
        with outputs.Drafts() as policy_draft:
            decision, grounds = proposal.decide(
                before_commit=lambda decision: policy_draft.add_policy(decision, policy_path)
            )
            args.committed_code = outputs.exit_code(decision)
        # The two decisions differ if another process committed a test after the rehearsal.
        if draft_path is not None and _as_json(rehearsed) != _as_json(decision):
            _write_report(draft_path, decision, grounds, inputs)
    return decision


def _as_json(decision: Decision) -> str:
    return json.dumps(decision.to_dict())


def _write_report(path: Path, decision: Decision, grounds: Grounds, inputs: dict[str, str]) -> None:
    with outputs.Drafts() as drafts:
        drafts.add_report(decision, grounds, inputs, path)
