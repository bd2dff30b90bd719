"""Joining several sets of episodes into one."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from safe_rl import _cells, _trees, identity
from safe_rl._trees import Tree
from safe_rl.data import implied, labelled, ranges, unreported
from safe_rl.data.offsets import offsets_of
from safe_rl.data.ragged import BY_EPISODE, BY_STEP, SPACE_FIELDS, Ragged
from safe_rl.env_checks import conditions

Data = TypeVar("Data", bound=Ragged)


def concatenate(parts: Sequence[Data]) -> Data:
    """Join sets of episodes that were run one after another, and keep their start order.

    A column that any of the sets lacks is left out of the result.

    Raises:
        ValueError: If the sets do not belong together, or if they repeat an episode.
    """
    spec = ranges.shared([part.spec for part in parts])
    parts = [part for part in parts if len(part)] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    for part in parts:
        _check_not_cut_short(part, spec.horizon)

    action_labels = None
    if all(part.action_labels for part in parts):
        action_labels = _each_once([part.action_labels or () for part in parts])
        parts = [labelled.renumbered(part, action_labels) for part in parts]

    fields: dict[str, Any] = {name: _shared_space(parts, name) for name in SPACE_FIELDS}
    fields |= {
        name: _joined_field(parts, name) for name in (*BY_STEP, *BY_EPISODE) if name != "unscored"
    }
    fields["max_weight"] = _joined_max_weight(parts)
    fields["start_times"] = _joined_start_times(parts)
    identity.check_distinct(fields["identities"])

    first = parts[0]
    return type(first)(
        spec=spec,
        offsets=offsets_of(np.concatenate([part.lengths for part in parts])),
        columns=_joined_columns(parts),
        behavior_tables=_tables_in_use(parts, fields["behaviors"]),
        prob_decimals=_coarsest([part.prob_decimals for part in parts]),
        column_decimals=_coarsest([part.column_decimals for part in parts]),
        in_start_order=all(part.in_start_order for part in parts),
        assumptions=_each_once([part.assumptions for part in parts]),
        clipped=first.clipped if all(part.clipped == first.clipped for part in parts) else None,
        conditions=conditions.shared([part.conditions for part in parts]),
        roles={name: role for part in parts for name, role in part.roles.items()},
        action_labels=action_labels,
        actions_declared=all(part.actions_declared for part in parts),
        action_chances=implied.joined(part.action_chances for part in parts),
        estimated=any(part.estimated for part in parts),
        **fields,
    )


def check_same_numbering(first: Ragged, second: Ragged) -> None:
    """Refuse two logs in which columns such as `new_0` would stand for different actions."""
    pairs = zip(first.action_labels or (), second.action_labels or (), strict=False)
    if all(one == other for one, other in pairs):
        return
    for name in first.columns:
        is_numbered = name.endswith("_0") and _cells.find(name, first.roles) is None
        if is_numbered and name in second.columns:
            raise ValueError(
                f"these logs number their actions differently, so their columns {name}, … would "
                "mean different actions; give both the same action_labels, with the columns in "
                "that order"
            )


def _check_not_cut_short(part: Ragged, horizon: int) -> None:
    """Refuse episodes that were cut at their own table's horizon, if the joint one is longer."""
    marks_endings = not {"done", "truncated"}.isdisjoint(part.roles.values())
    if marks_endings and part.spec.horizon < horizon and part.truncated.any():
        raise ValueError(
            f"some of these episodes were cut after {part.spec.horizon} steps, and others run to "
            f"{horizon}; read them all with the same horizon="
        )


def _each_once(groups: list[tuple[Any, ...]]) -> tuple[Any, ...]:
    """Return the distinct items of several tuples, in the order in which they first appear."""
    return tuple(dict.fromkeys(item for group in groups for item in group))


def _coarsest(decimals: list[int | None]) -> int | None:
    """Return the fewest decimals that any set was rounded to, or None if none was rounded."""
    return min(filter(None, decimals), default=None)


def _shared_space(parts: Sequence[Ragged], name: str) -> Any:
    """Return the space in the field `name`, on which all the sets that have one must agree."""
    known = [getattr(part, name) for part in parts if getattr(part, name) is not None]
    if any(space != known[0] for space in known):
        raise ValueError(f"these episodes differ in their {name}; join those of one env only")
    return known[0] if known else None


def _joined_field(parts: Sequence[Ragged], name: str) -> Tree:
    """Join the sets' arrays in the field `name`. Return None if any set lacks that field."""
    values = [getattr(part, name) for part in parts]
    if any(value is None for value in values):
        return None
    if name == "identities":
        return identity.join(values)
    if name == "observations" and all(part.observation_space == _cells.Rows() for part in parts):
        return _joined_rows(values)

    def join_arrays(*arrays: np.ndarray) -> np.ndarray:
        forms = {(array[:1].size, _cells.is_text(array)) for array in arrays}
        if len(forms) > 1:
            raise ValueError(
                f"these episodes differ in the form of their {name}; join only sets that have as "
                "many values in a row, and that all hold numbers or all hold text"
            )
        # Rows that were read from a table are flat, so they take the shape with the most axes.
        row_shape = max((array.shape[1:] for array in arrays), key=len)
        return np.concatenate([array.reshape(-1, *row_shape) for array in arrays])

    return _trees.map(join_arrays, *values)


def _joined_rows(tables: Sequence[_cells.Table]) -> _cells.Table:
    """Join the raw rows that one agent's policies saw. A feature that a set lacks is a gap."""
    joined = {}
    for name in _each_once([tuple(table) for table in tables]):
        columns = [table.get(name, np.full(_trees.length(table), np.nan)) for table in tables]
        if any(map(_cells.is_text, columns)):  # a column of nothing but gaps is read as numbers
            columns = [cells if _cells.is_text(cells) else _cells.texts(cells) for cells in columns]
        joined[name] = np.concatenate(columns)
    return joined


def _joined_columns(parts: Sequence[Ragged]) -> dict[str, np.ndarray]:
    """Join the entries of `columns` that every set has, and any set's flags of unreported ones."""
    joined = {}
    for name in _each_once([tuple(part.columns) for part in parts]):
        if not (unreported.is_column(name) or all(name in part.columns for part in parts)):
            continue
        arrays = [part.columns.get(name, np.zeros(len(part.rewards), bool)) for part in parts]
        # One file may hold as text what another holds as date-times or numbers. Text fits all.
        kinds = {(array.dtype.kind in "mM", _cells.is_text(array)) for array in arrays}
        if len(kinds) > 1:
            arrays = [array if _cells.is_text(array) else array.astype(str) for array in arrays]
        joined[name] = np.concatenate(arrays)
    return joined


def _tables_in_use(parts: Sequence[Ragged], behaviors: np.ndarray) -> dict[str, np.ndarray]:
    """Return the sets' `behavior_tables`, without those of policies that ran no episode."""
    in_use = {f"{behavior:016x}" for behavior in np.unique(behaviors)}
    return {
        fingerprint: table
        for part in parts
        for fingerprint, table in part.behavior_tables.items()
        if fingerprint in in_use
    }


def _joined_max_weight(parts: Sequence[Ragged]) -> float | None:
    """Return the largest `max_weight` of the sets. Either all or none of them must be weighted."""
    declared = [part.max_weight for part in parts if part.max_weight is not None]
    if 0 < len(declared) < len(parts):
        raise ValueError(
            "only some of these episodes have sampling weights; give the others a weight column "
            "too, which is 1 where every episode was kept"
        )
    return max(declared, default=None)


def _joined_start_times(parts: Sequence[Ragged]) -> np.ndarray | None:
    """Join the sets' start times, with NaN for the episodes of a set that has none."""
    if all(part.start_times is None for part in parts):
        return None
    return np.concatenate(
        [
            np.full(len(part), np.nan) if part.start_times is None else part.start_times
            for part in parts
        ]
    )
