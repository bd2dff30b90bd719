"""Running a deployment's agent on the episodes that have settled.

The slow work holds no lock. Each iteration is worked out on a copy of the gate's memory, and then
committed in one transaction, if nothing that it rested on has changed. So a learner may be killed,
or started twice: an iteration that is not committed has had no effect, and nobody has seen it.
"""

import contextlib
import dataclasses
import threading
import warnings
from dataclasses import dataclass

from safe_rl.agents.deployment import live_terms, succession
from safe_rl.agents.deployment.live import agent, assembly, curve, places
from safe_rl.agents.deployment.live.traffic import Traffic
from safe_rl.agents.deployment.live_terms import Standing
from safe_rl.agents.deployment.store import Store
from safe_rl.agents.learning import holdout, summary
from safe_rl.agents.learning.algorithm import Algorithm
from safe_rl.agents.learning.arrivals.admission import admit
from safe_rl.agents.learning.checkpoint import Checkpoint
from safe_rl.agents.learning.iteration import Iteration
from safe_rl.gate import Decision, SafetyGate
from safe_rl.gate.ledger import DraftLedger

ACTION = "learn"  # of the history's events


@dataclass(frozen=True)
class _Basis:
    """What an iteration rests on. It may be committed only while all of this still holds."""

    version: str
    stack: tuple[str, ...]
    tests: int
    is_on_trial: bool


@dataclass(frozen=True)
class _Draft:
    """The agent after some more episodes, with what the record has yet to be told."""

    basis: _Basis
    agent: Checkpoint
    standing: Standing
    ledger: DraftLedger
    iteration: Iteration | None
    warnings: list[str]


class Learner:
    """Takes a deployment's settled episodes to its agent, an iteration at a time."""

    def __init__(self, store: Store, traffic: Traffic) -> None:
        self._store = store
        self._traffic = traffic
        self._documents = store.record.documents
        self._lock = threading.Lock()  # a search is not made for two threads at once
        self._loaded: tuple[str, Checkpoint] | None = None  # under its version

    def next_decision(self, until: int, n_jobs: int | None) -> Decision | None:
        """Commit an iteration on the episodes up to a number, or return None if it must wait."""
        with self._lock:
            while draft := self._draft(until, n_jobs):
                if not self._commit(draft):
                    continue
                for warning in draft.warnings:
                    warnings.warn(warning, stacklevel=4)
                if draft.iteration is not None:
                    return draft.iteration.decision
        return None

    def _basis(self, standing: Standing) -> _Basis:
        current = self._store.current
        return _Basis(
            version=standing.version,
            stack=current.stack,
            tests=self._store.gate.tests,
            is_on_trial=current.trial is not None,
        )

    def _draft(self, until: int, n_jobs: int | None) -> _Draft | None:
        """Work out the next iteration. Return None if it must wait, for episodes or for a trial."""
        store = self._store
        traffic = self._traffic
        with store.record.reading():
            standing = Standing.read(self._documents)
            basis = self._basis(standing)
            memory = store.gate.ledger.memory
        start = max(standing.taken, places.read(traffic.events, places.TAKEN))
        available = traffic.events.count_episodes(start.number, until)
        if basis.is_on_trial or available < standing.missing:
            return None
        saved = self._agent(standing.version)
        if saved is None:  # another learner has gone on meanwhile
            return self._draft(until, n_jobs)
        with store.record.reading():
            progress = agent.following(saved.progress, store, standing)
        if start != standing.taken:  # the record was restored, and has forgotten later tests
            progress = progress.without_untested()

        ledger = DraftLedger(memory)
        gate = SafetyGate.from_options(saved.gate.options, ledger)
        algorithm = Algorithm(saved.settings, gate, saved.search, holdout.TEST_ONCE)
        reader = assembly.Reader(traffic.events, traffic.terms, progress.spec, traffic.constraints)
        start, settled = reader.unpruned(start, until, progress.missing)
        if not settled:
            return None
        episodes = reader.as_episodes(settled, start)
        adviser = summary.Adviser(progress)
        adviser.news(progress, gate.at(progress.floor, progress.spec), saved.settings)  # old news
        progress, news = admit(algorithm, progress, episodes)
        iteration = None
        if progress.missing == 0:
            progress, _ = algorithm.iterate(progress, n_jobs=n_jobs)
            iteration = progress.history[-1]
            news += adviser.news(progress, gate.at(progress.floor, progress.spec), saved.settings)
        taken = assembly.place_after(start, settled)
        return _Draft(
            basis=basis,
            agent=dataclasses.replace(saved, progress=progress),
            standing=agent.standing_of(progress, taken, gate.tests),
            ledger=ledger,
            iteration=iteration,
            warnings=news,
        )

    def _agent(self, version: str) -> Checkpoint | None:
        """Return the agent in the record, or None if it no longer has that version."""
        if self._loaded is None or self._loaded[0] != version:
            with self._store.record.reading():
                if Standing.read(self._documents).version != version:
                    return None
                content = self._documents.get_bytes(live_terms.AGENT_KEY)
            custom_objects = self._store.record.policies.custom_objects
            self._loaded = (version, agent.from_bytes(content, custom_objects))
        return self._loaded[1]

    def _commit(self, draft: _Draft) -> bool:
        """Make a draft take effect, and return whether what it rested on still held."""
        store = self._store
        content = agent.to_bytes(draft.agent)
        with store.record.transaction():
            if self._basis(Standing.read(self._documents)) != draft.basis:
                return False
            draft.ledger.commit_to(store.gate.ledger)
            self._documents.put_bytes(live_terms.AGENT_KEY, content)
            self._documents.put(live_terms.STANDING_KEY, draft.standing.to_state())
            if draft.iteration is not None:
                self._enter(draft.iteration, draft.agent)
        with contextlib.suppress(OSError):  # the decision stands, and the next one moves this too
            places.advance(self._traffic.events, places.TAKEN, draft.standing.taken)
        self._loaded = (draft.standing.version, draft.agent)
        return True

    def _enter(self, iteration: Iteration, saved: Checkpoint) -> None:
        """Add an iteration to the curve, and to the history if it tested or left a policy."""
        decision = iteration.decision
        self._store.record.append(curve.entry_for(iteration))
        if iteration.went_back:
            note = f"{decision.bound.notes[0].capitalize()}."
            succession.go_back_to(self._store, saved.progress.policy.fingerprint, note=note)
        elif decision.tested:
            succession.apply_decision(
                self._store, decision, action=ACTION, candidate=decision.candidate or ""
            )
