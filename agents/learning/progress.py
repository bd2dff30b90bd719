"""The state of a Daedalus agent between two iterations."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from safe_rl import identity
from safe_rl.agents.learning import holding
from safe_rl.agents.learning.iteration import Iteration, drop_old_networks
from safe_rl.agents.learning.lineage import Lineage, Tenure, extended
from safe_rl.agents.learning.settings import AgentSettings
from safe_rl.data import ranges
from safe_rl.data.behavior import tag
from safe_rl.data.episodes import Episodes
from safe_rl.data.joining import concatenate
from safe_rl.data.returns import ReturnSpec
from safe_rl.gate import Decision, GateOptions
from safe_rl.gate.floors import Floor
from safe_rl.identity import runs
from safe_rl.policies import Policy
from safe_rl.search.base import Search
from safe_rl.search.proposal import Proposal


@dataclass(frozen=True)
class Progress:
    """A `Progress` holds all that an iteration changes, apart from the gate's ledger.

    It is immutable, so an iteration that is interrupted leaves the agent as it was.

    Attributes:
        lineage: The policies from the starting one to the one that runs.
        spec: The return that is certified. A measured range is as wide as the episodes so far have
            made it, leaving out those that wait for a test.
        size: How many episodes the iteration under way is to have.
        floor: What has been measured for the threshold.
        memory: What the search keeps between calls, such as a learner's critic and optimiser.
        figures: What the search last had to tell a logger. They are not saved.
        history: A record of each finished iteration.
        episodes: How many episodes have been collected.
        timesteps: How many steps those had.
        pending: The episodes that no iteration has taken yet, oldest first and in a few parts.
        train: The training set, which the search is given.
        test: The test set: the episodes that wait for a test.
        trained_on: The identities of all the episodes that a search has been given.
        observed: The identities with which episodes have come from outside, without their units.
        waited: How many iterations have passed since the last test.
        certificates: How often `certify` has been called.
    """

    lineage: Lineage
    spec: ReturnSpec
    size: int
    floor: Floor = field(default_factory=Floor)
    memory: dict[str, Any] | None = None
    figures: dict[str, float] = field(default_factory=dict)
    history: tuple[Iteration, ...] = ()
    episodes: int = 0
    timesteps: int = 0
    pending: tuple[Episodes, ...] = ()
    train: Episodes | None = None
    test: Episodes | None = None
    trained_on: identity.Ledger = ()
    observed: identity.Ledger = ()
    waited: int = 0
    certificates: int = 0

    # The policies.

    @property
    def start(self) -> Policy:
        """The policy that the agent started from."""
        return self.lineage[0].policy

    @property
    def running(self) -> Tenure:
        """The tenure of the policy that runs now."""
        return self.lineage[-1]

    @property
    def policy(self) -> Policy:
        """The policy that runs now."""
        return self.running.policy

    @property
    def policy_has_changed(self) -> bool:
        """Whether any iteration has deployed a policy."""
        return any(record.decision.deployed for record in self.history)

    def is_within_limits(self, options: GateOptions) -> bool:
        """Return whether the running policy is known to meet every constraint, if there are any."""
        return not options.constraints or self.running.within_limits

    def with_running(self, tenure: Tenure) -> "Progress":
        """Return the progress with a newer account of the running policy."""
        return dataclasses.replace(self, lineage=(*self.lineage[:-1], tenure))

    def deploying(self, policy: Policy, decision: Decision) -> "Progress":
        """Return the progress once a decision has made `policy` the one that runs."""
        return dataclasses.replace(self, lineage=extended(self.lineage, policy, decision))

    def marked(self, policy: Policy) -> Policy:
        """Return a candidate marked with the episodes it may depend on, which must not test it."""
        # A table's episodes are relabelled here, and other gates need the labels they came with.
        tables = runs.of_tables(self.observed)
        fitted_on = identity.merge(self.start.fitted_on, self.trained_on, tables)
        return policy.with_provenance(fitted_on=fitted_on)

    def marked_as_chosen(self, policy: Policy) -> Policy:
        """Return a policy that a test has picked, marked with any kept test episodes too."""
        policy = self.marked(policy)
        if self.test is None:
            return policy
        return policy.fitted((runs.as_runs(self.test.identities),))

    # The iteration under way.

    @property
    def missing(self) -> int:
        """How many more episodes the iteration under way needs."""
        return max(self.size - sum(len(part) for part in self.pending), 0)

    def own(self, episodes: Episodes) -> Episodes:
        """Return those of some episodes that the running policy played."""
        is_own = episodes.behaviors == tag(self.policy)
        return episodes if is_own.all() else episodes[is_own]

    def having_observed(self, identities: np.ndarray) -> "Progress":
        """Return the progress with more episodes that it will recognise if they come again."""
        observed = runs.extended(self.observed, identities[:, : identity.UNIT])
        return dataclasses.replace(self, observed=observed)

    def with_counted(self, episodes: Episodes) -> "Progress":
        """Return the progress with newly collected episodes in its totals."""
        return dataclasses.replace(
            self,
            episodes=self.episodes + len(episodes),
            timesteps=self.timesteps + len(episodes.rewards),
        )

    def with_pending(self, episodes: Episodes) -> "Progress":
        """Return the progress with more episodes for the iteration under way."""
        pending = _compacted((*self.pending, episodes))
        return dataclasses.replace(self.with_counted(episodes), pending=pending)

    def after_search(self, proposal: Proposal) -> "Progress":
        """Return the progress with the search's new memory, and its figures if it has any."""
        figures = proposal.figures or self.figures
        return dataclasses.replace(self, memory=proposal.memory, figures=figures)

    def with_record(self, record: Iteration) -> "Progress":
        """Return the progress with one more iteration in its history."""
        history = drop_old_networks((*self.history, record), running=self.policy)
        return dataclasses.replace(self, history=history)

    # The range and the floor. Only episodes that will never be tested may move them.

    def under_current_range(self, episodes: Episodes) -> Episodes:
        """Return the episodes with the measured range as it is now, which may have widened."""
        if not self.spec.automatic:
            return episodes
        return dataclasses.replace(episodes, spec=self.spec)

    def with_range_widened(self, episodes: Episodes) -> "Progress":
        """Return the progress with a range that covers these episodes. The floor stays."""
        seen = ranges.hull(self.floor.seen, ranges.span(episodes))
        floor = dataclasses.replace(self.floor, seen=seen)
        return dataclasses.replace(self, floor=floor, spec=ranges.widened(self.spec, seen))

    def with_floor_measured(self, episodes: Episodes, options: GateOptions) -> "Progress":
        """Return the progress with the floor and the range that follow from these episodes."""
        progress = self
        if episodes.behaviors[-1] != tag(self.policy):  # no other policy's level sets the floor
            progress = self.with_range_widened(episodes)
            episodes = self.own(episodes)
        if not len(episodes):
            return progress
        floor = progress.floor.after(episodes, options, allowed=self.is_within_limits(options))
        return dataclasses.replace(self, floor=floor, spec=ranges.widened(self.spec, floor.seen))

    def under_spec(self, spec: ReturnSpec) -> "Progress":
        """Return the progress with another spec of the same return, for all its episodes too."""

        def moved(episodes: Episodes) -> Episodes:
            return dataclasses.replace(episodes, spec=spec)

        return dataclasses.replace(
            self,
            spec=spec,
            pending=tuple(map(moved, self.pending)),
            train=self.train and moved(self.train),
            test=self.test and moved(self.test),
        )

    # The training set and the test set.

    def depending_on(self, episodes: Episodes) -> "Progress":
        """Return the progress with episodes that none of its later policies may be tested on."""
        ledger = runs.extended(self.trained_on, episodes.identities)
        return dataclasses.replace(self, trained_on=ledger)

    def with_training(
        self, episodes: Episodes, settings: AgentSettings, search: Search
    ) -> "Progress":
        """Return the progress with more training episodes, less the oldest."""
        parts = [episodes] if self.train is None else [self.train, episodes]
        train = holding.training_window(parts, settings, search, size=self.size, waited=self.waited)
        return dataclasses.replace(self.depending_on(episodes), train=train)

    def with_waiting(self, episodes: Episodes, settings: AgentSettings) -> "Progress":
        """Return the progress with more test episodes. Past the cap, the oldest go untested."""
        progress = dataclasses.replace(self, waited=self.waited + 1)
        if self.test is None:
            return dataclasses.replace(progress, test=episodes)
        cap = holding.max_waiting(settings, self.size, self.train)
        total = len(self.test) + len(episodes)
        kept = total
        if total > max(cap, len(episodes)):
            kept = max(cap - cap // 10, len(episodes))  # a tenth more go, so that this is seldom
            progress = progress.with_range_widened(holding.stretch(self.test, 0, total - kept))
        return dataclasses.replace(progress, test=holding.latest([self.test, episodes], kept))

    def in_another_env(self) -> "Progress":
        """Return the progress without the episodes that could no longer test a policy."""
        return self.with_running(self.running.afresh()).without_untested()

    def without_untested(self) -> "Progress":
        """Return the progress without the test set and the pending episodes."""
        progress = self
        for part in (self.test, *self.pending):
            if part is not None:
                progress = progress.with_range_widened(part)
        return dataclasses.replace(progress, test=None, pending=(), waited=0)


def _compacted(parts: Sequence[Episodes]) -> tuple[Episodes, ...]:
    """Join the last parts until sizes at least halve, so that few exist and few are copied."""
    kept = list(parts)
    while len(kept) > 1 and len(kept[-2]) < 2 * len(kept[-1]):
        kept[-2:] = [concatenate(kept[-2:])]
    return tuple(kept)
