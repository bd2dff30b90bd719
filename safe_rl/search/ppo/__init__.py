"""`search="sb3"`: SB3's PPO proposes, and the gate decides how far to step.

The learner never runs in the env. It learns from the episodes of certified policies, once they have
been tested. Importing this package does not import torch.
"""

import copy
from typing import Any

import numpy as np
from gymnasium import spaces

from safe_rl import _parallel
from safe_rl.data.episodes import Episodes
from safe_rl.policies.base import Policy
from safe_rl.policies.masks import Masked
from safe_rl.search.base import Search
from safe_rl.search.goal import Proposal, TestForecast
from safe_rl.search.ppo import multipliers, settings

# The learner looks back on this many times the last policy's steps, within limits.
_BATCHES = 2
_WINDOW = (3000, 24_000)
# Where nearly all returns are the same: how many other episodes it keeps, within how many steps,
# and how much longer it waits between updates.
_RARE_KEPT, _LONGEST_WINDOW, _RARE_PATIENCE = 200, 100_000, 12


class PPOSearch(Search):
    """One update of PPO, and a ladder between the running weights and the learner's."""

    train_fraction, climbs, learns_after_testing = 0.35, True, True

    def __init__(self, options: dict[str, Any] | None = None, device: str = "auto") -> None:
        self.options: dict[str, Any] = options or {}
        self._device = device
        self._memory: dict[str, Any] | None = None
        self._remaining = 1.0
        self._models: list[Any] = []  # shared by its copies; a model holds nothing between updates

    def configured(self, options: dict[str, Any], device: str) -> "PPOSearch":
        return PPOSearch(settings.storable(options), settings.device(device))

    def resumed(self, memory: dict[str, Any] | None, remaining: float) -> "PPOSearch":
        search = copy.copy(self)
        search._memory, search._remaining = memory, remaining
        return search

    def new_policy(
        self, kind: Any, both: tuple[spaces.Space, spaces.Space], kwargs: dict[str, Any], seed: int
    ) -> Policy:
        from safe_rl.search.ppo import model

        return model.new_policy(kind, *both, kwargs, seed)

    def check(self, policy: Policy) -> None:
        from safe_rl.search.ppo import model

        if not self._models:
            self._models.append(
                model.learner_for(model.learnable(policy), self.options, self._device)
            )

    def start_for(self, policy: Policy, log: Episodes) -> Policy:
        return policy if log.masks is None else self.with_masks(policy)

    def with_masks(self, policy: Policy) -> Policy:
        """The network that this search trains in place of `policy`, where actions have masks."""
        from safe_rl.search.ppo import model

        if isinstance(policy, Masked):
            policy = policy.original
        return model.learnable(policy).with_masks()

    def window(self, train: Episodes) -> int:
        """Old steps mislead it, so they are kept only while nearly all returns are the same."""
        latest = train.lengths[train.behaviors == train.behaviors[-1]].sum()
        steps = np.clip(_BATCHES * latest, *_WINDOW)
        if (rare := _rare(train)) is not None:
            first = rare[-_RARE_KEPT] if len(rare) >= _RARE_KEPT else 0
            steps = np.clip(len(train.rewards) - train.offsets[first], steps, _LONGEST_WINDOW)
        return int(steps)

    def least_steps(self, train: Episodes) -> int:
        """Many updates on the same few rewarded episodes would end all exploring."""
        steps = (settings.DEFAULTS | self.options)["n_steps"]
        return steps if _rare(train) is None else _RARE_PATIENCE * steps

    @_parallel.one_thread()
    def propose(
        self, policy: Policy, train: Episodes, goal: TestForecast, seed: int, n_jobs: int | None
    ) -> Proposal:
        from safe_rl.search.ppo import model, steps, update

        start, search = model.learnable(policy), self if self._models else PPOSearch(self.options)
        search.check(start)
        for restraint in multipliers.RESTRAINTS[: None if goal.recovering else 1]:
            sums = (self._memory or {}).get("sums")
            lessons, weights, sums = multipliers.shaped(train, goal, sums, restraint)
            how = (self._memory, self._remaining, seed)
            if (done := update.update(search._models[0], start, lessons, *how)) is None:
                why = "the learner diverged, and its update was dropped; lower its learning_rate"
                return Proposal([], False, self._memory, obstacle=why)
            rungs = steps.ladder(start, done, train, goal)
            if not (rungs and goal.recovering) or steps.keeps_floor(rungs[0], start, train, goal):
                break
        assert done is not None  # the loop has run
        why = "" if rungs else "the learner did not change the policy"
        figures = done.figures | {f"train/multiplier_{n}": x for n, x in enumerate(weights, 1)}
        return Proposal(rungs, bool(rungs), done.memory | {"sums": sums}, figures, why)


def _rare(train: Episodes) -> np.ndarray | None:
    """If most episodes have one and the same return, the others."""
    values, counts = np.unique(train.returns, return_counts=True)
    others = np.flatnonzero(train.returns != values[counts.argmax()])
    return others if len(others) < len(train) / 2 else None
