"""One iteration of Daedalus (thesis Algorithm 5.7), from its episodes to its decision."""

import dataclasses
import math
from dataclasses import dataclass, field

from safe_rl import _random
from safe_rl.agents.learning import holding, limits, lineage, pacing, setbacks
from safe_rl.agents.learning.progress import Iteration, Progress
from safe_rl.agents.learning.settings import Settings
from safe_rl.data.behavior import tag
from safe_rl.data.episodes import Episodes
from safe_rl.data.returns import AUTO
from safe_rl.estimators.self_normalised import steadiest
from safe_rl.estimators.trace import trace
from safe_rl.gate import Decision
from safe_rl.gate.floors import MovingGate
from safe_rl.identity.runs import as_runs
from safe_rl.objectives.outcomes import Return
from safe_rl.policies import Policy
from safe_rl.search.base import Search
from safe_rl.search.goal import Proposal, TestForecast
from safe_rl.search.standing import standings

_KEPT = "The test set is kept between tests, as in the thesis, so the error rate may exceed δ."
_FEWEST = 2  # episodes that have a spread, on either side of the split
_PATIENCE = 20  # iterations without a test, after which one more changes a search's result little
_MAX_SPACING = 5  # iterations between searches, by which a test may come late


@dataclass(frozen=True)
class Holdout:
    """What becomes of the test episodes. By default they are tested once, and then train.

    Attributes:
        kept_after_failure: Test in every iteration, and keep them until a pass (Algorithm 5.7).
        kept_after_pass: Keep them then too, and judge candidates on them (Daedalus2).
    """

    kept_after_failure: bool = False
    kept_after_pass: bool = False

    def caveats(self, policy_has_changed: bool) -> tuple[str, ...]:
        """Return the reasons why a test under this rule is only approximate."""
        is_reused = policy_has_changed if self.kept_after_pass else self.kept_after_failure
        return (_KEPT,) if is_reused else ()

    def is_cleared(self, decision: Decision, compares: bool) -> bool:
        """Whether the episodes now train. A comparison has no use for an earlier policy's."""
        if decision.deployed:
            return compares or not self.kept_after_pass
        return not self.kept_after_failure


@dataclass(frozen=True)
class Result:
    """The progress after a decision, and what the search has to tell a logger."""

    progress: Progress
    decision: Decision
    figures: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Loop:
    """The parts of an agent that stay the same from one iteration to the next. It needs no env."""

    settings: Settings
    gate: MovingGate
    search: Search
    holdout: Holdout

    def seed(self, progress: Progress) -> int:
        """Return the seed of the iteration that is under way."""
        return _random.derive(self.settings.seed, "iteration", len(progress.history))

    def step(
        self, before: Progress, fresh: Episodes, remaining: float, n_jobs: int | None
    ) -> Result:
        """Run lines 6 to 12 of Algorithm 5.7. Only the gate's memory changes in place.

        Args:
            before: The progress so far, whose totals already count the fresh episodes.
            fresh: The iteration's episodes, all from the running policy.
            remaining: The share of the run that is left, for a learner's schedules.
            n_jobs: Worker processes for the search.
        """
        gate = self.gate
        progress = setbacks.observed(dataclasses.replace(before, pending=()), fresh)
        setback = setbacks.find(progress, fresh, gate, self.settings)
        cut = self._training_share(progress, len(fresh))
        if setback is None:
            if cut > 0:
                progress = self._learning_from(holding.stretch(fresh, 0, cut), progress)
            if cut < len(fresh):
                progress = progress.with_waiting(holding.stretch(fresh, cut), self.settings)
            gate.aim(progress.floor, progress.spec)
            result = self._decide(progress, remaining, n_jobs)
        else:
            progress, why = setbacks.respond(progress, setback, gate, self.settings, self.search)
            result = self._decline(progress, why)
        progress = result.progress
        record = Iteration(
            episodes=progress.episodes,
            timesteps=progress.timesteps,
            mean_return=float(fresh.returns.mean()),
            policy=progress.policy,
            decision=result.decision,
            went_back=progress.running.depth < before.running.depth,
            floor_reset=before.floor.stale and not progress.floor.stale,
        )
        # The size of a test must not depend on the episodes that wait for it.
        length = float(fresh.lengths[: cut or None].mean())
        progress = self._paced(progress.with_record(record), length)
        return dataclasses.replace(result, progress=progress)

    def _training_share(self, progress: Progress, size: int) -> int:
        """Return how many of an iteration's episodes go straight to the search (line 7)."""
        if self.settings.train_fraction:
            share = math.ceil(self.settings.train_fraction * size)
            return max(min(share, size - _FEWEST), _FEWEST)
        # A learner gets episodes once they have been tested, but its first must come untested.
        is_first = progress.train is None or progress.floor.first_level is None
        return size if is_first else 0

    def _learning_from(self, episodes: Episodes, progress: Progress) -> Progress:
        progress = progress.measuring(episodes, self.gate)
        return progress.with_training(episodes, self.settings, self.search)

    def _releasing(self, tested: Episodes, progress: Progress) -> Progress:
        """Turn the test episodes into training episodes."""
        return dataclasses.replace(self._learning_from(tested, progress), test=None, waited=0)

    def _decline(self, progress: Progress, why: str, looked: bool = False) -> Result:
        return Result(progress, self.gate.decline(progress.spec, why, looked=looked))

    def _wait(self, progress: Progress, test: Episodes) -> Result:
        why = f"no candidate is predicted to pass on {len(test):,} test episodes; collecting more"
        return self._decline(progress, why)

    def _decide(self, progress: Progress, remaining: float, n_jobs: int | None) -> Result:
        """Work out what a test would ask, and go on to the search if one is worth while."""
        gate = self.gate
        always_tests = self.holdout.kept_after_failure
        if progress.train is None or progress.test is None:
            return self._decline(progress, "the first episodes go to the learner")
        train = _under_current_range(progress.train, progress)
        test = _under_current_range(progress.test, progress)
        if min(len(train), len(test)) < _FEWEST:
            return self._decline(progress, "there are too few episodes")
        if not (always_tests or self._search_is_due(progress.waited, train, progress.size)):
            return self._wait(progress, test)
        found = standings(gate, progress.policy, train)
        with gate.easing(limits.outside(found, progress.running)):
            if gate.compares and always_tests:  # such a set holds earlier policies' episodes
                test = test[test.behaviors == tag(progress.policy)]
            if why := limits.undersized_subgroup(gate, test):
                return self._decline(progress, why)
            goal = TestForecast.of(gate, progress.spec, test.behaviors, found)
            goal = dataclasses.replace(goal, is_recovering=limits.is_recovering(progress.running))
            if not always_tests and limits.waits_for_room(goal, progress, self.settings):
                return self._wait(progress, test)
            train = gate.with_behavior_policy(train, progress.policy)
            test = gate.with_behavior_policy(test, progress.policy)
            search = self.search.resumed(progress.memory, remaining)
            if _has_changed(progress) and self.search.after_a_pass:
                search = self.search.after_a_pass.resumed(progress.memory, remaining)
            seed = _random.derive(self.seed(progress), "search")
            proposal = search.propose(progress.policy, train, goal, seed, n_jobs)
            progress = dataclasses.replace(progress, memory=proposal.memory)
            is_known_to_improve = search.climbs or goal.recovering
            if not proposal.rungs:
                result = self._decline(self._releasing(test, progress), proposal.obstacle)
            elif not (is_known_to_improve or self._improves(proposal, progress, train, test)):
                why = "no candidate is estimated to beat the running policy"
                result = self._decline(progress, why, looked=self.holdout.kept_after_pass)
            elif always_tests or proposal.promising:
                result = self._test(proposal, progress, test)
            else:
                result = self._wait(progress, test)
        return dataclasses.replace(result, figures=proposal.figures)

    def _search_is_due(self, waited: int, train: Episodes, size: int) -> bool:
        """Whether to search, when the test episodes have waited for that many iterations.

        One more iteration changes little after a long wait, or beside a window that has reached
        far back. Searches are then spaced out, which keeps the cost of an iteration level.
        """
        spacing = math.ceil(waited / _PATIENCE)
        if not self.search.learns_after_testing:
            spacing = max(spacing, len(train) // holding.usual_window(size))
        return waited % min(spacing, _MAX_SPACING) == 0

    def _improves(
        self, proposal: Proposal, progress: Progress, train: Episodes, test: Episodes
    ) -> bool:
        """Ask line 10's question before the test, so that whatever passes is deployed."""
        episodes = train + test if self.holdout.kept_after_pass else train
        estimator = steadiest(progress.spec)
        outcome = Return(progress.spec)
        new = estimator.samples(trace(proposal.rungs[0].policy, episodes), outcome)
        old = estimator.samples(trace(progress.policy, episodes), outcome)
        return new.estimate > old.estimate

    def _test(self, proposal: Proposal, progress: Progress, test: Episodes) -> Result:
        """Put the candidates before the gate, and deploy the one that passes."""
        gate = self.gate
        rungs = [dataclasses.replace(r, policy=progress.marked(r.policy)) for r in proposal.rungs]
        if self.holdout.kept_after_failure:
            gate.forget_episodes()
        decision, _ = gate.examine(
            rungs, test, caveats=self.holdout.caveats(_has_changed(progress))
        )
        progress = dataclasses.replace(progress, waited=0)
        if self.holdout.is_cleared(decision, gate.compares):
            progress = self._releasing(test, progress)
        if not isinstance(decision.policy, Policy):
            return Result(progress, decision)
        policy = progress.marked(decision.policy)
        if progress.test is not None:  # these episodes picked it, though no search has seen them
            policy = policy.fitted((as_runs(test.identities),))
        decision = dataclasses.replace(decision, policy=policy)
        deployed = lineage.extended(progress.lineage, policy, decision)
        return Result(dataclasses.replace(progress, lineage=deployed), decision)

    def _paced(self, progress: Progress, length: float) -> Progress:
        """Fix the size of the next iteration, whose episodes will have about that length."""
        train = progress.train
        if self.settings.episodes_per_iteration != AUTO or train is None:
            return progress
        gate = self.gate
        gate.aim(progress.floor, progress.spec)
        wanted = None
        if self.search.learns_after_testing and not gate.relative:
            delta = gate.next_delta
            wanted = pacing.needed(progress.floor.latest, gate.threshold, progress.spec, delta)
            found = standings(gate, progress.policy, _under_current_range(train, progress))
            for standing in found[1:]:
                for_limit = pacing.for_limit(standing, delta, progress.size, progress.episodes)
                wanted = max(wanted, for_limit)
        size = pacing.next_size(
            progress.size,
            last=progress.history[-1].decision,
            wanted=wanted,
            length=length,
            least_steps=self.search.least_steps(train),
        )
        most_steps = holding.max_test_steps(self.settings, train.observation_space)
        return dataclasses.replace(progress, size=pacing.affordable(size, length, most_steps))


def _has_changed(progress: Progress) -> bool:
    return any(record.decision.deployed for record in progress.history)


def _under_current_range(episodes: Episodes, progress: Progress) -> Episodes:
    if not progress.spec.automatic:
        return episodes
    return dataclasses.replace(episodes, spec=progress.spec)
