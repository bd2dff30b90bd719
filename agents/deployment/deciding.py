"""A proposal in two steps: the slow work on episodes, and the short one that decides."""

import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from safe_rl import _checks
from safe_rl.agents.deployment import proposals
from safe_rl.agents.deployment.proposals import Grounds, Test
from safe_rl.agents.deployment.store import Store
from safe_rl.data.log import Log, as_log
from safe_rl.gate import Decision
from safe_rl.policies import Policy
from safe_rl.policies.base import PolicyLike
from safe_rl.policies.sb3 import as_policy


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


PendingProposal = Proposal


def prepare_proposal(
    live: proposals.Host,
    candidate: PolicyLike,
    *,
    episodes: int | None,
    data: Log | None,
    blend: bool,
    run_candidate: bool,
    reuse: bool = False,
    incumbent: Policy | None = None,
) -> Proposal:
    """Do the slow part of `propose`, against `incumbent` or else the policy that runs now."""
    _checks.flag("blend", blend)
    _checks.flag("run_candidate", run_candidate)
    if (episodes is None) == (data is None):
        raise ValueError("pass either episodes=, to run the incumbent, or data=")
    if run_candidate and (blend or data is not None):
        raise ValueError("run_candidate goes with episodes=, and not with data= or blend")
    live.store.require_no_trial()
    incumbent = incumbent or live.store.policy
    offered = as_policy(candidate).frozen()
    worst_return = live.spec.worst_return if live.spec else live.store.settings.worst_return
    if data is not None and worst_return is not None:
        data = _with_worst_return(as_log(data), worst_return)
    if run_candidate:
        most = _checks.count("episodes", episodes, least=2)
        admitted, test = proposals.by_running(live, offered, incumbent, most)
    else:
        admitted, test = proposals.off_policy(
            live, offered, incumbent, episodes=episodes, data=data, blend=blend, reuse=reuse
        )
    return Proposal(live.store, incumbent=incumbent.fingerprint, candidate=admitted, test=test)


def _with_worst_return(data: Log, worst_return: float) -> Log:
    """Return a log whose measured range starts at the deployment's worst return."""
    if not data.spec.automatic or data.spec.worst_return == worst_return:
        return data
    episodes = data.in_memory()
    if episodes is None or data.spec.worst_return is not None:
        raise ValueError(
            f"the deployment has worst_return={worst_return:g}, and the data was not read with "
            "it; give both the same"
        )
    spec = dataclasses.replace(data.spec, worst_return=worst_return)
    spec.check_worst(episodes.returns)
    return dataclasses.replace(episodes, spec=spec)
