"""A range of numbers, by which a constraint's `where` can define a subgroup."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from safe_rl import _checks


@dataclass(frozen=True)
class Interval:
    """An `Interval` has a lower end, an upper end or both. A missing value lies in none.

    Records store a hash of its repr, so the names of this class and its fields must stay.
    """

    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None

    @classmethod
    def of(cls, name: str, given: Mapping[str, Any]) -> "Interval":
        """Return the interval that `where` gives for a column, after checking it."""
        for key in given:
            _checks.choice(f"end of {name}'s range", key, [f.name for f in dataclasses.fields(cls)])
        ends = {key: _checks.finite(f"{name}'s {key}", value) for key, value in given.items()}
        lower = [ends[key] for key in ("at_least", "above") if key in ends]
        upper = [ends[key] for key in ("at_most", "below") if key in ends]
        if not ends or len(lower) > 1 or len(upper) > 1:
            raise ValueError(
                f"where gives {name} {given!r}; give a range one lower end, one upper end or both"
            )
        interval = cls(**ends)
        if lower and upper and not interval.contains(np.array([(lower[0] + upper[0]) / 2]))[0]:
            raise ValueError(f"no number has {interval.describe(name)}; check the range's ends")
        return interval

    def contains(self, values: np.ndarray) -> np.ndarray:
        """Flag the values that lie in the interval."""
        tests = {
            "at_least": np.greater_equal,
            "above": np.greater,
            "at_most": np.less_equal,
            "below": np.less,
        }
        return np.all([tests[key](values, end) for key, end in self.to_state().items()], axis=0)

    def describe(self, name: str) -> str:
        """Return the interval as a condition on a column, such as "18 <= age < 30"."""
        forms = {"at_least": "{end} <= {rest}", "above": "{end} < {rest}"}
        forms |= {"at_most": "{rest} <= {end}", "below": "{rest} < {end}"}
        text = name
        for key, end in self.to_state().items():
            text = forms[key].format(end=f"{end:.15g}", rest=text)
        return text

    def to_state(self) -> dict[str, float]:
        """Return the ends that the interval has, by name."""
        return {key: end for key, end in dataclasses.asdict(self).items() if end is not None}
