"""Gating an SB3 learner's checkpoints while it trains."""

from pathlib import Path
from typing import Any, Unpack

from stable_baselines3.common.callbacks import BaseCallback

from safe_rl import _checks, _console
from safe_rl._types import CustomObjects, EnvLike, PathLike
from safe_rl.agents.deployment.resuming import resume_or_start
from safe_rl.agents.learning.monitoring import constraint_figures, is_certified
from safe_rl.data.returns import SpecLike
from safe_rl.env_checks.wrappers import layers
from safe_rl.gate import GateKeywords, GateOptions
from safe_rl.objectives.constraints import return_constraint
from safe_rl.policies import Policy, point
from safe_rl.policies.base import PolicyLike
from safe_rl.policies.sb3 import from_sb3
from safe_rl.storage import archive


class DeploymentOptions(GateKeywords, total=False):
    """The options of `SafeDeployment` that the callback passes on."""

    seed: int | None
    spec: SpecLike | None
    worst_return: float | None
    probe: bool
    n_envs: int | None
    n_jobs: int | None


class SafetyCallback(BaseCallback):
    """An SB3 callback that tests frozen copies of the learner on fresh episodes.

    It tests every `gate_freq` steps, and when training ends.
    The last policy to pass is kept as `<save_path>/certified_policy.zip`, and every decision in the
    record `deployment.zip`, from which a later run with the same `save_path` goes on.

    Args:
        eval_env: Anything that `collect` takes, but not the learner's own env.
        rho_minus: A return in the env's units, or "incumbent" for the last certified policy's.
        delta: The chance that a test passes a policy that falls short.
        save_path: A folder for the two files.
        gate_freq: The learner's steps between tests.
        episodes: The most episodes that a test runs of each policy.
        run_candidate: Whether a checkpoint runs in `eval_env` itself. By default it does if
            `rho_minus` is a number. If not, the last certified policy runs, and the largest blend
            with the checkpoint that can be certified passes.
        incumbent: The first policy to beat; by default the learner as it is when training starts.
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
        delta: float = GateOptions.delta,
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
        floor_is_a_number = not return_constraint(rho_minus).comparator.is_policy
        if run_candidate is None:
            run_candidate = floor_is_a_number
        self._run_candidate = _checks.flag("run_candidate", run_candidate)
        self._options: dict[str, Any] = {"rho_minus": rho_minus, **options}
        self._options["delta"] = _checks.fraction("delta", delta)
        self._env = eval_env
        self._incumbent = incumbent
        self._from_sb3_options: dict[str, Any] = {
            "epsilon": epsilon,
            "noise": noise,
            "deterministic": deterministic,
        }
        self._custom_objects = custom_objects
        self.save_path = Path(save_path).absolute()
        self._certified_path = self.save_path / "certified_policy.zip"
        self.gate_freq = _checks.count("gate_freq", gate_freq)
        self.episodes = _checks.count("episodes", episodes, least=2)

    def _frozen_learner(self) -> Policy:
        return from_sb3(self.model, **self._from_sb3_options)

    def _on_training_start(self) -> None:
        if layers(self._env)[-1] is layers(self.training_env)[-1]:
            raise ValueError("eval_env is the learner's own env; make a separate one for the gate")
        archive.check_writable(self._certified_path)
        learner = self._frozen_learner()
        if learner.traits.is_point_mass and not self._run_candidate:
            raise ValueError(point.REFUSAL)
        self.deployment = resume_or_start(
            self.save_path / "deployment.zip",
            learner if self._incumbent is None else self._incumbent,
            self._env,
            custom_objects=self._custom_objects,
            **self._options,
        )
        self._write_certified()  # a run that was killed may have committed a pass and no more
        self._last_step = self.model.num_timesteps
        self._last_fingerprint = learner.fingerprint

    def _write_certified(self) -> None:
        """Write the running policy to its file, unless it is the first incumbent."""
        if self.deployment.store.can_roll_back:
            self.deployment.policy.save(self._certified_path)

    def _on_step(self) -> bool:
        if self.num_timesteps - self._last_step >= self.gate_freq:
            self._test()
        return True

    def _on_training_end(self) -> None:
        has_tested = self._test()
        if has_tested:
            self.logger.dump(self.num_timesteps)

    def _test(self) -> bool:
        """Test the learner if it has changed, log the decision, and return whether it had."""
        candidate = self._frozen_learner()
        self._last_step = self.num_timesteps
        if candidate.fingerprint == self._last_fingerprint:  # a retry would only spend δ
            return False
        self._last_fingerprint = candidate.fingerprint
        decision = self.deployment.propose(
            candidate,
            self.episodes,
            blend=not self._run_candidate,
            run_candidate=self._run_candidate,
        )
        if decision.passed:
            self._write_certified()
        self.logger.record("gate/passed", int(is_certified(decision)))
        self.logger.record("gate/lower_bound", decision.bound.lower)
        self.logger.record("gate/delta_spent", decision.delta_spent)
        for key, value in constraint_figures(decision).items():
            self.logger.record(key, value)
        if self.verbose:
            _console.show(f"[{self.num_timesteps:,} steps] {decision}")
        return True
