"""Episodes whose return, or whose sum of a signal, was never reported in full.

Dropping them would flatter a policy whose failures take the server down. So they stay in the log,
flagged by a column such as `unreported_return` or `unreported_cost`, and every bound counts them
against the candidate. The values that the log holds for them only steer a search.
"""

import dataclasses

import numpy as np

from safe_rl.data.ragged import Ragged
from safe_rl.data.returns import RETURN, ReturnSpec

_PREFIX = "unreported_"


def column(name: str) -> str:
    """Return the name of the column that flags where the return, or that signal, is unreported."""
    return _PREFIX + name


def is_column(name: str) -> bool:
    """Return whether a column's name is one that `column` gives."""
    return name.startswith(_PREFIX)


def of(data: Ragged, name: str) -> np.ndarray:
    """Flag each episode in which the return, or the signal of that name, is unreported."""
    flags = data.columns.get(column(name))
    if flags is None:
        return np.zeros(len(data), dtype=bool)
    return flags[data.offsets[:-1]].astype(bool)


def of_return(data: Ragged) -> np.ndarray:
    """Flag each episode whose return is unreported."""
    return of(data, RETURN)


def whole(spec: ReturnSpec) -> ReturnSpec:
    """Return the spec of the same return, for estimators that weight whole episodes only.

    An unreported return counts as the worst, which its steps may be unable to add up to.
    """
    return dataclasses.replace(spec, reward_range=None) if _limits_steps(spec) else spec


def needs_whole_episodes(data: Ragged, spec: ReturnSpec) -> bool:
    """Return whether these episodes can only be held under `whole(spec)`."""
    return _limits_steps(spec) and bool(of_return(data).any())


def check_spec(spec: ReturnSpec) -> None:
    """Refuse to count unreported returns under a spec that lets each reward be weighted apart."""
    if _limits_steps(spec):
        raise ValueError(
            "some of these episodes are unreported, and count as the worst as a whole; read them "
            "with a spec that has a return_range and no reward_range"
        )


def _limits_steps(spec: ReturnSpec) -> bool:
    return spec.reward_range is not None and spec.horizon > 1
