"""Ids and sampling weights in the columns that a log does not keep: records and raw bytes."""

from collections.abc import Collection, Iterator
from typing import Any

import pandas as pd

from safe_rl._cells import fold
from safe_rl.data.steps import column_names
from safe_rl.data.tables import roles


def columns(frame: pd.DataFrame, named: Collection[str]) -> dict[str, pd.Series]:
    """Such columns in a form that can be kept. A record's field is called `user.id`, for instance.

    Args:
        frame: The log.
        named: The folded names that `columns=` gives.
    """
    found = {}
    for name, series in frame.items():
        if fold(name) in named or fold(name) == "obs":
            continue
        first = roles.first_filled(series)
        if isinstance(first, bytes) and _may_have_a_role(str(name)):
            found[name] = series.str.decode("utf-8", "backslashreplace")
        elif isinstance(first, dict):
            for field, path in _fields(str(name), first):
                is_wanted = fold(field) in named or _may_have_a_role(field)
                if is_wanted and field not in frame:
                    cells = [_at(record, path) for record in series]
                    found[field] = pd.Series(cells, index=frame.index)
    return found


def _may_have_a_role(name: str) -> bool:
    return (
        column_names.is_unit_id(name)
        or column_names.is_unit_noun(name)
        or column_names.is_sampling_weight(name)
    )


def _fields(name: str, record: dict[Any, Any]) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """The name of each field in a record, however deep, and the keys that lead to it."""
    for key, value in record.items():
        if isinstance(value, dict):
            yield from ((field, (key, *path)) for field, path in _fields(f"{name}.{key}", value))
        else:
            yield f"{name}.{key}", (key,)


def _at(record: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        record = record.get(key) if isinstance(record, dict) else None
    return record
