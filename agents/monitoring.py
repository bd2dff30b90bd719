"""An agent's progress bar, its printed decisions, and SB3's logger and callbacks."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm

from safe_rl.data.episodes import Episodes
from safe_rl.gate import Decision


class Monitor:
    """Tells the outside about an agent's iterations. SB3 is imported only if it is asked for.

    Attributes:
        untold: Steps of the last iteration that callbacks have not yet been called for.
        listeners: Functions called with no arguments after each iteration.
        learner: The figures of the search's last call, under SB3's keys.
    """

    def __init__(self, agent: Any) -> None:
        self._agent, self.untold = agent, 0
        self.listeners: list[Any] = []
        self._logger: Any = None
        self._callback: Any = None
        self._own_logger = True
        self._figures: dict[str, float] = {}
        self.learner: dict[str, float] = {}

    def use(self, logger: Any) -> None:
        """Keep this logger from now on."""
        self._logger, self._own_logger = logger, False

    @property
    def logger(self) -> Any:
        """The SB3 logger; a silent one unless TensorBoard or another was asked for."""
        if self._logger is None:
            from stable_baselines3.common.logger import Logger

            self._logger = Logger(None, [])
        return self._logger

    @contextmanager
    def watch(
        self, callback: Any, limits: tuple[Any, Any], name: str, new_run: bool, progress_bar: bool
    ) -> Iterator[None]:
        """Span one call of `learn`. `limits` are its episodes and its steps."""
        if self._own_logger and self._agent.tensorboard_log is not None:
            from stable_baselines3.common.utils import configure_logger

            try:
                self._logger = configure_logger(0, str(self._agent.tensorboard_log), name, new_run)
            except ImportError as error:
                raise ValueError("tensorboard_log needs it; run pip install tensorboard") from error
        self._callback = None if callback is None else _as_callback(callback)
        if self._callback is not None:
            self._callback.init_callback(self._agent)
            # As in SB3, the total includes the steps of earlier calls.
            steps = math.inf if limits[1] is None else self._agent.num_timesteps + limits[1]
            names = {"total_timesteps": steps, "tb_log_name": name, "self": self._agent}
            self._callback.on_training_start(names, {})
            self._callback.on_rollout_start()
        self._began = time.monotonic(), self._agent.num_timesteps
        self._by_episodes = limits[0] is not None
        total, unit = (limits[0], "episode") if self._by_episodes else (limits[1], "step")
        with tqdm(total=total, unit=unit, disable=not progress_bar) as self._bar:
            yield
        if self._callback is not None:
            self._callback.on_training_end()
        if self._logger is not None and self._logger.name_to_value:
            self._logger.dump(self._agent.num_timesteps)

    def report(self, fresh: Episodes, log_interval: int | None) -> bool:
        """Announce the iteration that just ended; False if a callback wants to stop."""
        history = self._agent.history
        record, decision = history[-1], history[-1].decision
        for listener in self.listeners:
            listener()
        self._bar.update(len(fresh) if self._by_episodes else len(fresh.rewards))
        if self._agent.verbose:
            tqdm.write(f"[{record.episodes:,} episodes, mean {record.mean_return:.4g}] {decision}")
        seconds = max(time.monotonic() - self._began[0], 1e-9)
        self._figures = self.learner | {
            "rollout/ep_rew_mean": record.mean_return,
            "rollout/ep_len_mean": float(fresh.lengths.mean()),
            "time/episodes": record.episodes,
            "time/iterations": len(history),
            "time/fps": int((record.timesteps - self._began[1]) / seconds),
            "time/time_elapsed": int(seconds),
            "gate/floor": decision.threshold,
            "gate/episodes": len(fresh),
            "gate/tested": int(decision.tested),
            "gate/passed": int(decision.passed),
            "gate/delta_spent": decision.delta_spent,
        }
        if decision.tested:
            self._figures["gate/lower_bound"] = decision.bound.lower
            self._figures["gate/effective_sample_size"] = decision.bound.effective_sample_size
            self._figures |= of_checks(decision)
        go_on = self._callback is None or self._tick(fresh)
        if self._logger is not None and log_interval and len(history) % log_interval == 0:
            self.dump()
        return go_on

    def dump(self) -> None:
        """Write the figures of the last iteration to the logger, with whatever else it holds."""
        for key, value in self._figures.items():
            self.logger.record(key, value)
        self.logger.record("time/total_timesteps", self._agent.num_timesteps)
        self.logger.dump(self._agent.num_timesteps)

    def _tick(self, fresh: Episodes) -> bool:
        """Call back once for each step collected, so that frequencies count steps, as in SB3."""
        callback, self.untold = self._callback, len(fresh.rewards)
        try:
            callback.on_rollout_end()
            for reward, step in zip(fresh.rewards, range(1, self.untold + 1), strict=True):
                self.untold -= 1
                done = fresh.offsets[fresh.offsets.searchsorted(step)] == step
                callback.update_locals(
                    {"rewards": reward[None], "dones": done[None], "infos": [{}]}
                )
                if not callback.on_step():
                    return False
            callback.on_rollout_start()
        finally:
            self.untold = 0
        return True


def of_checks(decision: Decision) -> dict[str, float]:
    """Each further constraint's figures, under its number."""
    return {
        f"gate/constraint_{number}_{name}": value
        for number, check in enumerate(decision.checks[1:], 1)
        for name, value in (("bound", check.value), ("limit", check.limit), ("met", +check.passed))
    }


def _as_callback(callback: Any) -> Any:
    from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback

    if isinstance(callback, list):
        return CallbackList(callback)
    return callback if isinstance(callback, BaseCallback) else ConvertCallback(callback)
