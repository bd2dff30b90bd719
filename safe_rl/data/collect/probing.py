"""The probe for state that outlives a reset, such as a position in a data set.

The episodes of such an env are not independent draws. Worse, each block of episodes is played in
new copies of the env, so only the first rows of its data set would ever be played.

The probe plays the same seeds in two ways: each time in a *fresh* env, and in one *used* env that
goes on from play to play. It refuses the env only if the fresh plays of a seed always agree, and
the used env keeps differing from them. If the fresh plays differ too, the cause may be noise that
we cannot seed, which does no harm.

A fresh env is a new copy where one can be made. Otherwise, or if the copies share their state, it
is the same env with its counters put back (see `env_checks.rewinding`).
"""

import enum
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from safe_rl import _random
from safe_rl.data.collect.replays import Replay, Replayer, differ
from safe_rl.env_checks import changes, rewinding
from safe_rl.env_checks.specimens import Specimen

# If nothing outlives a reset, a difference is as likely to show between two fresh plays as in the
# used env. So the used env shows this many before the fresh ones show any with chance 2^-14, 6e-5.
_DIFFERENCES_TO_REFUSE = 14

# The remaining values are choices between the cost of the probe and what it can find.
_SEEDS = 30
# Where episodes are long, the probe ends sooner: after this many steps without a difference, though
# never before it has played this many seeds.
_ENOUGH_STEPS = 2000
_FEWEST_SEEDS = 2
# After a first difference the probe looks this many times as long for each next one, since a
# difference in the chance of a reward shows in only some plays.
_PATIENCE = 4
# Neighbouring rows of a sorted data set are too alike to tell apart. So a used env that visibly
# remembers something is probed once more, with up to this many steps of use between the seeds.
_STEPS_BETWEEN_SEEDS = 30

_REMEDY = (
    "draw the row or the starting state from self.np_random in reset, after "
    "super().reset(seed=seed), and set up everything else anew there. If that state is harmless, "
    "pass probe=False (--no-probe)"
)
_OWN_STATE = (
    "the env keeps state from one episode to the next, such as a position in a data set: from the "
    "same seed, a used copy plays differently from fresh ones. Its episodes are not independent, "
    f"which voids the guarantee; {_REMEDY}"
)
_COUNTERS = (
    "the env keeps state from one episode to the next, such as a position in a data set: the same "
    "seed plays alike only when its counters are put back, be they on the env, on its class or "
    f"global. Its episodes are not independent, which voids the guarantee; {_REMEDY}"
)
_ITERATOR = (
    "the env keeps state from one episode to the next: it holds an iterator ({kind}), as over the "
    "rows of a data set, and the same seed does not give the same episode twice. Its episodes are "
    f"not independent, which voids the guarantee; {_REMEDY}"
)


class Finding(enum.Enum):
    """A `Finding` says how a used env's plays compare with fresh ones from the same seeds."""

    ALIKE = enum.auto()  # no lasting difference was found
    USED_DIFFERS = enum.auto()  # state outlives a reset
    FRESH_DIFFER = enum.auto()  # even fresh plays do not repeat, so the comparison says nothing


def compare(
    *, fresh: Callable[[int], Replay], used: Callable[[int], Replay], seeds: list[int]
) -> Finding:
    """Play the seeds in turn in both ways, and stay with a seed for as long as the two differ.

    Args:
        fresh: Plays a seed in a fresh env.
        used: Plays a seed in the used env.
        seeds: The seeds, which are gone through again from the start if need be.
    """
    first_fresh_play: dict[int, Replay] = {}  # by seed
    differences = 0
    position = 0
    plays_alike = 0  # since the latest difference
    steps_alike = 0
    while differences < _DIFFERENCES_TO_REFUSE:
        patience = _PATIENCE if differences else 1
        has_enough_plays = plays_alike >= patience * len(seeds)
        has_enough_steps = (
            steps_alike >= patience * _ENOUGH_STEPS and plays_alike >= patience * _FEWEST_SEEDS
        )
        if has_enough_plays or has_enough_steps:
            return Finding.ALIKE

        seed = seeds[position % len(seeds)]
        fresh_play = fresh(seed)
        if differ(first_fresh_play.setdefault(seed, fresh_play), fresh_play):
            return Finding.FRESH_DIFFER
        if differ(fresh_play, used(seed)):
            differences += 1
            plays_alike = 0
            steps_alike = 0
        else:
            position += 1
            plays_alike += 1
            steps_alike += 2 * len(fresh_play)  # the fresh play and the used one
    return Finding.USED_DIFFERS


class StateProbe:
    """A `StateProbe` probes one kind of env. It tries each way to a fresh env until plays repeat.

    Attributes:
        actions: The policy's actions in each play of the used env.
    """

    def __init__(self, specimen: Specimen, replayer: Replayer, seed: int) -> None:
        self._specimen = specimen
        self._replayer = replayer
        self._seed = seed
        self._compared_seeds = [_random.derive(seed, "replay", number) for number in range(_SEEDS)]
        # For whatever must be seeded, but is not compared.
        self._other_seeds = (_random.derive(seed, "other", number) for number in itertools.count())
        self.actions: list[np.ndarray] = []

    def run(self) -> bool:
        """Probe the env, and return whether that was possible.

        Raises:
            ValueError: If the env keeps state that outlives a reset.
        """
        if self._can_copy():
            with self._fresh_copy() as used:
                refusal = self._probe_with_copies(used)
        elif self._specimen.env is not None:
            refusal = self._probe_in_place(self._specimen.env)
        else:
            return False
        if refusal is not None:
            raise ValueError(refusal)
        return True

    def _probe_with_copies(self, used: Any) -> str | None:
        """Probe an env that can be copied. Return the reason to refuse it, or None."""
        self._replayer.seed_env(used, next(self._other_seeds))
        self._play_used(used, next(self._other_seeds), pass_seed=False)

        # A collection gives `reset` a seed only once, and a seed may send a cursor back to its
        # start. So at first the env's generators are reseeded directly, and `reset` gets no seed.
        finding = self._compare_with_copies(used, pass_seed=False)
        if finding is Finding.ALIKE:
            return self._look_further_ahead(used)
        if finding is Finding.FRESH_DIFFER:
            # The env may have a generator that we cannot find, and that only `reset` can seed.
            finding = self._compare_with_copies(used, pass_seed=True)
        if finding is Finding.USED_DIFFERS:
            return _OWN_STATE
        if finding is Finding.ALIKE:
            return None

        # Even new copies differ. They may share their state, on their class or in a global.
        with self._fresh_copy() as other:
            iterators_of_other = rewinding.iterators(other)
        return self._compare_by_rewinding(used, iterators_of_other, pass_seed=True)

    def _probe_in_place(self, env: Any) -> str | None:
        """Probe an env that cannot be copied. Return the reason to refuse it, or None."""

        def play(seed: int) -> Replay:
            return self._play_used(env, seed, pass_seed=False)

        self._replayer.seed_env(env, next(self._other_seeds))
        if compare(fresh=play, used=play, seeds=self._compared_seeds) is Finding.ALIKE:
            return None
        return self._compare_by_rewinding(env, rewinding.iterators(env), pass_seed=True)

    def _look_further_ahead(self, used: Any) -> str | None:
        """Probe further along a data set, if the env may hold one and its episodes are short.

        Return the reason to refuse the env, or None.
        """
        mean_length = np.mean([len(actions) for actions in self.actions])
        episodes_between = int(_STEPS_BETWEEN_SEEDS // mean_length)
        if episodes_between < 2:
            return None
        # An env that remembers nothing is in the same state after each play of one seed.
        self._replayer.play(used, self._compared_seeds[0], pass_seed=False)
        after_first_play = changes.describe(used)
        self._replayer.play(used, self._compared_seeds[0], pass_seed=False)
        iterators = rewinding.iterators(used)
        if not iterators and changes.describe(used) == after_first_play:
            return None
        try:
            return self._compare_by_rewinding(
                used, iterators, pass_seed=False, episodes_between=episodes_between
            )
        except Exception:  # the env need not bear more use than a collection would make of it
            return None

    def _compare_with_copies(self, used: Any, *, pass_seed: bool) -> Finding:
        """Compare the used env with a new copy for each play."""

        def play_fresh(seed: int) -> Replay:
            with self._fresh_copy() as env:
                if not pass_seed:
                    self._replayer.seed_env(env, next(self._other_seeds))
                return self._replayer.play(env, seed, pass_seed=pass_seed)

        def play_used(seed: int) -> Replay:
            return self._play_used(used, seed, pass_seed=pass_seed)

        return compare(fresh=play_fresh, used=play_used, seeds=self._compared_seeds)

    def _compare_by_rewinding(
        self, env: Any, iterators: dict[int, Any], *, pass_seed: bool, episodes_between: int = 0
    ) -> str | None:
        """Compare an env with itself, with its counters put back in place of a new copy.

        Args:
            env: The env to play in.
            iterators: By their id, the iterators to blame if a seed does not repeat even then.
                An iterator is blamed only if the env still holds it afterwards.
            pass_seed: Whether `reset` is given each seed.
            episodes_between: How many extra episodes the used env plays before each seed.

        Returns:
            The reason to refuse the env, or None.
        """
        fresh_state = rewinding.Bookmark(env)
        used_state = fresh_state

        def play_fresh(seed: int) -> Replay:
            fresh_state.rewind()
            return self._replayer.play(env, seed, pass_seed=pass_seed)

        def play_used(seed: int) -> Replay:
            nonlocal used_state
            used_state.rewind()
            if episodes_between:
                self._replayer.advance(env, episodes_between, next(self._other_seeds))
            replay = self._replayer.play(env, seed, pass_seed=pass_seed)
            used_state = rewinding.Bookmark(env)
            return replay

        seeds = self._compared_seeds
        if iterators:
            # An iterator cannot be put back, so it goes on in both kinds of play. It shows only
            # when a seed comes round again, so half of the seeds are played twice.
            seeds = 2 * seeds[: _SEEDS // 2]
        try:
            play_used(next(self._other_seeds))
            finding = compare(fresh=play_fresh, used=play_used, seeds=seeds)
        finally:
            fresh_state.rewind()

        if finding is Finding.USED_DIFFERS:
            return _COUNTERS
        lasting = iterators.keys() & rewinding.iterators(env).keys()
        if finding is Finding.FRESH_DIFFER and lasting:
            return _ITERATOR.format(kind=type(iterators[lasting.pop()]).__name__)
        return None

    def _play_used(self, env: Any, seed: int, *, pass_seed: bool) -> Replay:
        """Play a seed in the used env, and keep the actions that were taken."""
        replay = self._replayer.play(env, seed, pass_seed=pass_seed)
        self.actions.append(replay.actions)
        return replay

    def _can_copy(self) -> bool:
        """Return whether working copies of the env can be made."""
        if self._specimen.make is None:
            return False
        if self._specimen.closes_copies:
            return True  # the user's own factory makes them, and its errors must not be hidden
        try:
            self._replayer.seed_env(self._specimen.make(), next(self._other_seeds))
        except Exception:  # what cannot be copied raises errors of many kinds
            return False
        return True

    @contextmanager
    def _fresh_copy(self) -> Iterator[Any]:
        """Yield a new copy of the env, and close it afterwards if that is safe."""
        make: Any = self._specimen.make
        # Whatever the constructor draws, such as an order of rows, must be alike in all copies.
        self._replayer.generators.reseed([make], self._seed)
        env = make()
        try:
            yield env
        finally:
            if self._specimen.closes_copies:
                env.close()
