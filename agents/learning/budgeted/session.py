"""One call of `learn`: SB3's own loop, on an env whose episodes the referee hands out."""

from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from safe_rl import _trees
from safe_rl.agents.learning.budgeted import environments
from safe_rl.agents.learning.budgeted.buffers import KeepOwnSamples, StoreActionsTaken
from safe_rl.agents.learning.budgeted.lanes import SharedLanes, replacing
from safe_rl.agents.learning.budgeted.ledger import CERTIFIED
from safe_rl.agents.learning.budgeted.referee import Referee
from safe_rl.agents.learning.budgeted.weights import Learner


class _OutOfSteps(Exception):
    """Leaves SB3's loop between two steps, when the last one has been stored."""


class Session:
    """Runs the model's own `learn` for so many steps of the env, whoever takes them.

    An off-policy learner sees every step, and learns from the other policies' too. An on-policy one
    is kept waiting inside its call of `env.step` for as long as it plays in no lane.
    """

    def __init__(
        self,
        learner: Learner,
        referee: Referee,
        rng: np.random.Generator,
        after_step: Callable[[], None],
    ) -> None:
        model = learner.model
        self._learner = learner
        self._model = model
        self._referee = referee
        self._after_step = after_step
        self._env = environments.raw_env(model)
        self._lanes = SharedLanes(self._env, referee, rng)
        self._is_on_policy = isinstance(model, OnPolicyAlgorithm)
        self._own_samples = KeepOwnSamples(self._lanes, rng)
        self._rng = rng
        self._noise = ExitStack()
        self._has_begun = False
        self._actions: np.ndarray | None = None

    def run(self, total_timesteps: int, callback: MaybeCallback, **options: object) -> None:
        """Learn, and then play the episodes that are still running to their end."""
        users = _as_list(callback)
        environments.check_evaluated_elsewhere(users, self._env)
        own = self._own_samples if self._is_on_policy else StoreActionsTaken(self._lanes)
        callbacks = CallbackList([own, *users])
        assert self._model.env is not None
        self._model.set_env(self._model.env, force_reset=True)
        self._referee.open(total_timesteps, self._learner, hooks=self)
        guarded = replacing(
            self._env, reset=self._reset, step_async=self._step_async, step_wait=self._step_wait
        )
        try:
            with self._noise, guarded:
                self._noise.enter_context(environments.own_noise(self._env, self._rng))
                try:
                    self._model.learn(total_timesteps, callbacks, **options)  # type: ignore[arg-type]
                except _OutOfSteps:
                    callbacks.on_training_end()
                self._play_out()
                self._referee.close()
        except BaseException:
            self._referee.close_after_error(self._lanes.results_so_far())
            raise

    def before_trial(self) -> None:
        """Refuse an env that has been reseeding itself, before a test can rest on its episodes."""
        self._noise.close()
        self._noise.enter_context(environments.own_noise(self._env, self._rng))

    def after_restart(self) -> None:
        """Keep an on-policy learner from training on what its earlier weights did."""
        self._own_samples.forget_samples()

    @property
    def _is_out_of_steps(self) -> bool:
        """Whether to stop. As in SB3, a short call runs over to give its learner an update."""
        overrun = 0
        if (
            isinstance(self._model, OnPolicyAlgorithm)
            and not self._own_samples.has_filled_a_rollout
        ):
            overrun = self._model.n_steps * self._env.num_envs
        return self._referee.steps_left + overrun <= 0

    def _reset(self) -> VecEnvObs:
        if self._has_begun:
            raise ValueError(environments.SHARED_WITH_A_CALLBACK)
        self._has_begun = True
        self._lanes.reset()
        self._prepare_next_step()
        return self._lanes.observations

    def _step_async(self, actions: np.ndarray) -> None:
        if self._is_out_of_steps:
            raise _OutOfSteps
        self._actions = actions

    def _step_wait(self) -> VecEnvStepReturn:
        lanes = self._lanes
        observations, rewards, dones, infos = lanes.step(self._actions)
        self._after_step()
        learner_acted = lanes.learner_acted
        if self._prepare_next_step():
            # Every lane has moved on unseen. Those that had not just ended were not the learner's.
            for lane in np.flatnonzero(~dones):
                infos[lane]["terminal_observation"] = _trees.take(observations, lane)
            dones = np.ones_like(dones)
            lanes.learner_acted = learner_acted
        return lanes.observations, rewards, dones, infos

    def _prepare_next_step(self) -> bool:
        """Begin episodes, and play until the learner has a step to see. Return whether any were."""
        has_played = False
        while not self._is_out_of_steps:
            self._lanes.deal()
            if self._lanes.learner_plays or not self._is_on_policy:
                break
            self._step_unseen()
            has_played = True
        return has_played

    def _step_unseen(self) -> None:
        self._lanes.step()
        self._model.num_timesteps += self._env.num_envs  # schedules and logs follow all steps
        if self._actions is not None:  # before the learner's first step, SB3 has made no logger
            self._after_step()

    def _play_out(self) -> None:
        """Play the episodes that are running to their end, so that each has a true return.

        The learner has stopped, so the certified policy takes over the rest of its episodes.
        """
        self._referee.stop_dealing()
        lanes = self._lanes
        running = [each for each in lanes.episodes if each is not None]
        begun = [each for each in running if each.steps or each.actor != CERTIFIED]
        while any(each.outcomes is None for each in begun):
            lanes.deal()
            for episode in lanes.episodes:
                if episode is not None and episode.policy is None:
                    episode.policy = self._referee.certified.policy
            self._step_unseen()


def _as_list(callback: MaybeCallback) -> list[BaseCallback]:
    """Return SB3's `callback` argument as a list of callbacks."""
    given = callback if isinstance(callback, list) else [callback]
    return [
        each if isinstance(each, BaseCallback) else ConvertCallback(each)
        for each in given
        if each is not None
    ]
