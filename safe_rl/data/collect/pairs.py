"""Running several policies from the same seeds, so that their returns can be compared in pairs.

Two policies that meet the same noise differ less by luck, so a comparison needs fewer episodes.

Each copy of the env plays a single episode from each seed. If a copy went on to a second episode,
one policy would meet there the noise that the other policy had used in its first, longer episode.
The pairs would then depend on each other, which would void the bound.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from safe_rl import _parallel, _random
from safe_rl.data import ranges
from safe_rl.data.collect.rollout import draw, measured, run_block
from safe_rl.data.collect.source import Source
from safe_rl.data.episodes import Episodes
from safe_rl.data.returns import ReturnSpec
from safe_rl.policies.base import Policy

# A pilot runs half as many episodes as the comparison, within these limits, in only a few copies of
# the env. Each copy then plays several episodes, which can show noise that the copies share. The
# values are choices between the cost of the pilot and what it can find.
_SMALLEST_PILOT = 10
_LARGEST_PILOT = 40
_PILOT_COPIES = 8
_UNPAIRED = "The copies of this env share a generator, so each policy got seeds of its own."
# The attribute under which an env's error carries its block's finished returns out of a worker.
_FINISHED_RETURNS = "safe_rl_finished_returns"

Summary = TypeVar("Summary")
Remember: TypeAlias = Callable[[float, float], None]
"""A function that is given the lowest and the highest return seen under a measured range."""


def report_extreme_returns(remember: Remember, returns: np.ndarray, spec: ReturnSpec) -> None:
    """Give `remember` the lowest and the highest of `returns`, if the spec's range is measured.

    Raises:
        ValueError: If a return is below `worst_return`, or too large for any measured range.
    """
    if spec.automatic:
        low = float(returns.min())
        high = float(returns.max())
        ranges.covering(spec, low, high)  # called only for its checks
        remember(low, high)


@dataclass(frozen=True)
class _SeededPolicy:
    """This holds one policy of a comparison, its source of episodes and the seed of its noise."""

    source: Source
    policy: Policy
    seed: int


@dataclass(frozen=True)
class _BlockSummary:
    """This holds what a worker sends back from one policy's block of episodes."""

    returns: np.ndarray
    summary: Any
    assumptions: tuple[str, ...]


class Pairs:
    """A `Pairs` object runs each of several policies for the same numbered episodes.

    Building one runs a few pilot episodes, which check the env and measure any automatic range.
    `blocks` then runs the episodes that count.

    Args:
        arms: Each policy, with the source that has the env as that policy needs it.
        spec: The horizon and the limits of the return.
        episodes: How many episodes each policy may run at most.
        seed: The seed of all the randomness.
        n_jobs: How many worker processes to use.
        remember: This is told of the extreme returns as soon as they are known, so that a later
            error cannot make a loss be forgotten.

    Attributes:
        spec: The spec, with any automatic range measured on the pilots of all the policies.
        assumptions: What a result must state about the episodes so far, as the keys of a dict.
    """

    def __init__(
        self,
        arms: Sequence[tuple[Source, Policy]],
        spec: ReturnSpec,
        episodes: int,
        seed: int,
        n_jobs: int | None,
        remember: Remember,
    ) -> None:
        self._episodes = episodes
        self._n_jobs = n_jobs
        self._remember = remember
        self.spec = spec
        self.assumptions: dict[str, None] = {}
        self._run_pilots(arms, seed)

        sources = [source.with_separate_copies() for source, _ in arms]
        is_paired = len(arms) == 1 or all(source.seeds_each_copy() for source in sources)
        if not is_paired:
            self.assumptions[_UNPAIRED] = None
        self._policies = []
        for number, (_, policy) in enumerate(arms):
            env_seed = _random.derive(seed, "pairs", 0 if is_paired else number)
            self._policies.append(_SeededPolicy(sources[number], policy, env_seed))

    def blocks(self, summarise: Callable[[Episodes], Summary]) -> Iterator[list[Summary]]:
        """Run the episodes a block at a time. For each block, yield one summary for each policy.

        The workers call `summarise`, so that whole episodes need not be sent back. The number of
        workers does not change the episodes. The caller may stop at any block.
        """
        size = min(seeded.source.width for seeded in self._policies)
        starts = range(0, self._episodes, size)
        blocks = (range(start, min(start + size, self._episodes)) for start in starts)
        in_workers = all(seeded.source.runs_in_workers for seeded in self._policies)
        n_jobs = self._n_jobs if in_workers else 1
        n_policies = len(self._policies)
        # Only one block for each worker is played ahead, so that little is wasted by an early stop.
        while next_blocks := list(itertools.islice(blocks, _parallel.workers(n_jobs))):
            results = self._play(next_blocks, summarise, n_jobs)
            for first in range(0, len(results), n_policies):
                of_block = results[first : first + n_policies]
                self._take_note(of_block)
                yield [result.summary for result in of_block]

    def _run_pilots(self, arms: Sequence[tuple[Source, Policy]], seed: int) -> None:
        """Run a few episodes of each policy, to check its env and to measure an automatic range."""
        size = min(_LARGEST_PILOT, max(self._episodes // 2, _SMALLEST_PILOT))
        needs_range = self.spec.seen == (0, 0)
        for number, (source, policy) in enumerate(arms):
            if source.is_trusted and not needs_range:
                continue
            pilot = draw(
                source.with_separate_copies(_PILOT_COPIES),
                policy,
                episodes=size,
                seed=_random.derive(seed, "pilot", number),
                spec=self.spec,
                n_jobs=self._n_jobs,
                on_failure=lambda finished: report_extreme_returns(
                    self._remember, finished.returns, self.spec
                ),
            )
            self.assumptions |= dict.fromkeys(pilot.assumptions)
            report_extreme_returns(self._remember, pilot.returns, self.spec)
            self.spec = ranges.widened(self.spec, ranges.span(pilot))
        if self.spec.seen == (0, 0):  # rewards are rare, so look for longer
            source, policy = arms[0]
            self.spec = measured(
                source, policy, self._episodes, seed=seed, spec=self.spec, n_jobs=self._n_jobs
            )
        if self.spec.seen is not None:
            low, high = self.spec.seen
            self._remember(low, high)

    def _play(
        self, blocks: list[range], summarise: Callable[[Episodes], Any], n_jobs: int | None
    ) -> list[_BlockSummary]:
        """Play each block with each policy. Return the results by block, and then by policy."""
        jobs = list(itertools.product(blocks, range(len(self._policies))))
        play = functools.partial(_play_job, self._policies, self.spec, summarise)
        results: list[_BlockSummary] = []
        try:
            for result in _parallel.imap(play, jobs, n_jobs):
                results.append(result)
        except BaseException as error:
            self._take_note(results)
            finished_returns = vars(error).pop(_FINISHED_RETURNS, None)
            if finished_returns is not None:
                report_extreme_returns(self._remember, finished_returns, self.spec)
            raise
        return results

    def _take_note(self, results: list[_BlockSummary]) -> None:
        """Keep the results' assumptions, and tell `remember` of their extreme returns."""
        for result in results:
            self.assumptions |= dict.fromkeys(result.assumptions)
            report_extreme_returns(self._remember, result.returns, self.spec)


def _play_job(
    policies: list[_SeededPolicy],
    spec: ReturnSpec,
    summarise: Callable[[Episodes], Any],
    job: tuple[range, int],
) -> _BlockSummary:
    """Play one block with one policy. `job` holds the block and the policy's number."""
    block, number = job
    seeded = policies[number]
    finished: list[Episodes] = []
    try:
        data = run_block(
            seeded.source,
            seeded.policy,
            seed=seeded.seed,
            spec=spec,
            block=block,
            # One generator draws the actions of all the copies. If the policies shared its stream,
            # a draw that one used in some pair could be used by the other in a different pair.
            action_stream=f"actions {number}",
            on_failure=finished.append,
        )
    except Exception as error:
        if finished:
            vars(error)[_FINISHED_RETURNS] = finished[0].returns
        raise
    return _BlockSummary(
        returns=data.returns, summary=summarise(data), assumptions=data.assumptions
    )
