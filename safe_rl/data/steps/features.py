"""A log's feature columns as they come: numbers, booleans and categories, with gaps."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from safe_rl import _cells
from safe_rl.data.steps.cells import Steps

_MOSTLY, _MANY = 0.9, 20  # of the cells, and distinct values, that make a column one of numbers
_NUMBER = r"[-+]?[\d.,'’ \xa0\u202f]*\d[\d.,]*([eE][-+]?\d+)?\s*%?"


def read(series: pd.Series, place: Callable[[int], str], decimal: str) -> np.ndarray:
    """Numbers with NaN for gaps, booleans, or text with "" for gaps."""
    name = str(series.name).strip()
    if isinstance(series.dtype, pd.CategoricalDtype):
        series = series.astype(object).infer_objects()
    if series.dtype.kind in "mM":
        raise ValueError(
            f"the feature {name!r} is a time; derive numbers from it, such as the hour"
        )
    if pd.api.types.is_numeric_dtype(series):
        if series.hasnans:
            return series.to_numpy(float, na_value=np.nan)
        return series.to_numpy(getattr(series.dtype, "numpy_dtype", None))
    try:
        codes, seen = pd.factorize(series, use_na_sentinel=False)
    except TypeError as error:
        raise ValueError(f"the feature {name!r} holds lists; give each part a column") from error
    texts = pd.Series([_cells.text(cell) for cell in seen], dtype=object)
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
