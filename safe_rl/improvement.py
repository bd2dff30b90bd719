"""Safe policy improvement from one batch of episodes (thesis Algorithm 5.3)."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from safe_rl import _checks, _random, identity
from safe_rl import search as searches
from safe_rl.data import implied, ranges
from safe_rl.data.episodes import Episodes, as_episodes
from safe_rl.data.labelled import check_labels, has_features
from safe_rl.estimators.table import EstimatorLike
from safe_rl.evaluation.evidence import Evidence
from safe_rl.gate import Decision, Rung, SafetyGate
from safe_rl.objectives.constraints import ConstraintsLike
from safe_rl.policies.base import Policy, PolicyLike
from safe_rl.policies.sb3 import as_policy
from safe_rl.search import imitation
from safe_rl.search.base import LocalSearch, Search
from safe_rl.search.goal import TestForecast
from safe_rl.search.standing import standings

_FOR_FEATURES = 0.5  # of a log, to search on
_MAY_HAVE_LEARNT = (
    "The logging policy may have learnt from test episodes and passed that on to the search, so "
    "the error rate may exceed δ. Declare in_start_order=True to search on the earliest episodes, "
    "or behavior= if one policy wrote the log."
)


def improve(
    policy: PolicyLike,
    data: Episodes,
    rho_minus: float | str | None = None,
    delta: float = 0.05,
    *,
    constraints: ConstraintsLike = (),
    seed: int | None = 0,
    search: str = "gradient",
    estimator: EstimatorLike = "auto",
    bound: str = "gaffke",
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
        policy: Where to start: usually the logging policy. Without it, "TabularPolicy",
            "LinearPolicy" or "MlpPolicy" is fitted to the training episodes' actions. With a
            log's `features`, it takes a raw row and gives the log's own action label.
        data: The logged episodes.
        rho_minus: A return in the env's units, or "incumbent".
        delta: The chance of passing a policy that falls short.
        constraints: As in `SafetyGate`. The search trades return against them.
        seed: For the search.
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
    asked = SafetyGate(
        "incumbent" if rho_minus is None else rho_minus,
        delta,
        constraints=constraints,
        estimator=estimator,
        bound=bound,
        seed=seed,
        margin=margin,
        max_ratio=max_ratio,
    )
    if gate is not None and asked.terms != SafetyGate("incumbent").terms:
        raise ValueError("gate= brings its own settings; set delta and the rest on the gate")
    start = policy if isinstance(policy, str) and policy in imitation.NAMED else as_policy(policy)
    gate = asked if gate is None else gate
    found = find(searches.named(search), start, data, gate, seed, train_fraction, n_jobs)
    return found.test(gate)[0]


@dataclass(frozen=True)
class Candidates:
    """What a search proposed, and the episodes that it has not seen."""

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
    """Split the log, and search its training side from a policy or a class's name."""
    data = as_episodes(data)
    usual = (
        _FOR_FEATURES
        if has_features(data) and isinstance(search, LocalSearch)
        else search.train_fraction
    )
    fraction = usual if train_fraction is None else train_fraction
    if data and isinstance(start, Policy):
        data = as_episodes(gate._logged_by(start, data))
    train, test, caveats = _split(data, _checks.fraction("train_fraction", fraction), gate)
    if min(len(train), len(test)) < 2:
        raise ValueError(
            f"too few episodes: {len(train)} to search on and {len(test)} to test on; "
            "collect more, usually hundreds"
        )
    if data.spec.automatic:
        # The losses in the training episodes count too, and so do any that the gate remembers.
        best = float(train.returns.max()) if gate.relative else -np.inf
        spec = gate.widened(ranges.covering(data.spec, float(train.returns.min()), best))
        train = dataclasses.replace(train, spec=spec)
        test = dataclasses.replace(test, spec=spec)
    check_labels(start, data, whole=True)
    policy = imitation.imitate(start, train) if isinstance(start, str) else start
    goal = TestForecast.of(gate, test.spec, test.behaviors, standings(gate, policy, train))
    policy = search.start_for(policy, train)
    train = implied.with_logger_table(policy, train)
    proposal = search.propose(policy, train, goal, _random.derive(seed, "search"), n_jobs)
    if not proposal.rungs:
        raise ValueError(f"there is no candidate to test: {proposal.obstacle}")
    return Candidates(fitted(proposal.rungs, (train.identities,)), test, caveats)


def _split(
    data: Episodes, fraction: float, gate: SafetyGate
) -> tuple[Episodes, Episodes, tuple[str, ...]]:
    """Training episodes, test episodes and caveats.

    A bound that holds at every moment allows for a logger that learns. Its later episodes then
    depend on its earlier ones, so only a beginning of the log is safe to search on.
    """
    one_policy = len(np.unique(data.behaviors)) == 1 and data.behaviors[0] != 0
    if one_policy or not gate.method.bound.anytime:
        return *data.split(fraction), ()
    # A unit's episodes must stay on one side, whenever they began.
    if not data.in_start_order or identity.units(data.identities) is not None:
        return *data.split(fraction), (_MAY_HAVE_LEARNT,)
    cut = round(fraction * len(data))
    return data[:cut], data[cut:], ()


def fitted(rungs: list[Rung], ledger: identity.Ledger) -> list[Rung]:
    """The rungs, marked with the episodes that their search saw."""
    return [dataclasses.replace(rung, policy=rung.policy.fitted(ledger)) for rung in rungs]
