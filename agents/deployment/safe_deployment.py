"""A running policy that is replaced only by one that the gate has passed."""

import contextlib
import dataclasses
import functools
import os
import types
from pathlib import Path
from typing import Any, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from safe_rl import _checks, _random
from safe_rl._types import CustomObjects, EnvLike, Observation, PathLike, RngLike
from safe_rl.agents.deployment import snapshot, status
from safe_rl.agents.deployment.deciding import prepare_proposal
from safe_rl.agents.deployment.history import Event
from safe_rl.agents.deployment.outcomes import Signals
from safe_rl.agents.deployment.serving import Server
from safe_rl.agents.deployment.simulator import Simulator
from safe_rl.agents.deployment.staging import Trial
from safe_rl.agents.deployment.store import Store
from safe_rl.agents.deployment.watching import Terms, Watch
from safe_rl.data.log import Log
from safe_rl.data.returns import AUTO, ReturnSpec, SpecLike, check_goes_with_auto, declared
from safe_rl.estimators.table import EstimatorLike
from safe_rl.gate import Decision, SafetyGate
from safe_rl.gate import record as records
from safe_rl.objectives.constraints import ConstraintsLike, checked, to_state
from safe_rl.policies import Policy
from safe_rl.policies.base import PolicyLike, Step
from safe_rl.policies.sb3 import as_policy
from safe_rl.policies.view import View
from safe_rl.storage import archive

_PILOT_FOR = 1000  # episodes: live traffic gets the pilot that a test of this size would


class GateOptions(TypedDict, total=False):
    """The options of `SafetyGate` that a deployment passes on."""

    constraints: ConstraintsLike
    estimator: EstimatorLike
    bound: str
    margin: float
    budget: str
    max_ratio: float | None


class SafeDeployment:
    """Serves the incumbent until a candidate is certified.

    Args:
        incumbent: A policy, an SB3 model, a zip or an rl-zoo run.
        env: Anything that `collect` takes. An rl-zoo run knows its own; logged data needs none.
        rho_minus: A return in the env's units, or "incumbent".
        delta: The chance that a test passes a policy that falls short.
        seed: For collecting, and for the coins of a staged rollout.
        spec: Needed unless `ReturnSpec.for_env` knows the env. With "auto", a few episodes of
            their own then set a range before each test.
        worst_return: With spec="auto", the least return possible. Without it, a pass under a
            measured range is conditional on no return being lower than that range.
        probe: Whether to check that the env keeps no state from one episode to the next.
        path: A new file for the record, to which everything is committed before it takes effect.
            Any number of processes may then `load` it at once.
        n_envs: As in `collect`.
        n_jobs: As in `collect`.
        **gate_options: `constraints`, `estimator`, `bound`, `margin`, `budget` and `max_ratio` of
            `SafetyGate`. The signals that constraints need are collected.

    Examples:
        >>> import safe_rl as srl
        >>> env = "SafeRL/SimpleGridworld-v0"
        >>> live = srl.SafeDeployment(srl.baseline_policy(env), env, seed=0, path="live.db")
        >>> candidate = srl.TabularPolicy.from_probs([[0.05, 0.45, 0.05, 0.45]] * 16)
        >>> live.propose(candidate, episodes=500).passed
        True
        >>> srl.SafeDeployment.load("live.db").policy.fingerprint == candidate.fingerprint
        True
    """

    def __init__(
        self,
        incumbent: PolicyLike,
        env: EnvLike | None = None,
        rho_minus: float | str = "incumbent",
        delta: float = 0.05,
        *,
        seed: int | None = None,
        spec: SpecLike | None = None,
        worst_return: float | None = None,
        probe: bool = True,
        path: PathLike | None = None,
        n_envs: int | None = None,
        n_jobs: int | None = None,
        **gate_options: Unpack[GateOptions],
    ) -> None:
        if path is not None and os.path.exists(path):
            raise _taken(path)
        check_goes_with_auto(spec, worst_return)
        seed = _random.resolve(seed)
        policy = as_policy(incumbent).frozen()
        gate = SafetyGate(rho_minus, delta, seed=seed, record=None, **gate_options)
        simulator = Simulator(env, policy, n_envs, gate.constraints, _checks.flag("probe", probe))
        known_spec = _spec_in(simulator, policy, spec, worst_return)
        if known_spec is not None:
            gate.normalised_threshold(known_spec)
        settings = snapshot.Settings(
            seed=seed,
            gate=gate.to_state()["settings"],
            spec=None if known_spec is None else dataclasses.asdict(known_spec),
            automatic=spec == AUTO,
            worst_return=None if worst_return is None else float(worst_return),
            probe=probe,
        )
        first = snapshot.first(policy, settings, gate.to_state())
        try:
            record = records.Record.create(path, snapshot.KIND, snapshot.fill, first)
        except records.Taken as error:
            raise _taken(path) from error
        self._attach(Store(record), simulator, known_spec, n_jobs)

    def _attach(
        self, store: Store, simulator: Simulator, spec: ReturnSpec | None, n_jobs: int | None
    ) -> None:
        store.simulator = simulator
        self.store = store
        self.spec = spec
        self.n_jobs = n_jobs
        self.seed = store.settings.seed
        self.path = store.record.path
        self._server = Server()
        self.proposer = types.SimpleNamespace(prepare=functools.partial(prepare_proposal, self))

    @property
    def gate(self) -> SafetyGate:
        """The gate, which remembers the episodes that it has tested and the δ that it has spent."""
        return self.store.gate

    @property
    def policy(self) -> Policy:
        """What runs now, whichever process decided that. Read it once an episode."""
        return self.store.policy

    @property
    def history(self) -> list[Event]:
        """Every decision, rollback and alarm, oldest first."""
        return [self.store.event(stored) for stored in self.store.past.events]

    @property
    def trial(self) -> Trial | None:
        """The staged rollout in progress, if any."""
        return self.store.trial

    @property
    def watching(self) -> Watch | None:
        """The watch that `watch` began, if any, in whichever process."""
        return self.store.watch if self.store.watch.terms else None

    def policy_with(self, fingerprint: str) -> Policy:
        """A policy of this deployment, so that any process can go on with an episode of it.

        Args:
            fingerprint: That of a policy which runs, has run or has been on trial.
        """
        return self.store.policy_with(fingerprint)

    def record(self, ticket: str, outcome: ArrayLike, *, signals: Signals | None = None) -> str:
        """Report an episode to the trial or the watch that it began under, even one that is over.

        Args:
            ticket: An assignment's id, or what a watch's `start` gave.
            outcome: The episode's return, or the list of its rewards.
            signals: For constraints, each signal's sum or values, and what defines any subgroup.

        Returns:
            The status of that trial or watch.
        """
        return self.store.taker_of(ticket).record(ticket, outcome, signals=signals)

    def status(self) -> dict[str, object]:
        """What runs, since when and on what evidence; the δ spent; any trial and watch. As JSON."""
        return status.of(self.store)

    def has_terms_of(self, other: "SafeDeployment") -> bool:
        """Whether both test the same return in the same way, seeds aside.

        Args:
            other: The deployment to compare with.
        """
        return (
            self.gate.terms == other.gate.terms
            and self.spec == other.spec
            and self.store.settings.worst_return == other.store.settings.worst_return
        )

    def predict(
        self,
        observation: Observation,
        state: object = None,
        episode_start: ArrayLike | None = None,
        deterministic: bool = False,
        action_masks: ArrayLike | None = None,
        *,
        rng: RngLike = None,
    ) -> tuple[np.ndarray, object]:
        """SB3's `predict`. Safe to call from many threads, during a decision too.

        Args:
            observation: One, or a batch with a row for each env.
            state: What the last call for these envs returned.
            episode_start: Which rows begin an episode. Given this, every episode keeps to the
                policy that ran when it began. Without it, each call uses the one that runs now.
            deterministic: Changes nothing, as in `Policy.predict`.
            action_masks: Which actions are allowed.
            rng: A seed or a generator.
        """
        return self._server.predict(
            self.policy, observation, state, episode_start, deterministic, action_masks, rng=rng
        )

    def act(
        self,
        observation: Observation,
        *,
        rng: RngLike = None,
        state: View | None = None,
        action_masks: ArrayLike | None = None,
    ) -> Step:
        """The running policy's `act`. To keep to one policy for an episode, hold on to `policy`.

        Args:
            observation: One, or a batch.
            rng: A seed or a generator.
            state: For a policy with memory, the previous step's.
            action_masks: Which actions are allowed.
        """
        return self.policy.act(observation, rng=rng, state=state, action_masks=action_masks)

    def propose(
        self,
        candidate: PolicyLike,
        episodes: int | None = None,
        *,
        data: Log | None = None,
        blend: bool = False,
        run_candidate: bool = False,
        reuse: bool = False,
    ) -> Decision:
        """Test a candidate, and deploy whatever passes.

        Args:
            candidate: A policy, an SB3 model, a zip or an rl-zoo run.
            episodes: How many fresh episodes of the incumbent to run; with `run_candidate`, the
                most of each policy.
            data: Logged episodes to use instead.
            blend: Find the largest step towards the candidate, as a mixture, that can be certified.
            run_candidate: Run the candidate, and against "incumbent" that one too from the same
                seeds, until the test is settled. It acts uncertified, so for simulators only.
                Under a measured range it does not pass before 300 episodes of the candidate, or
                all of `episodes` if they are fewer.
            reuse: As in `SafetyGate.test`.
        """
        proposal = prepare_proposal(
            self,
            candidate,
            episodes=episodes,
            data=data,
            blend=blend,
            run_candidate=run_candidate,
            reuse=reuse,
        )
        decision, _ = proposal.decide()
        return decision

    def stage(
        self, candidate: PolicyLike, *, max_episodes: int = 1000, max_share: float = 1.0
    ) -> Trial:
        """Start a staged rollout, which needs no probabilities and so suits a greedy incumbent.

        Args:
            candidate: A policy, an SB3 model, a zip or an rl-zoo run.
            max_episodes: The candidate is withdrawn after this many episodes of its own. Under a
                measured range it is not promoted before 300 of them, or all if they are fewer.
            max_share: A cap on its share of the traffic.
        """
        if any(c.relative and c.margin <= 0 for c in self.gate.constraints):
            raise ValueError(
                "against 'incumbent' only a margin can pay for the candidate's share; build the "
                "deployment with each margin= above 0, or with numbers for its limits"
            )
        settings: dict[str, Any] = {
            "max_episodes": _checks.count("max_episodes", max_episodes),
            "max_share": _checks.fraction("max_share", max_share, closed=True),
        }
        candidate = as_policy(candidate).frozen()
        store = self.store
        spec = self._live_spec(max_episodes)
        seed = _random.derive(self.seed, "stage", self.gate.tests)
        settings["pivots"] = store.simulator.pivots(
            self.policy, _PILOT_FOR, seed, spec, self.n_jobs, remember=self.gate.remember
        )
        with store.record.transaction():
            store.require_no_trial()
            admitted = store.simulator.admit(candidate, self.policy)
            settings["seed"] = _random.derive(self.seed, "trial", self.gate.tests)
            settings["spec"] = dataclasses.asdict(self.gate.widened(spec))
            settings["delta"] = self.gate.spend(candidate=admitted)
            entry = snapshot.begin_trial(
                store.record,
                incumbent=store.current.stack[-1],
                candidate=store.record.keep(admitted),
                state=settings,
            )
        return store.trial_of(entry)

    def watch(
        self,
        rho_minus: float | None = None,
        episodes: int = 100_000,
        *,
        rollback: bool = False,
        delta: float | None = None,
        patience: int = 1000,
        constraints: ConstraintsLike | None = None,
    ) -> Watch:
        """Watch whichever policy runs, for a fall below a floor.

        A watch with these same terms goes on as it is, so every server may call this as it starts.
        One whose alarm was answered by a rollback begins anew, on the policy that now runs.

        Args:
            rho_minus: The floor, in the env's units; by default the deployment's, if a number.
            episodes: The length of a period. After each, another begins with a new δ.
            rollback: On an alarm, withdraw any trial and go back to the policy that ran before.
            delta: The chance of a false alarm in a period; by default the deployment's.
            patience: An episode counts as the worst return once so many later ones have begun
                without its report. A late report replaces the worst, and the patience grows to
                twice the longest delay that the watch has seen.
            constraints: Limits to watch too, each a number; by default the deployment's.
        """
        if rho_minus is None and self.gate.relative:
            raise ValueError("a watch needs a floor in the env's units; pass rho_minus=")
        limits = self.gate.constraints[1:] if constraints is None else checked(constraints)
        if relative := [limit for limit in limits if limit.relative]:
            raise ValueError(
                f"a watch has no incumbent for '{relative[0]}'; pass constraints= with numbers"
            )
        terms = Terms(
            _checks.finite("rho_minus", self.gate.threshold if rho_minus is None else rho_minus),
            _checks.count("episodes", episodes),
            _checks.fraction("delta", self.gate.delta if delta is None else delta),
            _checks.flag("rollback", rollback),
            _checks.count("patience", patience),
            list(map(to_state, limits)),
        )
        watch = self.store.watch
        if not watch.goes_on_with(terms):
            spec = self._live_spec(_PILOT_FOR)
            with self.store.record.transaction():
                if not watch.goes_on_with(terms):  # else another process was quicker
                    watch.begin(terms, spec)
        return watch

    def rollback(self, *, leave: str | None = None) -> Policy:
        """Go back to the policy that ran before this one, and return the policy that then runs.

        No later rollback returns to the policy that was left, unless it was the first incumbent.

        Args:
            leave: The fingerprint of the policy to leave; by default, of the one that runs as this
                call begins. If the watch, a promotion or another rollback has replaced it, what
                runs now goes on. If it is the candidate of a staged rollout, that is withdrawn.
        """
        if leave is None:
            leave = self.store.fingerprint
        with self.store.record.transaction():
            self.store.roll_back(leave)
            # Built before the commit: if that needs a class which is missing, nothing changes.
            return self.store.record.policy(self.store.record.running_key)

    def _live_spec(self, episodes: int) -> ReturnSpec:
        """Return the spec of live episodes. Only the running policy plays to measure a range."""
        spec = self.spec
        if spec is None:
            raise ValueError("live episodes need a range of returns; give it an env, or spec=")
        if spec.seen != (0, 0):
            return spec
        simulator = self.store.simulator
        evidence = self.store.evidence
        if simulator.env is None and evidence and (last := evidence["bound"]["clipping"]):
            return spec.around(last["low"], last["high"])
        seed = self.store.next_seed()
        measured = simulator.measured(self.policy, episodes, seed, spec, self.n_jobs)
        if measured.seen is not None:
            self.gate.remember(low=measured.seen[0], high=measured.seen[1])
        return measured

    def save(self, path: PathLike) -> None:
        """Write one portable zip: the policies, the history, the gate's memory and any trial.

        Args:
            path: A new file, or an earlier one of this kind. The record's own path needs no saving.
        """
        if Path(path).resolve() == self.path:
            return
        if Path(path).is_file() and os.path.getsize(path) and archive.kind(path) != snapshot.KIND:
            raise _taken(path)
        store = self.store
        with store.record.reading():
            content = snapshot.take(
                store.record,
                store.current,
                store.past,
                gate=self.gate.to_state(),
                trial=self.trial and self.trial.to_state(),
            )
        archive.save(path, snapshot.KIND, content)

    @classmethod
    def load(
        cls,
        path: PathLike,
        env: EnvLike | None = None,
        *,
        custom_objects: CustomObjects | None = None,
        probe: bool | None = None,
        n_envs: int | None = None,
        n_jobs: int | None = None,
    ) -> "SafeDeployment":
        """Go on from a record, beside any other process that holds it, or from a saved zip.

        A zip from a deployment that had a `path` becomes a record, and its original is kept.

        Args:
            path: The file.
            env: Needed to collect episodes.
            custom_objects: As in `load_policy`.
            probe: As in `SafeDeployment`; by default, what the record says.
            n_envs: As in `collect`.
            n_jobs: As in `collect`.
        """
        store = Store.load(archive.existing(path), custom_objects)
        return cls._holding(store, env, probe=probe, n_envs=n_envs, n_jobs=n_jobs)

    @classmethod
    def _holding(
        cls, store: Store, env: Any, *, probe: bool | None, n_envs: int | None, n_jobs: int | None
    ) -> "SafeDeployment":
        settings = store.settings
        probe = settings.probe if probe is None else _checks.flag("probe", probe)
        constraints = SafetyGate.from_settings(settings.gate).constraints
        policy = store.policy
        simulator = Simulator(env, policy, n_envs, constraints, probe)
        if settings.spec is not None:
            spec = _spec_in(simulator, policy, ReturnSpec(**settings.spec), worst_return=None)
        else:
            asked: SpecLike | None = "auto" if settings.automatic else None
            spec = _spec_in(simulator, policy, asked, settings.worst_return)
        live = cls.__new__(cls)
        live._attach(store, simulator, spec, n_jobs)
        return live


def _spec_in(
    simulator: Simulator, policy: Policy, spec: SpecLike | None, worst_return: float | None
) -> ReturnSpec | None:
    """Return what a `spec=` argument stands for. Without an env, only a declared one is known."""
    if simulator.env is None:
        return declared(spec)
    return simulator.source(policy).spec(spec, worst_return)


def resume_or_start(
    path: Path,
    incumbent: PolicyLike,
    env: EnvLike | None,
    *,
    custom_objects: CustomObjects | None = None,
    **options: Any,
) -> SafeDeployment:
    """Return the deployment recorded at `path`, which must have these terms; or else a new one."""
    if not path.exists():
        with contextlib.suppress(records.Taken):  # another process was quicker
            return SafeDeployment(incumbent, env, path=path, **options)
    asked = SafeDeployment(incumbent, env, **options)
    store = Store.open(path, custom_objects)
    live = SafeDeployment._holding(
        store,
        env,
        probe=store.settings.probe and asked.store.settings.probe,
        n_envs=options.get("n_envs"),
        n_jobs=options.get("n_jobs"),
    )
    if not live.has_terms_of(asked):
        raise ValueError(f"{path} was made with other settings; pass those, or start a new record")
    return live


def _taken(path: Any) -> records.Taken:
    if archive.kind(path) == snapshot.KIND:
        return records.Taken(
            f"{path} exists, and its record would be lost; use SafeDeployment.load"
        )
    return records.Taken(
        f"{path} exists, and is damaged or is not a deployment's record; it was left as it is. "
        "Restore it from a copy, or name a new file"
    )
