"""Which columns of a table play which role, such as the reward or the action."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from safe_rl import _checks
from safe_rl._cells import fold
from safe_rl.data.tables.dialect import HEADER_HINT

# A column takes one of these roles if it has the role's name, or if `columns=` names it.
_BY_NAME = (
    "episode",
    "step",
    "obs",
    "action",
    "reward",
    "action_prob",
    "action_log_prob",
    "action_probs",
    "action_masks",
    "done",
    "truncated",
)
# These are also common names of ordinary columns, so only `columns=` gives them.
_BY_REQUEST = ("time", "cost", "terminated", "unit", "weight", "pdrop", "count")
ROLES = (*_BY_NAME, *_BY_REQUEST)
# The columns of these roles also stay among the log's other columns, for subgroups and `to_frame`.
KEPT = ("time", "unit", "weight", "pdrop")
# These roles may span numbered columns. Each has the stem of their names: obs_0, obs_1 and so on.
NUMBERED = {
    "obs": "obs",
    "action": "action",
    "action_probs": "action_prob",
    "action_masks": "action_mask",
}

Columns: TypeAlias = Mapping[str, str | Sequence[str] | None]
"""The argument `columns=`, as the user writes it."""

Named: TypeAlias = dict[str, list[str]]
"""The folded names that the user gave for each role. An empty list says that the log has none."""

Found: TypeAlias = dict[str, list[Any]]
"""The columns of each role that a table has, as its header spells them."""


def parse_columns(columns: Columns | None) -> Named:
    """Check the argument `columns=`, and return its names by role."""
    columns = columns or {}
    if not isinstance(columns, Mapping):
        raise ValueError("columns must map roles to your names, such as {'reward': 'click'}")
    named = {}
    for key, value in columns.items():
        if (key, value) == ("terminated", "done"):
            continue  # whichever of the two is the column's name, it takes that role unasked
        role, given = (value, key) if _is_reversed(key, value) else (key, value)
        role = _checks.choice("role in columns", role, ROLES)
        names = given if isinstance(given, list | tuple) else [given]
        named[role] = [fold(name) for name in names if name not in (None, "")]
        if len(named[role]) > 1 and role not in NUMBERED:
            raise ValueError(f"{role} takes one column, not {list(names)}; join them into one")

    if named.get("reward") == [] and not named.get("cost"):
        raise ValueError("columns gives reward no name; name its column, or leave it out")
    if named.get("cost") and named.get("reward"):
        raise ValueError(
            "columns names both a reward and a cost; a limit on a cost is a Constraint"
        )
    for first, second in (("weight", "pdrop"), ("done", "terminated")):
        if named.get(first) and named.get(second):
            raise ValueError(f"columns names both {first} and {second}; keep one of them")
    return named


def _is_reversed(key: object, value: object) -> bool:
    """Return whether a pair has the column first and the role second, as in `DataFrame.rename`."""
    plainly_roles = (*_BY_NAME, "time")
    if key in plainly_roles or value not in ROLES:
        return False
    return key not in ROLES or value in plainly_roles or value == "cost"


def named_columns(named: Named) -> list[str]:
    """Return every column that the user named, whatever its role."""
    return [name for names in named.values() for name in names]


def reward_names(named: Named) -> list[str]:
    """Return the names that the reward's column may have. "rewards" is RLlib's."""
    return named.get("reward") or named.get("cost") or ["reward", "rewards"]


def answered(named: Named) -> set[str]:
    """Return the roles that the user has given a column, or has said that the log lacks."""
    return {"weight" if role == "pdrop" else role for role in named}


def find(header: Sequence[Any], named: Named, source: str) -> Found:
    """Return a table's columns for each role that it has.

    A time column that the user did not name is found later, by its cells.

    Args:
        header: The table's column names.
        named: The columns that the user named.
        source: The name of the file, for an error message.
    """
    # Of "action prob" and "action_prob", the one that needs no folding sorts last, and so wins.
    ordered = sorted(header, key=lambda name: fold(name) == str(name).strip().lower())
    by_folded_name = {fold(name): name for name in ordered}
    named = _without_aliases(named, has_done="done" in by_folded_name)

    found: Found = {}
    # Named roles go first, so that a column which is named for one does not take another by name.
    for role in sorted(ROLES, key=lambda role: role not in named):
        names = named[role] if role in named else _default_names(role, by_folded_name)
        missing = [name for name in names if name not in by_folded_name]
        if missing and (role in named or role == "reward"):
            raise _missing_column_error(source, header, role=role, name=missing[0])
        if missing or not names:
            continue
        columns = [by_folded_name[name] for name in names]
        is_taken = any(columns[0] in others for others in found.values())
        if role in named or not is_taken:
            found[role] = columns

    # Of a probability and its logarithm, naming just one says to ignore the other.
    both = {"action_prob", "action_log_prob"}
    unnamed = both - set(named)
    if both <= set(found) and len(unnamed) == 1:
        del found[unnamed.pop()]
    return found


def _without_aliases(named: Named, *, has_done: bool) -> Named:
    """Return the names with a cost under the role "reward", and terminated under "done"."""
    named = dict(named)
    for alias, role in (("cost", "reward"), ("terminated", "done")):
        if named.get(alias):
            named[role] = named.pop(alias)
    if named.get("terminated") == []:
        named.setdefault("done", ["done"] if has_done else [])
    return named


def _default_names(role: str, folded_header: Mapping[str, Any]) -> list[str]:
    """Return the names to look for when the user has named no column for a role."""
    if role in _BY_REQUEST:
        return []
    if role == "done" and "terminated" in folded_header:
        return ["terminated"]
    if role in folded_header or role not in NUMBERED:
        return [role]
    numbered = [name for name in folded_header if re.fullmatch(rf"{NUMBERED[role]}_\d+", name)]
    return sorted(numbered, key=lambda name: int(name.rpartition("_")[2]))


def _missing_column_error(
    source: str, header: Sequence[Any], *, role: str, name: str
) -> ValueError:
    or_as_cost = ", or as cost:NAME if less is better" if role == "reward" else ""
    return ValueError(
        f"{source} has no column {name!r}; its header reads {list(map(str, header))!s:.200}. "
        f"Map it with columns (--columns), as {role}:NAME{or_as_cost}. {HEADER_HINT}"
    )


def means_terminated(found: Found, named: Named) -> bool:
    """Return whether the column that ends episodes marks terminal states only, as in Gymnasium."""
    names = [fold(name) for name in found.get("done", [])]
    return bool(named.get("terminated")) or names == ["terminated"]


def check_numbering(found: Found, named: Named) -> None:
    """Refuse columns such as action_prob_1 and action_prob_2 that do not count up from 0."""
    for role in ("action_probs", "action_masks"):
        if role not in found or role in named:
            continue
        numbers = [fold(name).rpartition("_")[2] for name in found[role]]
        if numbers[0].isdigit() and list(map(int, numbers)) != list(range(len(numbers))):
            raise ValueError(
                f"the columns {found[role]!s:.200} do not count up from 0; add any that is "
                "missing, or list the actions that they stand for in action_labels"
            )
