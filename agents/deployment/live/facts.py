"""What a deployment's first episodes fix for all later ones, so that the episodes can be joined."""

from collections.abc import Collection

from safe_rl.agents.deployment.live import inputs
from safe_rl.agents.deployment.live.assembly import ID_COLUMN
from safe_rl.agents.deployment.live.inputs import Row
from safe_rl.data import unreported
from safe_rl.data.returns import RETURN
from safe_rl.storage.database import Events

_UNITS = "units"
_FEATURE = "feature/"  # followed by the feature's name


class Facts:
    """The names and the kinds of the features, and whether episodes have units.

    A fact never changes once it is stored, so each process asks only for those that it lacks.
    """

    def __init__(self, events: Events) -> None:
        self._events = events
        self._known: dict[str, str] = {}
        self._read_for: str | None = None

    def complete(self, row: Row, policy: str) -> Row:
        """Return a row with a gap for each feature that other rows have had and it lacks.

        Args:
            row: The row.
            policy: The fingerprint of the policy that will read it. A new one may have learnt to
                use a feature that only other processes have seen.
        """
        if policy != self._read_for:
            self._known = self._events.facts()
            self._read_for = policy
        names = [name.removeprefix(_FEATURE) for name in self._known if name.startswith(_FEATURE)]
        return row | {name: None for name in names if name not in row}

    def check_features(self, row: Row) -> None:
        """Refuse a row that gives a feature text where it has had numbers, or the other way."""
        kinds = {
            _FEATURE + name: "text" if isinstance(cell, str) else "numbers"
            for name, cell in row.items()
            if cell is not None
        }
        if contradicted := self._contradicted(kinds):
            name = contradicted.removeprefix(_FEATURE)
            raise ValueError(
                f"{name} is {row[name]!r:.60}, and this feature has held "
                f"{self._known[contradicted]}; pass the same kind, or None if it is missing"
            )

    def check_names(self, kind: str, names: Collection[str]) -> None:
        """Count the names of groups or of signals towards the limit, and refuse one of our own."""
        for name in names:
            if name in (ID_COLUMN, RETURN) or unreported.is_column(name):
                raise ValueError(
                    f"the deployment has a column {name!r} of its own; rename the {kind}"
                )
        self._contradicted({f"{kind}/{name}": "" for name in names})

    def check_unit(self, unit: str | None) -> None:
        """Refuse an episode with a unit if the first had none, or the other way."""
        if self._contradicted({_UNITS: "no" if unit is None else "yes"}):
            had = "had a unit" if unit is None else "had no unit"
            raise ValueError(f"this deployment's first episode {had}, so every one must be alike")

    def _contradicted(self, facts: dict[str, str]) -> str | None:
        """Store those of the facts that are new, and return the name of one that is untrue."""
        new = {name: value for name, value in facts.items() if name not in self._known}
        if new:
            if sum("/" in name for name in self._known | new) > inputs.MOST_NAMES:
                raise ValueError(
                    f"a deployment takes at most {inputs.MOST_NAMES:,} features, groups and "
                    "signals; put what varies into their values, and not into their names"
                )
            self._events.fix(new)
            self._known = self._events.facts()
        return next((name for name, value in facts.items() if self._known[name] != value), None)
