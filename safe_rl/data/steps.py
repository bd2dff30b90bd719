"""From columns with one row a step to `Episodes`, refusing what would break the guarantee."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from safe_rl import _checks, _trees, identity
from safe_rl._random import mix
from safe_rl.data.behavior import declare
from safe_rl.data.episodes import Episodes, outside, step_indices
from safe_rl.returns import ReturnSpec

_UNCHECKED_REUSE = (
    "These rows were not used before. Without an episode column, a row is recognised only by its "
    "position."
)
_UNCHECKED_ENDINGS = "Every episode is complete: the log has no done column to check that with."
_TRUTH = {"true": 1, "1": 1, "1.0": 1, "yes": 1, "false": 0, "0": 0, "0.0": 0, "no": 0}


@dataclass
class Steps:
    """The columns of a log by their role, and how to point the user at one of its cells.

    Attributes:
        names: The user's name for each role, where it differs.
        place: Describes a row, given its index.
        row_numbers: The numbers by which the user knows the rows; their indices by default.
        row_labels: Episode labels for a log without an episode column; row numbers by default.
    """

    roles: dict[str, Any]
    others: Mapping[str, Any]
    names: Mapping[str, str] = field(default_factory=dict)
    place: Callable[[int], str] = lambda row: f"row {row}"
    row_numbers: Any = None
    row_labels: np.ndarray | None = None
    in_start_order: bool = False

    def __post_init__(self) -> None:
        self.roles = {role: values for role, values in self.roles.items() if values is not None}
        self.logged_actions = self.roles.get("action")  # before any labels become numbers

    def refuse(self, role: str, wrong: np.ndarray, problem: str, rows: Any = None) -> None:
        """Raise for the first cell marked `wrong`; `rows` maps its position back to the log."""
        if wrong.any():
            row = int(np.argwhere(wrong)[0, 0])
            row = row if rows is None else int(rows[row])
            column = self.roles[role] if role in self.roles else self.others[role]
            value = _trees.leaves(_array(column))[0][row : row + 1].tolist()[0]
            raise ValueError(
                f"{self.place(row)}, column {self.names.get(role, role)!r}: {value!r:.60} {problem}"
            )

    def numbers(self, role: str) -> np.ndarray:
        """A column as floats, none of them missing."""
        values = np.asarray(self.roles[role])
        if values.dtype.kind not in "biuf":
            values = pd.to_numeric(values.ravel(), errors="coerce").reshape(values.shape)
        values = values.astype(float, copy=False)
        self.refuse(
            role,
            np.isnan(values),
            "is missing, NaN or not a number; fix it, or set decimal=',' for decimal commas",
        )
        return values


def _array(column: Any) -> Any:
    """Arrays without Python objects, which could not be stored."""
    if isinstance(column, list) and column and isinstance(column[0], Mapping):
        column = {key: [row[key] for row in column] for key in column[0]}
    arrays = _trees.map(np.asarray, column)
    return _trees.map(_without_objects, arrays)


def _without_objects(values: np.ndarray) -> np.ndarray:
    if values.dtype.hasobject:
        values = pd.Series(values.ravel()).infer_objects().to_numpy().reshape(values.shape)
    return values.astype(str) if values.dtype.hasobject else values


def assemble(steps: Steps, spec: ReturnSpec, behavior: Any, decimals: int | None) -> Episodes:
    """Check the columns, sort them into episodes and cut those at the horizon."""
    if not isinstance(spec, ReturnSpec):
        raise ValueError("pass spec=ReturnSpec(horizon=..., reward_range=(low, high))")
    roles = steps.roles
    arrays = {r: _array(roles[r]) for r in ("obs", "action", "action_masks") if r in roles}
    others = {str(name): _array(values) for name, values in steps.others.items()}
    _check_lengths(roles | arrays | others)
    rewards = steps.numbers("reward")
    log_probs, all_log_probs = _log_probs(steps, arrays.get("action"), decimals)
    for role in ("obs", "action"):
        for leaf in _trees.leaves(arrays.get(role)):
            if leaf.dtype.kind == "f":
                steps.refuse(role, ~np.isfinite(leaf), "is missing or not finite; fix the log")

    order, offsets, labels = _sort(steps, spec, len(rewards))
    terminated = _endings(steps, order, offsets, spec)
    identities = _identities(steps, labels, order, offsets)
    order = order[step_indices(offsets) < spec.horizon]
    lengths = np.minimum(np.diff(offsets), spec.horizon)
    offsets = np.append(0, np.cumsum(lengths))
    low, high = spec.reward_range
    steps.refuse(
        "reward",
        outside(rewards[order], low, high),
        f"is outside the declared range [{low:g}, {high:g}]; fix it, or widen reward_range",
        order,
    )
    rewards, log_probs = rewards[order], log_probs[order]
    arrays = _trees.take(arrays, order)
    masks = arrays.get("action_masks")
    numbers = order if steps.row_numbers is None else np.asarray(steps.row_numbers)[order]
    unchecked = {
        _UNCHECKED_ENDINGS: "done" not in roles and lengths.min() < spec.horizon,
        _UNCHECKED_REUSE: "episode" not in roles,
    }
    data = Episodes(
        spec=spec,
        offsets=offsets,
        observations=arrays.get("obs"),
        actions=arrays.get("action"),
        rewards=rewards,
        log_probs=log_probs,
        all_log_probs=_trees.take(all_log_probs, order),
        masks=None if masks is None else masks.astype(bool),
        columns=_trees.take(others, order),
        rows=numbers if others else None,
        identities=identities,
        behaviors=np.zeros(len(labels), dtype=np.uint64),
        terminated=terminated,
        truncated=~terminated & (lengths == spec.horizon),
        prob_decimals=decimals,
        column_decimals=decimals,
        in_start_order=steps.in_start_order,
        assumptions=tuple(text for text, applies in unchecked.items() if applies),
    ).check()
    return data if behavior is None else declare(data, behavior)


def _check_lengths(columns: dict[str, Any]) -> None:
    n = np.shape(columns["reward"])
    if len(n) != 1 or not n[0]:
        raise ValueError("the log has no rows, or reward is not one number a row; check the input")
    for name, column in columns.items():
        flat = name in ("episode", "step", "done", "action_prob", "action_log_prob")
        shapes = [np.shape(column)] if flat else [np.shape(x)[:1] for x in _trees.leaves(column)]
        if any(shape != n for shape in shapes):
            raise ValueError(
                f"{name} has shape {shapes[0]}, but there are {n[0]} rewards; align them"
            )


def is_continuous(actions: np.ndarray | None) -> bool:
    """Whether actions are real numbers, whose densities may exceed 1."""
    return actions is not None and actions.dtype.kind == "f" and bool((actions % 1).any())


def _log_probs(steps: Steps, actions: Any, decimals: int | None) -> tuple[np.ndarray, Any]:
    given = [role for role in ("action_prob", "action_log_prob") if role in steps.roles]
    if not given:
        raise ValueError(
            "the log has no action_prob or action_log_prob column. The bound reweights each "
            "episode by the probability that the logging policy gave each action, and estimating "
            "it afterwards voids the guarantee; log it when acting, or name it in columns="
        )
    if len(given) == 2:
        raise ValueError("both action_prob and action_log_prob are given; keep one")
    role, values = given[0], steps.numbers(given[0])
    if role == "action_prob":
        steps.refuse(role, values < 0, "is negative; pass log-probabilities as action_log_prob")
        steps.refuse(role, values == 0, "is 0, yet the action was taken; log more digits")
    log_probs = np.log(values) if role == "action_prob" else values
    steps.refuse(role, np.isinf(log_probs), "is infinite; log the action's true probability")
    if not is_continuous(actions):
        remedy = "log fractions" if role == "action_prob" else "pass probabilities as action_prob"
        steps.refuse(role, log_probs > 1e-6, f"means a probability above 1; {remedy}")
    if decimals is not None:
        half = 0.5 * 10.0 ** -_checks.count("prob_decimals", decimals)
        if role != "action_prob":
            raise ValueError(
                "prob_decimals describes action_prob; leave it out for log-probabilities"
            )
        return np.log(np.where(values == 1, 1, values + half)), None
    if role == "action_prob":
        _warn_if_rounded(steps.names.get(role, role), values)
    return log_probs, _all_log_probs(steps, actions, log_probs)


def _all_log_probs(steps: Steps, actions: Any, log_probs: np.ndarray) -> np.ndarray | None:
    if "action_probs" not in steps.roles:
        return None
    table = steps.numbers("action_probs")
    if table.ndim != 2 or actions is None or actions.dtype.kind not in "biuf" or actions.ndim != 1:
        raise ValueError("action_probs needs a column for each action, and numbered actions")
    wrong = (table < 0).any(axis=1) | (np.abs(table.sum(axis=1) - 1) > 1e-6)
    steps.refuse("action_probs", wrong, "are not probabilities that sum to 1; log more digits")
    steps.refuse(
        "action", ~np.isin(actions, np.arange(table.shape[1])), "has no probability column"
    )
    with np.errstate(divide="ignore"):
        table = np.log(table)
    taken = table[np.arange(len(table)), actions.astype(int)]
    steps.refuse("action_probs", np.abs(taken - log_probs) > 1e-6, "disagree with action_prob")
    return table


def on_grid(values: np.ndarray, cells: float) -> np.ndarray:
    """Which values are multiples of 1/cells."""
    return np.abs(values * cells - np.round(values * cells)) < 1e-7 * cells


def _warn_if_rounded(name: str, probs: np.ndarray) -> None:
    """Short decimals are suspect, unless they are the round figures that people choose."""
    values = np.unique(probs[:10_000])
    if len(probs) < 2 or (on_grid(values, 40) | on_grid(values, 16)).all():
        return
    for decimals in (2, 3, 4):
        if on_grid(values, 10**decimals).all():
            warnings.warn(
                f"column {name!r} looks rounded to {decimals} decimals, which can cause a false "
                f"pass; unless it is exact, pass prob_decimals={decimals}",
                stacklevel=6,
            )
            return


def _sort(steps: Steps, spec: ReturnSpec, n: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The order of the rows, the offsets and the labels; episodes by their first appearance."""
    if "episode" not in steps.roles:
        if spec.horizon > 1:
            raise ValueError(
                "the log has no episode column; name it in columns=, or declare horizon=1 "
                "if every row is an episode of its own"
            )
        labels = np.arange(n, dtype=np.uint64) if steps.row_labels is None else steps.row_labels
        return np.arange(n), np.arange(n + 1), labels
    codes, ids = pd.factorize(pd.Series(steps.roles["episode"]))
    steps.refuse("episode", codes < 0, "is missing; give every row its episode's id")
    offsets = np.append(0, np.cumsum(np.bincount(codes)))
    order = np.argsort(codes, kind="stable")
    if "step" in steps.roles:
        step = steps.numbers("step")
        expected = step_indices(offsets) + (step.min() == 1)
        if (step[order] != expected).any():
            order = np.lexsort((step, codes))
        steps.refuse(
            "step",
            step[order] != expected,
            "follows a gap in its episode's steps, or repeats one; export every step exactly once",
            order,
        )
    return order, offsets, _labels(ids)


def _labels(ids: pd.Index) -> np.ndarray:
    """Whole numbers stand for themselves, even as text; other ids are hashed."""
    if ids.dtype.kind in "iu" or (ids.dtype.kind == "f" and not (ids.to_numpy() % 1).any()):
        return ids.to_numpy().astype(np.int64).view(np.uint64)
    text = pa.array(ids.astype(str), pa.string())
    whole = np.asarray(pc.match_substring_regex(text, r"^(0|-?[1-9]\d{0,17}|[1-8]\d{18})$"))
    labels = np.empty(len(ids), dtype=np.uint64)
    labels[whole] = np.asarray(text.filter(whole).cast(pa.int64())).view(np.uint64)
    labels[~whole] = pd.util.hash_array(np.asarray(text.filter(~whole), dtype=object))
    return labels


def _flags(steps: Steps, role: str) -> np.ndarray:
    codes, values = pd.factorize(pd.Series(steps.roles[role]))
    truth = [_TRUTH.get(str(value).strip().lower(), -1) for value in values]
    flags = np.array([*truth, -1], dtype=np.int8)[codes]
    steps.refuse(role, flags < 0, "is neither true nor false; write true, false, 1 or 0")
    return flags == 1


def _endings(steps: Steps, order: np.ndarray, offsets: np.ndarray, spec: ReturnSpec) -> np.ndarray:
    """Which episodes ended within the horizon."""
    lengths, last = np.diff(offsets), offsets[1:] - 1
    if "done" not in steps.roles:
        if "truncated" in steps.roles:
            cut = _flags(steps, "truncated")[order[last]] & (lengths < spec.horizon)
            steps.refuse(
                "truncated", cut, "marks an unfinished episode; export it whole", order[last]
            )
        return lengths < spec.horizon
    done = _flags(steps, "done")
    early = done[order]
    ended, early[last] = early[last], False
    steps.refuse("done", early, "ends an episode that has later rows; give each its own id", order)
    if "truncated" in steps.roles:
        ended &= ~_flags(steps, "truncated")[order[last]]
    steps.refuse(
        "done",
        ~ended & (lengths < spec.horizon),
        f"is the last step of an unfinished episode, short of the horizon of {spec.horizon}. "
        "Dropping it would bias the bound too; export all the episodes that began before some "
        "date, each to its end",
        order[last],
    )
    return ended & (lengths <= spec.horizon)


def _identities(
    steps: Steps, labels: np.ndarray, order: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """From the cells as logged, so that other options for reading give the same episodes."""
    chance = "action_prob" if "action_prob" in steps.roles else "action_log_prob"
    probs = steps.numbers(chance) if chance == "action_prob" else np.exp(steps.numbers(chance))
    columns: tuple[np.ndarray, ...] = (steps.numbers("reward")[order], probs[order])
    rows, actions = (
        step_indices(offsets).view(np.uint64),
        _trees.take(_array(steps.logged_actions), order),
    )
    if actions is not None and actions.dtype.kind in "biuf":
        columns += tuple(actions.reshape(len(actions), -1).T)
    elif actions is not None:
        rows = mix(rows) + pd.util.hash_array(actions.astype(object))
    for column in columns:  # as float32, so that a round trip through text changes nothing
        rows = mix(rows) + (column.astype(np.float32) + np.float32(0)).view(np.uint32)
    identities = np.empty((len(labels), 3), dtype=np.uint64)
    identities[:, identity.LABEL] = labels
    identities[:, identity.CONTENT] = np.add.reduceat(mix(rows), offsets[:-1])
    identities[:, identity.SOURCE] = identity.digest(identities) | 1
    return identities


def candidate_log_probs(name: str, column: np.ndarray, data: Episodes) -> np.ndarray:
    """A candidate's column as log-probabilities. One named with `log_prob` holds them already."""
    steps = Steps({name: column}, {}, place=lambda row: f"row {data.rows[row]}")
    if column.ndim != 1:
        raise ValueError(f"column {name!r} must hold one number a row; it has shape {column.shape}")
    values = steps.numbers(name)
    if "logprob" not in name.lower().replace("_", ""):
        steps.refuse(name, values < 0, "is negative; name a column of logarithms '…_log_prob'")
        if data.column_decimals is None:
            _warn_if_rounded(name, values)
        elif on_grid(values, 10**data.column_decimals).all():
            values = np.maximum(values - 0.5 * 10.0**-data.column_decimals, 0)
        with np.errstate(divide="ignore"):
            values = np.log(values)
    if not is_continuous(data.actions):
        steps.refuse(name, values > 1e-6, "means a probability above 1; fix the column")
    return values
