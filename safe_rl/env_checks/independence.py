"""Keeping episodes independent: the bounds count each as a fresh draw.

An env should draw from the generator that `reset(seed=...)` seeds. Many keep one of their own, and
then every copy of the env replays the same noise. So each generator that can be found is given a
stream of its own, and what cannot be found is looked for in the episodes.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from scipy import special

from safe_rl import _random
from safe_rl.env_checks import generators, reach, wrappers

_STREAK = 5  # resets in a row: a seed drawn from a short list of levels may repeat by chance
_FALSE_ALARM = 1e-6
_REMEDY = "draw all noise from self.np_random, after super().reset(seed=seed)"
_FIXED_START = (
    "The env seeds itself alike at every reset, so whatever it draws then is the same in all "
    "episodes: the bound concerns that one draw."
)


def check_layers(env: Any) -> None:
    """Refuse wrappers that carry something from one episode to the next."""
    _check(wrappers.over_copies(env))
    wrappers.by_process(env, _check_copies)


def _check_copies(copies: list[Any], _: int) -> None:
    stacks = [wrappers.shell(copy) for copy in copies]
    if len({id(stack[-1]) for stack in stacks}) < len(stacks):
        raise ValueError("the factory returns one env again and again; pass that env")
    _check([layer for stack in stacks for layer in stack[:-1]])


def _check(stack: list[Any]) -> None:
    for layer in stack:
        kinds = {kind.__name__ for kind in type(layer).__mro__}
        if "EpisodicLifeEnv" in kinds:
            raise ValueError(
                "EpisodicLifeEnv makes several episodes of one game, which voids the guarantee; "
                "leave it out, or give AtariWrapper terminal_on_life_loss=False"
            )
        # A VecEnv would forward the question to what it wraps.
        learns = "VecEnv" not in kinds and getattr(layer, "update_running_mean", False)
        if learns or "VecNormalize" in kinds:
            raise ValueError(
                f"{type(layer).__name__} makes each episode depend on earlier ones, which voids "
                "the guarantee; pass the raw env, and freeze any statistics inside the policy"
            )


@contextmanager
def own_noise(env: Any, seed: int, *, watch: bool) -> Iterator[list[str]]:
    """Give the env's generators streams that follow from `seed`, while episodes are played.

    An env that `reset` seeds properly overwrites them, and draws as it would have. With `watch`,
    one that seeds itself alike at every reset is refused. The list that is yielded holds,
    afterwards, what a result must state about those episodes.
    """
    assumptions: list[str] = []
    wrappers.by_process(env, _begin, seed, watch)
    try:
        yield assumptions
    except BaseException:
        if not wrappers.has_workers(env):  # these may be dead, or in the middle of a step
            wrappers.by_process(env, _end)
        raise
    replays = [replays for pinned, replays in wrappers.by_process(env, _end) if pinned]
    if any(replays):
        raise ValueError(
            "the env reseeds itself at every reset, so all its episodes share their noise, which "
            f"voids the guarantee; {_REMEDY}"
        )
    assumptions += [_FIXED_START] * bool(replays)


def _begin(copies: list[Any], process: int, seed: int, watch: bool) -> None:
    if isinstance(vars(copies[0]).get("reset"), _Watch):  # left in a worker by an error
        _end(copies, process)
    reseeded = []
    for number, generator in enumerate(_generators(copies)):
        before = generators.state(generator)
        # With its old state mixed in, a generator that was independent already stays so.
        stream = _random.derive(seed, f"noise {process} {zlib.crc32(before)}", number)
        generators.reseed(generator, stream)
        reseeded.append((generator, before, generators.state(generator)))
    vars(copies[0])["reset"] = _Watch(copies[0], reseeded, watch)


def _end(copies: list[Any], _: int) -> tuple[bool, bool]:
    watch = vars(copies[0]).pop("reset")
    vars(copies[0]).update(watch.replaced)
    for generator, before, given in watch.reseeded:
        if generators.state(generator) == given:  # not drawn from, so it is somebody else's
            generators.restore(generator, before)
    return watch.streak >= _STREAK, watch.replays


def reset_together(copies: list[Any], _: int) -> bool:
    """Whether seeding one copy moves a generator that another reaches, as a global one."""
    others = _generators(copies[1:]) if copies[1:] else []
    before = [generators.state(generator) for generator in others]
    copies[0].reset(seed=0)
    after = [generators.state(generator) for generator in others]
    for generator, state in zip(others, before, strict=True):
        generators.restore(generator, state)
    return before != after


class _Watch(reach.Hidden):
    """Stands in for an env's `reset`, and sees whether it puts a generator back where it was.

    Attributes:
        streak: How many resets in a row have done so, or have built the same generator anew.
        replays: Whether the steps in between had drawn from it. A fixed level's are left alone.
    """

    def __init__(self, env: Any, reseeded: list[tuple[Any, bytes, bytes]], on: bool) -> None:
        self.env, self.reset, self.reseeded, self.on = env, env.reset, reseeded, on
        self.replaced = {"reset": env.reset} if "reset" in vars(env) else {}
        self.resets, self.streak, self.replays = 0, 0, False
        self.last: dict[bytes, Any] = {}

    def __call__(self, **options: Any) -> Any:
        if not self.on:
            return self.reset(**options)
        left = {generators.state(generator) for generator in self.last.values()}
        result = self.reset(**options)
        now = {generators.state(generator): generator for generator in _generators([self.env])}
        again = now.keys() & self.last.keys()
        self.replays = not again <= left
        if self.replays or any(now[state] is not self.last[state] for state in again):
            self.streak += _STREAK if again == now.keys() else 1  # nothing moved to choose a level
        else:
            self.streak = 0
        self.last, self.resets = now, self.resets + 1
        # Only the first reset is given a seed, so a streak may begin as late as the third.
        self.on = self.streak < _STREAK and (self.streak > 0 or self.resets < 3)
        return result


def _generators(copies: list[Any]) -> list[Any]:
    return generators.within_reach([layer for copy in copies for layer in wrappers.shell(copy)])


def check_unrelated(values: np.ndarray, turns: np.ndarray) -> None:
    """Refuse episodes that are alike because each was the same turn of its copy of the env.

    Mark the episodes above the median. If episodes are independent, all placings of the marks are
    equally likely. Any other distribution over placings then gives the actual one 1/α times that
    chance with probability at most α. Ours draws a rate of marks for each turn.
    """
    middle = np.median(values)
    marked = values > middle if (values > middle).any() else values < middle
    n, k, sizes, hits = len(marked), marked.sum(), np.bincount(turns), np.bincount(turns, marked)
    if k == 0:
        return
    a, b = np.multiply.outer([k / n, 1 - k / n], [0.1, 1, 10])[..., None]
    clustered = (special.betaln(a + hits, b + sizes - hits) - special.betaln(a, b)).sum(axis=1)
    even = special.betaln(k + 1, n - k + 1) + np.log(n + 1)
    if clustered.max() - even > np.log(len(clustered) / _FALSE_ALARM):
        raise ValueError(
            "the copies of this env go through the same episodes in step, so they are not "
            f"independent, which voids the guarantee; {_REMEDY}, or pass one env object"
        )
