"""The options of a gate. Their defaults, their validation and their stored form are all here."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, TypedDict

from safe_rl import _checks
from safe_rl.estimators.table import EstimatorLike
from safe_rl.evaluation.method import Method
from safe_rl.gate import tries
from safe_rl.objectives import constraints as limits
from safe_rl.objectives.comparators import (
    BEST_ACTION,
    INCUMBENT,
    Comparator,
    checked_limit,
    comparator_for,
    limit_to_state,
)
from safe_rl.objectives.constraints import BEST, INITIAL, ConstraintsLike, return_constraint

_PER_CENT = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*%\s*")


class GateKeywords(TypedDict, total=False):
    """`GateKeywords` types the `**gate_options` that a caller hands on to `GateOptions`."""

    constraints: ConstraintsLike
    estimator: EstimatorLike
    bound: str
    margin: float | str
    budget: str
    max_ratio: float | None


@dataclass(frozen=True)
class GateOptions:
    """`GateOptions` holds the validated settings of a gate. `SafetyGate` describes each of them.

    An agent's gate takes more than `SafetyGate(...)` does: `rho_minus` may be "initial" or "best",
    and `margin` may be a share such as "5%". A `Floor` turns those into numbers before each test.

    Attributes:
        constraints: The user's further limits, without the one that `rho_minus` stands for. They
            may be given in any form that `SafetyGate` takes, and become a tuple of `Constraint`.
    """

    rho_minus: Any
    delta: float = 0.05
    _: KW_ONLY
    constraints: Sequence[Any] = ()
    estimator: EstimatorLike = "auto"
    bound: str = "gaffke"
    seed: int | None = 0
    margin: float | str = 0.0
    budget: str = "test"
    max_ratio: float | None = None

    def __post_init__(self) -> None:
        self._check_floor()
        rho_minus = self.rho_minus if self.moves else checked_limit("rho_minus", self.rho_minus)
        checked = {
            "rho_minus": rho_minus,
            "margin": _number_or_text(self.margin),
            "constraints": limits.checked(self.constraints),
            "delta": _checks.fraction("delta", self.delta),
            "budget": _checks.choice("budget", self.budget, ("test", "run")),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        comparators = [self.comparator, *(each.comparator for each in self.constraints)]
        if self.method.bound.needs_weights and any(each.is_policy for each in comparators):
            raise ValueError(f"{self.bound} clips whole-episode weights; use a numeric rho_minus")

    def _check_floor(self) -> None:
        """Refuse a `rho_minus` and a `margin` that make no sense, alone or together."""
        is_share = self.margin_share is not None
        if self.moves:
            if not is_share and _checks.finite("margin", self.margin) < 0:
                raise ValueError(
                    f"margin is {self.margin}; pass the loss that is tolerated, at least 0"
                )
        elif isinstance(self.rho_minus, str) and self.rho_minus not in (INCUMBENT, BEST_ACTION):
            raise ValueError(
                f"rho_minus is {self.rho_minus!r}; pass a number, 'incumbent', 'initial' or 'best'"
            )
        elif not is_share:
            return_constraint(self.rho_minus, self.margin)
        elif self.rho_minus != INCUMBENT:
            raise ValueError("a margin goes with rho_minus='incumbent'; lower rho_minus instead")

    def check_needs_no_log(self, who: str) -> None:
        """Refuse options that only a gate can test, on a log. `who` is for the error."""
        on_return = [] if self.needs_measuring else [return_constraint(self.rho_minus, self.margin)]
        limits.check_needs_no_log([*on_return, *self.constraints], who)

    @cached_property
    def method(self) -> Method:
        """The estimator and the bound that the options name."""
        return Method.named(
            estimator=self.estimator, bound=self.bound, seed=self.seed, max_ratio=self.max_ratio
        )

    @property
    def comparator(self) -> Comparator:
        """What the candidate's return is compared with."""
        return comparator_for(self.rho_minus)

    @property
    def moves(self) -> bool:
        """Whether `rho_minus` is "initial" or "best", so that an agent measures the floor."""
        return isinstance(self.rho_minus, str) and self.rho_minus in (INITIAL, BEST)

    @property
    def margin_share(self) -> float | None:
        """The share that a margin such as "5%" stands for, or None for a margin in return units."""
        if not isinstance(self.margin, str):
            return None
        match = _PER_CENT.fullmatch(self.margin)
        if match is None or float(match[1]) > 100:
            raise ValueError(f"margin is {self.margin!r}; pass a number, or a share up to '100%'")
        return float(match[1]) / 100

    @property
    def needs_measuring(self) -> bool:
        """Whether the threshold depends on what an agent has measured."""
        return self.moves or self.margin_share is not None

    def delta_of(self, *, test_number: int, try_number: int = 1) -> float:
        """Return the δ of one test.

        Args:
            test_number: The test's place among all the gate's tests, counted from 1. With
                `budget="run"` the k-th gets δ/(k(k+1)), and those shares add up to δ.
            try_number: The test's place among those of the same candidate, counted from 1.
        """
        delta = self.delta
        if self.budget == "run":
            delta = self.delta / (test_number * (test_number + 1))
        return min(delta, tries.delta_of_try(self.delta, try_number))

    @property
    def terms(self) -> dict[str, object]:
        """The options that say what a pass means, as plain values. Only the seed is left out."""
        return {
            "rho_minus": limit_to_state(self.rho_minus),
            "delta": self.delta,
            "margin": self.margin,
            "budget": self.budget,
            "estimator": self.method.estimator.to_state(),
            "bound": self.method.bound.name,
            "max_ratio": self.method.max_ratio,
            "constraints": [limits.to_state(each) for each in self.constraints],
        }

    def to_state(self) -> dict[str, Any]:
        """Return the options in their stored form."""
        return self.terms | {"seed": self.method.seed}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "GateOptions":
        """Rebuild the options from what `to_state` returned."""
        constraints = [limits.from_state(each) for each in state.get("constraints", ())]
        return cls(**{**state, "constraints": constraints})


def _number_or_text(value: float | str) -> float | str:
    """Return text unchanged, and any kind of number as a float, which JSON can store."""
    return value if isinstance(value, str) else float(value)
