"""The two ways to test a candidate: on the incumbent's episodes, or by running it.

Each does its slow work at once, and returns the step that must keep other processes waiting.
"""

from collections.abc import Callable
from typing import Any, Protocol

from safe_rl.agents.deployment.comparison import compare
from safe_rl.agents.deployment.store import Store
from safe_rl.data.collect.pairs import Pairs
from safe_rl.data.log import as_log
from safe_rl.data.returns import ReturnSpec
from safe_rl.evaluation.evidence import Evidence
from safe_rl.gate import Decision, Rung
from safe_rl.gate.sequential import OnPolicyTest, Runs
from safe_rl.improvement import find
from safe_rl.policies import Policy, point
from safe_rl.search.blend import Blend

Grounds = Evidence | Runs
Test = Callable[[], tuple[Decision, Grounds]]
_ALONE = "The candidate ran these episodes itself, until the test was settled."
_PAIRED = "Each episode is a pair: both policies ran from one seed, until the test was settled."


class Host(Protocol):
    """What a proposal needs of its deployment."""

    store: Store
    spec: ReturnSpec | None
    seed: int
    n_jobs: int | None


def off_policy(
    host: Host,
    offered: Policy,
    incumbent: Policy,
    episodes: Any,
    data: Any,
    blend: bool,
    reuse: bool,
) -> tuple[Policy, Test]:
    """Return the candidate as it would be kept, and its test on `data` or on fresh episodes."""
    simulator = host.store.simulator
    gate = host.store.gate
    candidate = simulator.admit(offered, incumbent)
    if episodes is not None:
        if candidate._is_a_point or incumbent._is_a_point:
            raise ValueError(point.REFUSAL)
        spec = simulator.source(incumbent).spec(host.spec)
        seed = host.store.next_seed()
        spec = simulator.measured(incumbent, episodes, seed, spec, host.n_jobs)
        if spec.seen is not None:
            gate.remember(*spec.seen)  # at once, in case the env fails later on
        data = simulator.play(
            incumbent, episodes, seed, spec, host.n_jobs, if_given_up=gate.remember
        )
    elif not _takes(host.spec, as_log(data).spec):
        raise ValueError("the data's ReturnSpec is not the deployment's; give both the same")
    if blend:
        found = find(Blend(candidate), incumbent, data, gate, host.seed)
        # Each blend is a new mixture, but all of them are tries of the policy on offer.
        name = candidate.fingerprint
        return candidate, lambda: found.test(gate, reuse=reuse, candidate_id=name)
    rungs = [Rung(candidate)]
    return candidate, lambda: gate.examine(rungs, data, incumbent=incumbent, reuse=reuse)


def _takes(own: ReturnSpec | None, spec: ReturnSpec) -> bool:
    own = own or spec
    return own == spec or (own.automatic and (own.horizon, 1) == (spec.horizon, spec.gamma))


def by_running(
    host: Host, offered: Policy, incumbent: Policy, episodes: int
) -> tuple[Policy, Test]:
    """Return the candidate as it would be kept, and the verdict on at most so many episodes."""
    simulator = host.store.simulator
    gate = host.store.gate
    spec = simulator.source(incumbent).spec(host.spec)
    candidate, wrapper_notes = simulator.admit_apart(offered, incumbent)
    compares = any(constraint.relative for constraint in gate.constraints)
    policies = (candidate, incumbent) if compares else (candidate,)
    arms = [(simulator.source(policy), policy) for policy in policies]
    seed = host.store.next_seed()
    try:
        with simulator.lock:
            pairs = Pairs(arms, spec, episodes, seed, host.n_jobs, remember=gate.remember)
            pivots = simulator.pivots(
                candidate, episodes, seed, pairs.spec, host.n_jobs, remember=gate.remember
            )
            spec = gate.widened(pairs.spec)
            gate.normalised_threshold(spec)  # a floor that is out of reach must cost no δ
            # δ is spent first, since a test that is given up has still had its chance to pass.
            delta = gate.spend(candidate=candidate)
            test = OnPolicyTest.start(
                gate, spec, delta=delta, max_episodes=episodes, paired=True, pivots=pivots
            )
            test, runs = compare(test, pairs)
    except Exception as error:
        error.add_note("The test was given up: nothing was deployed, and the incumbent runs on.")
        raise
    notes = (_PAIRED if compares else _ALONE, *wrapper_notes, *pairs.assumptions)
    return candidate, lambda: (test.conclude(gate, candidate, notes), runs)
