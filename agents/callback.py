"""Gating an SB3 learner's checkpoints while it trains."""

from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from safe_rl import _archive, _checks
from safe_rl.agents.deployment import SafeDeployment
from safe_rl.gate import SafetyGate
from safe_rl.policies import Policy
from safe_rl.policies.sb3 import from_sb3
from safe_rl.returns import layers


class SafetyCallback(BaseCallback):
    """Every `gate_freq` steps and at the end, test a frozen copy of the learner on fresh episodes.

    The last policy to pass is kept as `<save_path>/certified_policy.zip`, and every decision in
    `deployment.zip`, from which a later run with the same `save_path` goes on.

    Args:
        eval_env: Anything that `collect` takes, but not the learner's own env.
        rho_minus: With a number, each checkpoint runs its own test episodes. With "incumbent", the
            last certified policy runs them, and the largest safe step to the checkpoint passes.
        incumbent: Where to start; by default the learner as it is when training starts.
        epsilon, noise, custom_objects: As in `from_sb3` and `load_policy`.
        options: For `SafeDeployment`, such as `seed`, `spec` or `budget="run"`.

    Attributes:
        deployment: The `SafeDeployment`, once training has started.
    """

    def __init__(
        self,
        eval_env: Any,
        rho_minus: float | str = "incumbent",
        delta: float = 0.05,
        *,
        save_path: _archive.PathLike,
        gate_freq: int = 10_000,
        episodes: int = 200,
        incumbent: Any = None,
        epsilon: float | None = None,
        noise: float | None = None,
        custom_objects: dict[str, Any] | None = None,
        verbose: int = 0,
        **options: Any,
    ) -> None:
        super().__init__(verbose)
        self._gate = SafetyGate(rho_minus, delta)
        self._env, self._incumbent, self._options = eval_env, incumbent, options
        self._randomness: dict[str, Any] = {"epsilon": epsilon, "noise": noise}
        self._custom_objects, self.save_path = custom_objects, Path(save_path)
        self.gate_freq = _checks.count("gate_freq", gate_freq)
        self.episodes = _checks.count("episodes", episodes, least=2)

    def _snapshot(self) -> Policy:
        return from_sb3(self.model, **self._randomness)

    def _on_training_start(self) -> None:
        if layers(self._env)[-1] is layers(self.training_env)[-1]:
            raise ValueError("eval_env is the learner's own env; make a separate one for the gate")
        file, wanted, learner = self.save_path / "deployment.zip", self._gate, self._snapshot()
        start = learner if self._incumbent is None else self._incumbent
        terms = (start, self._env, wanted.rho_minus, wanted.delta)
        if file.exists():
            self.deployment = SafeDeployment.load(
                file, self._env, custom_objects=self._custom_objects
            )
            if not self.deployment.has_terms_of(SafeDeployment(*terms, **self._options)):
                raise ValueError(f"{file} was made with other settings; use a new save_path")
        else:
            self.deployment = SafeDeployment(*terms, path=file, **self._options)
        self._last_step, self._last_tested = self.model.num_timesteps, learner.fingerprint

    def _on_step(self) -> bool:
        if self.num_timesteps - self._last_step >= self.gate_freq:
            self._test()
        return True

    def _on_training_end(self) -> None:
        if self._test():
            self.logger.dump(self.num_timesteps)

    def _test(self) -> bool:
        candidate, self._last_step = self._snapshot(), self.num_timesteps
        if (
            candidate.fingerprint == self._last_tested
        ):  # no update since: a retry would only spend δ
            return False
        self._last_tested, relative = candidate.fingerprint, self._gate.method.relative
        decision = self.deployment.propose(
            candidate, self.episodes, blend=relative, run_candidate=not relative
        )
        if decision:
            decision.policy.save(self.save_path / "certified_policy.zip")
        self.logger.record("gate/passed", int(decision.passed))
        self.logger.record("gate/lower_bound", decision.bound.lower)
        self.logger.record("gate/delta_spent", decision.delta_spent)
        if self.verbose:
            print(f"[{self.num_timesteps:,} steps] {decision}")
        return True
