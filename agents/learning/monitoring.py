"""An agent's progress bar, its printed decisions, and SB3's logger and callbacks."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tqdm.auto import tqdm

from safe_rl import _console
from safe_rl.agents.learning import evaluators
from safe_rl.agents.learning.lanes import Lanes
from safe_rl.data.collect import rollout
from safe_rl.data.collect.source import Source
from safe_rl.data.episodes import Episodes
from safe_rl.data.returns import ReturnSpec
from safe_rl.gate import Decision
from safe_rl.policies import Policy

if TYPE_CHECKING:
    from safe_rl.agents.learning.training_env import TrainingEnv


class Monitor:
    """Tells the outside about an agent's iterations. SB3 is imported only if it is asked for.

    To callbacks, an iteration is one of SB3's rollouts. They hear of its steps only once it is
    over, so that they cannot cut a test short or change the env in the middle of one.

    Attributes:
        untold: While callbacks are told of steps, how many they have yet to hear of; else 0.
        listeners: Functions called with no arguments after each iteration.
        learner: The figures of the search's last call, under SB3's keys.
    """

    def __init__(self, agent: Any) -> None:
        self._agent = agent
        self.untold = 0
        self._training_env: TrainingEnv | None = None
        self._lanes: Lanes | None = None
        self._in_rollout = False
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

    def training_env(self, source: Source) -> Any:
        """The source's env as an SB3 VecEnv. Changes made through it reach the copies that play."""
        if self._training_env is None or self._training_env.source is not source:
            from safe_rl.agents.learning.training_env import TrainingEnv

            self._training_env = TrainingEnv(source)
            self._lanes = None
        return self._training_env.vec_env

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
        self._in_rollout = False
        if self._callback is None:
            self._lanes = None
        else:
            env = self._agent.get_env()  # from here on, changes to it are noticed
            self._callback.init_callback(self._agent)
            evaluators.give_masks(self._callback)
            # As in SB3, the total includes the steps of earlier calls.
            steps = math.inf if limits[1] is None else self._agent.num_timesteps + limits[1]
            names = {
                "self": self._agent,
                "env": env,
                "callback": self._callback,
                "total_timesteps": steps,
                "tb_log_name": name,
            }
            self._callback.on_training_start(names, {})
        self._began = time.monotonic(), self._agent.num_timesteps
        self._by_episodes = limits[0] is not None
        total, unit = (limits[0], "episode") if self._by_episodes else (limits[1], "step")
        with tqdm(total=total, unit=unit, disable=not progress_bar) as self._bar:
            yield
        if self._callback is not None:
            self._end_rollout()  # episodes that were too few for an iteration
            self._callback.on_training_end()
        if self._logger is not None and self._logger.name_to_value:
            self._logger.dump(self._agent.num_timesteps)

    def start_iteration(self, source: Source) -> bool:
        """Announce that episodes will be drawn. Returns whether the env has been changed."""
        if self._callback is not None and not self._in_rollout:
            self._in_rollout = True
            self._callback.on_rollout_start()
        training_env = self._training_env
        return training_env is not None and training_env.source is source and training_env.changed()

    @contextmanager
    def playing(self) -> Iterator[None]:
        """Span episodes in the agent's env, so that what they move is not taken for a change."""
        if self._training_env is not None:
            self._training_env.before_play()
        yield
        # After an error the env may be in no state to be read. The next look then settles it.
        if self._training_env is not None:
            self._training_env.after_play()

    def draw(
        self,
        source: Source,
        policy: Policy,
        episodes: int,
        seed: int,
        spec: ReturnSpec,
        n_jobs: int | None,
        *,
        on_failure: Callable[[Episodes], None] | None = None,
    ) -> Episodes:
        """Draw episodes as `rollout.draw` does, and keep their steps for the callbacks."""
        infos: list[Any] = []
        with self.playing():
            fresh = rollout.draw(
                source,
                policy,
                episodes,
                seed,
                spec,
                n_jobs,
                on_failure=on_failure,
                on_infos=None if self._callback is None else infos.append,
            )
        if self._callback is not None:
            num_envs = self.training_env(source).num_envs
            self._lanes = self._lanes or Lanes(num_envs)
            self._lanes.add(fresh, infos[0])
        return fresh

    def report(self, fresh: Episodes, log_interval: int | None) -> bool:
        """Announce the iteration that just ended; False if a callback wants to stop."""
        history = self._agent.history
        record, decision = history[-1], history[-1].decision
        for listener in self.listeners:
            listener()
        self._bar.update(len(fresh) if self._by_episodes else len(fresh.rewards))
        if self._agent.verbose:
            with tqdm.external_write_mode():
                _console.show(record)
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
            "gate/passed": int(is_certified(decision)),
            "gate/went_back": int(record.went_back),
            "gate/delta_spent": decision.delta_spent,
        }
        if decision.tested:
            self._figures["gate/lower_bound"] = decision.bound.lower
            self._figures["gate/effective_sample_size"] = decision.bound.effective_sample_size
            self._figures |= of_checks(decision)
        go_on = self._callback is None or self._end_rollout()
        if self._logger is not None and log_interval and len(history) % log_interval == 0:
            self.dump()
        return go_on

    def dump(self) -> None:
        """Write the figures of the last iteration to the logger, with whatever else it holds."""
        for key, value in self._figures.items():
            self.logger.record(key, value)
        self.logger.record("time/total_timesteps", self._agent.num_timesteps)
        self.logger.dump(self._agent.num_timesteps)

    def _end_rollout(self) -> bool:
        """Call back once for each step of all the envs, as SB3 does; False if asked to stop."""
        if not self._in_rollout:
            return True
        self._in_rollout = False
        lanes = self._lanes
        self._lanes = None  # steps that are left over from a stop or an error are never told
        if lanes is not None and not self._tell(lanes):
            return False
        self._lanes = lanes
        self._callback.on_rollout_end()
        return True

    def _tell(self, lanes: Lanes) -> bool:
        import torch

        calls = lanes.ready
        try:
            for call in range(calls):
                names = lanes.step()
                names["log_probs"] = torch.from_numpy(names["log_probs"])
                self.untold = lanes.waiting
                self._callback.update_locals(names | {"n_steps": call, "n_rollout_steps": calls})
                if not self._callback.on_step():
                    return False
        finally:
            self.untold = 0
        return True


def is_certified(decision: Decision) -> bool:
    """Whether a decision is a pass of a floor that a policy could have missed."""
    return decision.passed and not decision.certifies_nothing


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
