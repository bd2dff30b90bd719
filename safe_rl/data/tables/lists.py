"""A table with a row an episode and lists in its cells, as RLlib writes them, as a row a step."""

import json
from typing import Any

import numpy as np
import pandas as pd

from safe_rl._cells import fold

# RLlib's names, which count only in such a table.
_NAMES = {
    "rewards": "reward",
    "actions": "action",
    "observations": "obs",
    "action_logp": "action_log_prob",
    "eps_id": "episode",
    "t": "step",
    "dones": "done",
    "terminateds": "terminated",
    "truncateds": "truncated",
}
_AT_THE_END = ("done", "terminated", "truncated")
_LISTS = (list, tuple, np.ndarray)


def _parsed(cell: Any) -> Any:
    if not (isinstance(cell, str) and cell.lstrip().startswith("[")):
        return cell
    import ast

    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(cell)
        except (ValueError, SyntaxError, RecursionError, MemoryError):
            continue
    return cell


def as_steps(
    frame: pd.DataFrame, named: dict[str, list[str]], source: str, first_id: int
) -> pd.DataFrame:
    """The frame with a row a step. One whose rewards are not lists has that already."""
    folded, taken = {fold(x): x for x in frame}, {x for names in named.values() for x in names}
    wanted = named.get("reward") or named.get("cost") or ["reward", "rewards"]
    reward = next((folded[name] for name in wanted if name in folded), None)
    if reward is None or frame.empty or frame.columns.has_duplicates:
        return frame
    if not isinstance(_parsed(frame[reward].iloc[0]), _LISTS):
        return frame
    free = {new for new in _NAMES.values() if new not in folded and new not in named}
    renamed = {x: _NAMES[k] for k, x in folded.items() if _NAMES.get(k) in free and k not in taken}
    frame, reward = frame.rename(columns=renamed), renamed.get(reward, reward)
    cells = {name: list(map(_parsed, frame[name])) for name in frame}
    lengths = [len(x) if isinstance(x, _LISTS) else 0 for x in cells[reward]]
    if 0 in lengths:
        raise ValueError(
            f"{source}, row {frame.index[lengths.index(0)]}: {reward!r} holds no list of rewards, "
            "unlike the first row; give every episode one"
        )
    roles = {fold(x): role for role, names in named.items() for x in names}
    steps: dict[Any, Any] = {
        name: _spread(
            column,
            lengths,
            roles.get(fold(name), fold(name)),
            f"{source}, column {name!r}",
            frame.index,
        )
        for name, column in cells.items()
    }
    present = set(map(fold, steps)) | {role for role, names in named.items() if names}
    if "episode" not in present:
        steps["episode"] = np.repeat(first_id + np.arange(len(frame)), lengths)
    if "step" not in present and "episode" not in present:
        steps["step"] = np.concatenate([np.arange(n) for n in lengths])
    return pd.DataFrame(steps, index=np.repeat(frame.index, lengths))


def _spread(cells: list[Any], lengths: list[int], role: str, column: str, rows: Any) -> list[Any]:
    """A list has a cell for each step, and observations may have one more. The rest repeats."""
    sizes = np.array([len(x) if isinstance(x, _LISTS) else -1 for x in cells])
    fits = (sizes == lengths) | ((sizes == np.add(lengths, 1)) & (role == "obs"))
    if fits.all():
        return [value for cell, n in zip(cells, lengths, strict=True) for value in cell[:n]]
    if len(set(sizes)) > 1 or (sizes[0] >= 0 and role.startswith("action")):
        at = int(fits.argmin())
        raise ValueError(
            f"{column}, row {rows[at]}: there are {max(sizes[at], 0)} values for {lengths[at]} "
            "rewards; give one for each step"
        )
    if role in _AT_THE_END:
        return [
            x for cell, n in zip(cells, lengths, strict=True) for x in [*[False] * (n - 1), cell]
        ]
    return [cell for cell, n in zip(cells, lengths, strict=True) for _ in range(n)]
