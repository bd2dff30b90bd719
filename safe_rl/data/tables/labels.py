"""An action column of text, as numbers. 1.1 and 1.10 may be two labels, and so may 7 and 007."""

import re
from collections.abc import Sequence
from decimal import Decimal, InvalidOperation

import numpy as np
import pandas as pd

from safe_rl.data.steps.cells import Steps
from safe_rl.data.tables.dialect import Dialect

Label = str | int | float | bool


def resolve(steps: Steps, labels: Sequence[Label] | None, dialect: Dialect) -> None:
    """Number the actions by `labels`, or without them read those that are written as numbers."""
    cells = steps.roles["action"]
    if not isinstance(cells, np.ndarray) or (labels is not None and cells[:1].size != 1):
        raise ValueError("this action column holds no single action; give each part a column")
    if labels is None and (cells.dtype != object or cells.ndim > 1):
        return
    codes, seen = pd.factorize(cells.ravel())
    typed = _typed(seen, dialect)
    if typed is not None:
        steps.logged_actions = typed[codes] if codes.min() >= 0 else np.append(typed, np.nan)[codes]
    if labels is not None:
        actions = np.append(_numbers(seen, typed, labels), -1)[codes]
        steps.refuse("action", actions < 0, f"is not among action_labels {list(labels)}; add it")
        steps.roles["action"] = actions
        plain = (x.item() if isinstance(x, np.generic) else x for x in labels)
        steps.labels = tuple(x if isinstance(x, Label) else str(x) for x in plain)
    elif typed is not None and not _merges(seen, typed):
        steps.roles["action"] = steps.logged_actions


def _typed(seen: np.ndarray, dialect: Dialect) -> np.ndarray | None:
    """The distinct cells as numbers or booleans, if they all are."""
    if seen.dtype != object:
        return seen
    if len(seen) <= 8 and {str(cell).lower() for cell in seen} <= {"true", "false"}:
        return np.array([str(cell).lower() == "true" for cell in seen])
    numbers, text = np.empty(len(seen)), np.array([isinstance(cell, str) for cell in seen])
    parsed = dialect.numbers(pd.Series(seen[text], dtype=object))
    if not pd.api.types.is_numeric_dtype(parsed):
        return None
    if text.all():
        return parsed.to_numpy()
    numbers[text], numbers[~text] = parsed, pd.to_numeric(seen[~text], errors="coerce")
    return numbers if (numbers % 1).any() else numbers.astype(np.int64)


def _spelling(cell: object) -> str:
    """A cell as text, without the zeros that a whole number gains by being stored as a float."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", str(cell).strip())


def _merges(seen: np.ndarray, typed: np.ndarray) -> bool:
    """Whether a few labels that are written differently would become one number."""
    if typed.dtype == bool or len(seen) > 1000 or len(np.unique(typed)) == len(typed):
        return False
    text = [index for index, cell in enumerate(seen) if isinstance(cell, str)]
    spellings = {re.sub("^-0$", "0", _spelling(cell)) for cell in seen[text]}
    return len(spellings) > len(np.unique(typed[text]))


def _numbers(seen: np.ndarray, typed: np.ndarray | None, labels: Sequence[Label]) -> np.ndarray:
    """Each cell's label: the one written the same, or else the only one of equal value."""
    written = {str(label).strip(): number for number, label in enumerate(labels)}
    if len(written) < len(labels):
        raise ValueError("action_labels holds a label twice; list each once")
    by_value: dict[object, int] = {}
    for number, label in enumerate(labels):
        by_value[_value(label)] = -1 if _value(label) in by_value else number
    numbers = np.array([written.get(str(cell).strip(), -1) for cell in seen], dtype=np.int64)
    present = {str(cell).strip() for cell in seen if isinstance(cell, str)}
    for index in np.flatnonzero(numbers < 0):
        cell = seen[index]
        number = by_value.get(_value(cell if typed is None else typed[index]), -1)
        label = labels[number]
        # Beside a 7, the text 007 is a label of its own.
        rival = isinstance(cell, str) and isinstance(label, str) and label.strip() in present
        if not rival or _spelling(cell).lower() == _spelling(label).lower():
            numbers[index] = number
    return numbers


def _value(cell: object) -> object:
    text = str(cell).strip()
    if text.lower() in ("true", "false"):
        return text.lower()
    try:
        return Decimal(text) if text[-1:].isdigit() else text
    except InvalidOperation:
        return text
