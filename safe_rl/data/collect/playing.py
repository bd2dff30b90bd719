"""The loop that steps a driver's envs with a policy.

This is the hot path of `collect`, so each tick makes as few calls as it can. A *tick* is one step
of all the envs together.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from safe_rl import _trees
from safe_rl._trees import Tree
from safe_rl.data.collect.drivers import LAST_OBSERVATION, Driver, MissingInfoKey, Pool
from safe_rl.data.collect.open_ended import EndingCheck
from safe_rl.data.collect.recording import Ending, Played, TickSteps, sort_into_episodes
from safe_rl.data.signals import InfoKeys
from safe_rl.policies.base import Policy
from safe_rl.policies.distributions import Categorical, listed
from safe_rl.policies.view import View


def play(
    driver: Driver,
    policy: Policy,
    *,
    episodes: int,
    horizon: int,
    seed: int | None,
    rng: np.random.Generator,
    wanted: InfoKeys,
    with_infos: bool = False,
    last_successes: int = 0,
    ending_check: EndingCheck | None = None,
    on_failure: Callable[[Played | None], None] | None = None,
) -> Played:
    """Play a fixed number of whole episodes.

    Args:
        driver: The envs to play in.
        policy: The policy that chooses the actions.
        episodes: How many episodes to play.
        horizon: The number of steps after which an episode is cut.
        seed: The seed of the envs' first reset.
        rng: The generator from which the actions are drawn.
        wanted: The keys of the envs' infos to keep as columns.
        with_infos: Whether also to keep a copy of each step's whole info.
        last_successes: For how many of the last episodes to keep any `info["is_success"]`.
        ending_check: For an env without a time limit. Its error is not passed to `on_failure`,
            since the episodes that had finished are only the short ones.
        on_failure: If an env raises an error, this is called with the episodes that had finished,
            or with None if none had. The error is then raised again.
    """
    schedule = _Schedule(driver.size, episodes, horizon)
    chooser = _ActionChooser(policy, driver, schedule, rng)
    recorder = _Recorder(driver, schedule, wanted, with_infos)

    def reset(seed: int | None) -> Tree:
        try:
            return driver.reset(seed)
        except Exception:
            if on_failure is not None:
                on_failure(recorder.salvage())
            raise

    observations = reset(seed)
    while True:
        if not len(schedule.rows):
            if schedule.finished:
                return recorder.ended_episodes()
            # Every env is idle, and some have episodes left. Resetting is quicker than waiting.
            observations = reset(None)
            schedule.restart()
            continue
        if wanted.groups:
            recorder.record_groups()
        actions, choices = chooser.choose(observations)
        try:
            observations, rewards, terminated, truncated, is_first = driver.step(
                actions, schedule.rows
            )
        except Exception:
            if on_failure is not None:
                recorder.record_interrupted_step(choices)
                on_failure(recorder.salvage())
            raise
        recorder.record_step(choices, rewards, observations)
        schedule.advance(terminated, truncated, is_first)
        if last_successes and schedule.endings and schedule.endings[-1].end_tick == schedule.tick:
            recorder.record_successes(first_episode=episodes - last_successes)
        if ending_check is not None:
            ending_check.check(schedule.tick - schedule.first_ticks[schedule.rows])


class _Schedule:
    """The schedule keeps track of which episode each env is playing.

    With n envs, env j plays the episodes j, j + n, j + 2n and so on, however long they take.
    Keeping the first episodes to finish instead would favour short ones, and bias every estimate.

    An env is *live* while its steps belong to an episode. It is idle between two episodes, after
    its episode has been cut at the horizon, and once it has played its share.

    Attributes:
        episodes: How many episodes are to be played in all.
        horizon: The number of steps after which an episode is cut.
        tick: How many ticks have passed.
        live: For each env, whether it is live.
        rows: The indices of the live envs.
        playing: The number of the episode that each live env is playing.
        first_ticks: For each env, the tick at which its latest episode began.
        endings: The episodes that have ended so far.
    """

    def __init__(self, size: int, episodes: int, horizon: int) -> None:
        self.episodes = episodes
        self.horizon = horizon
        self.tick = 0
        self.first_ticks = np.zeros(size, dtype=np.int64)
        self.endings: list[Ending] = []
        self._size = size
        self._episode_of_env = np.arange(size)  # the one being played, or else the next to play
        self._next_horizon_check = horizon  # no episode can reach the horizon before this tick
        self.restart()

    @property
    def finished(self) -> bool:
        """Whether every env has played its share of the episodes."""
        return bool(self._episode_of_env.min() >= self.episodes)

    def restart(self) -> None:
        """Note that every env has just been reset."""
        self.live = self._episode_of_env < self.episodes
        self.first_ticks[:] = self.tick
        self._list_live_envs()

    def advance(self, terminated: np.ndarray, truncated: np.ndarray, is_first: np.ndarray) -> None:
        """Note that the envs have been stepped, and that those in `is_first` begin an episode."""
        self.tick += 1
        ended = terminated | truncated
        if self.tick == self._next_horizon_check:
            ended |= self.first_ticks == self.tick - self.horizon
            oldest = self.first_ticks.min(initial=self.tick, where=self.live & ~ended)
            self._next_horizon_check = int(oldest) + self.horizon

        ending_rows = (ended & self.live).nonzero()[0]
        beginning_rows = is_first.nonzero()[0]
        if len(ending_rows):
            self.end(ending_rows, self.tick, terminated, truncated)
        if len(beginning_rows):
            self.first_ticks[beginning_rows] = self.tick
            self.live[beginning_rows] = self._episode_of_env[beginning_rows] < self.episodes
        if len(ending_rows) or len(beginning_rows):
            self._list_live_envs()

    def end(
        self, rows: np.ndarray, end_tick: int, terminated: np.ndarray, truncated: np.ndarray
    ) -> None:
        """Note that the episodes of the envs `rows` took their last step just before `end_tick`."""
        episodes = self._episode_of_env[rows]
        ending = Ending(
            episodes=episodes,
            first_ticks=self.first_ticks[rows],
            end_tick=end_tick,
            terminated=terminated[rows],
            truncated=truncated[rows],
        )
        self.endings.append(ending)
        self._episode_of_env[rows] = episodes + self._size
        self.live[rows] = False

    def _list_live_envs(self) -> None:
        self.rows = self.live.nonzero()[0]
        self.playing = self._episode_of_env[self.rows]


class _ActionChooser:
    """The chooser draws a policy's actions at each tick, and carries its memory to the next."""

    def __init__(
        self, policy: Policy, driver: Driver, schedule: _Schedule, rng: np.random.Generator
    ) -> None:
        self._policy = policy
        self._driver = driver
        self._schedule = schedule
        self._rng = rng
        self._has_state = policy.traits.has_state
        self._view: View | None = None  # of all the envs; kept only with masks or a state
        self._actions: np.ndarray | None = None

    def choose(self, observations: Tree) -> tuple[np.ndarray, dict[str, Any]]:
        """Return an action for every env, and the columns to log about the live envs' choices."""
        policy = self._policy
        schedule = self._schedule
        rows = schedule.rows
        masks = self._driver.masks()
        if masks is None and policy.needs_masks:
            raise ValueError("this policy uses action masks; give the env an action_masks method")
        if masks is None and not self._has_state:
            seen = View(_trees.take(observations, rows))
        else:
            is_first = schedule.first_ticks == schedule.tick
            self._view = policy.view_after(self._view, observations, masks, is_first)
            seen = self._view[rows]
        distribution = policy.at(seen)
        chosen = policy.shaped(distribution.sample(self._rng))

        # A vector env steps its idle copies too, so they need valid actions. They repeat an earlier
        # one, unless a mask could forbid that.
        if self._actions is None:
            self._actions = np.repeat(chosen[:1], self._driver.size, axis=0)
        self._actions[rows] = chosen
        if policy.needs_masks and masks is not None and self._view:
            idle = ~schedule.live & np.any(masks, axis=1)
            if idle.any():
                self._actions[idle] = policy.shaped(policy.at(self._view[idle]).sample(self._rng))

        # If the table of all actions holds the log-probability of the chosen one, a single look-up
        # at the end is far cheaper than one at each tick.
        table = listed(distribution)
        is_in_table = table is not None and type(distribution) is Categorical and chosen.ndim == 1
        choices = {
            "observations": seen.observations,
            "masks": seen.masks,
            "actions": chosen,
            "log_probs": None if is_in_table else distribution.log_prob(chosen),
            "all_log_probs": table,
        }
        return self._actions, choices


class _Recorder:
    """The recorder keeps the steps of the live envs, tick by tick."""

    def __init__(
        self, driver: Driver, schedule: _Schedule, wanted: InfoKeys, with_infos: bool
    ) -> None:
        self._driver = driver
        self._schedule = schedule
        self._signals = wanted.signals
        self._with_infos = with_infos
        self._ticks: list[TickSteps] = []
        self._successes: dict[int, Any] = {}  # by the episode's number
        self._groups = {name: np.empty(schedule.episodes, dtype=object) for name in wanted.groups}

    def record_groups(self) -> None:
        """Keep the subgroup values of the episodes that begin at this tick."""
        schedule = self._schedule
        begins = schedule.first_ticks[schedule.rows] == schedule.tick
        if not begins.any():
            return
        for name, by_episode in self._groups.items():
            values = _read_group(self._driver, name, schedule.rows[begins])
            for episode, value in zip(schedule.playing[begins], values, strict=True):
                by_episode[episode] = value

    def record_step(self, choices: dict[str, Any], rewards: np.ndarray, observations: Tree) -> None:
        """Keep the step that the live envs have just taken, which led to `observations`."""
        schedule = self._schedule
        rows = schedule.rows
        columns = choices | self._outcomes(rewards, rows)
        if self._with_infos:
            # An env does not know that we cut its episode at the horizon, and so does not report
            # the final observation itself.
            is_cut = schedule.first_ticks[rows] + schedule.horizon == schedule.tick + 1
            for index in np.flatnonzero(is_cut):
                final = copy.deepcopy(_trees.take(observations, int(rows[index])))
                columns["infos"][index].setdefault(LAST_OBSERVATION, final)
        self._ticks.append((schedule.playing, schedule.tick, columns))

    def record_successes(self, first_episode: int) -> None:
        """Keep any `is_success` of the episodes that have just ended, from `first_episode` on."""
        ended = self._schedule.endings[-1].episodes
        for episode in ended[ended >= first_episode].tolist():
            row = np.array([episode % self._driver.size])
            with contextlib.suppress(MissingInfoKey):
                (success,) = self._driver.info("is_success", row)
                if success is not None:
                    self._successes[episode] = copy.copy(success)

    def record_interrupted_step(self, choices: dict[str, Any]) -> None:
        """Keep the episodes that ended in a tick at which a later env raised an error."""
        if not isinstance(self._driver, Pool):
            return  # a vector env that raises an error returns nothing about its other copies
        schedule = self._schedule
        rewards, terminated, truncated = self._driver.partial_step
        ended = np.flatnonzero((terminated | truncated)[schedule.rows])
        if len(ended):
            rows = schedule.rows[ended]
            columns = _trees.take(choices, ended) | self._outcomes(rewards, rows)
            self._ticks.append((schedule.playing[ended], schedule.tick, columns))
            schedule.end(rows, schedule.tick + 1, terminated, truncated)

    def ended_episodes(self) -> Played:
        """Return the episodes that have ended. Nothing more can be recorded afterwards."""
        schedule = self._schedule
        played = sort_into_episodes(
            self._ticks, schedule.endings, self._groups, all_ended=schedule.finished
        )
        successes = tuple(self._successes[episode] for episode in sorted(self._successes))
        return dataclasses.replace(played, successes=successes)

    def salvage(self) -> Played | None:
        """Return the episodes that had ended before an env's error, or None if none had."""
        return self.ended_episodes() if self._schedule.endings else None

    def _outcomes(self, rewards: np.ndarray, rows: np.ndarray) -> dict[str, Any]:
        """Return the columns that say what the latest step gave in the envs `rows`."""
        signals = None
        if self._signals:
            signals = {name: _read_signal(self._driver, name, rows) for name in self._signals}
        infos = None
        if self._with_infos:
            infos = np.empty(len(rows), dtype=object)
            infos[:] = [self._driver.whole_info(row) for row in rows.tolist()]
        return {"rewards": rewards[rows], "columns": signals, "infos": infos}


def _read_group(driver: Driver, name: str, rows: np.ndarray) -> Any:
    """Return what the latest reset of the envs `rows` reported under the key `name`."""
    try:
        return driver.info(name, rows, at_reset=True)
    except MissingInfoKey as error:
        raise ValueError(
            f"the info of the env's reset has no {name!r} to define a subgroup by; it has "
            f"{_keys_of(error)}. What only steps report depends on the actions, and cannot define "
            "one"
        ) from None


def _read_signal(driver: Driver, name: str, rows: np.ndarray) -> np.ndarray:
    """Return the signal `name` of the latest step in the envs `rows`, as finite floats."""
    try:
        reported = driver.info(name, rows)
    except MissingInfoKey as error:
        raise ValueError(
            f"the info of a step has no signal {name!r}; it has {_keys_of(error)}. Check the name, "
            "and have the env give it at every step, as 0 where nothing happened"
        ) from None
    try:
        values = np.array(reported, dtype=float).reshape(len(rows))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"the signal {name!r} is not one number a step: {reported!r:.80}"
        ) from error
    if not np.isfinite(values).all():
        raise ValueError(f"the signal {name!r} is missing, NaN or infinite at a step; fix the env")
    return values


def _keys_of(error: MissingInfoKey) -> str:
    """List the keys that an info does have, shortened to fit into a message."""
    return f"{sorted(map(str, error.args))!s:.200}"
