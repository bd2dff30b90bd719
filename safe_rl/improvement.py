"""Safe policy improvement from one batch of episodes (thesis Algorithm 5.3)."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from safe_rl import _checks, _random, identity
from safe_rl import search as searches
from safe_rl.data import implied, ranges
from safe_rl.data.episodes import Episodes, as_episodes
from safe_rl.data.labelled import check_labels
from safe_rl.data.returns import ReturnSpec
from safe_rl.estimators.table import EstimatorLike
from safe_rl.evaluation.evidence import Evidence
from safe_rl.evaluation.gathering import check_comparator
from safe_rl.gate import Decision, GateOptions, Rung, SafetyGate, TestPlan
from safe_rl.objectives.comparators import LimitLike
from safe_rl.objectives.constraints import ConstraintsLike
from safe_rl.policies.base import Policy, PolicyLike
from safe_rl.policies.coercion import as_policy
from safe_rl.search import imitation
from safe_rl.search.base import Search
from safe_rl.search.best_action import best_action
from safe_rl.search.constraint_estimate import estimate_constraints
from safe_rl.search.gradient import GradientSearch
from safe_rl.search.one_step import rules
from safe_rl.search.upcoming import UpcomingTest

_MAY_HAVE_LEARNT = (
    "The logging policy may have learnt from test episodes and passed that on to the search, so "
    "the error rate may exceed δ. Declare in_start_order=True to search on the earliest episodes, "
    "or behavior= if one policy wrote the log."
)

NAMED_STARTS = (*imitation.NAMED, rules.NAME)  # the classes that may stand for a starting policy


def improve(
    policy: PolicyLike,
    data: Episodes,
    rho_minus: LimitLike | None = None,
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
    depth: int | None = None,
    exploration: float | None = None,
) -> Decision:
    """Search near `policy` on part of the episodes, and test what is found on the rest.

    The split is permanent, so calling this again on the same log is a second try at the same test,
    and errors add up. Pass one `gate` to every call to have that refused.

    Args:
        policy: Where to start: usually the logging policy. If you do not have that one, pass
            "TabularPolicy", "LinearPolicy" or "MlpPolicy", and a policy of that class is fitted to
            the training episodes' actions. On a log with `features`, such a policy takes a raw row
            and gives one of the log's own action labels. "RulePolicy" searches for a few rules
            that people can read, on episodes of one step.
        data: The logged episodes.
        rho_minus: As in `SafetyGate`; or "best_action", for always taking the action that did best
            in the training episodes.
        delta: The chance of passing a policy that falls short.
        constraints: As in `SafetyGate`. The search trades return against them.
        seed: The seed of the search's random choices.
        search: "gradient", "cma", "cma-kfold", or "sb3" for one update of an SB3 model by PPO.
        estimator: As in `hcope`.
        bound: As in `hcope`. With "betting" and a log in starting order, the search gets the
            earliest episodes, so that the logging policy may have been learning.
        margin: Against a policy, the loss that is tolerated.
        max_ratio: As in `hcope`.
        train_fraction: The share to search on; 0.2 for CMA-ES and 0.35 for the others, but
            0.5 on a log with features.
        gate: Use this gate, with its settings and memory, in place of `rho_minus` and the rest.
        n_jobs: Worker processes for the folds of "cma-kfold".
        depth: For "RulePolicy", the most questions that rules ask of a row: 1 to 4, and 2 by
            default.
        exploration: For "RulePolicy", the share of rows that get a random action, so that the
            policy's own log can test the next one. By default there is none.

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
    start = policy if isinstance(policy, str) and policy in NAMED_STARTS else as_policy(policy)
    candidates = find(
        search_for(start, search, depth=depth, exploration=exploration),
        start,
        data,
        gate,
        seed=seed,
        train_fraction=train_fraction,
        n_jobs=n_jobs,
    )
    decision, evidence = candidates.test(gate)
    return decision.with_trail(evidence)


def search_for(
    start: Policy | str, name: str, *, depth: int | None, exploration: float | None
) -> Search:
    """Return the search that `improve` makes for these arguments."""
    search = searches.named(name)
    options: dict[str, Any] = {"depth": depth, "exploration": exploration}
    given = {key: value for key, value in options.items() if value is not None}
    if start != rules.NAME:
        if given:
            raise ValueError(f"{min(given)} goes with {rules.NAME!r}; leave it out")
        return search
    if not isinstance(search, GradientSearch):
        raise ValueError(f"{rules.NAME!r} has a search of its own; leave search out")
    return rules.RuleSearch(**given)


@dataclass(frozen=True)
class Candidates:
    """`Candidates` holds what a search proposed, and the episodes on which to test that.

    Attributes:
        rungs: The candidates, in the order in which to test them.
        held_out: The episodes that the search has not seen.
        caveats: Any reasons why a test on those episodes is only approximate.
        best_action: The policy that "best_action" stands for, if the gate asks for that.
    """

    rungs: list[Rung]
    held_out: Episodes
    caveats: tuple[str, ...]
    best_action: Policy | None = None

    def test(
        self, gate: SafetyGate, *, reuse: bool = False, candidate_id: str | None = None
    ) -> tuple[Decision, Evidence]:
        """Return the gate's verdict. With `candidate_id`, it counts as a try of that candidate."""
        plan = gate.plan()
        if self.best_action is not None:
            plan = plan.with_best_action(self.best_action)
        return gate.examine(
            self.rungs,
            self.held_out,
            reuse=reuse,
            caveats=self.caveats,
            mark=True,
            candidate_id=candidate_id,
            plan=plan,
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
    action = best_action(train) if plan.asks_for_best_action else None
    if action is not None:
        plan = plan.with_best_action(action)
    policy = _starting_policy(start, train)
    for demand in plan.demands:
        check_comparator(demand.comparator, policy, data)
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
    return Candidates(rungs, held_out=test, caveats=caveats, best_action=action)


def _starting_policy(start: Policy | str, train: Episodes) -> Policy:
    """Return the policy that the user gave, or one of the class that the user named."""
    if isinstance(start, Policy):
        return start
    return rules.uniform_rules(train) if start == rules.NAME else imitation.imitate(start, train)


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
