"""The first half of a proposal: the slow work of collecting episodes and searching for a blend.

It takes place outside any transaction, so that it keeps no other process waiting.
"""

import dataclasses
import functools
from dataclasses import dataclass

from safe_rl import _checks
from safe_rl.agents.deployment import compatibility
from safe_rl.agents.deployment.comparison import compare
from safe_rl.agents.deployment.deciding import FinalStep, PendingProposal
from safe_rl.agents.deployment.simulator import Simulator
from safe_rl.agents.deployment.store import Store
from safe_rl.data import unreported
from safe_rl.data.collect.pairs import Pairs
from safe_rl.data.episodes import Episodes, as_episodes
from safe_rl.data.log import Log, as_log
from safe_rl.data.returns import ReturnSpec
from safe_rl.gate import Rung
from safe_rl.gate.sequential import OnPolicyTest
from safe_rl.improvement import find
from safe_rl.policies import Policy, point
from safe_rl.policies.base import PolicyLike
from safe_rl.policies.coercion import as_policy
from safe_rl.search.blend import BlendSearch

_ALONE = "The candidate ran these episodes itself, until the test was settled."
_PAIRED = "Each episode is a pair: both policies ran from one seed, until the test was settled."


@dataclass(frozen=True)
class Proposer:
    """Prepares the tests of a deployment's candidates.

    Attributes:
        spec: The deployment's spec. It is None if neither the user nor an env has given one.
    """

    store: Store
    simulator: Simulator
    spec: ReturnSpec | None

    def prepare(
        self,
        candidate: PolicyLike,
        *,
        episodes: int | None,
        data: Log | None,
        blend: bool,
        run_candidate: bool,
        reuse: bool = False,
        incumbent: Policy | None = None,
    ) -> PendingProposal:
        """Do all of `SafeDeployment.propose` up to the verdict.

        Args:
            incumbent: The policy to replace; by default, the one that runs now.
        """
        _checks.flag("blend", blend)
        _checks.flag("run_candidate", run_candidate)
        if (episodes is None) == (data is None):
            raise ValueError("pass either episodes=, to run the incumbent, or data=")
        if run_candidate and (blend or data is not None):
            raise ValueError("run_candidate goes with episodes=, and not with data= or blend")
        self.store.require_no_trial()
        incumbent = incumbent or self.store.policy
        policy = as_policy(candidate).frozen()
        if run_candidate:
            max_episodes = _checks.count("episodes", episodes, least=2)
            policy, final_step = self._on_policy(policy, incumbent, max_episodes)
        else:
            policy = compatibility.for_the_same_env(
                self.simulator, candidate=policy, incumbent=incumbent
            )
            if episodes is not None:
                if policy.traits.is_point_mass or incumbent.traits.is_point_mass:
                    raise ValueError(point.REFUSAL)
                log: Log = self._collect(incumbent, episodes)
            else:
                log = self._checked(as_log(data))
            final_step = self._off_policy(policy, incumbent, log, blend=blend, reuse=reuse)
        return PendingProposal(
            self.store, incumbent=incumbent.fingerprint, candidate=policy, final_step=final_step
        )

    def _collect(self, incumbent: Policy, episodes: int) -> Episodes:
        """Return fresh episodes of the incumbent. A pilot first measures the range, if need be."""
        gate = self.store.gate
        spec = self.simulator.source(incumbent).spec(self.spec)
        seed = self.store.next_collection_seed()
        spec = self.simulator.measure_range(incumbent, spec, episodes=episodes, seed=seed)
        if spec.seen is not None:  # remember it at once, in case the env fails later on
            gate.remember(low=spec.seen[0], high=spec.seen[1])
        return self.simulator.play(
            incumbent, spec, episodes=episodes, seed=seed, remember_on_failure=gate.remember
        )

    def _checked(self, log: Log) -> Log:
        """Return the user's log under any `worst_return`. Raise if it defines another return."""
        worst_return = self.spec.worst_return if self.spec else self.store.settings.worst_return
        if worst_return is not None:
            log = _with_worst_return(log, worst_return)
        if self.spec is not None and not _defines_the_same_return(self.spec, log.spec):
            raise ValueError("the data's ReturnSpec is not the deployment's; give both the same")
        return log

    def _off_policy(
        self, candidate: Policy, incumbent: Policy, log: Log, *, blend: bool, reuse: bool
    ) -> FinalStep:
        """Return the step that tests the candidate, or blends with it, on the incumbent's log."""
        gate = self.store.gate
        if not blend:
            rungs = [Rung(candidate)]
            return functools.partial(gate.examine, rungs, log, incumbent=incumbent, reuse=reuse)
        seed = self.store.settings.seed
        blends = find(BlendSearch(candidate), incumbent, as_episodes(log), gate, seed=seed)
        # Each blend is a new mixture, but all of them are tries of the policy on offer.
        return functools.partial(blends.test, gate, reuse=reuse, candidate_id=candidate.fingerprint)

    def _on_policy(
        self, offered: Policy, incumbent: Policy, max_episodes: int
    ) -> tuple[Policy, FinalStep]:
        """Run the candidate until its test is settled.

        Returns:
            The candidate as it would be deployed, and the step that gives the verdict.
        """
        simulator = self.simulator
        gate = self.store.gate
        spec = simulator.source(incumbent).spec(self.spec)
        candidate, wrapper_notes = compatibility.under_its_own_wrappers(
            simulator, candidate=offered, incumbent=incumbent
        )
        compares = gate.plan().compares
        policies = (candidate, incumbent) if compares else (candidate,)
        arms = [(simulator.source(policy), policy) for policy in policies]
        seed = self.store.next_collection_seed()
        try:
            with simulator.lock:
                pairs = Pairs(
                    arms, spec, max_episodes, seed, simulator.n_jobs, remember=gate.remember
                )
                pivots = simulator.choose_pivots(
                    candidate, pairs.spec, episodes=max_episodes, seed=seed, remember=gate.remember
                )
                spec = gate.widened(pairs.spec)
                gate.normalised_threshold(spec)  # raises for a floor out of reach, at no cost in δ
                # δ is spent first, since a test that is given up has still had its chance to pass.
                delta = gate.spend(candidate=candidate)
                test = OnPolicyTest.start(
                    gate.plan(),
                    spec,
                    delta=delta,
                    max_episodes=max_episodes,
                    paired=True,
                    pivots=pivots,
                )
                test, runs = compare(test, pairs)
        except Exception as error:
            error.add_note(
                "The test was given up: nothing was deployed, and the incumbent runs on."
            )
            raise
        notes = (_PAIRED if compares else _ALONE, *wrapper_notes, *pairs.assumptions)
        return candidate, lambda: (test.conclude(gate, candidate, notes), runs)


def _defines_the_same_return(deployment: ReturnSpec, log: ReturnSpec) -> bool:
    """Return whether a log's spec suits a deployment's. Under spec="auto", any range will do."""
    if log in (deployment, unreported.whole(deployment)):
        return True
    return deployment.automatic and log.horizon == deployment.horizon and log.gamma == 1


def _with_worst_return(log: Log, worst_return: float) -> Log:
    """Return a log whose measured range starts at the deployment's worst return."""
    if not log.spec.automatic or log.spec.worst_return == worst_return:
        return log
    episodes = log.in_memory()
    if episodes is None or log.spec.worst_return is not None:
        raise ValueError(
            f"the deployment has worst_return={worst_return:g}, and the data was not read with "
            "it; give both the same"
        )
    spec = dataclasses.replace(log.spec, worst_return=worst_return)
    spec.check_worst(episodes.returns)
    return dataclasses.replace(episodes, spec=spec)
