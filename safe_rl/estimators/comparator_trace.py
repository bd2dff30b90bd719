"""Scoring the policy that a candidate is compared with, on the candidate's own episodes."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from safe_rl.data import labelled
from safe_rl.data.episodes import Episodes
from safe_rl.estimators.trace import Trace, trace
from safe_rl.objectives.comparators import OtherPolicy

# A search scores many candidates on one log, and the comparator need be scored only once.
_traces: WeakKeyDictionary[Episodes, dict[OtherPolicy, Trace]] = WeakKeyDictionary()


def comparator_trace(comparator: OtherPolicy, data: Episodes) -> Trace:
    """Return the comparator's trace on episodes that may have been reshaped for a candidate."""
    known = _traces.setdefault(data, {})
    if comparator not in known:
        policy = comparator.policy
        own = labelled.as_logged(data)  # a copy, or the trace would keep its own key alive
        with blaming(comparator):
            known[comparator] = trace(policy, own)
    return known[comparator]


@contextmanager
def blaming(comparator: OtherPolicy) -> Iterator[None]:
    """Open a block whose errors say that they concern the comparator, and not the candidate."""
    try:
        yield
    except ValueError as error:
        cause = str(error).replace("the candidate", "the comparator")
        raise ValueError(f"cannot compare with {comparator.name}: {cause}") from error
