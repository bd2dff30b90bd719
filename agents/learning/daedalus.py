"""Repeated safe policy improvement (thesis §5.5)."""

import dataclasses
import functools
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

import safe_rl
from safe_rl import _checks, _console, _random
from safe_rl import search as searches
from safe_rl._types import CustomObjects, EnvLike, Observation, PathLike, RngLike, VecEnv
from safe_rl.agents.learning import certificate, holding, normalisation, pacing, setbacks, summary
from safe_rl.agents.learning.lineage import Tenure
from safe_rl.agents.learning.loop import Holdout, Loop
from safe_rl.agents.learning.monitoring import Monitor
from safe_rl.agents.learning.progress import Iteration, Progress
from safe_rl.agents.learning.settings import MAX_TEST_BYTES, Settings
from safe_rl.agents.learning.start import check_masks, starting_policy
from safe_rl.data.collect.source import Source
from safe_rl.data.episodes import Episodes, concatenate
from safe_rl.data.returns import AUTO, ReturnSpec, SpecLike
from safe_rl.estimators.table import EstimatorLike
from safe_rl.evaluation.results import Bound
from safe_rl.gate import SafetyGate
from safe_rl.gate.floors import MovingGate
from safe_rl.objectives.constraints import ConstraintsLike, wanted
from safe_rl.policies import Policy
from safe_rl.policies.base import PolicyLike
from safe_rl.policies.view import View
from safe_rl.search.ppo.settings import OPTIMISER
from safe_rl.storage import archive

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.logger import Logger
    from stable_baselines3.common.type_aliases import MaybeCallback
    from stable_baselines3.common.vec_env import VecNormalize

_FIRST_SIZE = 100
_COPIES = 32  # of the env: a network acts on these about as fast as on one


class Daedalus:
    """Runs a policy, and replaces it only with one that the gate has passed.

    Test episodes pile up until the training episodes predict a pass. They are then tested once and
    become training episodes, so each iteration deploys a policy below `rho_minus` with probability
    at most δ. If the running policy's own episodes show it below the floor, the agent goes back to
    an earlier one. It keeps to the env's `action_masks()`.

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
            iterations' worth of episodes, or 500, or more after a long wait for a test or where
            rewards are rare. It never gets more than 256 MB of observations.
        max_test_episodes: The most that wait for a test; 100 iterations' worth by default.
        max_test_bytes: The most bytes of observations that wait for a test, or that "auto" plans
            for an iteration, going by the length of earlier episodes.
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
        max_test_bytes: int = MAX_TEST_BYTES,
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
            seed=_random.resolve(seed),
            episodes_per_iteration=AUTO if episodes_per_iteration == AUTO else size,
            search=search,
            train_fraction=train_fraction or usual,
            keep_test_set=_checks.flag("keep_test_set", keep_test_set),
            max_train_steps=_checks.count("max_train_steps", max_train_steps),
            n_envs=n_envs,
            max_test_episodes=max_test_episodes,
            learner_kwargs=found.options,
            probe=_checks.flag("probe", probe),
            max_test_bytes=_checks.count("max_test_bytes", max_test_bytes),
        )
        options: dict[str, Any] = {"margin": margin, "budget": budget, "max_ratio": max_ratio}
        options["constraints"] = constraints
        self._gate = MovingGate(
            rho_minus, delta, estimator=estimator, bound=bound, seed=self.settings.seed, **options
        )
        seed = _random.derive(self.settings.seed, "weights")
        start, source = starting_policy(policy, env, policy_kwargs, n_envs, found, seed)
        found.check(start)
        spec = source.spec(spec, worst_return)
        if episodes_per_iteration == AUTO:
            most_steps = holding.max_test_steps(self.settings, source.observation_space)
            size = pacing.affordable(size, length=spec.horizon, most_steps=most_steps)
        self._progress = Progress(lineage=(Tenure(start),), spec=spec, size=size)
        self._normalisation = normalisation.Normalisation.of(env, start)
        self._gate.normalised_threshold(self.spec)
        self._gate.method.estimator.check_applies(self.spec)
        self._attach(source, n_jobs, verbose, tensorboard_log)

    def _attach(
        self, source: Source | None, n_jobs: int | None, verbose: int, tensorboard_log: Any
    ) -> None:
        self._source, self._stalled = source, False
        self._loop = Loop(self.settings, self._gate, self._search, self._holdout())
        self._gate.aim(self._progress.floor, self.spec)
        self.n_jobs, self.verbose, self.tensorboard_log = n_jobs, verbose, tensorboard_log
        self.monitor = Monitor(self)
        self.observation_space = self.policy.observation_space
        self.action_space = self.policy.action_space
        if source is not None:
            source.probe = self.settings.probe
            self.policy.check_spaces(source.observation_space, source.action_space)
            source.wanted = wanted(self._gate.constraints, source.observation_space)

    def _holdout(self) -> Holdout:
        return Holdout(kept_after_failure=self.settings.keep_test_set)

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
        return len(self._gate.constraints) == 1 or self._progress.running.within_limits

    @property
    def num_episodes(self) -> int:
        """Episodes collected so far."""
        return self._progress.episodes

    @property
    def num_timesteps(self) -> int:
        """Steps collected so far, or as far as SB3's callbacks have been told of them."""
        return self._progress.timesteps - self.monitor.untold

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

        A test's size is fixed beforehand. So `total_timesteps` and callbacks stop it only between
        iterations, and episodes that do not fill an iteration wait for the next call. The counts
        always go on, because the δ spent does; `reset_num_timesteps` only starts a new TensorBoard
        run.

        Args:
            total_timesteps: How many more steps to collect.
            callback: SB3 callbacks. After each iteration they are called once for each step of
                all the envs, as in SB3.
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
        check_masks(self.policy, self._source)
        self._normalisation.prepare(callback)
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
                if self.monitor.start_iteration(self._source):
                    self._progress = setbacks.after_known_change(self._progress, self._gate)
                done = max(self.num_timesteps / steps, self.num_episodes / episodes)
                self._collect(self._source, most=episodes - self.num_episodes)
                if self._progress.missing == 0 and not self._iterate(1 - done, log_interval):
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
        with self.monitor.playing():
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
        return summary.of_run(self._progress, self._gate, self.settings)

    def _collect(self, source: Source, most: float) -> None:
        """Run the episodes that the iteration still needs, or as many of them as are allowed."""
        progress = self._progress
        size = int(min(progress.missing, most))
        if size == 0:
            return
        seed = self._loop.seed(progress)
        before = progress.history[-1].episodes if progress.history else 0
        if progress.episodes > before:
            seed = _random.derive(seed, "rest", progress.episodes - before)
        keep = functools.partial(self._keep_finished, one_at_a_time=source.width == 1)
        fresh = self.monitor.draw(
            source, self.policy, size, seed, self.spec, self.n_jobs, on_failure=keep
        )
        self._progress = progress.with_pending(fresh)

    def _keep_finished(self, episodes: Episodes, one_at_a_time: bool) -> None:
        """Keep the episodes that had finished when the env raised an error.

        Of episodes that ran side by side, the first to finish are the short ones. Those may train,
        but must neither test a policy nor measure a floor.
        """
        progress = self._progress
        if one_at_a_time:
            self._progress = progress.with_pending(episodes)
        else:
            progress = progress.counting(episodes).seeing(episodes)
            self._progress = progress.with_training(episodes, self.settings, self._search)

    def _iterate(self, remaining: float, log_interval: int) -> bool:
        """Decide on a full iteration's episodes, and return False if a callback wants to stop."""
        fresh = concatenate(self._progress.pending)
        self._progress = dataclasses.replace(self._progress, pending=(fresh,))
        try:
            with self._gate.transaction():  # an interruption leaves the episodes pending
                result = self._loop.step(self._progress, fresh, remaining, self.n_jobs)
                self._progress = result.progress
        finally:
            self._gate.aim(self._progress.floor, self.spec)
        self.monitor.learner = result.figures or self.monitor.learner
        cause = summary.stall(self._progress, self._gate, self.settings)
        if cause and not self._stalled:
            warnings.warn(cause, stacklevel=3)
        self._stalled = bool(cause)
        return self.monitor.report(fresh, log_interval)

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
            observation: One, or a batch, as the agent's env gives it, under any VecNormalize.
                `agent.policy` always takes raw ones.
            state: For a policy with memory, what the last call returned.
            episode_start: Which rows begin an episode.
            deterministic: Ignored with a warning.
            action_masks: Which actions are allowed.
            rng: A seed or a generator.
        """
        observation = self._normalisation.raw(observation)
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
        if self._source is None:
            return None
        own = self.monitor.training_env(self._source)  # which also starts to watch for changes
        return own if self._normalisation.env is None else self._normalisation.env

    def set_env(self, env: EnvLike) -> None:
        """Give a loaded agent its env, or replace the env and drop any episodes awaiting a test.

        The floor and the range stay as they were measured.

        Args:
            env: Anything that `collect` takes.
        """
        env = normalisation.adapted(env, self._progress.start)
        source = Source(env, self.policy, self.settings.n_envs, probe=self.settings.probe)
        self.policy.check_spaces(source.observation_space, source.action_space)
        self._search.check(self.policy)
        if self._source is not None:  # episodes of the old env cannot test a policy for this one
            self._progress = self._progress.in_another_env()
        source.wanted = wanted(self._gate.constraints, source.observation_space)
        self._source = source
        self._normalisation = normalisation.Normalisation.of(env, self._progress.start)

    def to_sb3(self) -> "BaseAlgorithm":
        """The running policy as a plain SB3 model; see `Policy.to_sb3`."""
        return self.policy.to_sb3()

    def get_vec_normalize_env(self) -> "VecNormalize | None":
        """The env's VecNormalize, which gives the observations that `predict` takes; or None."""
        return self._normalisation.wrapper

    def save(self, path: PathLike) -> None:
        """Write all that `load` needs to go on exactly.

        Args:
            path: The file; `.zip` is added to a bare name.
        """
        state = self._progress.to_state() | {
            "class": type(self).__name__,
            "gate": self._gate.to_state(),
            "takes_normalised": self._normalisation.takes_normalised,
            "settings": dataclasses.asdict(self.settings),
        }
        archive.save(path if Path(path).suffix else f"{path}.zip", "agent", state)

    @classmethod
    def load(
        cls,
        path: PathLike,
        env: EnvLike | None = None,
        *,
        custom_objects: CustomObjects | None = None,
        device: str = "auto",
        n_jobs: int | None = None,
        probe: bool | None = None,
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
            probe: As in `collect`; by default, as it was saved.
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
            agent._normalisation = normalisation.Normalisation.stored(
                agent._progress.start, state.get("takes_normalised", False)
            )
            return agent

        agent = archive.load(path, {"agent": read})
        if probe is not None:
            agent.settings = dataclasses.replace(agent.settings, probe=_checks.flag("probe", probe))
        source = None
        if env is not None:
            env = normalisation.adapted(env, agent._progress.start)
            agent._normalisation = normalisation.Normalisation.of(env, agent._progress.start)
            source = Source(env, agent.policy, agent.settings.n_envs)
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

    def _holdout(self) -> Holdout:
        return Holdout(kept_after_failure=True, kept_after_pass=True)
