"""Safe policy improvement from one batch of episodes (thesis Algorithm 5.3)."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from safe_rl import _checks, _random, identity
from safe_rl import search as searches
from safe_rl.data import implied, ranges
from safe_rl.data.episodes import Episodes, as_episodes
from safe_rl.data.labelled import check_labels
from safe_rl.data.returns import ReturnSpec
from safe_rl.estimators.table import EstimatorLike
from safe_rl.evaluation.evidence import Evidence
from safe_rl.gate import Decision, GateOptions, Rung, SafetyGate, TestPlan
from safe_rl.objectives.constraints import ConstraintsLike
from safe_rl.policies.base import Policy, PolicyLike
from safe_rl.policies.coercion import as_policy
from safe_rl.search import imitation
from safe_rl.search.base import Search
from safe_rl.search.constraint_estimate import estimate_constraints
from safe_rl.search.upcoming import UpcomingTest

_MAY_HAVE_LEARNT = (
    "The logging policy may have learnt from test episodes and passed that on to the search, so "
    "the error rate may exceed δ. Declare in_start_order=True to search on the earliest episodes, "
    "or behavior= if one policy wrote the log."
)


def improve(
    policy: PolicyLike,
    data: Episodes,
    rho_minus: float | str | None = None,
    delta: float = GateOptions.delta,
    *,
    constraints: ConstraintsLike = (),
    seed: int | None = 0,
    search: str = "gradient",
    estimator: EstimatorLike = "auto",
    bound: str = GateOptions.bound,
    margin: float = 0.0,
    max_ratio: float | None = None,
    train_fraction: float | None = None,
    gate: SafetyGate | None = None,
    n_jobs: int | None = None,
) -> Decision:
    """Search near `policy` on part of the episodes, and test what is found on the rest.

    The split is permanent, so calling this again on the same log is a second try at the same test,
    and errors add up. Pass one `gate` to every call to have that refused.

    Args:
        policy: Where to start: usually the logging policy. If you do not have that one, pass
            "TabularPolicy", "LinearPolicy" or "MlpPolicy", and a policy of that class is fitted to
            the training episodes' actions. On a log with `features`, such a policy takes a raw row
            and gives one of the log's own action labels.
        data: The logged episodes.
        rho_minus: A return in the env's units, or "incumbent".
        delta: The chance of passing a policy that falls short.
        constraints: As in `SafetyGate`. The search trades return against them.
        seed: The seed of the search's random choices.
        search: "gradient", "cma", "cma-kfold", or "sb3" for one update of an SB3 model by PPO.
        estimator: As in `hcope`.
        bound: As in `hcope`. With "betting" and a log in starting order, the search gets the
            earliest episodes, so that the logging policy may have been learning.
        margin: With "incumbent", the loss that is tolerated.
        max_ratio: As in `hcope`.
        train_fraction: The share to search on; 0.2 for CMA-ES and 0.35 for the others, but
            0.5 on a log with features.
        gate: Use this gate, with its settings and memory, in place of `rho_minus` and the rest.
        n_jobs: Worker processes for the folds of "cma-kfold".

    Examples:
        >>> import safe_rl as srl
        >>> env = "SafeRL/SimpleGridworld-v0"
        >>> start = srl.baseline_policy(env)
        >>> decision = srl.improve(start, srl.collect(env, start, 500, seed=0), "incumbent")
        >>> srl.envs.exact_value(env, decision.policy) > srl.envs.exact_value(env, start)
        True
    """
    seed = _random.resolve(seed)
    if (gate is None) == (rho_minus is None):
        raise ValueError("pass either rho_minus, a number or 'incumbent', or gate=")
    from_arguments = SafetyGate(
        "incumbent" if rho_minus is None else rho_minus,
        delta,
        constraints=constraints,
        estimator=estimator,
        bound=bound,
        seed=seed,
        margin=margin,
        max_ratio=max_ratio,
    )
    if gate is None:
        gate = from_arguments
    elif from_arguments.terms != SafetyGate("incumbent").terms:  # some setting is not its default
        raise ValueError("gate= brings its own settings; set delta and the rest on the gate")
    start = policy if isinstance(policy, str) and policy in imitation.NAMED else as_policy(policy)
    candidates = find(
        searches.named(search),
        start,
        data,
        gate,
        seed=seed,
        train_fraction=train_fraction,
        n_jobs=n_jobs,
    )
    decision, _ = candidates.test(gate)
    return decision


@dataclass(frozen=True)
class Candidates:
    """`Candidates` holds what a search proposed, and the episodes on which to test that.

    Attributes:
        rungs: The candidates, in the order in which to test them.
        held_out: The episodes that the search has not seen.
        caveats: Any reasons why a test on those episodes is only approximate.
    """

    rungs: list[Rung]
    held_out: Episodes
    caveats: tuple[str, ...]

    def test(
        self, gate: SafetyGate, *, reuse: bool = False, candidate_id: str | None = None
    ) -> tuple[Decision, Evidence]:
        """Return the gate's verdict. With `candidate_id`, it counts as a try of that candidate."""
        return gate.examine(
            self.rungs,
            self.held_out,
            reuse=reuse,
            caveats=self.caveats,
            mark=True,
            candidate_id=candidate_id,
        )


def find(
    search: Search,
    start: Policy | str,
    data: Episodes,
    gate: SafetyGate,
    seed: int,
    train_fraction: float | None = None,
    n_jobs: int | None = None,
) -> Candidates:
    """Split the log, and search on its training side. No δ is spent until the result is tested.

    Args:
        start: The policy to search from, or the name of a class to fit to the logged actions.
    """
    plan = gate.plan()
    data = as_episodes(data)
    if train_fraction is None:
        train_fraction = search.train_fraction_for(data)
    if data and isinstance(start, Policy):
        data = as_episodes(plan.logged_by(start, data))
    train, test, caveats = _split(data, _checks.fraction("train_fraction", train_fraction), plan)
    if min(len(train), len(test)) < 2:
        raise ValueError(
            f"too few episodes: {len(train)} to search on and {len(test)} to test on; "
            "collect more, usually hundreds"
        )
    if data.spec.automatic:
        spec = _widened_spec(data.spec, train, gate)
        train = dataclasses.replace(train, spec=spec)
        test = dataclasses.replace(test, spec=spec)

    check_labels(start, data, whole=True)
    policy = imitation.imitate(start, train) if isinstance(start, str) else start
    estimates = estimate_constraints(plan, policy, train)
    upcoming = UpcomingTest.of(plan, test.spec, test.behaviors, estimates)
    policy = search.start_for(policy, train)
    train = implied.with_logger_table(policy, train)
    proposal = search.propose(policy, train, upcoming, _random.derive(seed, "search"), n_jobs)
    if not proposal.rungs:
        raise ValueError(f"there is no candidate to test: {proposal.obstacle}")
    # Each candidate is marked with the training episodes, so that no gate will test it on them.
    rungs = [
        dataclasses.replace(rung, policy=rung.policy.fitted((train.identities,)))
        for rung in proposal.rungs
    ]
    return Candidates(rungs, held_out=test, caveats=caveats)


def _split(
    data: Episodes, train_fraction: float, plan: TestPlan
) -> tuple[Episodes, Episodes, tuple[str, ...]]:
    """Return the training episodes, the test episodes, and any caveats about that split.

    A bound that holds at every moment allows for a behaviour policy that learns. Its later episodes
    then depend on its earlier ones, so only a beginning of the log is safe to search on.
    """
    has_one_known_policy = len(np.unique(data.behaviors)) == 1 and data.behaviors[0] != 0
    may_have_learnt = plan.method.bound.anytime and not has_one_known_policy
    # A unit's episodes must stay on one side, whenever they began.
    if may_have_learnt and data.in_start_order and identity.units(data.identities) is None:
        n_train = round(train_fraction * len(data))
        return data[:n_train], data[n_train:], ()
    train, test = data.split(train_fraction)
    return train, test, (_MAY_HAVE_LEARNT,) if may_have_learnt else ()


def _widened_spec(spec: ReturnSpec, train: Episodes, gate: SafetyGate) -> ReturnSpec:
    """Widen a measured range to the training episodes, and to the returns that the gate remembers.

    The top matters only in a comparison, where cutting wins down could flatter a candidate.
    """
    lowest = float(train.returns.min())
    highest = float(train.returns.max()) if gate.options.comparator.is_policy else -np.inf
    return gate.widened(ranges.covering(spec, low=lowest, high=highest))
