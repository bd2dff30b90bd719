"""Which rows of a log make up each episode."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from safe_rl import identity
from safe_rl.data.offsets import offsets_of, step_indices
from safe_rl.data.steps.cells import Steps

LOST_DIGITS = "has lost digits, so that several ids may have become one; export the ids as text"
_SHORTENED_BY_A_SPREADSHEET = r"^\d[.,]\d+[eE]\+\d+$"  # 1.23E+15
_FITS_INT64 = r"^(0|-?[1-9]\d{0,17}|[1-8]\d{18})$"  # with no leading zeros: 007 is not 7


@dataclass(frozen=True, kw_only=True)
class Grouping:
    """A `Grouping` says which rows make up each episode. Episodes go by their first appearance.

    Episode i has the rows `order[offsets[i]:offsets[i + 1]]`.

    Attributes:
        order: The positions of the log's rows, by episode and then by step.
        offsets: Where each episode begins in `order`, and where the last one ends.
        episode_of_row: For each row of the log, the number of its episode.
        labels: Each episode's id as a uint64.
        label_is_hash: For each episode, whether its id was text, so that its label is a hash.
        order_is_assumed: Whether nothing but the order of the rows gives that of some steps.
    """

    order: np.ndarray
    offsets: np.ndarray
    episode_of_row: np.ndarray
    labels: np.ndarray
    label_is_hash: np.ndarray
    order_is_assumed: bool = False

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def lengths(self) -> np.ndarray:
        """The number of rows in each episode."""
        return np.diff(self.offsets)

    @property
    def first_rows(self) -> np.ndarray:
        """The row of each episode's first step."""
        return self.order[self.offsets[:-1]]

    @property
    def last_rows(self) -> np.ndarray:
        """The row of each episode's last step."""
        return self.order[self.offsets[1:] - 1]


class _Ids(NamedTuple):
    """The fields of a `Grouping` that follow from the episode column alone."""

    episode_of_row: np.ndarray
    labels: np.ndarray
    label_is_hash: np.ndarray


def group(steps: Steps, n_rows: int, *, needs_ids: bool) -> Grouping:
    """Return the episodes, with their rows sorted by the step column if the log has one.

    Args:
        steps: The log's columns.
        n_rows: The number of rows.
        needs_ids: Whether episodes may have several steps, so that an episode column is needed.
    """
    if "episode" not in steps.roles:
        if needs_ids:
            raise ValueError(
                "the log has no episode column; name it in columns=, or declare horizon=1 "
                "if every row is an episode of its own"
            )
        return _one_episode_a_row(steps, n_rows)

    ids = _read_ids(steps)
    offsets = offsets_of(np.bincount(ids.episode_of_row))
    order = np.argsort(ids.episode_of_row, kind="stable")
    if "step" in steps.roles:
        order = _sorted_by_step(steps, ids, order=order, offsets=offsets)
    elif len(steps.file_ends) > 1:
        file_of_row = steps.file_of(np.arange(n_rows))
        first_file = file_of_row[order[offsets[:-1]]]
        steps.refuse(
            "episode",
            file_of_row != first_file[ids.episode_of_row],
            "is also an id in an earlier file; remove the file if it is a copy, give each episode "
            "an id of its own, or add a step column if it really goes on here",
        )
    return Grouping(
        order=order,
        offsets=offsets,
        episode_of_row=ids.episode_of_row,
        labels=ids.labels,
        label_is_hash=ids.label_is_hash,
        order_is_assumed="step" not in steps.roles and len(ids.labels) < n_rows,
    )


def per_episode(steps: Steps, episodes: Grouping, role: str, values: np.ndarray) -> np.ndarray:
    """Return each episode's value in a column, and refuse one that changes within an episode."""
    firsts = values[episodes.first_rows]
    steps.refuse(
        role,
        values != firsts[episodes.episode_of_row],
        f"differs from the first row of its episode; an episode has one {role}, so give it in "
        "every row",
    )
    return firsts


def has_lost_digits(ids: np.ndarray) -> np.ndarray:
    """Return which floats are too large to tell one whole number from the next."""
    return np.spacing(np.abs(ids)) > 1


def _one_episode_a_row(steps: Steps, n_rows: int) -> Grouping:
    """Return the episodes of a log without ids, unless its step and done columns contradict it."""
    if "step" in steps.roles and "done" in steps.roles and steps.flags("done").any():
        steps_vary = np.ptp(steps.numbers("step")) > 0
        steps.refuse(
            "done",
            ~steps.flags("done") & steps_vary,
            "says that its episode goes on, so the rows are not independent episodes; "
            "name the episode column in columns= (--columns episode:NAME)",
        )
    rows = np.arange(n_rows)
    labels = rows if steps.row_labels is None else steps.row_labels
    return Grouping(
        order=rows,
        offsets=np.arange(n_rows + 1),
        episode_of_row=rows,
        labels=labels.view(np.uint64),
        label_is_hash=np.zeros(n_rows, dtype=bool),
    )


def _sorted_by_step(
    steps: Steps, ids: _Ids, *, order: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """Return `order` with each episode's rows by step, and refuse a gap or a repeat in them."""
    step = steps.numbers("step")
    first_step = 1 if step.min() == 1 else 0
    expected = step_indices(offsets) + first_step
    if (step[order] == expected).all():
        return order
    order = np.lexsort((step, ids.episode_of_row))
    steps.refuse(
        "step",
        step[order] != expected,
        "follows a gap in its episode's steps, or repeats one; export every step exactly "
        "once, and keep no second copy of the log in its folder",
        order,
    )
    return order


def _read_ids(steps: Steps) -> _Ids:
    """Read the episode column. A whole number is its own label, and any other id is hashed."""
    column = pd.Series(steps.roles["episode"])
    steps.refuse("episode", column.isna().to_numpy(), "is missing; give every row its episode's id")
    if isinstance(column.dtype, pd.StringDtype):
        return _read_text_ids(steps, pa.chunked_array(pa.array(column)).combine_chunks())

    episode_of_row, ids = pd.factorize(column)
    are_whole = ids.dtype.kind in "iu"
    if ids.dtype.kind == "f":
        steps.refuse("episode", has_lost_digits(ids.to_numpy())[episode_of_row], LOST_DIGITS)
        are_whole = not (ids.to_numpy() % 1).any()
    if are_whole:
        labels = ids.to_numpy().astype(np.int64).view(np.uint64)
        return _Ids(episode_of_row, labels=labels, label_is_hash=np.zeros(len(ids), bool))

    if ids.inferred_type == "bytes":
        ids = ids.str.decode("utf-8", "backslashreplace")
    return _read_text_ids(steps, pa.array(ids.astype(str), pa.large_string()).take(episode_of_row))


def _read_text_ids(steps: Steps, cells: pa.Array) -> _Ids:
    """Read an episode column of text. To save time, each run of equal cells is read once."""
    run_starts = np.flatnonzero(np.append(True, pc.not_equal(cells[1:], cells[:-1])))
    ids = cells if len(run_starts) == len(cells) else cells.take(run_starts)

    # Regular expressions are slow, so they see only the ids that begin as a number can. In ASCII,
    # the minus sign and the digits lie between "-" and ":".
    may_be_number = np.asarray(pc.and_(pc.greater_equal(ids, "-"), pc.less(ids, ":")))
    numerals = ids.filter(may_be_number)
    is_shortened = pc.match_substring_regex(numerals, _SHORTENED_BY_A_SPREADSHEET)
    steps.refuse("episode", np.asarray(is_shortened), LOST_DIGITS, run_starts[may_be_number])
    is_number = np.zeros(len(ids), dtype=bool)
    is_number[may_be_number] = pc.match_substring_regex(numerals, _FITS_INT64)

    labels = np.empty(len(ids), dtype=np.uint64)
    labels[is_number] = np.asarray(ids.filter(is_number).cast(pa.int64())).view(np.uint64)
    labels[~is_number] = _hash_texts(ids.filter(~is_number))

    if identity.has_repeated_labels(labels):  # some episodes interleave
        episode_of_run, labels = pd.factorize(labels)
        label_is_hash = np.bincount(episode_of_run, weights=~is_number) > 0
    else:
        episode_of_run = np.arange(len(labels))
        label_is_hash = ~is_number
    run_lengths = np.diff(run_starts, append=len(cells))
    return _Ids(np.repeat(episode_of_run, run_lengths), labels=labels, label_is_hash=label_is_hash)


def _hash_texts(texts: pa.Array) -> np.ndarray:
    """Return pandas's hash of each text. pandas hashes UTF-8 bytes, which Arrow holds already."""
    as_bytes = texts.cast(pa.large_binary()).to_numpy(zero_copy_only=False)
    return pd.util.hash_array(as_bytes, categorize=False)
