"""Tables with one row a step, as `Episodes`."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from safe_rl import _archive, _checks, identity
from safe_rl.data import files
from safe_rl.data.episodes import Episodes
from safe_rl.data.files import fold
from safe_rl.data.steps import Steps, assemble, is_continuous
from safe_rl.returns import ReturnSpec

ROLES = (
    *("episode", "step", "obs", "action", "reward", "action_prob", "action_log_prob"),
    *("action_probs", "action_masks", "done", "truncated"),
)
# The roles that may span numbered columns, and those columns' stem.
_NUMBERED = {
    "obs": "obs",
    "action": "action",
    "action_probs": "action_prob",
    "action_masks": "action_mask",
}


@dataclass(frozen=True, kw_only=True)
class Reader:
    """The options of `read_episodes`, to apply to one table or to many."""

    spec: ReturnSpec
    columns: Mapping[str, Any] | None = None
    action_labels: Sequence[Any] | None = None
    behavior: Any = None
    prob_decimals: int | None = None
    in_start_order: bool = False
    sep: str | None = None
    decimal: str = "."
    skip_rows: int = 0
    encoding: str = "utf-8-sig"
    max_rows: int = files.MAX_ROWS

    @property
    def _mapping(self) -> dict[str, Any]:
        """Role to name. A pair written as for `DataFrame.rename` is turned round."""
        if not isinstance(self.columns or {}, Mapping):
            raise ValueError("columns must map roles to your names, such as {'reward': 'click'}")
        pairs = (self.columns or {}).items()
        turned = dict((v, k) if k not in ROLES and v in ROLES else (k, v) for k, v in pairs)
        return {
            _checks.choice("role in columns", role, ROLES): name for role, name in turned.items()
        }

    def read(self, paths: list[Path], first_shard: int = 0) -> Episodes:
        """Files as one log. An episode may span them if it has a step column."""
        files.check_size(files.rough_rows(paths), self.max_rows)
        dialect = files.Dialect(self.sep, self.decimal, self.skip_rows, self.encoding)
        as_text = [fold(self._mapping.get("episode", "episode"))]
        frames = {str(path): files.read(path, dialect, as_text, self.max_rows) for path in paths}
        return self.convert(frames, first_shard)

    def convert(
        self, frames: dict[str, pd.DataFrame], first_shard: int = 0, row_labels: Any = None
    ) -> Episodes:
        """Frames, by the name of their source, as one log."""
        frame, sources = _join(frames), list(frames)
        files.check_size(len(frame), self.max_rows)
        ends = np.cumsum([len(part) for part in frames.values()])
        found = self._find(frame, sources[0])

        def place(row: int) -> str:
            return f"{sources[np.searchsorted(ends, row, 'right')]}, row {frame.index[row]}"

        roles = {role: _values(frame, role, names, place) for role, names in found.items()}
        used = {name for names in found.values() for name in names}
        others = {str(name).strip(): _column(frame[name]) for name in frame if name not in used}
        steps = Steps(
            roles, others, {r: ", ".join(map(str, n)) for r, n in found.items()}, place, frame.index
        )
        steps.in_start_order = self.in_start_order
        if "episode" not in roles:
            shards = enumerate(frames.values(), first_shard)
            positions = np.concatenate([np.arange(len(f)) + (i << 40) for i, f in shards])
            steps.row_labels = (positions if row_labels is None else row_labels).view(np.uint64)
        elif len(frames) > 1 and "step" not in roles:
            codes, shard = (
                pd.factorize(roles["episode"])[0],
                np.repeat(ends, np.diff(ends, prepend=0)),
            )
            steps.refuse(
                "episode",
                (pd.Series(shard).groupby(codes).transform("first") != shard).to_numpy(),
                "is also an id in an earlier file; give each episode an id of its own, "
                "or add a step column if it really goes on here",
            )
        if self.action_labels is not None and "action" in roles:
            steps.roles["action"] = _numbered_actions(steps, self.action_labels)
        return assemble(steps, self.spec, self.behavior, self.prob_decimals)

    def _find(self, frame: pd.DataFrame, source: str) -> dict[str, list[Any]]:
        """The frame's columns for each role that it has."""
        folded, mapping = {fold(name): name for name in frame.columns}, self._mapping
        found: dict[str, list[Any]] = {}
        for role in sorted(ROLES, key=lambda role: role not in mapping):
            if role in mapping:
                wanted = (
                    mapping[role] if isinstance(mapping[role], list | tuple) else [mapping[role]]
                )
                names = [fold(name) for name in wanted]
            elif role == "done" and "terminated" in folded:
                names = ["terminated"]
            elif role in folded or role not in _NUMBERED:
                names = [role]
            else:
                matches = (re.fullmatch(rf"{_NUMBERED[role]}_(\d+)", name) for name in folded)
                names = [m[0] for m in sorted(filter(None, matches), key=lambda m: int(m[1]))]
            missing = [name for name in names if name not in folded]
            if missing and (role in mapping or role == "reward"):
                raise ValueError(
                    f"{source} has no column {missing[0]!r}; its header reads "
                    f"{list(map(str, frame.columns))!s:.200}. Map it with columns (--columns). "
                    f"{files.HINT}"
                )
            taken = [name for others in found.values() for name in others]
            if names and not missing and (role in mapping or folded[names[0]] not in taken):
                found[role] = [folded[name] for name in names]
        if (
            "action_prob" in found and "action_log_prob" in found
        ):  # the one that was named, or the finer
            del found["action_log_prob" if "action_prob" in mapping else "action_prob"]
        if [fold(name) for name in found.get("done", [])] == ["terminated"]:
            found.pop("truncated", None)
        return found


def read_episodes(source: Any, *, spec: ReturnSpec | None = None, **options: Any) -> Episodes:
    """Read a log from a CSV or Parquet file, a folder of them, or a DataFrame.

    The columns are `episode`, `obs` (or `obs_0`, `obs_1`, …), `action`, `reward`, `action_prob` or
    `action_log_prob`, and optionally `step` and `done`, in any letter case. Others are kept.

    Args:
        spec: The horizon and the limits of the rewards. A file from `Episodes.save` has its own.
        columns: Your names by role, such as `{"reward": "click", "obs": ["age", "visits"]}`.
        action_labels: The labels in the action column, in the order of the policy's actions.
        behavior, prob_decimals, in_start_order: As in `Episodes.from_steps`.
        sep, decimal, skip_rows, encoding: How a CSV file is written.
        max_rows: Larger logs are refused; 50 million by default. See `Shards`.
    """
    is_path = isinstance(source, str | os.PathLike)
    if is_path and (_archive.kind(path := _archive.existing(source)) or path.suffix == ".zip"):
        saved = Episodes.load(path)
        usual = Reader(spec=saved.spec)
        if spec not in (None, saved.spec) or Reader(spec=saved.spec, **options) != usual:
            raise ValueError(
                f"{source} holds its own spec and columns; leave a table's options out"
            )
        return saved
    if spec is None:
        raise ValueError(
            "a table does not say how its returns are limited; pass spec=ReturnSpec(horizon=..., "
            "reward_range=(low, high)), or --horizon and --reward-range on the command line"
        )
    reader = Reader(spec=spec, **options)
    if is_path:
        return reader.read(files.shards(source))
    if not isinstance(source, pd.DataFrame):
        raise ValueError(f"got a {type(source).__name__}; pass a path or a pandas DataFrame")
    frame, index = files.numbered(source, 0), source.index
    # An index of distinct numbers still names its rows after the frame has been sliced.
    labels = (
        index.to_numpy(np.int64)[frame.index]
        if index.dtype.kind in "iu" and index.is_unique
        else None
    )
    return reader.convert({"the DataFrame": frame}, row_labels=labels)


def _join(frames: dict[str, pd.DataFrame]) -> pd.DataFrame:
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
    return renamed[0] if len(renamed) == 1 else pd.concat([f for f in renamed if len(f)] or renamed)


def _column(series: pd.Series) -> np.ndarray:
    """A column as an array; cells that hold lists become rows."""
    if series.dtype == object and len(series) and isinstance(series.iloc[0], list | np.ndarray):
        try:
            return np.stack(series.to_numpy())
        except ValueError as error:
            raise ValueError(
                f"column {series.name!r} holds lists of unequal length; pad them"
            ) from error
    if series.hasnans and pd.api.types.is_numeric_dtype(series):
        return series.to_numpy(float, na_value=np.nan)
    return series.to_numpy()


def _values(frame: pd.DataFrame, role: str, names: list[Any], place: Any) -> Any:
    if role in ("episode", "done", "truncated"):
        series = frame[names[0]]
        return series.str.strip().array if pd.api.types.is_string_dtype(series) else series.array
    if len(names) == 1:
        return _column(frame[names[0]])
    parts = Steps({name: _column(frame[name]) for name in names}, {}, place=place)
    return np.column_stack([parts.numbers(name) for name in names])


def _numbered_actions(steps: Steps, labels: Sequence[Any]) -> np.ndarray:
    def key(label: Any) -> str:
        return str(int(label) if isinstance(label, float) and label.is_integer() else label).strip()

    numbers = {key(label): number for number, label in enumerate(labels)}
    if len(numbers) < len(labels):
        raise ValueError("action_labels holds a label twice; list each once")
    codes, seen = pd.factorize(steps.roles["action"])
    actions = np.array([*(numbers.get(key(label), -1) for label in seen), -1])[codes]
    steps.refuse("action", actions < 0, f"is not among action_labels {list(labels)}; add it")
    return actions


def to_frame(data: Episodes) -> pd.DataFrame:
    """The table that `read_episodes` turns back into these episodes, with their identities."""
    labels = data.identities[:, identity.LABEL]
    if isinstance(data.observations, dict | tuple) or identity.has_repeated_labels(labels):
        raise ValueError("nested observations and repeated ids do not fit a table; save a .zip")
    table = {"episode": np.repeat(labels.view(np.int64), data.lengths), "step": data.steps}

    def spread(stem: str, values: Any) -> None:
        if values is not None and values.ndim == 1:
            table[stem] = values
        elif values is not None:
            table.update(
                {f"{stem}_{i}": x for i, x in enumerate(values.reshape(len(values), -1).T)}
            )

    spread("obs", data.observations)
    spread("action", data.actions)
    spread("reward", data.rewards)
    if is_continuous(data.actions):
        spread("action_log_prob", data.log_probs)
    else:
        spread("action_prob", np.exp(data.log_probs))
    if data.all_log_probs is not None and data.actions.ndim == 1:
        spread("action_prob", np.exp(data.all_log_probs))
    spread("action_mask", None if data.masks is None else data.masks.astype(int))
    spread("done", data.steps == np.repeat(data.lengths - 1, data.lengths))
    return pd.DataFrame(table | data.columns)
