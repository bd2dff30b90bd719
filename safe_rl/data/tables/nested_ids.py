"""Ids and sampling weights that lie inside nested records, or in columns of raw bytes.

`Episodes` keeps neither kind of column. A user's id in one of them would go unnoticed, and the
bound would take that user's episodes for independent. Such fields are therefore made into ordinary
columns, which `columns=` can name and which the check for unused columns can see.
"""

from collections.abc import Collection, Iterator
from typing import Any

import pandas as pd

from safe_rl._cells import fold
from safe_rl.data.steps import column_names
from safe_rl.data.tables import arrays


def columns(frame: pd.DataFrame, named: Collection[str]) -> dict[str, pd.Series]:
    """Return the columns to add to a log. The field `id` of a record `user` is called `user.id`.

    Args:
        frame: The log.
        named: The folded names that `columns=` gives.
    """
    added = {}
    for name, series in frame.items():
        if fold(name) in named or fold(name) == "obs":
            continue
        first = arrays.first_filled(series)
        if isinstance(first, bytes) and _may_have_a_role(str(name)):
            added[name] = arrays.decoded(series)
        elif isinstance(first, dict):
            for field, keys in _fields(str(name), first):
                is_wanted = fold(field) in named or _may_have_a_role(field)
                if is_wanted and field not in frame:
                    cells = [_look_up(record, keys) for record in series]
                    added[field] = pd.Series(cells, index=frame.index)
    return added


def _may_have_a_role(name: str) -> bool:
    return (
        column_names.is_unit_id(name)
        or column_names.is_unit_noun(name)
        or column_names.is_sampling_weight(name)
    )


def _fields(name: str, record: dict[Any, Any]) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Yield the dotted name of each field of a record, however deep, and the keys that reach it."""
    for key, value in record.items():
        if isinstance(value, dict):
            for field, inner_keys in _fields(f"{name}.{key}", value):
                yield field, (key, *inner_keys)
        else:
            yield f"{name}.{key}", (key,)


def _look_up(record: Any, keys: tuple[Any, ...]) -> Any:
    """Return the value that some keys reach in a record, or None if the record lacks it."""
    for key in keys:
        record = record.get(key) if isinstance(record, dict) else None
    return record
