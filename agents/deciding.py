"""A candidate whose episodes are in, and the short step that decides on it."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from safe_rl.agents.proposals import Grounds, Test
from safe_rl.agents.store import Store
from safe_rl.gate import Decision
from safe_rl.policies import Policy


class _Rehearsed(Exception):
    """Ends a transaction that is not to be committed."""


@dataclass(frozen=True)
class Proposal:
    """A candidate that is ready for its test. Only that keeps other processes from writing.

    Attributes:
        incumbent: The fingerprint of the policy that it is to replace.
    """

    store: Store
    incumbent: str
    candidate: Policy
    test: Test

    def decide(
        self, before_commit: Callable[[Decision], object] = lambda decision: None
    ) -> tuple[Decision, Grounds]:
        """Test the candidate, and commit the decision unless `before_commit` raises."""
        with self.store.record.transaction():
            decision, grounds = self._test()
            self.store.settle("propose", self.candidate, decision)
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
        return self.test()
