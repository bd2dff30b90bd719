"""The report's table of how each column of a log was read."""

from typing import NamedTuple

import numpy as np

from safe_rl import _cells
from safe_rl.data import labelled
from safe_rl.data.episodes import Episodes
from safe_rl.data.steps import starts
from safe_rl.estimators.trace import Candidate
from safe_rl.gate import Decision
from safe_rl.objectives.comparators import Column
from safe_rl.objectives.constraints import group_columns

# These two keep a summary short enough for a cell of the table.
_MAX_CATEGORIES_SHOWN = 6
_MAX_CATEGORY_LENGTH = 40

# A role that is not listed here is shown as "the <role>".
_ROLE_DESCRIPTIONS = {
    "episode": "the episode's id",
    "obs": "the observation",
    "cost": "a cost, which is minus the reward",
    "action_prob": "the probability of the action",
    "action_log_prob": "the log-probability of the action",
    "action_probs": "the probability of one of the actions",
    "action_masks": "whether one of the actions was allowed",
    "done": "the end of an episode",
    "feature": "a feature",
    "category": "a feature",
    "signal": "a signal",
    "group": "a subgroup's value",
    "unit": "the unit, whose episodes count as one",
    "weight": "a sampling weight",
    "count": "a count of identical episodes",
}


class ColumnDescription(NamedTuple):
    """A `ColumnDescription` is one row of the table, in words."""

    name: str
    taken_as: str
    holds: str


def as_read(data: Episodes, decision: Decision, candidate: Candidate) -> list[ColumnDescription]:
    """Describe the log's columns: first those that have a role, and then the others."""
    features = labelled.rows_of(data) if labelled.has_features(data) else {}
    cells_by_role = _cells_by_role(data)
    descriptions = []
    for name, role in data.roles.items():
        cells = features.get(name, data.columns.get(name, cells_by_role.get(role)))
        taken_as = _ROLE_DESCRIPTIONS.get(role, f"the {role}")
        holds = _summary(cells, is_category=role == "category")
        descriptions.append(ColumnDescription(name, taken_as, holds))

    uses = _uses_in_test(decision, candidate)
    if data.start_times is not None and "time" not in data.roles.values():
        time_column = starts.find(data.columns, None)
        uses |= {} if time_column is None else {time_column: "the time"}
    for name, cells in data.columns.items():
        if _cells.find(name, data.roles) is not None:
            continue
        # A candidate may have one column for each action, such as new_0 and new_1 for "new".
        used_name = _cells.find(name, uses) or _cells.find(name.rpartition("_")[0], uses)
        taken_as = uses[used_name] if used_name else "not used"
        descriptions.append(ColumnDescription(name, taken_as, _summary(cells, is_category=False)))
    return descriptions


def _cells_by_role(data: Episodes) -> dict[str, np.ndarray | None]:
    """Rebuild the columns that `Episodes` keeps in fields of its own, and not in `columns`."""
    actions = data.actions
    if data.action_labels and actions is not None:
        actions = np.array(data.action_labels, dtype=str)[actions]
    return {
        "action": actions,
        "reward": data.rewards,
        "cost": -data.rewards,
        "action_prob": np.exp(data.log_probs),
        "action_log_prob": data.log_probs,
    }


def _uses_in_test(decision: Decision, candidate: Candidate) -> dict[str, str]:
    """Return the columns that the constraints or the candidate name, and what each is used as."""
    constraints = [check.constraint for check in decision.checks[1:]]  # the first is on the return
    uses = dict.fromkeys(group_columns(constraints), "a subgroup's value")
    for check in decision.checks:
        if isinstance(check.constraint.limit, Column):
            uses[check.constraint.limit.name] = "the comparator's probability"
    uses |= {each.outcome: "a signal" for each in constraints}
    if isinstance(candidate, str):
        uses[candidate] = "the candidate's probability"
    return uses


def _summary(cells: object, *, is_category: bool) -> str:
    """Return a few words on what a column holds, or "" if its cells were not kept."""
    if not isinstance(cells, np.ndarray):
        return ""
    if cells.ndim > 1:
        return "lists"
    if cells.dtype == bool:
        return "true or false"
    if cells.dtype.kind in "mM":  # NumPy's durations and date-times
        return "times"

    if cells.dtype.kind in "iuf" and not is_category:
        is_missing = np.isnan(cells)
        known = cells[~is_missing]
        text = f"numbers from {known.min():.6g} to {known.max():.6g}" if len(known) else "nothing"
    else:
        texts = _cells.texts(cells)
        is_missing = texts == ""
        text = _category_summary(texts[~is_missing])
    if is_missing.any():
        text += f"; {is_missing.mean():.1%} missing"
    return text


def _category_summary(texts: np.ndarray) -> str:
    categories, counts = np.unique(texts, return_counts=True)
    commonest = categories[np.argsort(-counts, kind="stable")[:_MAX_CATEGORIES_SHOWN]]
    shown = [category[:_MAX_CATEGORY_LENGTH] for category in commonest]
    if len(categories) > _MAX_CATEGORIES_SHOWN:
        shown.append("…")
    return f"{len(categories):,} categories: {', '.join(shown)}"
