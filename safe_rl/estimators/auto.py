"""`estimator="auto"`, which picks the estimator that is predicted to give the tightest bound.

It chooses among NPDIS, IS and the stopped, budgeted and modelled estimators, with their caps and
centres. Against another policy, it tunes the paired estimator or chooses for each side. The choice
uses training episodes only, and must never see the episodes that are tested. A poor choice then
gives a looser bound, but never a wrong one. The constants here are judgements, not derived. They
affect the test's power, and not its guarantee.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from safe_rl import identity
from safe_rl.bounds.base import BoundMethod
from safe_rl.bounds.gaffke import saddlepoint_bound, summarise
from safe_rl.data.labelled import has_features
from safe_rl.data.returns import ReturnSpec
from safe_rl.estimators import auto_paired
from safe_rl.estimators.base import Estimator, Plan
from safe_rl.estimators.budgeted import Budgeted, cached_corrections, corrections
from safe_rl.estimators.design import Design
from safe_rl.estimators.importance import IS
from safe_rl.estimators.modelled import MIN_EPISODES_FOR_MODEL, Modelled, fit_outcome_model
from safe_rl.estimators.paired_tables import PairedTables
from safe_rl.estimators.per_decision import NPDIS
from safe_rl.estimators.samples import Samples
from safe_rl.estimators.self_normalised import steadiest
from safe_rl.estimators.stopped import Stopped, fit_stop_chance, stop
from safe_rl.estimators.survey import NO_PILOT, Pilot, Survey
from safe_rl.estimators.trace import Trace
from safe_rl.estimators.two_sided import TwoSided
from safe_rl.estimators.weighted import weighted_mean
from safe_rl.objectives.outcomes import Outcome
from safe_rl.objectives.statistics import FunctionOfTotal

# A smaller log is better spent on the test alone, with no pilot set aside.
MIN_EPISODES_FOR_PILOT = 100
# With fewer training episodes in a subgroup, the choice for that subgroup uses all the episodes.
_MIN_EPISODES_IN_GROUP = 20
# Predicted losses are noisy, so the default stays unless a rival cuts its loss to this share.
_LOSS_SHARE_TO_REPLACE_DEFAULT = 0.75
# Options whose loss is within this factor of the least count as equally good.
_TIE_FACTOR = 1.1
# The caps that are tried. More of them would take longer to compare.
_NUM_CAPS = 9
# IS replaces NPDIS as the default if NPDIS's floor would cost the bound this much of the range.
_MAX_COST_OF_FLOOR = 0.1
# An anytime bound is looked at again as its log grows, and its estimator must not change between
# looks. So the default is chosen as if the log had this many episodes.
_SIZE_ASSUMED_FOR_ANYTIME = 1000


class Auto(Estimator):
    """`Auto` is a placeholder. `chosen_on` or `chosen_for` replaces it with a real estimator."""

    name = "auto"
    needs_support = False

    def samples(self, trace: Trace, outcome: Outcome, max_ratio: float = np.inf) -> Samples:
        raise ValueError(f"{self.name!r} chooses for a bound; name the estimator, such as cwpdis")

    def objection(self, bound: BoundMethod) -> None:
        return None

    def chosen_on(self, train: Trace, plan: Plan, size: int) -> Estimator:
        if plan.quantity.has_two_sides:
            return self._for_two_sides(train, plan, size)
        spec = plan.quantity.outcome.spec
        train, size = _in_subgroup(train, plan, size)
        if not self._can_compare_for(plan.bound) or not self._has_rivals(train, spec):
            return _default_estimator(plan.bound, spec, size)
        return self._choose(_Forecaster(train, plan, size))

    def chosen_for(self, survey: Survey, plan: Plan) -> tuple[Estimator, Pilot]:
        if plan.quantity.has_two_sides:
            return self._for_two_sides_of_log(survey, plan)
        spec = plan.quantity.outcome.spec
        default = _default_estimator(plan.bound, spec, survey.rough_size)
        if not self._can_compare_for(plan.bound):
            return default, NO_PILOT
        if survey.on_policy:
            return IS, NO_PILOT  # every weight is 1, so the samples are the outcomes themselves
        if not self._has_rivals(survey.first_episode_trace, spec):
            return default, NO_PILOT
        if survey.size < MIN_EPISODES_FOR_PILOT:
            return _default_estimator(plan.bound, spec, survey.size), NO_PILOT
        left_to_test = survey.size - len(survey.trace.data)
        return self.chosen_on(survey.trace, plan, left_to_test), survey.pilot

    def _for_two_sides(self, train: Trace, plan: Plan, size: int) -> Estimator:
        """Return the paired estimator where it applies, and otherwise one for each side."""
        spec = plan.quantity.outcome.spec
        # A search's trace may lack the candidate's table, which the test will have.
        if self._can_pair(train, plan) or (self._pairs(plan) and not self._has_rivals(train, spec)):
            train, size = _in_subgroup(train, plan, size)
            _, (_, other) = plan.quantity.sides(train)
            return auto_paired.tuned(train, other, plan, _independent_size(train, size))
        bound = _with_exact_default(plan.bound)
        first, second = (
            self.chosen_on(scored, Plan(side, bound, plan.delta), size)
            for side, scored in plan.quantity.sides(train)
        )
        return TwoSided(first, second)

    def _for_two_sides_of_log(self, survey: Survey, plan: Plan) -> tuple[Estimator, Pilot]:
        """Do what `chosen_for` does, for a gain over another policy or for a gap."""
        first_episode = survey.first_episode_trace
        is_paired = self._can_pair(first_episode, plan)
        sides = plan.quantity.sides(first_episode)
        has_choice = is_paired or (
            self._can_compare_for(plan.bound)
            and any(self._has_rivals(scored, side.outcome.spec) for side, scored in sides)
        )
        if has_choice and not plan.bound.anytime and survey.size >= MIN_EPISODES_FOR_PILOT:
            pilot = (
                survey.pilot_of(auto_paired.pilot_size(survey.size)) if is_paired else survey.pilot
            )
            train = survey.trace_on(pilot)
            return self.chosen_on(train, plan, survey.size - len(train.data)), pilot
        if is_paired:
            return auto_paired.UNTUNED, NO_PILOT
        bound = _with_exact_default(plan.bound)
        first, second = (
            _default_estimator(bound, side.outcome.spec, survey.rough_size) for side, _ in sides
        )
        return TwoSided(first, second), NO_PILOT

    def _pairs(self, plan: Plan) -> bool:
        """Return whether the paired estimator is among the choices for a plan."""
        return plan.quantity.comparator.is_policy and plan.quantity.outcome.spec.horizon == 1

    def _can_pair(self, trace: Trace, plan: Plan) -> bool:
        """Return whether the paired estimator has anything to go on. No outcome bears on that."""
        if not self._pairs(plan):
            return False
        _, (_, other) = plan.quantity.sides(trace)
        tables = PairedTables.of(trace, other)
        return tables.has_both_policies or tables.allows_centring

    def _can_compare_for(self, bound: BoundMethod) -> bool:
        """Return whether estimators are compared on training episodes for this bound."""
        return bound.predict_rows is not None

    def _has_rivals(self, trace: Trace, spec: ReturnSpec) -> bool:
        """Return whether any estimator could beat the default.

        The answer depends on which probabilities the log holds, and not on what happened in it.
        """
        knows_other_actions = trace.log_max_ratios is not None or bool(trace.tables)
        npdis_has_lower_floor = spec.by_step and NPDIS.floor(spec) < -1e-9  # beyond rounding
        return knows_other_actions or npdis_has_lower_floor

    def _choose(self, forecaster: "_Forecaster") -> Estimator:
        has_tables = bool(forecaster.trace.tables)
        options = list(forecaster.plain_options())
        # Stopping can beat the budgeted estimator only where a stopped episode keeps its rewards.
        if forecaster.outcome.spec.by_step or not has_tables:
            options += forecaster.stopped_options()
        if has_tables:
            options += forecaster.budgeted_options()
        if has_tables and has_features(forecaster.trace.data):
            options += forecaster.modelled_options()
        losses = forecaster.losses(options)
        if losses.min() >= _LOSS_SHARE_TO_REPLACE_DEFAULT * losses[0]:
            return options[0].estimator
        return _best(options, losses)


class AutoWithinFamily(Auto):
    """This placeholder, such as `estimator="stopped"`, chooses only the cap and the centre."""

    def __init__(
        self, family: type[Estimator], options: Callable[["_Forecaster"], Iterator["_Option"]]
    ) -> None:
        self.name = family.name  # type: ignore[misc]
        self.needs_tables = family.needs_tables  # type: ignore[misc]
        self._options = options

    def _pairs(self, plan: Plan) -> bool:
        return False

    def _can_compare_for(self, bound: BoundMethod) -> bool:
        return bound.needs_floor and not (bound.needs_ceiling or bound.needs_weights)

    def _has_rivals(self, trace: Trace, spec: ReturnSpec) -> bool:
        # Reading this raises the right error if the log lacks the other actions' probabilities.
        return trace.max_log_weights is not None

    def _choose(self, forecaster: "_Forecaster") -> Estimator:
        options = list(self._options(forecaster))
        if not options:  # too few episodes to fit a model
            options = list(forecaster.budgeted_options())
        return _best(options, forecaster.losses(options))


def _in_subgroup(train: Trace, plan: Plan, size: int) -> tuple[Trace, int]:
    """Return the training trace and the test's size within the plan's subgroup, if it has one."""
    group = plan.quantity.group
    if group is None:
        return train, size
    in_group = group.members(train.data)
    size = max(round(size * (in_group.sum() + 1) / (len(in_group) + 1)), 2)
    return (train.of(in_group) if in_group.sum() >= _MIN_EPISODES_IN_GROUP else train), size


def _independent_size(train: Trace, size: int) -> int:
    """Return how many samples a bound will see of `size` such episodes: one for each unit."""
    units = identity.units(train.data.identities)
    if units is None:
        return size
    return max(round(size * Design(units=units).shares(len(units)).mean()), 2)


def _with_exact_default(bound: BoundMethod) -> BoundMethod:
    """Return the bound without its liking for self-normalised estimators, which need support."""
    return replace(bound, of_statistic=None)


def _default_estimator(bound: BoundMethod, spec: ReturnSpec, size: int) -> Estimator:
    """Return the estimator for a test of `size` episodes, chosen without seeing any episode."""
    if bound.of_statistic is not None:  # the thesis pairs its bootstrap with CWPDIS
        return steadiest(spec)
    if not spec.by_step or bound.needs_weights:
        return IS
    if bound.anytime:
        size = _SIZE_ASSUMED_FOR_ANYTIME
    # A floor of −f costs an exact bound about f·log(1/δ)/n, which is 3f/n at δ = 0.05.
    cost_of_floor = -3 * NPDIS.floor(spec) / size
    return IS if bound.needs_floor and cost_of_floor > _MAX_COST_OF_FLOOR else NPDIS


@dataclass(frozen=True)
class _Option:
    """An `_Option` is one estimator that could be chosen.

    Attributes:
        samples: The estimator's samples on the training episodes.
        bias: How far the samples' mean is expected to fall below the candidate's value.
        cap: The estimator's cap on the weights, if it has one.
    """

    estimator: Estimator
    samples: Samples
    bias: float
    cap: float = np.inf


def _best(options: list[_Option], losses: np.ndarray) -> Estimator:
    """Return the estimator with the largest cap among those whose loss is nearly the least.

    A small cap also stops episodes that are too rare to show up in training, which costs value.
    """
    least = losses.min()
    tied = np.flatnonzero(losses <= max(_TIE_FACTOR * least, least))  # `least` may be negative
    winner = max(tied, key=lambda index: (options[index].cap, -losses[index]))
    return options[winner].estimator


class _Forecaster:
    """A `_Forecaster` lists estimators, and predicts how each would do on `size` other episodes."""

    def __init__(self, trace: Trace, plan: Plan, size: int) -> None:
        self.trace = trace
        self.outcome = plan.quantity.outcome
        self._plan = plan
        self._design = Design(units=identity.units(trace.data.identities))
        size = _independent_size(trace, size)
        self._size = size

        self._is_samples = IS.samples(trace, self.outcome)
        self._value = min(weighted_mean(trace.final_log_weights, self._is_samples.outcomes), 1.0)
        self._centres = (self._value, self._value / 2)
        # A cap costs the bound about 3·centre·(cap − 1)/size, so the grid ends at size/3.
        self._caps: list[float] = (1 + np.geomspace(0.25, max(size / 3, 1), _NUM_CAPS)).tolist()

        # Weights near `size` are too rare to show up in a test, so every estimator loses the value
        # of some such episodes.
        self._shared_bias = 0.0
        if trace.log_max_ratios is not None:
            if "stop chance" not in trace.memo:
                trace.memo["stop chance"] = fit_stop_chance(trace)
            self._stop_chance = trace.memo["stop chance"]
            self._shared_bias = self._value * self._stop_chance(size) / 2
        # If the candidate takes actions that the log lacks, one of IS and NPDIS loses more.
        npdis_lead = NPDIS.lead_over_is(trace, self.outcome) if self.outcome.spec.by_step else 0.0
        self._npdis_bias = self._shared_bias + max(-npdis_lead, 0)
        self._is_bias = self._shared_bias + max(npdis_lead, 0)

    def plain_options(self) -> Iterator[_Option]:
        """Yield the default estimator first, and then the other of IS and NPDIS if it applies."""
        default = _default_estimator(self._plan.bound, self.outcome.spec, self._size)
        estimators = [default]
        if self.outcome.spec.by_step:
            estimators.append(IS if default is NPDIS else NPDIS)
        for estimator in estimators:
            if estimator is IS:
                yield _Option(IS, self._is_samples, bias=self._is_bias)
            else:
                samples = estimator.samples(self.trace, self.outcome)
                yield _Option(estimator, samples, bias=self._npdis_bias)

    def stopped_options(self) -> Iterator[_Option]:
        """Yield a stopped estimator for each cap and centre, if the log allows any."""
        if self.trace.log_max_ratios is None:
            return
        n = len(self.trace.data)
        episode_value = max(self._value, 1 / n)  # rewards too rare to show up are worth something
        for cap in self._caps:
            episodes = stop(self.trace, self.outcome, cap, self._is_samples.outcomes)
            value_lost = episodes.is_stopped * np.maximum(episode_value - episodes.secured, 0)
            observed_bias = episodes.weights @ value_lost / n
            extrapolated_bias = self._value * self._stop_chance(cap)
            bias = max(observed_bias, extrapolated_bias)
            for centre in self._centres:
                estimator = Stopped(cap=cap, centre=centre)
                yield _Option(estimator, estimator.centred(episodes), bias=bias, cap=cap)

    def budgeted_options(self) -> Iterator[_Option]:
        """Yield a budgeted estimator for each cap and centre."""
        by_cap = cached_corrections(self.trace, self._caps)
        for cap, correction in zip(self._caps, by_cap, strict=True):
            for centre in self._centres:
                estimator = Budgeted(cap=cap, centre=centre)
                samples = estimator.corrected(self._is_samples, correction)
                yield _Option(estimator, samples, bias=self._is_bias, cap=cap)

    def modelled_options(self) -> Iterator[_Option]:
        """Yield a modelled estimator for each cap, if there are enough episodes to fit a model."""
        if len(self.trace.data) < MIN_EPISODES_FOR_MODEL:
            return
        # Held-out predictions keep the model from looking better than it will be in the test.
        model, held_out_predictions = fit_outcome_model(self.trace.data, self.outcome)
        by_cap = corrections(self.trace, np.array(self._caps), held_out_predictions)
        for cap, correction in zip(self._caps, by_cap, strict=True):
            estimator = Modelled(cap, model)
            samples = estimator.corrected(self._is_samples, correction)
            yield _Option(estimator, samples, bias=self._is_bias, cap=cap)

    def losses(self, options: list[_Option]) -> np.ndarray:
        """Return how far each option's bound is predicted to fall below the candidate's value.

        That is the bound's distance below the samples' mean, plus the option's bias. The observed
        means are not compared, because they differ mostly by noise.
        """
        rows = []
        for option in options:
            samples = self._design.independent(self._plan.quantity.of(option.samples))
            rows.append(samples.values - samples.low)
        above_floor = np.maximum(rows, 0)  # shape (options, samples)
        values, counts = summarise(above_floor)
        predict = self._plan.bound.predict_rows or saddlepoint_bound
        bounds = predict(values, counts * self._size / above_floor.shape[1], self._plan.delta)

        biases = np.array([option.bias for option in options])
        if isinstance(self.outcome, FunctionOfTotal):
            # A constraint's outcome lies near its ceiling. The bias that all options share is then
            # so large that it would hide the differences between them.
            biases -= self._shared_bias
        return above_floor.mean(axis=1) - bounds + biases


AUTO = Auto()
ESTIMATORS = [
    AUTO,
    AutoWithinFamily(Stopped, _Forecaster.stopped_options),
    AutoWithinFamily(Budgeted, _Forecaster.budgeted_options),
    AutoWithinFamily(Modelled, _Forecaster.modelled_options),
]
