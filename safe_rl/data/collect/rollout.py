"""`collect`: running a policy for a fixed number of episodes, and logging them.

The episodes are numbered, and divided into *blocks* of consecutive numbers. Each block is played in
new copies of the env, with seeds that depend only on the collection's seed and on the block's first
number. So the result is the same on any number of workers.
"""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from safe_rl import _checks, _parallel, _random, _trees, identity
from safe_rl._types import EnvLike
from safe_rl.data import behavior, ranges
from safe_rl.data.collect.open_ended import WHOLE_EPISODES
from safe_rl.data.collect.playing import play
from safe_rl.data.collect.recording import Played
from safe_rl.data.collect.source import Source
from safe_rl.data.episodes import Episodes
from safe_rl.data.joining import concatenate
from safe_rl.data.ragged import GROUP, SIGNAL
from safe_rl.data.returns import AUTO, ReturnSpec, SpecLike
from safe_rl.data.signals import InfoKeys
from safe_rl.env_checks import independence
from safe_rl.policies.base import Policy, PolicyLike
from safe_rl.policies.coercion import as_policy

MAX_EPISODES = 20_000_000  # an arbitrary limit, so that a slip in the number does not fill memory
MAX_REWARD = 1e30  # learners keep returns in float32, which ends at 3e38
# An automatic range is measured on a tenth as many episodes as the collection has, within these
# limits. The values are choices: more episodes find more extreme returns, and cost more steps.
_FEWEST_FOR_RANGE = 20
_MOST_FOR_RANGE = 200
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
    """Run a policy in an env for a fixed number of whole episodes, and return their log.

    Args:
        env: An env, its id, a function that makes one, a vector env or an SB3 VecEnv.
        policy: A `Policy`, an agent or an SB3 model, or the path of one.
        episodes: How many episodes to run, up to 20 million.
        seed: The seed of all the randomness. Two collections with one seed share their randomness,
            so a gate counts them as the same episodes.
        spec: The horizon and the limits of the return. It is needed unless `ReturnSpec.for_env`
            knows the env. With "auto", extra episodes run first to measure a range: a tenth as
            many, from 20 to 200. Those are not returned.
        worst_return: With `spec="auto"`, the least that an episode can return. It makes bounds
            exact, and a lower return is then an error.
        signals: Keys of each step's `info` to keep, for constraints. If `step` returns a cost as
            one of six values, its key is "cost".
        groups: Keys of the `info` of `reset` to keep, for a constraint's `where`.
        n_envs: How many copies of the env to step together, if it can be copied. Another number
            gives other random draws.
        n_jobs: How many worker processes to use, if the env can be copied. The result does not
            depend on it.
        probe: Whether to check first, with a few extra episodes, that the env keeps no state from
            one episode to the next. Without that check, results state this as an assumption.

    Examples:
        >>> import safe_rl as srl
        >>> env = "SafeRL/SimpleGridworld-v0"
        >>> data = srl.collect(env, srl.baseline_policy(env), 1000, seed=0)
        >>> len(data), round(data.returns.mean())
        (1000, -9)
    """
    behavior_policy = as_policy(policy)
    source = Source(env, behavior_policy, n_envs, probe=probe)
    source.wanted = InfoKeys(signals=signals, groups=groups)  # type: ignore[arg-type]
    seed = _random.resolve(seed)
    return_spec = source.spec(spec, worst_return)
    # An automatic spec that the user passed in has been measured already, and is kept as it is.
    if spec == AUTO or (spec is None and return_spec.automatic):
        return_spec = measured(
            source, behavior_policy, episodes, seed=seed, spec=return_spec, n_jobs=n_jobs
        )
    return draw(source, behavior_policy, episodes, seed=seed, spec=return_spec, n_jobs=n_jobs)


def measured(
    source: Source, policy: Policy, episodes: int, seed: int, spec: ReturnSpec, n_jobs: int | None
) -> ReturnSpec:
    """Return the spec for a collection of `episodes`, with any automatic range measured.

    The range is measured on pilot episodes, which are then thrown away. While every reward has been
    0, more pilots are run, up to about as many episodes as the collection will have.
    """
    episodes = _checks.count("the number of episodes", episodes)
    if not spec.automatic:
        return spec
    pilot_size = min(max(episodes // 10, _FEWEST_FOR_RANGE), _MOST_FOR_RANGE)
    for already_run in range(0, episodes, pilot_size):
        pilot_seed = _random.derive(seed, "range", already_run)
        pilot = draw(source, policy, pilot_size, pilot_seed, spec, n_jobs)
        spec = ranges.widened(spec, ranges.span(pilot))
        if spec.seen != (0, 0):
            break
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
    successes: deque[Any] | None = None,
) -> Episodes:
    """Collect episodes as `collect` does, from a source and a spec that have been prepared.

    Args:
        on_failure: If the env raises an error, this is called with the episodes that had finished,
            if any had, and the error is then raised again. With several copies of the env, those
            episodes favour short ones, so they must not be tested.
        on_infos: This is called with each step's whole info, in the order of the episodes' rows.
        successes: A queue with a `maxlen`, which gets the last episodes' `info["is_success"]`.
    """
    episodes = _checks.count("the number of episodes", episodes)
    if episodes > MAX_EPISODES:
        raise ValueError(f"one collection holds at most {MAX_EPISODES:,} episodes; make several")
    policy.check_spaces(source.observation_space, source.action_space)
    source.prober.check_once(source, policy, spec.horizon, seed)

    size = source.block or episodes
    blocks = [range(start, min(start + size, episodes)) for start in range(0, episodes, size)]
    last_successes = 0
    if successes is not None and not source.is_trusted:  # no trusted env reports any
        last_successes = successes.maxlen or episodes
    play_block = functools.partial(
        _play_block,
        source=source,
        policy=policy,
        seed=seed,
        spec=spec,
        with_infos=on_infos is not None,
        last_successes=last_successes,
        salvage=on_failure is not None,
    )
    in_parallel = len(blocks) > 1 and source.runs_in_workers
    results: list[_BlockResult] = []
    try:
        for result in _parallel.imap(play_block, blocks, n_jobs if in_parallel else 1):
            results.append(result)  # one at a time, so that a failure leaves the earlier ones
    except _EnvFailed as failure:
        error, salvaged = failure.args
        if error.__traceback__ is None:  # it came from a worker, whose traceback is in the cause
            error.__cause__ = failure.__cause__
    else:
        data = _joined(results, source)
        source.prober.check_other_actions(source, policy, data, seed)
        if on_infos is not None:
            on_infos(np.concatenate([result.infos for result in results]))
        if successes is not None:
            successes.extend(success for result in results for success in result.successes)
        return data

    # The env's error is raised outside the handler, so that `_EnvFailed` is not in its traceback.
    if salvaged is not None:
        results.append(salvaged)
    if results and on_failure is not None:
        on_failure(_joined(results, source))
    raise error


def run_block(
    source: Source,
    policy: Policy,
    seed: int,
    spec: ReturnSpec,
    block: range,
    *,
    action_stream: str = "actions",
    on_failure: Callable[[Episodes], None] | None = None,
) -> Episodes:
    """Play one block of episodes in this process, without the checks that `draw` makes of the env.

    Args:
        block: The numbers of the episodes.
        action_stream: A name from which, with the seed, the draws of the actions follow. The env's
            own draws follow from the seed alone.
        on_failure: As in `draw`.
    """
    try:
        result = _play_block(
            block,
            source=source,
            policy=policy,
            seed=seed,
            spec=spec,
            action_stream=action_stream,
            salvage=on_failure is not None,
        )
    except _EnvFailed as failure:
        error, salvaged = failure.args
    else:
        return result.episodes
    if salvaged is not None and on_failure is not None:
        on_failure(salvaged.episodes)
    raise error


@dataclass(frozen=True)
class _BlockResult:
    """This holds what a worker sends back from one block.

    Attributes:
        episodes: The block's episodes.
        turns: For each episode, how many episodes its copy of the env had played before it.
        infos: Each step's whole info, or None if that was not asked for.
        successes: As in `Played`.
    """

    episodes: Episodes
    turns: np.ndarray
    infos: Any
    successes: tuple[Any, ...]


class _EnvFailed(Exception):
    """This carries an env's error out of a worker, together with the episodes that had finished.

    Its `args` are the error, and a `_BlockResult` or None.
    """


def _play_block(
    block: range,
    *,
    source: Source,
    policy: Policy,
    seed: int,
    spec: ReturnSpec,
    action_stream: str = "actions",
    with_infos: bool = False,
    last_successes: int = 0,
    salvage: bool = False,
) -> _BlockResult:
    """Play the episodes `block`. With `salvage`, an env's error is raised inside `_EnvFailed`."""
    env_seed = _random.derive(seed, "env", block.start)
    first_label = _random.derive(seed, "labels") + block.start
    rng = np.random.default_rng(_random.derive(seed, action_stream, block.start))
    salvaged: list[Played | None] = []  # gets one entry if the env raises an error

    def as_result(played: Played) -> _BlockResult:
        episodes = _as_episodes(
            played,
            labels=first_label + played.numbers,
            source=source,
            policy=policy,
            spec=spec,
            assumptions=assumptions,
        )
        turns = played.numbers // driver.size
        return _BlockResult(
            episodes=episodes, turns=turns, infos=played.infos, successes=played.successes
        )

    try:
        with source.open(block, env_seed) as (driver, assumptions):
            played = play(
                driver,
                policy,
                episodes=len(block),
                horizon=spec.horizon,
                seed=env_seed,
                rng=rng,
                wanted=source.wanted,
                with_infos=with_infos,
                last_successes=last_successes,
                ending_check=source.ending_check,
                on_failure=salvaged.append if salvage else None,
            )
    except Exception as error:
        if not salvaged:
            raise
        finished = salvaged[0]
        raise _EnvFailed(error, None if finished is None else as_result(finished)) from error
    return as_result(played)


def _as_episodes(
    played: Played,
    *,
    labels: np.ndarray,
    source: Source,
    policy: Policy,
    spec: ReturnSpec,
    assumptions: list[str],
) -> Episodes:
    """Check what was played against the spec, and mark it with the env and policy it came from."""
    columns = dict(played.columns)
    _check_size("a reward", columns["rewards"])
    for name in source.wanted.signals:
        _check_size(f"the signal {name!r} a value", columns["columns"][name])
    terminated = columns.pop("terminated")
    truncated = columns.pop("truncated")

    assumptions = [*assumptions, *source.prober.assumptions(source)]
    if source.ending_check is not None:
        assumptions.append(WHOLE_EPISODES)
    elif (~terminated & (np.diff(played.offsets) < spec.horizon)).any():
        assumptions.append(_ENDED_EARLY)
    roles = dict.fromkeys(source.wanted.signals, SIGNAL)
    roles |= dict.fromkeys(source.wanted.groups, GROUP)
    data = Episodes(
        spec=spec,
        offsets=played.offsets,
        identities=identity.of_collected(labels),
        behaviors=np.full(len(labels), behavior.tag(policy)),
        behavior_tables=behavior.tables(policy),
        terminated=terminated,
        truncated=truncated | ~terminated,  # an episode that we cut at the horizon has neither flag
        assumptions=tuple(assumptions),
        conditions=source.conditions,
        roles=roles,
        observation_space=source.observation_space,
        action_space=source.action_space,
        **columns,
    )
    return data.check()


def _check_size(what: str, values: np.ndarray) -> None:
    """Refuse finite numbers so large that sums of them, or of their squares, would overflow."""
    too_large = np.isfinite(values) & (np.abs(values) > MAX_REWARD)
    if too_large.any():
        raise ValueError(
            f"the env gave {what} of {values[too_large][0]:g}, past the limit of ±{MAX_REWARD:g}; "
            "if that stands for a failure, give a penalty of the size that the failure really has"
        )


def _joined(results: list[_BlockResult], source: Source) -> Episodes:
    """Join the blocks' episodes, and refuse them if the copies of the env shared their noise."""
    data = concatenate([result.episodes for result in results])
    if source.is_trusted:
        return data
    # Shared noise may show in the returns, in the first observations or in the signals.
    starts = data.offsets[:-1]
    first_observations = _trees.leaves(_trees.take(data.observations, starts))
    observation_sums = np.sum(
        [part.reshape(len(data), -1).sum(axis=1) for part in first_observations], axis=0
    )
    signal_sums = [np.add.reduceat(values, starts) for values in data.signals.values()]
    turns = np.concatenate([result.turns for result in results])
    for values in (data.returns, observation_sums, *signal_sums):
        independence.check_unrelated(values, turns)
    return data
