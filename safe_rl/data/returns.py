"""What a return is, and the limits that every bound rests on."""

from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from safe_rl import _checks, _trees
from safe_rl._types import EnvLike
from safe_rl.env_checks import limits

MAX_HORIZON = 10_000_000
AUTO = "auto"
_PADDING = 0.1  # of the span, on each side of an automatic range
_NO_ROOM = 1e-9  # the padding of a span that is still empty
_LARGEST_MEASURED = 1e100  # beyond this, the squares that a variance needs could overflow
_ROUNDING = 1e-6  # the relative error that sums of float32 rewards may have
Returns = TypeVar("Returns", float, np.ndarray)
Span: TypeAlias = tuple[float, float]
_WORST_NEEDS_AUTO = (
    "worst_return goes with spec='auto' (--spec auto); a spec that you declare has its own worst "
    "return, which is the lower end of return_range"
)


@dataclass(frozen=True)
class ReturnSpec:
    """The return Σ γᵗ·rₜ over the first `horizon` steps, with limits known before any data.

    Args:
        horizon: Longer episodes are cut here. Shorter ones go on with reward 0.
        reward_range: The least and greatest reward of a step. It is widened to include 0.
            Without it, only estimators that weigh whole episodes apply.
        gamma: The discount, in (0, 1].
        return_range: Tighter limits on the return than the rewards imply, if any are known.
        clip: Certify the return clipped to `return_range`, where one outside would be an error.
            Clipping from below hides how large a loss is.
        seen: Set by `spec="auto"`: the lowest and the highest running total of rewards in
            episodes that are not tested. The range is a tenth wider on each side.
        set_aside: Set by `spec="auto"` on a table: the share of its episodes that gave `seen`.
        worst_return: Set by `spec="auto"` with `worst_return=`: the least return possible. It is
            the range's lower end, and a lower return is an error.

    Examples:
        >>> import safe_rl as srl
        >>> spec = srl.ReturnSpec(3, reward_range=(0, 4), gamma=0.5)
        >>> spec.low, spec.high, spec.normalise(3.5)
        (0.0, 7.0, 0.5)
        >>> srl.ReturnSpec(1000, return_range=(-400, 330), clip=True).span
        730.0
    """

    horizon: int
    reward_range: tuple[float, float] | None = None
    _: KW_ONLY
    gamma: float = 1.0
    return_range: tuple[float, float] | None = None
    clip: bool = False
    seen: Span | None = None
    set_aside: float = 0.0
    # Stored looks at a growing log are keyed by a spec's repr, where `return_range` shows this.
    worst_return: float | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        horizon, gamma = _checks.count("horizon", self.horizon), _checks.finite("gamma", self.gamma)
        if horizon > MAX_HORIZON:
            raise ValueError(f"horizon is {horizon:,}; pass at most {MAX_HORIZON:,}")
        if not 0 < gamma <= 1:
            raise ValueError(f"gamma is {gamma}; pass a discount in (0, 1]")
        object.__setattr__(self, "horizon", horizon)
        object.__setattr__(self, "gamma", gamma)
        object.__setattr__(self, "clip", _checks.flag("clip", self.clip) or self.automatic)
        if self.worst_return is not None:
            if self.seen is None:
                raise ValueError(_WORST_NEEDS_AUTO)
            worst = _checks.finite("worst_return", self.worst_return)
            object.__setattr__(self, "worst_return", worst)
        if self.seen is not None:
            seen = checked_pair("seen", self.seen)
            object.__setattr__(self, "seen", seen)
            object.__setattr__(self, "return_range", _measured_range(seen, self.worst_return))
        if self.reward_range is not None:
            low, high = checked_pair("reward_range", self.reward_range)
            object.__setattr__(self, "reward_range", (min(low, 0.0), max(high, 0.0)))
            low, high = (float(reward * self.remaining[0]) for reward in self.step_limits)
        elif self.return_range is None:
            raise ValueError(
                "a ReturnSpec needs reward_range or return_range; add clip=True if returns may "
                "leave that range, or pass spec='auto'"
            )
        else:
            low, high = -np.inf, np.inf
        if self.return_range is not None:
            declared = checked_pair("return_range", self.return_range)
            low, high = max(low, declared[0]), min(high, declared[1])
        if low >= high:
            raise ValueError("reward_range and return_range leave no room for a return; widen them")
        object.__setattr__(self, "return_range", (low, high))

    @property
    def automatic(self) -> bool:
        """Whether the range comes from episodes, and not from the user or the env."""
        return self.seen is not None

    @property
    def conditional(self) -> bool:
        """Whether the least return was only measured, so that a worse one may yet occur."""
        return self.automatic and self.worst_return is None

    def check_worst(self, returns: ArrayLike) -> None:
        """Refuse any return below the declared `worst_return`.

        Args:
            returns: A return, or an array of them.
        """
        if self.worst_return is None:
            return
        lowest = np.min(returns, initial=np.inf)
        if lowest < self.worst_return - _ROUNDING * max(abs(self.worst_return), self.span):
            raise ValueError(
                f"a return of {lowest:g} is below worst_return={self.worst_return:g}, on which "
                "every bound rests; fix the env or the log, or declare the true worst return"
            )

    @property
    def step_limits(self) -> tuple[float, float]:
        """The least and the greatest reward; infinite if they were not declared."""
        return self.reward_range or (-np.inf, np.inf)

    @property
    def by_step(self) -> bool:
        """Whether the return is a sum of bounded rewards, as per-decision estimators need."""
        return self.reward_range is not None and not self.clip

    @property
    def low(self) -> float:
        """The least return."""
        return self.return_range[0]  # type: ignore[index]

    @property
    def high(self) -> float:
        """The greatest return."""
        return self.return_range[1]  # type: ignore[index]

    @property
    def span(self) -> float:
        """The width of the return range."""
        return self.high - self.low

    @property
    def described(self) -> str:
        """What the return sums, in words."""
        return f"the first {self.horizon:,} rewards, discounted by {self.gamma:g}"

    @cached_property
    def discounts(self) -> np.ndarray:
        """γᵗ for t below the horizon."""
        return _trees.frozen(self.gamma ** np.arange(self.horizon))

    @cached_property
    def remaining(self) -> np.ndarray:
        """Σ γᵏ over t ≤ k < horizon, for t up to the horizon."""
        return _trees.frozen(np.append(np.cumsum(self.discounts[::-1])[::-1], 0.0))

    def normalise(self, value: Returns) -> Returns:
        """Map returns to [0, 1] (2.5).

        Args:
            value: A return, or an array of them.
        """
        return (value - self.low) / self.span

    def around(self, low: float, high: float) -> "ReturnSpec":
        """The automatic spec that has this range.

        Args:
            low: Its least return.
            high: Its greatest.
        """
        room = (high - low) * _PADDING / (1 + 2 * _PADDING)
        return replace(self, seen=(low + room, high - room))

    def negated(self) -> "ReturnSpec":
        """The spec of the same episodes with every reward negated."""
        rewards, returns, seen = (
            pair and (-pair[1], -pair[0])
            for pair in (self.reward_range, self.return_range, self.seen)
        )
        # The worst return says nothing of the best, which is what the negated spec would need.
        return replace(
            self, reward_range=rewards, return_range=returns, seen=seen, worst_return=None
        )

    @classmethod
    def for_env(cls, env: EnvLike) -> "ReturnSpec":
        """The spec of one of our envs, or of Gymnasium's classic control and toy text.

        Args:
            env: Anything that `collect` takes. An env of your own is recognised by a `return_spec`
                attribute. Under a wrapper that may change rewards or endings, none is.

        Examples:
            >>> import safe_rl as srl
            >>> srl.ReturnSpec.for_env("CartPole-v1").return_range
            (0.0, 500.0)
        """
        return cls(**limits.of(env))


SpecLike: TypeAlias = ReturnSpec | Literal["auto"]
"""A `ReturnSpec`, or "auto": the env's own, or else a range from episodes that are not tested."""


def _measured_range(seen: Span, worst_return: float | None) -> Span:
    """Widen the span that was seen by a tenth on each side, or start it at the worst return."""
    low, high = seen
    extreme = max(seen, key=abs)
    if abs(extreme) > _LARGEST_MEASURED:
        raise ValueError(
            f"rewards add up to {extreme:g}, and a range can be measured only within "
            f"±{_LARGEST_MEASURED:g}; if that number stands for a failure, log its real cost"
        )
    room = max(_PADDING * (high - low), _NO_ROOM)
    if worst_return is None:
        return low - room, high + room
    least_high = worst_return + max(room, _NO_ROOM * abs(worst_return))
    return worst_return, max(high + room, least_high)


def unmeasured(horizon: int, worst_return: float | None = None) -> ReturnSpec:
    """Return an automatic spec that has seen no episode yet."""
    return ReturnSpec(horizon, seen=(0, 0), worst_return=worst_return)


def check_goes_with_auto(spec: SpecLike | None, worst_return: float | None) -> None:
    """Refuse a `worst_return=` that is no number, or that stands beside a declared spec."""
    if worst_return is None:
        return
    _checks.finite("worst_return", worst_return)
    if isinstance(spec, ReturnSpec) and spec.worst_return != worst_return:
        raise ValueError(_WORST_NEEDS_AUTO)


def of_env(env: EnvLike, spec: SpecLike | None, worst_return: float | None = None) -> ReturnSpec:
    """Return what a `spec=` argument stands for in an env.

    An automatic range is yet to be measured. A `worst_return` without a spec implies "auto". Where
    the env has limits of its own, it can only tighten them.
    """
    check_goes_with_auto(spec, worst_return)
    if (given := declared(spec)) is not None:
        return given
    try:
        own = ReturnSpec.for_env(env)
    except limits.Unknown:
        if spec is None and worst_return is None:
            raise
        return unmeasured(limits.horizon(env), worst_return)
    if worst_return is None or worst_return <= own.low:
        return own
    if worst_return >= own.high:
        raise ValueError(
            f"worst_return is {worst_return:g}, and this env's returns lie in [{own.low:g}, "
            f"{own.high:g}]; pass the least return possible, or leave it out"
        )
    # An env that clips its returns from below would hide one that breaks the user's word.
    return own if own.clip else replace(own, return_range=(worst_return, own.high))


def checked_pair(name: str, value: Any) -> tuple[float, float]:
    """Two finite numbers, the lower first."""
    if not isinstance(value, tuple | list | np.ndarray) or len(value) != 2:
        raise ValueError(f"{name} is {value!r}; pass a pair (low, high)")
    low, high = (_checks.finite(f"a limit of {name}", limit) for limit in value)
    if low > high:
        raise ValueError(f"{name} is {value!r}; put the lower limit first")
    return low, high


def declared(spec: Any) -> ReturnSpec | None:
    """A `spec=` argument, checked; None if it declares nothing."""
    if spec not in (None, AUTO) and not isinstance(spec, ReturnSpec):
        raise ValueError(f"spec is {spec!r}; pass a ReturnSpec or 'auto'")
    return None if spec == AUTO else spec
