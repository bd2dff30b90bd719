"""The callbacks behind `--eval-freq` and `--save-freq`. Unlike SB3's own, they can be resumed."""

import io
import math
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy

from safe_rl.agents.learning import evaluators
from safe_rl.policies import load_policy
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
