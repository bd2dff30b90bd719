"""What a return is, and the limits that every bound rests on."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from safe_rl import _checks, _trees
from safe_rl._types import EnvLike
from safe_rl.environment import limits

MAX_HORIZON = 10_000_000
Returns = TypeVar("Returns", float, np.ndarray)


@dataclass(frozen=True)
class ReturnSpec:
    """The return Σ γᵗ·rₜ over the first `horizon` steps, with limits known before any data.

    Args:
        horizon: Longer episodes are cut here. Shorter ones go on with reward 0.
        reward_range: The least and greatest reward of a step. It is widened to include 0.
        gamma: The discount, in (0, 1].
        return_range: Tighter limits on the return than the rewards imply, if any are known.

    Examples:
        >>> import safe_rl as srl
        >>> spec = srl.ReturnSpec(3, reward_range=(0, 4), gamma=0.5)
        >>> spec.low, spec.high, spec.normalise(3.5)
        (0.0, 7.0, 0.5)
    """

    horizon: int
    reward_range: tuple[float, float]
    _: KW_ONLY
    gamma: float = 1.0
    return_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        horizon, gamma = _checks.count("horizon", self.horizon), _checks.finite("gamma", self.gamma)
        if horizon > MAX_HORIZON:
            raise ValueError(f"horizon is {horizon:,}; pass at most {MAX_HORIZON:,}")
        if not 0 < gamma <= 1:
            raise ValueError(f"gamma is {gamma}; pass a discount in (0, 1]")
        low, high = _pair("reward_range", self.reward_range)
        object.__setattr__(self, "horizon", horizon)
        object.__setattr__(self, "gamma", gamma)
        object.__setattr__(self, "reward_range", (min(low, 0.0), max(high, 0.0)))
        low, high = (float(reward * self.remaining[0]) for reward in self.reward_range)
        if self.return_range is not None:
            declared = _pair("return_range", self.return_range)
            low, high = max(low, declared[0]), min(high, declared[1])
        if low >= high:
            raise ValueError("reward_range and return_range leave no room for a return; widen them")
        object.__setattr__(self, "return_range", (low, high))

    @property
    def low(self) -> float:
        """The least return."""
        return _pair("return_range", self.return_range)[0]

    @property
    def high(self) -> float:
        """The greatest return."""
        return _pair("return_range", self.return_range)[1]

    @property
    def span(self) -> float:
        """The width of the return range."""
        return self.high - self.low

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

    def negated(self) -> "ReturnSpec":
        """The spec of the same episodes with every reward negated."""
        rewards = (-self.reward_range[1], -self.reward_range[0])
        returns = (-self.high, -self.low)
        return ReturnSpec(self.horizon, rewards, gamma=self.gamma, return_range=returns)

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


def _pair(name: str, value: Any) -> tuple[float, float]:
    if not isinstance(value, tuple | list | np.ndarray) or len(value) != 2:
        raise ValueError(f"{name} is {value!r}; pass a pair (low, high)")
    low, high = (_checks.finite(f"a limit of {name}", limit) for limit in value)
    if low > high:
        raise ValueError(f"{name} is {value!r}; put the lower limit first")
    return low, high


def declared(spec: Any) -> ReturnSpec | None:
    """A `spec=` argument, checked."""
    if spec is not None and not isinstance(spec, ReturnSpec):
        raise ValueError(f"spec is {spec!r}; pass a ReturnSpec")
    return spec
