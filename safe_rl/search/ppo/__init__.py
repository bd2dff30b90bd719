"""`search="sb3"`: SB3's PPO proposes a direction, and the gate decides how far to step along it.

The PPO model, called the learner, never runs in the env. It learns from the episodes of certified
policies, once those have been tested. Importing this package does not import torch, which is why
its methods import the modules that do.
"""

from typing import Any

import numpy as np
from gymnasium import Space

from safe_rl import _parallel
from safe_rl.data.episodes import Episodes
from safe_rl.policies.base import Policy, PolicyLike
from safe_rl.policies.coercion import is_sb3_model
from safe_rl.policies.masks import Masked
from safe_rl.policies.sb3 import from_sb3
from safe_rl.search.base import Search
from safe_rl.search.ppo import multipliers, settings
from safe_rl.search.proposal import Proposal
from safe_rl.search.upcoming import UpcomingTest

# The learner looks back on a multiple of the steps that the latest policy took, within limits.
# These are tuned choices: older steps lower the noise, but come from policies that are less alike.
_WINDOW_MULTIPLE = 2
_LEAST_WINDOW = 3000
_MOST_WINDOW = 24_000
# Where most episodes have one and the same return, only the others teach anything. These too are
# tuned choices: a longer window or wait learns more slowly, and is less apt to stop exploring.
_RARE_KEPT = 200  # how many of those other episodes the window reaches back for
_MOST_RARE_WINDOW = 100_000  # steps
_RARE_WAIT_MULTIPLE = 12  # of `n_steps`, between updates


class PPOSearch(Search):
    """A `PPOSearch` runs one update of PPO, and proposes steps towards the learner's weights."""

    train_fraction = 0.35  # the gradient search's
    agent_train_fraction = 0.0  # so that tests and the learner both get every episode
    proposes_only_gains = True
    learner_keys = settings.OPTIMISER_KEYS  # SB3 takes these among the policy's arguments
    default_n_envs = 32  # a network acts on this many copies of the env about as fast as on one
    first_iteration_size = (
        24  # a tuned choice: enough for a first floor, and cheap if they are long
    )
    paced_by_slack = True

    def __init__(
        self,
        options: dict[str, Any] | None = None,
        device: str = "auto",
        *,
        learner: Any = None,
        memory: dict[str, Any] | None = None,
        remaining: float = 1.0,
    ) -> None:
        self.options: dict[str, Any] = options or {}
        self._device = device
        # The PPO model, once `check` has built it. It holds nothing between updates, so the
        # searches that `resumed` makes can share it.
        self._learner = learner
        self._memory = memory
        self._remaining = remaining

    def configured(self, options: dict[str, Any], device: str) -> "PPOSearch":
        return PPOSearch(settings.storable(options), settings.device(device))

    def resumed(self, memory: dict[str, Any] | None, remaining: float) -> "PPOSearch":
        return PPOSearch(
            self.options, self._device, learner=self._learner, memory=memory, remaining=remaining
        )

    def new_policy(
        self,
        kind: Any,
        observation_space: Space,
        action_space: Space,
        kwargs: dict[str, Any],
        seed: int,
    ) -> Policy:
        from safe_rl.search.ppo import model

        return model.new_policy(kind, observation_space, action_space, kwargs, seed)

    def adopt(self, policy: PolicyLike) -> Policy:
        start = super().adopt(policy)
        if start.deterministic and is_sb3_model(policy):
            model: Any = policy  # PPO trains a model's own distribution, not its greedy actions
            return from_sb3(model, deterministic=False)
        return start

    def with_masks(self, policy: Policy) -> Policy:
        from safe_rl.search.ppo import model

        if isinstance(policy, Masked):
            policy = policy.original
        return model.learnable(policy).with_masks()

    def start_for(self, policy: Policy, log: Episodes) -> Policy:
        return policy if log.masks is None else self.with_masks(policy)

    def check(self, policy: Policy) -> None:
        if self._learner is None:
            self._learner = self._new_learner(policy)

    def learner(self, policy: Policy) -> Any:
        self.check(policy)
        return self._learner

    def _new_learner(self, policy: Policy) -> Any:
        from safe_rl.search.ppo import model

        return model.learner_for(model.learnable(policy), self.options, self._device)

    def window(self, train: Episodes) -> int:
        """Keep the window short, because old steps mislead PPO, unless rewards are rare."""
        latest_steps = train.lengths[train.behaviors == train.behaviors[-1]].sum()
        steps = np.clip(_WINDOW_MULTIPLE * latest_steps, _LEAST_WINDOW, _MOST_WINDOW)
        rare = _rare_episodes(train)
        if rare is not None:
            first = rare[-_RARE_KEPT] if len(rare) >= _RARE_KEPT else 0
            steps = np.clip(len(train.rewards) - train.offsets[first], steps, _MOST_RARE_WINDOW)
        return int(steps)

    def least_steps(self, train: Episodes) -> int:
        """Wait longer where rewards are rare: many updates on a few would end all exploring."""
        steps = (settings.DEFAULTS | self.options)["n_steps"]
        return steps if _rare_episodes(train) is None else _RARE_WAIT_MULTIPLE * steps

    @_parallel.one_thread()
    def propose(
        self, policy: Policy, train: Episodes, upcoming: UpcomingTest, seed: int, n_jobs: int | None
    ) -> Proposal:
        from safe_rl.search.ppo import model, steps, update

        start = model.learnable(policy)
        learner = self._learner or self._new_learner(start)
        integrals = (self._memory or {}).get("sums")
        # On the way into a limit, a large multiplier can cost so much return that the floor breaks.
        # The update is then tried again with a lower cap on the multipliers.
        caps = multipliers.CAPS if upcoming.may_lose_return else multipliers.CAPS[:1]
        for cap in caps:
            shaped = multipliers.shape_rewards(train, upcoming, integrals, cap)
            result = update.update(
                learner,
                start,
                shaped.episodes,
                memory=self._memory,
                remaining=self._remaining,
                seed=seed,
            )
            if result is None:
                why = "the learner diverged, and its update was dropped; lower its learning_rate"
                return Proposal([], promising=False, memory=self._memory, obstacle=why)
            rungs = steps.ladder(start, result, train, upcoming)
            if not rungs or not upcoming.may_lose_return:
                break
            if steps.keeps_floor(rungs[0], start, train, upcoming):
                break
        assert result is not None  # the loop has run
        figures = dict(result.figures)
        for number, multiplier in enumerate(shaped.multipliers, start=1):
            figures[f"train/multiplier_{number}"] = multiplier
        return Proposal(
            rungs,
            promising=bool(rungs),
            memory=result.memory | {"sums": shaped.integrals},
            figures=figures,
            obstacle="" if rungs else "the learner did not change the policy",
        )


def _rare_episodes(train: Episodes) -> np.ndarray | None:
    """If most episodes have one and the same return, return the places of the others."""
    values, counts = np.unique(train.returns, return_counts=True)
    others = np.flatnonzero(train.returns != values[counts.argmax()])
    return others if len(others) < len(train) / 2 else None
