"""A staged rollout as users see it: starting one, and assigning and reporting its episodes."""

import dataclasses
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from safe_rl import _checks, _random
from safe_rl.agents.deployment import compatibility, reports
from safe_rl.agents.deployment.live_range import NOMINAL_EPISODES, live_spec
from safe_rl.agents.deployment.reports import Signals
from safe_rl.agents.deployment.simulator import Simulator
from safe_rl.agents.deployment.state import TrialSettings, TrialStart
from safe_rl.agents.deployment.store import Store
from safe_rl.agents.deployment.trial.staged_rollout import (
    PROMOTED,
    EpisodeReport,
    StagedRollout,
    append_trial,
    ticket_after_the_verdict,
)
from safe_rl.data.episodes import Episodes
from safe_rl.data.returns import ReturnSpec
from safe_rl.estimators.quantity import Quantity
from safe_rl.gate import Decision
from safe_rl.gate.arm_outcomes import normalised, outcomes_of, values_in
from safe_rl.gate.running_mean import SKIPPED
from safe_rl.gate.tracks import CANDIDATE, INCUMBENT
from safe_rl.policies import Policy
from safe_rl.policies.base import PolicyLike
from safe_rl.policies.coercion import as_policy

# A warning is due once this many episodes wait behind an unreported one, and again after as many
# more. The number is a choice: a smaller one would warn of episodes that merely overlap.
_WAITING_TO_WARN = 1000


@dataclass(frozen=True)
class Assignment:
    """The policy that one episode of a staged rollout must run. `Trial.assign` returns one.

    Attributes:
        id: The id under which any process may report the episode's return.
        arm: "incumbent" or "candidate".
        policy: The policy to run, to the episode's end.

    Examples:
        >>> import safe_rl as srl
        >>> policy = srl.baseline_policy("CartPole-v1")
        >>> trial = srl.SafeDeployment(policy, "CartPole-v1", rho_minus=10).stage(policy)
        >>> assignment = trial.assign()
        >>> assignment.arm, trial.record(assignment.id, 22)
        ('incumbent', 'running')
    """

    id: str
    arm: str
    policy: Policy


class Trial:
    """A staged rollout: a candidate that runs a share of live episodes beside the incumbent.

    `SafeDeployment.stage` starts one. Each of the two policies is called an arm.

    With probability 1−δ, the traffic's expected return is at least `rho_minus` whenever the share
    is above 0, and a promoted candidate's is too. Against "incumbent", both are at least the
    incumbent's less the margin. The same holds of every constraint. The candidate's own episodes
    carry no guarantee.

    Under a measured range, nothing is promoted before 300 episodes of the candidate. A return below
    that range widens it at once, and the share is worked out anew.

    Every assignment and return is committed to the deployment's record before the call returns.

    Args:
        store: The deployment's state.
        start: The entry of the record that began the trial.
        simulator: The deployment's env, for `run`.

    Examples:
        >>> import safe_rl as srl
        >>> old, new = (
        ...     srl.TabularPolicy.from_probs([[p, 0.5 - p, p, 0.5 - p]] * 16) for p in (0.05, 0.01)
        ... )
        >>> live = srl.SafeDeployment(old, "SafeRL/SimpleGridworld-v0", rho_minus=-9.5, seed=0)
        >>> live.stage(new).run(500), live.policy is new
        ('promoted', True)
    """

    def __init__(self, store: Store, start: TrialStart, simulator: Simulator) -> None:
        self._store = store
        self._record = store.record
        self._start = start
        self._simulator = simulator
        self._rollout = StagedRollout(store, start)
        store.expect_requests_for(start.incumbent)
        store.expect_requests_for(start.candidate)

    @property
    def incumbent(self) -> Policy:
        """The policy that ran when the trial began."""
        return self._record.policies.get(self._start.incumbent)

    @property
    def candidate(self) -> Policy:
        """The policy on trial."""
        return self._record.policies.get(self._start.candidate)

    def summary(self) -> dict[str, object]:
        """Return the trial's share, bounds and counts, as `safe-rl status` shows them."""
        return self._rollout.summary()

    def to_state(self) -> dict[str, object]:
        """Return what a saved zip holds of a running trial."""
        return self._rollout.to_state()

    @property
    def decision(self) -> Decision | None:
        """The gate's verdict, once there is one."""
        return self._store.verdict_of(self._start)

    @property
    def status(self) -> str:
        """One of "running", "promoted" and "withdrawn"."""
        return self._rollout.status

    @property
    def lower_bounds(self) -> dict[str, float]:
        """The lower bound on each arm's expected return, in the env's units."""
        return {arm: lower for arm, (lower, _) in self._rollout.limits().items()}

    @property
    def upper_bounds(self) -> dict[str, float]:
        """The upper bound on each arm's expected return, in the env's units."""
        return {arm: upper for arm, (_, upper) in self._rollout.limits().items()}

    @property
    def returns(self) -> dict[str, list[float | None]]:
        """Each arm's returns in the order in which they were assigned; None if not yet reported."""
        return self._rollout.returns()

    @property
    def unfinished(self) -> list[str]:
        """The ids of the episodes that have not been reported, each arm's oldest first."""
        return self._rollout.unfinished()

    @property
    def share(self) -> float:
        """The chance that the next episode goes to the candidate."""
        return self._rollout.share()

    def assign(self) -> Assignment:
        """Choose at random the policy for an episode that is about to start. Run it to the end."""
        assignment, _ = self._assign()
        return assignment

    def _assign(self) -> tuple[Assignment, int]:
        """Return the next assignment, and how many came before it."""
        with self._record.transaction():
            if not self._rollout.is_running:
                return self._assignment_after_the_verdict(), 0
            episode = self._rollout.start_episode()
        if episode.waiting >= _WAITING_TO_WARN and episode.number % _WAITING_TO_WARN == 0:
            _warn_of_unfinished(f"{episode.waiting:,} episodes are")
        policy = self.candidate if episode.arm == CANDIDATE else self.incumbent
        return Assignment(id=episode.ticket, arm=episode.arm, policy=policy), episode.number

    def _assignment_after_the_verdict(self) -> Assignment:
        """Assign the running policy, for a server that has not yet seen the trial end."""
        policy = self._store.policy
        is_the_candidate = self.status == PROMOTED and policy is self.candidate
        arm = CANDIDATE if is_the_candidate else INCUMBENT
        return Assignment(id=ticket_after_the_verdict(), arm=arm, policy=policy)

    def takes(self, ticket: str) -> bool:
        """Return whether `record` would accept an id.

        Args:
            ticket: The id of an assignment of this or another trial.
        """
        return self._rollout.takes(str(ticket))

    def record(
        self, assignment: Assignment | str, outcome: ArrayLike, *, signals: Signals | None = None
    ) -> str:
        """Report an episode, exactly once, and return the status.

        A return below a declared `worst_return` is an error. It voids the bounds, so the candidate
        is withdrawn before the error is raised.

        Args:
            assignment: What `assign` gave, or its id.
            outcome: The episode's return, or the list of its rewards.
            signals: For constraints, each signal's sum or values, and what defines any subgroup.
        """
        spec = self._rollout.spec
        quantities = self._rollout.quantities
        value = reports.episode_return(outcome, spec)
        totals = [value, *reports.totals(quantities[1:], outcome, signals, spec)]
        report = EpisodeReport(
            value=value,
            outcomes=list(map(_normalised_outcome, quantities, totals)),
            group_values=reports.group_values(quantities, signals),
        )
        self._rollout.finish_episode(_ticket_of(assignment), report)
        return self.status

    def abandon(self, assignment: Assignment | str | None = None) -> str:
        """Count a lost episode as the worst in every respect, since dropping it would be biased.

        In the incumbent's upper bound it counts as the best.

        Args:
            assignment: What `assign` gave, or its id; by default every unfinished episode.

        Returns:
            The status.
        """
        if assignment is None:
            self._rollout.abandon_all()
        else:
            self._rollout.finish_episode(_ticket_of(assignment), self._rollout.lost_episode)
        return self.status

    def cancel(self) -> None:
        """Withdraw the candidate now."""
        self._rollout.cancel()

    def run(self, episodes: int) -> str:
        """Play episodes in the deployment's env, one by one, and return the status.

        If the env raises an error, that episode is abandoned, and the error is passed on.

        Args:
            episodes: The most episodes to play.
        """
        episodes = _checks.count("episodes", episodes)
        self._simulator.source(self.candidate)  # raises if there is no env, before any is lost
        if self._rollout.is_running and self.unfinished:
            _warn_of_unfinished("These episodes will be")
        # A return below the worst must be reported as it is, and not be lost in collection's error.
        spec = dataclasses.replace(self._rollout.spec, worst_return=None)
        for _ in range(episodes):
            if not self._rollout.is_running:
                break
            assignment, number = self._assign()
            seed = _random.derive(self._start.settings.seed, "run", number)
            report = self._rollout.lost_episode
            try:
                played = self._simulator.play_one(assignment.policy, spec, seed=seed)
                report = self._report_of(played)
            finally:
                self._rollout.finish_episode(assignment.id, report)
        return self.status

    def _report_of(self, episode: Episodes) -> EpisodeReport:
        quantities = self._rollout.quantities
        return EpisodeReport(
            value=reports.episode_return(episode.returns[0], self._rollout.spec),
            outcomes=outcomes_of(quantities, episode)[0].tolist(),
            group_values=values_in(quantities, episode),
        )


class Trials:
    """Starts a deployment's staged rollouts, and keeps one `Trial` object for each."""

    def __init__(self, store: Store, simulator: Simulator) -> None:
        self._store = store
        self._simulator = simulator
        self._by_index: dict[int, tuple[TrialStart, Trial]] = {}

    @property
    def running(self) -> Trial | None:
        """The trial in progress, if any."""
        start = self._store.current.trial
        return None if start is None else self._trial_of(start)

    def newest_first(self) -> Iterator[Trial]:
        """Yield every trial that the record holds."""
        for start in reversed(self._store.past.trials.values()):
            yield self._trial_of(start)

    def _trial_of(self, start: TrialStart) -> Trial:
        known_start, trial = self._by_index.get(start.index, (None, None))
        if trial is None or known_start != start:  # in a restored file, another may have its index
            trial = Trial(self._store, start, self._simulator)
            self._by_index[start.index] = (start, trial)
        return trial

    def start(
        self, candidate: PolicyLike, spec: ReturnSpec | None, *, max_episodes: int, max_share: float
    ) -> Trial:
        """Spend δ on a new trial and return it. The arguments are `SafeDeployment.stage`'s."""
        store = self._store
        gate = store.gate
        if any(limit.comparator.is_policy and limit.margin <= 0 for limit in gate.constraints):
            raise ValueError(
                "against 'incumbent' only a margin can pay for the candidate's share; build the "
                "deployment with each margin= above 0, or with numbers for its limits"
            )
        max_episodes = _checks.count("max_episodes", max_episodes)
        max_share = _checks.fraction("max_share", max_share, closed=True)
        policy = as_policy(candidate).frozen()
        # The pilots are slow, so they run before the transaction.
        spec = live_spec(store, self._simulator, spec, episodes=max_episodes)
        pivots = self._simulator.choose_pivots(
            store.policy,
            spec,
            episodes=NOMINAL_EPISODES,
            seed=_random.derive(store.settings.seed, "stage", gate.tests),
            remember=gate.remember,
        )
        with store.record.transaction():
            store.require_no_trial()
            policy = compatibility.for_the_same_env(
                self._simulator, candidate=policy, incumbent=store.policy
            )
            settings = TrialSettings(
                max_episodes=max_episodes,
                max_share=max_share,
                pivots=pivots,
                seed=_random.derive(store.settings.seed, "trial", gate.tests),
                spec=dataclasses.asdict(gate.widened(spec)),
                delta=gate.spend(candidate=policy),
            )
            start = append_trial(
                store.record,
                incumbent=store.current.stack[-1],
                candidate=store.record.keep(policy),
                state=dataclasses.asdict(settings),
            )
        return self._trial_of(start)


def _ticket_of(assignment: Assignment | str) -> str:
    if isinstance(assignment, Assignment):
        return assignment.id
    if isinstance(assignment, str):
        return assignment
    raise ValueError("pass an assignment, then its return or at least one reward")


def _normalised_outcome(quantity: Quantity, total: float | None) -> float:
    """Return a constraint's outcome for an episode's total, which is None outside its subgroup."""
    if total is None:
        return SKIPPED
    return float(normalised(quantity, quantity.outcome.of_total(np.array([total])))[0])


def _warn_of_unfinished(subject: str) -> None:
    warnings.warn(
        f"{subject} held up by one that began earlier and has not been reported; record it, or if "
        "it is lost, pass its id from trial.unfinished to trial.abandon",
        stacklevel=3,
    )
