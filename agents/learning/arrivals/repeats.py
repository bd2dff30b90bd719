"""Telling which episodes an agent has been given before.

The answer for an episode must not depend on what happened in it. If episodes that look like earlier
ones were dropped, the rest would be no fair sample. So a single episode is known by its id alone.
"""

import numpy as np

from safe_rl import identity
from safe_rl.data.episodes import Episodes
from safe_rl.identity import layout
from safe_rl.identity.runs import as_identities

# From this many episodes on, two tables that agree in their cells do not do so by chance, and nor
# does a foreign policy reproduce all of a table's probabilities. The number is a choice.
LARGE_TABLE = 20


def are_new(episodes: Episodes, known: identity.Ledger) -> np.ndarray:
    """Return a flag for each episode that says whether it is absent from the ledger."""
    identities = episodes.identities
    naming = identities[:, identity.SOURCE] & np.uint64(layout.NAMING)
    has_id = naming != layout.ROW_NUMBERS
    is_large = len(episodes) >= LARGE_TABLE
    if not (is_large or has_id.all()):
        raise ValueError(
            f"these {len(episodes)} episodes have no ids, and are too few to be recognised by "
            "their cells; give each episode an id that no other has had"
        )
    has_known_id = has_id & np.isin(identities[:, identity.LABEL], _ids_in(known))
    if not is_large or not identities[:, identity.SOURCE].any():
        return ~has_known_id

    # Each day's table may count its episodes from 0, and a table may come back with other ids.
    if not identity.overlap(identities, known):
        return ~(has_known_id & (naming == layout.TEXT))
    if has_known_id.any():
        return has_id & ~has_known_id
    return np.zeros(len(episodes), dtype=bool)  # there is no telling which of them are the old ones


def _ids_in(ledger: identity.Ledger) -> np.ndarray:
    """Return the labels in a ledger, without those that are only row numbers."""
    ids = [np.zeros(0, dtype=np.uint64)]
    for block in map(as_identities, ledger):
        naming = block[:, identity.SOURCE] & np.uint64(layout.NAMING)
        ids.append(block[naming != layout.ROW_NUMBERS, identity.LABEL])
    return np.concatenate(ids)
