"""One iteration of Daedalus (thesis Algorithm 5.7), from its episodes to its decision.

The thesis's loop, by its line numbers:

     5, 6  Run the best policy that has been certified.
     7     Give a share of its episodes to the training set, and the rest to the test set.
     8     Search for a candidate on the training set, and test it on the test set.
     9, 10 If it passes, and is estimated to beat the policies that were certified before,
     11    certify it,
     12    and empty the test set.

Ours always runs the latest certified policy, so it asks the question of line 10 before the test. It
also waits to test until a pass is predicted, and goes back if a deployed policy falls short.
"""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from safe_rl import _random, identity
from safe_rl.agents.learning import holding, limits, pacing, setbacks
from safe_rl.agents.learning.holdout import Holdout
from safe_rl.agents.learning.iteration import Iteration
from safe_rl.agents.learning.progress import Progress
from safe_rl.agents.learning.settings import AgentSettings
from safe_rl.data.behavior import tag
from safe_rl.data.episodes import Episodes
from safe_rl.data.joining import concatenate
from safe_rl.data.returns import AUTO
from safe_rl.estimators.self_normalised import steadiest
from safe_rl.estimators.trace import trace
from safe_rl.gate import Decision, Rung, SafetyGate, TestPlan
from safe_rl.objectives.outcomes import Return
from safe_rl.policies import Policy
from safe_rl.search.base import Search
from safe_rl.search.constraint_estimate import estimate_constraints
from safe_rl.search.proposal import Proposal
from safe_rl.search.upcoming import UpcomingTest

_FEWEST = 2  # episodes on either side of the split: fewer have no spread
# After this many iterations without a test, one more changes a search's result little, so searches
# are spaced out. Both values are arbitrary. They trade time against how late a test may come.
_LONG_WAIT = 20
_MAX_SPACING = 5  # iterations between searches

_ALL_TRAIN = "these episodes go to the learner"
_TOO_FEW = "there are too few episodes"
_NO_GAIN = "no candidate is estimated to beat the running policy"


@dataclass(frozen=True)
class Algorithm:
    """An `Algorithm` holds the parts of an agent that stay the same from one iteration to the next.

    Its methods need no env, and never change a `Progress`: they return a new one. Their only side
    effect is on the gate's ledger, which records the δ and the episodes that each test uses up.
    """

    settings: AgentSettings
    gate: SafetyGate
    search: Search
    holdout: Holdout

    def step(
        self,
        progress: Progress,
        episodes: Episodes,
        *,
        remaining: float = 1.0,
        n_jobs: int | None = None,
    ) -> tuple[Progress, Decision]:
        """Run lines 7 to 12 of Algorithm 5.7, and return the new progress and the decision.

        Args:
            progress: The state before this iteration's decision.
            episodes: The iteration's episodes. Those from outside may be of earlier policies.
            remaining: The share of the run that is left, for a learner's schedules.
            n_jobs: Worker processes for the search.
        """
        # Not in the thesis: leave the running policy if its own episodes show that it falls short.
        setback = None
        if own := progress.own(episodes):
            progress = setbacks.observed(progress, own)
            setback = setbacks.find(progress, own, len(episodes), self.gate.options, self.settings)
        if setback is not None:
            plan = self.plan(progress)
            progress, why = setbacks.respond(
                progress, setback, self.gate.options, self.settings, self.search
            )
            return self._decline(progress, plan, why)

        # Line 7: divide the episodes between the training set and the test set.
        progress = self._divide(progress, episodes)
        plan = self.plan(progress)
        if progress.train is None or progress.test is None:
            why = _ALL_TRAIN if progress.history else "the first episodes go to the learner"
            return self._decline(progress, plan, why)
        train = progress.under_current_range(progress.train)
        test = progress.under_current_range(progress.test)
        if why := self._reason_not_to_search(progress, train, test):
            return self._decline(progress, plan, why)

        # Settle what the test will ask. No outcome of a test episode has a say in that.
        estimates = estimate_constraints(plan, progress.policy, train)
        plan = plan.eased(limits.taken_as_broken(estimates, progress.running))
        if plan.compares:
            test = progress.own(test)
        if _independent_count(test) < _FEWEST:
            return self._decline(progress, plan, _TOO_FEW)
        upcoming = UpcomingTest.of(
            plan,
            progress.spec,
            test.behaviors,
            estimates,
            is_recovering=progress.running.is_recovering,
        )
        if why := self._reason_to_await_a_larger_test(progress, plan, upcoming, test):
            return self._decline(progress, plan, why)
        train = plan.with_behavior_policy(train, progress.policy)
        test = plan.with_behavior_policy(test, progress.policy)

        # Line 8, first half: search for candidates, on the training set alone.
        proposal = self._propose(progress, train, upcoming, remaining=remaining, n_jobs=n_jobs)
        progress = progress.after_search(proposal)
        if not proposal.rungs:  # the learner is stuck, so it is given the test episodes too
            return self._decline(self._release(progress, test), plan, proposal.obstacle)

        # Lines 9 and 10, asked before the test, so that whatever passes is deployed.
        must_show_gain = not (self.search.proposes_only_gains or upcoming.may_lose_return)
        if must_show_gain and not self._looks_better(proposal.rungs[0], progress, train, test):
            return self._decline(progress, plan, _NO_GAIN, looked=self.holdout.kept_after_pass)
        if not (proposal.promising or self.holdout.always_tests):
            return self._decline(progress, plan, _no_pass_predicted(test))

        # Line 8, second half: the safety test.
        decision = self._test(progress, plan, proposal.rungs, test)
        progress = dataclasses.replace(progress, waited=0)

        # Line 12: empty the test set, if the holdout rule says so. Its episodes then train.
        if self.holdout.releases(decision, compares=plan.compares):
            progress = self._release(progress, test)

        # Line 11: deploy the candidate that passed, marked with all the episodes that led to it.
        if isinstance(decision.policy, Policy):
            policy = progress.marked_as_chosen(decision.policy)
            decision = dataclasses.replace(decision, policy=policy)
            progress = progress.deploying(policy, decision)
        return progress, decision

    def iterate(
        self, before: Progress, *, remaining: float = 1.0, n_jobs: int | None = None
    ) -> tuple[Progress, Episodes]:
        """Take a `step` on the first pending episodes, record it, and fix the next one's size.

        The arguments are as in `step`. No episode may be `missing`.

        Returns:
            The new progress, and the episodes that the iteration took.
        """
        pending = concatenate(before.pending)
        episodes = holding.stretch(pending, 0, before.size)
        rest = (holding.stretch(pending, before.size),) if len(pending) > before.size else ()
        progress = dataclasses.replace(before, pending=rest)
        progress, decision = self.step(progress, episodes, remaining=remaining, n_jobs=n_jobs)
        record = Iteration(
            episodes=progress.episodes - (len(pending) - len(episodes)),
            timesteps=progress.timesteps - (len(pending.rewards) - len(episodes.rewards)),
            mean_return=float(episodes.returns.mean()),
            policy=progress.policy,
            decision=decision,
            went_back=progress.running.depth < before.running.depth,
            floor_reset=before.floor.stale and not progress.floor.stale,
        )
        progress = progress.with_record(record)
        if self.settings.episodes_per_iteration != AUTO:
            return progress, episodes
        # The size of a test must not depend on the episodes that wait for it, so the lengths are
        # those of the training share. Without such a share, no episode waits for long.
        trains = self._are_for_training(before, episodes)
        length = float((episodes.lengths[trains] if trains.any() else episodes.lengths).mean())
        size = pacing.choose_size(progress, self.plan(progress), self.settings, self.search, length)
        return dataclasses.replace(progress, size=size), episodes

    def plan(self, progress: Progress) -> TestPlan:
        """Return the plan of a test at the floor and the range that are now in force."""
        return self.gate.at(progress.floor, progress.spec).plan()

    def seed(self, progress: Progress) -> int:
        """Return the seed of the iteration that is under way."""
        return _random.derive(self.settings.seed, "iteration", len(progress.history))

    def _decline(
        self, progress: Progress, plan: TestPlan, why: str, *, looked: bool = False
    ) -> tuple[Progress, Decision]:
        """End a step without a test. That costs δ only if test episodes were `looked` at."""
        return progress, self.gate.decline(progress.spec, why, plan=plan, looked=looked)

    def _divide(self, progress: Progress, episodes: Episodes) -> Progress:
        """Add some of an iteration's episodes to the training set, and the rest to the test set."""
        trains = self._are_for_training(progress, episodes)
        if trains.any():
            progress = self._learn_from(progress, holding.picked(episodes, trains))
        if not trains.all():
            progress = progress.with_waiting(holding.picked(episodes, ~trains), self.settings)
        return progress

    def _are_for_training(self, progress: Progress, episodes: Episodes) -> np.ndarray:
        """Flag the episodes that go straight to the training set. No outcome has a say in that."""
        n_train = self._training_share(progress, len(episodes))
        trains = np.arange(len(episodes)) < n_train
        if identity.units(episodes.identities) is not None:
            # All of a unit's episodes go the same way, and a unit that has trained is not tested.
            if n_train < len(episodes):
                trains = identity.position(episodes.identities) < self.settings.train_fraction
            trained_on = identity.merge(progress.start.fitted_on, progress.trained_on)
            return trains | identity.have_known_units(episodes.identities, trained_on)
        if self.plan(progress).compares:  # only the running policy's episodes can test
            trains |= episodes.behaviors != tag(progress.policy)
        return trains

    def _training_share(self, progress: Progress, size: int) -> int:
        """Return how many of an iteration's `size` episodes go straight to the training set."""
        if self.settings.train_fraction:
            share = math.ceil(self.settings.train_fraction * size)
            return max(min(share, size - _FEWEST), _FEWEST)
        # The search gets episodes only once they have been tested. But the first candidate and the
        # first floor must come from somewhere.
        is_first = len(progress.train or ()) < _FEWEST or progress.floor.first_level is None
        return size if is_first else 0

    def _learn_from(self, progress: Progress, episodes: Episodes) -> Progress:
        """Let episodes that will never be tested move the floor, the range and the search."""
        progress = progress.with_floor_measured(episodes, self.gate.options)
        return progress.with_training(episodes, self.settings, self.search)

    def _release(self, progress: Progress, test: Episodes) -> Progress:
        """Empty the test set into the training set."""
        return dataclasses.replace(self._learn_from(progress, test), test=None, waited=0)

    def _reason_not_to_search(self, progress: Progress, train: Episodes, test: Episodes) -> str:
        """Return why this iteration is to have no search, or "" if it is to have one.

        One more iteration changes little after a long wait, or beside a training window that has
        reached far back. Searches are then spaced out, which keeps the cost of an iteration level.
        """
        if min(len(train), len(test)) < _FEWEST:
            return _TOO_FEW
        if self.holdout.always_tests:
            return ""
        spacing = math.ceil(progress.waited / _LONG_WAIT)
        if self.search.window(train) is None:  # a search with a window of its own bounds its cost
            spacing = max(spacing, len(train) // holding.usual_window(progress.size))
        is_due = progress.waited % min(spacing, _MAX_SPACING) == 0
        return "" if is_due else _no_pass_predicted(test)

    def _reason_to_await_a_larger_test(
        self, progress: Progress, plan: TestPlan, upcoming: UpcomingTest, test: Episodes
    ) -> str:
        """Return why the constraints need more test episodes, or "" if they do not."""
        if why := limits.undersized_subgroup(plan, test):
            return why
        if self.holdout.always_tests:
            return ""
        must_grow = limits.needs_larger_test(upcoming, progress, self.settings)
        return _no_pass_predicted(test) if must_grow else ""

    def _propose(
        self,
        progress: Progress,
        train: Episodes,
        upcoming: UpcomingTest,
        *,
        remaining: float,
        n_jobs: int | None,
    ) -> Proposal:
        """Run the search from the running policy."""
        search = self.search
        if search.after_a_pass is not None and progress.policy_has_changed:
            search = search.after_a_pass
        search = search.resumed(progress.memory, remaining)
        seed = _random.derive(self.seed(progress), "search")
        return search.propose(progress.policy, train, upcoming, seed, n_jobs)

    def _looks_better(
        self, rung: Rung, progress: Progress, train: Episodes, test: Episodes
    ) -> bool:
        """Return whether a candidate's estimated return is above the running policy's."""
        episodes = train + test if self.holdout.kept_after_pass else train
        estimator = steadiest(progress.spec)
        outcome = Return(progress.spec)
        candidate = estimator.samples(trace(rung.policy, episodes), outcome)
        running = estimator.samples(trace(progress.policy, episodes), outcome)
        return candidate.estimate > running.estimate

    def _test(
        self, progress: Progress, plan: TestPlan, rungs: list[Rung], test: Episodes
    ) -> Decision:
        """Put the candidates before the gate, which checks that none depends on a test episode."""
        rungs = [dataclasses.replace(rung, policy=progress.marked(rung.policy)) for rung in rungs]
        if self.holdout.kept_after_failure:
            self.gate.ledger.forget_episodes()  # or the gate would refuse to test them again
        caveats = self.holdout.caveats(policy_has_changed=progress.policy_has_changed)
        decision, _ = self.gate.examine(rungs, test, plan=plan, caveats=caveats)
        return decision


def _independent_count(episodes: Episodes) -> int:
    """Return how many independent samples some episodes give: one each, or one for each unit."""
    units = identity.units(episodes.identities)
    return len(episodes) if units is None else len(np.unique(units))


def _no_pass_predicted(test: Episodes) -> str:
    return f"no candidate is predicted to pass on {len(test):,} test episodes; collecting more"
