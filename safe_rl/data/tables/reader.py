"""The options for reading a log, and the order in which the stages of reading are run."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypedDict

import numpy as np
import pandas as pd

from safe_rl import _checks
from safe_rl.data import files
from safe_rl.data.episodes import Episodes
from safe_rl.data.ragged import ActionChances, Clipped
from safe_rl.data.returns import SpecLike
from safe_rl.data.signals import checked_names
from safe_rl.data.steps import unused
from safe_rl.data.steps.allocation import Propensities
from safe_rl.data.steps.assemble import Declared, assemble
from safe_rl.data.steps.cells import Steps
from safe_rl.data.tables import (
    folders,
    formats,
    labels,
    list_cells,
    roles,
    stacking,
    to_steps,
    written_roles,
)
from safe_rl.data.tables.dialect import Dialect
from safe_rl.data.tables.folders import LogFile
from safe_rl.policies.base import Policy

_FRAME_NAME = "the DataFrame"  # stands where an error message would name a file


class ReadOptions(TypedDict, total=False):
    """The options that `read_episodes` and `Shards` share."""

    horizon: int | None
    worst_return: float | None
    columns: roles.Columns | None
    max_weight: float | None
    features: Sequence[str]
    signals: Sequence[str]
    action_labels: Sequence[labels.Label] | None
    behavior: Policy | str | None
    propensities: Propensities | None
    prob_decimals: int | None
    clipped: Clipped | None
    in_start_order: bool
    time_format: str | None
    sep: str | None
    decimal: str
    thousands: str | None
    skip_rows: int
    sheet: str | None
    encoding: str
    max_rows: int


@dataclass(frozen=True, kw_only=True)
class Reader:
    """A `Reader` holds the options of `read_episodes`, and applies them to files or a DataFrame.

    The last three fields are not options. `Shards` reads one file at a time, and uses them to tell
    the reader what only the whole log shows.

    Attributes:
        day_first: Whether a date such as 01/02/2026 has the day first, if some file has shown it.
        is_whole_log: Whether one call of `read` gets the whole log, and not one shard of it.
        action_chances: For a shard, the `action_chances` of the whole log, once they are known.
    """

    spec: SpecLike
    horizon: int | None = None
    worst_return: float | None = None
    columns: roles.Columns | None = None
    max_weight: float | None = None
    features: Sequence[str] = ()
    signals: Sequence[str] = ()
    action_labels: Sequence[labels.Label] | None = None
    behavior: Policy | str | None = None
    propensities: Propensities | None = None
    prob_decimals: int | None = None
    clipped: Clipped | None = None
    in_start_order: bool = False
    time_format: str | None = None
    sep: str | None = None
    decimal: str = "."
    thousands: str | None = None
    skip_rows: int = 0
    sheet: str | None = None
    encoding: str = "utf-8-sig"
    max_rows: int = formats.MAX_ROWS
    day_first: bool | None = None
    is_whole_log: bool = True
    action_chances: ActionChances | None = None

    @cached_property
    def named(self) -> roles.Named:
        """The columns that `columns=` names for each role."""
        return roles.parse_columns(self.columns)

    @cached_property
    def _dialect(self) -> Dialect:
        # Ids and labels stay text, so that 007 does not become 7. So do times in a given format.
        verbatim = [self.named.get(role, [role]) for role in ("episode", "action")]
        if self.time_format:
            verbatim.append(self.named.get("time", []))
        skip_rows = _checks.count("skip_rows", self.skip_rows, least=0)
        return Dialect(
            sep=self.sep,
            decimal=self.decimal,
            thousands=self.thousands,
            skip_rows=skip_rows,
            encoding=self.encoding,
            sheet=self.sheet,
            text_columns=tuple(names[0] for names in verbatim if len(names) == 1),
            reward_names=tuple(roles.reward_names(self.named)),
            known_names=(*roles.ROLES, *roles.named_columns(self.named)),
        )

    def arrange(self, found: list[LogFile]) -> list[LogFile]:
        """Return a folder's files in the order to read them, and refuse any copy of a file."""
        folders.refuse_copies(found, self._dialect)
        return folders.in_natural_order(found) if self.in_start_order else found

    def read(self, found: list[LogFile]) -> Episodes | None:
        """Read some files as one log, or return None if they have no rows.

        An episode may span several files if the log has a step column.
        """
        self._check_size_before_reading(found)
        frames: dict[str, pd.DataFrame] = {}
        first_labels = []
        rows = 0
        for file in found:
            frame = file.read(self._dialect, self.max_rows)
            if not len(frame):
                continue
            source = str(file.path)
            frames[source] = list_cells.as_steps(frame, self.named, source, file.first_label)
            first_labels.append(file.first_label)
            rows += len(frames[source])
            formats.check_size(rows, self.max_rows)
        if not frames:
            return None

        steps = self._to_steps(frames)
        if "episode" not in steps.roles:
            pairs = zip(first_labels, frames.values(), strict=True)
            labels_by_file = [first + np.arange(len(frame)) for first, frame in pairs]
            steps.row_labels = np.concatenate(labels_by_file)
        return self._to_episodes(steps, first_frame=next(iter(frames.values())))

    def from_frame(self, source: pd.DataFrame) -> Episodes:
        """Read a DataFrame as a log."""
        formats.check_size(len(source), self.max_rows)
        frame = formats.without_blank_rows(formats.without_index(source))
        frame = list_cells.as_steps(frame, self.named, _FRAME_NAME, first_id=0)
        steps = self._to_steps({_FRAME_NAME: frame})
        # An index of distinct numbers still names its rows after the frame has been sliced.
        if source.index.dtype.kind in "iu" and source.index.is_unique:
            steps.row_labels = source.index.to_numpy(np.int64)[frame.index]
        return self._to_episodes(steps, first_frame=frame)

    def suspects(self, data: Episodes) -> list[unused.Suspect]:
        """Return the columns without a use that may be a unit, a weight or a count."""
        return unused.suspects(data, roles.answered(self.named))

    def _check_size_before_reading(self, found: list[LogFile]) -> None:
        """Refuse files that are plainly past `max_rows`, before they can fill the memory."""
        max_rows = _checks.count("max_rows", self.max_rows)
        rows = 0
        for file in found:
            rows += formats.unpacked_rows(file.path, file.format, limit=max_rows - rows)
            formats.check_size(rows, self.max_rows)

    def _to_steps(self, frames: dict[str, pd.DataFrame]) -> Steps:
        """Turn DataFrames, given by the name of their source, into columns with roles."""
        id_columns = [*self.named.get("episode", ["episode"]), *self.named.get("unit", [])]
        return to_steps.convert(
            stacking.stack(frames, id_columns),
            named=self.named,
            dialect=self._dialect,
            action_labels=self.action_labels,
            feature_names=self.features,
            signal_names=self.signals,
        )

    def _to_episodes(self, steps: Steps, first_frame: pd.DataFrame) -> Episodes:
        """Assemble the episodes. What `to_frame` wrote into the table fills in unset options."""
        written_clipped = written_roles.take_clipped(steps, first_frame)
        written_max_weight = written_roles.take_roles(steps, roles.answered(self.named))
        declared = Declared(
            spec=self.spec,
            horizon=self.horizon,
            worst_return=self.worst_return,
            max_weight=written_max_weight if self.max_weight is None else self.max_weight,
            max_rows=self.max_rows,
            day_first=self.day_first,
            behavior=self.behavior,
            prob_decimals=self.prob_decimals,
            clipped=written_clipped if self.clipped is None else self.clipped,
            in_start_order=self.in_start_order,
            time_format=self.time_format,
            finds_time="time" not in self.named,
            signals=checked_names("signals", self.signals),
            propensities=self.propensities,
            is_whole_log=self.is_whole_log,
        )
        data = assemble(Episodes, steps, declared)
        unused.refuse(self.suspects(data))
        if not self.is_whole_log:
            data = dataclasses.replace(data, action_chances=self.action_chances)
        if files.ESTIMATED_COLUMN in first_frame:
            data = dataclasses.replace(data, estimated=True)
        return data
