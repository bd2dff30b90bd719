"""Running several policies from the same seeds.

A copy of the env plays a single episode from each seed. Were it to go on, one policy's next episode
would meet noise that the other's last one had used, and the rows would depend on each other.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from safe_rl import _parallel, _random
from safe_rl.data import ranges
from safe_rl.data.episodes import Episodes
from safe_rl.data.rollout import draw, measured, run_block
from safe_rl.data.source import Source
from safe_rl.policies.base import Policy
from safe_rl.returns import ReturnSpec

_PILOT, _FEWEST, _PILOT_COPIES = 40, 10, 8  # enough turns a copy to show noise that they share
_UNPAIRED = "The copies of this env share a generator, so each policy got seeds of its own."


class Pairs:
    """Each policy in its own source. A few episodes run at once, to check the env and set a range.

    Attributes:
        spec: With any automatic range measured, on the episodes of all the policies.
        assumptions: What a result must state of the episodes so far.
    """

    def __init__(
        self,
        arms: Sequence[tuple[Source, Policy]],
        spec: ReturnSpec,
        episodes: int,
        seed: int,
        n_jobs: int | None,
    ) -> None:
        self._episodes, self._n_jobs, self.assumptions = episodes, n_jobs, dict[str, None]()
        size, unmeasured = min(_PILOT, max(episodes // 2, _FEWEST)), spec.seen == (0, 0)
        for number, (source, policy) in enumerate(arms):
            if unmeasured or not source.known:
                own_seed, few = _random.derive(seed, "pilot", number), source.plain(_PILOT_COPIES)
                pilot = draw(few, policy, size, own_seed, spec, n_jobs)
                self.assumptions |= dict.fromkeys(pilot.assumptions)
                spec = ranges.widened(spec, ranges.span(pilot)) if unmeasured else spec
        if spec.seen == (0, 0):
            spec = measured(*arms[0], episodes, seed, spec, n_jobs)
        sources = [source.plain() for source, _ in arms]
        paired = len(arms) == 1 or all(source.seeds_each_copy() for source in sources)
        self.assumptions |= {} if paired else {_UNPAIRED: None}
        seeds = [_random.derive(seed, "pairs", 0 if paired else n) for n in range(len(arms))]
        self._arms = list(zip(sources, (policy for _, policy in arms), seeds, strict=True))
        self.spec = spec

    def batches(self, measure: Callable[[Episodes], np.ndarray]) -> Iterator[np.ndarray]:
        """What `measure` gives for each episode, a column a policy. Workers do not change them."""
        size, n = min(source.width for source, *_ in self._arms), self._episodes
        blocks = (range(start, min(start + size, n)) for start in range(0, n, size))
        n_jobs = self._n_jobs if all(source.block for source, *_ in self._arms) else 1
        play = functools.partial(_play, self._arms, self.spec, measure)
        while some := list(itertools.islice(blocks, _parallel.workers(n_jobs))):
            for returns, assumptions in list(_parallel.imap(play, some, n_jobs)):
                self.assumptions |= dict.fromkeys(assumptions)
                yield returns


def _play(
    arms: list[tuple[Source, Policy, int]],
    spec: ReturnSpec,
    measure: Callable[[Episodes], np.ndarray],
    block: range,
) -> tuple[np.ndarray, list[str]]:
    # Each draws its actions from a stream of its own, since that one is shared among the copies.
    played = [
        run_block(source, policy, seed, spec, block, f"actions {number}")[0]
        for number, (source, policy, seed) in enumerate(arms)
    ]
    returns = np.stack([measure(data) for data in played], axis=1)
    return returns, [text for data in played for text in data.assumptions]
