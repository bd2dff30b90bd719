"""What `train` and `enjoy` share: rl-zoo's flags, and its folders `<logs>/<algo>/<env>_<id>/`."""

import argparse
import re
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import yaml

from safe_rl.agents.learning.daedalus import Daedalus, Daedalus2
from safe_rl.agents.learning.safe_ppo import SafePPO
from safe_rl.cli import arguments
from safe_rl.cli.environments import EnvFactory, bare_id
from safe_rl.env_checks import recipes
from safe_rl.policies.sb3 import zoo
from safe_rl.storage import archive

if TYPE_CHECKING:
    from safe_rl.agents.learning.budgeted.safe_learner import SafeLearner

ALGORITHMS = {"daedalus": Daedalus, "daedalus2": Daedalus2, "safeppo": SafePPO}
# These learn behind a loss budget, as a `SafeLearner`. They are named here without being imported.
SB3_ALGORITHMS = {
    "a2c": "stable_baselines3.A2C",
    "ddpg": "stable_baselines3.DDPG",
    "dqn": "stable_baselines3.DQN",
    "ppo": "stable_baselines3.PPO",
    "sac": "stable_baselines3.SAC",
    "td3": "stable_baselines3.TD3",
    "crossq": "sb3_contrib.CrossQ",
    "ppo_lstm": "sb3_contrib.RecurrentPPO",
    "ppo_mask": "sb3_contrib.MaskablePPO",
    "qrdqn": "sb3_contrib.QRDQN",
    "tqc": "sb3_contrib.TQC",
    "trpo": "sb3_contrib.TRPO",
}

Agent: TypeAlias = "Daedalus | SafeLearner"


def add_zoo_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that both of rl-zoo's scripts take, under the same names."""
    add = parser.add_argument
    add(
        "--algo",
        default="daedalus",
        choices=[*ALGORITHMS, *SB3_ALGORITHMS],
        help="the agent, or an SB3 algorithm to run behind a loss budget (default: %(default)s)",
    )
    add("--verbose", type=int, default=1, help="how much to print; 0 is quiet")
    add("-P", "--progress", action="store_true", help="show a progress bar")
    add("--device", default="auto", help="the PyTorch device that an SB3 learner trains on")
    add("--num-threads", type=int, default=-1, help="the number of threads for PyTorch")
    arguments.add_env(parser, default="CartPole-v1")


def set_torch_threads(threads: int) -> None:
    """Apply `--num-threads`. Its default, -1, leaves PyTorch alone and does not import it."""
    if threads > 0:
        import torch

        torch.set_num_threads(threads)


def folder_name(env_id: str) -> str:
    """Return an env's id in the form that it takes in paths."""
    return bare_id(env_id).replace("/", "-")


def runs_by_number(parent: Path, env_id: str) -> dict[int, Path]:
    """Return the env's run folders in `parent`, by their number."""
    pattern = re.compile(re.escape(folder_name(env_id)) + r"_(?P<number>\d+)(_[0-9a-f-]{36})?")
    runs = {}
    for path in parent.glob("*"):
        if match := pattern.fullmatch(path.name):
            runs[int(match["number"])] = path
    return runs


def env_factory(args: dict[str, Any], config: dict[str, Any]) -> EnvFactory:
    """Return a factory for the env of a run, given the `args` and `config` of its `RunFolder`."""
    return EnvFactory(recipes.of(args["env"], config), args["gym_packages"])


def progress_of(agent: Agent) -> dict[str, int]:
    """Return how long an agent has trained, under the keys that give the length of a run."""
    return {"n_episodes": agent.num_episodes, "n_timesteps": agent.num_timesteps}


def same_when_stored(first: Any, second: Any) -> bool:
    """Return whether two settings are equal once stored as YAML, where a tuple becomes a list."""
    return yaml.safe_load(yaml.safe_dump(first)) == yaml.safe_load(yaml.safe_dump(second))


@dataclass(frozen=True)
class RunFolder:
    """A `RunFolder` holds the path of a training run, and the settings that are stored there.

    Attributes:
        path: The run's folder.
        args: The content of `args.yml`. These are the flags of `train`, with the seed that was
            drawn and, under "until", the total episodes or steps at which the run ends.
        config: The content of `config.yml`, which is the agent's hyperparameters.
    """

    path: Path
    args: dict[str, Any]
    config: dict[str, Any]

    @property
    def checkpoint(self) -> Path:
        """The path of the file that holds the whole agent."""
        return self.path / f"{folder_name(self.args['env'])}.zip"

    @classmethod
    def create(
        cls, parent: Path, args: dict[str, Any], config: dict[str, Any], agent: Agent
    ) -> "RunFolder":
        """Create the next numbered folder in `parent`, with the settings and a first checkpoint.

        The folder is filled under a hidden name and then renamed, so that any run that exists can
        be resumed.
        """
        name = folder_name(args["env"])
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent, prefix=".") as scratch:
            draft = cls(Path(scratch, "run"), args=args, config=config)
            archive.write_text(draft.path / name / "args.yml", yaml.safe_dump(args))
            archive.write_text(draft.path / name / "config.yml", yaml.safe_dump(config))
            agent.save(draft.checkpoint)
            suffix = f"_{uuid.uuid4()}" if args["uuid"] else ""
            while True:
                number = max(runs_by_number(parent, name), default=0) + 1
                path = parent / f"{name}_{number}{suffix}"
                try:
                    return cls(draft.path.rename(path), args=args, config=config)
                except OSError:
                    another_run_took_the_number = path.exists()
                    if not another_run_took_the_number:
                        raise

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        """Read the settings of an existing run."""
        args_files = list(path.glob("*/args.yml"))
        if len(args_files) != 1:
            raise ValueError(
                f"{path} is not a run folder; pass one like logs/daedalus/CartPole-v1_1"
            )
        args_file = args_files[0]
        args = zoo.read_yaml(args_file)
        if not {"env", "until", "gym_packages"} <= args.keys():
            raise ValueError(f"{args_file} is damaged, or not from safe-rl train; restore it")
        config = zoo.read_yaml(args_file.with_name("config.yml"))
        return cls(path.absolute(), args=args, config=config)
