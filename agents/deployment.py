"""A running policy that is replaced only by one that the gate has passed."""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from safe_rl import _archive, _checks, _random
from safe_rl._types import CustomObjects, EnvLike, Observation, PathLike, RngLike
from safe_rl.agents import proposals, snapshot
from safe_rl.agents.history import Event, State, stored_event
from safe_rl.agents.outcomes import Signals
from safe_rl.agents.serving import Server
from safe_rl.agents.simulator import Simulator
from safe_rl.agents.staging import Trial
from safe_rl.agents.watching import Terms, Watch
from safe_rl.constraints import ConstraintsLike, checked, to_state
from safe_rl.data.episodes import Episodes
from safe_rl.data.log import Log
from safe_rl.estimators.table import EstimatorLike
from safe_rl.gate import Decision, SafetyGate
from safe_rl.gate import record as records
from safe_rl.gate.budget import Budget
from safe_rl.policies import Policy
from safe_rl.policies.base import PolicyLike, Step
from safe_rl.policies.sb3 import as_policy
from safe_rl.policies.view import View
from safe_rl.returns import ReturnSpec, SpecLike, declared

Record = Event  # the name that the first release gave it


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
        path: A new file for the record, to which everything is committed before it takes effect.
            Any number of processes may then `load` it at once.
        n_envs: As in `collect`.
        n_jobs: As in `collect`.
        **gate_options: `constraints`, `estimator`, `bound`, `margin`, `budget` and `max_ratio` of
            `SafetyGate`. The signals that constraints need are collected.

    Attributes:
        gate: Remembers the episodes that it has tested, and the δ that it has spent.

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
        path: PathLike | None = None,
        n_envs: int | None = None,
        n_jobs: int | None = None,
        **gate_options: Unpack[GateOptions],
    ) -> None:
        if path is not None and os.path.exists(path):
            raise _taken(path)
        seed, policy = _random.resolve(seed), as_policy(incumbent).frozen()
        self.gate = gate = SafetyGate(rho_minus, delta, seed=seed, record=None, **gate_options)
        self._connect(policy, env, spec, n_envs, n_jobs)
        if self.spec is not None:
            gate.normalised_threshold(self.spec)
        terms = {"seed": seed, "spec": self.spec and dataclasses.asdict(self.spec)}
        first = snapshot.first(policy, terms | {"gate": gate.to_state()})
        try:
            self._attach(records.Record.create(path, snapshot.KIND, snapshot.fill, first))
        except records.Taken as error:
            raise _taken(path) from error

    def _connect(
        self, policy: Policy | None, env: Any, spec: Any, n_envs: int | None, n_jobs: int | None
    ) -> None:
        self._simulator = Simulator(env, policy, n_envs, self.gate.constraints)
        self.spec, self.n_jobs = declared(spec), n_jobs
        if policy is not None and self._simulator.env is not None:
            self.spec = self._simulator.source(policy).spec(spec)

    def _attach(self, record: records.Record) -> None:
        terms = record.database.get("terms")
        self._record, self._followed, self._server = record, State(), Server()
        self._trials: dict[int, Trial] = {}
        self._watch = Watch(self)
        self.seed, self.path = terms["seed"], record.path
        self.gate = SafetyGate(**terms["gate"]["settings"])
        self.gate._budget = Budget(record=record)
        record.follow(self._follow)

    def _follow(self, entry: records.Entry) -> None:
        self._followed = self._followed.after(entry)

    @property
    def _state(self) -> State:
        self._record.refresh()
        return self._followed

    @property
    def policy(self) -> Policy:
        """What runs now, whichever process decided that. Read it once an episode."""
        return self._record.policy(self._state.stack[-1])

    @property
    def history(self) -> list[Event]:
        """Every decision, rollback and alarm, oldest first."""
        return [self._event(plain) for plain in self._state.events]

    def _event(self, plain: dict[str, Any]) -> Event:
        return Event.from_dict(plain, plain["policy"] and self._record.policy(plain["policy"]))

    @property
    def trial(self) -> Trial | None:
        """The staged rollout in progress, if any."""
        entry = self._state.trial
        return None if entry is None else self._trial_of(entry)

    @property
    def watching(self) -> Watch | None:
        """The watch that `watch` began, if any, in whichever process."""
        return self._watch if self._watch._terms else None

    def policy_with(self, fingerprint: str) -> Policy:
        """A policy of this deployment, so that any process can go on with an episode of it.

        Args:
            fingerprint: That of a policy which runs, has run or has been on trial.
        """
        state = self._state
        for key in [*state.stack[::-1], *state.offered[::-1]]:
            if self._record.fingerprint(key) == fingerprint:
                return self._record.policy(key)
        raise ValueError(f"this deployment has no policy with the fingerprint {fingerprint!r:.40}")

    def record(self, ticket: str, outcome: ArrayLike, *, signals: Signals | None = None) -> str:
        """Report an episode to the trial or the watch that it began under, even one that is over.

        Args:
            ticket: An assignment's id, or what a watch's `start` gave.
            outcome: The episode's return, or the list of its rewards.
            signals: For constraints, each signal's sum or values, and what defines any subgroup.

        Returns:
            The status of that trial or watch.
        """
        trials = map(self._trial_of, self._state.trials[::-1])
        taker = next((t for t in trials if t._takes(ticket)), self._watch)
        return taker.record(ticket, outcome, signals=signals)

    def status(self) -> dict[str, object]:
        """What runs, since when and on what evidence; the δ spent; any trial and watch. As JSON."""
        with self._record.reading():
            state, trial, watch = self._state, self.trial, self.watching
            previous, running = [None, *map(self._record.fingerprint, state.stack[-2:])][-2:]
            return {
                "running": running,
                "since": state.since or self._record.database.get("terms").get("began"),
                "evidence": state.evidence,
                "previous": previous,
                "terms": self.gate.terms,
                "tests": self.gate.tests,
                "delta_spent": self.gate.delta_spent,
                "trial": trial and trial.summary(),
                "watch": watch and watch.summary(),
                "last_event": state.last_event,
            }

    def _trial_of(self, entry: records.Entry) -> Trial:
        if entry["index"] not in self._trials:
            self._trials.setdefault(entry["index"], Trial(self, entry))
        return self._trials[entry["index"]]

    def _verdict_of(self, trial: int) -> Decision | None:
        state = self._state
        at = state.verdicts.get(trial)
        return None if at is None else self._event(state.events[at]).decision

    def has_terms_of(self, other: "SafeDeployment") -> bool:
        """Whether both test the same return in the same way, seeds aside.

        Args:
            other: The deployment to compare with.
        """
        return self.gate.terms == other.gate.terms and self.spec == other.spec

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
        more = (deterministic, action_masks)
        return self._server.predict(self.policy, observation, state, episode_start, *more, rng=rng)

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
            reuse: As in `SafetyGate.test`.
        """
        return self._propose(candidate, episodes, data, blend, run_candidate, reuse)

    def _propose(
        self,
        offered: PolicyLike,
        episodes: int | None,
        data: Any,
        blend: bool,
        run_candidate: bool = False,
        reuse: bool = False,
        *,
        expected: Policy | None = None,
        prepare: Callable[[Decision, proposals.Grounds], object] = lambda *_: None,
    ) -> Decision:
        """`propose`, against the incumbent `expected`. If `prepare` fails, nothing is committed."""
        for name, value in (("blend", blend), ("run_candidate", run_candidate)):
            _checks.flag(name, value)
        if (episodes is None) == (data is None):
            raise ValueError("pass either episodes=, to run the incumbent, or data=")
        if run_candidate and (blend or data is not None):
            raise ValueError("run_candidate goes with episodes=, and not with data= or blend")
        self._require_no_trial()
        incumbent, candidate = expected or self.policy, as_policy(offered).frozen()
        if run_candidate:
            most = _checks.count("episodes", episodes, least=2)
            candidate, test = proposals.by_running(self, candidate, incumbent, most)
        else:
            how = (episodes, data, blend, reuse)
            candidate, test = proposals.off_policy(self, candidate, incumbent, *how)
        with self._record.transaction():  # other processes were not kept waiting for the above
            self._require_no_trial()
            if self.policy.fingerprint != incumbent.fingerprint:
                raise ValueError(
                    "the running policy was replaced meanwhile, so nothing was decided; "
                    "propose again, against the one that runs now"
                )
            decision, grounds = test()
            self._settle("propose", candidate, decision)
            prepare(decision, grounds)
        return decision

    def stage(
        self, candidate: PolicyLike, *, max_episodes: int = 1000, max_share: float = 1.0
    ) -> Trial:
        """Start a staged rollout, which needs no probabilities and so suits a greedy incumbent.

        Args:
            candidate: A policy, an SB3 model, a zip or an rl-zoo run.
            max_episodes: The candidate is withdrawn after this many episodes of its own.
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
        spec, seed = (
            self._live_spec(max_episodes),
            _random.derive(self.seed, "stage", self.gate.tests),
        )
        settings["spec"] = dataclasses.asdict(spec)
        settings["pivots"] = self._simulator.pivots(self.policy, 1000, seed, spec, self.n_jobs)
        with self._record.transaction():
            self._require_no_trial()
            key = self._record.keep(self._simulator.admit(candidate, self.policy))
            settings["seed"] = _random.derive(self.seed, "trial", self.gate.tests)
            settings["delta"] = self.gate.spend()
            entry = snapshot.begin_trial(self._record, self._state.stack[-1], key, settings)
        return self._trial_of(entry)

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
            patience: An episode stays the best return for good, if it is still unreported when
                so many later ones have begun.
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
        if not self._watch._goes_on_with(terms):
            spec = self._live_spec(1000)
            with self._record.transaction():
                if not self._watch._goes_on_with(terms):  # else another process was quicker
                    self._watch._begin(terms, spec)
        return self._watch

    def rollback(self) -> Policy:
        """Go back to the policy that ran before this one, and return it."""
        with self._record.transaction():
            self._require_no_trial()
            return self._record.policy(self._step_back(""))

    def _step_back(self, note: str) -> str:
        stack = self._state.stack
        if len(stack) == 1:
            raise ValueError("the first incumbent is running; there is nothing to roll back to")
        self._enter("rollback", self._record.fingerprint(stack[-2]), None, stack[:-1], note)
        self._watch._mark_rollback()
        return stack[-2]

    def _retreat(self, note: str) -> None:
        if trial := self.trial:
            trial.cancel()
        if len(self._state.stack) > 1:
            self._step_back(note)

    def _require_no_trial(self) -> None:
        if self._state.trial is not None:
            raise ValueError("a staged rollout is running; let it finish, or call trial.cancel()")

    def _check_env(self, policy: Policy) -> None:
        self._simulator.source(policy)

    def _live_spec(self, episodes: int) -> ReturnSpec:
        """For reported returns. Only the running policy plays to set an automatic range."""
        spec, evidence = self.spec, self._state.evidence
        if spec is None:
            raise ValueError("live episodes need a range of returns; give it an env, or spec=")
        if spec.seen != (0, 0):
            return spec
        if self._simulator.env is None and evidence and (last := evidence["bound"]["clipping"]):
            return spec.around(last["low"], last["high"])
        return self._simulator.measured(self.policy, episodes, self._seed(), spec, self.n_jobs)

    def _seed(self) -> int:
        """One that no process has had."""
        with self._record.transaction():
            seed = _random.derive(self.seed, "collection", self._state.collections + 1)
            self._record.append({"type": "collection"})
        return seed

    def _play(self, policy: Policy, episodes: int, seed: int, spec: ReturnSpec) -> Episodes:
        return self._simulator.play(policy, episodes, seed, spec, self.n_jobs)

    def _settle(self, action: str, candidate: Policy, decision: Decision) -> None:
        passed = [self._record.keep(p) for p in [decision.policy] if isinstance(p, Policy)]
        stack = (*self._state.stack, *passed)
        self._enter(action, candidate.fingerprint, decision, stack)
        if passed:
            self._watch._follow_the_policy()

    def _note(self, action: str, note: str) -> None:
        self._enter(action, None, None, None, note)

    def _enter(
        self,
        action: str,
        candidate: str | None,
        decision: Decision | None,
        stack: tuple[str, ...] | None,
        note: str = "",
    ) -> None:
        """With no stack, whatever runs goes on, though it was put there in this transaction."""
        old = self._record.database.get("running")
        new = stack[-1] if stack else old
        before, after = map(self._record.fingerprint, (old, new))
        event = stored_event(action, [before, candidate or after, after], decision, note)
        event["policy"] = new if decision else None
        self._record.append({"type": "event", "event": event, "stack": stack})
        self._record.mark_running(new)

    def save(self, path: PathLike) -> None:
        """Write one portable zip: the policies, the history, the gate's memory and any trial.

        Args:
            path: A new file, or an earlier one of this kind. The record's own path needs no saving.
        """
        if Path(path).resolve() == self.path:
            return
        if Path(path).is_file() and os.path.getsize(path) and _archive.kind(path) != snapshot.KIND:
            raise _taken(path)
        with self._record.reading():
            trial = self.trial and self.trial.to_state()
            content = snapshot.take(self._record, self._state, self.gate.to_state(), trial)
        _archive.save(path, snapshot.KIND, content)

    @classmethod
    def load(
        cls,
        path: PathLike,
        env: EnvLike | None = None,
        *,
        custom_objects: CustomObjects | None = None,
        n_envs: int | None = None,
        n_jobs: int | None = None,
    ) -> "SafeDeployment":
        """Go on from a record, beside any other process that holds it, or from a saved zip.

        A zip from a deployment that had a `path` becomes a record, and its original is kept.

        Args:
            path: The file.
            env: Needed to collect episodes.
            custom_objects: As in `load_policy`.
            n_envs: As in `collect`.
            n_jobs: As in `collect`.
        """
        record = _open(_archive.existing(path), custom_objects, always_durable=False)
        return cls._holding(record, env, n_envs, n_jobs)

    @classmethod
    def _holding(
        cls,
        record: records.Record,
        env: Any,
        n_envs: int | None,
        n_jobs: int | None,
        plays: bool = True,
    ) -> "SafeDeployment":
        live, spec = cls.__new__(cls), record.database.get("terms")["spec"]
        live._attach(record)
        live._connect(
            live.policy if plays else None, env, spec and ReturnSpec(**spec), n_envs, n_jobs
        )
        return live


def resume_or_start(
    path: Path,
    incumbent: PolicyLike,
    env: EnvLike | None,
    *,
    custom_objects: CustomObjects | None = None,
    **options: Any,
) -> SafeDeployment:
    """The deployment recorded at `path`, which must have these terms; or else a new one."""
    if not path.exists():
        with contextlib.suppress(records.Taken):  # another process was quicker
            return SafeDeployment(incumbent, env, path=path, **options)
    asked = SafeDeployment(incumbent, env, **options)
    record = _open(path, custom_objects, always_durable=True)
    live = SafeDeployment._holding(record, env, options.get("n_envs"), options.get("n_jobs"))
    if not live.has_terms_of(asked):
        raise ValueError(f"{path} was made with other settings; pass those, or start a new record")
    return live


def for_operators(path: Path, *, writing: bool) -> SafeDeployment:
    """A deployment that builds no env and no policy, and so needs none of the user's code."""
    content = None if writing else records.read_zip(path, snapshot.KIND)
    if content is None:
        record = _open(path, None, always_durable=True)
    else:
        record = records.Record.create(None, snapshot.KIND, snapshot.fill, content)
    return SafeDeployment._holding(record, None, None, None, plays=False)


def _open(path: Path, custom_objects: Any, *, always_durable: bool) -> records.Record:
    content = None if always_durable else records.read_zip(path, snapshot.KIND)
    if content is None or (content["autosave"] and os.access(path.parent, os.W_OK)):
        return records.Record.open(
            path, snapshot.KIND, snapshot.fill, custom_objects=custom_objects
        )
    held = records.Record.create(None, snapshot.KIND, snapshot.fill, content, custom_objects)
    if content["autosave"]:  # it can be served, but no change could be committed
        held.database.execute("PRAGMA query_only = ON")
    return held


def _taken(path: Any) -> records.Taken:
    if _archive.kind(path) == snapshot.KIND:
        return records.Taken(
            f"{path} exists, and its record would be lost; use SafeDeployment.load"
        )
    return records.Taken(
        f"{path} exists, and is damaged or is not a deployment's record; it was left as it is. "
        "Restore it from a copy, or name a new file"
    )
