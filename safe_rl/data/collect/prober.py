"""Deciding when a source's env must be probed for state that outlives a reset.

The probe itself is in `probing`.
"""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any, Protocol

import gymnasium as gym
import numpy as np

from safe_rl import _random
from safe_rl.data.collect.probing import StateProbe
from safe_rl.data.collect.replays import Replayer
from safe_rl.data.episodes import Episodes
from safe_rl.data.signals import InfoKeys
from safe_rl.env_checks import specimens
from safe_rl.policies.base import Policy

# These three values are choices between the cost of probing and what a probe can find.
_LONGEST_PLAY = 5000  # steps
# A later policy gets a probe of its own if, in this share of its steps, it takes an action that
# the probes so far have tried fewer than this many times.
_COMMON_SHARE = 0.2
_WELL_TRIED = 5

_ASSUMED = "The env is assumed to keep no state from one episode to the next: "
_SKIPPED = _ASSUMED + "probe=False skipped that check."
_OUT_OF_REACH = _ASSUMED + "it could not be probed, since no copy of it can leave its workers."


class ProbedSource(Protocol):
    """This is the part of `Source` that a `Prober` reads. Importing `Source` would be a circle."""

    env: Any
    probe: bool
    is_trusted: bool
    wanted: InfoKeys
    kept: list[gym.Env]

    @property
    def factory(self) -> Callable[[], gym.Env] | None: ...

    def new_copy(self) -> gym.Env: ...


class Prober:
    """A `Prober` probes one source's env when that is needed, and remembers what it has checked."""

    def __init__(self) -> None:
        self._has_passed = False
        self._is_out_of_reach = False
        self._times_tried: Counter[int] = Counter()  # of each discrete action, in all the probes

    def assumptions(self, source: ProbedSource) -> list[str]:
        """Return what results must state because the env was not probed, if it was not."""
        if not source.probe:
            return [_SKIPPED]
        return [_OUT_OF_REACH] if self._is_out_of_reach else []

    def check_once(self, source: ProbedSource, policy: Policy, horizon: int, seed: int) -> None:
        """Refuse an env with state that outlives a reset. One that has passed is not reprobed."""
        if source.probe and not self._has_passed and not source.is_trusted:
            self._check(source, policy, horizon, seed)
            self._has_passed = True

    def check_other_actions(
        self, source: ProbedSource, policy: Policy, episodes: Episodes, seed: int
    ) -> None:
        """Probe again if these episodes often take an action that the probes have hardly tried.

        Some state shows only under some actions. For example, an env may step through a list of
        customers whose values matter only to a policy that makes them an offer.
        """
        if not self._times_tried:
            return
        actions, counts = np.unique(episodes.actions, return_counts=True)
        common = actions[counts >= _COMMON_SHARE * counts.sum()].tolist()
        untried = [action for action in common if self._times_tried[action] < _WELL_TRIED]
        if untried:
            self._check(source, policy, episodes.spec.horizon, _random.derive(seed, "again"))
            # Even if that probe also missed these actions, they must not cause yet another.
            for action in untried:
                self._times_tried[action] = _WELL_TRIED

    def _check(self, source: ProbedSource, policy: Policy, horizon: int, seed: int) -> None:
        """Probe each kind of env that the source plays in."""
        if source.factory is not None:
            to_probe = [specimens.of_factory(source.new_copy)]
        else:
            to_probe = specimens.of_env(source.kept[0] if source.kept else source.env)
        replayer = Replayer(policy, min(horizon, _LONGEST_PLAY), source.wanted)
        try:
            for specimen in to_probe:
                probe = StateProbe(specimen, replayer, _random.derive(seed, "probe"))
                if not probe.run():
                    self._is_out_of_reach = True
                if isinstance(policy.action_space, gym.spaces.Discrete):
                    taken = itertools.chain.from_iterable(probe.actions)
                    self._times_tried.update(int(action) for action in taken)
        finally:
            replayer.generators.give_back()
