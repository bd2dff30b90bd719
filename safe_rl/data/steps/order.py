"""Which rows make an episode, in which order, and whether it ended."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from safe_rl.data.ragged import step_indices
from safe_rl.data.steps.cells import Steps
from safe_rl.data.steps.times import Clock

_NOT_THE_TIME = "If this is not the time of a step, pass columns={'time': None} (--columns time:)"
_LOST = "has lost digits, so that several ids may have become one; export the ids as text"


@dataclass
class Grouping:
    """The rows in episodes, which are numbered by their first appearance.

    Attributes:
        order: The rows by episode and step.
        offsets: Where each episode begins in `order`.
        codes: Each row's episode.
        labels: Each episode's id as a number.
        hashed: Which of the ids were text.
        assumed: Whether nothing but the order of the rows gives the order of some steps.
    """

    order: np.ndarray
    offsets: np.ndarray
    codes: np.ndarray
    labels: np.ndarray
    hashed: np.ndarray
    assumed: bool = False

    @property
    def first_rows(self) -> np.ndarray:
        """The row of each episode's first step."""
        return self.order[self.offsets[:-1]]


def per_episode(steps: Steps, rows: Grouping, role: str, values: np.ndarray) -> np.ndarray:
    """Each episode's value in a column that must be the same in all of its rows."""
    firsts = values[rows.first_rows]
    steps.refuse(
        role,
        values != firsts[rows.codes],
        f"differs from the first row of its episode; an episode has one {role}, so give it in "
        "every row",
    )
    return firsts


def group(steps: Steps, horizon: int, n: int) -> Grouping:
    """The episodes, with their rows by step if there is such a column, and else as they come."""
    if "episode" not in steps.roles:
        if horizon > 1:
            raise ValueError(
                "the log has no episode column; name it in columns=, or declare horizon=1 "
                "if every row is an episode of its own"
            )
        if "step" in steps.roles and "done" in steps.roles and steps.flags("done").any():
            steps.refuse(
                "done",
                ~steps.flags("done") & (np.ptp(steps.numbers("step")) > 0),
                "says that its episode goes on, so the rows are not independent episodes; "
                "name the episode column in columns= (--columns episode:NAME)",
            )
        rows = np.arange(n)
        labels = (rows if steps.row_labels is None else steps.row_labels).view(np.uint64)
        return Grouping(rows, np.arange(n + 1), rows, labels, np.zeros(n, dtype=bool))
    codes, labels, hashed = _ids(steps)
    offsets = np.append(0, np.cumsum(np.bincount(codes)))
    order = np.argsort(codes, kind="stable")
    if "step" in steps.roles:
        step = steps.numbers("step")
        expected = step_indices(offsets) + (step.min() == 1)
        if (step[order] != expected).any():
            order = np.lexsort((step, codes))
            steps.refuse(
                "step",
                step[order] != expected,
                "follows a gap in its episode's steps, or repeats one; export every step exactly "
                "once, and keep no second copy of the log in its folder",
                order,
            )
    elif len(steps.files) > 1:
        file = steps.file_of(np.arange(n))
        steps.refuse(
            "episode",
            file != file[order[offsets[:-1]]][codes],
            "is also an id in an earlier file; remove the file if it is a copy, give each episode "
            "an id of its own, or add a step column if it really goes on here",
        )
    assumed = "step" not in steps.roles and len(labels) < n
    return Grouping(order, offsets, codes, labels, hashed, assumed)


def _ids(steps: Steps) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's episode, the labels, and which are hashes. A whole number stands for itself."""
    ids = pd.Series(steps.roles["episode"])
    steps.refuse("episode", ids.isna().to_numpy(), "is missing; give every row its episode's id")
    if isinstance(ids.dtype, pd.StringDtype):
        return _text_ids(steps, pa.chunked_array(pa.array(ids)).combine_chunks())
    codes, ids = pd.factorize(ids)
    if ids.dtype.kind == "f":
        values = ids.to_numpy()
        steps.refuse("episode", (np.spacing(np.abs(values)) > 1)[codes], _LOST)
    if ids.dtype.kind in "iu" or (ids.dtype.kind == "f" and not (values % 1).any()):
        return codes, ids.to_numpy().astype(np.int64).view(np.uint64), np.zeros(len(ids), bool)
    if ids.inferred_type == "bytes":
        ids = ids.str.decode("utf-8", "backslashreplace")
    return _text_ids(steps, pa.array(ids.astype(str), pa.large_string()).take(codes))


def _text_ids(steps: Steps, cells: pa.Array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The same for text, which is read once for each run of rows with one id."""
    starts = np.flatnonzero(np.append(True, pc.not_equal(cells[1:], cells[:-1])))
    text = cells if len(starts) == len(cells) else cells.take(starts)
    whole = np.asarray(pc.and_(pc.greater_equal(text, "-"), pc.less(text, ":"))).copy()
    numeric = text.filter(whole)  # those that begin as a number may
    shortened = pc.match_substring_regex(numeric, r"^\d[.,]\d+[eE]\+\d+$")  # by a spreadsheet
    steps.refuse("episode", np.asarray(shortened), _LOST, starts[whole])
    whole[whole] = pc.match_substring_regex(numeric, r"^(0|-?[1-9]\d{0,17}|[1-8]\d{18})$")
    labels = np.empty(len(text), dtype=np.uint64)
    labels[whole] = np.asarray(text.filter(whole).cast(pa.int64())).view(np.uint64)
    others = text.filter(~whole).to_numpy(zero_copy_only=False)
    labels[~whole] = pd.util.hash_array(others, categorize=False)
    codes, labels = pd.factorize(labels)
    lengths = np.diff(starts, append=len(cells))
    return np.repeat(codes, lengths), labels, np.bincount(codes, ~whole) > 0


def follow_times(steps: Steps, rows: Grouping, clocks: list[Clock]) -> None:
    """Sort each episode's rows by time, or refuse times that do not settle their order."""
    changes = [_changes(clock, rows) for clock in clocks]
    running = [clock for clock, (_, signs) in zip(clocks, changes, strict=True) if signs.any()]
    if "step" in steps.roles:
        wrong = [_earlier(clock, rows) for clock in running]
        if wrong and all(map(len, wrong)):
            problem = "is earlier than the step before it; fix the times or the steps"
            _refuse(steps, running[0], wrong[0], f"{problem}. {_NOT_THE_TIME}")
        return
    complete = [clock for clock in running if not pd.isna(clock.times).any()]
    if complete:
        _sort(steps, rows, complete, running)
        return
    for clock in running:
        if len(_earlier(clock, rows)):
            problem = "is not a date-time, so the rows cannot be sorted; fix it, or set time_format"
            missing = np.flatnonzero(pd.isna(clock.times))
            _refuse(steps, clock, missing, f"{problem} (--time-format). {_NOT_THE_TIME}")
    if clocks and all(_newest_first(steps, clock) for clock in clocks):
        _refuse_ties(steps, clocks[0], rows)


def check_unread(steps: Steps, rows: Grouping, texts: list[Clock]) -> None:
    """Refuse date-times of an unknown form whose text runs backwards within an episode."""
    problem = (
        "looks like a date-time of an unknown form, and the rows may not be oldest first; "
        f"set time_format (--time-format), or add a step column. {_NOT_THE_TIME}"
    )
    for text in texts:
        _refuse(steps, text, _earlier(text, rows), problem)


def _sort(steps: Steps, rows: Grouping, complete: list[Clock], running: list[Clock]) -> None:
    """By the clock with the fewest ties. No other may give another order."""
    as_logged, options = rows.order, []
    for clock in complete:
        rows.order = np.lexsort((clock.times, rows.codes))
        options.append((np.count_nonzero(_changes(clock, rows)[1] == 0), rows.order, clock))
    ties, rows.order, clock = min(options, key=lambda option: option[0])
    for other in running:
        if other.column == clock.column:
            problem = (
                "may have its day or its month first, and the order of the steps depends on which; "
                "set time_format (--time-format), such as '%d/%m/%Y %H:%M'"
            )
        else:
            problem = (
                f"orders its episode's rows otherwise than {clock.column!r} does; name the time "
                "of a step with columns={'time': ...} (--columns time:NAME)"
            )
        _refuse(steps, other, _earlier(other, rows), problem)
    if ties and ((rows.order != as_logged).any() or _newest_first(steps, clock)):
        _refuse_ties(steps, clock, rows)
    rows.assumed = bool(ties)


def _refuse_ties(steps: Steps, clock: Clock, rows: Grouping) -> None:
    later, signs = _changes(clock, rows)
    problem = (
        "is also the time of another row of its episode, and the log is not oldest first, so "
        f"their order is unknown; add a step column, or log finer times. {_NOT_THE_TIME}"
    )
    _refuse(steps, clock, later[signs == 0], problem)


def _changes(clock: Clock, rows: Grouping) -> tuple[np.ndarray, np.ndarray]:
    """The rows with a time that follow such a row of their episode, and the sign of the change."""
    order = rows.order[~pd.isna(clock.times)[rows.order]]
    within = np.diff(rows.codes[order]) == 0
    return order[1:][within], _signs(clock.times[order])[within]


def _signs(times: np.ndarray) -> np.ndarray:
    return (times[1:] > times[:-1]).astype(np.int8) - (times[1:] < times[:-1])


def _earlier(clock: Clock, rows: Grouping) -> np.ndarray:
    later, signs = _changes(clock, rows)
    return later[signs < 0]


def _newest_first(steps: Steps, clock: Clock) -> bool:
    signs = _signs(clock.times)
    rises, falls = int((signs > 0).sum()), int((signs < 0).sum())
    return rises < min(falls, max(len(steps.files), 1))


def _refuse(steps: Steps, clock: Clock, wrong: np.ndarray, problem: str) -> None:
    steps.refuse(clock.column, np.ones(len(wrong), dtype=bool), problem, wrong)


def check_start_order(steps: Steps, rows: Grouping, clocks: list[Clock]) -> None:
    """Refuse a declared start order that the times contradict."""
    wrong = []
    for clock in clocks:
        firsts = rows.first_rows
        firsts = firsts[~pd.isna(clock.times[firsts])]
        if np.any(signs := _signs(clock.times[firsts])):
            wrong.append((clock, firsts[1:][signs < 0]))
    if wrong and all(len(found) for _, found in wrong):
        problem = (
            "starts an episode earlier than the one before it, against in_start_order; "
            f"sort the log oldest first, or leave that out. {_NOT_THE_TIME}"
        )
        _refuse(steps, *wrong[0], problem)


def require_finished(steps: Steps, rows: Grouping) -> None:
    """Refuse to take the longest episode for the horizon if the log says that some go on.

    An episode that is marked as truncated at that length has reached the env's own time limit.
    """
    if "done" not in steps.roles:
        return
    last_rows = rows.order[rows.offsets[1:] - 1]
    finished = steps.flags("done")[last_rows]
    if "truncated" in steps.roles and not finished.all():
        lengths = np.diff(rows.offsets)
        finished |= steps.flags("truncated")[last_rows] & (lengths == lengths.max())
    steps.refuse(
        "done",
        ~finished,
        "is the last step of an unfinished episode, so spec='auto' cannot tell the horizon. Give "
        "the number of steps that count as horizon= (--horizon), and export every episode to its "
        "end or to that step",
        last_rows,
    )


def endings(steps: Steps, rows: Grouping, horizon: int) -> np.ndarray:
    """Which episodes ended within the horizon."""
    order, lengths, last = rows.order, np.diff(rows.offsets), rows.offsets[1:] - 1
    if "done" not in steps.roles:
        if "truncated" in steps.roles:
            cut = steps.flags("truncated")[order[last]] & (lengths < horizon)
            steps.refuse(
                "truncated", cut, "marks an unfinished episode; export it whole", order[last]
            )
        return lengths < horizon
    early = steps.flags("done")[order]
    ended, early[last] = early[last], False
    remedy = "add a step or time column if they are unsorted, or " * rows.assumed
    steps.refuse(
        "done", early, f"ends an episode that has later rows; {remedy}give each its own id", order
    )
    if "truncated" in steps.roles and not steps.done_means_terminated:
        ended &= ~steps.flags("truncated")[order[last]]
    steps.refuse(
        "done",
        ~ended & (lengths < horizon),
        f"is the last step of an unfinished episode, short of the horizon of {horizon}. "
        "Dropping it would bias the bound too; export all the episodes that began before some "
        "date, each to its end",
        order[last],
    )
    return ended & (lengths <= horizon)
