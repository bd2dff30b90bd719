"""The rules of one live episode, as pure functions: what it takes, and when it is settled.

The return is what is reported within `wait` of the episode's start. An episode is *settled* once it
is done and every step has reported, or once its wait has passed. Nothing changes it after that.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from safe_rl.agents.deployment.live import packing
from safe_rl.data.ragged import outside
from safe_rl.data.returns import RETURN, ReturnSpec
from safe_rl.objectives.statistics import Total
from safe_rl.storage.database import EventRow

# The kinds of event.
ACT = "act"
REWARD = "reward"
REFUSED = "refused"  # a report that was an error, and that may have stood for a loss
TIMEOUT = "timeout"
LATE = "late"

_ROUNDING = 1e-6  # of a range's width, as for any log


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
        refused: The steps whose latest report was refused, and has not been made again.
        done: Whether a report has said that the episode is over.
        settled: Whether the episode can no longer change.
    """

    policy: str
    began: float
    steps: int = 0
    reported: int = 0
    total: float = 0.0
    signals: Sequence[tuple[str, float]] = ()
    refused: Sequence[int] = ()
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
    ) -> "Account":
        """Return the account after a report, which may be the first of its step."""
        account = replace(
            self,
            refused=[other for other in self.refused if other != step],
            done=self.done or done,
        )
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

    def check_totals(self, spec: ReturnSpec, limited: Sequence[Total]) -> None:
        """Refuse a finished episode whose return, or whose sum of a signal, breaks its limits."""
        if not is_possible_return(self.total, spec):
            raise ValueError(
                f"the episode's return would be {self.total:g}, outside [{spec.low:g}, "
                f"{spec.high:g}]; correct the reward"
            )
        sums = dict(self.signals)
        for total in limited:
            if total.name != RETURN and total.name in sums and not total.unsigned:
                total.checked(np.array([sums[total.name]]))


def is_possible_return(value: float, spec: ReturnSpec) -> bool:
    """Return whether a spec allows a return, if only by clipping it."""
    slack = _ROUNDING * spec.span
    if spec.worst_return is not None:
        return value >= spec.worst_return - slack
    return spec.clip or spec.low - slack <= value <= spec.high + slack


def check_step_reward(total: float, spec: ReturnSpec) -> None:
    """Refuse a step whose rewards add up to outside the spec's range."""
    low, high = spec.step_limits
    if not low <= total <= high and outside(np.array([total]), low, high).any():
        raise ValueError(
            f"this step's reward would be {total:g}, outside the declared range [{low:g}, "
            f"{high:g}]; correct it. A call that is tried again needs a key=, or its rewards add up"
        )
