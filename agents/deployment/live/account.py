"""The rules of one live episode, as pure functions: what it takes, and when it is settled.

The return is what is reported within `wait` of the episode's start. An episode is *settled* once it
is done and every step has reported, or once its wait has passed. Nothing changes it after that.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from safe_rl.agents.deployment.live import packing
from safe_rl.data.ragged import outside
from safe_rl.data.returns import RETURN, ReturnSpec, Span
from safe_rl.objectives.constraints import Constraint
from safe_rl.storage.database import EventRow

# The kinds of event.
ACT = "act"
REWARD = "reward"
REFUSED = "refused"  # a report that was an error, and so left an outcome unknown
TIMEOUT = "timeout"
LATE = "late"

_ROUNDING = 0.5e-6  # of a range's width, which is half of what any log is allowed

Limits: TypeAlias = dict[str, Span]
"""The least and the greatest total of the return and of signals, by their names."""


@dataclass(frozen=True)
class Account:
    """The state of an episode after one of its events. The field names are stored keys.

    Attributes:
        policy: The fingerprint of the policy that plays the whole episode.
        began: When its first action was drawn, in seconds since 1970.
        steps: How many actions it has had.
        reported: How many of its steps within the horizon have had a reward.
        total: The discounted sum of those rewards.
        signals: The name and the sum of each signal that has been reported.
        refused: The step, the key and the `done` of each refused report that is not corrected.
        done: Whether a report has said that the episode is over.
        settled: Whether the episode can no longer change.
    """

    policy: str
    began: float
    steps: int = 0
    reported: int = 0
    total: float = 0.0
    signals: Sequence[tuple[str, float]] = ()
    refused: Sequence[Sequence] = ()
    done: bool = False
    settled: bool = False

    @classmethod
    def after(cls, event: EventRow) -> "Account":
        """Return the account that an event holds."""
        return cls(**packing.unpack(event.account))

    def is_overdue(self, now: float, wait: float) -> bool:
        """Return whether the wait has passed, and the episode has yet to be settled for that."""
        return not self.settled and now > self.began + wait

    def silent_steps(self, horizon: int) -> int:
        """Return how many steps within the horizon have had no reward."""
        return min(self.steps, horizon) - self.reported

    def with_report(
        self,
        spec: ReturnSpec,
        *,
        step: int,
        reward: float,
        signals: Mapping[str, float],
        is_first: bool,
        done: bool,
        key: str | None,
    ) -> "Account":
        """Return the account after a report, which may be the first of its step."""

        def is_corrected(refused_step: int, refused_key: str | None, refused_done: bool) -> bool:
            only_closes = key is None and reward == 0 and done and not refused_done
            return (refused_step, refused_key) == (step, key) and not only_closes

        refused = [refusal for refusal in self.refused if not is_corrected(*refusal)]
        account = replace(self, refused=refused, done=self.done or done)
        if step < spec.horizon:
            sums = dict(self.signals)
            for name, value in signals.items():
                sums[name] = sums.get(name, 0.0) + value
            account = replace(
                account,
                reported=self.reported + is_first,
                total=self.total + reward * spec.gamma**step,
                signals=list(sums.items()),
            )
        is_complete = not account.silent_steps(spec.horizon) and not account.refused
        return replace(account, settled=account.done and is_complete)

    def check_totals(self, limits: Limits) -> None:
        """Refuse a finished episode whose return, or whose sum of a signal, breaks its limits."""
        for name, total in [(RETURN, self.total), *self.signals]:
            if not is_within(total, limits.get(name)):
                low, high = limits[name]
                raise ValueError(
                    f"the episode's {name} would sum to {total:g}, outside its declared limits "
                    f"[{low:g}, {high:g}]; correct the report"
                )


def limits_of(spec: ReturnSpec, constraints: Iterable[Constraint]) -> Limits:
    """Return the tightest limits that the spec and the constraints declare for each outcome."""
    limits = {RETURN: (-np.inf, np.inf) if spec.clip else (spec.low, spec.high)}
    if spec.worst_return is not None:
        limits[RETURN] = (spec.worst_return, np.inf)
    for constraint in constraints:
        if constraint.limits is not None:
            low, high = limits.get(constraint.outcome, constraint.limits)
            own_low, own_high = constraint.limits
            limits[constraint.outcome] = (max(low, own_low), min(high, own_high))
    return limits


def check_plain_sums(constraints: Iterable[Constraint]) -> None:
    """Refuse a constraint whose `limits` are not of the plain sum that reports are held to."""
    for constraint in constraints:
        if not constraint.total.is_plain_sum:
            raise ValueError(
                f"a deployment that logs cannot hold reports to '{constraint}'; report the signal "
                "already discounted or divided, and limit its plain sum"
            )


def is_within(total: float, limits: Span | None) -> bool:
    """Return whether a total lies within its limits, if it has any, apart from rounding."""
    if limits is None:
        return True
    low, high = limits
    slack = _ROUNDING * (high - low if high < np.inf else abs(total))
    return low - slack <= total <= high + slack


def check_step_reward(total: float, spec: ReturnSpec) -> None:
    """Refuse a step whose rewards add up to outside the spec's range."""
    low, high = spec.step_limits
    if not low <= total <= high and outside(np.array([total]), low, high).any():
        raise ValueError(
            f"this step's reward would be {total:g}, outside the declared range [{low:g}, "
            f"{high:g}]; correct it. A call that is tried again needs a key=, or its rewards add up"
        )
