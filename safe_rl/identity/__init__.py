"""Telling which episode is which.

Evidence may be counted only once, and a candidate must not be tested on episodes that it was
fitted to. So each episode has a permanent *identity*, a short row of hashes that survives slicing,
saving and reading. A *ledger* is a collection of identities, such as those that a gate has tested.

    layout      What an identity holds, and the permanent split that follows from it
    likeness    Whether two tables hold the same episodes, perhaps under other ids
    repeats     Finding episodes that a ledger, another set or another file already holds
    runs        A compact form of a ledger, for collected episodes
"""

from safe_rl.identity.layout import (
    CONTENT,
    LABEL,
    SOURCE,
    UNIT,
    digest,
    join,
    of_collected,
    position,
    units,
)
from safe_rl.identity.repeats import (
    Ledger,
    check_apart,
    check_distinct,
    check_files,
    copy_error,
    has_repeated_labels,
    have_known_units,
    merge,
    overlap,
    share_a_unit,
)

__all__ = [
    "CONTENT",
    "LABEL",
    "SOURCE",
    "UNIT",
    "Ledger",
    "check_apart",
    "check_distinct",
    "check_files",
    "copy_error",
    "digest",
    "has_repeated_labels",
    "have_known_units",
    "join",
    "merge",
    "of_collected",
    "overlap",
    "position",
    "share_a_unit",
    "units",
]
