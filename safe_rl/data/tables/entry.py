"""`read_episodes`, the public way to read a log."""

import dataclasses
import os
from pathlib import Path
from typing import Unpack

import pandas as pd

from safe_rl._types import PathLike
from safe_rl.data.episodes import Episodes
from safe_rl.data.returns import AUTO, SpecLike
from safe_rl.data.tables import folders
from safe_rl.data.tables.reader import Reader, ReadOptions
from safe_rl.storage import archive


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
        **options: How to read the log. They are listed below.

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
        propensities (float | dict | str): For a log without a column of probabilities. Give a
            trial's allocation, as `1/3` for three even arms or as `{"email": 0.8, "none": 0.2}`.
            Or pass "estimate", after which no result is exact.
        prob_decimals (int): The number of decimals that the probabilities were rounded to.
        clipped (str): "mass" or "draw", as in `Episodes.from_steps`.
        in_start_order (bool): Declares that episodes first appear in the order in which they
            started, going through a folder's files by name.
        time_format (str): How date-times are written, such as "%d/%m/%Y %H:%M".
        sep (str): What separates a CSV file's cells. By default the header shows it.
        decimal (str): A CSV file's decimal mark.
        thousands (str): A CSV file's thousands separator.
        skip_rows (int): The number of lines above the header. By default it is searched for.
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
    if isinstance(source, pd.DataFrame):
        return _table_reader(spec, options).from_frame(source)
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"got a {type(source).__name__}; pass a path or a pandas DataFrame")

    path = archive.existing(source)
    if archive.kind(path):
        return _load_saved(path, spec, options)

    log_files = folders.find(source)
    reader = _table_reader(spec, options)
    data = reader.read(reader.arrange(log_files))
    if data is None:
        raise ValueError(f"{source} has no rows; check the export")
    return data


def _table_reader(spec: SpecLike | None, options: ReadOptions) -> Reader:
    """Return the reader for a table, which needs a spec or a worst return from the caller."""
    if spec is None and options.get("worst_return") is not None:
        spec = "auto"
    if spec is None:
        raise ValueError(
            "a table does not say how its returns are limited; pass spec='auto' (--spec auto), or "
            "spec=ReturnSpec(horizon=..., reward_range=(low, high)) (--horizon and --reward-range)"
        )
    return Reader(spec=spec, **options)


def _load_saved(path: Path, spec: SpecLike | None, options: ReadOptions) -> Episodes:
    """Load a file from `Episodes.save`. The only option that applies to it is `worst_return`."""
    saved = Episodes.load(path)
    worst_return = options.pop("worst_return", None)
    has_other_options = Reader(spec=saved.spec, **options) != Reader(spec=saved.spec)
    if spec not in (None, AUTO, saved.spec) or has_other_options:
        raise ValueError(f"{path} holds its own spec and columns; leave a table's options out")
    if worst_return is None:
        return saved
    declared = dataclasses.replace(saved.spec, worst_return=worst_return)
    return dataclasses.replace(saved, spec=declared).check()
