"""`SafeDeployment`: a running policy that is replaced only by one that the gate has passed."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike

from safe_rl import _checks, _random
from safe_rl._types import CustomObjects, EnvLike, Observation, PathLike, RngLike
from safe_rl.agents.deployment import history, opening, rollbacks, snapshot, status, watching
from safe_rl.agents.deployment.history import Event
from safe_rl.agents.deployment.live import pruning
from safe_rl.agents.deployment.live.agent import first_snapshot
from safe_rl.agents.deployment.live.service import NOT_LIVE, Live
from safe_rl.agents.deployment.live_terms import Standing, is_live
from safe_rl.agents.deployment.proposals import Proposer
from safe_rl.agents.deployment.reports import Signals
from safe_rl.agents.deployment.serving import Predictor
from safe_rl.agents.deployment.settings import KIND, DeploymentSettings
from safe_rl.agents.deployment.simulator import Simulator, is_unmeasured
from safe_rl.agents.deployment.staging import Trial, Trials
from safe_rl.agents.deployment.store import Store
from safe_rl.agents.deployment.watching import Watch
from safe_rl.agents.learning.checkpoint import Checkpoint
from safe_rl.data.episodes import Episodes
from safe_rl.data.log import Log
from safe_rl.data.returns import AUTO, ReturnSpec, SpecLike, check_goes_with_auto
from safe_rl.gate import Decision, GateKeywords, GateOptions, SafetyGate
from safe_rl.gate.record import Record, Taken
from safe_rl.objectives.constraints import ConstraintsLike, checked
from safe_rl.policies import Policy, Step
from safe_rl.policies.base import PolicyLike
from safe_rl.policies.coercion import as_policy
from safe_rl.policies.storage import custom_objects_in
from safe_rl.policies.view import View
from safe_rl.storage import archive
from safe_rl.storage.database import LocationLike, is_taken, location


class SafeDeployment:
    """Serves one policy, the incumbent, until the gate certifies a candidate to replace it.

    Args:
        incumbent: The first policy to serve: a policy, an SB3 model, a zip or an rl-zoo run.
        env: Anything that `collect` takes. An rl-zoo run knows its own, and logged data needs none.
        rho_minus: The floor that a candidate's expected return must reach, in the env's units; or
            "incumbent" for the expected return of the policy that runs.
        delta: The chance that a test passes a policy that falls short.
        seed: The seed for collecting episodes, and for the coins of a staged rollout.
        spec: The definition and range of the return. It is needed unless `ReturnSpec.for_env`
            knows the env. With "auto", a few extra episodes measure a range before each test.
        worst_return: With spec="auto", the least return possible. Without it, a pass under a
            measured range is conditional on no return being lower than that range.
        probe: Whether to check that the env keeps no state from one episode to the next.
        path: A new file, or a `postgresql://` URL, for the record. Everything is committed to it
            before it takes effect, and any number of processes may then `load` it at once.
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
        delta: float = GateOptions.delta,
        *,
        seed: int | None = None,
        spec: SpecLike | None = None,
        worst_return: float | None = None,
        probe: bool = True,
        path: LocationLike | None = None,
        n_envs: int | None = None,
        n_jobs: int | None = None,
        **gate_options: Unpack[GateKeywords],
    ) -> None:
        _check_is_free(path)
        check_goes_with_auto(spec, worst_return)
        seed = _random.resolve(seed)
        policy = as_policy(incumbent).frozen()
        gate = SafetyGate(rho_minus, delta, seed=seed, record=None, **gate_options)
        gate.options.check_needs_no_log("a deployment")
        simulator = Simulator(
            env,
            running=policy,
            constraints=gate.options.constraints,
            n_envs=n_envs,
            n_jobs=n_jobs,
            probe=_checks.flag("probe", probe),
        )
        known_spec = simulator.resolve_spec(policy, spec, worst_return)
        if known_spec is not None:
            gate.normalised_threshold(known_spec)  # raises for a floor that is out of reach
        settings = DeploymentSettings(
            seed=seed,
            gate=gate.options.to_state(),
            spec=None if known_spec is None else dataclasses.asdict(known_spec),
            began=history.now(),
            automatic=spec == AUTO,
            worst_return=None if worst_return is None else float(worst_return),
            probe=probe,
        )
        store = _new_store(path, snapshot.initial(policy, settings, gate))
        self._attach(store, simulator, known_spec)

    @classmethod
    def of_agent(
        cls,
        agent: Checkpoint,
        path: LocationLike | None,
        *,
        wait: float,
        default_reward: float | None,
        max_open: int,
    ) -> Self:
        """Start a deployment that logs and learns. `Daedalus.deploy` is the way to call this.

        Args:
            agent: All that the agent would save.
            path: As in `Daedalus.deploy`.
            wait: As in `Daedalus.deploy`.
            default_reward: As in `Daedalus.deploy`.
            max_open: As in `Daedalus.deploy`.
        """
        _check_is_free(path)
        live = first_snapshot(agent, wait=wait, default_reward=default_reward, max_open=max_open)
        settings = DeploymentSettings(
            seed=agent.settings.seed,
            gate=agent.gate.options.to_state(),
            spec=dataclasses.asdict(agent.progress.spec),
            began=history.now(),
            automatic=agent.progress.spec.automatic,
            worst_return=agent.progress.spec.worst_return,
            probe=agent.settings.probe,
        )
        first_state = snapshot.initial(agent.progress.policy, settings, agent.gate)
        deployment = cls._of_store(_new_store(path, first_state | {"live": live}), None)
        deployment.store.record.policies.custom_objects = custom_objects_in(agent.progress.policy)
        return deployment

    def _attach(self, store: Store, simulator: Simulator, spec: ReturnSpec | None) -> None:
        """Set up the parts that a new deployment and a loaded one both have."""
        self.store = store
        self.proposer = Proposer(store, simulator, spec)
        self.spec = spec
        self.seed = store.settings.seed
        self.path = store.record.path
        self._simulator = simulator
        self._trials = Trials(store, simulator)
        self._predictor = Predictor()
        self._live = Live(store) if is_live(store.record.documents) else None
        self._watch = Watch(store) if self._live is None else Watch(store, self._live.feed.catch_up)

    def _latest_spec(self) -> ReturnSpec | None:
        """Return the spec, with whatever range the deployment's agent has measured by now."""
        if self._live is None or self.spec is None or not self.spec.automatic:
            return self.spec
        spec = Standing.read(self.store.record.documents).spec
        if is_unmeasured(spec) and self._simulator.env is None:
            raise ValueError(
                "the agent has not measured a range of returns yet; call this after learn has made "
                "a decision, or give the agent a ReturnSpec"
            )
        return spec

    def _required_live(self) -> Live:
        if self._live is None:
            raise ValueError(NOT_LIVE)
        return self._live

    @property
    def gate(self) -> SafetyGate:
        """The gate, which remembers the episodes that it has tested and the δ that it has spent."""
        return self.store.gate

    @property
    def policy(self) -> Policy:
        """The policy that runs now, whichever process decided that. Read it once an episode."""
        return self.store.policy

    @property
    def history(self) -> list[Event]:
        """Every decision, rollback and alarm, oldest first."""
        return [self.store.event(stored) for stored in self.store.past.events]

    @property
    def trial(self) -> Trial | None:
        """The staged rollout in progress, if any."""
        return self._trials.running

    @property
    def watching(self) -> Watch | None:
        """The watch, if any process has begun one with `watch`."""
        return None if self._watch.terms is None else self._watch

    @property
    def n_jobs(self) -> int | None:
        """The number of worker processes that collect episodes. It may be changed."""
        return self._simulator.n_jobs

    @n_jobs.setter
    def n_jobs(self, n_jobs: int | None) -> None:
        self._simulator.n_jobs = n_jobs

    def policy_with(self, fingerprint: str) -> Policy:
        """Return a policy of this deployment, so that any process can go on with its episode.

        Args:
            fingerprint: The fingerprint of a policy that runs, has run or has been on trial.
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
        return self._issuer_of(ticket).record(ticket, outcome, signals=signals)

    def _issuer_of(self, ticket: str) -> Trial | Watch:
        """Return the trial or the watch that gave out a ticket. The watch answers for any other."""
        with self.store.record.reading():
            for likely in (self.trial, self._watch):  # these two need no look at the history
                if likely is not None and likely.takes(ticket):
                    return likely
            for trial in self._trials.newest_first():
                if trial.takes(ticket):
                    return trial
        return self._watch

    def status(self) -> dict[str, object]:
        """Return as JSON what runs and why; the δ spent; and any trial, watch and episodes."""
        if self._live is None:
            return status.of(self.store, None)
        self._live.feed.catch_up()
        return status.of(self.store, self._live.traffic)

    def has_terms_of(self, other: "SafeDeployment") -> bool:
        """Return whether both deployments test the same return in the same way, seeds aside.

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
        """Return actions and a state, as SB3's `predict` does. Any thread may call it at any time.

        Args:
            observation: One observation, or a batch with a row for each env.
            state: What the last call for these envs returned.
            episode_start: Which rows begin an episode. Given this, every episode keeps to the
                policy that ran when it began. Without it, each call uses the one that runs now.
            deterministic: Changes nothing, as in `Policy.predict`.
            action_masks: Which actions are allowed.
            rng: A seed or a generator.
        """
        return self._predictor.predict(
            self.policy,
            observation,
            state,
            episode_start,
            deterministic=deterministic,
            action_masks=action_masks,
            rng=rng,
        )

    def act(
        self,
        observation: Observation,
        *,
        episode: str | int | None = None,
        key: str | int | None = None,
        unit: str | int | None = None,
        groups: Mapping[str, object] | None = None,
        rng: RngLike = None,
        state: View | None = None,
        action_masks: ArrayLike | None = None,
    ) -> Step:
        """Draw an action. With `episode`, it is in the record before this returns.

        An episode keeps the policy that ran when it began, with that policy's memory, in whichever
        process its steps land. Without `episode`, this calls `act` of the policy that runs now, and
        logs nothing.

        Args:
            observation: One observation. Without `episode`, it may be a batch.
            episode: The episode's id, in a deployment from `Daedalus.deploy`. A new id begins one.
            key: A name for this call within the episode. A call that is tried again with the same
                key gets the same action, and counts once.
            unit: At an episode's start, the id of the user or group that it belongs to.
            groups: At an episode's start, any values beside the observation that define subgroups.
            rng: A seed or a generator.
            state: Without `episode`, the state of the previous step of a policy with memory.
            action_masks: Which actions are allowed.
        """
        if episode is None:
            if not (key is None and unit is None and groups is None):
                raise ValueError("key=, unit= and groups= go with episode=; pass the episode's id")
            return self.policy.act(observation, rng=rng, state=state, action_masks=action_masks)
        if state is not None:
            raise ValueError("the record keeps an episode's state; leave state= out")
        live = self._required_live()
        step = live.traffic.act(
            observation,
            episode=episode,
            key=key,
            unit=unit,
            groups=groups,
            action_masks=action_masks,
            rng=rng,
        )
        live.feed.after_action()
        return step

    def reward(
        self,
        episode: str | int,
        reward: float,
        *,
        done: bool = False,
        signals: Mapping[str, float] | None = None,
        step: int | None = None,
        key: str | int | None = None,
    ) -> str:
        """Add a reward to a step that `act` has logged, at any time and from any process.

        Args:
            episode: The id that `act` was given.
            reward: It adds to whatever the step has had.
            done: Whether the episode has had its last step.
            signals: The step's value of each signal that a constraint limits. They add up too.
            step: Which of the episode's steps, counted from 0; by default the latest.
            key: A name for this call within the episode. One that is tried again counts once.

        Returns:
            "open"; "settled" if the episode is done and every step has reported; or "late" if it
            was settled before, so that this reward is counted in `status` and changes nothing.
        """
        live = self._required_live()
        outcome = live.traffic.reward(
            episode, reward, done=done, signals=signals, step=step, key=key
        )
        live.feed.after_report()
        return outcome

    def episodes(self) -> Episodes:
        """Return the logged episodes in start order, up to the first that is not settled."""
        return self._required_live().episodes()

    def learn(self) -> list[Decision]:
        """Run the agent on the episodes that have settled, and return its new decisions.

        Whatever passes runs in every process from then on. Any process may call this, beside any
        other, and may be killed at any moment. While a staged rollout runs, the episodes wait.
        """
        return self._required_live().learn(self.n_jobs)

    def export(self, folder: PathLike, *, older_than: float = 0, prune: bool = False) -> int:
        """Write the settled episodes that a folder lacks to Parquet files, and return their count.

        Args:
            folder: The folder, which `read_episodes` reads.
            older_than: Take only episodes that began at least so many seconds ago.
            prune: Take only episodes that the agent has had, and remove them from the record.
        """
        live = self._required_live()
        live.feed.catch_up()
        prune = _checks.flag("prune", prune)
        return pruning.export(
            self.store, live.traffic, Path(folder), older_than=older_than, prune=prune
        )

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
            episodes: How many fresh episodes of the incumbent to run. With `run_candidate`, it is
                the most to run of each policy.
            data: Logged episodes to use in place of fresh ones.
            blend: Find the largest step towards the candidate, as a mixture, that can be certified.
            run_candidate: Run the candidate itself until the test is settled. Against "incumbent",
                the incumbent runs from the same seeds. The candidate acts before it is certified,
                so this is for simulators only. Under a measured range it does not pass before 300
                episodes of the candidate, or all of `episodes` if they are fewer.
            reuse: As in `SafetyGate.test`.
        """
        proposal = self.proposer.prepare(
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
        """Start a staged rollout, in which the candidate gets a safe share of live episodes.

        It needs no action probabilities, and so suits a greedy incumbent.

        Args:
            candidate: A policy, an SB3 model, a zip or an rl-zoo run.
            max_episodes: The candidate is withdrawn after this many episodes of its own. Under a
                measured range it is not promoted before 300 of them, or all if they are fewer.
            max_share: A cap on the candidate's share of the traffic.
        """
        return self._trials.start(
            candidate, self._latest_spec(), max_episodes=max_episodes, max_share=max_share
        )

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
        """Watch whichever policy runs, and sound an alarm if its returns fall below a floor.

        A watch with these same terms goes on as it is, so every server may call this as it starts.
        A watch whose alarm was answered by a rollback begins anew, on the policy that now runs.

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
        terms = watching.checked_terms(
            self.gate,
            rho_minus=rho_minus,
            episodes=episodes,
            delta=delta,
            rollback=rollback,
            patience=patience,
            constraints=constraints,
        )
        if self._live is not None and constraints is not None:
            self._live.traffic.check_can_watch(checked(constraints))
        on_begin = self._live.feed.skip_episodes_so_far if self._live else lambda: None
        watching.ensure_watch(self.store, self._simulator, self._latest_spec(), terms, on_begin)
        return self._watch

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
        record = self.store.record
        with record.transaction():
            rollbacks.roll_back(self.store, leave)
            # Built before the commit: if that needs a class which is missing, nothing changes.
            return record.policies.get(record.running_key)

    def save(self, path: PathLike) -> None:
        """Write one portable zip: the policies, the history, the gate's memory and any trial.

        Args:
            path: A new file, or an earlier one of this kind. The record's own path needs no saving.
        """
        place = location(path)
        if (place.resolve() if isinstance(place, Path) else place) == self.path:
            return
        if Path(path).is_file() and os.path.getsize(path) and archive.kind(path) != KIND:
            raise _file_exists_error(path)
        events = None if self._live is None else self._live.traffic.events
        archive.save(path, KIND, snapshot.take(self.store, events))

    @classmethod
    def load(
        cls,
        path: LocationLike,
        env: EnvLike | None = None,
        *,
        custom_objects: CustomObjects | None = None,
        probe: bool | None = None,
        n_envs: int | None = None,
        n_jobs: int | None = None,
    ) -> Self:
        """Go on from a record, beside any other process that holds it, or from a saved zip.

        A zip from a deployment that had a `path` becomes a record, and its original is kept.

        Args:
            path: The record's file or URL, or the zip.
            env: The env, which is needed only to collect episodes.
            custom_objects: As in `load_policy`.
            probe: As in `SafeDeployment`; by default, what the record says.
            n_envs: As in `collect`.
            n_jobs: As in `collect`.
        """
        store = opening.load_store(archive.existing_location(path), custom_objects)
        return cls._of_store(store, env, probe=probe, n_envs=n_envs, n_jobs=n_jobs)

    @classmethod
    def _of_store(
        cls,
        store: Store,
        env: EnvLike | None,
        *,
        probe: bool | None = None,
        n_envs: int | None = None,
        n_jobs: int | None = None,
    ) -> Self:
        """Return the deployment that goes on from a store."""
        settings = store.settings
        policy = store.policy
        simulator = Simulator(
            env,
            running=policy,
            constraints=settings.gate_options.constraints,
            n_envs=n_envs,
            n_jobs=n_jobs,
            probe=settings.probe if probe is None else _checks.flag("probe", probe),
        )
        if settings.spec is not None:
            spec = simulator.resolve_spec(policy, ReturnSpec(**settings.spec))
        else:
            asked: SpecLike | None = "auto" if settings.automatic else None
            spec = simulator.resolve_spec(policy, asked, settings.worst_return)
        live: Self = cls.__new__(cls)
        live._attach(store, simulator, spec)
        return live


def _check_is_free(path: LocationLike | None) -> None:
    """Refuse a place for a new record that holds something already."""
    if path is not None and is_taken(location(path)):
        raise _file_exists_error(location(path))


def _new_store(path: LocationLike | None, first_state: dict[str, Any]) -> Store:
    """Return the store of a new record, which starts from a snapshot."""
    place = None if path is None else location(path)
    try:
        return Store(Record.create(place, KIND, snapshot.fill, first_state))
    except Taken as error:  # another process was quicker
        raise _file_exists_error(place or "") from error


def _file_exists_error(path: LocationLike) -> Taken:
    """Return the error for a file that a new record, or a saved zip, must not replace."""
    if archive.kind(path) == KIND:
        return Taken(f"{path} exists, and its record would be lost; use SafeDeployment.load")
    return Taken(
        f"{path} exists, and is damaged or is not a deployment's record; it was left as it is. "
        "Restore it from a copy, or name a new file"
    )
