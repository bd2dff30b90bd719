"""Stepping a VecEnv in which each env, or *lane*, is played by the learner or a frozen policy."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from safe_rl import _trees
from safe_rl.agents.learning.budgeted import weights
from safe_rl.agents.learning.budgeted.accounts import MOST_STEPS, Charges, Result, Score
from safe_rl.agents.learning.budgeted.ledger import Episode
from safe_rl.policies import Policy


class Dealer(Protocol):
    """A `Dealer` decides who plays each episode, and is told how it ended."""

    @property
    def charges(self) -> Charges:
        """How the constraints change the learner's reward."""

    def begin(self) -> tuple[Episode, Score]:
        """Enter the next episode, and return it with its empty score."""

    def count(self, steps: int) -> None:
        """Count steps that have been taken in the env."""

    def finish(self, episode: Episode, result: Result) -> None:
        """Enter what an episode earned."""


class SharedLanes:
    """The episodes that are running in a VecEnv.

    Attributes:
        episodes: Each lane's episode, or None between its end and the start of the next.
        actions: The actions of the last step, as the env received them.
        learner_acted: For each lane, whether the last step's action was the learner's.
    """

    def __init__(self, env: VecEnv, dealer: Dealer, rng: np.random.Generator) -> None:
        self.episodes: list[Episode | None] = [None] * env.num_envs
        self.actions = np.empty(0)
        self.learner_acted = np.zeros(env.num_envs, dtype=bool)
        self._env = env
        self._dealer = dealer
        self._rng = rng
        # `replacing` hides these three from the learner, so they are looked up before it does.
        self._reset = env.reset
        self._step_async = env.step_async
        self._step_wait = env.step_wait
        self._scores: dict[int, Score] = {}
        self._turns = [0] * env.num_envs
        self._observations: Any = None
        self._memories: dict[int, Any] = {}

    @property
    def observations(self) -> VecEnvObs:
        """The observations that the next actions answer."""
        return self._observations

    @property
    def learner_plays(self) -> bool:
        """Whether the learner has an episode in any lane."""
        return any(episode is not None and episode.policy is None for episode in self.episodes)

    def reset(self) -> None:
        """Reset the env."""
        self._observations = self._reset()

    def deal(self) -> None:
        """Begin an episode in each lane that has none."""
        for lane, running in enumerate(self.episodes):
            if running is None:
                episode, self._scores[lane] = self._dealer.begin()
                episode.turn = self._turns[lane]
                self._turns[lane] += 1
                self.episodes[lane] = episode

    def results_so_far(self) -> dict[Episode, Result]:
        """Return what each running episode has earned."""
        return {
            episode: self._scores[lane].result()
            for lane, episode in enumerate(self.episodes)
            if episode is not None
        }

    def step(self, learner_actions: np.ndarray | None = None) -> VecEnvStepReturn:
        """Step every lane, and return the result with the rewards that the learner should see.

        Args:
            learner_actions: An action for each lane. It is needed if the learner plays in any.
        """
        episodes = [episode for episode in self.episodes if episode is not None]
        self.learner_acted = np.array([episode.policy is None for episode in episodes])
        self.actions = self._actions(episodes, learner_actions)
        for episode in episodes:  # counted first, so that a step which raises is not forgotten
            episode.steps += 1
        self._dealer.count(len(episodes))
        self._step_async(self.actions)
        observations, rewards, dones, infos = self._step_wait()
        self._observations = observations

        charges = self._dealer.charges
        earned = rewards.tolist()
        if not math.isfinite(sum(earned)):
            raise ValueError(f"the env gave the rewards {earned}; a reward must be a finite number")
        bonuses = [
            self._scores[lane].add(reward, infos[lane], charges)
            for lane, reward in enumerate(earned)
        ]
        for lane, episode in enumerate(episodes):
            if dones[lane]:
                self._finish(lane, episode, infos[lane])
            elif episode.steps > MOST_STEPS and episode.steps > self._scores[lane].horizon:
                raise ValueError(
                    f"an episode has not ended after {episode.steps - 1:,} steps; make the env "
                    "truncate its episodes, or wrap it in gymnasium.wrappers.TimeLimit"
                )
        if any(bonuses):
            rewards = rewards + np.array(bonuses, dtype=np.float32)
        return observations, rewards, dones, infos

    def _finish(self, lane: int, episode: Episode, info: dict[str, Any]) -> None:
        self._scores[lane].check_limits()
        result = self._scores[lane].result()
        if episode.policy is not None:
            info.pop("episode", None)  # Monitor's figures, which SB3 would log as the learner's
        self.episodes[lane] = None
        self._dealer.finish(episode, result)

    def _actions(self, episodes: list[Episode], learner_actions: np.ndarray | None) -> np.ndarray:
        """Return the learner's actions in its lanes, and each frozen policy's in its own."""
        if learner_actions is not None and not np.isfinite(learner_actions).all():
            raise weights.diverged("actions")
        policies = {id(each.policy): each.policy for each in episodes if each.policy is not None}
        self._memories = {key: self._memories.get(key) for key in policies}
        if not policies:
            assert learner_actions is not None
            return learner_actions
        space = self._env.action_space
        actions = np.zeros((len(episodes), *(space.shape or ())), dtype=space.dtype)
        if learner_actions is not None:
            actions[:] = np.reshape(learner_actions, actions.shape)
        for policy in policies.values():
            lanes = [episode.policy is policy for episode in episodes]
            actions[lanes] = self._predict(policy, episodes)[lanes]
        return actions

    def _predict(self, policy: Policy, episodes: list[Episode]) -> np.ndarray:
        """Return a policy's action in every lane, so that its memory keeps one row for each."""
        masks = np.stack(self._env.env_method("action_masks")) if policy.needs_masks else None
        actions, self._memories[id(policy)] = policy.predict(
            _trees.map(np.array, self._observations),  # a VecEnv may write into its own again
            state=self._memories[id(policy)],
            episode_start=np.array([episode.steps == 0 for episode in episodes]),
            action_masks=masks,
            rng=self._rng,
        )
        return actions


@contextmanager
def replacing(env: VecEnv, **methods: Any) -> Iterator[None]:
    """For a while, replace methods of one VecEnv object.

    A further wrapper would do the same, but SB3's callbacks require the training env and the
    evaluation env to have the same wrappers.
    """
    own = {name: vars(env)[name] for name in methods if name in vars(env)}
    vars(env).update(methods)
    try:
        yield
    finally:
        for name in methods:
            del vars(env)[name]
        vars(env).update(own)
