"""A test of the frozen learner on episodes of its own, which the budget pays for like any other."""

import numpy as np

from safe_rl.agents.learning.budgeted.planning import LEAST_EPISODES, TrialPlan
from safe_rl.agents.learning.budgeted.weights import Frozen
from safe_rl.data.returns import ReturnSpec
from safe_rl.env_checks import independence
from safe_rl.gate import Decision, SafetyGate
from safe_rl.gate.arm_outcomes import Outcomes, normalised
from safe_rl.gate.floors import Floor, Tally
from safe_rl.gate.sequential import OnPolicyTest
from safe_rl.gate.tracks import CANDIDATE

# A look costs time in proportion to the episodes so far, so the next waits until they have grown
# by this factor.
_GROWTH = 1.05
# A test is given up when its mean lies this many standard errors short. That is only ever a
# refusal, so it costs no δ.
_HOPELESS = 2
_LEAST_TO_GIVE_UP = 3  # episodes, for a standard error
_NOTE = "The candidate ran these episodes itself, and they are taken to be independent."
_NO_BETTER = "The candidate looks worse than the certified policy, so the test was given up."


class LearnerTrial:
    """One on-policy test, which spends its δ when it is made.

    Attributes:
        candidate: The frozen learner.
        plan: The floor to certify, the episodes planned for it, and the spare ones.
        learner_level: The level of the learner's own episodes when it was frozen.
        begun: How many of its episodes have begun.
    """

    def __init__(
        self,
        gate: SafetyGate,
        candidate: Frozen,
        plan: TrialPlan,
        *,
        spec: ReturnSpec,
        learner_level: float,
        level_to_match: float,
    ) -> None:
        """Start a test that is given up if the candidate's mean is below `level_to_match`."""
        self.candidate = candidate
        self.plan = plan
        self.learner_level = learner_level
        self.begun = 0
        self._allowed_episodes = plan.episodes
        self._level_to_match = level_to_match
        self._gate = gate.at(Floor(value=plan.floor), spec)
        self._test = OnPolicyTest.start(
            self._gate.plan(),
            spec,
            delta=self._gate.spend(candidate.policy),
            max_episodes=plan.episodes,
            paired=True,
            least_episodes=LEAST_EPISODES,
        )
        self._outcomes: list[np.ndarray] = []
        self._turns: list[int] = []
        self._lowest_return = np.inf

    @property
    def wants_episodes(self) -> bool:
        """Whether it may begin another episode."""
        return self.begun < self._allowed_episodes

    @property
    def returns(self) -> Tally:
        """The returns of its episodes so far."""
        if not self._outcomes:
            return Tally()
        return Tally().after(0, np.array(self._outcomes)[:, 0])

    def see_return(self, value: float) -> None:
        """Note any episode's return. A loss below a measured range then counts in full."""
        self._lowest_return = min(self._lowest_return, value)

    def add(self, outcomes: np.ndarray, turn: int) -> Decision | None:
        """Add the next of its episodes in start order, and return the verdict if there is one."""
        self._outcomes.append(outcomes)
        self._turns.append(turn)
        count = len(self._outcomes)
        if count < min(_GROWTH * self._test.episodes, self._allowed_episodes):
            return None
        self._look()
        if self._is_hopeless():
            return self._conclude(cancelled=True)
        if count >= self.plan.episodes and self._spare_episodes_may_settle_it():
            self._allowed_episodes = self.plan.episodes + self.plan.spare_episodes
            return None
        is_refuted = any(track.is_refuted for track in self._test.tracks)
        if not self._test.is_settled or (count < LEAST_EPISODES and not is_refuted):
            return None
        if self.returns.mean < self._level_to_match:
            return self._conclude(cancelled=True)
        independence.check_unrelated(np.array(self._outcomes)[:, 0], np.array(self._turns))
        return self._conclude(cancelled=False)

    def cancel(self) -> Decision:
        """Refuse the candidate, because the test cannot go on."""
        return self._conclude(cancelled=True)

    def _look(self) -> None:
        test = self._test.update(self._normalised(first=self._test.episodes))
        self._test = test.covering(low=self._lowest_return, high=-np.inf, history=self._normalised)

    def _normalised(self, first: int = 0) -> Outcomes:
        """Return the outcomes from the `first` on, in units of the ranges that were fixed."""
        rows = np.array(self._outcomes[first:])
        columns = [
            normalised(quantity, rows[:, place])
            for place, quantity in enumerate(self._test.quantities)
        ]
        return {CANDIDATE: np.column_stack(columns)}

    def _spare_episodes_may_settle_it(self) -> bool:
        """Return whether only constraints are left to show, and the spare episodes should do it.

        Going on costs no δ. The betting bounds hold after any number of episodes, and the bound
        for a fixed size is used only at the planned one.
        """
        test = self._test
        growth = (self.plan.episodes + self.plan.spare_episodes) / test.episodes
        lower, _ = test.limits()
        open_tracks = [track for track in test.tracks if not track.is_cleared]
        if growth <= 1 or lower < self.plan.floor or not open_tracks:
            return False
        return all(track.forecast(growth, test.delta_each).is_cleared for track in open_tracks)

    def _is_hopeless(self) -> bool:
        """Return whether some mean is so far short that more episodes would be wasted."""
        rows = np.array(self._outcomes)
        if len(rows) < _LEAST_TO_GIVE_UP:
            return False
        needed = np.array([track.demand.floor for track in self._test.tracks])
        needed[0] = max(needed[0], self._level_to_match)
        # Episodes that have all been alike so far may yet differ, if only rarely.
        spans = np.array([track.spec.span for track in self._test.tracks])
        errors = np.maximum(rows.std(axis=0, ddof=1) / np.sqrt(len(rows)), spans / len(rows) ** 2)
        return bool((rows.mean(axis=0) + _HOPELESS * errors < needed).any())

    def _conclude(self, *, cancelled: bool) -> Decision:
        returns = self.returns
        is_no_better = returns.count and self.plan.floor <= returns.mean < self._level_to_match
        return self._test.conclude(
            self._gate,
            self.candidate.policy,
            [_NOTE],
            cancelled=cancelled,
            remedy=_NO_BETTER if is_no_better else "",
        )
