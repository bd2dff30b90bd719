"""Checking a log's columns, sorting them into episodes and cutting those at the horizon."""

from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np
import pandas as pd
from gymnasium import spaces

from safe_rl import _cells, _checks, _trees
from safe_rl.data import implied, ranges, returns, signals
from safe_rl.data.behavior import Data, declare
from safe_rl.data.ragged import Clipped, has_fractions, outside, step_indices
from safe_rl.data.returns import AUTO, ReturnSpec, SpecLike
from safe_rl.data.steps import (
    actions,
    order,
    probabilities,
    propensities,
    sampling,
    starts,
    times,
    units,
)
from safe_rl.data.steps.cells import Steps, as_arrays
from safe_rl.data.steps.identities import identify
from safe_rl.policies.base import Policy

_UNCHECKED_REUSE = (
    "These rows were not used before. Without an episode column, a row is recognised only by its "
    "position and its cells."
)
_UNCHECKED_ENDINGS = "Every episode is complete: the log has no done column to check that with."
_UNCHECKED_ROWS = "Every row is an episode of its own: the log has no episode column."
_UNCHECKED_ORDER = (
    "The rows of each episode are in the order of its steps: no step or time column settles that."
)
_CLIPPED = {
    "mass": "A clipped action has the probability of all the draws that give it, as declared.",
    "draw": "The log and the candidate both give the density of the raw draw, as declared.",
}
_FLAT = (
    *("episode", "step", "time", "done", "action_prob", "action_log_prob"),
    *("unit", "weight", "pdrop", "count"),
)
MAX_ROWS = 50_000_000  # about what fits into the memory of a large workstation


@dataclass(frozen=True, kw_only=True)
class Declared:
    """What the user says of a log. See `Episodes.from_steps` and `read_episodes`."""

    spec: SpecLike
    behavior: Policy | str | None = None
    prob_decimals: int | None = None
    clipped: Clipped | None = None
    in_start_order: bool = False
    time_format: str | None = None
    finds_time: bool = True
    signals: tuple[str, ...] = ()
    propensities: str | None = None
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
            _checks.choice("propensities", self.propensities, ["estimate"])
        if self.clipped is not None:
            _checks.choice("clipped", self.clipped, get_args(Clipped))

    @property
    def known_horizon(self) -> int | None:
        """The horizon, unless it is to be the length of the longest episode."""
        return self.spec.horizon if isinstance(self.spec, ReturnSpec) else self.horizon


def assemble(kind: type[Data], steps: Steps, declared: Declared) -> Data:
    """The episodes of a log, as an instance of `kind`."""
    roles, given = steps.roles, declared.spec
    arrays = {role: as_arrays(roles[role]) for role in ("obs", "action") if role in roles}
    if steps.logged_actions is roles.get("action"):
        steps.logged_actions = arrays.get("action")
    others = {str(name): as_arrays(values) for name, values in steps.others.items()}
    _check_lengths(roles | arrays | others)
    rewards, taken = steps.numbers("reward"), arrays.get("action")
    if isinstance(taken, np.ndarray) and _cells.is_text(taken):
        taken = actions.tidied(steps, taken)
    costs = "cost" in steps.reading.values()
    rewards = 0.0 - rewards if costs else rewards
    for role, tree in arrays.items():
        for leaf in _trees.leaves(tree):
            if leaf.dtype.kind == "f":
                steps.refuse(role, ~np.isfinite(leaf), "is missing or not finite; fix the log")
    chances = _probabilities(steps, taken, declared, len(rewards))
    masks = actions.masks(steps, taken)
    rows = _arrange(steps, others, declared, len(rewards))
    spec = _spec(steps, rows, declared)
    by_episode: dict[str, Any] = {
        "terminated": order.endings(steps, rows, spec.horizon),
        "units": units.of_episodes(steps, rows),
        "weights": sampling.weights(steps, rows, declared.max_weight),
        "start_times": _start_times(steps, rows, others, declared),
    }
    if "count" in roles:
        if declared.in_start_order:
            raise ValueError("counted episodes have lost their order; leave in_start_order out")
        copies = sampling.counts(steps, rows, declared.max_rows)
        rows, originals = sampling.repeated(steps, rows, copies)
        by_episode = _trees.take(by_episode, originals)
    terminated = by_episode["terminated"]
    raw = {name: cells for name, cells in others.items() if name not in steps.unhashed}
    raw["obs"] = arrays.get("obs")
    identities = identify(steps, rows, rewards, chances.logged, raw)
    if by_episode["units"] is not None:
        identities = np.column_stack([identities, by_episode["units"]])

    kept, lengths = rows.order, np.diff(rows.offsets)
    if lengths.max() > spec.horizon:
        kept = kept[step_indices(rows.offsets) < spec.horizon]
        lengths = np.minimum(lengths, spec.horizon)
    rewards, (low, high) = rewards[kept], spec.step_limits
    steps.refuse(
        "reward",
        outside(rewards, low, high),
        f"is outside the declared range [{low:g}, {high:g}]; fix it, or widen reward_range"
        + ", which is that of minus the cost" * costs,
        kept,
    )
    numbers = kept if steps.row_numbers is None else np.asarray(steps.row_numbers)[kept]
    is_guessed = declared.known_horizon is None and spec.horizon > 1
    may_be_cut = is_guessed or lengths.min() < spec.horizon
    unchecked = {
        _UNCHECKED_ENDINGS: "done" not in roles and may_be_cut,
        _UNCHECKED_REUSE: "episode" not in roles,
        _UNCHECKED_ROWS: "episode" not in roles and given == AUTO,
        _UNCHECKED_ORDER: rows.assumed,
        f"A reward is minus the column {steps.names.get('reward')!r}, so more is better.": costs,
    } | {text: declared.clipped == name for name, text in _CLIPPED.items()}
    data = kind(
        spec=spec,
        offsets=np.append(0, np.cumsum(lengths)),
        observations=_trees.take(steps.features or arrays.get("obs"), kept),
        actions=_trees.take(taken, kept),
        rewards=rewards,
        log_probs=chances.log_probs[kept],
        all_log_probs=_trees.take(chances.all_log_probs, kept),
        masks=_trees.take(masks, kept),
        columns=_trees.take(others, kept),
        rows=numbers if others else None,
        identities=identities,
        behaviors=np.zeros(len(lengths), dtype=np.uint64),
        terminated=terminated,
        truncated=~terminated & (lengths == spec.horizon),
        prob_decimals=declared.prob_decimals,
        column_decimals=declared.prob_decimals,
        in_start_order=declared.in_start_order,
        assumptions=tuple(text for text, applies in unchecked.items() if applies),
        clipped=declared.clipped,
        roles=steps.reading,
        action_labels=steps.labels,
        actions_declared=steps.labels is not None,
        sampling_weights=by_episode["weights"],
        max_weight=None if declared.max_weight is None else float(declared.max_weight),
        start_times=by_episode["start_times"],
    ).check()
    if declared.propensities:
        data = propensities.estimated(data)
    data = replace(data, action_chances=implied.action_chances(data))
    data = signals.marked(data, declared.signals)
    if given == AUTO:
        data = ranges.with_own_range(data)
    return data if declared.behavior is None else declare(data, declared.behavior)


def _spec(steps: Steps, rows: order.Grouping, declared: Declared) -> ReturnSpec:
    """The declared spec, or an automatic one whose range is yet to be measured."""
    if isinstance(declared.spec, ReturnSpec):
        return declared.spec
    horizon = declared.horizon
    if horizon is None:
        order.require_finished(steps, rows)
        horizon = int(np.diff(rows.offsets).max())
    return returns.unmeasured(horizon, declared.worst_return)


def _start_times(
    steps: Steps, rows: order.Grouping, others: dict[str, Any], declared: Declared
) -> np.ndarray | None:
    """When each episode began, by the column that is named as the time or is found to be."""
    if steps.start_times is not None:
        return steps.start_times[rows.first_rows]
    if "time" in steps.roles:
        name = steps.names.get("time", "time")
        cells = as_arrays(steps.roles["time"])
    elif declared.finds_time and (found := starts.find(others, declared.time_format)):
        name = found
        cells = others[found]
    else:
        return None
    return starts.read(
        name,
        cells,
        rows.first_rows,
        time_format=declared.time_format,
        day_first=declared.day_first,
        required="time" in steps.roles,
    )


def _check_lengths(columns: dict[str, Any]) -> None:
    n = np.shape(columns["reward"])
    if len(n) != 1 or not n[0]:
        raise ValueError("the log has no rows, or reward is not one number a row; check the input")
    for name, column in columns.items():
        flat = name in _FLAT or name == "action_masks"
        shapes = [np.shape(x) for x in ([column] if flat else _trees.leaves(column))]
        if any((shape if name in _FLAT else shape[:1]) != n for shape in shapes):
            raise ValueError(
                f"{name} has shape {shapes[0]}, but there are {n[0]} rewards; align them"
            )


def _probabilities(
    steps: Steps, taken: np.ndarray | None, declared: Declared, n: int
) -> probabilities.Probabilities:
    """Actions are real numbers if some has a fraction, or if the user says so."""
    if declared.propensities:
        if logged := {"action_prob", "action_log_prob", "action_probs"} & set(steps.roles):
            raise ValueError(f"the log has its {min(logged)}; leave propensities out, and use that")
        return probabilities.Probabilities(np.ones(n), np.zeros(n), None)
    in_box = isinstance(getattr(declared.behavior, "action_space", None), spaces.Box)
    stated, fractions = in_box or declared.clipped is not None, has_fractions(taken)
    if taken is not None and fractions and not stated:
        actions.refuse_clipped(steps, taken)
    return probabilities.read(steps, taken, declared.prob_decimals, stated or fractions)


def _arrange(steps: Steps, others: dict[str, Any], declared: Declared, n: int) -> order.Grouping:
    """The rows in episodes, by step and by time."""
    longest = 2 if "step" in steps.roles else 1  # all that matters is whether it is one step
    rows = order.group(steps, declared.known_horizon or longest, n)
    several = len(rows.labels) < n
    if not (several or declared.in_start_order):
        return rows
    if "time" in steps.roles:
        clocks = times.named("time", as_arrays(steps.roles["time"]), declared.time_format)
        problem = "is not a time or a number; fix it, or set time_format (--time-format)"
        steps.refuse("time", pd.isna(clocks[0].times), problem)
    else:
        clocks = times.of_steps(others, declared.time_format) if declared.finds_time else []
    if several:
        order.follow_times(steps, rows, clocks)
    if rows.assumed and declared.finds_time and "time" not in steps.roles:
        order.check_unread(steps, rows, times.unread(others, declared.time_format))
    if declared.in_start_order:
        order.check_start_order(steps, rows, clocks)
    return rows
