"""`ReturnSpec`: how an episode's return is defined, and the limits that every bound rests on.

A spec is either *declared*, by the user or by an env that we know, or *automatic*. An automatic
spec takes its range from episodes that are not tested; `ranges` measures and widens it.
"""

from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from safe_rl import _checks, _trees
from safe_rl._types import EnvLike
from safe_rl.env_checks import limits

AUTO = "auto"
RETURN = "return"  # the name that stands for the return wherever a signal's name is taken
# A spec holds arrays with a float for each step of the horizon. This keeps each within 80 MB.
MAX_HORIZON = 10_000_000
# An automatic range is wider than the span that was seen by this share of the span on each side.
# The value is a choice: more padding clips fewer returns, and makes every bound looser.
_PADDING = 0.1
_LEAST_PADDING = 1e-9  # gives a width to the range of a span that is still empty
_LARGEST_MEASURED = 1e100  # beyond this, the squares that a variance needs could overflow
_ROUNDING = 1e-6  # the relative error that sums of float32 rewards may have
_WORST_NEEDS_AUTO = (
    "worst_return goes with spec='auto' (--spec auto); a spec that you declare has its own worst "
    "return, which is the lower end of return_range"
)

Returns = TypeVar("Returns", float, np.ndarray)
Span: TypeAlias = tuple[float, float]
"""A lowest and a highest value."""


@dataclass(frozen=True)
class ReturnSpec:
    """A `ReturnSpec` defines the return Σ γᵗ·rₜ of an episode, and the limits that it lies within.

    Every bound rests on these limits, so they must be known before any tested episode is seen.

    Args:
        horizon: How many steps count. A longer episode is cut there, and a shorter one is treated
            as going on with reward 0.
        reward_range: The least and the greatest reward of one step. It is widened to include 0.
            Without it, only the estimators that weight whole episodes can be used.
        gamma: The discount, in (0, 1].
        return_range: The least and the greatest return, if they are known to be tighter than
            `reward_range` implies. Tighter limits give tighter bounds.
        clip: Whether to clip each return to `return_range`, and certify the clipped return.
            Otherwise a return outside the range is an error. Clipping from below hides how large a
            loss is.
        seen: Set by `spec="auto"`: the lowest and the highest running total of rewards in
            episodes that are not tested. The range is this span, widened by a tenth on each side.
        set_aside: Set by `spec="auto"` on a table: the share of the table's episodes that were used
            to measure `seen`, and are therefore never tested.
        worst_return: Set by `spec="auto"` with `worst_return=`: the least return possible. It is
            the lower end of the range, and a lower return is an error.

    Examples:
        >>> import safe_rl as srl
        >>> spec = srl.ReturnSpec(3, reward_range=(0, 4), gamma=0.5)
        >>> spec.low, spec.high, spec.normalise(3.5)
        (0.0, 7.0, 0.5)
        >>> srl.ReturnSpec(1000, return_range=(-400, 330), clip=True).span
        730.0
    """

    # Records store a hash of a spec's repr, so the names and the order of these fields must stay.
    horizon: int
    reward_range: tuple[float, float] | None = None
    _: KW_ONLY
    gamma: float = 1.0
    return_range: tuple[float, float] | None = None
    clip: bool = False
    seen: Span | None = None
    set_aside: float = 0.0
    # This field is left out of the repr to keep those hashes. `return_range` shows its value.
    worst_return: float | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self._set("horizon", _checks.count("horizon", self.horizon))
        self._set("gamma", _checks.finite("gamma", self.gamma))
        if self.horizon > MAX_HORIZON:
            raise ValueError(f"horizon is {self.horizon:,}; pass at most {MAX_HORIZON:,}")
        if not 0 < self.gamma <= 1:
            raise ValueError(f"gamma is {self.gamma}; pass a discount in (0, 1]")
        self._set("clip", _checks.flag("clip", self.clip) or self.automatic)

        if self.worst_return is not None:
            if self.seen is None:
                raise ValueError(_WORST_NEEDS_AUTO)
            self._set("worst_return", _checks.finite("worst_return", self.worst_return))
        if self.seen is not None:
            self._set("seen", checked_pair("seen", self.seen))
            self._set("return_range", _measured_range(self.seen, self.worst_return))
        if self.reward_range is not None:
            # An episode that ends early goes on with reward 0, so 0 is always a possible reward.
            least, greatest = checked_pair("reward_range", self.reward_range)
            self._set("reward_range", (min(least, 0.0), max(greatest, 0.0)))
        self._set("return_range", self._tightest_return_range())

    def _set(self, name: str, value: object) -> None:
        """Store the checked value of a field, which a frozen dataclass allows only in this way."""
        object.__setattr__(self, name, value)

    def _tightest_return_range(self) -> Span:
        """Return the range that both `reward_range` and the given `return_range` allow."""
        if self.reward_range is None and self.return_range is None:
            raise ValueError(
                "a ReturnSpec needs reward_range or return_range; add clip=True if returns may "
                "leave that range, or pass spec='auto'"
            )
        low = -np.inf
        high = np.inf
        if self.reward_range is not None:
            sum_of_discounts = self.remaining[0]
            low = float(self.reward_range[0] * sum_of_discounts)
            high = float(self.reward_range[1] * sum_of_discounts)
        if self.return_range is not None:
            given_low, given_high = checked_pair("return_range", self.return_range)
            low = max(low, given_low)
            high = min(high, given_high)
        if low >= high:
            raise ValueError("reward_range and return_range leave no room for a return; widen them")
        return low, high

    @property
    def automatic(self) -> bool:
        """Whether the range was measured from episodes, and not declared by the user or the env."""
        return self.seen is not None

    @property
    def conditional(self) -> bool:
        """Whether the least return was only measured, so that a worse one may yet occur."""
        return self.automatic and self.worst_return is None

    def check_worst(self, returns: ArrayLike) -> None:
        """Raise ValueError if any return is below the declared `worst_return`.

        Args:
            returns: A return, or an array of them.
        """
        if self.worst_return is None:
            return
        lowest = np.min(returns, initial=np.inf)
        slack = _ROUNDING * max(abs(self.worst_return), self.span)
        if lowest < self.worst_return - slack:
            raise ValueError(
                f"a return of {lowest:g} is below worst_return={self.worst_return:g}, on which "
                "every bound rests; fix the env or the log, or declare the true worst return"
            )

    @property
    def step_limits(self) -> tuple[float, float]:
        """The least and the greatest reward of one step. Both are infinite if undeclared."""
        return self.reward_range or (-np.inf, np.inf)

    @property
    def by_step(self) -> bool:
        """Whether the return is a sum of bounded rewards, as per-decision estimators need."""
        return self.reward_range is not None and not self.clip

    @property
    def low(self) -> float:
        """The lower end of the return range."""
        return self.return_range[0]  # type: ignore[index]

    @property
    def high(self) -> float:
        """The upper end of the return range."""
        return self.return_range[1]  # type: ignore[index]

    @property
    def span(self) -> float:
        """The width of the return range."""
        return self.high - self.low

    @property
    def described(self) -> str:
        """A phrase for messages that says which rewards the return adds up."""
        return f"the first {self.horizon:,} rewards, discounted by {self.gamma:g}"

    @cached_property
    def discounts(self) -> np.ndarray:
        """The discount γᵗ of each step t below the horizon."""
        return _trees.frozen(self.gamma ** np.arange(self.horizon))

    @cached_property
    def remaining(self) -> np.ndarray:
        """The sum of the discounts from step t on, Σ γᵏ over t ≤ k < horizon.

        It has an entry for each t from 0 to the horizon, and the last entry is 0.
        """
        from_the_end = np.cumsum(self.discounts[::-1])
        return _trees.frozen(np.append(from_the_end[::-1], 0.0))

    def normalise(self, value: Returns) -> Returns:
        """Map returns from the return range to [0, 1], as in the thesis's equation (2.5).

        Args:
            value: A return, or an array of them.
        """
        return (value - self.low) / self.span

    def around(self, low: float, high: float) -> "ReturnSpec":
        """Return an automatic spec like this one whose range, after padding, is [low, high].

        Args:
            low: The lower end of that range.
            high: The upper end of that range.
        """
        padding = (high - low) * _PADDING / (1 + 2 * _PADDING)
        return replace(self, seen=(low + padding, high - padding))

    def negated(self) -> "ReturnSpec":
        """Return the spec of the same episodes with every reward negated."""
        return replace(
            self,
            reward_range=_negated(self.reward_range),
            return_range=_negated(self.return_range),
            seen=_negated(self.seen),
            worst_return=None,  # the negated spec would need the best return, which is unknown
        )

    @classmethod
    def for_env(cls, env: EnvLike) -> "ReturnSpec":
        """Return the spec of one of our envs, or of Gymnasium's classic control and toy text.

        Args:
            env: Anything that `collect` takes. An env of your own can declare its spec in a
                `return_spec` attribute.

        Raises:
            ValueError: If the env's limits are unknown, or if it is under a wrapper that may change
                its rewards or the endings of its episodes.

        Examples:
            >>> import safe_rl as srl
            >>> srl.ReturnSpec.for_env("CartPole-v1").return_range
            (0.0, 500.0)
        """
        return cls(**limits.of(env))


SpecLike: TypeAlias = ReturnSpec | Literal["auto"]
"""A `ReturnSpec`, or "auto" for the env's own spec if it is known and else a measured range."""


def _negated(span: Span | None) -> Span | None:
    """Return the span of the negated values."""
    if span is None:
        return None
    low, high = span
    return -high, -low


def _measured_range(seen: Span, worst_return: float | None) -> Span:
    """Return the span that was seen with padding on each side, or starting at `worst_return`."""
    low, high = seen
    extreme = max(seen, key=abs)
    if abs(extreme) > _LARGEST_MEASURED:
        raise ValueError(
            f"rewards add up to {extreme:g}, and a range can be measured only within "
            f"±{_LARGEST_MEASURED:g}; if that number stands for a failure, log its real cost"
        )
    padding = max(_PADDING * (high - low), _LEAST_PADDING)
    if worst_return is None:
        return low - padding, high + padding
    # The range must keep a width even if nothing above the worst return has been seen.
    least_high = worst_return + max(padding, _LEAST_PADDING * abs(worst_return))
    return worst_return, max(high + padding, least_high)


def checked_pair(name: str, value: Any) -> tuple[float, float]:
    """Return the argument `name` as two finite numbers, of which the lower must come first."""
    if not isinstance(value, tuple | list | np.ndarray) or len(value) != 2:
        raise ValueError(f"{name} is {value!r}; pass a pair (low, high)")
    low, high = (_checks.finite(f"a limit of {name}", limit) for limit in value)
    if low > high:
        raise ValueError(f"{name} is {value!r}; put the lower limit first")
    return low, high


def unmeasured(horizon: int, worst_return: float | None = None) -> ReturnSpec:
    """Return an automatic spec that has seen no episode yet."""
    return ReturnSpec(horizon, seen=(0, 0), worst_return=worst_return)


def declared(spec: Any) -> ReturnSpec | None:
    """Check a user's `spec=` argument. Return it, or None if it is "auto" or was left out."""
    if spec not in (None, AUTO) and not isinstance(spec, ReturnSpec):
        raise ValueError(f"spec is {spec!r}; pass a ReturnSpec or 'auto'")
    return None if spec == AUTO else spec


def check_goes_with_auto(spec: SpecLike | None, worst_return: float | None) -> None:
    """Refuse a `worst_return=` that is not a number, or that is given beside a declared spec."""
    if worst_return is None:
        return
    _checks.finite("worst_return", worst_return)
    if isinstance(spec, ReturnSpec) and spec.worst_return != worst_return:
        raise ValueError(_WORST_NEEDS_AUTO)


def of_env(env: EnvLike, spec: SpecLike | None, worst_return: float | None = None) -> ReturnSpec:
    """Return the spec that a user's `spec=` and `worst_return=` stand for in an env.

    A declared spec comes first, and the env's own spec second, which `worst_return` can only
    tighten. Failing both, "auto" or a `worst_return` gives an automatic spec, whose range the
    caller must still measure.
    """
    check_goes_with_auto(spec, worst_return)
    given = declared(spec)
    if given is not None:
        return given
    try:
        own = ReturnSpec.for_env(env)
    except limits.UnknownLimits:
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
    if own.clip:
        # With the tighter range, a return below `worst_return` would be clipped and not noticed.
        return own
    return replace(own, return_range=(worst_return, own.high))
