"""Signals: per-step numbers other than the reward, such as a cost, that constraints can limit."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from safe_rl._cells import find, number
from safe_rl.data.ragged import SIGNAL, Ragged
from safe_rl.data.subgroups import subgroup_after_acting_error

Data = TypeVar("Data", bound=Ragged)


@dataclass(frozen=True)
class InfoKeys:
    """This names the keys of an env's `info` whose values a collection keeps as columns.

    Attributes:
        signals: Keys to read from the info of every step.
        groups: Keys to read from the info of `reset`, by which subgroups can be defined.
    """

    signals: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "signals", checked_names("signals", self.signals))
        object.__setattr__(self, "groups", checked_names("groups", self.groups))
        in_both = set(self.signals) & set(self.groups)
        if in_both:
            raise subgroup_after_acting_error(min(in_both), "a signal")


def checked_names(argument: str, names: Any) -> tuple[str, ...]:
    """Return an argument that is one name, several names or None as a tuple without repeats."""
    if isinstance(names, str):
        return (names,)
    names = names or ()
    if not (isinstance(names, Iterable) and all(isinstance(name, str) for name in names)):
        raise ValueError(f"{argument} is {names!r}; pass a list of names")
    return tuple(dict.fromkeys(names))


def signal(data: Ragged, name: str) -> np.ndarray:
    """Return the value of the signal `name` at each step, as finite floats."""
    key = find(name, data.columns)
    if key is None:
        raise _missing_signal_error(data, name)
    cells = data.columns[key]
    if cells.ndim != 1 or cells.dtype.kind in "mM":
        raise ValueError(f"the signal {name!r} is not one number a step; give it a column of those")

    if cells.dtype.kind in "biuf":
        values = cells
    else:
        distinct, codes = np.unique(cells, return_inverse=True)
        values = np.array([number(cell) for cell in distinct], dtype=float)[codes]

    is_finite = np.isfinite(values)
    if not is_finite.all():
        step = int(is_finite.argmin())
        row = step if data.rows is None else data.rows[step]
        raise ValueError(
            f"the signal {name!r} is {cells.item(step)!r:.40} in row {row}, which is missing or "
            "not a finite number; give it at every step, as 0 where nothing happened"
        )
    return values.astype(float, copy=False)


def _missing_signal_error(data: Ragged, name: str) -> ValueError:
    """Return the error for a signal that is not among the log's `columns`."""
    role = data.roles.get(find(name, data.roles) or "")
    if role is not None:
        hint = "use 'return'" if role == "reward" else "copy it into a column of its own"
        return ValueError(f"{name!r} is the log's {role}, not a signal; {hint}")
    return ValueError(
        f"these episodes have no signal {name!r}; collect them with signals=[{name!r}], or "
        f"name one of their columns: {list(data.columns)!s:.200}"
    )


def marked(data: Data, names: Iterable[str]) -> Data:
    """Return the episodes with the named columns checked, and given the role of signals."""
    signals = {find(name, data.columns) or name: signal(data, name) for name in names}
    if not signals:
        return data
    roles = data.roles | dict.fromkeys(signals, SIGNAL)
    return replace(data, columns=data.columns | signals, roles=roles)
