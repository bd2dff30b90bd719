"""Repeated safe policy improvement (thesis §5.5), with the interface of an SB3 model.

`Daedalus` runs the env and keeps the state. What it does with each iteration's episodes is in
`algorithm.py`, and the lesser parts of SB3's interface are in `sb3_interface.py`.
"""

import dataclasses
import functools
import math
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Self

from gymnasium import Space

import safe_rl
from safe_rl import _checks, _console, _random
from safe_rl import search as searches
from safe_rl._types import CustomObjects, EnvLike, PathLike, VecEnv
from safe_rl.agents.learning import (
    certificate,
    checkpoint,
    holdout,
    horizons,
    normalisation,
    pacing,
    sb3_interface,
    setbacks,
    summary,
)
from safe_rl.agents.learning.algorithm import Algorithm
from safe_rl.agents.learning.arrivals.admission import admit
from safe_rl.agents.learning.checkpoint import Checkpoint
from safe_rl.agents.learning.iteration import Iteration
from safe_rl.agents.learning.lineage import Tenure
from safe_rl.agents.learning.monitoring import Monitor
from safe_rl.agents.learning.normalisation import Normalisation
from safe_rl.agents.learning.progress import Progress
from safe_rl.agents.learning.recent_episodes import RecentEpisodes
from safe_rl.agents.learning.settings import MAX_TEST_BYTES, AgentSettings
from safe_rl.agents.learning.start import check_masks, start_without_env, starting_policy
from safe_rl.data.collect.source import Source
from safe_rl.data.episodes import Episodes, as_episodes
from safe_rl.data.joining import concatenate
from safe_rl.data.returns import ReturnSpec, SpecLike
from safe_rl.estimators.table import EstimatorLike
from safe_rl.evaluation.results import Bound
from safe_rl.gate import Decision, GateOptions, SafetyGate
from safe_rl.objectives.constraints import ConstraintsLike, wanted
from safe_rl.policies import Policy
from safe_rl.policies.base import PolicyLike
from safe_rl.search.base import Search
from safe_rl.storage.database import LocationLike

if TYPE_CHECKING:
    from stable_baselines3.common.type_aliases import MaybeCallback

# The public names of the classes that a saved agent is rebuilt as, whichever class loads it.
_OWN_CLASSES = ("Daedalus", "Daedalus2", "SafePPO")


class Daedalus(sb3_interface.SB3Interface):
    """`Daedalus` runs a policy, and replaces it only with one that the gate has passed.

    Test episodes pile up until the training episodes predict a pass. They are then tested once and
    become training episodes, so each iteration deploys a policy below `rho_minus` with probability
    at most δ. If the running policy's own episodes show it below the floor, the agent goes back to
    an earlier one. It keeps to the env's `action_masks()`.

    Args:
        policy: Where to start: a policy, an SB3 model, "baseline", "TabularPolicy", "LinearPolicy"
            or "MlpPolicy". It runs until something passes, and is not itself tested.
        env: Anything that `collect` takes; or None, for an agent that learns through `observe`.
        rho_minus: The floor under the expected return. It is a number in the env's units;
            "incumbent" for "no worse than what runs"; "initial" for the starting policy's level
            less the margin; or "best" for the highest that any policy's level less the margin has
            been. A policy's level is its mean return less two standard errors.
        delta: The chance that a test passes a policy that falls short.
        constraints: As in `SafetyGate`; their signals are collected. While the running policy looks
            outside one, a test may ask only for a step towards it, and the decision says so.
        episodes_per_iteration: How many episodes to collect before each search. "auto" fixes each
            number beforehand, from the slack above the floor and from earlier verdicts.
        seed: One seed gives one result.
        spec: Needed unless `ReturnSpec.for_env` knows the env. With "auto", returns are otherwise
            clipped to a range that earlier episodes set, and an env may end its episodes itself.
        spaces: Without an env, the observation space and the action space of a policy by name.
        action_masks: Without an env, whether the policy is to keep to action masks.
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

    _fixed_holdout: ClassVar[holdout.Holdout | None] = None  # if None, `keep_test_set` chooses

    def __init__(
        self,
        policy: PolicyLike | type,
        env: EnvLike | None,
        rho_minus: float | str = "incumbent",
        delta: float = GateOptions.delta,
        *,
        constraints: ConstraintsLike = (),
        episodes_per_iteration: int | str = 100,
        seed: int | None = None,
        spec: SpecLike | None = None,
        spaces: tuple[Space, Space] | None = None,
        action_masks: bool = False,
        worst_return: float | None = None,
        search: str = "gradient",
        estimator: EstimatorLike = GateOptions.estimator,
        bound: str = GateOptions.bound,
        margin: float | str = GateOptions.margin,
        budget: str = GateOptions.budget,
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
        searcher = searches.named(search)
        policy_kwargs = dict(policy_kwargs or {})
        learner_kwargs = dict(learner_kwargs or {})
        for key in searcher.learner_keys:
            if key in policy_kwargs:
                learner_kwargs[key] = policy_kwargs.pop(key)
        searcher = searcher.configured(learner_kwargs, device)
        settings = AgentSettings.checked(
            searcher,
            search_name=search,
            seed=seed,
            episodes_per_iteration=episodes_per_iteration,
            train_fraction=train_fraction,
            keep_test_set=keep_test_set,
            max_train_steps=max_train_steps,
            max_test_episodes=max_test_episodes,
            max_test_bytes=max_test_bytes,
            n_envs=n_envs,
            probe=probe,
        )
        gate_options = GateOptions(
            rho_minus,
            delta,
            constraints=constraints,
            estimator=estimator,
            bound=bound,
            seed=settings.seed,
            margin=margin,
            budget=budget,
            max_ratio=max_ratio,
        )
        gate_options.check_needs_no_log("an agent")
        weights_seed = _random.derive(settings.seed, "weights")
        if env is None:
            source = None
            start = start_without_env(
                policy,
                searcher,
                spaces=spaces,
                action_masks=action_masks,
                policy_kwargs=policy_kwargs,
                seed=weights_seed,
            )
        elif spaces is not None or action_masks:
            raise ValueError("spaces= and action_masks= go with env=None; an env has its own")
        else:
            start, source = starting_policy(
                policy,
                env,
                searcher,
                policy_kwargs=policy_kwargs,
                n_envs=settings.n_envs,
                seed=weights_seed,
            )
        spec = horizons.spec_for(source, spec, worst_return)
        size = pacing.first_size(settings, searcher, spec, start.observation_space)
        self._assemble(
            settings,
            SafetyGate.from_options(gate_options),
            searcher,
            Progress(lineage=(Tenure(start),), spec=spec, size=size),
            Normalisation.of(env, start),
            n_jobs=n_jobs,
            verbose=verbose,
            tensorboard_log=tensorboard_log,
        )
        # Refuse a floor that no policy could reach, or an unsuitable estimator, before any episode.
        plan = self._algorithm.plan(self._progress)
        plan.normalised_threshold(spec)
        plan.method.estimator.check_applies(spec)
        if source is not None:
            self._use(source)

    def _assemble(
        self,
        settings: AgentSettings,
        gate: SafetyGate,
        search: Search,
        progress: Progress,
        normalisation: Normalisation,
        *,
        n_jobs: int | None,
        verbose: int,
        tensorboard_log: PathLike | None,
    ) -> None:
        """Set every attribute of a new or a loaded agent. It has no env until `_use` is called."""
        rule = holdout.KEEP_UNTIL_A_PASS if settings.keep_test_set else holdout.TEST_ONCE
        self._algorithm = Algorithm(settings, gate, search, self._fixed_holdout or rule)
        self._progress = progress
        self._normalisation = normalisation
        self._source: Source | None = None
        self._adviser = summary.Adviser(progress)
        self.settings = settings
        self.observation_space = progress.policy.observation_space
        self.action_space = progress.policy.action_space
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.tensorboard_log = tensorboard_log
        self.monitor = Monitor(self)

    def _use(self, source: Source) -> None:
        """Check that an env suits the policy, and collect from that env from now on."""
        self.policy.check_spaces(source.observation_space, source.action_space)
        self._algorithm.search.check(self.policy)
        source.probe = self.settings.probe
        source.wanted = wanted(self.gate.constraints, source.observation_space)
        source.ending_check = horizons.ending_check(source, self.spec, self.settings)
        self._source = source

    def _required_source(self) -> Source:
        if self._source is None:
            raise ValueError(
                "this agent has no env; load it with env=, or give it episodes with observe"
            )
        return self._source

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
        """The gate, with the δ that it has spent and the threshold that is now in force."""
        return self._algorithm.gate.at(self._progress.floor, self.spec)

    @property
    def history(self) -> list[Iteration]:
        """A record for each iteration."""
        return list(self._progress.history)

    @property
    def within_limits(self) -> bool:
        """Whether the running policy has passed a test of every constraint, if there are any."""
        return self._progress.is_within_limits(self.gate.options)

    @property
    def num_episodes(self) -> int:
        """How many episodes have been collected."""
        return self._progress.episodes

    @property
    def num_timesteps(self) -> int:
        """How many steps have been collected. SB3's callbacks see only those they were told of."""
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
        """Learn for `total_timesteps` more steps or `total_episodes` more, whichever comes first.

        A test's size is fixed beforehand. So `total_timesteps` and callbacks stop the agent only
        between iterations, and episodes that do not fill an iteration wait for the next call. The
        counts always go on, because the δ spent does; `reset_num_timesteps` only starts a new
        TensorBoard run.

        Args:
            total_timesteps: How many more steps to collect.
            callback: SB3 callbacks. After each iteration they are called once for each step of
                all the envs, as in SB3.
            log_interval: Iterations between records in the logger.
            tb_log_name: The TensorBoard run's name.
            reset_num_timesteps: Whether to start a new TensorBoard run.
            progress_bar: Whether to show a progress bar.
            total_episodes: How many more episodes to collect.
        """
        if total_timesteps is None and total_episodes is None:
            raise ValueError("pass total_episodes or total_timesteps")
        check_masks(self.policy, self._required_source())
        self._normalisation.prepare(callback)
        last_step = self.num_timesteps + _count_or_infinity("total_timesteps", total_timesteps)
        last_episode = self.num_episodes + _count_or_infinity("total_episodes", total_episodes)
        with self.monitor.watch(
            callback,
            total_episodes=total_episodes,
            total_timesteps=total_timesteps,
            name=tb_log_name or type(self).__name__,
            new_run=reset_num_timesteps,
            progress_bar=progress_bar,
        ):
            while self.num_timesteps < last_step and self.num_episodes < last_episode:
                env_has_changed = self.monitor.start_iteration(self._required_source())
                if env_has_changed:
                    self._progress = setbacks.after_known_change(self._progress, self.gate.options)
                share_done = max(self.num_timesteps / last_step, self.num_episodes / last_episode)
                self._collect(most=last_episode - self.num_episodes)
                if self._progress.missing == 0:
                    episodes = self._iterate(remaining=1 - share_done)
                    if not self.monitor.report(episodes, log_interval):  # a callback says to stop
                        break
        if self.verbose:
            _console.show(self.summary())
        return self

    def _collect(self, most: float) -> None:
        """Run the episodes that the iteration still needs, or as many of them as are allowed."""
        source = self._required_source()
        progress = self._progress
        count = int(min(progress.missing, most))
        if count == 0:
            return
        seed = self._algorithm.seed(progress)
        already_run = progress.episodes - (progress.history[-1].episodes if progress.history else 0)
        if already_run > 0:  # the rest of an iteration must not repeat its first episodes
            seed = _random.derive(seed, "rest", already_run)
        episodes = self.monitor.draw(
            source,
            self.policy,
            episodes=count,
            seed=seed,
            spec=self.spec,
            n_jobs=self.n_jobs,
            on_failure=functools.partial(self._keep_finished, one_at_a_time=source.width == 1),
        )
        self._progress = progress.with_pending(episodes)

    def _keep_finished(self, episodes: Episodes, one_at_a_time: bool) -> None:
        """Keep the episodes that had finished when the env raised an error.

        Of episodes that ran side by side, the first to finish are the short ones. Those may train,
        but must neither test a policy nor measure a floor.
        """
        if one_at_a_time:
            self._progress = self._progress.with_pending(episodes)
        else:
            progress = self._progress.with_counted(episodes).with_range_widened(episodes)
            self._progress = progress.with_training(episodes, self.settings, self._algorithm.search)

    def _iterate(self, remaining: float) -> Episodes:
        """Decide on a full iteration's episodes, and return them."""
        pending = concatenate(self._progress.pending)
        self._progress = dataclasses.replace(self._progress, pending=(pending,))  # frees the parts
        # An interruption spends no δ, and leaves the episodes pending.
        with self._algorithm.gate.transaction():
            self._progress, episodes = self._algorithm.iterate(
                self._progress, remaining=remaining, n_jobs=self.n_jobs
            )
        self.monitor.learner = self._progress.figures
        for warning in self._adviser.news(self._progress, self.gate, self.settings):
            warnings.warn(warning, stacklevel=3)
        return episodes

    def observe(self, episodes: Episodes) -> list[Decision]:
        """Learn from episodes that the agent's policies played elsewhere, and return the decisions.

        Episodes wait until they fill an iteration, so a call may bring no decision, or several.
        Give the agent every episode that began, and none in an earlier call than one that began
        before it. Those that it has seen before, or that none of its policies played, are left out
        with a warning.

        Args:
            episodes: Any number of them, from `collect`, `read_episodes` or `Episodes.from_steps`.

        Examples:
            >>> import safe_rl as srl
            >>> env = "SafeRL/SimpleGridworld-v0"
            >>> spec = srl.ReturnSpec.for_env(env)
            >>> agent = srl.Daedalus(srl.baseline_policy(env), None, -9.12, spec=spec, seed=0)
            >>> days = [srl.collect(env, agent.policy, 70, seed=day) for day in range(2)]
            >>> [len(agent.observe(day)) for day in days]
            [0, 1]
        """
        self._progress, left_out = admit(self._algorithm, self._progress, as_episodes(episodes))
        for warning in left_out:
            warnings.warn(warning, stacklevel=2)
        decisions = []
        with self.monitor.observing(name=type(self).__name__):
            while self._progress.missing == 0:
                taken = self._iterate(remaining=1.0)
                self.monitor.recent.add(taken)
                self.monitor.report(taken, log_interval=1)
                decisions.append(self._progress.history[-1].decision)
        return decisions

    def deploy(
        self,
        path: LocationLike | None,
        *,
        wait: float,
        default_reward: float | None = None,
        max_open: int = 1_000_000,
    ) -> "safe_rl.SafeDeployment":
        """Return a deployment that serves the running policy, logs its episodes and learns on.

        The deployment gets a copy of the agent, so this object does not follow it.

        Args:
            path: A new file or a `postgresql://` URL for the record; or None, to keep it in memory.
            wait: The seconds from an episode's start within which its rewards count.
            default_reward: The reward of a step that is never reported, such as 0 for no click.
                Without it, an episode with such a step counts against the candidate.
            max_open: The most episodes that may be waiting for rewards at once.

        Examples:
            >>> import safe_rl as srl
            >>> start = srl.TabularPolicy.from_probs([[0.5, 0.5]])
            >>> agent = srl.Daedalus(start, None, spec=srl.ReturnSpec(1, (0, 1)), seed=0)
            >>> live = agent.deploy("shop.db", wait=3600, default_reward=0.0)
            >>> step = live.act(0, episode="order-17")
            >>> live.reward("order-17", 1.0, done=True)
            'settled'
        """
        return safe_rl.SafeDeployment.of_agent(
            self._checkpoint(), path, wait=wait, default_reward=default_reward, max_open=max_open
        )

    def certify(self, episodes: int = 100) -> Bound:
        """Return a 1−δ lower bound on the running policy's expected return, from fresh episodes.

        The bound holds however many tests led to this policy. Each call runs new episodes, and has
        its own chance δ of being wrong. They are not counted or learnt from, but a measured range
        widens to cover any loss among them.

        Args:
            episodes: How many to run. More give a tighter bound.
        """
        source = self._required_source()
        episodes = _checks.count("episodes", episodes, least=2)
        calls = self._progress.certificates
        seed = _random.derive(self.settings.seed, "certificate", self.num_episodes)
        self._progress = dataclasses.replace(self._progress, certificates=calls + 1)
        with self.monitor.playing():
            bound, self._progress = certificate.certify(
                self._progress,
                source,
                episodes=episodes,
                delta=self.gate.options.delta,
                seed=_random.derive(seed, "call", calls),
                n_jobs=self.n_jobs,
            )
        return bound

    def summary(self) -> str:
        """Describe the run so far: its tests, what they certified, and the cause of any stall."""
        return summary.of_run(self._progress, self.gate, self.settings)

    def _learner(self) -> Any:
        return self._algorithm.search.learner(self.policy)

    def _reseed(self, seed: int) -> None:
        if seed != self.settings.seed:
            self.settings = dataclasses.replace(self.settings, seed=seed)
            self._algorithm = dataclasses.replace(self._algorithm, settings=self.settings)
            # The seed steers the search, and may have been chosen by the episodes that wait.
            self._progress = self._progress.without_untested()

    def get_env(self) -> VecEnv | None:
        """Return the env as an SB3 VecEnv, for callbacks, or None if the agent has no env."""
        if self._source is None:
            return None
        own = self.monitor.training_env(self._source)  # which also starts to watch for changes
        return own if self._normalisation.env is None else self._normalisation.env

    def set_env(self, env: EnvLike, force_reset: bool = True) -> None:
        """Give a loaded agent its env, or replace the env and drop any episodes awaiting a test.

        The floor and the range stay as they were measured.

        Args:
            env: Anything that `collect` takes.
            force_reset: Has no effect, because every iteration begins with a reset.
        """
        env = normalisation.adapted(env, self._progress.start)
        had_an_env = self._source is not None
        self._use(Source(env, self.policy, self.settings.n_envs, probe=self.settings.probe))
        if had_an_env:  # episodes of the old env cannot test a policy for this one
            self._progress = self._progress.in_another_env()
        self._normalisation = Normalisation.of(env, self._progress.start)

    def save(
        self,
        path: PathLike,
        exclude: Iterable[str] | None = None,
        include: Iterable[str] | None = None,
    ) -> None:
        """Write all that `load` needs to go on exactly.

        Args:
            path: The file; `.zip` is added to a bare name.
            exclude: As in SB3. Only what is never saved may be named, such as the env.
            include: As in SB3. Nothing can be added.
        """
        sb3_interface.check_saved_names(exclude, include)
        self._checkpoint().save(path)

    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(
            class_name=type(self).__name__,
            settings=self.settings,
            gate=self._algorithm.gate,
            search=self._algorithm.search,
            progress=self._progress,
            takes_normalised=self._normalisation.takes_normalised,
        )

    @classmethod
    def load(
        cls,
        path: PathLike,
        env: EnvLike | None = None,
        device: str = "auto",
        *,
        custom_objects: CustomObjects | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        n_jobs: int | None = None,
        probe: bool | None = None,
        verbose: int = 0,
        tensorboard_log: PathLike | None = None,
        **changes: object,
    ) -> "Daedalus":
        """Read a saved agent, of the class that saved it.

        Args:
            path: The file.
            env: Needed to go on learning.
            device: Where a learner trains.
            custom_objects: As in `load_policy`. Arguments of PPO among them count as `changes`.
            print_system_info: Whether to print the versions that are in use.
            force_reset: As in `set_env`.
            n_jobs: As in `collect`.
            probe: As in `collect`; by default, as it was saved.
            verbose: 1 prints a line for each decision.
            tensorboard_log: A folder for TensorBoard.
            **changes: New arguments of PPO such as `learning_rate`, `seed` or `stats_window_size`.
        """
        if print_system_info:
            sb3_interface.show_system_info()
        saved = checkpoint.load(path, custom_objects=custom_objects, device=device)
        asked = sb3_interface.LoadChanges.of(changes, custom_objects, saved.settings)
        saved = saved.reconfigured(asked.learner_kwargs, device)
        settings = saved.settings
        if probe is not None:
            settings = dataclasses.replace(settings, probe=_checks.flag("probe", probe))
        kind = getattr(safe_rl, saved.class_name) if saved.class_name in _OWN_CLASSES else cls
        agent: Daedalus = object.__new__(kind)  # `__init__` would start a new run
        agent._assemble(
            settings,
            saved.gate,
            saved.search,
            saved.progress,
            Normalisation.stored(saved.progress.start, saved.takes_normalised),
            n_jobs=n_jobs,
            verbose=verbose,
            tensorboard_log=tensorboard_log,
        )
        agent.monitor.recent = RecentEpisodes(asked.stats_window_size)
        agent.set_random_seed(asked.seed)
        if env is not None:
            agent.set_env(env)
        return agent


class Daedalus2(Daedalus):
    """`Daedalus2` is a `Daedalus` that tests at every iteration and never clears its test set.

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

    _fixed_holdout = holdout.KEEP_ALWAYS


def _count_or_infinity(name: str, value: int | None) -> float:
    return math.inf if value is None else _checks.count(name, value, least=0)
