"""What a candidate must satisfy. `rho_minus` is a constraint on the return."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from safe_rl import _checks
from safe_rl.estimators.base import Quantity
from safe_rl.outcomes import Outcome, Return
from safe_rl.returns import ReturnSpec

INCUMBENT, INITIAL, BEST = "incumbent", "initial", "best"
OUTCOMES: dict[str, Callable[[ReturnSpec], Outcome]] = {"return": Return}


@dataclass(frozen=True)
class Constraint:
    """A floor under an outcome's expected value.

    Attributes:
        outcome: A name in `OUTCOMES`.
        at_least: A number in the outcome's units, or "incumbent" for the logging policy's value.
        margin: With "incumbent", the loss that is tolerated.
    """

    outcome: str
    _: KW_ONLY
    at_least: float | str
    margin: float = 0.0

    def __post_init__(self) -> None:
        _checks.choice("outcome", self.outcome, OUTCOMES)
        if self.at_least in (INITIAL, BEST) or str(self.margin).endswith("%"):
            raise ValueError(
                "'initial', 'best' and margins in per cent are measured by Daedalus and SafePPO "
                "as they learn; here, pass a number or 'incumbent', and a margin in return units"
            )
        object.__setattr__(self, "margin", _checks.finite("margin", self.margin))
        if not self.relative:
            object.__setattr__(self, "at_least", _checks.finite("rho_minus", self.at_least))
            if self.margin:
                raise ValueError(
                    "a margin goes with rho_minus='incumbent'; lower rho_minus instead"
                )
        elif self.at_least != INCUMBENT:
            raise ValueError(f"rho_minus is {self.at_least!r}; pass a number or 'incumbent'")

    @property
    def relative(self) -> bool:
        """Whether it concerns the gain over the policy that logged the episodes."""
        return isinstance(self.at_least, str)

    @property
    def threshold(self) -> float:
        """What the lower bound must reach, in the outcome's units."""
        return 0.0 - self.margin if self.relative else float(self.at_least)

    def quantity(self, spec: ReturnSpec) -> Quantity:
        """What is bounded, for episodes logged under `spec`."""
        return Quantity(OUTCOMES[self.outcome](spec), self.relative)

    def level(self, spec: ReturnSpec, *, may_be_out_of_reach: bool = False) -> float:
        """The normalised threshold; by default an error if no policy could clear it."""
        quantity = self.quantity(spec)
        level, limits = quantity.normalise(self.threshold), quantity.outcome.spec
        if level >= 1 and not may_be_out_of_reach:
            raise ValueError(
                f"rho_minus={self.at_least} is unreachable: returns lie in "
                f"[{limits.low:g}, {limits.high:g}]; pass a lower one, in the env's own units"
            )
        return level
