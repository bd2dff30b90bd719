"""The range of returns for live episodes, which a trial or a watch fixes before it begins."""

from safe_rl.agents.deployment.simulator import Simulator, is_unmeasured
from safe_rl.agents.deployment.store import Store
from safe_rl.data.returns import ReturnSpec

# Live traffic has no fixed size, so it gets the pilots that a test of this many episodes would. The
# number is a choice, and equals the default `max_episodes` of a staged rollout.
NOMINAL_EPISODES = 1000


def live_spec(
    store: Store, simulator: Simulator, spec: ReturnSpec | None, *, episodes: int
) -> ReturnSpec:
    """Return the deployment's spec, with its range measured if it has to be.

    Only the running policy plays for that. With no env, the range of the test that passed the
    running policy is used.
    """
    if spec is None:
        raise ValueError("live episodes need a range of returns; give it an env, or spec=")
    if not is_unmeasured(spec):
        return spec
    evidence = store.evidence
    if simulator.env is None and evidence and evidence["bound"]["clipping"]:
        last_range = evidence["bound"]["clipping"]
        return spec.around(last_range["low"], last_range["high"])
    seed = store.next_collection_seed()
    measured = simulator.measure_range(store.policy, spec, episodes=episodes, seed=seed)
    if measured.seen is not None:
        store.gate.remember(low=measured.seen[0], high=measured.seen[1])
    return measured
