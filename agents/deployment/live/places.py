"""How far a deployment's episodes have been learnt from and pruned, as their own log says.

The record may be restored from an older copy while the log stays as it is. So these two places are
kept in the log, where they only ever move on.
"""

from safe_rl.agents.deployment.live_terms import Place
from safe_rl.storage.database import Events

TAKEN = "taken"  # the agent has had the episodes up to here
PRUNED = "pruned"  # the episodes up to here are removed, or are about to be


def read(events: Events, name: str) -> Place:
    """Return one of the two places."""
    return Place(*map(int, events.mark(name).split()))


def advance(events: Events, name: str, place: Place) -> None:
    """Move one of the two places on, unless another process has moved it further."""
    events.raise_mark(name, f"{place.number:020} {place.count}")  # so that later ones sort later
