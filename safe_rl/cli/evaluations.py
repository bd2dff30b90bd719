"""The callbacks of `--eval-freq` and `--save-freq`, which go on where an interrupted run left."""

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


class Copies(CheckpointCallback):
    """SB3's `CheckpointCallback`, counting from the agent's first step."""

    def _on_training_start(self) -> None:
        self.n_calls = self.num_timesteps


class Evaluations(EvalCallback):
    """SB3's `EvalCallback`, which adds to a folder's evaluations and has to beat their best."""

    def __init__(self, env: Any, folder: Path, *, every: int, episodes: int, verbose: int) -> None:
        super().__init__(
            env, n_eval_episodes=episodes, eval_freq=every, deterministic=False, verbose=verbose
        )
        self._file = folder / "evaluations.npz"
        self._best_model = folder / "best_model.zip"

    def _on_training_start(self) -> None:
        self.n_calls = self.num_timesteps
        self._read_earlier()
        if not self._best_model.exists():
            return
        if self.evaluations_results:
            self.best_mean_reward = float(np.mean(self.evaluations_results, axis=1).max())
        else:
            best = evaluators.with_masks_of(self.eval_env, load_policy(self._best_model))
            mean, _ = evaluate_policy(
                best, self.eval_env, self.n_eval_episodes, deterministic=False
            )
            self.best_mean_reward = float(np.mean(mean))

    def _read_earlier(self) -> None:
        if not self._file.exists():
            return
        try:
            with np.load(io.BytesIO(self._file.read_bytes())) as file:
                earlier = {name: file[name].tolist() for name in file}
            self.evaluations_results = earlier["results"]
            self.evaluations_timesteps = earlier["timesteps"]
            self.evaluations_length = earlier["ep_lengths"]
            self.evaluations_successes = earlier.get("successes", [])
        except (ValueError, EOFError, zipfile.BadZipFile):
            aside = self._file.replace(self._file.with_suffix(".damaged"))
            warnings.warn(f"{self._file} is damaged, so it is now {aside.name}", stacklevel=1)

    def _on_step(self) -> bool:
        latest = self.evaluations_timesteps[-1] if self.evaluations_timesteps else -math.inf
        if self.n_calls % self.eval_freq or self.num_timesteps <= latest:
            return True
        # SB3 would overwrite the file in place, and a kill could leave half of it.
        content = io.BytesIO()
        self.log_path = content  # type: ignore[assignment]
        best_before = self.best_mean_reward
        go_on = super()._on_step()
        with archive.atomic(self._file) as scratch:
            scratch.write_bytes(content.getvalue())
        if self.best_mean_reward > best_before:  # after its score, so that no worse one follows it
            self.model.save(self._best_model)
        return go_on
