"""Repeated safe policy improvement (thesis §5.5)."""

import dataclasses
from pathlib import Path
from typing import Any, Self

import numpy as np

from safe_rl import _archive, _checks, _random
from safe_rl import search as searches
from safe_rl.agents.monitoring import Monitor
from safe_rl.agents.progress import Iteration, Progress, Settings
from safe_rl.agents.start import starting_policy
from safe_rl.data.episodes import Episodes
from safe_rl.data.rollout import draw
from safe_rl.data.source import Source, is_vec_env
from safe_rl.estimators.samples import Estimator
from safe_rl.estimators.trace import trace
from safe_rl.estimators.weighted import Weighted
from safe_rl.gate import Decision, SafetyGate
from safe_rl.improvement import fitted, informed_by
from safe_rl.policies import Policy
from safe_rl.returns import ReturnSpec
from safe_rl.search.goal import Goal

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
        rho_minus, delta, estimator, bound, margin, budget, max_ratio: As in `SafetyGate`.
        search, train_fraction: As in `improve`. "cma-kfold" turns into "cma" after the first pass.
        keep_test_set: The thesis's rule: test at every iteration, and keep the test set after a
            failure. Decisions are then labelled approximate.
        max_train_steps: The oldest training episodes are dropped beyond this many steps.
        policy_kwargs: For a policy given by name.
        spec, n_envs, n_jobs: As in `collect`.
        verbose: 1 prints a line for each decision.
    """

    def __init__(
        self,
        policy: Any,
        env: Any,
        rho_minus: float | str = "incumbent",
        delta: float = 0.05,
        *,
        episodes_per_iteration: int = 100,
        seed: int | None = None,
        spec: ReturnSpec | None = None,
        search: str = "gradient",
        estimator: Estimator = "auto",
        bound: str = "gaffke",
        margin: float = 0.0,
        budget: str = "test",
        max_ratio: float | None = None,
        train_fraction: float | None = None,
        keep_test_set: bool = False,
        max_train_steps: int = 300_000,
        policy_kwargs: dict[str, Any] | None = None,
        n_envs: int | None = None,
        n_jobs: int | None = None,
        verbose: int = 0,
        tensorboard_log: _archive.PathLike | None = None,
    ) -> None:
        fraction = searches.train_fraction(search) if train_fraction is None else train_fraction
        self.settings = Settings(
            _random.resolve(seed),
            _checks.count("episodes_per_iteration", episodes_per_iteration, least=5),
            _checks.choice("search", search, searches.SEARCHES),
            _checks.fraction("train_fraction", fraction),
            bool(keep_test_set),
            _checks.count("max_train_steps", max_train_steps),
            n_envs,
        )
        options: dict[str, Any] = {"margin": margin, "budget": budget, "max_ratio": max_ratio}
        gate = SafetyGate(
            rho_minus, delta, estimator=estimator, bound=bound, seed=self.settings.seed, **options
        )
        start, source = starting_policy(policy, env, policy_kwargs or {}, n_envs)
        self.spec = source.spec(spec)
        gate.normalised_threshold(self.spec)
        self._progress = Progress(start, start, gate)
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
        return self._progress.gate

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
        callback: Any = None,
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
        now = self._train_on(now, fresh[:cut])
        test = fresh[cut:] if now.test is None else now.test + fresh[cut:]
        now = dataclasses.replace(now, test=test, gate=SafetyGate.from_state(now.gate.to_state()))
        decision, now = self._decide(now, test, _random.derive(seed, "search"))
        record = Iteration(
            self.num_episodes + size,
            self.num_timesteps + len(fresh.rewards),
            float(fresh.returns.mean()),
            now.policy,
            decision,
        )
        self._progress = dataclasses.replace(now, history=(*now.history, record))
        return fresh

    def _train_on(self, now: Progress, episodes: Episodes) -> Progress:
        train = episodes if now.train is None else now.train + episodes
        excess = len(train.rewards) - self.settings.max_train_steps
        if excess > 0:
            train = train[
                max(min(int(np.searchsorted(train.offsets, excess)), len(train) - 10), 0) :
            ]
        return dataclasses.replace(
            now, train=train, trained_on=(*now.trained_on, episodes.identities)
        )

    def _decide(self, now: Progress, test: Episodes, seed: int) -> tuple[Decision, Progress]:
        gate, train, search = now.gate, now.train, self.settings.search
        if train is None or min(len(train), len(test)) < 2:
            return gate.decline(self.spec, "there are too few episodes"), now
        changed = any(record.decision for record in now.history)
        search = "cma" if changed and search == "cma-kfold" else search
        goal = Goal.of(gate, self.spec, test.behaviors)
        proposal = searches.propose(search, now.policy, train, goal, seed, self.n_jobs)
        rungs = fitted(proposal.rungs, now.trained_on)
        if search != "gradient" and not self._estimated_better(rungs[0].policy, now, train, test):
            return gate.decline(
                self.spec, "no candidate is estimated to beat the running policy"
            ), now
        if self._keeps_tests:
            gate.tested = ()
            caveats = () if self._kept_set_is_exact(changed) else (_KEPT,)
            decision = gate.examine(rungs, test, caveats=caveats)[0]
            return decision, self._after_kept_test(now, decision, test)
        if not proposal.promising:
            why = (
                f"no candidate is predicted to pass on {len(test):,} test episodes; collecting more"
            )
            return gate.decline(self.spec, why), now
        decision = informed_by(gate.examine(rungs, test)[0], test)
        now = dataclasses.replace(now, test=None, policy=decision.policy or now.policy)
        return decision, self._train_on(now, test)

    @property
    def _keeps_tests(self) -> bool:
        return self.settings.keep_test_set

    def _kept_set_is_exact(self, changed: bool) -> bool:
        return False

    def _after_kept_test(self, now: Progress, decision: Decision, test: Episodes) -> Progress:
        if not decision:
            return now
        return self._train_on(dataclasses.replace(now, policy=decision.policy, test=None), test)

    def _estimated_better(
        self, candidate: Policy, now: Progress, train: Episodes, test: Episodes
    ) -> bool:
        """Line 10, asked before the test so that whatever passes is deployed."""
        new, old = (
            Weighted.per_decision(trace(p, train)).estimate() for p in (candidate, now.policy)
        )
        return new > old

    def predict(self, observation: Any, *args: Any, **kwargs: Any) -> tuple[np.ndarray, Any]:
        """The running policy's `predict`."""
        return self.policy.predict(observation, *args, **kwargs)

    @property
    def logger(self) -> Any:
        """SB3's logger."""
        return self.monitor.logger

    def set_logger(self, logger: Any) -> None:
        """Log to this SB3 logger, whatever `tensorboard_log` says."""
        self.monitor.use(logger)

    def get_env(self) -> Any:
        """The env as an SB3 VecEnv, for callbacks."""
        if self._vec_env is None and self._source is not None:
            from stable_baselines3.common.vec_env import DummyVecEnv

            env = self._source.env
            plain = not is_vec_env(env) and not hasattr(env, "num_envs")
            self._vec_env = DummyVecEnv([lambda: env]) if plain else env
        return self._vec_env

    def get_vec_normalize_env(self) -> None:
        """None: any statistics are frozen inside the policy."""

    def save(self, path: _archive.PathLike) -> None:
        """Write all that `load` needs to go on exactly; `.zip` is added to a bare name."""
        state = self._progress.to_state() | {
            "class": type(self).__name__,
            "settings": dataclasses.asdict(self.settings),
            "spec": dataclasses.asdict(self.spec),
        }
        _archive.save(path if Path(path).suffix else f"{path}.zip", "agent", state)

    @classmethod
    def load(
        cls,
        path: _archive.PathLike,
        env: Any = None,
        *,
        custom_objects: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        verbose: int = 0,
        tensorboard_log: _archive.PathLike | None = None,
    ) -> "Daedalus":
        """Read a saved agent, of the class that saved it. It needs `env` to learn on."""

        def read(state: dict[str, Any]) -> Daedalus:
            agent = object.__new__(
                {"Daedalus": Daedalus, "Daedalus2": Daedalus2}.get(state["class"], cls)
            )
            agent.settings, agent.spec = Settings(**state["settings"]), ReturnSpec(**state["spec"])
            agent._progress = Progress.from_state(state, custom_objects)
            return agent

        agent = _archive.load(path, {"agent": read})
        source = None if env is None else Source(env, agent.policy, agent.settings.n_envs)
        agent._attach(source, n_jobs, verbose, tensorboard_log)
        return agent


class Daedalus2(Daedalus):
    """`Daedalus` that tests at every iteration and never clears its test set.

    Its decisions are exact up to the first change of policy, and labelled approximate after it.
    With "incumbent", the set is cleared at each change, since only the incumbent's episodes count.
    """

    @property
    def _keeps_tests(self) -> bool:
        return True

    def _kept_set_is_exact(self, changed: bool) -> bool:
        return not changed

    def _after_kept_test(self, now: Progress, decision: Decision, test: Episodes) -> Progress:
        if not decision or now.gate.method.relative:
            return super()._after_kept_test(now, decision, test)
        return dataclasses.replace(now, policy=decision.policy)

    def _estimated_better(
        self, candidate: Policy, now: Progress, train: Episodes, test: Episodes
    ) -> bool:
        better = super()._estimated_better(candidate, now, train + test, test)
        if not better:  # this looked at the test episodes, so it counts against the budget
            now.gate.spend()
        return better
