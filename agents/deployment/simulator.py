"""A deployment's env, under the wrappers of whichever policy plays in it."""

import copy
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from safe_rl import _random
from safe_rl.data.collect.pairs import Remember, pass_on
from safe_rl.data.collect.rollout import draw, measured
from safe_rl.data.collect.source import Source
from safe_rl.data.episodes import Episodes
from safe_rl.data.returns import ReturnSpec
from safe_rl.env_checks import limits, recipes
from safe_rl.estimators.trace import Trace
from safe_rl.objectives.constraints import Constraint, MeanFloor, wanted
from safe_rl.policies import Policy

_FOR_PIVOTS = (30, 200)  # episodes


class Simulator:
    """The env may be None, and then only says so when it is asked for episodes.

    Args:
        probe: Whether to check that the env keeps no state from one episode to the next.

    Attributes:
        lock: Held while playing: one env serves one collection at a time.
    """

    def __init__(
        self,
        env: Any,
        running: Policy | None,
        n_envs: int | None,
        constraints: Sequence[Constraint],
        probe: bool = True,
    ) -> None:
        self._constraints = constraints
        self._probe = probe
        recipe = running and running.env_recipe
        self.env = recipe["id"] if env is None and recipe else env
        self._n_envs, self.lock = n_envs, threading.RLock()
        self._sources: dict[str, Source] = {}

    def source(self, policy: Policy) -> Source:
        """The env as that policy needs it."""
        if self.env is None:
            raise ValueError("this deployment has no env; give it one, or pass data=")
        key = repr([policy.env_recipe, policy.memory > 1, policy._lacks_statistics])
        if key not in self._sources:
            source = Source(self.env, policy, self._n_envs, probe=self._probe)
            source.wanted = wanted(self._constraints, source.observation_space)
            self._sources[key] = source
        source = self._sources[key]
        policy.check_spaces(source.observation_space, source.action_space)
        return source

    def play(
        self,
        policy: Policy,
        episodes: int,
        seed: int,
        spec: ReturnSpec,
        n_jobs: int | None,
        *,
        if_given_up: Remember | None = None,
    ) -> Episodes:
        """Collect episodes, under a range that has been measured.

        Args:
            if_given_up: If the env raises, this hears of the returns that had been seen by then.
        """

        def salvage(finished: Episodes) -> None:
            if if_given_up is not None:
                pass_on(if_given_up, finished.returns, spec)

        with self.lock:
            source = self.source(policy)
            return draw(source, policy, episodes, seed, spec, n_jobs, on_failure=salvage)

    def measured(
        self, policy: Policy, episodes: int, seed: int, spec: ReturnSpec, n_jobs: int | None
    ) -> ReturnSpec:
        """The spec for so many episodes, with an automatic range set by others of that policy."""
        if spec.seen != (0, 0):
            return spec
        with self.lock:
            return measured(self.source(policy), policy, episodes, seed, spec, n_jobs)

    def pivots(
        self,
        policy: Policy,
        episodes: int,
        seed: int,
        spec: ReturnSpec,
        n_jobs: int | None,
        *,
        remember: Remember | None = None,
    ) -> list[float | None]:
        """Return, for each constraint, any pivot that a few episodes of their own choose.

        Args:
            remember: Hears of those episodes' returns, if the range is a measured one.
        """
        quantities = [MeanFloor(constraint).quantity(spec) for constraint in self._constraints]
        if self.env is not None and any(each.outcome.needs_tuning for each in quantities):
            size = int(np.clip(episodes // 5, *_FOR_PIVOTS))
            own_seed = _random.derive(seed, "pivots")
            pilot = self.play(policy, size, own_seed, spec, n_jobs, if_given_up=remember)
            if remember is not None:
                pass_on(remember, pilot.returns, spec)
            quantities = [each.tuned(Trace(pilot, 0 * pilot.log_probs)) for each in quantities]
        return [getattr(each.outcome, "pivot", None) for each in quantities]

    def admit(self, candidate: Policy, incumbent: Policy) -> Policy:
        """The candidate, if it can take the incumbent's place in the very same env."""
        candidate.check_spaces(incumbent.observation_space, incumbent.action_space)
        if candidate.env_recipe and incumbent.env_recipe not in (None, candidate.env_recipe):
            raise ValueError(
                "the two runs differ in their env, its arguments or its wrappers; "
                "compare policies that were trained on the same one, or use run_candidate=True"
            )
        if self.env is not None and (lacking := self.source(incumbent).lacks(candidate.env_recipe)):
            raise ValueError(
                f"the candidate runs under {', '.join(lacking)}, and the deployment's env does "
                "not, so a test here would not be of what runs; give the env those wrappers"
            )
        if incumbent.env_recipe and not candidate.env_recipe:  # it is tested in that env
            candidate = copy.copy(candidate)
            vars(candidate)["env_recipe"] = incumbent.env_recipe
        return candidate

    def admit_apart(self, candidate: Policy, incumbent: Policy) -> tuple[Policy, tuple[str, ...]]:
        """The candidate, if it earns the same rewards under its own wrappers; and what to state."""
        new, old = candidate.env_recipe, incumbent.env_recipe
        if new is None or new == old:
            return self.admit(candidate, incumbent), ()
        # From a run's own id, the candidate gets that run's arguments, and a lone model none.
        made = old or ({"id": self.env, "kwargs": {}} if self.env == new["id"] else new)
        if (made["id"], made["kwargs"]) != (new["id"], new["kwargs"]):
            raise ValueError(
                "the two differ in their env or its arguments; compare policies for the same one"
            )
        added, dropped = self.source(incumbent).extra(new), self.source(candidate).extra(old)
        for entry in added + dropped:
            if not limits.keeps_returns(recipes.wrapper_class(entry[0])):
                raise ValueError(
                    f"only one of the two runs under {recipes.describe(entry)}, which may change "
                    "rewards or endings, so returns cannot be compared; give both that wrapper"
                )
        changes = [f"add {recipes.describe(e)}" for e in added]
        changes += [f"drop {recipes.describe(e)}" for e in dropped]
        note = f"The candidate ran under its own wrappers. To serve it, {' and '.join(changes)}."
        return candidate, (note,) if changes else ()
