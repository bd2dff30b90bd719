"""What a return is, and the limits that every bound rests on."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from safe_rl import _checks, _trees
from safe_rl._types import EnvLike
from safe_rl.environment import limits

MAX_HORIZON = 10_000_000
AUTO = "auto"
_PADDING = 0.1  # of the span, on each side of an automatic range
_NO_ROOM = 1e-9  # the padding of a span that is still empty
Returns = TypeVar("Returns", float, np.ndarray)
Span: TypeAlias = tuple[float, float]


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

    def __post_init__(self) -> None:
        horizon, gamma = _checks.count("horizon", self.horizon), _checks.finite("gamma", self.gamma)
        if horizon > MAX_HORIZON:
            raise ValueError(f"horizon is {horizon:,}; pass at most {MAX_HORIZON:,}")
        if not 0 < gamma <= 1:
            raise ValueError(f"gamma is {gamma}; pass a discount in (0, 1]")
        object.__setattr__(self, "horizon", horizon)
        object.__setattr__(self, "gamma", gamma)
        object.__setattr__(self, "clip", _checks.flag("clip", self.clip) or self.automatic)
        if self.seen is not None:
            low, high = checked_pair("seen", self.seen)
            room = max(_PADDING * (high - low), _NO_ROOM)
            object.__setattr__(self, "seen", (low, high))
            object.__setattr__(self, "return_range", (low - room, high + room))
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
        return replace(self, reward_range=rewards, return_range=returns, seen=seen)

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


def unmeasured(horizon: int) -> ReturnSpec:
    """An automatic spec that has seen no episode yet."""
    return ReturnSpec(horizon, seen=(0, 0))


def of_env(env: EnvLike, spec: SpecLike | None) -> ReturnSpec:
    """What a `spec=` argument stands for in an env. An automatic range is yet to be measured."""
    if spec != AUTO:
        return declared(spec) or ReturnSpec.for_env(env)
    try:
        return ReturnSpec.for_env(env)
    except limits.Unknown:
        return unmeasured(limits.horizon(env))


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
