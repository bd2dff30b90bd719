"""A running policy that is replaced only by one that the gate has passed."""

import contextlib
import copy
import dataclasses
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from safe_rl import _archive, _checks, _random
from safe_rl._types import CustomObjects, EnvLike, Observation, PathLike, RngLike
from safe_rl.agents import snapshot
from safe_rl.agents.history import Event, State, stored_event
from safe_rl.agents.serving import Server
from safe_rl.agents.staging import Trial
from safe_rl.data.episodes import Episodes
from safe_rl.data.log import Log, as_log
from safe_rl.data.rollout import draw, measured
from safe_rl.data.source import Source
from safe_rl.estimators.table import EstimatorLike
from safe_rl.gate import Decision, SafetyGate
from safe_rl.gate import record as records
from safe_rl.gate.budget import Budget
from safe_rl.improvement import find
from safe_rl.policies import Policy
from safe_rl.policies.base import PolicyLike, Step
from safe_rl.policies.sb3 import as_policy
from safe_rl.policies.view import View
from safe_rl.returns import ReturnSpec, SpecLike, declared
from safe_rl.search.blend import Blend

Record = Event  # the name that the first release gave it


class GateOptions(TypedDict, total=False):
    """The options of `SafetyGate` that a deployment passes on."""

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
        **gate_options: `estimator`, `bound`, `margin`, `budget` and `max_ratio` of `SafetyGate`.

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
        gate = SafetyGate(rho_minus, delta, seed=seed, record=None, **gate_options)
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
        self, policy: Policy, env: Any, spec: Any, n_envs: int | None, n_jobs: int | None
    ) -> None:
        if env is None and policy.env_recipe:
            env = policy.env_recipe["id"]
        self._source, self.n_jobs = None if env is None else Source(env, policy, n_envs), n_jobs
        self._playing = threading.Lock()  # one env serves one collection at a time
        self.spec = declared(spec) if self._source is None else self._source.spec(spec)
        if self._source is not None:
            policy.check_spaces(self._source.observation_space, self._source.action_space)

    def _attach(self, record: records.Record) -> None:
        terms = record.database.get("terms")
        self._record, self._followed, self._server = record, State(), Server()
        self._trials: dict[int, Trial] = {}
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
        """Every decision and rollback, oldest first."""
        return [self._event(plain) for plain in self._state.events]

    def _event(self, plain: dict[str, Any]) -> Event:
        return Event.from_dict(plain, plain["policy"] and self._record.policy(plain["policy"]))

    @property
    def trial(self) -> Trial | None:
        """The staged rollout in progress, if any."""
        entry = self._state.trial
        return None if entry is None else self._trial_of(entry)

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
            deterministic: Ignored with a warning, as in `Policy.predict`.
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
            episodes: How many fresh episodes of the incumbent to run.
            data: Logged episodes to use instead.
            blend: Find the largest step towards the candidate, as a mixture, that can be certified.
            run_candidate: Run the candidate for those episodes. For simulators only.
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
        prepare: Callable[[Decision], object] = bool,
    ) -> Decision:
        """`propose`, against the incumbent `expected`. If `prepare` fails, nothing is committed."""
        for name, value in (("blend", blend), ("run_candidate", run_candidate)):
            _checks.flag(name, value)
        if (episodes is None) == (data is None):
            raise ValueError("pass either episodes=, to run the incumbent, or data=")
        if run_candidate and (self.gate.relative or blend or data is not None):
            raise ValueError(
                "run_candidate goes with episodes= and a numeric rho_minus, without blend"
            )
        self._require_no_trial()
        incumbent = expected or self.policy
        candidate = self._admit(offered, incumbent)
        if episodes is not None:  # other processes are not kept waiting for this
            data = self._collect(candidate if run_candidate else incumbent, episodes)
        elif not self._takes(as_log(data).spec):
            raise ValueError("the data's ReturnSpec is not the deployment's; give both the same")
        found = find(Blend(candidate), incumbent, data, self.gate, self.seed) if blend else None
        with self._record.transaction():
            self._require_no_trial()
            if self.policy.fingerprint != incumbent.fingerprint:
                raise ValueError(
                    "the running policy was replaced meanwhile, so nothing was tested; "
                    "propose again, against the one that runs now"
                )
            if found is not None:
                decision = found.test(self.gate, reuse=reuse)[0]
            else:
                decision = self.gate.test(candidate, data, incumbent=incumbent, reuse=reuse)
            self._settle("propose", candidate, decision)
            prepare(decision)
        return decision

    def _takes(self, spec: ReturnSpec) -> bool:
        own = self.spec or spec
        return own == spec or (own.automatic and (own.horizon, 1) == (spec.horizon, spec.gamma))

    def stage(
        self, candidate: PolicyLike, *, max_episodes: int = 1000, max_share: float = 1.0
    ) -> Trial:
        """Start a staged rollout, which needs no probabilities and so suits a greedy incumbent.

        Args:
            candidate: A policy, an SB3 model, a zip or an rl-zoo run.
            max_episodes: The candidate is withdrawn after this many episodes of its own.
            max_share: A cap on its share of the traffic.
        """
        if self.gate.relative or self.spec is None:
            raise ValueError(
                "stage needs a numeric rho_minus below the incumbent's value, and an env or spec=; "
                "build the deployment with them"
            )
        settings: dict[str, Any] = {
            "max_episodes": _checks.count("max_episodes", max_episodes),
            "max_share": _checks.fraction("max_share", max_share, closed=True),
        }
        spec = self.spec
        if spec.seen == (0, 0):  # only the incumbent may run before the trial has begun
            source, seed = self._env()[0], self._seed()
            with self._playing:
                spec = measured(source, self.policy, max_episodes, seed, spec, self.n_jobs)
        settings["spec"] = dataclasses.asdict(spec)
        with self._record.transaction():
            self._require_no_trial()
            key = self._record.keep(self._admit(candidate, self.policy))
            settings["seed"] = _random.derive(self.seed, "trial", self.gate.tests)
            settings["delta"] = self.gate.spend()
            entry = snapshot.begin_trial(self._record, self._state.stack[-1], key, settings)
        return self._trial_of(entry)

    def rollback(self) -> Policy:
        """Go back to the policy that ran before this one, and return it."""
        with self._record.transaction():
            self._require_no_trial()
            stack = self._state.stack[:-1]
            if not stack:
                raise ValueError("the first incumbent is running; there is nothing to roll back to")
            earlier = self._record.policy(stack[-1])
            self._enter("rollback", earlier, None, stack)
        return earlier

    def _require_no_trial(self) -> None:
        if self._state.trial is not None:
            raise ValueError("a staged rollout is running; let it finish, or call trial.cancel()")

    def _admit(self, offered: PolicyLike, incumbent: Policy) -> Policy:
        candidate = as_policy(offered).frozen()
        candidate.check_spaces(incumbent.observation_space, incumbent.action_space)
        if candidate.env_recipe and incumbent.env_recipe not in (None, candidate.env_recipe):
            raise ValueError(
                "the two runs differ in their env, its arguments or its wrappers; "
                "compare policies that were trained on the same one"
            )
        if self._source is not None and (lacking := self._source.lacks(candidate.env_recipe)):
            raise ValueError(
                f"the candidate runs under {', '.join(lacking)}, and the deployment's env does "
                "not, so a test here would not be of what runs; give the env those wrappers"
            )
        if incumbent.env_recipe and not candidate.env_recipe:  # it is tested in that env
            candidate = copy.copy(candidate)
            vars(candidate)["env_recipe"] = incumbent.env_recipe
        return candidate

    def _env(self) -> tuple[Source, ReturnSpec]:
        if self._source is None or self.spec is None:
            raise ValueError("this deployment has no env; give it one, or pass data=")
        return self._source, self.spec

    def _collect(self, policy: Policy, episodes: int) -> Episodes:
        (source, spec), seed = self._env(), self._seed()
        if spec.seen == (0, 0):
            with self._playing:
                spec = measured(source, policy, episodes, seed, spec, self.n_jobs)
        return self._play(policy, episodes, seed, spec)

    def _seed(self) -> int:
        """One that no process has had."""
        with self._record.transaction():
            seed = _random.derive(self.seed, "collection", self._state.collections + 1)
            self._record.append({"type": "collection"})
        return seed

    def _play(self, policy: Policy, episodes: int, seed: int, spec: ReturnSpec) -> Episodes:
        with self._playing:
            return draw(self._env()[0], policy, episodes, seed, spec, self.n_jobs)

    def _settle(self, action: str, candidate: Policy, decision: Decision) -> None:
        passed = [self._record.keep(p) for p in [decision.policy] if isinstance(p, Policy)]
        self._enter(action, candidate, decision, (*self._state.stack, *passed))

    def _enter(
        self, action: str, candidate: Policy, decision: Decision | None, stack: tuple[str, ...]
    ) -> None:
        prints = [p.fingerprint for p in (self.policy, candidate, self._record.policy(stack[-1]))]
        event = stored_event(action, prints, decision) | {"policy": stack[-1] if decision else None}
        self._record.append({"type": "event", "event": event, "stack": stack})
        self._record.mark_running(stack[-1])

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
        cls, record: records.Record, env: Any, n_envs: int | None, n_jobs: int | None
    ) -> "SafeDeployment":
        live, spec = cls.__new__(cls), record.database.get("terms")["spec"]
        live._attach(record)
        live._connect(live.policy, env, spec and ReturnSpec(**spec), n_envs, n_jobs)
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
