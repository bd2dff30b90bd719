"""Running a policy and logging its episodes."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from safe_rl import _checks, _parallel, _random, _trees, identity
from safe_rl._types import EnvLike
from safe_rl.data import behavior, ranges
from safe_rl.data.collect.playing import Played, play
from safe_rl.data.collect.source import Source
from safe_rl.data.episodes import Episodes
from safe_rl.data.joining import concatenate
from safe_rl.data.ragged import SIGNAL
from safe_rl.data.returns import AUTO, ReturnSpec, SpecLike
from safe_rl.data.signals import Wanted
from safe_rl.env_checks import independence
from safe_rl.policies.base import Policy, PolicyLike
from safe_rl.policies.sb3 import as_policy

MAX_EPISODES = 20_000_000
MAX_REWARD = 1e30  # learners keep returns in float32, which ends at 3e38
_FEWEST_FOR_RANGE, _MOST_FOR_RANGE = 20, 200  # episodes
_ENDED_EARLY = (
    "The env truncated episodes before the horizon, and their returns end there: the bound "
    "concerns the env with that time limit."
)


def collect(
    env: EnvLike,
    policy: PolicyLike,
    episodes: int,
    *,
    seed: int | None = None,
    spec: SpecLike | None = None,
    worst_return: float | None = None,
    signals: Sequence[str] = (),
    groups: Sequence[str] = (),
    n_envs: int | None = None,
    n_jobs: int | None = None,
    probe: bool = True,
) -> Episodes:
    """Run `policy` for a fixed number of whole episodes.

    Args:
        env: An env, an id, a function that makes one, a vector env or an SB3 VecEnv.
        policy: A `Policy`, an agent or an SB3 model, or the path of one.
        episodes: How many to run, up to 20 million.
        seed: Collections with one seed share their randomness, so they count as the same episodes.
        spec: Needed unless `ReturnSpec.for_env` knows the env. With "auto", a tenth as many
            episodes again, from 20 to 200, then run first to set a range, and are not returned.
        worst_return: With "auto", the least that an episode can return. It makes bounds exact,
            and a lower return is then an error.
        signals: Keys of each step's `info` to keep for constraints. A cost that `step` returns
            among six values is "cost".
        groups: Keys of the `info` of `reset` to keep, for a constraint's `where`.
        n_envs: Copies to step together, where the env can be copied. It changes the draws.
        n_jobs: Worker processes, where the env can be copied. It does not change the result.
        probe: Whether to check first, with a few extra episodes, that the env keeps no state from
            one episode to the next. Without that check, results state the assumption.

    Examples:
        >>> import safe_rl as srl
        >>> env = "SafeRL/SimpleGridworld-v0"
        >>> data = srl.collect(env, srl.baseline_policy(env), 1000, seed=0)
        >>> len(data), round(data.returns.mean())
        (1000, -9)
    """
    actor = as_policy(policy)
    source = Source(env, actor, n_envs, probe=probe)
    source.wanted = Wanted(signals, groups)  # type: ignore[arg-type]
    seed, known = _random.resolve(seed), source.spec(spec, worst_return)
    if spec == AUTO or (spec is None and known.automatic):
        known = measured(source, actor, episodes, seed, known, n_jobs)
    return draw(source, actor, episodes, seed, known, n_jobs)


def measured(
    source: Source, policy: Policy, episodes: int, seed: int, spec: ReturnSpec, n_jobs: int | None
) -> ReturnSpec:
    """The spec for a collection. An automatic range is set by episodes of its own.

    Where rewards are rare, more are run, up to about as many as the collection will have.
    """
    episodes, run = _checks.count("the number of episodes", episodes), 0
    size = min(max(episodes // 10, _FEWEST_FOR_RANGE), _MOST_FOR_RANGE)
    while spec.automatic and (not run or (spec.seen == (0, 0) and run < episodes)):
        pilot = draw(source, policy, size, _random.derive(seed, "range", run), spec, n_jobs)
        spec, run = ranges.widened(spec, ranges.span(pilot)), run + size
    return ranges.require_rewards(spec)


def draw(
    source: Source,
    policy: Policy,
    episodes: int,
    seed: int,
    spec: ReturnSpec,
    n_jobs: int | None,
    *,
    on_failure: Callable[[Episodes], None] | None = None,
    on_infos: Callable[[np.ndarray], None] | None = None,
) -> Episodes:
    """`collect`, from a prepared source.

    Args:
        on_failure: If the env raises, this is given the episodes that had finished, if any, before
            the env's error goes on. With several copies of the env, these favour short episodes.
        on_infos: This is given each step's whole info, in the order of the episodes' rows.
    """
    episodes = _checks.count("the number of episodes", episodes)
    if episodes > MAX_EPISODES:
        raise ValueError(f"one collection holds at most {MAX_EPISODES:,} episodes; make several")
    policy.check_spaces(source.observation_space, source.action_space)
    source.prober.check_once(source, policy, spec.horizon, seed)
    size = source.block or episodes
    blocks = [range(start, min(start + size, episodes)) for start in range(0, episodes, size)]
    run = functools.partial(
        _play_block,
        source,
        policy,
        seed,
        spec,
        with_infos=on_infos is not None,
        salvage=on_failure is not None,
    )
    in_parallel = len(blocks) > 1 and source.runs_in_workers
    parts: list[_Block] = []
    try:
        for part in _parallel.imap(run, blocks, n_jobs if in_parallel else 1):
            parts.append(part)  # one at a time, so that a failure leaves the earlier ones
    except _EnvFailed as failure:
        error, finished = failure.args
        if error.__traceback__ is None:  # it was raised in a worker
            error.__cause__ = failure.__cause__
    else:
        data = _joined(parts, source)
        source.prober.check_other_actions(source, policy, data, seed)
        if on_infos is not None:
            on_infos(np.concatenate([part.infos for part in parts]))
        return data
    if finished is not None:
        parts.append(finished)
    if parts and on_failure is not None:
        on_failure(_joined(parts, source))
    raise error


@dataclass(frozen=True)
class _Block:
    """The episodes that one worker played at a time.

    Attributes:
        turns: For each episode, how many its copy of the env had played before it.
        infos: Each step's whole info, if that was asked for.
    """

    episodes: Episodes
    turns: np.ndarray
    infos: Any


class _EnvFailed(Exception):
    """Carries an env's error out of a worker, with the `_Block` of what had finished, or None."""


def _joined(parts: list[_Block], source: Source) -> Episodes:
    """The episodes of all the blocks, unless they show that copies of the env share their noise."""
    data = concatenate([part.episodes for part in parts])
    if not source.known:
        turns = np.concatenate([part.turns for part in parts])
        starts = _trees.leaves(_trees.take(data.observations, data.offsets[:-1]))
        sums = np.sum([x.reshape(len(data), -1).sum(axis=1) for x in starts], axis=0)
        totals = (np.add.reduceat(x, data.offsets[:-1]) for x in data.signals.values())
        for values in (data.returns, sums, *totals):
            independence.check_unrelated(values, turns)
    return data


def run_block(
    source: Source,
    policy: Policy,
    seed: int,
    spec: ReturnSpec,
    block: range,
    stream: str = "actions",
    *,
    on_failure: Callable[[Episodes], None] | None = None,
) -> tuple[Episodes, np.ndarray]:
    """The episodes, and for each how many its copy of the env had played before it.

    Args:
        stream: Names the draws of the actions. The env's follow from the seed alone.
        on_failure: As in `draw`.
    """
    salvage = on_failure is not None
    try:
        played = _play_block(source, policy, seed, spec, block, stream=stream, salvage=salvage)
    except _EnvFailed as failure:
        error, finished = failure.args
    else:
        return played.episodes, played.turns
    if finished is not None and on_failure is not None:
        on_failure(finished.episodes)
    raise error


def _play_block(
    source: Source,
    policy: Policy,
    seed: int,
    spec: ReturnSpec,
    block: range,
    *,
    stream: str = "actions",
    with_infos: bool = False,
    salvage: bool = False,
) -> _Block:
    """Play a block. With `salvage`, an error of the env is raised inside an `_EnvFailed`."""
    env_seed = _random.derive(seed, "env", block.start)
    first_label = _random.derive(seed, "labels") + block.start
    rng = np.random.default_rng(_random.derive(seed, stream, block.start))
    salvaged: list[Played | None] = []

    def as_block(played: Played) -> _Block:
        labels = first_label + played.numbers
        episodes = _as_episodes(played, labels, source, policy, spec, assumptions)
        return _Block(episodes=episodes, turns=played.numbers // driver.size, infos=played.infos)

    try:
        with source.open(block, env_seed) as (driver, assumptions):
            played = play(
                driver,
                policy,
                n=len(block),
                horizon=spec.horizon,
                seed=env_seed,
                rng=rng,
                wanted=source.wanted,
                with_infos=with_infos,
                on_failure=salvaged.append if salvage else None,
            )
    except Exception as error:
        if not salvaged:
            raise
        raise _EnvFailed(error, salvaged[0] and as_block(salvaged[0])) from error
    return as_block(played)


def _as_episodes(
    played: Played,
    labels: np.ndarray,
    source: Source,
    policy: Policy,
    spec: ReturnSpec,
    assumptions: list[str],
) -> Episodes:
    """What was played, checked against the spec and marked with where it came from."""
    columns = dict(played.columns)
    _check_size("a reward", columns["rewards"])
    for name in source.wanted.signals:
        _check_size(f"the signal {name!r} a value", columns["columns"][name])
    terminated = columns.pop("terminated")
    truncated = columns.pop("truncated")
    identities = np.zeros((len(labels), 3), dtype=np.uint64)
    identities[:, identity.LABEL] = labels
    assumptions = [*assumptions, *source.prober.assumptions(source)]
    if (~terminated & (np.diff(played.offsets) < spec.horizon)).any():
        assumptions.append(_ENDED_EARLY)
    data = Episodes(
        spec=spec,
        offsets=played.offsets,
        identities=identities,
        behaviors=np.full(len(labels), behavior.tag(policy)),
        behavior_tables=behavior.tables(policy),
        terminated=terminated,
        truncated=truncated | ~terminated,
        assumptions=tuple(assumptions),
        conditions=source.conditions,
        roles=dict.fromkeys(source.wanted.signals, SIGNAL)
        | dict.fromkeys(source.wanted.groups, "group"),
        observation_space=source.observation_space,
        action_space=source.action_space,
        **columns,
    )
    return data.check()


def _check_size(what: str, values: np.ndarray) -> None:
    """Refuse numbers so large that sums of their squares would overflow."""
    if (too_large := np.isfinite(values) & (np.abs(values) > MAX_REWARD)).any():
        raise ValueError(
            f"the env gave {what} of {values[too_large][0]:g}, past the limit of ±{MAX_REWARD:g}; "
            "if that stands for a failure, give a penalty of the size that the failure really has"
        )
