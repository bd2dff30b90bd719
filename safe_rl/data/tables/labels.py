"""Reading an action column that is text, as numbers or as labels.

The column is read from the file as text, because 1.1 and 1.10 may be two labels, and so may 7 and
007. The work is done on the column's *levels*, which are its distinct cells.
"""

import re
from collections.abc import Sequence
from decimal import Decimal, InvalidOperation

import numpy as np
import pandas as pd

from safe_rl._cells import text_array
from safe_rl.data.steps.actions import MOST_LABELS
from safe_rl.data.steps.cells import Steps
from safe_rl.data.tables.dialect import Dialect

Label = str | int | float | bool
_UNLISTED = -1  # the number of an action that matches no label
_TRUE_AND_FALSE = {"true", "false"}
_MOST_BOOLEAN_SPELLINGS = 8  # room for true, True, TRUE and a boolean itself, and as many of false


def resolve(steps: Steps, labels: Sequence[Label] | None, dialect: Dialect) -> None:
    """Number the actions in `steps` by their labels, or read them as numbers if none are listed.

    Without labels, the actions stay text unless every one of them is a number or a boolean.
    """
    cells = steps.roles["action"]
    if isinstance(cells, dict) or (labels is not None and cells[:1].size != 1):
        raise ValueError("this action column holds no single action; give each part a column")
    is_pandas_text = not isinstance(cells, np.ndarray)
    may_be_text = is_pandas_text or (cells.dtype == object and cells.ndim == 1)
    if labels is None and not may_be_text:
        return

    codes, levels = pd.factorize(cells.ravel())  # an empty cell has the code −1
    has_gaps = codes.min() < 0
    levels = np.asarray(levels)
    values = _values(levels, dialect)
    if is_pandas_text:
        steps.roles["action"] = cells.to_numpy() if has_gaps else text_array(levels)[codes]
        steps.logged_actions = steps.roles["action"]
    if values is not None:
        steps.logged_actions = (np.append(values, np.nan) if has_gaps else values)[codes]

    if labels is not None:
        actions = np.append(_action_numbers(levels, values, labels), _UNLISTED)[codes]
        problem = f"is not among action_labels {list(labels)}; add it"
        steps.refuse("action", actions == _UNLISTED, problem)
        steps.roles["action"] = actions
        steps.action_labels = tuple(map(_plain, labels))
    elif values is not None and not _would_merge(levels, values):
        steps.roles["action"] = steps.logged_actions


def _plain(label: object) -> Label:
    """Return a label as a Python number, boolean or string, which can be stored."""
    if isinstance(label, np.generic):
        label = label.item()
    return label if isinstance(label, Label) else str(label)


def _values(levels: np.ndarray, dialect: Dialect) -> np.ndarray | None:
    """Return the levels as numbers or as booleans, or None if some level is neither."""
    if levels.dtype != object:
        return levels
    if len(levels) <= _MOST_BOOLEAN_SPELLINGS:
        words = [str(level).lower() for level in levels]
        if set(words) <= _TRUE_AND_FALSE:
            return np.array([word == "true" for word in words])

    is_text = np.array([isinstance(level, str) for level in levels])
    parsed = dialect.numbers(pd.Series(levels[is_text], dtype=object))
    if not pd.api.types.is_numeric_dtype(parsed):
        return None
    if is_text.all():
        return parsed.to_numpy()
    numbers = np.empty(len(levels))
    numbers[is_text] = parsed
    numbers[~is_text] = pd.to_numeric(levels[~is_text], errors="coerce")
    return numbers if (numbers % 1).any() else numbers.astype(np.int64)


def _would_merge(levels: np.ndarray, values: np.ndarray) -> bool:
    """Return whether two labels that are spelt differently, such as 7 and 007, have one value."""
    if values.dtype == bool or len(levels) > MOST_LABELS or len(np.unique(values)) == len(values):
        return False
    text = [index for index, level in enumerate(levels) if isinstance(level, str)]
    spellings = {_spelling(level) for level in levels[text]}
    spellings = {"0" if spelling == "-0" else spelling for spelling in spellings}
    return len(spellings) > len(np.unique(values[text]))


def _spelling(cell: object) -> str:
    """Return a cell as text, without the ".0" that a whole number gains by being a float."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", str(cell).strip())


def _action_numbers(
    levels: np.ndarray, values: np.ndarray | None, labels: Sequence[Label]
) -> np.ndarray:
    """Return the position of each level's label, or `_UNLISTED`.

    A level takes the label that is written the same, or else the only label of equal value.
    """
    by_text = {str(label).strip(): number for number, label in enumerate(labels)}
    if len(by_text) < len(labels):
        raise ValueError("action_labels holds a label twice; list each once")
    by_value: dict[object, int] = {}
    for number, label in enumerate(labels):
        value = _comparable(label)
        by_value[value] = _UNLISTED if value in by_value else number

    numbers = np.array([by_text.get(str(level).strip(), _UNLISTED) for level in levels], np.int64)
    logged_texts = {level.strip() for level in levels if isinstance(level, str)}
    for index in np.flatnonzero(numbers == _UNLISTED):
        level = levels[index]
        value = _comparable(level if values is None else values[index])
        number = by_value.get(value, _UNLISTED)
        label = labels[number]
        # In a log that also has the label "7" as it is written, "007" is another action.
        is_taken = (
            isinstance(level, str) and isinstance(label, str) and label.strip() in logged_texts
        )
        if not is_taken or _spelling(level).lower() == _spelling(label).lower():
            numbers[index] = number
    return numbers


def _comparable(cell: object) -> object:
    """Return a key that is the same for equal values, such as "0.50" and 0.5 or "TRUE" and True."""
    text = str(cell).strip()
    if text.lower() in _TRUE_AND_FALSE:
        return text.lower()
    try:
        return Decimal(text) if text[-1:].isdigit() else text
    except InvalidOperation:
        return text
