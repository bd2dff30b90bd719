"""Signals and subgroups: what is known of a log's steps and episodes beside rewards and actions."""

import difflib
import functools
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from gymnasium import spaces

from safe_rl._cells import Cell, find, fold, matches, number, text
from safe_rl.data.log import Log
from safe_rl.data.ragged import SIGNAL, Ragged

Data = TypeVar("Data", bound=Ragged)
_BEFORE_ACTING = (
    "obs",
    "feature",
    "category",
    "group",
    "time",
    "unit",
)  # the roles that may define a subgroup
_LISTED_VALUES = 20  # how many of a column's values fit into a message
_LISTED_LENGTH = 60  # and how many characters of each
_AFTER_ACTING = re.compile(r"(action|reward|return|done|terminated|truncated)s?(_.*)?")


def checked_names(argument: str, names: Any) -> tuple[str, ...]:
    """A list of names, each once."""
    names = [names] if isinstance(names, str) else names or ()
    if not (isinstance(names, Iterable) and all(isinstance(name, str) for name in names)):
        raise ValueError(f"{argument} is {names!r}; pass a list of names")
    return tuple(dict.fromkeys(names))


def signal(data: Ragged, name: str) -> np.ndarray:
    """A signal's value at each step."""
    if (key := find(name, data.columns)) is None:
        if (role := data.roles.get(find(name, data.roles) or "")) is not None:
            hint = "use 'return'" if role == "reward" else "copy it into a column of its own"
            raise ValueError(f"{name!r} is the log's {role}, not a signal; {hint}")
        raise ValueError(
            f"these episodes have no signal {name!r}; collect them with signals=[{name!r}], or "
            f"name one of their columns: {list(data.columns)!s:.200}"
        )
    values = cells = data.columns[key]
    if cells.ndim != 1 or cells.dtype.kind in "mM":
        raise ValueError(f"the signal {name!r} is not one number a step; give it a column of those")
    if cells.dtype.kind not in "biuf":
        seen, codes = np.unique(cells, return_inverse=True)
        values = np.array(list(map(number, seen)), dtype=float)[codes]
    if not (sound := np.isfinite(values)).all():
        row = int(sound.argmin())
        raise ValueError(
            f"the signal {name!r} is {cells.item(row)!r:.40} in row "
            f"{row if data.rows is None else data.rows[row]}, which is missing or not a finite "
            "number; give it at every step, as 0 where nothing happened"
        )
    return values.astype(float, copy=False)


def marked(data: Data, names: Iterable[str]) -> Data:
    """With those columns checked, and known as signals."""
    found = {find(name, data.columns) or name: signal(data, name) for name in names}
    roles = data.roles | dict.fromkeys(found, SIGNAL)
    return replace(data, columns=data.columns | found, roles=roles) if found else data


def observed(name: str, observations: Any) -> bool:
    """Whether the name is that of a part of these observations, or of their space."""
    if isinstance(observations, dict | spaces.Dict):
        return name in observations.keys()  # noqa: SIM118 (a space's `in` tests membership)
    return bool(re.fullmatch(r"obs(_\d+)?", name))


def _first_values(data: Ragged, name: str) -> np.ndarray:
    starts, role = data.offsets[:-1], data.roles.get(find(name, data.roles) or "")
    if (role is None and _AFTER_ACTING.fullmatch(fold(name))) or role not in (
        None,
        *_BEFORE_ACTING,
    ):
        raise after_acting(name, "a signal" if role == SIGNAL else f"the {role or fold(name)}")
    for table in (data.observations, data.columns):
        if isinstance(table, dict) and (key := find(name, table)) is not None:
            return table[key][starts]
    parts = [key for key, role in data.roles.items() if role == "obs"]
    if isinstance(data.observations, np.ndarray) and (role or observed(name, None)):
        table = data.observations[starts].reshape(len(starts), -1)
        if not role and name == "obs":
            return table
        index = parts.index(find(name, parts) or "") if role else int(name.removeprefix("obs_"))
        if index < table.shape[1]:
            return table[:, index]
    known = [*data.columns, *parts]
    close = difflib.get_close_matches(name, known, n=8, cutoff=0)
    raise ValueError(
        f"these episodes have no column {name!r} to define a subgroup by; name one of {close} or "
        f"a part of the observation, or collect them with groups=[{name!r}]"
    )


def _levels(data: Ragged, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values of a column in the episodes' first rows, and each episode's place."""
    cells = _first_values(data, name)
    if cells.size != len(data):
        raise ValueError(f"{name!r} holds several values; name one, such as obs_0")
    return np.unique(cells.ravel(), return_inverse=True)


def _level_names(data: Ragged, name: str) -> set[str]:
    """The distinct values of a column in the episodes' first rows, as a message shows them."""
    return {text(cell)[:_LISTED_LENGTH] for cell in _levels(data, name)[0]}


def after_acting(name: str, what: str) -> ValueError:
    """The error for a subgroup that the policy could move episodes in and out of."""
    return ValueError(
        f"a subgroup cannot be defined by {name!r}, {what}, which depends on what the policy did; "
        "use values that are fixed before the first action"
    )


@dataclass(frozen=True)
class Group:
    """The episodes whose first row has, in each named column, one of the values listed."""

    terms: tuple[tuple[str, tuple[Cell, ...]], ...]

    @classmethod
    def of(cls, where: Any) -> "Group":
        """From a constraint's `where`."""
        if not (isinstance(where, Mapping) and where and all(isinstance(k, str) for k in where)):
            raise ValueError(f"where is {where!r}; map columns to values, as {{'country': 'DE'}}")
        terms = []
        for name, given in where.items():
            if _AFTER_ACTING.fullmatch(fold(name)) and "_" not in fold(name):
                raise after_acting(name, f"the {fold(name)}")
            listed = sorted(given, key=str) if isinstance(given, set) else given
            values = listed if isinstance(listed, list | tuple | range | np.ndarray) else [listed]
            values = [v.item() if isinstance(v, np.generic) else v for v in values]
            if not values or not all(isinstance(v, Cell) and v == v for v in values):
                raise ValueError(f"where gives {name} {given!r}; pass text, a number or a list")
            terms.append((name, tuple(values)))
        return cls(tuple(terms))

    def members(self, data: Ragged) -> np.ndarray:
        """A flag for each episode."""
        inside = np.ones(len(data), dtype=bool)
        for name, wanted in self.terms if len(data) else ():
            seen, codes = _levels(data, name)
            inside &= np.array([any(matches(x, w) for w in wanted) for x in seen])[codes]
        return inside

    def values_seen(self, data: Ragged) -> set[tuple[str, Cell]]:
        """The pairs of a column and a listed value that occur in these episodes' first rows."""
        found = set()
        for name, wanted in self.terms if len(data) else ():
            seen, _ = _levels(data, name)
            found |= {(name, value) for value in wanted if any(matches(x, value) for x in seen)}
        return found

    def check_values(self, seen: Collection[tuple[str, Cell]], log: Log) -> None:
        """Refuse a listed value that no episode has, since the limit would pass without it.

        Args:
            seen: The union of `values_seen` over every part of the log.
            log: It is read again only for the error, which lists the values that do occur.
        """
        for name, wanted in self.terms:
            absent = [value for value in wanted if (name, value) not in seen]
            if absent:
                parts = log.map(functools.partial(_level_names, name=name))
                occurring = sorted(set().union(*parts))
                closest = difflib.get_close_matches(
                    text(absent[0]), occurring, n=_LISTED_VALUES, cutoff=0
                )
                more = " and others" if len(occurring) > len(closest) else ""
                raise ValueError(
                    f"where lists {absent[0]!r} for {name!r}, and that subgroup is empty: the log "
                    f"has {sorted(closest)}{more}. Spell the value as the log does, or leave it out"
                )

    def __str__(self) -> str:
        return " and ".join(f"{k} is {' or '.join(map(repr, values))}" for k, values in self.terms)


@dataclass(frozen=True)
class Wanted:
    """What a collection keeps of an env's `info`.

    Attributes:
        signals: Keys of every step's.
        groups: Keys of the one that `reset` gives.
    """

    signals: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in ("signals", "groups"):
            object.__setattr__(self, name, checked_names(name, getattr(self, name)))
        if both := set(self.signals) & set(self.groups):
            raise after_acting(min(both), "a signal")
