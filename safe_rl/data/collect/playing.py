"""The loop that steps a driver's envs with a policy. It is written for few calls a step."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from safe_rl import _trees
from safe_rl.data.collect.drivers import LAST_OBSERVATION, Driver, Pool, Untold
from safe_rl.data.signals import Wanted
from safe_rl.policies import heap
from safe_rl.policies.base import Policy
from safe_rl.policies.distributions import Categorical, listed
from safe_rl.policies.view import View

_ROWS_AT_ONCE = 1024
_Entry = tuple[np.ndarray, int, dict[str, Any]]  # the episodes at a tick, the tick, their columns


class _Schedule:
    """Which episode each env plays.

    Env j plays the episodes j, j + size, …, however long they take: keeping the first n to finish
    would favour short ones. An env is idle between episodes, past the horizon and past its share.

    Attributes:
        rows: The envs that are not idle.
        playing: Their episodes.
        began: The tick at which each env's episode began.
        endings: Episodes that have ended, with their first tick, their last and their two flags.
    """

    def __init__(self, size: int, n: int, horizon: int) -> None:
        self._size, self._n, self._horizon = size, n, horizon
        self._episode, self.began = np.arange(size), np.zeros(size, dtype=np.int64)
        self.tick, self._due = 0, horizon
        self.endings: list[tuple[Any, ...]] = []
        self.restart()

    @property
    def finished(self) -> bool:
        return bool(self._episode.min() >= self._n)

    def restart(self) -> None:
        """Every env has been reset."""
        self.live, self.began[:] = self._episode < self._n, self.tick
        self._look()

    def _look(self) -> None:
        self.rows = self.live.nonzero()[0]
        self.playing = self._episode[self.rows]

    def advance(self, terminated: np.ndarray, truncated: np.ndarray, fresh: np.ndarray) -> None:
        """Every env has been stepped; those in `fresh` now show an episode's first observation."""
        self.tick += 1
        ended = terminated | truncated
        if self.tick == self._due:  # the earliest at which an episode could reach the horizon
            ended |= self.began == self.tick - self._horizon
            self._due = self._horizon + int(
                self.began.min(initial=self.tick, where=self.live > ended)
            )
        over, begun = (ended & self.live).nonzero()[0], fresh.nonzero()[0]
        if len(over):
            self.end(over, self.tick, terminated, truncated)
        if len(begun):
            self.began[begun], self.live[begun] = self.tick, self._episode[begun] < self._n
        if len(over) or len(begun):
            self._look()

    def end(
        self, rows: np.ndarray, tick: int, terminated: np.ndarray, truncated: np.ndarray
    ) -> None:
        """The episodes of those envs have ended with that tick."""
        episodes = self._episode[rows]
        self.endings.append((episodes, self.began[rows], tick, terminated[rows], truncated[rows]))
        self._episode[rows] = episodes + self._size
        self.live[rows] = False


@dataclass(frozen=True)
class Played:
    """Whole episodes, as the envs gave them.

    Attributes:
        numbers: Each episode's place among those that were asked for.
        offsets: Episode i has the rows `offsets[i]:offsets[i + 1]`.
        columns: Arguments of `Episodes`.
        infos: Each step's whole info, if that was asked for.
    """

    numbers: np.ndarray
    offsets: np.ndarray
    columns: dict[str, Any]
    infos: np.ndarray | None


def play(
    driver: Driver,
    policy: Policy,
    n: int,
    horizon: int,
    seed: int | None,
    rng: np.random.Generator,
    wanted: Wanted,
    *,
    with_infos: bool = False,
    on_failure: Callable[[Played | None], None] | None = None,
) -> Played:
    """Play `n` episodes.

    If an env raises, `on_failure` is given the episodes that had finished, if any, and the error
    goes on.
    """
    schedule, view, has_state = _Schedule(driver.size, n, horizon), None, policy._has_state
    log: list[_Entry] = []
    groups = {name: np.empty(n, dtype=object) for name in wanted.groups}

    def reset(seed: int | None) -> Any:
        try:
            return driver.reset(seed)
        except Exception:
            if on_failure is not None:
                on_failure(_finished(log, schedule, groups) if schedule.endings else None)
            raise

    def outcomes(rewards: np.ndarray, rows: np.ndarray) -> dict[str, Any]:
        return {
            "rewards": rewards[rows],
            "columns": {name: _signal(driver, name, rows) for name in wanted.signals} or None,
            "infos": _whole_infos(driver, rows) if with_infos else None,
        }

    observations = reset(seed)
    actions = None
    while True:
        rows = schedule.rows
        if not len(rows):
            if schedule.finished:
                return _finished(log, schedule, groups)
            observations = reset(None)
            schedule.restart()
            continue
        if groups and (begun := schedule.began[rows] == schedule.tick).any():
            for name, values in groups.items():
                told = _info(driver, name, rows[begun], at_reset=True)
                for episode, value in zip(schedule.playing[begun], told, strict=True):
                    values[episode] = value
        masks = driver.masks()
        if masks is None and policy.needs_masks:
            raise ValueError("this policy uses action masks; give the env an action_masks method")
        if masks is None and not has_state:
            seen = View(_trees.take(observations, rows))
        else:
            view = policy._stepping(view, observations, masks, schedule.began == schedule.tick)
            seen = view[rows]
        distribution = policy.at(seen)
        chosen = policy.shaped(distribution.sample(rng))
        if actions is None:
            actions = np.repeat(chosen[:1], driver.size, axis=0)
        actions[rows] = chosen
        if policy.needs_masks and view and (idle := ~schedule.live & np.any(masks, axis=1)).any():
            actions[idle] = policy.shaped(policy.at(view[idle]).sample(rng))
        table = listed(distribution)
        in_table = table is not None and type(distribution) is Categorical and chosen.ndim == 1
        choices = {
            "observations": seen.observations,
            "masks": seen.masks,
            "actions": chosen,
            # Where the table holds it, one look-up at the end is far cheaper than one a step.
            "log_probs": None if in_table else distribution.log_prob(chosen),
            "all_log_probs": table,
        }
        try:
            observations, rewards, terminated, truncated, fresh = driver.step(actions, rows)
        except Exception:
            if on_failure is None:
                raise
            if isinstance(driver, Pool):  # the envs before the one that raised took their step
                rewards, terminated, truncated = driver.so_far
                if len(ended := np.flatnonzero((terminated | truncated)[rows])):
                    columns = _trees.take(choices, ended) | outcomes(rewards, rows[ended])
                    log.append((schedule.playing[ended], schedule.tick, columns))
                    schedule.end(rows[ended], schedule.tick + 1, terminated, truncated)
            on_failure(_finished(log, schedule, groups) if schedule.endings else None)
            raise
        columns = choices | outcomes(rewards, rows)
        if with_infos:
            for at in np.flatnonzero(schedule.began[rows] + horizon == schedule.tick + 1):
                last = copy.deepcopy(_trees.take(observations, int(rows[at])))
                columns["infos"][at].setdefault(LAST_OBSERVATION, last)
        log.append((schedule.playing, schedule.tick, columns))
        schedule.advance(terminated, truncated, fresh)


def _whole_infos(driver: Driver, rows: np.ndarray) -> np.ndarray:
    infos = np.empty(len(rows), dtype=object)
    infos[:] = [driver.whole_info(row) for row in rows.tolist()]
    return infos


def _finished(log: list[_Entry], schedule: _Schedule, groups: dict[str, np.ndarray]) -> Played:
    """The episodes that have ended. It empties `log`."""
    numbers = np.sort(np.concatenate([episodes for episodes, *_ in schedule.endings]))
    endings = schedule.endings
    if not schedule.finished:
        log, endings = _renumbered(log, endings, numbers)
    offsets, columns = _by_episode(log, endings)
    lengths = np.diff(offsets)
    kept = {name: _plain(name, values[numbers]).repeat(lengths) for name, values in groups.items()}
    columns["columns"] = (columns["columns"] or {}) | kept
    infos = columns.pop("infos")
    return Played(numbers=numbers, offsets=offsets, columns=columns, infos=infos)


def _renumbered(
    log: list[_Entry], endings: list[tuple[Any, ...]], numbers: np.ndarray
) -> tuple[list[_Entry], list[tuple[Any, ...]]]:
    """The log and the endings of those episodes alone, which are numbered from 0."""
    entries = []
    for playing, tick, columns in log:
        if len(kept := np.flatnonzero(np.isin(playing, numbers))):
            entries.append((numbers.searchsorted(playing[kept]), tick, _trees.take(columns, kept)))
    return entries, [(numbers.searchsorted(episodes), *rest) for episodes, *rest in endings]


def _info(driver: Driver, key: str, rows: np.ndarray, *, at_reset: bool = False) -> Any:
    try:
        return driver.info(key, rows, at_reset=at_reset)
    except Untold as error:
        has = f"it has {sorted(map(str, error.args))!s:.200}"
        if at_reset:
            raise ValueError(
                f"the info of the env's reset has no {key!r} to define a subgroup by; {has}. What "
                "only steps report depends on the actions, and cannot define one"
            ) from None
        raise ValueError(
            f"the info of a step has no signal {key!r}; {has}. Check the name, and have the env "
            "give it at every step, as 0 where nothing happened"
        ) from None


def _signal(driver: Driver, name: str, rows: np.ndarray) -> np.ndarray:
    told = _info(driver, name, rows)
    try:
        values = np.array(told, dtype=float).reshape(len(rows))
    except (TypeError, ValueError) as error:
        raise ValueError(f"the signal {name!r} is not one number a step: {told!r:.80}") from error
    if not np.isfinite(values).all():
        raise ValueError(f"the signal {name!r} is missing, NaN or infinite at a step; fix the env")
    return values


def _plain(name: str, values: np.ndarray) -> np.ndarray:
    if any(map(np.ndim, values)):
        raise ValueError(f"{name!r} holds several values; a subgroup needs text or one number")
    plain = np.array(values.tolist())
    return plain.astype(str) if plain.dtype.hasobject else plain


def _by_episode(
    log: list[_Entry], endings: list[tuple[Any, ...]]
) -> tuple[np.ndarray, dict[str, Any]]:
    """The offsets and the columns, with each episode's rows together. It empties `log`."""
    episodes, firsts, lasts, *flags = zip(*endings, strict=True)
    order = np.argsort(np.concatenate(episodes))
    first, terminated, truncated = (np.concatenate(x)[order] for x in (firsts, *flags))
    lengths = np.repeat(lasts, list(map(len, episodes)))[order] - first
    offsets = np.append(0, np.cumsum(lengths))
    columns = _trees.map(lambda x: np.empty((offsets[-1], *x.shape[1:]), x.dtype), log[0][2])
    columns["rewards"], at_tick_0 = np.empty(offsets[-1]), offsets[:-1] - first
    together = max(1, _ROWS_AT_ONCE // len(log[0][0]))
    while log:
        (playing, ticks, parts), log[-together:] = zip(*log[-together:], strict=True), []
        rows = at_tick_0[np.concatenate(playing)] + np.repeat(ticks, list(map(len, playing)))
        for column, *values in _trees.leaves(columns, *parts):
            column[rows] = np.concatenate(values)
            heap.note_garbage(len(rows) * column[:1].nbytes)
    if columns["log_probs"] is None:
        table, taken = columns["all_log_probs"], columns["actions"]
        columns["log_probs"] = table.take(np.arange(len(taken)) * table.shape[1] + taken)
    return offsets, columns | {"terminated": terminated, "truncated": truncated}
