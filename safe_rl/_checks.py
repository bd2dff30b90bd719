"""Checks on arguments, for every layer of the package.

Each function takes the argument's name and its value. It returns the value as a plain Python type,
or raises a `ValueError` that names the argument and says what to pass.
"""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np


def finite(name: str, value: Any) -> float:
    """Return `value` as a float, refusing text, booleans, NaN and infinities."""
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{name} is {value!r}; pass a finite number")
    return float(value)


def fraction(name: str, value: Any, *, closed: bool = False) -> float:
    """Return a number in (0, 1), or in [0, 1] if `closed`."""
    number = finite(name, value)
    is_inside = 0 <= number <= 1 if closed else 0 < number < 1
    if not is_inside:
        interval = "[0, 1]" if closed else "(0, 1), such as 0.05"
        raise ValueError(f"{name} is {value!r}; pass a number in {interval}")
    return number


def count(name: str, value: Any, *, least: int = 1) -> int:
    """Return a whole number of at least `least`. Whole floats such as 1e5 are accepted."""
    whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if isinstance(value, bool) or not whole or value < least:
        raise ValueError(f"{name} is {value!r}; pass a whole number of at least {least}")
    return int(value)


def choice(name: str, value: Any, options: Collection[str]) -> str:
    """Return `value` if it is one of `options`."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"unknown {name} {value!r}; choose from {', '.join(options)}")
    return value


def flag(name: str, value: Any) -> bool:
    """Return `value` as a boolean, refusing text: "no" and "false" would count as true."""
    if not (isinstance(value, Integral | np.bool_) and value in (0, 1)):
        raise ValueError(f"{name} is {value!r}; pass True or False")
    return bool(value)
