"""A deployment's env, under the wrappers of whichever policy plays in it."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from safe_rl import _random
from safe_rl.data.collect.pairs import Remember, report_extreme_returns
from safe_rl.data.collect.rollout import draw, measured
from safe_rl.data.collect.source import Source
from safe_rl.data.episodes import Episodes
from safe_rl.data.returns import ReturnSpec, SpecLike, declared
from safe_rl.estimators.trace import Trace
from safe_rl.gate.mean_floor import MeanFloor
from safe_rl.objectives.constraints import Constraint, wanted
from safe_rl.policies import Policy

# A CVaR's pivot is chosen on a pilot of a fifth as many episodes as the test may run, within these
# limits. All three are choices. The bound is valid at any pivot, and a better one only tightens it.
_TEST_EPISODES_PER_PILOT_EPISODE = 5
_SMALLEST_PILOT = 30
_LARGEST_PILOT = 200


def is_unmeasured(spec: ReturnSpec) -> bool:
    """Return whether a spec comes from spec="auto", and no episodes have set its range yet."""
    return spec.seen == (0, 0)


class Simulator:
    """Plays a deployment's policies in its env.

    Args:
        env: Anything that `collect` takes. With None, the running policy's rl-zoo run names the
            env. If it has no such run, asking for episodes is an error.
        running: The policy that runs.
        constraints: The constraints beside the floor on the return. Their signals are collected.
        n_envs: As in `collect`.
        n_jobs: As in `collect`.
        probe: Whether to check that the env keeps no state from one episode to the next.

    Attributes:
        lock: Held while playing, since one env serves one collection at a time.
    """

    def __init__(
        self,
        env: Any,
        *,
        running: Policy,
        constraints: Sequence[Constraint],
        n_envs: int | None,
        n_jobs: int | None,
        probe: bool,
    ) -> None:
        if env is None and running.env_recipe:
            env = running.env_recipe["id"]
        self.env = env
        self.n_jobs = n_jobs
        self.lock = threading.RLock()
        self._constraints = constraints
        self._n_envs = n_envs
        self._probe = probe
        self._sources: dict[str, Source] = {}

    def source(self, policy: Policy) -> Source:
        """Return the env as a policy needs it. Policies with the same needs share one."""
        if self.env is None:
            raise ValueError("this deployment has no env; give it one, or pass data=")
        needs = repr([policy.env_recipe, policy.memory > 1, policy.traits.lacks_statistics])
        if needs not in self._sources:
            source = Source(self.env, policy, self._n_envs, probe=self._probe)
            source.wanted = wanted(self._constraints, source.observation_space)
            self._sources[needs] = source
        source = self._sources[needs]
        policy.check_spaces(source.observation_space, source.action_space)
        return source

    def resolve_spec(
        self, policy: Policy, spec: SpecLike | None, worst_return: float | None = None
    ) -> ReturnSpec | None:
        """Return what a `spec=` argument stands for. With no env, only a declared one is known."""
        if self.env is None:
            return declared(spec)
        return self.source(policy).spec(spec, worst_return)

    def play(
        self,
        policy: Policy,
        spec: ReturnSpec,
        *,
        episodes: int,
        seed: int,
        remember_on_failure: Remember | None = None,
    ) -> Episodes:
        """Collect episodes, under a spec whose range is declared or has been measured.

        Args:
            remember_on_failure: If the env raises, this is told of the returns seen by then.
        """

        def salvage(finished: Episodes) -> None:
            if remember_on_failure is not None:
                report_extreme_returns(remember_on_failure, finished.returns, spec)

        with self.lock:
            source = self.source(policy)
            return draw(source, policy, episodes, seed, spec, self.n_jobs, on_failure=salvage)

    def play_one(self, policy: Policy, spec: ReturnSpec, *, seed: int) -> Episodes:
        """Collect a single episode, in this process."""
        with self.lock:
            return draw(self.source(policy), policy, 1, seed, spec, n_jobs=None)

    def measure_range(
        self, policy: Policy, spec: ReturnSpec, *, episodes: int, seed: int
    ) -> ReturnSpec:
        """Return the spec for a test of so many episodes. A pilot sets any unmeasured range."""
        if not is_unmeasured(spec):
            return spec
        with self.lock:
            return measured(self.source(policy), policy, episodes, seed, spec, self.n_jobs)

    def choose_pivots(
        self, policy: Policy, spec: ReturnSpec, *, episodes: int, seed: int, remember: Remember
    ) -> list[float | None]:
        """Return for each constraint the pivot of a CVaR, chosen on a pilot, or else None.

        As in `SafetyGate.constraints`, the floor on the return comes first. It has no pivot.

        Args:
            episodes: How many episodes the test may run. The pilot's are not among them.
            remember: Is told of the pilot's returns, if the range is a measured one.
        """
        quantities = [MeanFloor(constraint).quantity(spec) for constraint in self._constraints]
        if self.env is not None and any(each.outcome.needs_tuning for each in quantities):
            size = episodes // _TEST_EPISODES_PER_PILOT_EPISODE
            pilot = self.play(
                policy,
                spec,
                episodes=int(np.clip(size, _SMALLEST_PILOT, _LARGEST_PILOT)),
                seed=_random.derive(seed, "pivots"),
                remember_on_failure=remember,
            )
            report_extreme_returns(remember, pilot.returns, spec)
            on_policy = Trace(pilot, 0 * pilot.log_probs)  # every importance weight is 1
            quantities = [each.tuned(on_policy) for each in quantities]
        return [None, *(getattr(each.outcome, "pivot", None) for each in quantities)]
