"""What a deployment was created with, as its record stores it."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from safe_rl.gate import GateOptions
from safe_rl.gate.record import Record

KIND = "deployment"  # the kind of a deployment's record, and of its saved zip
_KEY = "terms"  # of the document that holds the settings


@dataclass(frozen=True)
class DeploymentSettings:
    """The arguments of a `SafeDeployment` that outlast its process.

    The names of the fields are keys of the stored form.

    Attributes:
        seed: The seed from which those of collections and staged rollouts derive.
        gate: The stored options of its `SafetyGate`.
        spec: The fields of its `ReturnSpec`, if the user declared one or an env gave one.
        began: When the deployment was created. Format 1 does not say.
        automatic: Whether it was given spec="auto". Without an env, `spec` is then None.
        worst_return: As in `SafeDeployment`.
        probe: As in `SafeDeployment`.
    """

    seed: int
    gate: dict[str, Any]
    spec: dict[str, Any] | None
    began: str | None = None
    automatic: bool = False
    worst_return: float | None = None
    probe: bool = True

    @property
    def gate_options(self) -> GateOptions:
        """The options of the deployment's gate."""
        return GateOptions.from_state(self.gate)

    @classmethod
    def read(cls, record: Record) -> "DeploymentSettings":
        """Return the settings that a record holds."""
        return cls.from_state(record.documents.get(_KEY))

    def write(self, record: Record) -> None:
        """Store the settings in a new record."""
        record.documents.put(_KEY, self.to_state())

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "DeploymentSettings":
        """Return the settings in a snapshot, or in what `to_state` gave."""
        names = (field.name for field in dataclasses.fields(cls))
        fields = {name: state[name] for name in names if name in state}
        fields["gate"] = state["gate"]["settings"]
        return cls(**fields)

    def to_state(self) -> dict[str, Any]:
        """Return the stored form."""
        return dataclasses.asdict(self) | {"gate": {"settings": self.gate}}

    def certifies_the_same_as(self, other: "DeploymentSettings") -> bool:
        """Return whether a pass means the same under both settings. Seeds make no difference."""
        return (
            self.gate | {"seed": None} == other.gate | {"seed": None}
            and self.spec == other.spec
            and self.worst_return == other.worst_return
        )
