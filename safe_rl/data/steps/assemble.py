"""Checking a log's columns, sorting them into episodes and cutting those at the horizon."""

from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np
from gymnasium import spaces

from safe_rl import _cells, _checks, _trees
from safe_rl.data import implied, ranges, returns, signals
from safe_rl.data.behavior import declare
from safe_rl.data.labelled import Data
from safe_rl.data.offsets import offsets_of, step_indices
from safe_rl.data.ragged import Clipped, has_fractions, outside
from safe_rl.data.returns import AUTO, ReturnSpec, SpecLike
from safe_rl.data.steps import (
    actions,
    allocation,
    endings,
    grouping,
    order,
    probabilities,
    propensities,
    sampling,
    starts,
    units,
)
from safe_rl.data.steps.cells import Steps, as_arrays
from safe_rl.data.steps.grouping import Grouping
from safe_rl.data.steps.identities import identify
from safe_rl.policies.base import Policy

MAX_ROWS = 50_000_000  # about what fits into the memory of a large workstation
# These roles have a single value in each row. The others may have a vector.
_SCALAR_ROLES = (
    "episode",
    "step",
    "time",
    "done",
    "action_prob",
    "action_log_prob",
    "unit",
    "weight",
    "pdrop",
    "count",
)


@dataclass(frozen=True, kw_only=True)
class Declared:
    """A `Declared` holds what the user says of a log, apart from its columns.

    Most fields are arguments of `Episodes.from_steps` or `read_episodes`, and are described there.

    Attributes:
        finds_time: Whether to look for a time among the other columns, if no role gives one.
        day_first: Whether a date such as 01/02/2026 has the day first, if other files showed it.
        is_whole_log: Whether the columns hold the whole log, and not one shard of it.
    """

    spec: SpecLike
    behavior: Policy | str | None = None
    prob_decimals: int | None = None
    clipped: Clipped | None = None
    in_start_order: bool = False
    time_format: str | None = None
    finds_time: bool = True
    signals: tuple[str, ...] = ()
    propensities: allocation.Propensities | None = None
    is_whole_log: bool = True
    horizon: int | None = None
    worst_return: float | None = None
    max_weight: float | None = None
    max_rows: int = MAX_ROWS
    day_first: bool | None = None

    def __post_init__(self) -> None:
        if self.spec != AUTO and not isinstance(self.spec, ReturnSpec):
            raise ValueError(
                "pass spec=ReturnSpec(horizon=..., reward_range=(low, high)) or 'auto'"
            )
        returns.check_goes_with_auto(self.spec, self.worst_return)
        if self.horizon is not None:
            _checks.count("horizon", self.horizon)
            if isinstance(self.spec, ReturnSpec) and self.spec.horizon != self.horizon:
                raise ValueError("horizon= goes with spec='auto'; a ReturnSpec has its own")
        if self.propensities is not None:
            allocation.check(self.propensities)
        if self.clipped is not None:
            _checks.choice("clipped", self.clipped, get_args(Clipped))

    @property
    def known_horizon(self) -> int | None:
        """The horizon, or None if it is to be the length of the longest episode."""
        return self.spec.horizon if isinstance(self.spec, ReturnSpec) else self.horizon


def assemble(episodes_class: type[Data], steps: Steps, declared: Declared) -> Data:
    """Return the episodes of a log, or raise an error that points at the first thing wrong.

    Args:
        episodes_class: `Episodes`. It is passed in because its module imports this one.
        steps: The log's columns.
        declared: What the user says of the log.
    """
    # Check each column, with its rows as the log has them.
    observations = as_arrays(steps.roles.get("obs"))
    taken = as_arrays(steps.roles.get("action"))
    if steps.logged_actions is steps.roles.get("action"):
        steps.logged_actions = taken  # so that they are not converted again for the identities
    others = {str(name): as_arrays(values) for name, values in steps.others.items()}
    arrays = {"obs": observations, "action": taken}
    _check_lengths(steps.roles | arrays | others)
    rewards = steps.numbers("reward")
    if steps.rewards_are_costs:
        rewards = 0.0 - rewards  # a minus sign alone would turn 0.0 into −0.0
    if isinstance(taken, np.ndarray) and _cells.is_text(taken):
        taken = actions.tidied(steps, taken)
    _check_finite(steps, arrays)
    probs = _probabilities(steps, taken, declared, n_rows=len(rewards))
    masks = actions.masks(steps, taken)

    # Find the episodes, and what each of them has once.
    episodes = _group_and_sort(steps, others, declared, n_rows=len(rewards))
    spec = _spec(steps, episodes, declared)
    per_episode: dict[str, Any] = {
        "terminated": endings.terminated(steps, episodes, spec.horizon),
        "units": units.of_episodes(steps, episodes),
        "weights": sampling.weights(steps, episodes, declared.max_weight),
        "start_times": _start_times(steps, episodes, others, declared),
    }
    if "count" in steps.roles:
        if declared.in_start_order:
            raise ValueError("counted episodes have lost their order; leave in_start_order out")
        copies = sampling.counts(steps, episodes, declared.max_rows)
        episodes, originals = sampling.repeated(steps, episodes, copies)
        per_episode = _trees.take(per_episode, originals)

    # Identities come from whole episodes, so that they do not depend on the horizon.
    hashed_columns = {name: cells for name, cells in others.items() if name not in steps.unhashed}
    hashed_columns["obs"] = observations
    identities = identify(
        steps, episodes, rewards=rewards, probs=probs.logged, columns=hashed_columns
    )
    if per_episode["units"] is not None:
        identities = np.column_stack([identities, per_episode["units"]])

    # Keep each episode's rows up to the horizon, in the order of its steps.
    rows, lengths = _cut_at_horizon(episodes, spec.horizon)
    rewards = rewards[rows]
    _check_reward_range(steps, rewards, rows, spec)
    data = episodes_class(
        spec=spec,
        offsets=offsets_of(lengths),
        observations=_trees.take(steps.features or observations, rows),
        actions=_trees.take(taken, rows),
        rewards=rewards,
        log_probs=probs.log_probs[rows],
        all_log_probs=_trees.take(probs.all_log_probs, rows),
        masks=_trees.take(masks, rows),
        columns=_trees.take(others, rows),
        rows=_row_numbers(steps, rows) if others else None,
        identities=identities,
        behaviors=np.zeros(len(lengths), dtype=np.uint64),
        terminated=per_episode["terminated"],
        truncated=~per_episode["terminated"] & (lengths == spec.horizon),
        prob_decimals=declared.prob_decimals,
        column_decimals=declared.prob_decimals,
        in_start_order=declared.in_start_order,
        assumptions=_assumptions(steps, episodes, declared, spec.horizon),
        clipped=declared.clipped,
        roles=steps.column_roles,
        action_labels=steps.action_labels,
        actions_declared=steps.action_labels is not None,
        sampling_weights=per_episode["weights"],
        max_weight=None if declared.max_weight is None else float(declared.max_weight),
        start_times=per_episode["start_times"],
    )
    return _completed(data.check(), declared)


def _check_lengths(columns: dict[str, Any]) -> None:
    """Refuse a column that does not have a row for each reward."""
    expected = np.shape(columns["reward"])
    if len(expected) != 1 or not expected[0]:
        raise ValueError("the log has no rows, or reward is not one number a row; check the input")
    for name, column in columns.items():
        is_scalar = name in _SCALAR_ROLES
        parts = [column] if is_scalar or name == "action_masks" else _trees.leaves(column)
        shapes = [np.shape(part) for part in parts]
        if any((shape if is_scalar else shape[:1]) != expected for shape in shapes):
            raise ValueError(
                f"{name} has shape {shapes[0]}, but there are {expected[0]} rewards; align them"
            )


def _check_finite(steps: Steps, arrays: dict[str, Any]) -> None:
    for role, tree in arrays.items():
        for leaf in _trees.leaves(tree):
            if leaf.dtype.kind == "f":
                steps.refuse(role, ~np.isfinite(leaf), "is missing or not finite; fix the log")


def _probabilities(
    steps: Steps, taken: np.ndarray | None, declared: Declared, n_rows: int
) -> probabilities.Probabilities:
    """Return the logging policy's probabilities, or placeholders if they are to be estimated."""
    if declared.propensities is not None:
        logged = {"action_prob", "action_log_prob", "action_probs"} & set(steps.roles)
        if logged:
            raise ValueError(f"the log has its {min(logged)}; leave propensities out, and use that")
        probs = np.ones(n_rows)
        if not isinstance(declared.propensities, str):
            if declared.prob_decimals is not None:
                raise ValueError("prob_decimals describes a column of probabilities; leave it out")
            probs = allocation.of_actions(
                declared.propensities, steps, taken, is_whole_log=declared.is_whole_log
            )
        return probabilities.Probabilities(probs, log_probs=np.log(probs), all_log_probs=None)

    # Actions are real numbers, with densities, if the user says so or if one has a fraction.
    acts_in_a_box = isinstance(getattr(declared.behavior, "action_space", None), spaces.Box)
    are_densities = acts_in_a_box or declared.clipped is not None
    if not are_densities and taken is not None and has_fractions(taken):
        actions.refuse_clipped(steps, taken)
        are_densities = True
    return probabilities.read(
        steps, taken, decimals=declared.prob_decimals, are_densities=are_densities
    )


def _group_and_sort(
    steps: Steps, others: dict[str, Any], declared: Declared, n_rows: int
) -> Grouping:
    """Return the episodes, with the rows of each in the order of its steps."""
    horizon = declared.known_horizon
    may_have_several_steps = "step" in steps.roles if horizon is None else horizon > 1
    episodes = grouping.group(steps, n_rows, needs_ids=may_have_several_steps)
    has_several_steps = len(episodes) < n_rows
    if not (has_several_steps or declared.in_start_order):
        return episodes

    searched = others if declared.finds_time and "time" not in steps.roles else {}
    readings = order.time_readings(steps, searched, declared.time_format)
    if has_several_steps:
        episodes = order.sorted_by_time(steps, episodes, readings)
    if episodes.order_is_assumed:
        order.check_unreadable_times(steps, episodes, searched, declared.time_format)
    if declared.in_start_order:
        order.check_start_order(steps, episodes, readings)
    return episodes


def _spec(steps: Steps, episodes: Grouping, declared: Declared) -> ReturnSpec:
    """Return the declared spec, or an automatic one whose range is yet to be measured."""
    if isinstance(declared.spec, ReturnSpec):
        return declared.spec
    horizon = declared.horizon
    if horizon is None:
        endings.require_finished(steps, episodes)
        horizon = int(episodes.lengths.max())
    return returns.unmeasured(horizon, declared.worst_return)


def _start_times(
    steps: Steps, episodes: Grouping, others: dict[str, Any], declared: Declared
) -> np.ndarray | None:
    """Return when each episode began, or None if the log has no time column."""
    if steps.start_times is not None:
        return steps.start_times[episodes.first_rows]
    if "time" in steps.roles:
        name = steps.name_of("time")
        cells = as_arrays(steps.roles["time"])
    elif declared.finds_time and (found := starts.find(others, declared.time_format)):
        name = found
        cells = others[found]
    else:
        return None
    return starts.read(
        name,
        cells,
        episodes.first_rows,
        time_format=declared.time_format,
        day_first=declared.day_first,
        required="time" in steps.roles,
    )


def _cut_at_horizon(episodes: Grouping, horizon: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows within the horizon, by episode and step, and how many each episode has."""
    lengths = episodes.lengths
    if lengths.max() <= horizon:
        return episodes.order, lengths
    return episodes.order[step_indices(episodes.offsets) < horizon], np.minimum(lengths, horizon)


def _check_reward_range(
    steps: Steps, rewards: np.ndarray, rows: np.ndarray, spec: ReturnSpec
) -> None:
    """Refuse a reward outside the spec's range. `rows` gives each reward's position in the log."""
    low, high = spec.step_limits
    problem = f"is outside the declared range [{low:g}, {high:g}]; fix it, or widen reward_range"
    if steps.rewards_are_costs:
        problem += ", which is that of minus the cost"
    steps.refuse("reward", outside(rewards, low, high), problem, rows)


def _row_numbers(steps: Steps, rows: np.ndarray) -> np.ndarray:
    """Return the numbers by which the user knows the rows at these positions."""
    return rows if steps.row_numbers is None else np.asarray(steps.row_numbers)[rows]


def _assumptions(
    steps: Steps, episodes: Grouping, declared: Declared, horizon: int
) -> tuple[str, ...]:
    """Return what could not be checked about a log, for every result on it to state."""
    assumptions = []
    horizon_is_guessed = declared.known_horizon is None and horizon > 1
    if "done" not in steps.roles and (horizon_is_guessed or episodes.lengths.min() < horizon):
        assumptions.append(
            "Every episode is complete: the log has no done column to check that with."
        )
    if "episode" not in steps.roles:
        assumptions.append(
            "These rows were not used before. Without an episode column, a row is recognised only "
            "by its position and its cells."
        )
        if declared.spec == AUTO:
            assumptions.append("Every row is an episode of its own: the log has no episode column.")
    if episodes.order_is_assumed:
        assumptions.append(
            "The rows of each episode are in the order of its steps: no step or time column "
            "settles that."
        )
    if horizon == 1 and episodes.lengths.max() > 1:
        assumptions.append(
            "Only the first row of each episode id counts, since the horizon is 1. If each row is "
            "a decision of its own, name that id as the unit, and not as the episode."
        )
    if declared.propensities not in (None, allocation.ESTIMATE):
        assumptions.append(
            "Every row's action was drawn with the probabilities that were declared."
        )
    if steps.rewards_are_costs:
        assumptions.append(
            f"A reward is minus the column {steps.name_of('reward')!r}, so more is better."
        )
    if declared.clipped == "mass":
        assumptions.append(
            "A clipped action has the probability of all the draws that give it, as declared."
        )
    if declared.clipped == "draw":
        assumptions.append(
            "The log and the candidate both give the density of the raw draw, as declared."
        )
    return tuple(assumptions)


def _completed(data: Data, declared: Declared) -> Data:
    """Return the episodes with what can be worked out only once they exist."""
    if declared.propensities == allocation.ESTIMATE:
        data = propensities.estimated(data)
    data = replace(data, action_chances=implied.action_chances(data))
    data = signals.marked(data, declared.signals)
    if declared.spec == AUTO:
        data = ranges.with_own_range(data)
    if declared.behavior is not None:
        data = declare(data, declared.behavior)
    elif declared.propensities not in (None, allocation.ESTIMATE):
        data = declare(data, allocation.name_of(declared.propensities))
    return data
