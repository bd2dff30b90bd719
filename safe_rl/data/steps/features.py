"""A log's feature columns as they come: numbers, booleans and categories, with gaps."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from safe_rl import _cells
from safe_rl.data.steps import times
from safe_rl.data.steps.cells import Steps

_MOSTLY, _MANY = 0.9, 20  # of the cells, and distinct values, that make a column one of numbers
_NUMBER = r"[-+]?[\d.,'’ \xa0\u202f]*\d[.,]*([eE][-+]?\d+)?\s*%?|[-+]?(?i:inf|infinity)"


def read(series: pd.Series, place: Callable[[int], str], decimal: str) -> np.ndarray:
    """Numbers with NaN for gaps, booleans, or text with "" for gaps."""
    name = str(series.name).strip()
    values = _cells_of(series, name, place, decimal)
    is_category = isinstance(series.dtype, pd.CategoricalDtype)
    if _cells.is_text(values) and not is_category and times.holds_dates(values):
        raise _is_a_time(name)
    if values.dtype.kind == "f":
        Steps({name: values}, {}, place=place).refuse(
            name, np.isinf(values), "is infinite; give a finite number, or leave the cell empty"
        )
    return values


def _is_a_time(name: str) -> ValueError:
    """The error for dates as a feature: every date that a policy will meet is new to it."""
    return ValueError(
        f"the feature {name!r} is a date or a time; derive numbers from it, such as the hour"
    )


def _cells_of(
    series: pd.Series, name: str, place: Callable[[int], str], decimal: str
) -> np.ndarray:
    if isinstance(series.dtype, pd.CategoricalDtype):
        series = series.astype(object).infer_objects()
    if series.dtype.kind in "mM":
        raise _is_a_time(name)
    if pd.api.types.is_numeric_dtype(series):
        if series.hasnans:
            return series.to_numpy(float, na_value=np.nan)
        return series.to_numpy(getattr(series.dtype, "numpy_dtype", None))
    try:
        codes, seen = pd.factorize(series, use_na_sentinel=False)
    except TypeError as error:
        raise ValueError(f"the feature {name!r} holds lists; give each part a column") from error
    texts = pd.Series([_cells.text(cell) for cell in seen], dtype=object)
    if times.holds_dates(texts.to_numpy()):  # 01.02.2026 would pass for a number with thousands
        return _cells.text_array(texts)[codes]
    lower = texts.str.lower()
    gaps, numeric = lower.isin(_cells.GAPS), texts.str.fullmatch(_NUMBER).astype(bool)
    if (gaps | lower.isin(["true", "false"])).all() and (~gaps | (texts == "")).any():
        flags = np.where(gaps, np.nan, lower == "true")[codes]
        return flags if gaps.any() else flags == 1
    counts = np.bincount(codes)
    mostly = numeric.sum() > _MANY and counts @ numeric >= _MOSTLY * (counts @ ~gaps)
    if not (numeric.any() and (mostly or (numeric | gaps).all())):
        return _cells.text_array(texts)[codes]
    if decimal != "." and not texts.str.contains(".", regex=False).any():
        texts, decimal = texts.str.replace(decimal, "."), "."
    cells = Steps({name: texts.mask(gaps, "0").to_numpy()[codes]}, {}, place=place, decimal=decimal)
    return np.where(gaps.to_numpy()[codes], np.nan, cells.numbers(name))


def refuse_leaks(steps: Steps, features: dict[str, np.ndarray]) -> None:
    """Refuse a feature that repeats what is known only once the action has been drawn."""
    for role in ("action", "reward", "action_prob", "action_log_prob"):
        cells: Any = steps.logged_actions if role == "action" else steps.roles.get(role)
        for name, values in features.items() if isinstance(cells, np.ndarray) else ():
            alike = cells.shape == values.shape and (cells[:50] == values[:50]).all()
            if alike and (cells == values).all() and (values != values[0]).any():
                raise leak(name, f"a copy of the {role}")


def leak(name: str, what: str) -> ValueError:
    """The error for a feature that no policy could have had."""
    return ValueError(
        f"the feature {name!r} is {what}, which a policy cannot know before it acts; "
        "leave it out of features"
    )
