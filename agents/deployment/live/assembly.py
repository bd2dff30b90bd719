"""Turning the events of settled episodes into `Episodes`. No policy is needed for that."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from safe_rl import _cells, _trees, identity
from safe_rl.agents.deployment.live import inputs, packing, places
from safe_rl.agents.deployment.live.account import (
    ACT,
    REWARD,
    Account,
    Limits,
    is_within,
    limits_of,
)
from safe_rl.agents.deployment.live_terms import LiveTerms, Place
from safe_rl.data import labelled, unreported
from safe_rl.data.episodes import Episodes
from safe_rl.data.offsets import offsets_of
from safe_rl.data.ragged import GROUP, SIGNAL
from safe_rl.data.returns import RETURN, ReturnSpec
from safe_rl.objectives.constraints import Constraint
from safe_rl.storage.database import EventRow, Events

ID_COLUMN = "episode_id"  # holds the id that `act` was given


@dataclass(frozen=True)
class Settled:
    """A `Settled` holds one episode as it counts: its steps within the horizon, and their reports.

    Attributes:
        number: The number of its first event.
        steps: What `act` stored of each step.
        rewards: The reward of each step, with a stand-in for any that was not reported.
        signals: Each signal's value at each step, with NaN where it was not reported.
        is_reported: Whether its return is known.
    """

    id: str
    number: int
    account: Account
    steps: list[dict[str, Any]]
    rewards: np.ndarray
    signals: dict[str, np.ndarray]
    is_reported: bool

    @classmethod
    def of(
        cls, events: Sequence[EventRow], terms: LiveTerms, spec: ReturnSpec, limits: Limits
    ) -> "Settled":
        """Read all the events of one settled episode."""
        account = Account.after(events[-1])
        length = min(account.steps, spec.horizon)
        steps = []
        rewards = np.zeros(length)
        has_reported = np.zeros(length, dtype=bool)
        signals: dict[str, np.ndarray] = {}
        for event in events:
            if event.kind == ACT and event.step < length:
                steps.append(packing.unpack(event.details))
            elif event.kind == REWARD and event.step < length:
                report = packing.unpack(event.details)
                rewards[event.step] += report["reward"]
                has_reported[event.step] = True
                for name, value in report["signals"]:
                    values = signals.setdefault(name, np.full(length, np.nan))
                    values[event.step] = np.nansum([values[event.step], value])

        if terms.default_reward is None:
            is_reported = has_reported.all() and (account.done or length == spec.horizon)
        else:
            is_reported = True
            rewards[~has_reported] = terms.default_reward
        total = float(rewards @ spec.discounts[:length])
        is_reported = bool(is_reported and not account.refused and is_within(total, limits[RETURN]))
        if not is_reported:
            # A discount would blow up the last step's share, and the first step has none.
            step = -1 if spec.gamma == 1 else 0
            rewards[step] += np.clip(_worst_return(total, spec), *limits[RETURN]) - total
        first = events[0]
        return cls(first.episode, first.number or 0, account, steps, rewards, signals, is_reported)


def _worst_return(total: float, spec: ReturnSpec) -> float:
    """Return the worst return. Under a measured range it is the worst seen, or that would grow."""
    if spec.seen is not None and spec.conditional:
        return min(total, spec.seen[0])
    return spec.low


def place_after(start: Place, settled: Sequence[Settled]) -> Place:
    """Return the place after some episodes that begin at `start`."""
    return Place(settled[-1].number, start.count + len(settled)) if settled else start


@dataclass(frozen=True)
class Reader:
    """A `Reader` reads settled episodes, under one spec and one set of constraints."""

    events: Events
    terms: LiveTerms
    spec: ReturnSpec
    constraints: Sequence[Constraint]

    def read(self, after: int, until: int, most: int | None) -> list[Settled]:
        """Return the episodes with numbers above `after` and up to `until`, or the first `most`."""
        limits = limits_of(self.spec, self.constraints)
        found = itertools.islice(self.events.episodes(after, until), most)
        return [Settled.of(episode, self.terms, self.spec, limits) for episode in found]

    def unpruned(self, start: Place, until: int, most: int | None) -> tuple[Place, list[Settled]]:
        """Read from a place, or from where pruning ends if that is later. Return that place too."""
        while True:
            start = max(start, places.read(self.events, places.PRUNED))
            settled = self.read(start.number, until, most)
            if places.read(self.events, places.PRUNED) <= start:  # none was removed meanwhile
                return start, settled

    def as_episodes(self, settled: Sequence[Settled], start: Place) -> Episodes:
        """Return consecutive episodes that begin at `start`, with every signal that has a limit."""
        terms = self.terms
        spec = self.spec
        steps = [step for episode in settled for step in episode.steps]
        lengths = np.array([len(episode.steps) for episode in settled], dtype=int)
        is_done = np.array([episode.account.done for episode in settled], dtype=bool)
        was_cut = np.array(
            [episode.account.steps > spec.horizon for episode in settled], dtype=bool
        )
        is_unreported = np.array([not episode.is_reported for episode in settled], dtype=bool)
        observations = _observations(steps, terms)
        groups = inputs.as_table([dict(episode.steps[0]["groups"]) for episode in settled])
        signals, flags = _signals(settled, self.constraints, limits_of(spec, self.constraints))
        by_episode = groups | flags
        by_episode[unreported.column(RETURN)] = is_unreported
        by_episode[ID_COLUMN] = _cells.text_array(episode.id for episode in settled)
        roles = dict.fromkeys(signals, SIGNAL) | dict.fromkeys(groups, GROUP)
        if isinstance(terms.observation_space, _cells.Rows):
            roles |= dict.fromkeys(observations, labelled.FEATURE)
        space: Any = terms.action_space
        return Episodes(
            spec=unreported.whole(spec) if is_unreported.any() else spec,
            offsets=offsets_of(lengths),
            observations=observations,
            actions=np.array([step["action"] for step in steps], space.dtype).reshape(
                -1, *space.shape
            ),
            rewards=np.concatenate([np.zeros(0), *(episode.rewards for episode in settled)]),
            log_probs=np.array([step["log_prob"] for step in steps], dtype=float),
            all_log_probs=_stacked(steps, "all_log_probs"),
            masks=_stacked(steps, "masks"),
            columns={name: np.repeat(cells, lengths) for name, cells in by_episode.items()}
            | signals,
            identities=_identities(settled, terms.first_label + start.count),
            behaviors=np.array([int(episode.account.policy, 16) for episode in settled], np.uint64),
            terminated=is_done & ~was_cut,
            truncated=~is_done | was_cut,
            observation_space=terms.observation_space,
            action_space=space,
            action_labels=terms.action_labels,
            actions_declared=terms.action_labels is not None,
            roles=roles,
            start_times=np.array([episode.account.began for episode in settled], dtype=float),
            assumptions=_assumptions(terms),
        ).check()


def _observations(steps: list[dict[str, Any]], terms: LiveTerms) -> _trees.Tree:
    space = terms.observation_space
    if isinstance(space, _cells.Rows):
        return inputs.as_table([dict(step["row"]) for step in steps])
    if not steps:
        return _trees.map(lambda part: np.zeros((0, *part.shape), part.dtype), space)
    by_leaf = zip(*(step["observation"] for step in steps), strict=True)
    return _trees.from_leaves(space, [np.concatenate(batches) for batches in by_leaf])


def _stacked(steps: list[dict[str, Any]], name: str) -> np.ndarray | None:
    """Return an array with a row for each step, or None unless every step has one."""
    if not steps or not all(name in step for step in steps):
        return None
    return np.array([step[name] for step in steps])


def _identities(settled: Sequence[Settled], first_label: int) -> np.ndarray:
    labels = np.uint64(first_label) + np.arange(len(settled), dtype=np.uint64)
    names = [episode.steps[0]["unit"] for episode in settled]
    if not any(names):
        return identity.of_collected(labels)
    from safe_rl.data.steps import units  # imports pandas, which is slow

    # An id such as "null" is a gap in a table. Here it is a unit like any other.
    return identity.of_collected(labels, np.maximum(units.hashes(_cells.text_array(names)), 1))


def _signals(
    settled: Sequence[Settled], constraints: Sequence[Constraint], limits: Limits
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Return each signal at every step, and the columns that flag the episodes which lack it."""
    worst = {
        each.outcome: _worst_total(each, limits) for each in constraints if each.outcome != RETURN
    }
    names = dict.fromkeys([*worst, *(name for episode in settled for name in episode.signals)])
    signals = {}
    flags = {}
    for name in names:
        parts = [np.zeros(0)]
        is_missing = []
        for episode in settled:
            values = episode.signals.get(name, np.full(len(episode.steps), np.nan))
            total = values.sum()
            is_known = (
                episode.is_reported and not np.isnan(total) and is_within(total, limits.get(name))
            )
            if not is_known and name in worst:
                values = np.nan_to_num(values)
                values[-1] += worst[name] - values.sum()
            parts.append(values)
            is_missing.append(not is_known)
        signals[name] = np.nan_to_num(np.concatenate(parts))
        flags[unreported.column(name)] = np.array(is_missing, dtype=bool)
    return signals, flags


def _worst_total(constraint: Constraint, limits: Limits) -> float:
    """Return the sum of a signal that is worst for a constraint. A chance needs no limits."""
    low, high = limits.get(constraint.outcome, (0, 1))
    return high if constraint.at_most is not None else low


def _assumptions(terms: LiveTerms) -> tuple[str, ...]:
    silence = "An episode that was not reported in full counts against the candidate."
    if terms.default_reward is not None:
        silence = f"A step that was not reported by then has the reward {terms.default_reward:g}."
    return (
        f"The return is what is reported within {terms.wait:g} seconds of an episode's start.",
        silence,
    )
