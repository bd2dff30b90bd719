"""Repeated safe policy improvement (thesis §5.5)."""

import dataclasses
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

import safe_rl
from safe_rl import _archive, _checks, _console, _random
from safe_rl import search as searches
from safe_rl._types import CustomObjects, EnvLike, Observation, PathLike, RngLike, VecEnv
from safe_rl.agents import certificate, limits, pacing, summary
from safe_rl.agents.monitoring import Monitor
from safe_rl.agents.progress import Iteration, Progress, Settings
from safe_rl.agents.start import starting_policy
from safe_rl.constraints import ConstraintsLike, wanted
from safe_rl.data.behavior import tag
from safe_rl.data.episodes import Episodes
from safe_rl.data.rollout import draw
from safe_rl.data.source import Source
from safe_rl.estimators.self_normalised import steadiest
from safe_rl.estimators.table import EstimatorLike
from safe_rl.estimators.trace import trace
from safe_rl.gate import Decision, SafetyGate
from safe_rl.gate.floors import MovingGate
from safe_rl.outcomes import Return
from safe_rl.policies import Policy
from safe_rl.policies.base import PolicyLike
from safe_rl.policies.view import View
from safe_rl.results import Bound
from safe_rl.returns import AUTO, ReturnSpec, SpecLike
from safe_rl.search.goal import Goal
from safe_rl.search.ppo.settings import OPTIMISER
from safe_rl.search.standing import standings

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.logger import Logger
    from stable_baselines3.common.type_aliases import MaybeCallback

_FIRST_SIZE = 100
_COPIES = 32  # of the env: a network acts on these about as fast as on one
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
        rho_minus: A return in the env's units; "incumbent" for "no worse than what runs"; "initial"
            for the starting policy's level less the margin; or "best" for the highest that any
            policy's level less the margin has been. A level is a mean less two standard errors.
        delta: The chance that a test passes a policy that falls short.
        constraints: As in `SafetyGate`; their signals are collected. While the running policy looks
            outside one, a test may ask only for a step towards it, and the decision says so.
        episodes_per_iteration: How many episodes to collect before each search. "auto" fixes each
            number beforehand, from the slack above the floor and from earlier verdicts.
        seed: One seed gives one result.
        spec: Needed unless `ReturnSpec.for_env` knows the env. With "auto", returns are otherwise
            clipped to a range that earlier episodes set.
        worst_return: With "auto", the least return that an episode can have. It makes the
            decisions exact, and a lower return is then an error.
        search: As in `improve`. "cma-kfold" turns into "cma" after the first pass. "sb3" takes
            SB3's policy names or an actor-critic model, and learns from episodes once tested.
        estimator: As in `hcope`.
        bound: As in `hcope`.
        margin: The loss that is tolerated, in return units or as a share such as "5%" of the span
            from the lowest to the highest running total of rewards seen.
        budget: As in `SafetyGate`.
        max_ratio: As in `hcope`.
        train_fraction: As in `improve`.
        keep_test_set: The thesis's rule: test at every iteration, and keep the test set after a
            failure. Decisions are then labelled approximate.
        max_train_steps: The most steps that a search is given. Within that, it gets the latest 10
            iterations' worth of episodes, or 500, or more after a long wait for a test.
        max_test_episodes: The most that wait for a test; 100 iterations' worth by default.
        policy_kwargs: For a policy given by name.
        learner_kwargs: For `search="sb3"`, arguments of PPO such as `learning_rate`.
        device: Where that learner trains. Policies act on the CPU.
        n_envs: As in `collect`.
        n_jobs: As in `collect`.
        probe: As in `collect`.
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
        policy: PolicyLike | type,
        env: EnvLike,
        rho_minus: float | str = "incumbent",
        delta: float = 0.05,
        *,
        constraints: ConstraintsLike = (),
        episodes_per_iteration: int | str = 100,
        seed: int | None = None,
        spec: SpecLike | None = None,
        worst_return: float | None = None,
        search: str = "gradient",
        estimator: EstimatorLike = "auto",
        bound: str = "gaffke",
        margin: float | str = 0.0,
        budget: str = "test",
        max_ratio: float | None = None,
        train_fraction: float | None = None,
        keep_test_set: bool = False,
        max_train_steps: int = 300_000,
        max_test_episodes: int | None = None,
        policy_kwargs: dict[str, object] | None = None,
        learner_kwargs: dict[str, object] | None = None,
        device: str = "auto",
        n_envs: int | None = None,
        n_jobs: int | None = None,
        probe: bool = True,
        verbose: int = 0,
        tensorboard_log: PathLike | None = None,
    ) -> None:
        found, policy_kwargs = searches.named(search), dict(policy_kwargs or {})
        # SB3 takes the optimiser among the policy's arguments, but it is the learner's.
        moved = [key for key in OPTIMISER if key in policy_kwargs and found.learns_after_testing]
        learner_kwargs = (learner_kwargs or {}) | {key: policy_kwargs.pop(key) for key in moved}
        self._search = found = found.configured(learner_kwargs, device)
        if train_fraction is not None:
            train_fraction = _checks.fraction("train_fraction", train_fraction)
        usual = 0.0 if found.learns_after_testing else found.train_fraction
        size = pacing.FIRST if found.learns_after_testing else _FIRST_SIZE
        if episodes_per_iteration != AUTO:
            size = _checks.count("episodes_per_iteration", episodes_per_iteration, least=5)
        if max_test_episodes is not None:
            max_test_episodes = _checks.count("max_test_episodes", max_test_episodes, least=2)
        if n_envs is None and found.learns_after_testing:
            n_envs = _COPIES
        self.settings = Settings(
            _random.resolve(seed),
            AUTO if episodes_per_iteration == AUTO else size,
            search,
            train_fraction or usual,
            _checks.flag("keep_test_set", keep_test_set),
            _checks.count("max_train_steps", max_train_steps),
            n_envs,
            max_test_episodes,
            found.options,
            probe=_checks.flag("probe", probe),
        )
        options: dict[str, Any] = {"margin": margin, "budget": budget, "max_ratio": max_ratio}
        options["constraints"] = constraints
        self._gate = MovingGate(
            rho_minus, delta, estimator=estimator, bound=bound, seed=self.settings.seed, **options
        )
        seed = _random.derive(self.settings.seed, "weights")
        start, source = starting_policy(policy, env, policy_kwargs, n_envs, found, seed)
        found.check(start)
        self._progress = Progress(start, start, source.spec(spec, worst_return), size)
        self._gate.normalised_threshold(self.spec)
        self._gate.method.estimator.check_applies(self.spec)
        self._attach(source, n_jobs, verbose, tensorboard_log)

    def _attach(
        self, source: Source | None, n_jobs: int | None, verbose: int, tensorboard_log: Any
    ) -> None:
        self._source, self._stalled = source, False
        self._gate.aim(self._progress.floor, self.spec)
        self._vec_env: Any = None
        self.n_jobs, self.verbose, self.tensorboard_log = n_jobs, verbose, tensorboard_log
        self.monitor = Monitor(self)
        self.observation_space = self.policy.observation_space
        self.action_space = self.policy.action_space
        if source is not None:
            source.probe = self.settings.probe
            self.policy.check_spaces(source.observation_space, source.action_space)
            source.wanted = wanted(self._gate.constraints, source.observation_space)

    @property
    def policy(self) -> Policy:
        """The policy that runs now."""
        return self._progress.policy

    @property
    def spec(self) -> ReturnSpec:
        """The return that is certified. An automatic range widens between tests."""
        return self._progress.spec

    @property
    def gate(self) -> SafetyGate:
        """The gate, with the δ that it has spent."""
        return self._gate

    @property
    def history(self) -> list[Iteration]:
        """A record for each iteration."""
        return list(self._progress.history)

    @property
    def within_limits(self) -> bool:
        """Whether the running policy has passed a test of every constraint, if there are any."""
        return len(self._gate.constraints) == 1 or limits.met(self._progress.history)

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
        totals = (total_episodes, total_timesteps)
        name = tb_log_name or type(self).__name__
        with self.monitor.watch(callback, totals, name, reset_num_timesteps, progress_bar):
            while self.num_timesteps < steps and self.num_episodes < episodes:
                size = min(self._progress.size, episodes - self.num_episodes)
                done = max(self.num_timesteps / steps, self.num_episodes / episodes)
                fresh = self._iterate(self._source, int(size), 1 - done)
                cause = summary.stall(self.history, self._gate, self.spec)
                if cause and not self._stalled:
                    warnings.warn(cause, stacklevel=2)
                self._stalled = bool(cause)
                if not self.monitor.report(fresh, log_interval):
                    break
        if self.verbose:
            _console.show(self.summary())
        return self

    def certify(self, episodes: int = 100) -> Bound:
        """A 1−δ lower bound on the return of the policy that runs now, from fresh episodes.

        The bound holds however many tests led to this policy. Each call runs new episodes, and has
        its own chance δ of being wrong. They are not counted or learnt from, but a measured range
        widens to cover any loss among them.

        Args:
            episodes: How many to run. More give a tighter bound.
        """
        if self._source is None:
            raise ValueError("this agent has no env; load it with env=")
        episodes = _checks.count("episodes", episodes, least=2)
        calls = self._progress.certificates
        seed = _random.derive(self.settings.seed, "certificate", self.num_episodes)
        self._progress = dataclasses.replace(self._progress, certificates=calls + 1)
        bound, self._progress = certificate.certify(
            self._progress,
            self._source,
            episodes=episodes,
            delta=self._gate.delta,
            seed=_random.derive(seed, "call", calls),
            n_jobs=self.n_jobs,
        )
        self._gate.aim(self._progress.floor, self.spec)
        return bound

    def summary(self) -> str:
        """The run so far in words: its tests, what they certified, and the cause of any stall."""
        return summary.of_run(self.history, self._gate, self.spec)

    def _iterate(self, source: Source, size: int, remaining: float) -> Episodes:
        """Lines 5 to 12 of Algorithm 5.7."""
        settings, now = self.settings, self._progress
        seed = _random.derive(settings.seed, "iteration", len(now.history))
        fresh = draw(source, now.policy, size, seed, self.spec, self.n_jobs)
        cut = max(min(int(np.ceil(settings.train_fraction * size)), size - 2), min(size, 2))
        if not settings.train_fraction:
            cut = size if now.train is None or len(now.train) < 2 else 0
        now = self._learning_from(fresh[:cut], now) if cut else now
        now = now.with_waiting(fresh[cut:], settings) if cut < size else now
        try:
            with self._gate._budget.transaction():  # an interruption undoes the whole iteration
                self._gate.aim(now.floor, now.spec)
                decision, now = self._decide(now, _random.derive(seed, "search"), remaining)
                record = Iteration(
                    self.num_episodes + size,
                    self.num_timesteps + len(fresh.rewards),
                    float(fresh.returns.mean()),
                    now.policy,
                    decision,
                )
                now = dataclasses.replace(now, history=(*now.history, record))
                self._progress = self._paced(now.lighter(), float(fresh.lengths.mean()))
        finally:
            self._gate.aim(self._progress.floor, self.spec)
        return fresh

    def _learning_from(self, episodes: Episodes, now: Progress) -> Progress:
        now = now.measuring(episodes, self._gate, self.within_limits)
        return now.with_training(episodes, self.settings, self._search)

    def _paced(self, now: Progress, length: float) -> Progress:
        if self.settings.episodes_per_iteration != AUTO or now.train is None:
            return now
        gate, needed = self._gate, None
        gate.aim(now.floor, now.spec)
        if self._search.learns_after_testing and not gate.relative:
            needed = pacing.needed(now.floor.latest, gate.threshold, now.spec, gate.next_delta)
            found = standings(gate, now.policy, dataclasses.replace(now.train, spec=now.spec))
            how = (gate.next_delta, now.size, now.history[-1].episodes)
            needed = max([needed, *(pacing.for_limit(each, *how) for each in found[1:])])
        last, least = now.history[-1].decision, self._search.least_steps(now.train)
        return dataclasses.replace(
            now, size=pacing.next_size(now.size, last, needed, length, least)
        )

    def _decide(self, now: Progress, seed: int, remaining: float) -> tuple[Decision, Progress]:
        gate, train, test, spec = self._gate, now.train, now.test, now.spec
        if train is not None and test is None and not self.settings.train_fraction:
            return gate.decline(spec, "the first episodes go to the learner"), now
        if train is None or test is None or min(len(train), len(test)) < 2:
            return gate.decline(spec, "there are too few episodes"), now
        if spec.automatic:
            train, test = (dataclasses.replace(part, spec=spec) for part in (train, test))
        waiting = (
            f"no candidate is predicted to pass on {len(test):,} test episodes; collecting more"
        )
        if not (self._keeps_tests or now.search_is_due):
            return gate.decline(spec, waiting), now
        found = standings(gate, now.policy, train)
        with gate.easing(limits.outside(found, now.history)):
            if gate._compares and self._keeps_tests:  # such a set holds earlier policies' episodes
                test = test[test.behaviors == tag(now.policy)]
            if why := limits.lacking(gate, test):
                return gate.decline(spec, why), now
            goal = Goal.of(gate, spec, test.behaviors, found)
            goal = dataclasses.replace(goal, on_its_way=limits.on_its_way(now.history))
            if not self._keeps_tests and limits.waits_for_room(goal, now, self.settings):
                return gate.decline(spec, waiting), now
            return self._try(now, train, test, goal, (seed, remaining), waiting)

    def _try(
        self,
        now: Progress,
        train: Episodes,
        test: Episodes,
        goal: Goal,
        call: tuple[int, float],
        waiting: str,
    ) -> tuple[Decision, Progress]:
        """Search, and test what is found if that is likely to pass."""
        gate, spec, (seed, remaining) = self._gate, now.spec, call
        changed = any(record.decision.deployed for record in now.history)
        train, test = (gate._with_logger(part, now.policy) for part in (train, test))
        search = ((changed and self._search.after_a_pass) or self._search).resumed(
            now.memory, remaining
        )
        proposal = search.propose(now.policy, train, goal, seed, self.n_jobs)
        now, self.monitor.learner = (
            dataclasses.replace(now, memory=proposal.memory),
            proposal.figures,
        )
        if not proposal.rungs:
            now = dataclasses.replace(self._learning_from(test, now), test=None, waited=0)
            return gate.decline(spec, proposal.obstacle), now
        rungs = [dataclasses.replace(r, policy=now.marked(r.policy)) for r in proposal.rungs]
        # Line 10, asked before the test so that whatever passes is deployed.
        if not (search.climbs or goal.recovering):
            judges = train + test if self._judges_on_tests else train
            new, old = (
                steadiest(spec).samples(trace(policy, judges), Return(spec)).estimate
                for policy in (rungs[0].policy, now.policy)
            )
            if not new > old:
                why = "no candidate is estimated to beat the running policy"
                return gate.decline(spec, why, looked=self._judges_on_tests), now
        if not (self._keeps_tests or proposal.promising):
            return gate.decline(spec, waiting), now
        if self._keeps_tests:
            gate._budget.forget_episodes()
        decision = gate.examine(rungs, test, caveats=self._caveats(changed))[0]
        now = dataclasses.replace(now, waited=0)
        if self._clears_tests(decision):
            now = dataclasses.replace(self._learning_from(test, now), test=None)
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
        return decision.deployed or not self._keeps_tests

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

    def set_env(self, env: EnvLike) -> None:
        """Give a loaded agent its env, or replace the env and drop any episodes awaiting a test.

        The floor and the range stay as they were measured.

        Args:
            env: Anything that `collect` takes.
        """
        source = Source(env, self.policy, self.settings.n_envs, probe=self.settings.probe)
        self.policy.check_spaces(source.observation_space, source.action_space)
        self._search.check(self.policy)
        if self._source is not None:  # episodes of the old env cannot test a policy for this one
            self._progress = dataclasses.replace(self._progress, test=None, waited=0)
        source.wanted = wanted(self._gate.constraints, source.observation_space)
        self._source, self._vec_env = source, None

    def to_sb3(self) -> "BaseAlgorithm":
        """The running policy as a plain SB3 model; see `Policy.to_sb3`."""
        return self.policy.to_sb3()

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
        }
        _archive.save(path if Path(path).suffix else f"{path}.zip", "agent", state)

    @classmethod
    def load(
        cls,
        path: PathLike,
        env: EnvLike | None = None,
        *,
        custom_objects: CustomObjects | None = None,
        device: str = "auto",
        n_jobs: int | None = None,
        verbose: int = 0,
        tensorboard_log: PathLike | None = None,
    ) -> "Daedalus":
        """Read a saved agent, of the class that saved it.

        Args:
            path: The file.
            env: Needed to go on learning.
            custom_objects: As in `load_policy`.
            device: Where a learner trains.
            n_jobs: As in `collect`.
            verbose: 1 prints a line for each decision.
            tensorboard_log: A folder for TensorBoard.
        """

        def read(state: dict[str, Any]) -> Daedalus:
            agent = object.__new__(_class_named(state["class"]) or cls)
            agent.settings = settings = Settings(**state["settings"])
            search = searches.named(settings.search)
            agent._search = search.configured(settings.learner_kwargs or {}, device)
            agent._progress = Progress.from_state(state, custom_objects)
            agent._gate = MovingGate.from_state(state["gate"])
            return agent

        agent = _archive.load(path, {"agent": read})
        source = None if env is None else Source(env, agent.policy, agent.settings.n_envs)
        if source is not None:
            agent._search.check(agent.policy)
        agent._attach(source, n_jobs, verbose, tensorboard_log)
        return agent


def _class_named(name: str) -> type[Daedalus] | None:
    """One of the package's own agents."""
    return getattr(safe_rl, name) if name in ("Daedalus", "Daedalus2", "SafePPO") else None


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
        return decision.deployed and self._gate._compares
