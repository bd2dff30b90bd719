"""An agent's progress bar, its printed decisions, and SB3's logger and callbacks."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

from tqdm.auto import tqdm

from safe_rl import _console
from safe_rl.agents.learning import evaluators
from safe_rl.agents.learning.iteration import Iteration
from safe_rl.agents.learning.lanes import Lanes
from safe_rl.agents.learning.recent_episodes import RecentEpisodes
from safe_rl.data.collect import rollout
from safe_rl.data.collect.source import Source
from safe_rl.data.episodes import Episodes
from safe_rl.data.returns import ReturnSpec
from safe_rl.gate import Decision
from safe_rl.policies import Policy

if TYPE_CHECKING:
    from safe_rl.agents.learning.training_env import TrainingEnv


class Monitor:
    """A `Monitor` reports an agent's iterations. It imports SB3 only if that is asked for.

    To callbacks, an iteration is one of SB3's rollouts. They hear of its steps only once it is
    over, so that they cannot cut a test short or change the env in the middle of one.

    Attributes:
        untold: While callbacks are told of steps, how many they have yet to hear of; else 0.
        listeners: Functions called with no arguments after each iteration.
        learner: The figures of the search's last call, under SB3's keys.
        recent: The latest episodes' returns, lengths and successes.
    """

    def __init__(self, agent: Any) -> None:
        self.untold = 0
        self.listeners: list[Callable[[], None]] = []
        self.learner: dict[str, float] = {}
        self.recent = RecentEpisodes()
        self._agent = agent
        self._logger: Any = None
        self._user_chose_logger = False
        self._tensorboard_run: tuple[Any, str] | None = None  # its folder and its name
        self._figures: dict[str, float] = {}
        self._training_env: TrainingEnv | None = None
        self._lanes: Lanes | None = None

        # These concern the call of `learn` that is under way, and `watch` sets them.
        self._callback: Any = None
        self._in_rollout = False
        self._bar: Any = None
        self._bar_counts_episodes = False
        self._start_time = 0.0
        self._start_timesteps = 0

    def use(self, logger: Any) -> None:
        """Write to this SB3 logger from now on, whatever `tensorboard_log` says."""
        self._logger = logger
        self._user_chose_logger = True

    @property
    def logger(self) -> Any:
        """The SB3 logger; a silent one unless TensorBoard or another was asked for."""
        if self._logger is None:
            from stable_baselines3.common.logger import Logger

            self._logger = Logger(None, [])
        return self._logger

    def training_env(self, source: Source) -> Any:
        """Return the source's env as an SB3 VecEnv, whose changes reach the copies that play."""
        if self._training_env is None or self._training_env.source is not source:
            from safe_rl.agents.learning.training_env import TrainingEnv

            self._training_env = TrainingEnv(source)
            self._lanes = None
        return self._training_env.vec_env

    @contextmanager
    def watch(
        self,
        callback: Any,
        *,
        total_episodes: int | None,
        total_timesteps: int | None,
        name: str,
        new_run: bool,
        progress_bar: bool,
    ) -> Iterator[None]:
        """Open and close the logger, the callbacks and the progress bar around a call of `learn`.

        Args:
            callback: What the user passed to `learn`, as are the two totals and `progress_bar`.
            name: The name of the TensorBoard run.
            new_run: Whether to start a new TensorBoard run, and not go on with the last.
        """
        self._open_tensorboard(name, new_run=new_run)
        self._start_callbacks(callback, total_timesteps, name)
        self._start_time = time.monotonic()
        self._start_timesteps = self._agent.num_timesteps
        self._bar_counts_episodes = total_episodes is not None
        if self._bar_counts_episodes:
            self._bar = tqdm(total=total_episodes, unit="episode", disable=not progress_bar)
        else:
            self._bar = tqdm(total=total_timesteps, unit="step", disable=not progress_bar)
        with self._bar:
            yield
        if self._callback is not None:
            self._end_rollout()  # for episodes that were too few to fill an iteration
            self._callback.on_training_end()
        if self._logger is not None and self._logger.name_to_value:
            self._logger.dump(self._agent.num_timesteps)

    def observing(self, *, name: str) -> AbstractContextManager[None]:
        """Open and close the logger around a call of `observe`, which goes on with the last run."""
        return self.watch(
            None,
            total_episodes=None,
            total_timesteps=None,
            name=name,
            new_run=False,
            progress_bar=False,
        )

    def _open_tensorboard(self, name: str, *, new_run: bool) -> None:
        folder = self._agent.tensorboard_log
        is_open = self._tensorboard_run == (folder, name)
        if folder is None or self._user_chose_logger or (is_open and not new_run):
            return
        from stable_baselines3.common.utils import configure_logger

        try:
            self._logger = configure_logger(
                verbose=0,
                tensorboard_log=str(folder),
                tb_log_name=name,
                reset_num_timesteps=new_run,
            )
        except ImportError as error:
            raise ValueError(
                "tensorboard_log needs TensorBoard; run pip install tensorboard"
            ) from error
        self._tensorboard_run = (folder, name)

    def _start_callbacks(self, callback: Any, total_timesteps: int | None, name: str) -> None:
        self._in_rollout = False
        if callback is None:
            self._callback = None
            self._lanes = None
            return
        self._callback = _as_callback(callback)
        env = self._agent.get_env()  # from here on, changes to the env are noticed
        self._callback.init_callback(self._agent)
        evaluators.give_masks(self._callback)
        more_steps = math.inf if total_timesteps is None else total_timesteps
        variables = {
            "self": self._agent,
            "env": env,
            "callback": self._callback,
            "total_timesteps": self._agent.num_timesteps + more_steps,  # SB3 counts earlier calls
            "tb_log_name": name,
        }
        self._callback.on_training_start(variables, {})

    def start_iteration(self, source: Source) -> bool:
        """Announce that episodes will be drawn, and return whether the env has been changed."""
        if self._callback is not None and not self._in_rollout:
            self._in_rollout = True
            self._callback.on_rollout_start()
        training_env = self._training_env
        return training_env is not None and training_env.source is source and training_env.changed()

    @contextmanager
    def playing(self) -> Iterator[None]:
        """Mark a block that runs episodes, so that what those move is not taken for a change."""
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
                successes=self.recent.successes,
            )
        self.recent.add(fresh)
        if self._callback is not None:
            num_envs = self.training_env(source).num_envs
            self._lanes = self._lanes or Lanes(num_envs)
            self._lanes.add(fresh, infos[0])
        return fresh

    def report(self, fresh: Episodes, log_interval: int | None) -> bool:
        """Announce the iteration that has just ended. Return False if a callback wants to stop."""
        history = self._agent.history
        record = history[-1]
        for listener in self.listeners:
            listener()
        self._bar.update(len(fresh) if self._bar_counts_episodes else len(fresh.rewards))
        if self._agent.verbose:
            with tqdm.external_write_mode():
                _console.show(record)

        seconds = max(time.monotonic() - self._start_time, 1e-9)
        self._figures = self.learner | _iteration_figures(record, fresh) | self.recent.figures()
        self._figures["time/iterations"] = len(history)
        self._figures["time/fps"] = int((record.timesteps - self._start_timesteps) / seconds)
        self._figures["time/time_elapsed"] = int(seconds)
        should_go_on = self._callback is None or self._end_rollout()
        if self._logger is not None and log_interval and len(history) % log_interval == 0:
            self.dump()
        return should_go_on

    def dump(self) -> None:
        """Write the figures of the last iteration to the logger, with whatever else it holds."""
        for key, value in self._figures.items():
            self.logger.record(key, value)
        self.logger.record("time/total_timesteps", self._agent.num_timesteps)
        self.logger.dump(self._agent.num_timesteps)

    def _end_rollout(self) -> bool:
        """Call back once for each step of all the envs, as SB3 does. Return False to stop."""
        if not self._in_rollout:
            return True
        self._in_rollout = False
        lanes = self._lanes
        self._lanes = None  # steps that are left over from a stop or an error are never told
        if lanes is not None and not self._call_on_steps(lanes):
            return False
        self._lanes = lanes
        self._callback.on_rollout_end()
        return True

    def _call_on_steps(self, lanes: Lanes) -> bool:
        """Call `on_step` while every lane has a step. Return False if a callback says to stop."""
        import torch

        calls = lanes.ready
        try:
            for call in range(calls):
                variables = lanes.step()
                variables["log_probs"] = torch.from_numpy(variables["log_probs"])
                variables["n_steps"] = call
                variables["n_rollout_steps"] = calls
                self.untold = lanes.waiting
                self._callback.update_locals(variables)
                if not self._callback.on_step():
                    return False
        finally:
            self.untold = 0
        return True


def _iteration_figures(record: Iteration, fresh: Episodes) -> dict[str, float]:
    """Return the logger's figures for an iteration and its episodes."""
    decision = record.decision
    figures = {
        "rollout/ep_rew_mean": record.mean_return,
        "rollout/ep_len_mean": float(fresh.lengths.mean()),
        "time/episodes": record.episodes,
        "gate/floor": decision.threshold,
        "gate/episodes": len(fresh),
        "gate/tested": int(decision.tested),
        "gate/passed": int(is_certified(decision)),
        "gate/went_back": int(record.went_back),
        "gate/delta_spent": decision.delta_spent,
    }
    if decision.tested:
        figures["gate/lower_bound"] = decision.bound.lower
        figures["gate/effective_sample_size"] = decision.bound.effective_sample_size
        figures |= constraint_figures(decision)
    return figures


def is_certified(decision: Decision) -> bool:
    """Return whether a decision is a pass of a floor that a policy could have missed."""
    return decision.passed and not decision.certifies_nothing


def constraint_figures(decision: Decision) -> dict[str, float]:
    """Return the logger's figures for each constraint after the return's, numbered from 1."""
    figures = {}
    for number, check in enumerate(decision.checks[1:], start=1):
        figures[f"gate/constraint_{number}_bound"] = check.value
        figures[f"gate/constraint_{number}_limit"] = check.limit
        figures[f"gate/constraint_{number}_met"] = int(check.passed)
    return figures


def _as_callback(callback: Any) -> Any:
    """Return one SB3 callback for a callback, a list of them or a function."""
    from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback

    if isinstance(callback, list):
        return CallbackList(callback)
    return callback if isinstance(callback, BaseCallback) else ConvertCallback(callback)
