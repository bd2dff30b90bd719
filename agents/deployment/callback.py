"""Gating an SB3 learner's checkpoints while it trains."""

from pathlib import Path
from typing import Any, Unpack

from stable_baselines3.common.callbacks import BaseCallback

from safe_rl import _checks, _console
from safe_rl._types import CustomObjects, EnvLike, PathLike
from safe_rl.agents.deployment.safe_deployment import GateOptions, resume_or_start
from safe_rl.agents.learning.monitoring import is_certified, of_checks
from safe_rl.data.returns import SpecLike
from safe_rl.env_checks.wrappers import layers
from safe_rl.objectives.constraints import Constraint
from safe_rl.policies import Policy, point
from safe_rl.policies.base import PolicyLike
from safe_rl.policies.sb3 import from_sb3
from safe_rl.storage import archive


class DeploymentOptions(GateOptions, total=False):
    """The options of `SafeDeployment` that the callback passes on."""

    seed: int | None
    spec: SpecLike | None
    worst_return: float | None
    probe: bool
    n_envs: int | None
    n_jobs: int | None


class SafetyCallback(BaseCallback):
    """Every `gate_freq` steps and at the end, test a frozen copy of the learner on fresh episodes.

    The last policy to pass is kept as `<save_path>/certified_policy.zip`, and every decision in the
    record `deployment.zip`, from which a later run with the same `save_path` goes on.

    Args:
        eval_env: Anything that `collect` takes, but not the learner's own env.
        rho_minus: A return in the env's units, or "incumbent" for the last certified policy's.
        delta: The chance that a test passes a policy that falls short.
        save_path: A folder for the two files.
        gate_freq: The learner's steps between tests.
        episodes: The most that a test runs of each policy.
        run_candidate: Whether a checkpoint runs in `eval_env` itself; by default, only against a
            number. Otherwise the last certified policy runs, and the largest safe blend passes.
        incumbent: Where to start; by default the learner as it is when training starts.
        deterministic: As in `from_sb3`.
        epsilon: As in `from_sb3`.
        noise: As in `from_sb3`.
        custom_objects: As in `load_policy`.
        verbose: 1 prints a line for each decision.
        **options: For `SafeDeployment`, such as `constraints`, `seed`, `spec`, `worst_return`,
            `probe` or `budget="run"`.

    Attributes:
        deployment: The `SafeDeployment`, once training has started.

    Examples:
        >>> import safe_rl as srl
        >>> from stable_baselines3 import PPO
        >>> gate = srl.SafetyCallback("CartPole-v1", 12, save_path="gated", episodes=50, seed=0)
        >>> model = PPO("MlpPolicy", "CartPole-v1", n_steps=64, seed=0).learn(64, callback=gate)
        >>> gate.deployment.history[-1].decision.passed
        True
    """

    def __init__(
        self,
        eval_env: EnvLike,
        rho_minus: float | str = "incumbent",
        delta: float = 0.05,
        *,
        save_path: PathLike,
        gate_freq: int = 10_000,
        episodes: int = 200,
        run_candidate: bool | None = None,
        incumbent: PolicyLike | None = None,
        deterministic: bool = False,
        epsilon: float | None = None,
        noise: float | None = None,
        custom_objects: CustomObjects | None = None,
        verbose: int = 0,
        **options: Unpack[DeploymentOptions],
    ) -> None:
        super().__init__(verbose)
        usual = not Constraint._floor(rho_minus).relative
        self._runs = _checks.flag(
            "run_candidate", usual if run_candidate is None else run_candidate
        )
        self._options: dict[str, Any] = {"rho_minus": rho_minus, **options}
        self._options["delta"] = _checks.fraction("delta", delta)
        self._env, self._incumbent = eval_env, incumbent
        self._randomness: dict[str, Any] = {
            "epsilon": epsilon,
            "noise": noise,
            "deterministic": deterministic,
        }
        self._custom_objects, self.save_path = custom_objects, Path(save_path).absolute()
        self.gate_freq = _checks.count("gate_freq", gate_freq)
        self.episodes = _checks.count("episodes", episodes, least=2)

    def _snapshot(self) -> Policy:
        return from_sb3(self.model, **self._randomness)

    def _on_training_start(self) -> None:
        if layers(self._env)[-1] is layers(self.training_env)[-1]:
            raise ValueError("eval_env is the learner's own env; make a separate one for the gate")
        archive.check_writable(self._certified)
        learner = self._snapshot()
        if learner._is_a_point and not self._runs:
            raise ValueError(point.REFUSAL)
        self.deployment = resume_or_start(
            self.save_path / "deployment.zip",
            learner if self._incumbent is None else self._incumbent,
            self._env,
            custom_objects=self._custom_objects,
            **self._options,
        )
        self._write_certified()  # a run that was killed may have committed a pass and no more
        self._last_step, self._last_tested = self.model.num_timesteps, learner.fingerprint

    @property
    def _certified(self) -> Path:
        return self.save_path / "certified_policy.zip"

    def _write_certified(self) -> None:
        if self.deployment.store.previous is not None:
            self.deployment.policy.save(self._certified)

    def _on_step(self) -> bool:
        if self.num_timesteps - self._last_step >= self.gate_freq:
            self._test()
        return True

    def _on_training_end(self) -> None:
        if self._test():
            self.logger.dump(self.num_timesteps)

    def _test(self) -> bool:
        candidate, self._last_step = self._snapshot(), self.num_timesteps
        if candidate.fingerprint == self._last_tested:  # a retry would only spend δ
            return False
        self._last_tested = candidate.fingerprint
        decision = self.deployment.propose(
            candidate, self.episodes, blend=not self._runs, run_candidate=self._runs
        )
        if decision:
            self._write_certified()
        self.logger.record("gate/passed", int(is_certified(decision)))
        self.logger.record("gate/lower_bound", decision.bound.lower)
        self.logger.record("gate/delta_spent", decision.delta_spent)
        for key, value in of_checks(decision).items():
            self.logger.record(key, value)
        if self.verbose:
            _console.show(f"[{self.num_timesteps:,} steps] {decision}")
        return True
