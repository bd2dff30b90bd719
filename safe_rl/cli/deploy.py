"""`safe-rl deploy`."""

import argparse
import json
from pathlib import Path

from safe_rl import _parallel
from safe_rl.agents.deployment.deciding import Proposal, prepare_proposal
from safe_rl.agents.deployment.proposals import Grounds
from safe_rl.agents.deployment.safe_deployment import SafeDeployment, resume_or_start
from safe_rl.cli import arguments, models, verdict
from safe_rl.data.episodes import Episodes
from safe_rl.data.returns import AUTO, unmeasured
from safe_rl.gate import Decision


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
    add(
        "--no-probe",
        dest="probe",
        action="store_false",
        help="do not check that the env keeps no state from one episode to the next",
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
        spec = data.spec
        if spec.automatic:
            spec = unmeasured(spec.horizon, args.worst_return)
    options = verdict.gate_options(args)
    options |= {"seed": args.seed, "spec": spec, "n_jobs": args.n_jobs}
    options |= {"worst_return": args.worst_return, "probe": args.probe}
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
    sources = {
        "Incumbent": args.incumbent,
        "Incumbent's fingerprint": running.fingerprint,
        "Candidate": args.candidate,
        "Env or log": env.recipe["id"] if env else str(args.data),
        "Record": str(args.record or verdict.NO_RECORD),
    }
    with _parallel.cluster(args.scheduler):
        proposal = prepare_proposal(
            live,
            candidate,
            episodes=args.episodes if data is None else None,
            data=data,
            blend=args.blend,
            run_candidate=args.run_candidate,
            incumbent=running,
        )
        if record is None:
            decision = _decide(proposal, output, report, sources)
        else:
            decision = _decide_on_record(proposal, output, report, sources, args)
    return verdict.announce(decision, args, args.output)


def _decide(
    proposal: Proposal, output: Path | None, report: Path | None, sources: dict[str, str]
) -> Decision:
    """Decide where there is no record, so that the outputs are all that the decision leaves."""
    decision, grounds = proposal.decide()
    with verdict.Drafts() as drafts:
        drafts.add_policy(decision, output)
        drafts.add_report(decision, grounds, sources, report)
    return decision


def _decide_on_record(
    proposal: Proposal,
    output: Path | None,
    report: Path | None,
    sources: dict[str, str],
    args: argparse.Namespace,
) -> Decision:
    """Draft the outputs, commit the decision, and give the outputs their names.

    A report takes seconds to draw, for which servers must not wait. So it is drawn from a rehearsal
    of the test, outside any transaction, and a failure to write it still costs no δ.
    """
    with verdict.Drafts() as report_draft:
        draft = None if report is None else report_draft.path_for(report)
        if draft is not None:
            drawn, grounds = proposal.rehearse()
            _draw(draft, drawn, grounds, sources)
        with verdict.Drafts() as policy_draft:
            decision, grounds = proposal.decide(
                before_commit=lambda decision: policy_draft.add_policy(decision, output)
            )
            args.committed_code = 0 if decision else 1
        if draft is not None and json.dumps(drawn.to_dict()) != json.dumps(decision.to_dict()):
            _draw(draft, decision, grounds, sources)  # another process's test came in between
    return decision


def _draw(path: Path, decision: Decision, grounds: Grounds, sources: dict[str, str]) -> None:
    with verdict.Drafts() as drafts:
        drafts.add_report(decision, grounds, sources, path)
