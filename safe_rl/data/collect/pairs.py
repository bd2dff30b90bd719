"""Running several policies from the same seeds.

A copy of the env plays a single episode from each seed. Were it to go on, one policy's next episode
would meet noise that the other's last one had used, and the rows would depend on each other.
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

# A pilot gives each copy of the env enough turns to show any noise that the copies share.
_LARGEST_PILOT = 40
_SMALLEST_PILOT = 10
_PILOT_COPIES = 8
_UNPAIRED = "The copies of this env share a generator, so each policy got seeds of its own."
# The attribute under which an env's error carries its block's finished returns out of a worker.
_FINISHED_RETURNS = "safe_rl_finished_returns"

Summary = TypeVar("Summary")
Remember: TypeAlias = Callable[[float, float], None]
"""Is told the lowest and the highest return of episodes that ran under a measured range."""


def pass_on(remember: Remember, returns: np.ndarray, spec: ReturnSpec) -> None:
    """Tell `remember` of returns under a measured range. Raise if no such range could hold them."""
    if spec.automatic:
        low = float(returns.min())
        high = float(returns.max())
        ranges.covering(spec, low, high)
        remember(low, high)


@dataclass(frozen=True)
class _Player:
    """A policy, the env as it needs it, and the seed of the env's noise."""

    source: Source
    policy: Policy
    seed: int


@dataclass(frozen=True)
class _Played:
    """What a worker sends back of one policy's block of episodes."""

    returns: np.ndarray
    summary: Any
    assumptions: tuple[str, ...]


class Pairs:
    """Each policy in its own source. A few episodes run at once, to check the env and set a range.

    Args:
        remember: Hears of every return as soon as it is known, so that an error later on cannot
            make a loss be forgotten.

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
        remember: Remember,
    ) -> None:
        self._episodes = episodes
        self._n_jobs = n_jobs
        self._remember = remember
        self.spec = spec
        self.assumptions: dict[str, None] = {}
        self._run_pilots(arms, seed)

        sources = [source.plain() for source, _ in arms]
        paired = len(arms) == 1 or all(source.seeds_each_copy() for source in sources)
        if not paired:
            self.assumptions[_UNPAIRED] = None
        self._players = [
            _Player(sources[number], policy, _random.derive(seed, "pairs", 0 if paired else number))
            for number, (_, policy) in enumerate(arms)
        ]

    def _run_pilots(self, arms: Sequence[tuple[Source, Policy]], seed: int) -> None:
        size = min(_LARGEST_PILOT, max(self._episodes // 2, _SMALLEST_PILOT))
        unmeasured = self.spec.seen == (0, 0)
        for number, (source, policy) in enumerate(arms):
            if source.known and not unmeasured:
                continue
            own_seed = _random.derive(seed, "pilot", number)
            few_copies = source.plain(_PILOT_COPIES)
            pilot = draw(
                few_copies,
                policy,
                size,
                own_seed,
                self.spec,
                self._n_jobs,
                on_failure=lambda finished: pass_on(self._remember, finished.returns, self.spec),
            )
            self.assumptions |= dict.fromkeys(pilot.assumptions)
            pass_on(self._remember, pilot.returns, self.spec)
            self.spec = ranges.widened(self.spec, ranges.span(pilot))
        if self.spec.seen == (0, 0):
            source, policy = arms[0]
            self.spec = measured(source, policy, self._episodes, seed, self.spec, self._n_jobs)
        if self.spec.seen is not None:
            self._remember(*self.spec.seen)

    def blocks(self, summarise: Callable[[Episodes], Summary]) -> Iterator[list[Summary]]:
        """Run the episodes a block at a time, and yield a summary of each policy's.

        Workers make the summaries. Their number does not change the episodes.
        """
        size = min(player.source.width for player in self._players)
        starts = range(0, self._episodes, size)
        blocks = (range(start, min(start + size, self._episodes)) for start in starts)
        in_workers = all(player.source.runs_in_workers for player in self._players)
        n_jobs = self._n_jobs if in_workers else 1
        count = len(self._players)
        while some := list(itertools.islice(blocks, _parallel.workers(n_jobs))):
            played = self._play(some, summarise, n_jobs)
            for first in range(0, len(played), count):
                block = played[first : first + count]
                self._note(block)
                yield [each.summary for each in block]

    def _play(
        self, blocks: list[range], summarise: Callable[[Episodes], Any], n_jobs: int | None
    ) -> list[_Played]:
        """Play each block with each policy."""
        jobs = list(itertools.product(blocks, range(len(self._players))))
        play = functools.partial(_play_block, self._players, self.spec, summarise)
        played: list[_Played] = []
        try:
            for each in _parallel.imap(play, jobs, n_jobs):
                played.append(each)
        except BaseException as error:
            self._note(played)
            if (returns := vars(error).pop(_FINISHED_RETURNS, None)) is not None:
                pass_on(self._remember, returns, self.spec)
            raise
        return played

    def _note(self, played: list[_Played]) -> None:
        for each in played:
            self.assumptions |= dict.fromkeys(each.assumptions)
            pass_on(self._remember, each.returns, self.spec)


def _play_block(
    players: list[_Player],
    spec: ReturnSpec,
    summarise: Callable[[Episodes], Any],
    job: tuple[range, int],
) -> _Played:
    block, number = job
    player = players[number]
    # Each draws its actions from a stream of its own, since that one is shared among the copies.
    stream = f"actions {number}"
    finished: list[Episodes] = []
    try:
        data, _ = run_block(
            player.source,
            player.policy,
            player.seed,
            spec,
            block,
            stream,
            on_failure=finished.append,
        )
    except Exception as error:
        if finished:
            vars(error)[_FINISHED_RETURNS] = finished[0].returns
        raise
    return _Played(returns=data.returns, summary=summarise(data), assumptions=data.assumptions)
