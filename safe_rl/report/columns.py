"""How each column of a table was read."""

import numpy as np

from safe_rl import _cells
from safe_rl.data import labelled
from safe_rl.data.episodes import Episodes
from safe_rl.estimators.trace import Candidate
from safe_rl.gate import Decision

_SHOWN = 6  # levels
_ROLES = {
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


def as_read(data: Episodes, decision: Decision, candidate: Candidate) -> list[tuple[str, ...]]:
    """Each column's name, its role and what it holds."""
    limits = [check.constraint for check in decision.checks[1:]]
    uses = {name: "a subgroup's value" for limit in limits for name in limit.where or ()}
    uses |= {limit.outcome: "a signal" for limit in limits}
    uses |= {candidate: "the candidate's probability"} if isinstance(candidate, str) else {}
    features = labelled.rows_of(data) if labelled.has_features(data) else {}
    labels = data.action_labels and data.actions is not None
    held = {
        "action": np.array(data.action_labels, dtype=str)[data.actions] if labels else data.actions,
        "reward": data.rewards,
        "cost": -data.rewards,
        "action_prob": np.exp(data.log_probs),
        "action_log_prob": data.log_probs,
    }
    rows: list[tuple[str, ...]] = []
    for name, role in data.roles.items():
        cells = features.get(name, data.columns.get(name, held.get(role)))
        rows.append((name, _ROLES.get(role, f"the {role}"), _summary(cells, role == "category")))
    for name, cells in data.columns.items():
        if _cells.find(name, data.roles) is None:
            stem = _cells.find(name, uses) or _cells.find(name.rpartition("_")[0], uses)
            rows.append((name, uses.get(stem or "", "not used"), _summary(cells, False)))
    return rows


def _summary(cells: object, is_category: bool) -> str:
    if not isinstance(cells, np.ndarray):
        return ""
    if cells.ndim > 1 or cells.dtype.kind in "bmM":
        return "lists" if cells.ndim > 1 else "true or false" if cells.dtype == bool else "times"
    if cells.dtype.kind in "iuf" and not is_category:
        gaps = np.isnan(cells)
        known = cells[~gaps]
        text = f"numbers from {known.min():.6g} to {known.max():.6g}" if len(known) else "nothing"
    else:
        texts = _cells.texts(cells)
        levels, counts = np.unique(texts[~(gaps := texts == "")], return_counts=True)
        shown = [level[:40] for level in levels[np.argsort(-counts, kind="stable")[:_SHOWN]]]
        text = f"{len(levels):,} categories: {', '.join(shown)}" + ", …" * (len(levels) > _SHOWN)
    return text + f"; {gaps.mean():.1%} missing" * bool(gaps.any())
