"""Turning a log's DataFrame into `Steps`: arrays by role, features, and the other columns."""

from collections.abc import Sequence

import pandas as pd

from safe_rl._cells import find
from safe_rl.data.labelled import CATEGORY, FEATURE
from safe_rl.data.signals import checked_names
from safe_rl.data.steps import features
from safe_rl.data.steps.cells import Steps
from safe_rl.data.tables import arrays, labels, nested_ids, roles, totals
from safe_rl.data.tables.dialect import Dialect
from safe_rl.data.tables.stacking import StackedFiles

_MOST_NAMES_SHOWN = 8  # of a role that spans many columns, so that an error stays readable
# A policy can know these before it acts, so their columns may also be features.
_KNOWN_BEFORE_ACTING = ("obs", "step", "time", "unit", "action_masks", FEATURE, CATEGORY)


def convert(
    log: StackedFiles,
    *,
    named: roles.Named,
    dialect: Dialect,
    action_labels: Sequence[labels.Label] | None,
    feature_names: Sequence[str],
    signal_names: Sequence[str],
) -> Steps:
    """Give the columns of a log their roles, and turn them into arrays.

    Args:
        log: The rows of all the files.
        named: The columns that the user named for each role.
        dialect: How the log writes its numbers.
        action_labels: The labels of the actions, if the user listed them.
        feature_names: The columns that a policy reads in place of observations.
        signal_names: The columns that constraints read.
    """
    nested = nested_ids.columns(log.frame, roles.named_columns(named))
    frame = log.frame.assign(**nested) if nested else log.frame
    found = roles.find(list(frame.columns), named, log.first_source)
    for file_rows in log.row_ranges():
        totals.refuse(frame, file_rows, found, log.describe_row)

    done_means_terminated = roles.means_terminated(found, named)
    kept_roles = [*roles.KEPT, "truncated"] if done_means_terminated else roles.KEPT
    consumed = {name for role, names in found.items() if role not in kept_roles for name in names}
    steps = Steps(
        roles={
            role: arrays.of_role(frame, role, names, log.describe_row, dialect.decimal)
            for role, names in found.items()
        },
        others=arrays.of_others(frame, [name for name in frame if name not in consumed]),
        names={
            role: ", ".join(map(str, names[:_MOST_NAMES_SHOWN])) for role, names in found.items()
        },
        describe_row=log.describe_row,
        row_numbers=frame.index,
        file_ends=log.ends,
        decimal=dialect.decimal,
        column_roles=_role_of_each_column(found),
        done_means_terminated=done_means_terminated,
        unhashed=[name.strip() for name in nested],
    )

    if "action" in found:
        labels.resolve(steps, action_labels, dialect)
    if action_labels is None:
        roles.check_numbering(found, named)
    if named.get("cost"):
        steps.column_roles[str(found["reward"][0]).strip()] = "cost"

    signal_names = checked_names("signals", signal_names)
    feature_names = checked_names("features", feature_names)
    if feature_names:
        if named.get("obs"):
            raise ValueError("features take the place of obs; leave obs out of columns")
        _add_features(steps, frame, feature_names, signal_names, dialect.decimal)
    return steps


def _role_of_each_column(found: roles.Found) -> dict[str, str]:
    """Return each column's role. A column that is the unit and has another role gets the other."""
    column_roles: dict[str, str] = {}
    for role, names in found.items():
        for name in names:
            key = str(name).strip()
            if role != "unit" or key not in column_roles:
                column_roles[key] = role
    return column_roles


def _add_features(
    steps: Steps,
    frame: pd.DataFrame,
    feature_names: Sequence[str],
    signal_names: Sequence[str],
    decimal: str,
) -> None:
    """Read the feature columns into `steps`, where they take the place of the observations."""
    header = {str(name).strip(): name for name in frame}
    for name in feature_names:
        key = find(name, header)
        if key is None:
            raise ValueError(
                f"the log has no column {name!r} for a feature; its header reads "
                f"{list(header)!s:.200}"
            )
        role = "signal" if find(key, signal_names) else steps.column_roles.get(key, "obs")
        if role == "episode":
            raise ValueError(f"{name!r} is the episode's id; leave it out of features")
        if role not in _KNOWN_BEFORE_ACTING:
            raise features.leak_error(name, f"also the log's {role}")

        series = frame[header[key]]
        steps.features[name] = features.read(series, steps.describe_row, decimal)
        steps.column_roles.pop(key, None)
        steps.column_roles[name] = CATEGORY if series.dtype == "category" else FEATURE

    steps.column_roles = {name: role for name, role in steps.column_roles.items() if role != "obs"}
    features.refuse_leaks(steps)
