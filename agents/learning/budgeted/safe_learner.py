"""The `SafeLearner` class, which holds the user's model and the files."""

import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback
from tqdm.auto import tqdm

from safe_rl import _checks, _console, _random
from safe_rl._types import CustomObjects, EnvLike, Observation, PathLike, RngLike
from safe_rl.agents.learning.budgeted import certificate, environments, files, reporting, weights
from safe_rl.agents.learning.budgeted.budget import Budget, Conditions, check_pays_for
from safe_rl.agents.learning.budgeted.ledger import Ledger
from safe_rl.agents.learning.budgeted.referee import UNRECORDED_GROWTH, Referee
from safe_rl.agents.learning.budgeted.session import Session
from safe_rl.agents.learning.budgeted.state import Certified, LearnerState
from safe_rl.agents.learning.iteration import Iteration
from safe_rl.data.returns import ReturnSpec, SpecLike
from safe_rl.evaluation.results import Bound
from safe_rl.gate import GateOptions, SafetyGate
from safe_rl.gate.floors import Floor
from safe_rl.objectives.constraints import BEST, INITIAL, ConstraintsLike
from safe_rl.policies import Policy, storage
from safe_rl.policies.view import View
from safe_rl.storage import archive

if TYPE_CHECKING:
    import pandas as pd

KIND = "learner"
_DEFAULT_MARGIN = "10%"
_CHECK_EVERY = 500  # steps between looks at the weights, and between figures for the logger
_SAVE_EVERY = 300  # seconds between saves under `path`: a replay buffer takes a while to write


class SafeLearner:
    """Lets an SB3 model learn unchanged, for as long as its losses are paid for in advance.

    **The promise:** no run of consecutive episodes that ends with an uncertified one falls short of
    the floor by more than `loss_budget` in all. When the budget could not pay for one more episode
    at its worst, the certified policy plays, and what it earns above the floor refills the balance.
    From time to time a frozen copy of the learner is tested. Only a pass makes it the certified
    policy, and only a pass lifts the floor. Until the first pass the starting policy stands in,
    untested.

    Args:
        model: An SB3 or sb3-contrib model with its env, new or trained. It is trained in place.
        rho_minus: The floor: a return in the env's units; "initial" for the starting policy's level
            less the margin; or "best", which each pass lifts towards the learner's level less the
            margin. A level is a mean less two standard errors.
        delta: The chance that a test passes a policy that falls short.
        margin: With "initial" or "best", the loss that is tolerated: in return units, or as a
            share of the span from the lowest to the highest running total seen. It is "10%" unless
            given.
        loss_budget: In return units, or as a share such as "300%". "100%" is the distance from the
            worst return to the highest seen, which pays for one episode. The default pays for one
            episode in each env, and for two more.
        constraints: As in `SafetyGate`, with numbers as limits and without subgroups. Each has a
            budget of its own, and a multiplier in the learner's reward.
        constraint_budgets: One for each constraint, in its own units or as a share of the span of
            its `limits`. The default is as for `loss_budget`.
        deterministic: Certify the model as `predict(deterministic=True)` acts, and not as it
            samples.
        spec: What the return is. "auto" takes the env's own limits, or else measures a range.
        worst_return: With "auto", the least return that an episode can have. Without it, an episode
            below a measured range can overdraw the budget by its excess, and passes are
            conditional.
        budget: As in `SafetyGate`: whether δ is for each "test", or for the whole "run".
        path: A file to keep the agent in. It is written before each test and each promotion takes
            effect, every few minutes, and when `learn` ends or fails.
        seed: For the frozen policies' draws. The model keeps its own seed.
        verbose: 1 prints each decision, and a summary at the end of `learn`.

    Examples:
        >>> import safe_rl as srl
        >>> from stable_baselines3 import A2C
        >>> agent = srl.SafeLearner(A2C("MlpPolicy", "CartPole-v1", seed=0), seed=0).learn(500)
        >>> episodes = agent.episodes
        >>> bool((episodes.balance[episodes.actor != "certified"] >= 0).all())
        True
    """

    def __init__(
        self,
        model: BaseAlgorithm,
        rho_minus: float | str = BEST,
        delta: float = GateOptions.delta,
        *,
        margin: float | str | None = None,
        loss_budget: float | str | None = None,
        constraints: ConstraintsLike = (),
        constraint_budgets: Sequence[float | str | None] | None = None,
        deterministic: bool = True,
        spec: SpecLike = "auto",
        worst_return: float | None = None,
        budget: str = GateOptions.budget,
        path: PathLike | None = None,
        seed: int | None = None,
        verbose: int = 0,
    ) -> None:
        if not isinstance(model, OnPolicyAlgorithm | OffPolicyAlgorithm):
            raise ValueError(
                f"got a {type(model).__name__}; pass an SB3 model that steps its own env, such as "
                "PPO('MlpPolicy', env) or SAC('MlpPolicy', env)"
            )
        if isinstance(rho_minus, str) and rho_minus not in (INITIAL, BEST):
            raise ValueError(
                f"rho_minus is {rho_minus!r}, and a loss budget needs a number to pay against; "
                "pass a number, 'initial' or 'best'"
            )
        if margin is None:
            margin = _DEFAULT_MARGIN if isinstance(rho_minus, str) else 0.0
        elif not isinstance(rho_minus, str):
            raise ValueError("a margin goes with 'initial' or 'best'; lower rho_minus instead")
        options = GateOptions(
            rho_minus,
            delta,
            constraints=constraints,
            margin=margin,
            budget=budget,
            seed=_random.resolve(seed),
        )
        options.check_needs_no_log("SafeLearner")
        conditions = Conditions(
            spec=environments.spec_of(environments.raw_env(model), spec, worst_return),
            budgets=_budgets(loss_budget, constraint_budgets, options, model.n_envs),
        )
        self._deterministic = _checks.flag("deterministic", deterministic)
        if not deterministic and not weights.can_sample(model):
            raise ValueError(
                f"a {type(model).__name__} has no distribution over actions to certify; leave "
                "deterministic=False out"
            )
        self._algorithm = files.library_algorithm_of(model)
        start = weights.freeze(weights.Learner(model, self._deterministic))
        state = LearnerState(
            conditions=conditions,
            ledger=Ledger(accounts=len(conditions.budgets)),
            lineage=[Certified(start.policy, start.weights)],
            multipliers=[0.0] * len(options.constraints),
            starts_untrained=weights.is_untrained(model),
        )
        self._attach(model, state, SafetyGate.from_options(options), path, verbose)
        self._check_settings()
        if self.path is not None and self.path.exists():
            raise ValueError(
                f"{self.path} exists, and its balance would be lost; name a new file, or go on "
                "with SafeLearner.load(path, env, keep_saving=True)"
            )

    def _attach(
        self,
        model: BaseAlgorithm | None,
        state: LearnerState,
        gate: SafetyGate,
        path: PathLike | None,
        verbose: int,
    ) -> None:
        self._model = model
        self._state = state
        self._referee = Referee(state, gate, record=self._record)
        self.path = None if path is None else _with_suffix(path)
        self.verbose = verbose
        self._is_learning = False
        self._next_check = 0
        self._saved_at = time.monotonic()
        if self.path is not None:
            archive.check_writable(self.path)

    def _check_settings(self) -> None:
        """Refuse now the limits that nothing could pass, and budgets already known to be short."""
        referee = self._referee
        conditions = self._state.conditions
        self.gate.plan().check_reachable(conditions.spec)
        rho_minus = referee.gate.options.rho_minus
        if not isinstance(rho_minus, str) and not conditions.spec.conditional:
            conditions = dataclasses.replace(conditions, floor=rho_minus)
        terms = conditions.terms(referee.accounts)
        if conditions.budgets[0].share:  # it grows with the span, which has not been seen yet
            terms.budgets[0] = np.inf
        check_pays_for(terms, referee.accounts)

    @property
    def model(self) -> BaseAlgorithm:
        """The learner: the user's own model, which is not certified. Serve `to_sb3()` instead."""
        if self._model is None:
            raise ValueError("this agent was loaded without its learner; load it with env=")
        return self._model

    @property
    def policy(self) -> Policy:
        """The certified policy, or the starting one until a test has passed."""
        return self._referee.certified.policy

    @property
    def spec(self) -> ReturnSpec:
        """The return that is certified. A measured range widens as the run goes on."""
        return self._state.conditions.spec

    @property
    def gate(self) -> SafetyGate:
        """The gate, with the floor in force and the δ that it has spent."""
        return self._referee.gate.at(Floor(value=self._state.conditions.floor), self.spec)

    @property
    def history(self) -> list[Iteration]:
        """A record for each decision. Its `mean_return` is that of the policy which was judged."""
        return list(self._state.history)

    @property
    def episodes(self) -> "pd.DataFrame":
        """Every episode in start order, by which the promise can be checked.

        The columns are `actor` ("learner", "trial" or "certified"), `steps`, `return`, the `floor`,
        `budget` and `worst_return` in force when it began, the `balance` after it, and `finished`.
        An episode that an error cut short is not `finished`, and counts as the worst. A constraint
        on "cost" adds `cost`, `cost_budget` and `cost_balance`.
        """
        return reporting.episodes_table(self._state.ledger, self._referee.accounts)

    @property
    def within_limits(self) -> bool:
        """Whether the certified policy has passed a test of every constraint, if there are any."""
        return not self._referee.accounts or self._referee.certified.has_passed

    @property
    def num_timesteps(self) -> int:
        """The steps in the env so far, whoever took them."""
        return self._state.steps

    @property
    def num_episodes(self) -> int:
        """The episodes so far, whoever played them."""
        return len(self._state.ledger)

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = None,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Take that many more steps in the env, and then finish the episodes that are running.

        Every step counts, whoever takes it. The last test is timed to end with them, so one long
        call certifies more than many short ones.

        Args:
            total_timesteps: How many steps to take.
            callback: SB3 callbacks. Their `model` is the learner, which is not certified.
            log_interval: As in the model's own `learn`, whose default it keeps.
            tb_log_name: The TensorBoard run's name.
            reset_num_timesteps: Whether the model's own count and schedules start again, as in SB3.
                The balance, the floor and the δ spent always go on.
            progress_bar: Whether to show one.
        """
        model = self.model
        learner = weights.Learner(model, self._deterministic)
        steps = _checks.count("total_timesteps", total_timesteps, least=0)
        options: dict[str, Any] = {"reset_num_timesteps": reset_num_timesteps}
        if log_interval is not None:
            options["log_interval"] = log_interval
        if tb_log_name is not None:
            options["tb_log_name"] = tb_log_name
        with tqdm(total=steps, unit="step", disable=not progress_bar) as self._bar:
            session = Session(learner, self._referee, self._rng("actions"), self._after_step)
            self._is_learning = True
            self._first_step = self._state.steps
            self._save_own_copy(with_learner=self.path is not None and not self.path.exists())
            try:
                session.run(steps, callback, **options)
                weights.check_finite(model)
            except Exception as error:
                self._recover_from(error)
                raise
            finally:
                self._is_learning = False
                self._save_own_copy(with_learner=True)
        self._log_figures()
        model.logger.dump(model.num_timesteps)
        if self.verbose:
            _console.show(self.summary())
        return self

    def _rng(self, purpose: str, index: int = 0) -> np.random.Generator:
        seed = _random.derive(self._referee.gate.options.seed or 0, purpose, self._state.steps)
        return np.random.default_rng([seed, index])

    def _after_step(self) -> None:
        self._bar.update(self._state.steps - self._first_step - self._bar.n)
        if self._state.steps < self._next_check:
            return
        self._next_check = self._state.steps + _CHECK_EVERY
        weights.check_finite(self.model)
        self._log_figures()
        if time.monotonic() - self._saved_at > _SAVE_EVERY:
            self._save_own_copy(with_learner=True)

    def _log_figures(self) -> None:
        for name, value in reporting.figures(self._referee).items():
            self.model.logger.record(name, value)

    def _record(self, decision: Iteration | None) -> None:
        """Store the state before a change takes effect, and print the decision behind it."""
        self._save_own_copy(with_learner=False)
        if decision is not None and self.verbose:
            with tqdm.external_write_mode():
                _console.show(decision)

    def _recover_from(self, error: Exception) -> None:
        """If the learner has turned NaN, give it the certified weights and raise a clear error."""
        has_nan_weights = not weights.are_finite(self.model)
        if has_nan_weights or isinstance(error, weights.Diverged):
            weights.restore(self.model, self._referee.certified.weights)
        if has_nan_weights and not isinstance(error, weights.Diverged):
            raise weights.diverged("weights") from error

    def certify(self, episodes: int = 100) -> Bound:
        """Return a 1−δ lower bound on the certified policy's return, from fresh episodes.

        The bound holds however many tests led to this policy. Each call runs new episodes, and has
        its own chance δ of being wrong. They are not counted or learnt from, but a measured range
        widens to cover them.

        Args:
            episodes: How many to run. More give a tighter bound.
        """
        episodes = _checks.count("episodes", episodes, least=2)
        self._state.certificates += 1
        rng = self._rng("certificate", self._state.certificates)
        return certificate.certify(self._referee, environments.raw_env(self.model), episodes, rng)

    def summary(self) -> str:
        """Return the run so far in words: who took the steps, the tests and the balance."""
        return reporting.summary(self._referee)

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
        """Return the certified policy's action, and the state for the next call.

        Args:
            observation: One, or a batch. It is as the model's env gives it, under any VecNormalize.
                `agent.policy` always takes raw ones.
            state: For a policy with memory, what the last call returned.
            episode_start: Which rows begin an episode.
            deterministic: Changes nothing, since the policy acts as it was tested.
            action_masks: Which actions are allowed.
            rng: A seed or a generator.
        """
        if getattr(self.policy, "statistics", None) is not None:
            observation = environments.unnormalised(self.model, observation)
        return self.policy.predict(
            observation,
            state=state,
            episode_start=episode_start,
            deterministic=deterministic,
            action_masks=action_masks,
            rng=rng,
        )

    def to_sb3(self) -> BaseAlgorithm:
        """Return the certified policy as a model of the learner's class; see `Policy.to_sb3`."""
        return self.policy.to_sb3(algorithm=files.library_class(self._algorithm))

    def save(self, path: PathLike) -> None:
        """Write all that `load` needs to go on: the balance, the floor and the learner.

        The file holds no pickles, and is all that `load_policy` needs. The learner, its statistics
        and its replay buffer go into a folder `<name>.learner` beside it, in SB3's own formats.

        Args:
            path: The file; `.zip` is added to a bare name.
        """
        self._save(_with_suffix(path), with_learner=True)

    def _save_own_copy(self, *, with_learner: bool) -> None:
        if self.path is not None:
            self._save(self.path, with_learner=with_learner)
            if with_learner:
                self._saved_at = time.monotonic()

    def _save(self, path: Path, *, with_learner: bool) -> None:
        """Write the agent's file last, so that it never names weights which are not there."""
        model = self.model
        archive.check_replaceable(path)
        folder = files.folder_of(path)
        kept = {each.policy.fingerprint: each.weights for each in self._state.lineage}
        files.save_weights(folder, kept)
        if with_learner:
            files.save_model(folder, model)
        content = self._state.to_state() | {
            "gate": self._referee.gate.to_state(),
            "deterministic": self._deterministic,
            "algorithm": self._algorithm,
            "class": type(model).__name__,
            "model_steps": model.num_timesteps,
            "has_normaliser": model.get_vec_normalize_env() is not None,
            "was_learning": self._is_learning,
        }
        archive.save(path, KIND, content)
        files.drop_other_weights(folder, kept)

    @classmethod
    def load(
        cls,
        path: PathLike,
        env: EnvLike | None = None,
        *,
        custom_objects: CustomObjects | None = None,
        device: str = "auto",
        keep_saving: bool = False,
        verbose: int = 0,
    ) -> "SafeLearner":
        """Read a saved agent. A test that was running is over, and its δ stays spent.

        If the file was written in the middle of `learn`, later episodes may have been lost with the
        process. The balance is then taken to be empty.

        Args:
            path: The file.
            env: Needed to go on learning. It gets the saved statistics of any VecNormalize. SB3's
                files are then read too, and hold pickles: load only those that you trust.
            custom_objects: As in `load_policy`, and the learner's class if it is your own.
            device: Where the learner trains.
            keep_saving: Keep the agent in this file from now on, as `path` does for a new one.
            verbose: 1 prints each decision.
        """
        file = archive.existing(path)

        def read(content: dict[str, Any]) -> tuple[dict[str, Any], LearnerState, SafetyGate]:
            policies = storage.from_shelf(content["policies"], custom_objects)
            state = LearnerState.from_state(content, policies)
            return content, state, SafetyGate.from_state(content["gate"])

        content, state, gate = archive.load(file, {KIND: read})
        model = None
        if env is not None:
            folder = files.folder_of(file)
            model = files.load_model(
                folder,
                _learner_class(content, custom_objects or {}),
                env,
                has_normaliser=content["has_normaliser"],
                device=device,
            )
            model.num_timesteps = content["model_steps"]  # the learner's own files may be older
            environments.spec_of(environments.raw_env(model), state.conditions.spec, None)
            # SB3 has seeded the env as at the start of the run, which would replay its episodes.
            seed = _random.derive(gate.options.seed or 0, "env", state.steps + state.certificates)
            model.set_random_seed(seed % 2**31)
            for place, each in enumerate(state.lineage):
                stored = files.load_weights(folder, each.policy.fingerprint)
                state.lineage[place] = dataclasses.replace(each, weights=stored)
        agent = object.__new__(cls)
        agent._deterministic = content["deterministic"]
        agent._algorithm = content["algorithm"]
        agent._attach(model, state, gate, file if keep_saving else None, verbose)
        if content["was_learning"]:
            state.ledger.assume_debt(UNRECORDED_GROWTH * agent._referee.terms.budgets)
        return agent


def _learner_class(content: dict[str, Any], custom_objects: CustomObjects) -> Any:
    """Return the class of a saved agent's learner."""
    name = content["class"]
    if name in custom_objects:
        return custom_objects[name]
    if name != content["algorithm"][1]:
        raise ValueError(f"the learner is your own class; pass custom_objects={{{name!r}: {name}}}")
    return files.library_class(content["algorithm"])


def _with_suffix(path: PathLike) -> Path:
    return Path(path) if Path(path).suffix else Path(f"{path}.zip")


def _budgets(
    loss_budget: float | str | None,
    constraint_budgets: Sequence[float | str | None] | None,
    options: GateOptions,
    n_envs: int,
) -> tuple[Budget, ...]:
    """Return the return's budget, and then each constraint's."""
    count = len(options.constraints)
    given = [None] * count if constraint_budgets is None else constraint_budgets
    if not isinstance(given, list | tuple) or len(given) != count:
        raise ValueError(
            f"constraint_budgets is {constraint_budgets!r}; pass a list with one budget for each "
            f"of the {count} constraints"
        )
    others = [Budget.of("a constraint's budget", each, n_envs) for each in given]
    return (Budget.of("loss_budget", loss_budget, n_envs), *others)
