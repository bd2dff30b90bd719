"""The second half of a proposal: the short step that tests a candidate and commits the verdict."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from safe_rl.agents.deployment import succession
from safe_rl.agents.deployment.store import Store
from safe_rl.evaluation.evidence import Evidence
from safe_rl.gate import Decision
from safe_rl.gate.arm_outcomes import Runs
from safe_rl.policies import Policy

Grounds: TypeAlias = Evidence | Runs
"""What a report draws: the samples from a log, or the episodes of a comparison."""
FinalStep: TypeAlias = Callable[[], tuple[Decision, Grounds]]
"""A function that asks the gate for its verdict, once all the episodes have been collected."""


class _Rehearsed(Exception):
    """Ends a transaction that is not to be committed."""


@dataclass(frozen=True)
class PendingProposal:
    """A candidate whose episodes are ready. Only its final step keeps other processes waiting.

    Attributes:
        incumbent: The fingerprint of the policy that the candidate is to replace.
    """

    store: Store
    incumbent: str
    candidate: Policy
    final_step: FinalStep

    def decide(
        self, before_commit: Callable[[Decision], object] = lambda decision: None
    ) -> tuple[Decision, Grounds]:
        """Test the candidate, and commit the decision unless `before_commit` raises."""
        with self.store.record.transaction():
            decision, grounds = self._test()
            succession.apply_decision(
                self.store, decision, action="propose", candidate=self.candidate.fingerprint
            )
            before_commit(decision)
        return decision, grounds

    def rehearse(self) -> tuple[Decision, Grounds]:
        """Return what `decide` would find now, and commit nothing.

        This spends no δ, so nobody may see the result unless `decide` then commits it.
        """
        with contextlib.suppress(_Rehearsed), self.store.record.transaction():
            result = self._test()
            raise _Rehearsed
        return result

    def _test(self) -> tuple[Decision, Grounds]:
        self.store.require_no_trial()
        if self.store.fingerprint != self.incumbent:
            raise ValueError(
                "the running policy was replaced meanwhile, so nothing was decided; "
                "propose again, against the one that runs now"
            )
        return self.final_step()
