"""`read_episodes`, and its options applied to one table or to many."""

import dataclasses
import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypedDict, Unpack

import numpy as np
import pandas as pd

from safe_rl import _checks
from safe_rl._cells import find
from safe_rl._types import PathLike
from safe_rl.data import files
from safe_rl.data.episodes import Episodes
from safe_rl.data.labelled import CATEGORY, FEATURE
from safe_rl.data.ragged import ActionChances, Clipped
from safe_rl.data.returns import AUTO, SpecLike
from safe_rl.data.signals import checked_names
from safe_rl.data.steps import features, unused
from safe_rl.data.steps.assemble import Declared, assemble
from safe_rl.data.steps.cells import Steps
from safe_rl.data.tables import buried, folders, formats, labels, lists, roles, totals, written
from safe_rl.data.tables.dialect import Dialect
from safe_rl.data.tables.folders import LogFile
from safe_rl.identity.layout import FILE_BITS
from safe_rl.policies.base import Policy
from safe_rl.storage import archive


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
    propensities: str | None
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


def read_episodes(
    source: PathLike | pd.DataFrame,
    *,
    spec: SpecLike | None = None,
    **options: Unpack[ReadOptions],
) -> Episodes:
    """Read a log from a CSV, Excel, JSON Lines or Parquet file, a folder of them, or a DataFrame.

    The columns are `episode`, `obs` (or `obs_0`, `obs_1`, …), `action`, `reward`, `action_prob` or
    `action_log_prob`, and optionally `step` and `done`, in any letter case. Others are kept. A
    column of date-times orders the rows of each episode.

    Args:
        source: The log. Text files may be compressed as `.gz` or `.zip`.
        spec: The horizon and the limits of the rewards. A file from `Episodes.save` has its own.
            "auto" measures a range on a tenth of the episodes, at most 2,000, which bounds then
            leave out.
        **options: How to read it.

    Keyword Args:
        horizon (int): With "auto", the number of steps that count. By default it is the length of
            the longest episode, and then every episode must have ended.
        worst_return (float): With "auto", the least return possible. Without it, a pass is
            conditional on the measured range.
        columns (dict): Your names by role, such as `{"reward": "click", "obs": ["age", "visits"]}`.
            A role set to None says that the log has no such column. `cost` takes minus a column as
            the reward. `unit` names the user or group that several episodes share, `weight` a
            sampling weight, `pdrop` a row's chance of having been dropped, and `count` the number
            of identical episodes that one stands for.
        max_weight (float): With `weight` or `pdrop`, the largest weight that was possible.
        features (list): The columns that a policy reads, in place of `obs`: numbers of any scale,
            categories and booleans, with or without gaps.
        signals (list): Columns for constraints, to check now. A constraint may name any column.
        action_labels (list): The labels in the action column, in the order of the policy's actions.
        behavior (Policy | str): The one policy that wrote the log, or a name for it.
        propensities (str): "estimate", for a log without probabilities. No result is then exact.
        prob_decimals (int): The number of decimals that the probabilities were rounded to.
        clipped (str): "mass" or "draw", as in `Episodes.from_steps`.
        in_start_order (bool): Declares that episodes first appear in the order in which they
            started, going through a folder's files by name.
        time_format (str): How date-times are written, such as "%d/%m/%Y %H:%M".
        sep (str): What separates a CSV file's cells, if that is not found.
        decimal (str): A CSV file's decimal mark.
        thousands (str): A CSV file's separator of thousands.
        skip_rows (int): The lines above the header, if that is not found.
        sheet (str): Which of a workbook's sheets holds the log.
        encoding (str): A text file's encoding; UTF-8 by default.
        max_rows (int): Larger logs are refused; 50 million by default. See `Shards`.

    Examples:
        >>> import pandas as pd
        >>> import safe_rl as srl
        >>> log = pd.DataFrame({"user": ["a", "b", "a"], "click": [0, 1, 1], "action_prob": 0.5})
        >>> names = {"episode": "user", "reward": "click"}
        >>> srl.read_episodes(log, spec=srl.ReturnSpec(2, (0, 1)), columns=names)
        <Episodes: 2 episodes, 3 steps>
    """
    if isinstance(source, str | os.PathLike) and archive.kind(path := archive.existing(source)):
        return _as_saved(path, spec, options)
    if not isinstance(source, str | os.PathLike | pd.DataFrame):
        raise ValueError(f"got a {type(source).__name__}; pass a path or a pandas DataFrame")
    found = [] if isinstance(source, pd.DataFrame) else folders.find(source)
    if spec is None and options.get("worst_return") is not None:
        spec = "auto"
    if spec is None:
        raise ValueError(
            "a table does not say how its returns are limited; pass spec='auto' (--spec auto), or "
            "spec=ReturnSpec(horizon=..., reward_range=(low, high)) (--horizon and --reward-range)"
        )
    reader = Reader(spec=spec, **options)
    if isinstance(source, pd.DataFrame):
        return reader.from_frame(source)
    if (data := reader.read(reader.arrange(found))) is None:
        raise ValueError(f"{source} has no rows; check the export")
    return data


def _as_saved(path: Path, spec: SpecLike | None, options: ReadOptions) -> Episodes:
    """Saved episodes. Only the worst return of a measured range can be added to them."""
    saved = Episodes.load(path)
    worst_return = options.pop("worst_return", None)
    has_other_options = Reader(spec=saved.spec, **options) != Reader(spec=saved.spec)
    if spec not in (None, AUTO, saved.spec) or has_other_options:
        raise ValueError(f"{path} holds its own spec and columns; leave a table's options out")
    if worst_return is None:
        return saved
    declared = dataclasses.replace(saved.spec, worst_return=worst_return)
    return dataclasses.replace(saved, spec=declared).check()


@dataclass(frozen=True, kw_only=True)
class Reader:
    """The options of `read_episodes`, to apply to one table or to many.

    Attributes:
        day_first: How to read a date such as 01/02/2026, once some file of the log has shown it.
        is_whole_log: Whether what is read at once is the whole log, and not one shard of it.
        action_chances: Otherwise, those of the whole log, once they are known.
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
    propensities: str | None = None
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
    def named(self) -> dict[str, list[str]]:
        """The user's columns by role."""
        return roles.mapping(self.columns)

    @cached_property
    def _dialect(self) -> Dialect:
        named = [self.named.get(role, [role]) for role in ("episode", "action")]
        named += [self.named.get("time", [])] if self.time_format else []
        as_text = tuple(names[0] for names in named if len(names) == 1)
        skipped = _checks.count("skip_rows", self.skip_rows, least=0)
        marks = self.named.get("reward") or self.named.get("cost") or ["reward", "rewards"]
        return Dialect(
            sep=self.sep,
            decimal=self.decimal,
            thousands=self.thousands,
            skip_rows=skipped,
            encoding=self.encoding,
            as_text=as_text,
            landmarks=tuple(marks),
            known_names=(*roles.ROLES, *(name for names in self.named.values() for name in names)),
            sheet=self.sheet,
        )

    def arrange(self, found: list[LogFile]) -> list[LogFile]:
        """A folder's files in the order to read them, none of them a plain copy."""
        folders.refuse_copies(found, self._dialect)
        return folders.in_natural_order(found) if self.in_start_order else found

    def read(self, found: list[LogFile]) -> Episodes | None:
        """Files as one log; None without rows. An episode may span them if it has a step column."""
        left = _checks.count("max_rows", self.max_rows)
        for file in found:
            left -= formats.unpacked_rows(file.path, file.format, left)
            formats.check_size(self.max_rows - left, self.max_rows)
        filled, frames, rows = [], {}, 0
        for file in found:
            if len(frame := file.read(self._dialect, self.max_rows)):
                filled.append(file)
                frame = lists.as_steps(frame, self.named, str(file.path), file.number << FILE_BITS)
                frames[str(file.path)], rows = frame, rows + len(frame)
                formats.check_size(rows, self.max_rows)
        if not filled:
            return None
        starts = [file.number << FILE_BITS for file in filled]
        steps = self._steps(frames)
        if "episode" not in steps.roles:
            numbers = zip(starts, frames.values(), strict=True)
            steps.row_labels = np.concatenate([np.arange(len(f)) + start for start, f in numbers])
        return self._assemble(steps, next(iter(frames.values())))

    def from_frame(self, source: pd.DataFrame) -> Episodes:
        """A DataFrame as a log."""
        formats.check_size(len(source), self.max_rows)
        frame, index = formats.without_index(source).dropna(how="all"), source.index
        frame = lists.as_steps(frame, self.named, "the DataFrame", 0)
        steps = self._steps({"the DataFrame": frame})
        # An index of distinct numbers still names its rows after the frame has been sliced.
        if index.dtype.kind in "iu" and index.is_unique:
            steps.row_labels = index.to_numpy(np.int64)[frame.index]
        return self._assemble(steps, frame)

    def _steps(self, frames: dict[str, pd.DataFrame]) -> Steps:
        """Frames, by the name of their source, as columns by role."""
        sources = list(frames)
        ids = [*self.named.get("episode", ["episode"]), *self.named.get("unit", [])]
        frame = _join(frames, ids)
        unearthed = buried.columns(frame, [name for names in self.named.values() for name in names])
        frame = frame.assign(**unearthed) if unearthed else frame
        ends = np.cumsum([len(part) for part in frames.values()]).tolist()
        found = roles.find(list(frame.columns), self.named, sources[0])

        def place(row: int) -> str:
            return f"{sources[np.searchsorted(ends, row, 'right')]}, row {frame.index[row]}"

        for start, stop in itertools.pairwise([0, *ends]):
            totals.refuse(frame, range(start, stop), found, place)
        means_terminated = roles.means_terminated(found, self.named)
        kept_roles = [*roles.KEPT, "truncated"] if means_terminated else roles.KEPT
        used = {name for role, names in found.items() if role not in kept_roles for name in names}
        steps = Steps(
            {r: roles.values(frame, r, names, place, self.decimal) for r, names in found.items()},
            roles.kept(frame, [name for name in frame if name not in used]),
            {role: ", ".join(map(str, names[:8])) for role, names in found.items()},
            place,
            frame.index,
            files=dict(zip(sources, ends, strict=True)),
            decimal=self.decimal,
            reading=_role_of_each(found),
            done_means_terminated=means_terminated,
            unhashed=[name.strip() for name in unearthed],
        )
        if "action" in found:
            labels.resolve(steps, self.action_labels, self._dialect)
        if self.action_labels is None:
            roles.check_numbering(found, self.named)
        if self.named.get("cost"):
            steps.reading[str(found["reward"][0]).strip()] = "cost"
        self._add_features(steps, frame)
        return steps

    def _add_features(self, steps: Steps, frame: pd.DataFrame) -> None:
        header, signals = {str(name).strip(): name for name in frame}, self._signals
        for name in checked_names("features", self.features):
            if self.named.get("obs"):
                raise ValueError("features take the place of obs; leave obs out of columns")
            if (key := find(name, header)) is None:
                raise ValueError(
                    f"the log has no column {name!r} for a feature; its header reads "
                    f"{list(header)!s:.200}"
                )
            role = "signal" if find(key, signals) else steps.reading.get(key, "obs")
            if role == "episode":
                raise ValueError(f"{name!r} is the episode's id; leave it out of features")
            if role not in ("obs", "step", "time", "unit", "action_masks", FEATURE, CATEGORY):
                raise features.leak(name, f"also the log's {role}")
            series = frame[header[key]]
            steps.features[name] = features.read(series, steps.place, self.decimal)
            steps.reading.pop(key, None)
            steps.reading[name] = CATEGORY if series.dtype == "category" else FEATURE
        if steps.features:
            steps.reading = {name: role for name, role in steps.reading.items() if role != "obs"}
            features.refuse_leaks(steps, steps.features)

    @property
    def _signals(self) -> tuple[str, ...]:
        return checked_names("signals", self.signals)

    def suspects(self, data: Episodes) -> list[unused.Suspect]:
        """The columns without a use that may be a unit, a weight or a count."""
        return unused.suspects(data, roles.answered(self.named))

    def _assemble(self, steps: Steps, first: pd.DataFrame) -> Episodes:
        """A table that `to_frame` wrote says itself how its clipped actions were scored."""
        scoring: set[Any] = set(dict(steps.others).get(files.CLIPPED_COLUMN, ()))
        steps.others = {k: v for k, v in steps.others.items() if k != files.CLIPPED_COLUMN}
        if not scoring and files.is_collected(first):
            scoring = {"mass"}
        written_max_weight = written.take_roles(steps, roles.answered(self.named))
        declared = Declared(
            spec=self.spec,
            horizon=self.horizon,
            worst_return=self.worst_return,
            max_weight=written_max_weight if self.max_weight is None else self.max_weight,
            max_rows=self.max_rows,
            day_first=self.day_first,
            behavior=self.behavior,
            prob_decimals=self.prob_decimals,
            clipped=self.clipped,
            in_start_order=self.in_start_order,
            time_format=self.time_format,
            finds_time="time" not in self.named,
            signals=self._signals,
            propensities=self.propensities,
        )
        if self.clipped is None and scoring in ({"mass"}, {"draw"}):
            declared = dataclasses.replace(declared, clipped=scoring.pop())
        data = assemble(Episodes, steps, declared)
        unused.refuse(self.suspects(data))
        if not self.is_whole_log:
            data = dataclasses.replace(data, action_chances=self.action_chances)
        return (
            dataclasses.replace(data, estimated=True) if files.ESTIMATED_COLUMN in first else data
        )


def _role_of_each(found: dict[str, list[Any]]) -> dict[str, str]:
    """Each column's role. One that is the unit and also has another role is known by that one."""
    reading: dict[str, str] = {}
    for role, names in found.items():
        for name in (str(name).strip() for name in names):
            if role != "unit" or name not in reading:
                reading[name] = role
    return reading


def _join(frames: dict[str, pd.DataFrame], id_columns: list[str]) -> pd.DataFrame:
    """The frames of several files as one, if they have the same columns."""

    def fold(name: object) -> str:  # "a b" and "a_b" may stand side by side
        return str(name).strip().lower()

    names, renamed = {fold(name): name for name in next(iter(frames.values())).columns}, []
    for source, frame in frames.items():
        folded = pd.Index([fold(name) for name in frame.columns])
        if folded.has_duplicates:
            raise ValueError(
                f"{source} has two columns named {folded[folded.duplicated()][0]!r}; rename one"
            )
        if odd := set(folded) ^ set(names):
            raise ValueError(
                f"{source} differs from the first shard in the column {min(odd)!r}; align them"
            )
        renamed.append(frame.set_axis([names[name] for name in folded], axis=1))
    if len(renamed) == 1:
        return renamed[0]
    for id_column in id_columns:
        ids = names.get(find(id_column, names) or "")
        if ids is not None and len({frame[ids].dtype for frame in renamed}) > 1:
            for frame in renamed:  # joined as they are, whole numbers could turn into floats
                frame[ids] = frame[ids].convert_dtypes().astype("string").astype(object)
    return pd.concat(renamed)
