"""Reading a log's feature columns, which may hold numbers, booleans or categories, with gaps."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from safe_rl import _cells
from safe_rl.data.steps import times
from safe_rl.data.steps.cells import Steps

# A column that mixes numbers with words is taken for numbers with bad cells, and so refused, if
# both of these hold. They are judgements, which let categories such as 1, 2, 3 and "4+" pass.
_LEAST_SHARE_OF_NUMBERS = 0.9  # of the filled cells
_MOST_NUMERIC_CATEGORIES = 20  # the column has more distinct numbers than this
# Anything that is meant as a number, even if it cannot be read: 1,250 or 50% or inf.
_NUMERAL = r"[-+]?[\d.,'’ \xa0\u202f]*\d[.,]*([eE][-+]?\d+)?\s*%?|[-+]?(?i:inf|infinity)"
_FIRST_ROWS = 50  # are compared first, which tells most columns apart at once


def read(series: pd.Series, describe_row: Callable[[int], str], decimal: str) -> np.ndarray:
    """Return a feature as numbers with NaN for gaps, as booleans, or as text with "" for gaps."""
    name = str(series.name).strip()
    is_category = isinstance(series.dtype, pd.CategoricalDtype)
    if is_category:
        series = series.astype(object).infer_objects()
    if series.dtype.kind in "mM":
        raise _date_error(name)

    if not pd.api.types.is_numeric_dtype(series):
        values = _read_text(series, name, describe_row, decimal, is_category=is_category)
    elif series.hasnans:
        values = series.to_numpy(float, na_value=np.nan)
    else:
        values = series.to_numpy(getattr(series.dtype, "numpy_dtype", None))

    if _cells.is_text(values) and not is_category and times.holds_dates(values):
        raise _date_error(name)
    if values.dtype.kind == "f":
        steps = Steps(roles={name: values}, others={}, describe_row=describe_row)
        problem = "is infinite; give a finite number, or leave the cell empty"
        steps.refuse(name, np.isinf(values), problem)
    return values


def _date_error(name: str) -> ValueError:
    """Return the error for dates as a feature. Every date that a policy will meet is new to it."""
    return ValueError(
        f"the feature {name!r} is a date or a time; derive numbers from it, such as the hour"
    )


def _read_text(
    series: pd.Series,
    name: str,
    describe_row: Callable[[int], str],
    decimal: str,
    *,
    is_category: bool,
) -> np.ndarray:
    """Return a column of text as booleans or numbers if that is what it spells, or else as text."""
    try:
        codes, distinct = pd.factorize(series, use_na_sentinel=False)
    except TypeError as error:
        raise ValueError(f"the feature {name!r} holds lists; give each part a column") from error
    levels = pd.Series([_cells.text(cell) for cell in distinct], dtype=object)
    if times.holds_dates(levels.to_numpy()):  # 01.02.2026 would pass for a number with thousands
        return _cells.text_array(levels)[codes]

    words = levels.str.lower()
    is_gap = words.isin(_cells.GAPS).to_numpy()
    is_boolean = words.isin(["true", "false"]).to_numpy()
    if (is_gap | is_boolean).all() and (is_boolean.any() or (levels == "").any()):
        flags = np.where(is_gap, np.nan, words == "true")[codes]
        return flags if is_gap.any() else flags == 1
    # As a number, a code such as 02134 would not be what a policy is given when it is served.
    are_codes = is_category or levels.str.fullmatch(r"0\d+").any()
    if are_codes or not _is_meant_as_numbers(levels, codes, is_gap):
        return _cells.text_array(levels)[codes]

    if decimal != "." and not levels.str.contains(".", regex=False).any():
        levels = levels.str.replace(decimal, ".")
        decimal = "."
    without_gaps = levels.mask(is_gap, "0").to_numpy()[codes]
    steps = Steps(roles={name: without_gaps}, others={}, describe_row=describe_row, decimal=decimal)
    return np.where(is_gap[codes], np.nan, steps.numbers(name))


def _is_meant_as_numbers(levels: pd.Series, codes: np.ndarray, is_gap: np.ndarray) -> bool:
    """Return whether all, or nearly all, of a column's filled cells look like numbers."""
    is_numeral = levels.str.fullmatch(_NUMERAL).to_numpy(bool)
    if (is_numeral | is_gap).all():
        return bool(is_numeral.any())
    if is_numeral.sum() <= _MOST_NUMERIC_CATEGORIES:
        return False
    counts = np.bincount(codes)
    return bool(counts[is_numeral].sum() >= _LEAST_SHARE_OF_NUMBERS * counts[~is_gap].sum())


def refuse_leaks(steps: Steps) -> None:
    """Refuse a feature that is a copy of what is known only once the action has been drawn."""
    for role in ("action", "reward", "action_prob", "action_log_prob"):
        cells = steps.logged_actions if role == "action" else steps.roles.get(role)
        if not isinstance(cells, np.ndarray):
            continue
        for name, values in steps.features.items():
            # A constant column gives nothing away, even if it equals another.
            if _are_equal(cells, values) and (values != values[0]).any():
                raise leak_error(name, f"a copy of the {role}")


def _are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    if first.shape != second.shape or not (first[:_FIRST_ROWS] == second[:_FIRST_ROWS]).all():
        return False
    return bool((first == second).all())


def leak_error(name: str, what: str) -> ValueError:
    """Return the error for a feature that no policy could have had when it acted."""
    return ValueError(
        f"the feature {name!r} is {what}, which a policy cannot know before it acts; "
        "leave it out of features"
    )
