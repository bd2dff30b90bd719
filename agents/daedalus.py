"""Repeated safe policy improvement (thesis §5.5)."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from safe_rl import _archive, _checks, _random
from safe_rl import search as searches
from safe_rl._types import CustomObjects, EnvLike, Observation, PathLike, RngLike, VecEnv
from safe_rl.agents.monitoring import Monitor
from safe_rl.agents.progress import Iteration, Progress, Settings
from safe_rl.agents.start import starting_policy
from safe_rl.data.episodes import Episodes
from safe_rl.data.rollout import draw
from safe_rl.data.source import Source
from safe_rl.estimators.self_normalised import CWPDIS
from safe_rl.estimators.table import EstimatorLike
from safe_rl.estimators.trace import trace
from safe_rl.gate import Decision, SafetyGate
from safe_rl.outcomes import Return
from safe_rl.policies import Policy
from safe_rl.policies.base import PolicyLike
from safe_rl.policies.view import View
from safe_rl.returns import ReturnSpec
from safe_rl.search.goal import Goal

if TYPE_CHECKING:
    from stable_baselines3.common.logger import Logger
    from stable_baselines3.common.type_aliases import MaybeCallback

_KEPT = "The test set is kept between tests, as in the thesis, so the error rate may exceed δ."


class Daedalus:
    """Runs a policy, and replaces it only with one that the gate has passed.

    Test episodes pile up until the training episodes predict a pass. They are then tested once and
    become training episodes, so each iteration deploys a policy below `rho_minus` with probability
    at most δ.

    Args:
        policy: Where to start: a policy, an SB3 model, "baseline", "TabularPolicy", "LinearPolicy"
            or "MlpPolicy". It runs until something passes, and is not itself tested.
        env: Anything that `collect` takes.
        rho_minus: A return in the env's units, or "incumbent" for "no worse than what runs".
        delta: The chance that a test passes a policy that falls short.
        episodes_per_iteration: How many episodes to collect before each search.
        seed: One seed gives one result.
        spec: Needed unless `ReturnSpec.for_env` knows the env.
        search: As in `improve`. "cma-kfold" turns into "cma" after the first pass.
        estimator: As in `hcope`.
        bound: As in `hcope`.
        margin: As in `SafetyGate`.
        budget: As in `SafetyGate`.
        max_ratio: As in `hcope`.
        train_fraction: As in `improve`.
        keep_test_set: The thesis's rule: test at every iteration, and keep the test set after a
            failure. Decisions are then labelled approximate.
        max_train_steps: The most steps that a search is given. Within that, it gets the latest 10
            iterations' worth of episodes, or 500, or more after a long wait for a test.
        max_test_episodes: The most that wait for a test; 100 iterations' worth by default.
        policy_kwargs: For a policy given by name.
        n_envs: As in `collect`.
        n_jobs: As in `collect`.
        verbose: 1 prints a line for each decision.
        tensorboard_log: A folder for TensorBoard.

    Examples:
        >>> import safe_rl as srl
        >>> env = "SafeRL/SimpleGridworld-v0"
        >>> agent = srl.Daedalus("TabularPolicy", env, rho_minus=-9.12, seed=0)
        >>> round(srl.envs.exact_value(env, agent.learn(total_episodes=700).policy))
        -6
    """

    def __init__(
        self,
        policy: PolicyLike,
        env: EnvLike,
        rho_minus: float | str = "incumbent",
        delta: float = 0.05,
        *,
        episodes_per_iteration: int = 100,
        seed: int | None = None,
        spec: ReturnSpec | None = None,
        search: str = "gradient",
        estimator: EstimatorLike = "auto",
        bound: str = "gaffke",
        margin: float = 0.0,
        budget: str = "test",
        max_ratio: float | None = None,
        train_fraction: float | None = None,
        keep_test_set: bool = False,
        max_train_steps: int = 300_000,
        max_test_episodes: int | None = None,
        policy_kwargs: dict[str, object] | None = None,
        n_envs: int | None = None,
        n_jobs: int | None = None,
        verbose: int = 0,
        tensorboard_log: PathLike | None = None,
    ) -> None:
        usual = searches.named(search).train_fraction
        if max_test_episodes is not None:
            max_test_episodes = _checks.count("max_test_episodes", max_test_episodes, least=2)
        self.settings = Settings(
            _random.resolve(seed),
            _checks.count("episodes_per_iteration", episodes_per_iteration, least=5),
            search,
            _checks.fraction("train_fraction", usual if train_fraction is None else train_fraction),
            _checks.flag("keep_test_set", keep_test_set),
            _checks.count("max_train_steps", max_train_steps),
            n_envs,
            max_test_episodes,
        )
        options: dict[str, Any] = {"margin": margin, "budget": budget, "max_ratio": max_ratio}
        self._gate = SafetyGate(
            rho_minus, delta, estimator=estimator, bound=bound, seed=self.settings.seed, **options
        )
        start, source = starting_policy(policy, env, policy_kwargs or {}, n_envs)
        self.spec = source.spec(spec)
        self._gate.normalised_threshold(self.spec)
        self._progress = Progress(start, start)
        self._attach(source, n_jobs, verbose, tensorboard_log)

    def _attach(
        self, source: Source | None, n_jobs: int | None, verbose: int, tensorboard_log: Any
    ) -> None:
        self._source = source
        self._vec_env: Any = None
        self.n_jobs, self.verbose, self.tensorboard_log = n_jobs, verbose, tensorboard_log
        self.monitor = Monitor(self)
        self.observation_space = self.policy.observation_space
        self.action_space = self.policy.action_space
        if source is not None:
            self.policy.check_spaces(source.observation_space, source.action_space)

    @property
    def policy(self) -> Policy:
        """The policy that runs now."""
        return self._progress.policy

    @property
    def gate(self) -> SafetyGate:
        """The gate, with the δ that it has spent."""
        return self._gate

    @property
    def history(self) -> list[Iteration]:
        """A record for each iteration."""
        return list(self._progress.history)

    @property
    def num_episodes(self) -> int:
        """Episodes collected so far."""
        return sum(record.episodes for record in self._progress.history[-1:])

    @property
    def num_timesteps(self) -> int:
        """Steps collected so far, or as far as SB3's callbacks have been told of them."""
        total = sum(record.timesteps for record in self._progress.history[-1:])
        return total - self.monitor.untold

    def learn(
        self,
        total_timesteps: int | None = None,
        callback: "MaybeCallback" = None,
        log_interval: int = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        total_episodes: int | None = None,
    ) -> Self:
        """Collect that many more steps or episodes, whichever comes first.

        `total_timesteps` and callbacks stop it between iterations: a test's size is fixed
        beforehand. The counts always go on, because the δ spent does; `reset_num_timesteps` only
        starts a new TensorBoard run.

        Args:
            total_timesteps: How many more steps to collect.
            callback: SB3 callbacks. They are called once a step, after each iteration.
            log_interval: Iterations between records in the logger.
            tb_log_name: The TensorBoard run's name.
            reset_num_timesteps: Whether to start a new TensorBoard run.
            progress_bar: Whether to show one.
            total_episodes: How many more episodes to collect.
        """
        if total_timesteps is None and total_episodes is None:
            raise ValueError("pass total_episodes or total_timesteps")
        if self._source is None:
            raise ValueError("this agent has no env; load it with env=")
        steps, episodes = (
            np.inf if more is None else _checks.count(name, more, least=0) + done
            for name, more, done in (
                ("total_timesteps", total_timesteps, self.num_timesteps),
                ("total_episodes", total_episodes, self.num_episodes),
            )
        )
        limits = (total_episodes, total_timesteps)
        name = tb_log_name or type(self).__name__
        with self.monitor.watch(callback, limits, name, reset_num_timesteps, progress_bar):
            while self.num_timesteps < steps and self.num_episodes < episodes:
                size = min(self.settings.episodes_per_iteration, episodes - self.num_episodes)
                fresh = self._iterate(self._source, int(size))
                if not self.monitor.report(fresh, log_interval):
                    break
        return self

    def _iterate(self, source: Source, size: int) -> Episodes:
        """Lines 5 to 12 of Algorithm 5.7."""
        settings, now = self.settings, self._progress
        seed = _random.derive(settings.seed, "iteration", len(now.history))
        fresh = draw(source, now.policy, size, seed, self.spec, self.n_jobs)
        cut = max(min(int(np.ceil(settings.train_fraction * size)), size - 2), min(size, 2))
        now = now.with_training(fresh[:cut], settings).with_waiting(fresh[cut:], settings)
        with self._gate._budget.transaction():  # an interruption undoes the whole iteration
            decision, now = self._decide(now, _random.derive(seed, "search"))
            record = Iteration(
                self.num_episodes + size,
                self.num_timesteps + len(fresh.rewards),
                float(fresh.returns.mean()),
                now.policy,
                decision,
            )
            self._progress = dataclasses.replace(now, history=(*now.history, record))
        return fresh

    def _decide(self, now: Progress, seed: int) -> tuple[Decision, Progress]:
        gate, train, test = self._gate, now.train, now.test
        if train is None or test is None or min(len(train), len(test)) < 2:
            return gate.decline(self.spec, "there are too few episodes"), now
        waiting = (
            f"no candidate is predicted to pass on {len(test):,} test episodes; collecting more"
        )
        if not (self._keeps_tests or now.search_is_due):
            return gate.decline(self.spec, waiting), now
        changed, search = any(r.decision for r in now.history), searches.named(self.settings.search)
        search = (changed and search.after_a_pass) or search
        goal = Goal.of(gate, self.spec, test.behaviors)
        proposal = search.propose(now.policy, train, goal, seed, self.n_jobs)
        rungs = [dataclasses.replace(r, policy=now.marked(r.policy)) for r in proposal.rungs]
        if not search.climbs:  # line 10, asked before the test so that whatever passes is deployed
            judges = train + test if self._judges_on_tests else train
            new, old = (
                CWPDIS.samples(trace(policy, judges), Return(self.spec)).estimate
                for policy in (rungs[0].policy, now.policy)
            )
            if not new > old:
                why = "no candidate is estimated to beat the running policy"
                return gate.decline(self.spec, why, looked=self._judges_on_tests), now
        if not (self._keeps_tests or proposal.promising):
            return gate.decline(self.spec, waiting), now
        if self._keeps_tests:
            gate._budget.forget_episodes()
        decision = gate.examine(rungs, test, caveats=self._caveats(changed))[0]
        now = dataclasses.replace(now, waited=0)
        if self._clears_tests(decision):
            now = dataclasses.replace(now.with_training(test, self.settings), test=None)
        if isinstance(decision.policy, Policy):
            now = dataclasses.replace(now, policy=now.marked(decision.policy))
            if now.test is not None:  # these episodes picked it, though no search has seen them
                now = dataclasses.replace(now, policy=now.policy.fitted((test.identities,)))
            decision = dataclasses.replace(decision, policy=now.policy)
        return decision, now

    _judges_on_tests = False

    @property
    def _keeps_tests(self) -> bool:
        return self.settings.keep_test_set

    def _caveats(self, changed: bool) -> tuple[str, ...]:
        return (_KEPT,) if self._keeps_tests else ()

    def _clears_tests(self, decision: Decision) -> bool:
        return decision.passed or not self._keeps_tests

    def predict(
        self,
        observation: Observation,
        state: View | None = None,
        episode_start: ArrayLike | None = None,
        deterministic: bool = False,
        action_masks: ArrayLike | None = None,
        *,
        rng: RngLike = None,
    ) -> tuple[np.ndarray, View | None]:
        """The running policy's `predict`.

        Args:
            observation: One, or a batch.
            state: For a policy with memory, what the last call returned.
            episode_start: Which rows begin an episode.
            deterministic: Ignored with a warning.
            action_masks: Which actions are allowed.
            rng: A seed or a generator.
        """
        more = (episode_start, deterministic, action_masks)
        return self.policy.predict(observation, state, *more, rng=rng)

    @property
    def logger(self) -> "Logger":
        """SB3's logger."""
        return self.monitor.logger

    def set_logger(self, logger: "Logger") -> None:
        """Choose the logger, whatever `tensorboard_log` says.

        Args:
            logger: One of SB3's.
        """
        self.monitor.use(logger)

    def dump_logs(self) -> None:
        """Write the last iteration's figures to the logger, as SB3's `LogEveryNTimesteps` asks."""
        self.monitor.dump()

    def get_env(self) -> VecEnv | None:
        """The env as an SB3 VecEnv, for callbacks."""
        if self._vec_env is None and self._source is not None:
            from stable_baselines3.common.vec_env import DummyVecEnv

            env: Any = self._source.env
            self._vec_env = DummyVecEnv([lambda: env]) if isinstance(env, gym.Env) else env
        return self._vec_env

    def get_vec_normalize_env(self) -> None:
        """None: any statistics are frozen inside the policy."""

    def save(self, path: PathLike) -> None:
        """Write all that `load` needs to go on exactly.

        Args:
            path: The file; `.zip` is added to a bare name.
        """
        state = self._progress.to_state() | {
            "class": type(self).__name__,
            "gate": self._gate.to_state(),
            "settings": dataclasses.asdict(self.settings),
            "spec": dataclasses.asdict(self.spec),
        }
        _archive.save(path if Path(path).suffix else f"{path}.zip", "agent", state)

    @classmethod
    def load(
        cls,
        path: PathLike,
        env: EnvLike | None = None,
        *,
        custom_objects: CustomObjects | None = None,
        n_jobs: int | None = None,
        verbose: int = 0,
        tensorboard_log: PathLike | None = None,
    ) -> "Daedalus":
        """Read a saved agent, of the class that saved it.

        Args:
            path: The file.
            env: Needed to go on learning.
            custom_objects: As in `load_policy`.
            n_jobs: As in `collect`.
            verbose: 1 prints a line for each decision.
            tensorboard_log: A folder for TensorBoard.
        """

        def read(state: dict[str, Any]) -> Daedalus:
            agent = object.__new__(
                {"Daedalus": Daedalus, "Daedalus2": Daedalus2}.get(state["class"], cls)
            )
            agent.settings, agent.spec = Settings(**state["settings"]), ReturnSpec(**state["spec"])
            agent._progress = Progress.from_state(state, custom_objects)
            agent._gate = SafetyGate.from_state(state["gate"])
            return agent

        agent = _archive.load(path, {"agent": read})
        source = None if env is None else Source(env, agent.policy, agent.settings.n_envs)
        agent._attach(source, n_jobs, verbose, tensorboard_log)
        return agent


class Daedalus2(Daedalus):
    """`Daedalus` that tests at every iteration and never clears its test set.

    Its decisions are exact up to the first change of policy, and labelled approximate after it.
    With "incumbent", the set is cleared at each change, since only the incumbent's episodes count.
    It takes the arguments of `Daedalus`.

    Examples:
        >>> import safe_rl as srl
        >>> agent = srl.Daedalus2("baseline", "SafeRL/SimpleGridworld-v0", -9.12, seed=0)
        >>> first, *_, last = agent.learn(total_episodes=400).history
        >>> first.decision.exact, last.decision.exact
        (True, False)
    """

    _judges_on_tests = True

    @property
    def _keeps_tests(self) -> bool:
        return True

    def _caveats(self, changed: bool) -> tuple[str, ...]:
        return (_KEPT,) if changed else ()

    def _clears_tests(self, decision: Decision) -> bool:
        return decision.passed and self._gate.relative
