"""Constraints, which say what a candidate must satisfy. `rho_minus` is the one on the return."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

from gymnasium import Space

from safe_rl import _checks
from safe_rl._cells import Cell, find
from safe_rl.data.returns import RETURN, ReturnSpec, checked_pair
from safe_rl.data.signals import InfoKeys
from safe_rl.data.subgroups import Group, observed, subgroup_after_acting_error
from safe_rl.objectives.comparators import (
    Comparator,
    LimitLike,
    OtherPolicy,
    OtherSubgroup,
    checked_limit,
    comparator_for,
    limit_to_state,
)
from safe_rl.objectives.outcomes import Negated, Outcome, Return
from safe_rl.objectives.statistics import (
    DiscountedTotal,
    Happens,
    Reaches,
    Shortfall,
    Sum,
    Total,
    TotalPerStep,
    between,
)

# The two values of `rho_minus` for which an agent measures the floor itself.
INITIAL = "initial"
BEST = "best"

MEAN = "mean"
_MEDIAN = 0.5  # a tail holds at most this share of the episodes
# Until episodes choose CVaR's ν, it lies this far along the way from the limit to the best total.
# The choice is arbitrary, and any ν is valid: a higher one widens the outcome's range, and a lower
# one leaves less room above the limit.
_DEFAULT_PIVOT_SHARE = 1 / 4

Where: TypeAlias = Mapping[str, Cell | Sequence[Cell] | Mapping[str, float]]
"""For each of some columns: a value, a list of values, or the ends of a range."""


@dataclass(frozen=True, repr=False)
class Constraint:
    """A `Constraint` limits a statistic of the return or of a signal. A pass must certify it too.

    Args:
        outcome: "return", or the name of a signal: a key of the env's `info`, or a log's column.
            A signal is summed over the episode.
        at_least: A limit from below, as a number. A mean or a chance also takes a policy's own
            value: "incumbent" for the policy that logged the episodes, or any policy or `Column`.
        at_most: A limit from above, in the same forms. Give either this or `at_least`.
        margin: Against a policy, how much worse than that policy the candidate may be.
        statistic: "mean" is the expected sum. "chance" is the chance that the outcome is nonzero
            at some step. "quantile" is the `alpha`-quantile of the sum. "cvar" is the mean over
            the worst `alpha` of the episodes.
        alpha: For a quantile or CVaR. It must name the harmful tail: at most 0.5, or for a
            quantile with `at_most`, at least 0.5.
        limits: The least and the greatest sum of an episode. A signal's mean and CVaR need them.
        where: A subgroup, such as `{"country": "DE"}`. Only episodes that start with these values
            count, and a list allows any of its values. A range of numbers is a mapping with
            "at_least" or "above", and "at_most" or "below". The values must be fixed before the
            first action.
        minus: A second subgroup. The limit is then on the gap: the mean or the chance in `where`,
            less that in this one.
        gamma: A discount for a signal's sum.
        per_step: Divide each episode's sum by its number of steps. `limits` concern the result.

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
    at_least: LimitLike | None = None
    at_most: LimitLike | None = None
    margin: float = 0.0
    statistic: str = MEAN
    alpha: float | None = None
    limits: tuple[float, float] | None = None
    where: Where | None = None
    minus: Where | None = None
    gamma: float | None = None
    per_step: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.outcome, str) or not self.outcome.strip():
            raise ValueError(f"outcome is {self.outcome!r}; pass 'return' or a signal's name")
        if (self.at_least is None) == (self.at_most is None):
            raise ValueError(f"give the constraint on {self.outcome} either at_least or at_most")
        _checks.choice("statistic", self.statistic, STATISTICS)
        for name, value in self._checked_fields().items():
            object.__setattr__(self, name, value)
        self._check_statistic()
        self._check_total()
        self._check_gap()
        check_groups([self])

    def _checked_fields(self) -> dict[str, Any]:
        """Validate the numbers and the subgroup, and return them in one form that can be stored."""
        side = self._side_name
        fields: dict[str, Any] = {
            "margin": _checks.finite("margin", self.margin),
            "per_step": _checks.flag("per_step", self.per_step),
            side: checked_limit(side, self.limit),
        }
        if self.margin and not comparator_for(fields[side]).is_policy:
            raise ValueError(f"a margin goes with 'incumbent' or a policy; change {side} instead")
        if self.gamma is not None:
            fields["gamma"] = _checks.fraction("gamma", self.gamma, closed=True)
        if self.limits is not None:
            low, high = checked_pair("limits", self.limits)
            if low == high:
                raise ValueError(f"limits is {self.limits!r}; leave room between the two")
            fields["limits"] = (low, high)
        if self.where is not None:
            fields["where"] = Group.of(self.where).to_where()
        if self.minus is not None:
            fields["minus"] = Group.of(self.minus).to_where()
        if self._statistic.of_tail:
            fields["alpha"] = _checks.fraction(f"a {self.statistic}'s alpha", self.alpha)
        return fields

    def _check_statistic(self) -> None:
        """Refuse arguments that the statistic cannot use, and require those that it needs."""
        statistic = self._statistic
        compares = self.comparator.is_difference
        if statistic.of_tail and compares:
            raise ValueError(
                f"a {self.statistic} takes a number, and no minus=: episodes do not bound a "
                "difference of quantiles or of CVaRs"
            )
        if not statistic.of_tail and self.alpha is not None:
            raise ValueError("alpha goes with statistic='quantile' or 'cvar'; leave it out")
        has_known_limits = self.limits is not None or (self.outcome == RETURN and not self.per_step)
        if statistic.needs_limits and not has_known_limits:
            raise ValueError(
                f"the {self.statistic} of {self.total.subject} needs limits=(low, high): the "
                "least and the greatest sum that an episode can have"
            )
        if statistic.is_probability and not compares and not 0 <= self.threshold <= 1:
            raise ValueError(f"a chance of {self.limit} is outside [0, 1]; write 1% as 0.01")
        if self.alpha is not None:
            self._check_tail(self.alpha)

    def _check_total(self) -> None:
        """Refuse a `gamma` or a `per_step` that would be ignored or ambiguous."""
        if self.gamma is not None and self.outcome == RETURN:
            raise ValueError("gamma discounts a signal; the return's discount is the ReturnSpec's")
        if self.gamma is not None and self.per_step:
            raise ValueError("give either gamma or per_step")
        if self._statistic.is_probability and (self.gamma is not None or self.per_step):
            raise ValueError("a chance concerns any one step; leave gamma and per_step out")

    def _check_gap(self) -> None:
        """Refuse a second subgroup without a first one, or with a policy as the limit."""
        if self.minus is None:
            return
        if self.where is None:
            raise ValueError("minus= is the second subgroup of a gap; give the first as where=")
        if not isinstance(self.limit, float):
            raise ValueError(f"the gap between two subgroups takes a number as {self._side_name}")

    def _check_tail(self, alpha: float) -> None:
        """Refuse an alpha that names the harmless side, where 1 − alpha was surely meant."""
        worst = "lowest" if self.at_most is None else "highest"
        if self.bounds_a_share and self._required_share < _MEDIAN:
            raise ValueError(
                f"{self._side_name} on the {alpha:g}-quantile would leave most episodes free; to "
                f"limit all but the {worst} {100 * self._required_share:g}%, "
                f"pass alpha={1 - alpha:g}"
            )
        if not self.bounds_a_share and alpha > _MEDIAN:
            raise ValueError(
                f"CVaR's alpha is the share of the worst episodes, so {alpha:g} would average over "
                f"most of them; for the {worst} {100 * (1 - alpha):g}%, pass alpha={1 - alpha:g}"
            )

    def __hash__(self) -> int:
        # `where` is a dict, so the hash that a dataclass generates would fail.
        return hash((self.outcome, self.statistic, self.limit))

    def __repr__(self) -> str:
        arguments = [repr(self.outcome)]
        for option in dataclasses.fields(self)[1:]:
            value = getattr(self, option.name)
            if value != option.default:
                arguments.append(f"{option.name}={value!r}")
        return f"Constraint({', '.join(arguments)})"

    def __str__(self) -> str:
        limit = self.comparator.describe(self.limit)
        margin = f" {self.threshold:+g}" if self.margin else ""
        if self.minus is not None:
            return f"{self.subject} {self._relation} {limit}"
        return f"{self._statistic_in_words} {self._relation} {limit}{margin}{self._where_clause}"

    @property
    def total(self) -> Total:
        """What the constraint adds up over an episode."""
        if self.gamma is not None:
            return DiscountedTotal(self.outcome, self.limits, gamma=self.gamma)
        kind = TotalPerStep if self.per_step else Total
        return kind(self.outcome, self.limits)

    @property
    def limit(self) -> Any:
        """The value of `at_least` or of `at_most`, whichever is set."""
        return self.at_least if self.at_most is None else self.at_most

    @property
    def direction(self) -> int:
        """The direction that is better: 1 with `at_least`, and −1 with `at_most`."""
        return 1 if self.at_most is None else -1

    @property
    def comparator(self) -> Comparator:
        """What the candidate is compared with: a number, a policy or a second subgroup."""
        if self.minus is not None:
            return OtherSubgroup(Group.of(self.minus))
        return comparator_for(self.limit)

    @property
    def relative(self) -> bool:
        """Whether the constraint concerns the change from another policy."""
        return self.comparator.is_policy

    @property
    def bounds_a_share(self) -> bool:
        """Whether the bound is on the share of episodes that keep to the limit, as a quantile's."""
        return self._statistic.bounds_a_share

    @property
    def threshold(self) -> float:
        """The number that the bound must reach or stay within. For a quantile it is a share."""
        if self.bounds_a_share:
            return self._required_share
        return self.comparator.threshold(self.limit, margin=self.margin, direction=self.direction)

    @property
    def cannot_bind(self) -> bool:
        """Whether the limit lies beyond the declared `limits`, so that every policy meets it."""
        if self.limits is None or self.comparator.is_difference or self._statistic.is_probability:
            return False
        low, high = self.limits
        return bool(self.limit <= low if self.direction > 0 else self.limit >= high)

    @property
    def subject(self) -> str:
        """What the constraint's bound is on, in words."""
        if self.bounds_a_share:
            return f"P({self.total.subject} {self._relation} {self.limit:g}){self._where_clause}"
        second = f", less that where {Group.of(self.minus)}," if self.minus else ""
        return self._statistic_in_words + self._where_clause + second

    @property
    def _statistic(self) -> "Statistic":
        return STATISTICS[self.statistic]

    @property
    def _required_share(self) -> float:
        """The share of the episodes that must keep to a quantile's limit."""
        alpha = self.alpha or 0
        return 1 - alpha if self.at_most is None else alpha

    @property
    def _statistic_in_words(self) -> str:
        return self._statistic.words.format(name=self.total.subject, alpha=self.alpha)

    @property
    def _side_name(self) -> str:
        return "at_least" if self.at_most is None else "at_most"

    @property
    def _relation(self) -> str:
        return ">=" if self.at_most is None else "<="

    @property
    def _where_clause(self) -> str:
        return f" where {Group.of(self.where)}" if self.where else ""


ConstraintsLike: TypeAlias = Sequence[Constraint | Mapping[str, object]]
"""Constraints, or the arguments of each as a mapping."""


@dataclass(frozen=True)
class Statistic:
    """A `Statistic` tells how to certify one value of a constraint's `statistic` argument.

    The bounds know only how to bound a mean from below. So each statistic names an outcome, whose
    mean reaches the constraint's threshold only if the constraint holds. To add a statistic, write
    the function that builds its outcome, and add a row to `STATISTICS`.

    Attributes:
        outcome: Builds that outcome from a constraint and the spec of the episodes. More must be
            better, so the outcome is negated where the constraint's `direction` is −1.
        words: How messages name the statistic. `{name}` and `{alpha}` are filled in.
        needs_limits: Whether a constraint on a signal must declare `limits`.
        of_tail: Whether the statistic takes `alpha`. Such a statistic cannot be compared with
            the incumbent's.
        is_probability: Whether a numeric limit must lie in [0, 1].
        bounds_a_share: Whether the outcome is 1 for an episode that keeps to the limit and 0 for
            any other. Its mean must then reach the share that `alpha` asks for.
    """

    outcome: Callable[[Constraint, ReturnSpec], Outcome]
    words: str
    needs_limits: bool = False
    of_tail: bool = False
    is_probability: bool = False
    bounds_a_share: bool = False


def _mean(constraint: Constraint, spec: ReturnSpec) -> Outcome:
    sign = constraint.direction
    if constraint.limits is None:  # only the return may go without, since the spec has its limits
        return Return(spec) if sign > 0 else Negated.of(Return(spec))
    low, high = constraint.limits
    return Sum(
        spec=between(spec.horizon, sign * low, sign * high),
        total=constraint.total,
        sign=sign,
    )


def _chance(constraint: Constraint, spec: ReturnSpec) -> Outcome:
    return Happens(
        spec=between(spec.horizon, 0, constraint.direction),
        total=Total(constraint.outcome, unsigned=True),
        sign=constraint.direction,
    )


def _quantile(constraint: Constraint, spec: ReturnSpec) -> Outcome:
    return Reaches(
        spec=between(spec.horizon, 0, 1),
        total=constraint.total,
        sign=constraint.direction,
        mark=constraint.direction * constraint.limit,
    )


def _cvar(constraint: Constraint, spec: ReturnSpec) -> Outcome:
    if constraint.limits is not None:
        total = constraint.total
    elif spec.automatic:
        raise ValueError(
            "CVaR needs limits on the return that you declared, since an automatic range would "
            "hide the very losses that it concerns; pass limits=(low, high), or a ReturnSpec"
        )
    else:
        total = Total(constraint.outcome, (spec.low, spec.high), clip=spec.clip)
    goal = constraint.direction * constraint.limit
    # `at` replaces both the pivot and the spec that are given here.
    outcome = Shortfall(
        spec=spec,
        total=total,
        sign=constraint.direction,
        alpha=constraint.alpha or 1,
        goal=goal,
        pivot=goal,
    )
    worst, best = outcome.signed_limits
    least_pivot = min(max(goal, worst), best)
    return outcome.at(least_pivot + (best - least_pivot) * _DEFAULT_PIVOT_SHARE)


STATISTICS = {
    MEAN: Statistic(_mean, "expected {name}", needs_limits=True),
    "chance": Statistic(_chance, "chance of any {name}", is_probability=True),
    "quantile": Statistic(
        _quantile, "{alpha:g}-quantile of {name}", of_tail=True, bounds_a_share=True
    ),
    "cvar": Statistic(_cvar, "CVaR({alpha:g}) of {name}", needs_limits=True, of_tail=True),
}


def return_constraint(rho_minus: Any, margin: Any = 0.0) -> Constraint:
    """Return the constraint that `rho_minus` and `margin` stand for. Errors use those two names."""
    is_measured = isinstance(rho_minus, str) and rho_minus in (INITIAL, BEST)
    if is_measured or str(margin).endswith("%"):
        raise ValueError(
            "'initial', 'best' and margins in per cent are measured by Daedalus and SafePPO "
            "as they learn; here, pass a number or 'incumbent', and a margin in return units"
        )
    limit: Any = checked_limit("rho_minus", rho_minus)
    if not comparator_for(limit).is_policy and _checks.finite("margin", margin):
        raise ValueError(
            "a margin goes with rho_minus='incumbent' or a policy; lower rho_minus instead"
        )
    return Constraint(RETURN, at_least=limit, margin=margin)


def checked(constraints: Any) -> tuple[Constraint, ...]:
    """Validate a `constraints=` argument, and return its constraints. A single one is allowed."""
    if isinstance(constraints, Constraint | Mapping | str):
        constraints = [constraints]
    constraints = constraints or ()
    if not isinstance(constraints, Iterable):
        raise ValueError(f"constraints is {constraints!r}; pass a list of Constraint")
    found = tuple(_as_constraint(item) for item in constraints)
    check_groups(found)
    return found


def _as_constraint(item: Any) -> Constraint:
    if isinstance(item, Constraint):
        return item
    if not isinstance(item, Mapping) or "outcome" not in item:
        raise ValueError(
            f"constraints holds {item!r}; pass a Constraint, or its arguments as a mapping such "
            "as {'outcome': 'cost', 'at_most': 25, 'limits': [0, 100]}"
        )
    known = [field.name for field in dataclasses.fields(Constraint)]
    for name in item:
        _checks.choice("constraint option", name, known)
    return Constraint(**item)


def to_state(constraint: Constraint) -> dict[str, Any]:
    """Return a constraint as plain values for JSON and YAML, which `from_state` reads."""
    keys = ("outcome", "at_least", "at_most", "margin", "statistic", "alpha", "where", "minus")
    state = {key: getattr(constraint, key) for key in (*keys, "gamma")}
    for side in ("at_least", "at_most"):
        state[side] = limit_to_state(state[side])
    if constraint.per_step:
        state["per_step"] = True
    if constraint.limits is not None:
        state["limits"] = list(constraint.limits)
    return {key: value for key, value in state.items() if value is not None}


def from_state(state: Mapping[str, Any]) -> Constraint:
    """Rebuild a stored constraint."""
    if "alpha" not in state:
        return Constraint(**state)
    # Files of format 2 may hold an alpha on the harmless side, which the constructor refuses.
    constraint = Constraint(**{**state, "alpha": _MEDIAN})
    object.__setattr__(constraint, "alpha", _checks.fraction("alpha", state["alpha"]))
    return constraint


def check_groups(constraints: Sequence[Constraint]) -> None:
    """Refuse a subgroup that is defined by a signal which one of the constraints limits.

    A signal depends on the actions, so a policy could move its bad episodes out of the subgroup.
    """
    limited = [constraint.outcome for constraint in constraints]
    for name in group_columns(constraints):
        if find(name, limited):
            raise subgroup_after_acting_error(name, "a signal")


def wanted(constraints: Sequence[Constraint], observations: Space) -> InfoKeys:
    """Return the keys of an env's `info` that a collection must keep for these constraints."""
    signal_names = tuple(each.outcome for each in constraints if each.outcome != RETURN)
    group_names = tuple(
        name for name in group_columns(constraints) if not observed(name, observations)
    )
    return InfoKeys(signal_names, group_names)


def group_columns(constraints: Sequence[Constraint]) -> list[str]:
    """Return the names of the columns that define the constraints' subgroups."""
    return [name for each in constraints for name in (*(each.where or ()), *(each.minus or ()))]


def check_needs_no_log(constraints: Sequence[Constraint], who: str) -> None:
    """Refuse the constraints that only a gate can test, on a log.

    Args:
        constraints: The constraints, with the one that `rho_minus` stands for if it is known.
        who: What was given them, for the error.
    """
    for constraint in constraints:
        if isinstance(constraint.comparator, OtherPolicy | OtherSubgroup):
            raise ValueError(
                f"{who} cannot test '{constraint}', since it compares only with a number or with "
                "'incumbent'; test that on a log, with SafetyGate or improve"
            )
