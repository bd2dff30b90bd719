"""The two ways to test a candidate: on the incumbent's episodes, or by running it.

Each does its slow work at once, and returns the step that must keep other processes waiting.
"""

from collections.abc import Callable
from typing import Any, Protocol

from safe_rl.agents.simulator import Simulator
from safe_rl.data.log import as_log
from safe_rl.data.pairs import Pairs
from safe_rl.evidence import Evidence
from safe_rl.gate import Decision, Rung, SafetyGate
from safe_rl.gate.sequential import Runs, SequentialTest
from safe_rl.improvement import find
from safe_rl.policies import Policy, point
from safe_rl.returns import ReturnSpec
from safe_rl.search.blend import Blend

Grounds = Evidence | Runs
Test = Callable[[], tuple[Decision, Grounds]]
_ALONE = "The candidate ran these episodes itself, until the test was settled."
_PAIRED = "Each episode is a pair: both policies ran from one seed, until the test was settled."


class Host(Protocol):
    """What a proposal needs of its deployment."""

    gate: SafetyGate
    spec: ReturnSpec | None
    seed: int
    n_jobs: int | None
    _simulator: Simulator

    def _seed(self) -> int: ...


def off_policy(
    host: Host,
    offered: Policy,
    incumbent: Policy,
    episodes: Any,
    data: Any,
    blend: bool,
    reuse: bool,
) -> tuple[Policy, Test]:
    """The candidate as it would be kept, and its test on `data` or on fresh episodes."""
    simulator, gate = host._simulator, host.gate
    candidate = simulator.admit(offered, incumbent)
    if episodes is not None:
        if candidate._is_a_point or incumbent._is_a_point:
            raise ValueError(point.REFUSAL)
        spec, seed = simulator.source(incumbent).spec(host.spec), host._seed()
        spec = simulator.measured(incumbent, episodes, seed, spec, host.n_jobs)
        data = simulator.play(incumbent, episodes, seed, spec, host.n_jobs)
    elif not _takes(host.spec, as_log(data).spec):
        raise ValueError("the data's ReturnSpec is not the deployment's; give both the same")
    if blend:
        found = find(Blend(candidate), incumbent, data, gate, host.seed)
        return candidate, lambda: found.test(gate, reuse=reuse)
    rungs = [Rung(candidate)]
    return candidate, lambda: gate.examine(rungs, data, incumbent=incumbent, reuse=reuse)


def _takes(own: ReturnSpec | None, spec: ReturnSpec) -> bool:
    own = own or spec
    return own == spec or (own.automatic and (own.horizon, 1) == (spec.horizon, spec.gamma))


def by_running(
    host: Host, offered: Policy, incumbent: Policy, episodes: int
) -> tuple[Policy, Test]:
    """The candidate as it would be kept, and the verdict on at most so many of its episodes."""
    simulator, gate = host._simulator, host.gate
    spec = simulator.source(incumbent).spec(host.spec)
    candidate, notes = simulator.admit_apart(offered, incumbent)
    policies = (candidate, incumbent) if gate._compares else (candidate,)
    arms, seed = [(simulator.source(policy), policy) for policy in policies], host._seed()
    try:
        with simulator.lock:
            pairs = Pairs(arms, spec, episodes, seed, host.n_jobs)
            pivots = simulator.pivots(candidate, episodes, seed, pairs.spec, host.n_jobs)
            test = SequentialTest(gate, pairs.spec, episodes, pivots)
            runs = test.run(pairs.batches(test.measure))
    except Exception as error:
        error.add_note("The test was given up: nothing was deployed, and the incumbent runs on.")
        raise
    notes = (_PAIRED if gate._compares else _ALONE, *notes, *pairs.assumptions)
    return candidate, lambda: (test.conclude(candidate, runs, notes), runs)
