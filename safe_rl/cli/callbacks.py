"""The callbacks behind `--eval-freq` and `--save-freq`. Unlike SB3's own, they can be resumed."""

import dataclasses
import io
import math
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.monitor import Monitor

from safe_rl._types import PathLike
from safe_rl.agents.learning import evaluators
from safe_rl.agents.learning.budgeted.safe_learner import SafeLearner
from safe_rl.agents.learning.daedalus import Daedalus
from safe_rl.cli.runs import RunFolder, env_factory
from safe_rl.env_checks.wrappers import is_vec_env
from safe_rl.policies import Policy, load_policy
from safe_rl.storage import archive


class ResumableCheckpointCallback(CheckpointCallback):
    """This `CheckpointCallback` counts steps from the agent's first one, not from a resumption."""

    def _on_training_start(self) -> None:
        self.n_calls = self.num_timesteps


class ResumableEvalCallback(EvalCallback):
    """This `EvalCallback` adds to the evaluations that a run folder already holds.

    It replaces the folder's best model only with one that beats all earlier evaluations.
    """

    def __init__(self, env: Any, folder: Path, *, every: int, episodes: int, verbose: int) -> None:
        super().__init__(
            env, n_eval_episodes=episodes, eval_freq=every, deterministic=False, verbose=verbose
        )
        self._evaluations_file = folder / "evaluations.npz"
        self._best_model_file = folder / "best_model.zip"

    def _on_training_start(self) -> None:
        self.n_calls = self.num_timesteps
        self._read_earlier_evaluations()
        if not self._best_model_file.exists():
            return
        if self.evaluations_results:
            self.best_mean_reward = float(np.mean(self.evaluations_results, axis=1).max())
        else:  # the best model's score is lost, so it is measured again
            best = evaluators.with_masks_of(self.eval_env, load_policy(self._best_model_file))
            mean, _std = evaluate_policy(
                best, self.eval_env, self.n_eval_episodes, deterministic=False
            )
            self.best_mean_reward = float(np.mean(mean))

    def _read_earlier_evaluations(self) -> None:
        path = self._evaluations_file
        if not path.exists():
            return
        try:
            with np.load(io.BytesIO(path.read_bytes())) as file:
                earlier = {name: file[name].tolist() for name in file}
            self.evaluations_results = earlier["results"]
            self.evaluations_timesteps = earlier["timesteps"]
            self.evaluations_length = earlier["ep_lengths"]
            self.evaluations_successes = earlier.get("successes", [])
        except (ValueError, EOFError, zipfile.BadZipFile):
            renamed = path.replace(path.with_suffix(".damaged"))
            warnings.warn(f"{path} is damaged, so it was renamed to {renamed.name}", stacklevel=1)

    def _on_step(self) -> bool:
        last_evaluated = self.evaluations_timesteps[-1] if self.evaluations_timesteps else -math.inf
        is_due = self.n_calls % self.eval_freq == 0
        if not is_due or self.num_timesteps <= last_evaluated:
            return True
        # SB3 would overwrite the file in place, and a kill could leave half of it. So SB3 writes
        # to memory, and the file is then replaced atomically.
        buffer = io.BytesIO()
        self.log_path = buffer  # type: ignore[assignment]
        best_before = self.best_mean_reward
        continue_training = super()._on_step()
        with archive.atomic(self._evaluations_file) as scratch:
            scratch.write_bytes(buffer.getvalue())
        # The score is stored first. In the other order, a kill in between would let a resumed run
        # replace this model with a worse one.
        if self.best_mean_reward > best_before:
            self.model.save(self._best_model_file)
        return continue_training


def on_agent(agent: Daedalus, folder: RunFolder, verbose: int) -> list[BaseCallback]:
    """Return the callbacks that `--save-freq` and `--eval-freq` ask for."""
    save_freq = folder.args["save_freq"]
    eval_freq = folder.args["eval_freq"]
    callbacks: list[BaseCallback] = []
    if save_freq > 0:
        callbacks.append(ResumableCheckpointCallback(save_freq, str(folder.path)))
    if eval_freq > 0:
        callbacks.append(_evaluations(agent.policy, folder, every=eval_freq, verbose=verbose))
    return callbacks


def on_certified_policy(agent: SafeLearner, folder: RunFolder, verbose: int) -> list[BaseCallback]:
    """Return the same for a `SafeLearner`, so that no copy ever holds the uncertified learner."""
    save_freq = folder.args["save_freq"]
    eval_freq = folder.args["eval_freq"]
    callbacks: list[BaseCallback] = []
    if save_freq > 0:
        copies = ResumableCheckpointCallback(1, str(folder.path))
        callbacks.append(_Every(save_freq, copies, _CertifiedModel(agent, env=None)))
    if eval_freq > 0:
        evaluations = _evaluations(agent.policy, folder, every=1, verbose=verbose)
        callbacks.append(
            _Every(eval_freq, evaluations, _CertifiedModel(agent, evaluations.eval_env))
        )
    return callbacks


def _evaluations(
    policy: Policy, folder: RunFolder, *, every: int, verbose: int
) -> ResumableEvalCallback:
    factory = env_factory(folder.args, folder.config)
    env = dataclasses.replace(factory, policy_recipe=policy.env_recipe)()
    return ResumableEvalCallback(
        env if is_vec_env(env) else Monitor(env),
        folder.path,
        every=every,
        episodes=folder.args["eval_episodes"],
        verbose=verbose,
    )


class _CertifiedModel:
    """Shows a callback the certified policy of a `SafeLearner`, as if that were the model."""

    def __init__(self, agent: SafeLearner, env: Any) -> None:
        self._agent = agent
        self._env = env

    @property
    def num_timesteps(self) -> int:
        return self._agent.num_timesteps

    @property
    def logger(self) -> Logger:
        return self._agent.model.logger

    def get_env(self) -> Any:
        return self._env

    def get_vec_normalize_env(self) -> None:
        """Return None, since the policy holds its own statistics."""

    def predict(self, observation: Any, **options: Any) -> Any:
        policy = evaluators.with_masks_of(self._env, self._agent.policy)
        return policy.predict(observation, **options)

    def save(self, path: PathLike) -> None:
        self._agent.policy.save(path)


class _Every(BaseCallback):
    """Calls another callback, on a model of its own, each time that so many steps have passed."""

    def __init__(self, steps: int, inner: BaseCallback, model: Any) -> None:
        super().__init__()
        self._steps = steps
        self._inner = inner
        self._inner_model = model
        self._times_due = model.num_timesteps // steps

    def _on_training_start(self) -> None:
        self._inner.init_callback(self._inner_model)
        self._inner.on_training_start({}, {})

    def _on_step(self) -> bool:
        times_due = self._inner_model.num_timesteps // self._steps
        if times_due == self._times_due:
            return True
        self._times_due = times_due
        return self._inner.on_step()
