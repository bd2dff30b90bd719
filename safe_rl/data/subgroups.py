"""Subgroups: the episodes to which a constraint with `where=` applies.

A subgroup may depend only on what was fixed before an episode's first action. Otherwise a policy
could meet the constraint by moving its bad episodes out of the subgroup.
"""

import difflib
import functools
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from safe_rl._cells import Cell, find, fold, matches, numbers, text
from safe_rl.data.intervals import Interval
from safe_rl.data.log import Log
from safe_rl.data.ragged import GROUP, SIGNAL, Ragged

# A column with one of these roles is fixed before the first action.
_ROLES_BEFORE_ACTING = ("obs", "feature", "category", GROUP, "time", "unit")
# A column without a role is taken to depend on the actions if it has a name like these.
_NAMES_AFTER_ACTING = re.compile(r"(action|reward|return|done|terminated|truncated)s?(_.*)?")

# These limits only keep error messages short.
_LISTED_COLUMNS = 8
_LISTED_VALUES = 20
_LISTED_CHARACTERS = 60


@dataclass(frozen=True)
class Group:
    """A `Group` picks the episodes whose first row has an accepted value in each of some columns.

    Records store a hash of a group's repr, so the names of this class and its field must stay.

    Attributes:
        terms: Pairs of a column's name and what is accepted there: some values, or an interval.
    """

    terms: tuple[tuple[str, tuple[Cell, ...] | Interval], ...]

    @classmethod
    def of(cls, where: Any) -> "Group":
        """Build a subgroup from a constraint's `where`, such as `{"country": ["DE", "FR"]}`."""
        if not (isinstance(where, Mapping) and where and all(isinstance(k, str) for k in where)):
            raise ValueError(f"where is {where!r}; map columns to values, as {{'country': 'DE'}}")
        terms = []
        for name, given in where.items():
            # A longer name, such as "reward_tier", may be a feature. Only the log can tell.
            folded = fold(name)
            if _NAMES_AFTER_ACTING.fullmatch(folded) and "_" not in folded:
                raise subgroup_after_acting_error(name, f"the {folded}")
            accepted: tuple[Cell, ...] | Interval
            if isinstance(given, Mapping):
                accepted = Interval.of(name, given)
            else:
                accepted = _accepted_values(name, given)
            terms.append((name, accepted))
        return cls(tuple(terms))

    def to_where(self) -> dict[str, Any]:
        """Return the subgroup as plain values, which `of` reads."""
        where: dict[str, Any] = {}
        for name, accepted in self.terms:
            if isinstance(accepted, Interval):
                where[name] = accepted.to_state()
            else:
                where[name] = accepted[0] if len(accepted) == 1 else list(accepted)
        return where

    @property
    def names(self) -> list[str]:
        """The names of the columns that define the subgroup."""
        return [name for name, _ in self.terms]

    @property
    def listed(self) -> list[tuple[str, tuple[Cell, ...]]]:
        """The terms that list their values."""
        return [(name, accepted) for name, accepted in self.terms if isinstance(accepted, tuple)]

    def has_member(self, row: Mapping[str, Any]) -> bool:
        """Return whether an episode with these values is in the subgroup."""
        cells = {name: np.array([row[name]], dtype=object) for name in self.names}
        return all(_accepts(name, accepted, cells[name])[0] for name, accepted in self.terms)

    def members(self, data: Ragged) -> np.ndarray:
        """Return a flag for each episode that says whether the episode is in this subgroup."""
        inside = np.ones(len(data), dtype=bool)
        if not len(data):
            return inside
        for name, accepted in self.terms:
            inside &= _accepts(name, accepted, _first_cells(data, name))
        return inside

    def values_seen(self, data: Ragged) -> set[tuple[str, Cell]]:
        """Return each pair of a column and a listed value that occurs in a first row of `data`."""
        seen: set[tuple[str, Cell]] = set()
        if not len(data):
            return seen
        for name, accepted in self.listed:
            levels = np.unique(_first_cells(data, name))
            for value in accepted:
                if any(matches(level, value) for level in levels):
                    seen.add((name, value))
        return seen

    def check_values(self, seen: Collection[tuple[str, Cell]], log: Log) -> None:
        """Refuse a listed value that no episode has, since the constraint would pass without it.

        Args:
            seen: The union of `values_seen` over every part of the log.
            log: The log. It is read again only to list, in the error, the values that do occur.
        """
        for name, accepted in self.listed:
            for value in accepted:
                if (name, value) not in seen:
                    raise _absent_value_error(log, name, value)

    def __str__(self) -> str:
        return " and ".join(
            accepted.describe(name)
            if isinstance(accepted, Interval)
            else f"{name} is {' or '.join(map(repr, accepted))}"
            for name, accepted in self.terms
        )


def _accepts(name: str, accepted: tuple[Cell, ...] | Interval, cells: np.ndarray) -> np.ndarray:
    """Flag the cells of one column that a subgroup's term accepts."""
    if isinstance(accepted, Interval):
        return accepted.contains(numbers(name, cells))
    levels, codes = np.unique(cells, return_inverse=True)
    return np.array([any(matches(level, value) for value in accepted) for level in levels])[codes]


def observed(name: str, observations: Any) -> bool:
    """Return whether `name` names a part of `observations`, which may also be a space."""
    if isinstance(observations, dict | spaces.Dict):
        return name in observations.keys()  # noqa: SIM118 (a space's `in` tests membership)
    return bool(re.fullmatch(r"obs(_\d+)?", name))


def subgroup_after_acting_error(name: str, what: str) -> ValueError:
    """Return the error for a subgroup that is defined by something that depends on the actions.

    Args:
        name: The column.
        what: What that column is, in words such as "a signal" or "the reward".
    """
    return ValueError(
        f"a subgroup cannot be defined by {name!r}, {what}, which depends on what the policy did; "
        "use values that are fixed before the first action"
    )


def _accepted_values(name: str, given: Any) -> tuple[Cell, ...]:
    """Return what `where` gives for one column, be it one value or several, as plain values."""
    if isinstance(given, set):
        listed = sorted(given, key=str)
    elif isinstance(given, list | tuple | range | np.ndarray):
        listed = list(given)
    else:
        listed = [given]
    values = [value.item() if isinstance(value, np.generic) else value for value in listed]
    # Only NaN differs from itself, and no episode could match it.
    if not values or not all(isinstance(value, Cell) and value == value for value in values):
        raise ValueError(
            f"where gives {name} {given!r}; pass text, a number or a list, or a range such as "
            "{'at_least': 18, 'below': 30}"
        )
    return tuple(values)


def _first_cells(data: Ragged, name: str) -> np.ndarray:
    """Return the one cell that a column holds in each episode's first row."""
    cells = _first_values(data, name)
    if cells.size != len(data):
        raise ValueError(f"{name!r} holds several values; name one, such as obs_0")
    return cells.ravel()


def _first_values(data: Ragged, name: str) -> np.ndarray:
    """Return what a column, or a part of the observation, holds in each episode's first row."""
    role = data.roles.get(find(name, data.roles) or "")
    _check_fixed_before_acting(name, role)
    starts = data.offsets[:-1]
    for table in (data.observations, data.columns):
        key = find(name, table) if isinstance(table, dict) else None
        if key is not None:
            return table[key][starts]

    # In an array of observations, a part goes by its column's name in the table, or as "obs_3".
    observation_names = [key for key, its_role in data.roles.items() if its_role == "obs"]
    if isinstance(data.observations, np.ndarray) and (role or observed(name, None)):
        first_observations = data.observations[starts].reshape(len(starts), -1)
        if role:
            index = observation_names.index(find(name, observation_names) or "")
        elif name == "obs":
            return first_observations
        else:
            index = int(name.removeprefix("obs_"))
        if index < first_observations.shape[1]:
            return first_observations[:, index]

    known = [*data.columns, *observation_names]
    closest = difflib.get_close_matches(name, known, n=_LISTED_COLUMNS, cutoff=0)
    raise ValueError(
        f"these episodes have no column {name!r} to define a subgroup by; name one of {closest} or "
        f"a part of the observation, or collect them with groups=[{name!r}]"
    )


def _check_fixed_before_acting(name: str, role: str | None) -> None:
    """Refuse a column whose role, or else whose name, shows that it depends on the actions."""
    if role is None:
        if _NAMES_AFTER_ACTING.fullmatch(fold(name)):
            raise subgroup_after_acting_error(name, f"the {fold(name)}")
    elif role not in _ROLES_BEFORE_ACTING:
        raise subgroup_after_acting_error(name, "a signal" if role == SIGNAL else f"the {role}")


def _absent_value_error(log: Log, name: str, value: Cell) -> ValueError:
    """Return the error for a value that never occurs in a column, with the closest that do."""
    by_part = log.map(functools.partial(_level_names, name=name))
    occurring = sorted(set().union(*by_part))
    closest = difflib.get_close_matches(text(value), occurring, n=_LISTED_VALUES, cutoff=0)
    more = " and others" if len(occurring) > len(closest) else ""
    return ValueError(
        f"where lists {value!r} for {name!r}, and that subgroup is empty: the log "
        f"has {sorted(closest)}{more}. Spell the value as the log does, or leave it out"
    )


def _level_names(data: Ragged, name: str) -> set[str]:
    """Return a column's distinct values in the first rows, as an error message shows them."""
    levels = np.unique(_first_cells(data, name))
    return {text(level)[:_LISTED_CHARACTERS] for level in levels}
