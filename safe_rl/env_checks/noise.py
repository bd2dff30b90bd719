"""Giving each random generator of an env a stream of its own.

An env should draw from the generator that `reset(seed=...)` seeds. Many keep a generator of their
own instead, with a fixed seed, and then every copy of the env replays the same noise. So each
generator within reach is reseeded before a block of episodes. An env that undoes this, by seeding
itself in the same way at every reset, is noticed by watching its first few resets.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from safe_rl import _random
from safe_rl.env_checks import generators, reach, wrappers
from safe_rl.env_checks.independence import REMEDY

# An env is taken to seed itself alike after this many such resets in a row. One is not enough,
# since a seed that is drawn from a short list of levels may repeat by chance. Five is a choice.
_STREAK = 5
# Only the first reset is given a seed, so a streak may begin as late as the third.
_RESETS_TO_WATCH = 3
_FIXED_START = (
    "The env seeds itself alike at every reset, so whatever it draws then is the same in all "
    "episodes: the bound concerns that one draw."
)


@contextmanager
def own_noise(env: Any, seed: int, *, watch_resets: bool) -> Iterator[list[str]]:
    """Within this context, the env's generators draw from streams that follow from `seed`.

    An env that `reset` seeds properly overwrites those streams, and draws as it would have anyway.

    Args:
        env: An env, a vector env, a VecEnv or a list of plain envs.
        seed: The seed of the streams.
        watch_resets: Whether to look for an env that seeds itself alike at every reset. If its
            steps then draw that noise, it is refused when the context ends.

    Yields:
        A list that, once the context has ended, holds what a result must state about the episodes.
    """
    assumptions: list[str] = []
    wrappers.by_process(env, _begin, seed, watch_resets)
    try:
        yield assumptions
    except BaseException:
        if not wrappers.has_workers(env):  # workers may be dead, or in the middle of a step
            wrappers.by_process(env, _end)
        raise
    self_seeding = [found for found in wrappers.by_process(env, _end) if found.seeds_itself]
    if any(found.steps_draw for found in self_seeding):
        raise ValueError(
            "the env reseeds itself at every reset, so all its episodes share their noise, which "
            f"voids the guarantee; {REMEDY}"
        )
    if self_seeding:
        assumptions.append(_FIXED_START)


def share_a_generator(copies: list[Any], process_number: int) -> bool:
    """Return whether seeding the first copy moves a generator of another, such as a global one."""
    others = _generators(copies[1:]) if copies[1:] else []
    before = [generators.state(generator) for generator in others]
    copies[0].reset(seed=0)
    after = [generators.state(generator) for generator in others]
    for generator, state in zip(others, before, strict=True):
        generators.restore(generator, state)
    return before != after


class _Reseeded(NamedTuple):
    """This holds a generator, with its states before and after we reseeded it."""

    generator: Any
    original_state: bytes
    given_state: bytes


class _ResetFindings(NamedTuple):
    """This holds what watching the resets of one copy has shown.

    Attributes:
        seeds_itself: Whether every reset puts a generator into the same state.
        steps_draw: Whether the steps draw from that generator. If not, the env only has one fixed
            level, which does not make its episodes depend on each other.
    """

    seeds_itself: bool
    steps_draw: bool


def _begin(copies: list[Any], process_number: int, seed: int, watch_resets: bool) -> None:
    """Reseed the generators of the copies in one process, and watch the first copy's resets."""
    if isinstance(vars(copies[0]).get("reset"), _WatchedReset):  # left in a worker by an error
        _end(copies, process_number)
    reseeded = []
    for number, generator in enumerate(_generators(copies)):
        original_state = generators.state(generator)
        # With its old state mixed into its seed, a generator that was independent stays so.
        purpose = f"noise {process_number} {zlib.crc32(original_state)}"
        generators.reseed(generator, _random.derive(seed, purpose, number))
        reseeded.append(_Reseeded(generator, original_state, generators.state(generator)))
    vars(copies[0])["reset"] = _WatchedReset(copies[0], reseeded, is_watching=watch_resets)


def _end(copies: list[Any], process_number: int) -> _ResetFindings:
    """Undo `_begin` in one process, and return what the resets have shown."""
    watched = vars(copies[0]).pop("reset")
    vars(copies[0]).update(watched.replaced_attributes)
    for generator, original_state, given_state in watched.reseeded:
        if generators.state(generator) == given_state:  # never drawn from, so it is not the env's
            generators.restore(generator, original_state)
    return _ResetFindings(seeds_itself=watched.streak >= _STREAK, steps_draw=watched.steps_draw)


class _WatchedReset(reach.Hidden):
    """This stands in for an env's `reset`, and sees whether each reset repeats a generator's state.

    It also keeps what `_end` needs, because in a worker the env is the only place to keep anything.

    Attributes:
        reseeded: The generators that `_begin` reseeded.
        replaced_attributes: The instance's own `reset`, if it had one, for `_end` to put back.
        streak: How many resets in a row have put a generator back, or built the same one anew.
        steps_draw: Whether the steps before the latest reset drew from such a generator.
    """

    def __init__(self, env: Any, reseeded: list[_Reseeded], *, is_watching: bool) -> None:
        self.reseeded = reseeded
        self.replaced_attributes = {"reset": env.reset} if "reset" in vars(env) else {}
        self.streak = 0
        self.steps_draw = False
        self._env = env
        self._reset = env.reset
        self._is_watching = is_watching
        self._resets = 0
        self._after_last_reset: dict[bytes, list[Any]] = {}

    def __call__(self, **options: Any) -> Any:
        if not self._is_watching:
            return self._reset(**options)
        previous = self._after_last_reset
        drawn_from = {
            state
            for state, alike in previous.items()
            if any(generators.state(generator) != state for generator in alike)
        }
        result = self._reset(**options)
        current = _by_state(_generators([self._env]))

        # A state that repeats means nothing by itself: its generator may simply be unused.
        repeated = current.keys() & previous.keys()
        self.steps_draw = bool(repeated & drawn_from)
        was_rebuilt = any(
            generator not in previous[state] for state in repeated for generator in current[state]
        )
        if not (self.steps_draw or was_rebuilt):
            self.streak = 0
        elif repeated == current.keys():
            self.streak += _STREAK  # no generator has moved, so none can have chosen a level
        else:
            self.streak += 1

        self._after_last_reset = current
        self._resets += 1
        may_yet_show = self.streak > 0 or self._resets < _RESETS_TO_WATCH
        self._is_watching = may_yet_show and self.streak < _STREAK
        return result


def _by_state(found: list[Any]) -> dict[bytes, list[Any]]:
    """Group generators by their state, which two share if they were given the same seed."""
    groups: dict[bytes, list[Any]] = {}
    for generator in found:
        groups.setdefault(generators.state(generator), []).append(generator)
    return groups


def _generators(copies: list[Any]) -> list[Any]:
    """Return the global generators, and those within reach of any layer of the copies."""
    return generators.within_reach([layer for copy in copies for layer in wrappers.shell(copy)])
