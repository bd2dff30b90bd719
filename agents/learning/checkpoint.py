"""The file of a saved agent. Its keys are part of the stored format, so they must not change."""

import dataclasses
import functools
import os
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safe_rl import search as searches
from safe_rl._types import CustomObjects, PathLike
from safe_rl.agents.learning.iteration import Iteration, drop_old_networks, read_iteration
from safe_rl.agents.learning.lineage import Lineage, Tenure, extended, network_bytes
from safe_rl.agents.learning.progress import Progress
from safe_rl.agents.learning.settings import AgentSettings
from safe_rl.data.episodes import Episodes
from safe_rl.data.returns import ReturnSpec
from safe_rl.gate import SafetyGate
from safe_rl.gate.floors import Floor, Tally
from safe_rl.identity.runs import as_runs
from safe_rl.policies import Policy, storage
from safe_rl.search.base import Search
from safe_rl.storage import archive


@dataclass(frozen=True)
class Checkpoint:
    """A `Checkpoint` holds all that an agent needs to go on exactly, except for its env.

    Attributes:
        class_name: The name of the agent's class.
        search: It is stored only as the name and the `learner_kwargs` in `settings`.
        takes_normalised: Whether the agent's `predict` takes normalised observations.
    """

    class_name: str
    settings: AgentSettings
    gate: SafetyGate
    search: Search
    progress: Progress
    takes_normalised: bool

    def save(self, path: PathLike) -> None:
        """Write the file. A bare name gets `.zip` added."""
        _check_path(path)
        state = _progress_to_state(self.progress) | {
            "class": self.class_name,
            "gate": self.gate.to_state(compact=True),
            "takes_normalised": self.takes_normalised,
            "settings": dataclasses.asdict(self.settings),
        }
        archive.save(path if Path(path).suffix else f"{path}.zip", "agent", state)

    def reconfigured(self, learner_kwargs: dict[str, Any], device: str) -> "Checkpoint":
        """Return the checkpoint with some of its learner's arguments replaced."""
        before = self.settings.learner_kwargs or {}
        search = self.search.configured(before | learner_kwargs, device)
        if (search.options or {}) == before:
            return self
        # The user may have chosen the new values by the episodes that wait for a test. A candidate
        # would then depend on those episodes, so they must not test it.
        return dataclasses.replace(
            self,
            settings=dataclasses.replace(self.settings, learner_kwargs=search.options),
            search=search,
            progress=self.progress.without_untested(),
        )


def load(path: PathLike, *, custom_objects: CustomObjects | None, device: str) -> Checkpoint:
    """Read a file that `Checkpoint.save` wrote, in this format or an earlier one."""
    _check_path(path)
    if _is_sb3_model(archive.existing(path)):
        raise ValueError(
            f"{path} is a plain SB3 model; start an agent from it with SafePPO(path, env)"
        )
    read = functools.partial(_from_state, custom_objects=custom_objects, device=device)
    return archive.load(path, {"agent": read})


def _check_path(path: PathLike) -> None:
    """Refuse an open file, which SB3's `save` and `load` would take."""
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"path is a {type(path).__name__}; pass the name of a file")


def _is_sb3_model(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as file:
            return "_stable_baselines3_version" in file.namelist()
    except (zipfile.BadZipFile, OSError, ValueError, RuntimeError):
        return False  # `archive.load` says what is wrong with the file


def _from_state(
    state: dict[str, Any], *, custom_objects: CustomObjects | None, device: str
) -> Checkpoint:
    settings = AgentSettings(**state["settings"])
    return Checkpoint(
        class_name=state["class"],
        settings=settings,
        search=searches.named(settings.search).configured(settings.learner_kwargs or {}, device),
        progress=_progress_from_state(state, custom_objects),
        gate=SafetyGate.from_state(state["gate"]),
        takes_normalised=state.get("takes_normalised", False),
    )


def _progress_to_state(progress: Progress) -> dict[str, Any]:
    """Return the stored form. Each policy is stored once, and named by its fingerprint."""
    # SB3 networks are large, so of those only the ones that the agent can go back to are stored.
    policies = [
        record.policy
        for record in progress.history
        if record.policy is not None and not network_bytes(record.policy)
    ]
    policies += [tenure.policy for tenure in progress.lineage]
    train_and_test = (progress.train, progress.test)
    return {
        "policies": storage.to_shelf(policies),
        "running": progress.policy.fingerprint,
        "lineage": [tenure.to_state() for tenure in progress.lineage],
        "history": [record.stored_form for record in progress.history],
        "collected": [progress.episodes, progress.timesteps],
        "pending": [part.to_state() for part in progress.pending],
        "episodes": [None if part is None else part.to_state() for part in train_and_test],
        "trained_on": progress.trained_on,
        "observed": progress.observed,
        "waited": progress.waited,
        "certificates": progress.certificates,
        "spec": dataclasses.asdict(progress.spec),
        "size": progress.size,
        "floor": dataclasses.asdict(progress.floor),
        "memory": progress.memory,
    }


def _progress_from_state(state: dict[str, Any], custom_objects: CustomObjects | None) -> Progress:
    """Rebuild the progress. The keys that have defaults here are missing from older formats."""
    policies = storage.from_shelf(state["policies"], custom_objects)
    history = tuple(read_iteration(record, policies) for record in state["history"])
    train, test = (
        None if part is None else Episodes.from_state(part) for part in state["episodes"]
    )
    if "lineage" in state:
        lineage = tuple(Tenure.from_state(tenure, policies) for tenure in state["lineage"])
        episodes, timesteps = state["collected"]
    else:
        lineage = _lineage_from_history(policies[state["start"]], history, train)
        episodes = history[-1].episodes if history else 0
        timesteps = history[-1].timesteps if history else 0
    return Progress(
        lineage=lineage,
        spec=ReturnSpec(**state["spec"]),
        size=state.get("size", state["settings"]["episodes_per_iteration"]),
        floor=Floor.from_state(state["floor"]) if "floor" in state else Floor(),
        memory=state.get("memory"),
        history=drop_old_networks(history, running=lineage[-1].policy),
        episodes=episodes,
        timesteps=timesteps,
        pending=tuple(Episodes.from_state(part) for part in state.get("pending", ())),
        train=train,
        test=test,
        trained_on=tuple(as_runs(block) for block in state["trained_on"]),
        observed=tuple(state.get("observed", ())),
        waited=state.get("waited", 0),
        certificates=state.get("certificates", 0),
    )


def _lineage_from_history(
    start: Policy, history: Sequence[Iteration], train: Episodes | None
) -> Lineage:
    """Work out the lineage of an agent in format 1 or 2, which stored none.

    Those formats hold each iteration's mean return. The training episodes stand in for its spread.
    """
    variance = 0.0 if train is None else float(train.returns.var())
    lineage: Lineage = (Tenure(start),)
    counted = 0
    for record in history:
        count = record.episodes - counted
        counted = record.episodes
        batch = Tally(count=count, mean=record.mean_return, squares=count * variance)
        running = dataclasses.replace(lineage[-1], returns=lineage[-1].returns.pooled(batch))
        lineage = (*lineage[:-1], running)
        if record.decision.deployed and record.policy is not None:
            lineage = extended(lineage, record.policy, record.decision)
    return lineage
