"""One bound on the policy that an agent runs, from fresh episodes of that policy's own."""

import dataclasses

from safe_rl import _random
from safe_rl.agents.learning.progress import Progress
from safe_rl.data import ranges
from safe_rl.data.collect.rollout import draw
from safe_rl.data.collect.source import Source
from safe_rl.data.episodes import Episodes
from safe_rl.data.returns import ReturnSpec
from safe_rl.evaluation.off_policy import hcope
from safe_rl.evaluation.results import Bound

# The episodes that set the range of an agent which has none yet. `collect` uses at least as many.
_PILOT = 20


def certify(
    progress: Progress, source: Source, episodes: int, delta: float, seed: int, n_jobs: int | None
) -> tuple[Bound, Progress]:
    """Return the bound, and the progress with any loss below its range remembered.

    The policy, the range and the number of episodes are all fixed before these episodes exist, so
    the bound holds at `delta` however the policy was chosen.
    """
    policy = progress.policy
    spec = progress.spec
    # Episodes that wait for a test may set this bound's range, though not the agent's own.
    for waiting in (progress.test, *progress.pending):
        if waiting is not None:
            spec = ranges.widened(spec, ranges.span(waiting))
    if spec.automatic and not progress.history:
        pilot = draw(source, policy, _PILOT, _random.derive(seed, "range"), spec, n_jobs)
        spec = ranges.widened(spec, ranges.span(pilot))
        progress = dataclasses.replace(progress, spec=_with_losses(progress.spec, pilot))
    fresh = draw(source, policy, episodes, seed, spec, n_jobs)
    # Every weight is 1, so plain importance sampling is the mean and sets no episode aside.
    bound = hcope(policy, fresh, delta, estimator="is")
    return bound, dataclasses.replace(progress, spec=_with_losses(progress.spec, fresh))


def _with_losses(spec: ReturnSpec, episodes: Episodes) -> ReturnSpec:
    """Lower a measured range to cover the episodes, if one of their returns lies below it."""
    if episodes.returns.min() >= spec.low:
        return spec
    lowest, _ = ranges.span(episodes)
    return ranges.widened(spec, (lowest, 0.0))
