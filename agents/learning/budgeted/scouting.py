"""Following the learner's own episodes, to tell when it is worth a test."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from safe_rl.agents.learning.budgeted import pilot
from safe_rl.agents.learning.budgeted.planning import Clock, TrialForecast, TrialPlan, plan_trial
from safe_rl.agents.learning.budgeted.state import LearnerState
from safe_rl.data.returns import ReturnSpec
from safe_rl.gate import SafetyGate
from safe_rl.objectives.constraints import BEST

# The learner is judged by its last ten episodes, or by more if those are short. More episodes would
# be steadier, but would lag behind a learner that improves.
_RECENT_EPISODES = 10
_RECENT_STEPS = 1000
_LEAST_RECENT = 5
_PLAN_EVERY = 200  # steps: a forecast costs about as much as ten steps of a small learner
# A test before the last is worth its steps once a level has risen by this share of the span.
_LEAST_GAIN = 0.05
# After a refusal, a learner that is no better waits until the steps have grown by this factor.
_WAIT_AFTER_REFUSAL = 1.25
# A served policy often lasts longer than the learner that explores, if the horizon allows.
_LONGER_WHEN_SERVED = 1.25


class Scout:
    """Keeps the learner's latest episodes, since its last test or restart."""

    def __init__(self) -> None:
        self._outcomes: deque[np.ndarray] = deque()
        self._lengths: deque[int] = deque()
        self._steps = 0
        self._next_plan = 0
        self._refused_level = -np.inf
        self._refused_until = 0.0

    @property
    def outcomes(self) -> np.ndarray:
        """The outcomes of those episodes, with a row for each and a column for each account."""
        return np.array(self._outcomes)

    @property
    def level(self) -> float:
        """The mean of their returns less two standard errors."""
        return pilot.level_of(self.outcomes[:, 0])

    @property
    def lengths(self) -> np.ndarray:
        """The number of steps in each of them."""
        return np.array(self._lengths)

    @property
    def mean_steps(self) -> float:
        """The mean of their lengths."""
        return self._steps / len(self._outcomes)

    def add(self, outcomes: np.ndarray, steps: int) -> None:
        """Add the learner's next episode."""
        self._outcomes.append(outcomes)
        self._lengths.append(steps)
        self._steps += steps
        while len(self._outcomes) > _RECENT_EPISODES and self._steps > _RECENT_STEPS:
            self._outcomes.popleft()
            self._steps -= self._lengths.popleft()

    def forget(self) -> None:
        """Drop the episodes, which no longer tell what the learner is like."""
        self._outcomes.clear()
        self._lengths.clear()
        self._steps = 0

    def note_refusal(self, level: float, steps: int) -> None:
        """Remember that the learner was refused at this level, after so many steps."""
        self._refused_level = level
        self._refused_until = _WAIT_AFTER_REFUSAL * steps

    def plan(
        self,
        state: LearnerState,
        gate: SafetyGate,
        clock: Clock,
        *,
        floors: np.ndarray,
        specs: Sequence[ReturnSpec],
        n_envs: int,
    ) -> TrialPlan | None:
        """Return the plan of a test that is worth its steps now, or None."""
        if len(self._outcomes) < _LEAST_RECENT or clock.now < self._next_plan:
            return None
        self._next_plan = clock.now + _PLAN_EVERY
        if (self.outcomes.mean(axis=0) <= floors).any():
            return None
        conditions = state.conditions
        level = self.level
        aim = floors[0]
        if gate.options.rho_minus == BEST:
            aim = level - pilot.margin_of(gate.options, conditions.span)
            aim = min(aim, conditions.highest_affordable_floor(n_envs))
        least_gain = _LEAST_GAIN * conditions.span
        if clock.now < self._refused_until and level < self._refused_level + least_gain:
            least_gain = np.inf  # only the last test may still go ahead
        gain = level - state.lineage[-1].learner_level
        if conditions.suspended:  # any policy within the limits is a gain over the starting one
            gain = max(gain, conditions.span)
        length = _LONGER_WHEN_SERVED * self.mean_steps
        forecast = TrialForecast(
            outcomes=self.outcomes,
            specs=specs,
            delta=gate.next_delta / 2,  # the other half goes to stopping early
            episode_steps=min(length, conditions.spec.horizon),
        )
        return plan_trial(
            forecast, clock, floors=floors, aim=aim, least_gain=least_gain, gain=gain, n_envs=n_envs
        )
