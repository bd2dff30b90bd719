"""What a candidate must satisfy. `rho_minus` is a constraint on the return."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

from gymnasium import Space

from safe_rl import _checks
from safe_rl._cells import Cell, find
from safe_rl.data import signals
from safe_rl.data.returns import ReturnSpec, checked_pair
from safe_rl.data.signals import Group, Wanted
from safe_rl.estimators.base import Quantity
from safe_rl.objectives.outcomes import Negated, Outcome, Return
from safe_rl.objectives.statistics import RETURN, Happens, Reaches, Shortfall, Sum, Total, between

INCUMBENT, INITIAL, BEST = "incumbent", "initial", "best"
MEAN = "mean"
_MEDIAN = 0.5  # a tail holds at most this share of the episodes


@dataclass(frozen=True, repr=False)
class Constraint:
    """A limit on a statistic of the return or of a signal, which a pass must also certify.

    Args:
        outcome: "return", or the name of a signal: a key of the env's `info`, or a log's column.
            A signal is summed over the episode, without discount.
        at_least: A number; for a mean or a chance, also "incumbent".
        at_most: In place of that, a limit from above.
        margin: With "incumbent", how much worse is tolerated.
        statistic: "mean"; "chance" that it is nonzero at some step; the `alpha`-"quantile"; or
            "cvar", the mean of the worst `alpha` of the episodes.
        alpha: For a quantile or CVaR. It must name the harmful tail: at most 0.5, or for a
            quantile with `at_most`, at least 0.5.
        limits: The least and the greatest sum of an episode. A signal's mean and CVaR need them.
        where: Only the episodes that start with these values, such as `{"country": "DE"}`. A list
            allows any of its values. They must be fixed before the first action.

    Examples:
        >>> import safe_rl as srl
        >>> env, limit = "SafeRL/HazardRoad-v0", srl.Constraint("cost", at_most=1, limits=(0, 10))
        >>> policy = srl.baseline_policy(env)
        >>> data = srl.collect(env, policy, 500, seed=0, signals=["cost"])
        >>> decision = srl.SafetyGate(5, constraints=[limit]).test(policy, data)
        >>> [(str(check.constraint), check.passed) for check in decision.checks]
        [('expected return >= 5', True), ('expected cost <= 1', True)]
    """

    outcome: str
    _: KW_ONLY
    at_least: float | str | None = None
    at_most: float | str | None = None
    margin: float = 0.0
    statistic: str = MEAN
    alpha: float | None = None
    limits: tuple[float, float] | None = None
    where: Mapping[str, Cell | Sequence[Cell]] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.outcome, str) or not self.outcome.strip():
            raise ValueError(f"outcome is {self.outcome!r}; pass 'return' or a signal's name")
        if (self.at_least is None) == (self.at_most is None):
            raise ValueError(f"give the constraint on {self.outcome} either at_least or at_most")
        _checks.choice("statistic", self.statistic, STATISTICS)
        side = "at_least" if self.at_most is None else "at_most"
        tidy: dict[str, Any] = {"margin": _checks.finite("margin", self.margin)}
        if isinstance(self.limit, str) and self.limit != INCUMBENT:
            raise ValueError(f"{side} is {self.limit!r}; pass a number or 'incumbent'")
        if not self.relative:
            tidy[side] = _checks.finite(side, self.limit)
            if self.margin:
                raise ValueError(f"a margin goes with 'incumbent'; change {side} instead")
        if self.limits is not None:
            tidy["limits"] = low, high = checked_pair("limits", self.limits)
            if low == high:
                raise ValueError(f"limits is {self.limits!r}; leave room between the two")
        if self.where is not None:
            terms = Group.of(self.where).terms
            tidy["where"] = {name: x[0] if len(x) == 1 else list(x) for name, x in terms}
        if self._kind.of_tail:
            tidy["alpha"] = _checks.fraction(f"a {self.statistic}'s alpha", self.alpha)
        vars(self).update(tidy)
        self._check_statistic()
        check_groups([self])

    def _check_statistic(self) -> None:
        kind, name = self._kind, self.outcome
        if kind.of_tail and self.relative:
            raise ValueError(
                f"a {self.statistic} takes a number: the incumbent's episodes do not bound a "
                "difference of quantiles or of CVaRs"
            )
        if not kind.of_tail and self.alpha is not None:
            raise ValueError("alpha goes with statistic='quantile' or 'cvar'; leave it out")
        if kind.needs_limits and self.limits is None and name != RETURN:
            raise ValueError(
                f"the {self.statistic} of {name} needs limits=(low, high): the least and the "
                "greatest sum that an episode can have"
            )
        if kind is _CHANCE and not (self.relative or 0 <= self.threshold <= 1):
            raise ValueError(f"a chance of {self.limit} is outside [0, 1]; write 1% as 0.01")
        if self.alpha is not None:
            self._check_tail(self.alpha)

    def _check_tail(self, alpha: float) -> None:
        """Refuse an alpha that names the harmless side, where 1 − alpha was surely meant."""
        side, worst = ("at_least", "lowest") if self.at_most is None else ("at_most", "highest")
        if self._on_a_share and self._share < _MEDIAN:
            raise ValueError(
                f"{side} on the {alpha:g}-quantile would leave most episodes free; to limit all "
                f"but the {worst} {100 * self._share:g}%, pass alpha={1 - alpha:g}"
            )
        if not self._on_a_share and alpha > _MEDIAN:
            raise ValueError(
                f"CVaR's alpha is the share of the worst episodes, so {alpha:g} would average over "
                f"most of them; for the {worst} {100 * (1 - alpha):g}%, pass alpha={1 - alpha:g}"
            )

    def __hash__(self) -> int:
        return hash((self.outcome, self.statistic, self.limit))

    def __repr__(self) -> str:
        given = [f for f in dataclasses.fields(self)[1:] if getattr(self, f.name) != f.default]
        options = "".join(f", {f.name}={getattr(self, f.name)!r}" for f in given)
        return f"Constraint({self.outcome!r}{options})"

    def __str__(self) -> str:
        what = self._kind.words.format(name=self.outcome, alpha=self.alpha)
        limit = f"{self.limit:g}" if not self.relative else "the incumbent's"
        margin = f" {self.threshold:+g}" if self.margin else ""
        return f"{what} {self._relation} {limit}{margin}{self._within}"

    @property
    def limit(self) -> Any:
        """Whichever of `at_least` and `at_most` is set."""
        return self.at_least if self.at_most is None else self.at_most

    @property
    def relative(self) -> bool:
        """Whether it concerns the change from the policy that logged the episodes."""
        return isinstance(self.limit, str)

    @property
    def threshold(self) -> float:
        """What its bound must reach or stay within. A quantile's bound is on a chance."""
        if self._on_a_share:
            return self._share
        return 0.0 - self._side * self.margin if self.relative else float(self.limit)

    @property
    def subject(self) -> str:
        """What its bound is on, in words."""
        what = self._kind.words.format(name=self.outcome, alpha=self.alpha)
        if self._on_a_share:
            what = f"P({self.outcome} {self._relation} {self.limit:g})"
        return what + self._within

    @property
    def _kind(self) -> "_Kind":
        return STATISTICS[self.statistic]

    @property
    def _on_a_share(self) -> bool:
        """Whether its bound is on the share of episodes that keep to the limit."""
        return self._kind is _QUANTILE

    @property
    def _side(self) -> int:
        return 1 if self.at_most is None else -1

    @property
    def _relation(self) -> str:
        return ">=" if self.at_most is None else "<="

    @property
    def _share(self) -> float:
        """Of the episodes that must keep to a quantile's limit."""
        return 1 - (self.alpha or 0) if self.at_most is None else self.alpha or 0

    @property
    def _within(self) -> str:
        return f" where {Group.of(self.where)}" if self.where else ""

    @classmethod
    def _floor(cls, rho_minus: Any, margin: Any = 0.0) -> "Constraint":
        """The one that `rho_minus` stands for, with errors in its terms."""
        if rho_minus in (INITIAL, BEST) or str(margin).endswith("%"):
            raise ValueError(
                "'initial', 'best' and margins in per cent are measured by Daedalus and SafePPO "
                "as they learn; here, pass a number or 'incumbent', and a margin in return units"
            )
        if isinstance(rho_minus, str) and rho_minus != INCUMBENT:
            raise ValueError(f"rho_minus is {rho_minus!r}; pass a number or 'incumbent'")
        if rho_minus != INCUMBENT:
            _checks.finite("rho_minus", rho_minus)
            if _checks.finite("margin", margin):
                raise ValueError(
                    "a margin goes with rho_minus='incumbent'; lower rho_minus instead"
                )
        return cls(RETURN, at_least=rho_minus, margin=margin)


ConstraintsLike: TypeAlias = Sequence[Constraint | Mapping[str, object]]
"""Constraints, or the arguments of each as a mapping."""


def _mean(c: Constraint, spec: ReturnSpec) -> Outcome:
    if c.limits is None:
        return Return(spec) if c._side > 0 else Negated.of(Return(spec))
    ends = (c._side * end for end in c.limits)
    return Sum(between(spec.horizon, *ends), Total(c.outcome, c.limits), c._side)


def _chance(c: Constraint, spec: ReturnSpec) -> Outcome:
    return Happens(between(spec.horizon, 0, c._side), Total(c.outcome, unsigned=True), c._side)


def _quantile(c: Constraint, spec: ReturnSpec) -> Outcome:
    total = Total(c.outcome, c.limits)
    return Reaches(between(spec.horizon, 0, 1), total, c._side, c._side * c.limit)


def _cvar(c: Constraint, spec: ReturnSpec) -> Outcome:
    if c.limits is None and spec.automatic:
        raise ValueError(
            "CVaR needs limits on the return that you declared, since an automatic range would "
            "hide the very losses that it concerns; pass limits=(low, high), or a ReturnSpec"
        )
    total = Total(c.outcome, c.limits or (spec.low, spec.high), spec.clip and not c.limits)
    low, high = sorted(c._side * end for end in total.limits or ())
    least = min(max(c._side * c.limit, low), high)
    outcome = Shortfall(spec, total, c._side, c.alpha or 1, c._side * c.limit, high)
    return outcome.at(least + (high - least) / 4)


@dataclass(frozen=True)
class _Kind:
    """A statistic: the outcome whose mean bounds it, and what it needs."""

    outcome: Callable[[Constraint, ReturnSpec], Outcome]
    words: str
    needs_limits: bool = False
    of_tail: bool = False


_CHANCE = _Kind(_chance, "chance of any {name}")
_QUANTILE = _Kind(_quantile, "{alpha:g}-quantile of {name}", of_tail=True)
STATISTICS = {
    MEAN: _Kind(_mean, "expected {name}", needs_limits=True),
    "chance": _CHANCE,
    "quantile": _QUANTILE,
    "cvar": _Kind(_cvar, "CVaR({alpha:g}) of {name}", needs_limits=True, of_tail=True),
}


@dataclass(frozen=True)
class MeanFloor:
    """A constraint as a floor under a mean, which is all that the bounds know of.

    Attributes:
        eased: It asks only for a step towards the limit, from the policy that logged.
    """

    constraint: Constraint
    eased: bool = False

    @property
    def sign(self) -> int:
        """−1 if that mean is minus what the constraint's `subject` names."""
        return 1 if self.constraint._on_a_share else self.constraint._side

    @property
    def floor(self) -> float:
        """What the lower bound must reach."""
        return 0.0 if self.eased else 0.0 + self.sign * self.constraint.threshold

    def quantity(self, spec: ReturnSpec, pivot: float | None = None) -> Quantity:
        """What is bounded, for episodes logged under `spec`; with CVaR's ν, if that is chosen."""
        c = self.constraint
        outcome, group = c._kind.outcome(c, spec), Group.of(c.where) if c.where else None
        outcome = outcome if pivot is None else outcome.at(pivot)
        return Quantity(outcome, c.relative or self.eased, group)

    def level(self, quantity: Quantity) -> float:
        """The floor in that quantity's normalised units."""
        return quantity.normalise(self.floor)

    def best(self, spec: ReturnSpec) -> float:
        """The greatest value that the mean could have."""
        outcome, relative = (quantity := self.quantity(spec)).outcome, quantity.relative
        if isinstance(outcome, Shortfall) and not relative:
            return max(outcome.sign * end for end in outcome.total.limits or ())
        return quantity.in_user_units(1)

    def check_reachable(self, spec: ReturnSpec) -> None:
        """Refuse a limit that no number of episodes could certify."""
        if self.floor >= self.best(spec):
            raise ValueError(
                f"the constraint '{self.constraint}' is unreachable: its bound can only approach "
                f"{0.0 + self.sign * self.best(spec):g}; leave some room"
            )


def checked(constraints: Any) -> tuple[Constraint, ...]:
    """A `constraints=` argument."""
    single = isinstance(constraints, Constraint | Mapping | str)
    if not (single or isinstance(constraints or (), Iterable)):
        raise ValueError(f"constraints is {constraints!r}; pass a list of Constraint")
    found = tuple(map(_checked, [constraints] if single else constraints or ()))
    check_groups(found)
    return found


def _checked(item: Any) -> Constraint:
    if isinstance(item, Constraint):
        return item
    if not isinstance(item, Mapping) or "outcome" not in item:
        raise ValueError(
            f"constraints holds {item!r}; pass a Constraint, or its arguments as a mapping such "
            "as {'outcome': 'cost', 'at_most': 25, 'limits': [0, 100]}"
        )
    known = [field.name for field in dataclasses.fields(Constraint)]
    return Constraint(**{_checks.choice("constraint option", k, known): v for k, v in item.items()})


def to_state(constraint: Constraint) -> dict[str, Any]:
    """Plain values for JSON and YAML, which `checked` and `from_state` read."""
    keys = ("outcome", "at_least", "at_most", "margin", "statistic", "alpha", "where")
    state = {key: getattr(constraint, key) for key in keys}
    state["limits"] = constraint.limits and list(constraint.limits)
    return {key: value for key, value in state.items() if value is not None}


def from_state(state: Mapping[str, Any]) -> Constraint:
    """Rebuild a stored constraint. Files of format 2 may hold an alpha that is refused today."""
    if "alpha" not in state:
        return Constraint(**state)
    constraint = Constraint(**{**state, "alpha": _MEDIAN})
    object.__setattr__(constraint, "alpha", _checks.fraction("alpha", state["alpha"]))
    return constraint


def check_groups(constraints: Sequence[Constraint]) -> None:
    """Refuse a subgroup that is defined by a signal which some constraint limits."""
    for name in (name for c in constraints for name in c.where or ()):
        if find(name, (c.outcome for c in constraints)):
            raise signals.after_acting(name, "a signal")


def wanted(constraints: Sequence[Constraint], observations: Space) -> Wanted:
    """What a collection must keep of an env's `info` for these constraints."""
    groups = (name for c in constraints for name in c.where or ())
    return Wanted(
        tuple(c.outcome for c in constraints if c.outcome != RETURN),
        tuple(name for name in groups if not signals.observed(name, observations)),
    )
