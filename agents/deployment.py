"""A running policy that is replaced only by one that the gate has passed."""

import dataclasses
import datetime
import functools
import importlib.metadata
import threading
from dataclasses import dataclass
from typing import Any

import numpy as np

from safe_rl import _archive, _checks, _random
from safe_rl._version import __version__
from safe_rl.agents.staging import Trial
from safe_rl.data.episodes import Episodes
from safe_rl.data.rollout import draw
from safe_rl.data.source import Source
from safe_rl.gate import Decision, SafetyGate
from safe_rl.improvement import split_and_test
from safe_rl.policies import Policy, storage
from safe_rl.policies.base import Step
from safe_rl.policies.sb3 import as_policy
from safe_rl.returns import ReturnSpec, declared
from safe_rl.search.ladder import blend_ladder

_BLEND_TRAINING = 0.15  # these episodes only order the mixtures and choose their estimators


@dataclass(frozen=True)
class Record:
    """One entry of a deployment's history.

    Attributes:
        action: "propose", "stage" or "rollback".
        incumbent, candidate, running: Fingerprints: before, on offer, and after.
        versions: Of the libraries that the decision rested on.
    """

    action: str
    time: str
    incumbent: str
    candidate: str
    running: str
    decision: Decision | None
    versions: dict[str, str]


@functools.cache
def versions() -> dict[str, str]:
    """The installed versions of this package and of those that compute probabilities."""
    names = ("numpy", "scipy", "gymnasium", "stable-baselines3", "torch")
    return {"daedalus-rl": __version__} | {n: importlib.metadata.version(n) for n in names}


class SafeDeployment:
    """Serves the incumbent until a candidate is certified.

    Args:
        incumbent: A policy, an SB3 model, a zip or an rl-zoo run.
        env: Anything that `collect` takes. An rl-zoo run knows its own; logged data needs none.
        rho_minus, delta: As in `SafetyGate`, whose other options are passed on too.
        path: A file that is rewritten at every decision, before the decision takes effect.
        spec, n_envs, n_jobs: As in `collect`.

    Attributes:
        gate: Remembers the episodes that it has tested, and the δ that it has spent.
        trial: The staged rollout in progress, if any.
    """

    def __init__(
        self,
        incumbent: Any,
        env: Any = None,
        rho_minus: float | str = "incumbent",
        delta: float = 0.05,
        *,
        seed: int | None = None,
        spec: ReturnSpec | None = None,
        path: _archive.PathLike | None = None,
        n_envs: int | None = None,
        n_jobs: int | None = None,
        **gate_options: Any,
    ) -> None:
        if path is not None and _archive.kind(path):
            raise ValueError(
                f"{path} exists, and its record would be lost; use SafeDeployment.load"
            )
        self.seed, self.path, self.n_jobs = _random.resolve(seed), path, n_jobs
        self.gate = SafetyGate(rho_minus, delta, seed=self.seed, **gate_options)
        self._stack: tuple[Policy, ...] = (as_policy(incumbent).frozen(),)
        self._history: tuple[Record, ...] = ()
        self._collections, self._lock = 0, threading.RLock()
        self.trial: Trial | None = None
        if env is None and self.policy.env_recipe:
            env = self.policy.env_recipe["id"]
        self._source = None if env is None else Source(env, self.policy, n_envs)
        self.spec = declared(spec) if self._source is None else self._source.spec(spec)
        if self._source is not None:
            self.policy.check_spaces(self._source.observation_space, self._source.action_space)
        if self.spec is not None:
            self.gate.normalised_threshold(self.spec)
        self._autosave()

    @property
    def policy(self) -> Policy:
        """What runs now. Read it once an episode, so that no episode straddles a swap."""
        return self._stack[-1]

    @property
    def history(self) -> list[Record]:
        """Every decision and rollback, oldest first."""
        return list(self._history)

    def has_terms_of(self, other: "SafeDeployment") -> bool:
        """Whether both test the same return in the same way, seeds aside."""
        ours, theirs = (live.gate.to_state()["settings"] | {"seed": 0} for live in (self, other))
        return ours == theirs and self.spec == other.spec

    def predict(self, observation: Any, *args: Any, **kwargs: Any) -> tuple[np.ndarray, Any]:
        """The running policy's `predict`. Safe to call from many threads, during a decision too."""
        return self.policy.predict(observation, *args, **kwargs)

    def act(self, observation: Any, **kwargs: Any) -> Step:
        """The running policy's `act`."""
        return self.policy.act(observation, **kwargs)

    def propose(
        self,
        candidate: Any,
        episodes: int | None = None,
        *,
        data: Episodes | None = None,
        blend: bool = False,
        run_candidate: bool = False,
        reuse: bool = False,
    ) -> Decision:
        """Test a candidate, and deploy whatever passes.

        Args:
            episodes: How many fresh episodes of the incumbent to run.
            data: Logged episodes to use instead.
            blend: Find the largest step towards the candidate, as a mixture, that can be certified.
            run_candidate: Run the candidate for those episodes. For simulators only.
            reuse: As in `SafetyGate.test`.
        """
        if (episodes is None) == (data is None):
            raise ValueError("pass either episodes=, to run the incumbent, or data=")
        if run_candidate and (self.gate.method.relative or blend or data is not None):
            raise ValueError(
                "run_candidate goes with episodes= and a numeric rho_minus, without blend"
            )
        with self._lock:
            incumbent, candidate = self.policy, self._admit(candidate)
            if data is None:
                data = self._collect(candidate if run_candidate else incumbent, episodes)
            elif self.spec is not None and getattr(data, "spec", self.spec) != self.spec:
                raise ValueError(
                    "the data's ReturnSpec is not the deployment's; give both the same"
                )
            if blend:
                find = functools.partial(blend_ladder, incumbent, candidate)
                decision, _ = split_and_test(
                    find, incumbent, data, self.gate, _BLEND_TRAINING, reuse=reuse
                )
            else:
                decision = self.gate.test(candidate, data, incumbent=incumbent, reuse=reuse)
            self._settle("propose", candidate, decision)
        return decision

    def stage(self, candidate: Any, *, max_episodes: int = 1000, max_share: float = 1.0) -> Trial:
        """Start a staged rollout, which needs no probabilities and so suits a greedy incumbent.

        Args:
            max_episodes: The candidate is withdrawn after this many episodes of its own.
            max_share: A cap on its share of the traffic.
        """
        if self.gate.method.relative or self.spec is None:
            raise ValueError(
                "stage needs a numeric rho_minus below the incumbent's value, and an env or spec=; "
                "build the deployment with them"
            )
        state = {
            "spec": dataclasses.asdict(self.spec),
            "max_episodes": _checks.count("max_episodes", max_episodes),
            "max_share": _checks.fraction("max_share", max_share, closed=True),
            "arms": {},
            "open": {},
        }
        with self._lock:
            candidate = self._admit(candidate)
            state |= {
                "seed": _random.derive(self.seed, "trial", self.gate.tests),
                "delta": self.gate.spend(),
            }
            self.trial = Trial(self, candidate, state)
            self._autosave()
            return self.trial

    def rollback(self) -> Policy:
        """Go back to the policy that ran before this one, and return it."""
        with self._lock:
            self._require_no_trial()
            if len(self._stack) == 1:
                raise ValueError("the first incumbent is running; there is nothing to roll back to")
            self._commit("rollback", self._stack[-2], None, self._stack[:-1])
            return self.policy

    def _require_no_trial(self) -> None:
        if self.trial is not None:
            raise ValueError("a staged rollout is running; let it finish, or call trial.cancel()")

    def _admit(self, candidate: Any) -> Policy:
        self._require_no_trial()
        candidate, incumbent = as_policy(candidate).frozen(), self.policy
        candidate.check_spaces(incumbent.observation_space, incumbent.action_space)
        if candidate.env_recipe and incumbent.env_recipe not in (None, candidate.env_recipe):
            raise ValueError(
                "the two runs differ in their env, its arguments or its wrappers; "
                "compare policies that were trained on the same one"
            )
        return candidate

    def _collect(self, policy: Policy, episodes: Any) -> Episodes:
        if self._source is None or self.spec is None:
            raise ValueError("this deployment has no env; give it one, or pass data=")
        with self._lock:
            self._collections += 1
            seed = _random.derive(self.seed, "collection", self._collections)
            return draw(self._source, policy, episodes, seed, self.spec, self.n_jobs)

    def _settle(self, action: str, candidate: Policy, decision: Decision) -> None:
        self.trial = None
        self._commit(
            action, candidate, decision, self._stack + (decision.policy,) * decision.passed
        )

    def _commit(
        self, action: str, candidate: Policy, decision: Decision | None, stack: tuple[Policy, ...]
    ) -> None:
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        prints = (policy.fingerprint for policy in (self.policy, candidate, stack[-1]))
        history = (*self._history, Record(action, now, *prints, decision, versions()))  # type: ignore[call-arg, arg-type]
        if self.path is not None:
            _archive.save(self.path, "deployment", self._state(stack, history))
        self._stack, self._history = stack, history

    def _autosave(self) -> None:
        if self.path is not None:
            self.save(self.path)

    def save(self, path: _archive.PathLike) -> None:
        """Write the policies, the history, the gate's memory and any running trial, atomically."""
        with self._lock:
            _archive.save(path, "deployment", self._state(self._stack, self._history))

    def _state(self, stack: tuple[Policy, ...], history: tuple[Record, ...]) -> dict[str, Any]:
        passed = [r.decision.policy for r in history if r.decision]
        kept = [*passed, *stack, *([self.trial.candidate] if self.trial else [])]
        return {
            "policies": storage.to_shelf(kept),
            "stack": [policy.fingerprint for policy in stack],
            "running": stack[-1].fingerprint,
            "history": [
                vars(r) | {"decision": None if r.decision is None else r.decision.to_dict()}
                for r in history
            ],
            "gate": self.gate.to_state(),
            "seed": self.seed,
            "collections": self._collections,
            "spec": self.spec and dataclasses.asdict(self.spec),
            "trial": self.trial and [self.trial.candidate.fingerprint, self.trial.to_state()],
            "autosave": self.path is not None,
        }

    @classmethod
    def load(
        cls,
        path: _archive.PathLike,
        env: Any = None,
        *,
        custom_objects: dict[str, Any] | None = None,
        n_envs: int | None = None,
        n_jobs: int | None = None,
    ) -> "SafeDeployment":
        """Go on from a saved deployment. One built with `path=` keeps this file current."""

        def read(state: dict[str, Any]) -> SafeDeployment:
            policies = storage.from_shelf(state["policies"], custom_objects)
            options = {"seed": state["seed"], "spec": state["spec"] and ReturnSpec(**state["spec"])}
            live = cls(policies[state["running"]], env, n_envs=n_envs, n_jobs=n_jobs, **options)
            live.gate, live._collections = (
                SafetyGate.from_state(state["gate"]),
                state["collections"],
            )
            live._stack = tuple(policies[key] for key in state["stack"])
            for record in state["history"]:
                plain, policy = record["decision"], policies.get(record["running"])
                live._history += (
                    Record(**record | {"decision": plain and Decision.from_dict(plain, policy)}),
                )
            if state["trial"]:
                live.trial = Trial(live, policies[state["trial"][0]], state["trial"][1])
            live.path = _archive.existing(path) if state["autosave"] else None
            return live

        return _archive.load(path, {"deployment": read})
