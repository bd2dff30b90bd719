"""Run folders, laid out as rl-zoo's: `<logs>/<algo>/<env>_<id>/`."""

import re
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from safe_rl.agents.learning.daedalus import Daedalus
from safe_rl.cli.models import EnvFactory
from safe_rl.env_checks import recipes
from safe_rl.policies.sb3 import zoo
from safe_rl.storage import archive


def folder_name(env_id: str) -> str:
    """An env id as it appears in paths."""
    return env_id.rpartition(":")[2].replace("/", "-")


def numbered(parent: Path, env_id: str) -> dict[int, Path]:
    """An env's run folders by their number."""
    pattern = re.compile(re.escape(folder_name(env_id)) + r"_(\d+)(_[0-9a-f-]{36})?")
    return {int(m[1]): path for path in parent.glob("*") if (m := pattern.fullmatch(path.name))}


def env_factory(args: dict[str, Any], config: dict[str, Any]) -> EnvFactory:
    """The env of a run with these settings."""
    return EnvFactory(recipes.of(args["env"], config), args["gym_packages"])


@dataclass(frozen=True)
class RunFolder:
    """A run's folder and its settings.

    Attributes:
        args: The command line, with the seed and the length of the run made definite.
        config: The agent's hyperparameters.
    """

    path: Path
    args: dict[str, Any]
    config: dict[str, Any]

    @property
    def checkpoint(self) -> Path:
        """The whole agent."""
        return self.path / f"{folder_name(self.args['env'])}.zip"

    @classmethod
    def create(
        cls, parent: Path, args: dict[str, Any], config: dict[str, Any], agent: Daedalus
    ) -> "RunFolder":
        """A new numbered folder. It appears whole, so that any run that exists can be resumed."""
        name = folder_name(args["env"])
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent, prefix=".") as scratch:
            draft = cls(Path(scratch, "run"), args, config)
            for file, settings in (("args.yml", args), ("config.yml", config)):
                archive.write_text(draft.path / name / file, yaml.safe_dump(settings))
            agent.save(draft.checkpoint)
            suffix = f"_{uuid.uuid4()}" if args["uuid"] else ""
            while True:
                path = parent / f"{name}_{max(numbered(parent, name), default=0) + 1}{suffix}"
                try:
                    return cls(draft.path.rename(path), args, config)
                except OSError:
                    if not path.exists():  # else another run took this number first
                        raise

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        """An existing run."""
        found = sorted(path.glob("*/args.yml"))
        if len(found) != 1:
            raise ValueError(
                f"{path} is not a run folder; pass one like logs/daedalus/CartPole-v1_1"
            )
        args = zoo.read_yaml(found[0])
        if not {"env", "until", "gym_packages"} <= args.keys():
            raise ValueError(f"{found[0]} is damaged, or not from safe-rl train; restore it")
        return cls(path.absolute(), args, zoo.read_yaml(found[0].with_name("config.yml")))
