"""When to test the learner, against which floor, and on how many episodes.

All of this is decided from the learner's own episodes, before the first episode of the test. A
wrong forecast can waste a test, but cannot make a pass false.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from safe_rl.bounds import predicted_bound
from safe_rl.data.returns import ReturnSpec

# A test of fewer episodes would say little about rare losses, however well it went.
LEAST_EPISODES = 10
# Tests get at most this share of all steps, which leaves the learner two thirds and a little more.
_SHARE_FOR_TESTS = 0.3
# A test waits until the earlier ones have fallen to this share of the steps so far. The rest of
# their share is kept for a last test, so that a run ends with a recent policy.
_SHARE_SO_FAR = 0.18
# A test is given this many times the episodes that its forecast needs, which is an average.
_FORECAST_ROOM = 1.3
# A call with less than this share of the steps so far is taken for one of many, so a test may run
# on into the next.
_ONE_OF_MANY_CALLS = 0.25
# The learner's latest episodes can miss a rare cost, so a test may run on to this many times its
# planned size for the sake of a constraint.
_MOST_OVERRUN = 2
_SIZE_GRID = 1.15  # the factor between the sizes of a test that are tried in a forecast


@dataclass(frozen=True)
class Clock:
    """How far a call of `learn` has come, in steps of the env since the agent was made.

    Attributes:
        start: The step at which the call began.
        now: The steps so far.
        end: The step at which the call ends.
        in_tests: How many of the steps so far went to tests.
    """

    start: int
    now: int
    end: int
    in_tests: int


@dataclass(frozen=True)
class TrialForecast:
    """What the learner's latest episodes promise for a test.

    Attributes:
        outcomes: A row for each of those episodes, and a column for each account.
        specs: The range of each account's outcomes.
        delta: The δ of the bound at the test's end.
        episode_steps: The steps that one episode of the test is expected to take.
    """

    outcomes: np.ndarray
    specs: Sequence[ReturnSpec]
    delta: float
    episode_steps: float

    def bound(self, place: int, episodes: float) -> float:
        """Predict the lower bound that so many episodes would give in one account."""
        spec = self.specs[place]
        samples = self.outcomes[:, place].clip(spec.low, spec.high)
        size = max(int(episodes), 2)
        return predicted_bound(samples, self.delta, size=size, low=spec.low)

    def episodes_needed(self, floors: np.ndarray, most: float) -> int | None:
        """Return how many episodes a test of these floors should get, or None if over `most`."""

        def is_enough(episodes: float) -> bool:
            return all(self.bound(place, episodes) >= floor for place, floor in enumerate(floors))

        if most < LEAST_EPISODES or not is_enough(most / _SIZE_GRID):
            return None
        episodes = most / _SIZE_GRID
        while episodes * _FORECAST_ROOM > LEAST_EPISODES and is_enough(episodes / _SIZE_GRID):
            episodes /= _SIZE_GRID
        return int(np.clip(episodes * _FORECAST_ROOM, LEAST_EPISODES, most))


@dataclass(frozen=True)
class TrialPlan:
    """A plan says what a test must show, and how long it may take.

    Attributes:
        floor: The floor that the test must certify.
        episodes: The most episodes that the test may run to certify the floor.
        spare_episodes: How many more it may run if only a constraint is left to show.
    """

    floor: float
    episodes: int
    spare_episodes: int = 0


def plan_trial(
    forecast: TrialForecast,
    clock: Clock,
    *,
    floors: np.ndarray,
    aim: float,
    least_gain: float,
    gain: float,
    n_envs: int,
) -> TrialPlan | None:
    """Return the plan of a test that is worth its steps now, or None.

    Args:
        forecast: What the learner promises.
        clock: The steps so far, and those left.
        floors: The floor in force in each account.
        aim: The floor that a pass should lift the return's to, if the steps suffice.
        least_gain: The least rise, of the learner's level or of the floor, that is worth a test
            before the last one.
        gain: How far the learner's level has risen since the certified policy was frozen.
        n_envs: How many episodes run at once.
    """
    length = forecast.episode_steps
    ration = (_SHARE_FOR_TESTS * clock.end - clock.in_tests) / length
    until_end = (clock.end - clock.now) / length - n_envs

    if gain > 0 and until_end <= ration:
        needed = forecast.episodes_needed(floors, most=until_end)
        # It is the last chance once a few more of the learner's episodes would leave too few.
        if needed is not None and until_end <= _SIZE_GRID * needed + 2 * n_envs:
            return _highest_floor(forecast, floors, aim, most=needed)

    if clock.in_tests > _SHARE_SO_FAR * clock.now or max(gain, aim - floors[0]) < least_gain:
        return None
    # Half of what is left stays for later tests, and no test is long beside the run so far.
    most = min(ration / 2, max(clock.now / length / 2, LEAST_EPISODES))
    available = ration
    if clock.end - clock.start > _ONE_OF_MANY_CALLS * clock.end:
        most = min(most, until_end)
        available = min(available, until_end)
    plan = _highest_floor(forecast, floors, aim, most)
    if plan is None or max(gain, plan.floor - floors[0]) < least_gain:
        return None
    longest = int(min(_MOST_OVERRUN * plan.episodes, available))
    return replace(plan, spare_episodes=longest - plan.episodes)


def _highest_floor(
    forecast: TrialForecast, floors: np.ndarray, aim: float, most: float
) -> TrialPlan | None:
    """Plan for the highest floor up to `aim` that `most` episodes can be expected to certify."""
    if most < LEAST_EPISODES:
        return None
    floor = max(min(aim, forecast.bound(0, most / _FORECAST_ROOM)), floors[0])
    episodes = forecast.episodes_needed(np.append(floor, floors[1:]), most=most)
    if episodes is None:
        return None
    return TrialPlan(floor=floor, episodes=episodes)
