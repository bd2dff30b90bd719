"""Noticing that the running policy falls short, and going back to an earlier one.

The evidence includes episodes that wait for a test. That cannot make a false pass likelier: either
nothing is found and the test goes on unchanged, or those episodes are never tested at all.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from safe_rl.agents.learning import holding
from safe_rl.agents.learning.lineage import Tenure
from safe_rl.agents.learning.progress import Progress
from safe_rl.agents.learning.settings import AgentSettings
from safe_rl.bounds import upper_bound
from safe_rl.data.behavior import tag
from safe_rl.data.episodes import Episodes
from safe_rl.data.joining import concatenate
from safe_rl.estimators.trace import trace
from safe_rl.gate import GateOptions
from safe_rl.gate.check import CLOSER
from safe_rl.gate.floors import counted_returns
from safe_rl.gate.mean_floor import MeanFloor
from safe_rl.objectives.constraints import Constraint
from safe_rl.policies import Policy
from safe_rl.search.base import Search

# The δ of the upper bounds. It is small because they are looked at in every iteration, and a false
# alarm undoes some learning. A smaller one would notice a real fall later.
_ALARM_DELTA = 0.001
# How many tests' worth of episodes are looked back on. More would hide a change for longer.
_TESTS_IN_VIEW = 8


@dataclass(frozen=True)
class Setback:
    """A `Setback` holds episodes of the running policy that show it to fall short.

    Attributes:
        episodes: Those episodes, in a few parts, the newest last.
        values: Each episode's outcome, of which more is better. It is NaN outside a subgroup.
        ceiling: The best outcome that there is reason to allow for.
        floor: What the mean outcome had to reach.
        limit: The constraint that is broken, or None for the floor under the return.
    """

    episodes: Sequence[Episodes]
    values: np.ndarray
    ceiling: float
    floor: float
    limit: Constraint | None = None

    def __str__(self) -> str:
        subject = f"the running policy's last {len(self.values):,} episodes"
        if self.limit is not None:
            return f"{subject} show that it breaks the limit {self.limit}"
        return f"{subject} average {self.values.mean():.4g}, below its floor of {self.floor:.4g}"

    def at_best(self, policy: Policy) -> float:
        """Estimate the most that another policy can be worth, given these episodes.

        The other policy would have played a share min(w, 1) of each episode, where w is its
        importance weight. Whatever it would have played in their place counts as the ceiling.
        """
        traces = (trace(policy, part, tables=False) for part in self.episodes)
        log_weights = np.concatenate([each.final_log_weights for each in traces])
        shares = np.exp(np.minimum(log_weights, 0))
        return self.ceiling - float(np.nanmean(shares * (self.ceiling - self.values)))


def observed(progress: Progress, fresh: Episodes) -> Progress:
    """Return the progress with an iteration's episodes in the running policy's account."""
    running = progress.running
    returns = counted_returns(fresh)
    has_range = progress.spec.automatic and bool(progress.history)
    below_range = has_range and bool(returns.min() < progress.spec.low)
    running = dataclasses.replace(
        running,
        returns=running.returns.after(running.returns.policy, returns),
        broke_range=running.broke_range or below_range,
    )
    return progress.with_running(running)


def find(
    progress: Progress, fresh: Episodes, size: int, options: GateOptions, settings: AgentSettings
) -> Setback | None:
    """Return the evidence that the running policy is below its floor or outside a limit, if any.

    `fresh` holds that policy's own episodes among the `size` episodes of an iteration.
    """
    running = progress.running
    if running.depth == 0 and not options.moves:
        return None  # there is no policy to go back to, and no floor to measure again
    # Where all of an iteration's episodes are tested at once, a test's worth is an iteration's.
    test_size = running.test_size if settings.train_fraction and running.depth else size
    samples = list(_samples(progress, fresh, test_size, settings.train_fraction))
    setback = _below_floor(progress, samples, test_size, options)
    if setback is not None or not running.within_limits:  # it cannot break what it never met
        return setback
    for constraint in options.constraints:
        if constraint.comparator.is_policy:  # its limit is the running policy's own outcome
            continue
        for sample in samples:
            setback = _outside_limit(constraint, sample)
            if setback is not None:
                return setback
    return None


def _samples(
    progress: Progress, fresh: Episodes, test_size: int, train_fraction: float
) -> Iterator[list[Episodes]]:
    """Yield the running policy's latest episodes: this iteration's, twice as many, and so on.

    Each sample is a list of parts, drawn from the training set, the test set and `fresh`.
    """
    own = tag(progress.policy)
    available = min(progress.running.returns.count, _TESTS_IN_VIEW * max(test_size, len(fresh)))
    count = len(fresh)
    yield [fresh]
    while count < available:
        count = min(2 * count, available)
        earlier = count - len(fresh)
        waiting = _latest_own(progress.test, own, round((1 - train_fraction) * earlier))
        trained = _latest_own(progress.train, own, earlier - sum(map(len, waiting)))
        yield [*trained, *waiting, fresh]


def _latest_own(episodes: Episodes | None, own: np.uint64, count: int) -> list[Episodes]:
    """Return up to `count` of the last episodes, back to any that another policy ran."""
    if episodes is None:
        return []
    others = np.flatnonzero(episodes.behaviors != own)
    first = max(len(episodes) - count, int(others.max(initial=-1)) + 1)
    return [holding.stretch(episodes, first)] if first < len(episodes) else []


def _values(sample: Sequence[Episodes], of_part: Callable[[Episodes], np.ndarray]) -> np.ndarray:
    """Return a value for each episode of a sample, given a function of one part."""
    return np.concatenate([of_part(part) for part in sample])


def _is_plainly_below(values: np.ndarray, *, ceiling: float, floor: float) -> bool:
    """Return whether an upper confidence bound on the mean is below the floor."""
    if len(values) < 2 or values.mean() >= floor:
        return False
    return upper_bound(values, _ALARM_DELTA, high=ceiling) < floor


def _below_floor(
    progress: Progress, samples: Sequence[list[Episodes]], test_size: int, options: GateOptions
) -> Setback | None:
    """Return evidence that the return is below the floor: an upper bound, or else a plain mean."""
    floor = _floor_in_force(progress, options)
    if floor is None:
        return None
    highest = min(progress.floor.seen[1], progress.spec.high)
    for sample in samples:
        returns = _values(sample, counted_returns)
        ceiling = max(highest, floor, float(returns.max()))
        if _is_plainly_below(returns, ceiling=ceiling, floor=floor):
            return Setback(sample, returns, ceiling=ceiling, floor=floor)
    # Now try the plain mean of the largest sample. A mean is noisy, so it is held only against the
    # floor that this policy passed, above which its test left room. There is no such room above a
    # floor that has risen since, or above a predecessor's level. But once a return has fallen below
    # the measured range, the shortfall is more than noise, and the floor in force applies.
    running = progress.running
    if not running.broke_range:
        if running.floor is None or options.comparator.is_policy:
            return None
        floor = min(floor, running.floor)
    if len(returns) >= test_size and returns.mean() < floor:
        return Setback(samples[-1], returns, ceiling=ceiling, floor=floor)
    return None


def _floor_in_force(progress: Progress, options: GateOptions) -> float | None:
    """Return the floor that the running policy is held to, if there is one yet."""
    if options.comparator.is_policy:
        return progress.running.floor
    if options.moves:
        return progress.running.floor if progress.floor.stale else progress.floor.value
    return float(options.rho_minus)


def _outside_limit(constraint: Constraint, sample: list[Episodes]) -> Setback | None:
    """Return evidence that a sample breaks a constraint, if an upper bound shows that it does."""
    demand = MeanFloor(constraint)
    largest = max(sample, key=len)
    quantity = demand.quantity(largest.spec)
    outcome = quantity.outcome
    group = quantity.group
    if outcome.needs_tuning:
        members = np.ones(len(largest)) if group is None else group.members(largest).astype(float)
        outcome = outcome.tuned(largest, members)
    values = _values(sample, outcome.totals)
    if group is not None:
        values = np.where(_values(sample, group.members), values, np.nan)
    inside = values[~np.isnan(values)]
    ceiling = float(inside.max(initial=max(outcome.spec.high, demand.floor)))
    if _is_plainly_below(inside, ceiling=ceiling, floor=demand.floor):
        return Setback(sample, values, ceiling=ceiling, floor=demand.floor, limit=constraint)
    return None


def respond(
    progress: Progress,
    setback: Setback,
    options: GateOptions,
    settings: AgentSettings,
    search: Search,
) -> tuple[Progress, str]:
    """Go back to an earlier policy, and return the new progress and an account of what was done."""
    place = _place_to_go_back_to(progress, setback)
    target = progress.lineage[place]
    floor_is_wrong = options.moves and _floor_is_wrong(progress, setback, target)
    progress = _restart_training(progress, setback, settings, search)
    if target is not progress.running:
        where = "its starting policy"
        if place > 0:
            where = f"the earlier policy {target.policy.fingerprint}"
        account = f"{setback}, so the agent went back to {where}"
        # These episodes picked that policy, and the search's memory belongs to the one that fell.
        target = dataclasses.replace(target, policy=progress.marked(target.policy))
        progress = dataclasses.replace(progress, memory=None)
    elif setback.limit is not None:
        account = f"{setback}, and no earlier policy is known to keep it"
        target = dataclasses.replace(target, within_limits=False)
    else:
        account = str(setback)
    progress = dataclasses.replace(progress, lineage=(*progress.lineage[:place], target.afresh()))
    if floor_is_wrong:
        account += "; the floor will be measured again"
        progress = dataclasses.replace(progress, floor=progress.floor.outdated())
    return progress, account


def _place_to_go_back_to(progress: Progress, setback: Setback) -> int:
    """Return the place in the lineage of the latest policy that the episodes do not contradict."""
    lineage = progress.lineage
    for place in reversed(range(1, len(lineage) - 1)):
        tenure = lineage[place]
        if setback.limit is None:
            floor = setback.floor if tenure.floor is None else min(tenure.floor, setback.floor)
            if setback.at_best(tenure.policy) >= floor:
                return place
        elif tenure.within_limits and setback.at_best(tenure.policy) >= setback.floor:
            return place
    started_outside = any(record.decision.reason == CLOSER for record in progress.history)
    if setback.limit is not None and started_outside:
        return len(lineage) - 1  # the start is known to break a limit, so the agent stays
    return 0


def _floor_is_wrong(progress: Progress, setback: Setback, target: Tenure) -> bool:
    """Return whether a measured floor is out of the reach of the policy that is to run."""
    floor = progress.floor.value
    if floor is None:
        return False
    if target.returns.count and target.returns.mean < floor:
        return True
    if setback.limit is not None:
        return False
    return progress.running.broke_range or setback.at_best(target.policy) < floor


def _restart_training(
    progress: Progress, setback: Setback, settings: AgentSettings, search: Search
) -> Progress:
    """Train on the setback's episodes alone: older ones may be of a world that is gone."""
    if progress.test is not None:
        progress = progress.with_range_widened(progress.test).depending_on(progress.test)
    episodes = concatenate(setback.episodes)
    progress = dataclasses.replace(
        progress.with_range_widened(episodes), train=None, test=None, waited=0
    )
    return progress.with_training(episodes, settings, search)


def after_known_change(progress: Progress, options: GateOptions) -> Progress:
    """Return the progress once the env is known to have changed, as in a curriculum.

    What was measured in the old env is no reason to go back. A number that the user gave still is.
    """
    progress = progress.in_another_env()
    if not (options.moves or options.comparator.is_policy):
        return progress
    lineage = tuple(dataclasses.replace(tenure, floor=None) for tenure in progress.lineage)
    return dataclasses.replace(progress, lineage=lineage, floor=progress.floor.outdated())
