"""Refusing an unused column whose name says that the log is not a simple sample of episodes.

A bound takes episodes for independent draws that were all equally likely to be logged. A column
such as `user_id` or `sample_weight` suggests otherwise, and ignoring it could pass a bad policy.
The user must then give it its role, or say that the log has no such role.
"""

import re
import shlex
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from safe_rl import _cells, identity
from safe_rl.data.ragged import Ragged
from safe_rl.data.steps import column_names, times, units

# A column called `customer` or `school` that holds these words gives kinds, and not ids.
_KINDS = frozenset(
    {"true", "false", "yes", "no", "new", "old", "existing", "returning", "repeat", "guest"}
    | {"member", "free", "paid", "trial", "basic", "premium", "gold", "business", "consumer"}
    | {"public", "private", "urban", "rural", "single", "couple", "family", "small", "large"}
    | {"mobile", "desktop", "web", "app", "ios", "android", "checking", "savings"}
)
_LEVELS_EXAMINED = 1000  # distinct cells, which are plenty to show what a column holds
# These two are judgements, which trade a missed unit against a needless question to the user.
_MOST_KINDS = 20  # a column with more distinct words than this holds ids
_MOST_CODED_KINDS = 4  # as for a device that is 0 for a phone, 1 for a tablet and 2 for a desktop
_PROBLEMS = {
    "unit": "repeats across episodes, and one person's, device's or group's episodes are not "
    "independent",
    "weight": "looks like a sampling weight, without which the bound would be of another log",
    "count": "looks like the number of episodes that each row stands for",
}
_OTHERWISE = {
    "unit": "If the episodes are independent all the same",
    "weight": "If every episode was equally likely to be logged",
    "count": "If each row is logged once",
}


@dataclass(frozen=True)
class Suspect:
    """A `Suspect` is an unused column whose name suggests a role, with a summary of its cells.

    Attributes:
        name: The column's name.
        role: "unit", "weight" or "count".
        values: For a unit, the hash of each episode's id. Otherwise, the least and greatest cell.
    """

    name: str
    role: str
    values: np.ndarray

    @property
    def matters(self) -> bool:
        """Whether leaving the column out could change the bound. A constant one cannot."""
        if not len(self.values) or self.values.min() == self.values.max():
            return False
        return self.role != "unit" or identity.has_repeated_labels(self.values)


def suspects(data: Ragged, answered: Collection[str]) -> list[Suspect]:
    """Return the unused columns that may be a unit, a weight or a count.

    Args:
        data: The episodes.
        answered: The roles that the user has named a column for, or has said that the log lacks.
    """
    answered = set(answered)
    if identity.units(data.identities) is not None:
        answered.add("unit")
    if data.sampling_weights is not None:
        answered.add("weight")
    found = []
    for name, cells in times.flat_columns(data.columns):
        is_used = _cells.find(name, data.roles) is not None
        if is_used or cells.dtype.kind in "bmM":
            continue
        if "unit" not in answered and _holds_unit_ids(name, cells):
            found.append(Suspect(name, "unit", _ids_by_episode(cells, data)))
        elif "weight" not in answered and column_names.is_sampling_weight(name):
            found.append(Suspect(name, "weight", _extremes(cells)))
        elif "count" not in answered and _holds_row_counts(name, cells, data):
            found.append(Suspect(name, "count", _extremes(cells)))
    return found


def _holds_row_counts(name: str, cells: np.ndarray, data: Ragged) -> bool:
    """Return whether a column seems to say how many episodes each row stands for."""
    if not column_names.is_row_count(name):
        return False
    has_fractions = cells.dtype.kind == "f" and (cells > np.floor(cells)).any()
    # Beside "recency", a "frequency" is how often a customer buys.
    header = {_cells.fold(other) for other in [*data.columns, *data.roles]}
    counts_purchases = _cells.fold(name) == "frequency" and "recency" in header
    return not (has_fractions or counts_purchases)


def _holds_unit_ids(name: str, cells: np.ndarray) -> bool:
    """Return whether a column seems to hold ids of units, and not kinds such as "mobile"."""
    if column_names.is_unit_id(name):
        return True
    if not column_names.is_unit_noun(name):
        return False
    levels = {_cells.text(cell).lower() for cell in pd.unique(cells)[:_LEVELS_EXAMINED]} - {""}
    if cells.dtype.kind == "f" and any("." in level for level in levels):
        return False  # an amount, such as the balance in a column called `account`
    if len(levels) > _MOST_KINDS:
        return True
    if levels in ({"0", "1"}, {"y", "n"}) or not levels.isdisjoint(_KINDS):
        return False
    if column_names.is_often_a_kind(name):
        are_codes = all(re.fullmatch(r"\S*[\d@]\S*", level) for level in levels)
        return are_codes and not 1 < len(levels) <= _MOST_CODED_KINDS
    return True


def _ids_by_episode(cells: np.ndarray, data: Ragged) -> np.ndarray:
    """Return the hash of each id once for every episode that has it, leaving out the gaps."""
    hashes = units.hashes(cells)
    episodes = np.repeat(np.arange(len(data)), data.lengths)
    if (hashes == hashes[data.offsets[episodes]]).all():
        hashes = hashes[data.offsets[:-1]]
    else:
        pairs = np.column_stack([hashes, episodes.view(np.uint64)])
        hashes = np.unique(pairs, axis=0)[:, 0]
    return hashes[hashes != 0]


def _extremes(cells: np.ndarray) -> np.ndarray:
    """Return the least and the greatest number. A gap counts as 1, the weight of a plain row."""
    if cells.dtype.kind not in "iuf":
        written = (cell.replace(",", ".").rstrip("%") for cell in set(cells.tolist()))
        numbers = [number for number in map(_cells.number, written) if number is not None]
        cells = np.array(numbers, dtype=float)
    if np.isnan(cells).all():
        return np.ones(1)
    values = np.where(np.isnan(cells), 1.0, cells)
    return np.array([values.min(), values.max()])


def joined(parts: Iterable[Sequence[Suspect]]) -> list[Suspect]:
    """Merge the suspects of a log's files into those of the whole log."""
    by_column: dict[tuple[str, str], list[Suspect]] = {}
    for part in parts:
        for suspect in part:
            by_column.setdefault((_cells.fold(suspect.name), suspect.role), []).append(suspect)
    return [
        Suspect(same[0].name, same[0].role, np.concatenate([each.values for each in same]))
        for same in by_column.values()
    ]


def refuse(found: Iterable[Suspect], *, from_arrays: bool = False) -> None:
    """Raise an error for the first suspect that matters, with the user's two possible answers.

    Args:
        found: The suspects.
        from_arrays: Whether to word the answers for `Episodes.from_steps`, and not for a table.
    """
    for suspect in found:
        if not suspect.matters:
            continue
        name = suspect.name
        role = suspect.role
        flag = f"--columns {shlex.quote(f'{role}:{name}')}"
        if from_arrays:
            use = f"{role}=" + (" and max_weight=" if role == "weight" else "")
            decline = f"{role}=False"
        elif role == "weight":
            use = f"columns={{'weight': {name!r}}} with max_weight= ({flag} --max-weight)"
            decline = "columns={'weight': None} (--columns weight:)"
        else:
            use = f"columns={{{role!r}: {name!r}}} ({flag})"
            decline = f"columns={{{role!r}: None}} (--columns {role}:)"
        raise ValueError(
            f"the column {name!r} {_PROBLEMS[role]}. To allow for that, pass {use}. "
            f"{_OTHERWISE[role]}, pass {decline}"
        )
