"""Running a policy and logging its episodes."""

import functools
from collections.abc import Sequence

import numpy as np

from safe_rl import _checks, _parallel, _random, _trees, identity
from safe_rl._types import EnvLike
from safe_rl.data import behavior, ranges
from safe_rl.data.episodes import Episodes, concatenate
from safe_rl.data.playing import play
from safe_rl.data.ragged import SIGNAL
from safe_rl.data.signals import Wanted
from safe_rl.data.source import Source
from safe_rl.environment import independence
from safe_rl.policies.base import Policy, PolicyLike
from safe_rl.policies.sb3 import as_policy
from safe_rl.returns import AUTO, ReturnSpec, SpecLike

MAX_EPISODES = 20_000_000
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
    if spec == AUTO:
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
    source: Source, policy: Policy, episodes: int, seed: int, spec: ReturnSpec, n_jobs: int | None
) -> Episodes:
    """`collect`, from a prepared source."""
    episodes = _checks.count("the number of episodes", episodes)
    if episodes > MAX_EPISODES:
        raise ValueError(f"one collection holds at most {MAX_EPISODES:,} episodes; make several")
    policy.check_spaces(source.observation_space, source.action_space)
    size = source.block or episodes
    blocks = [range(start, min(start + size, episodes)) for start in range(0, episodes, size)]
    run = functools.partial(run_block, source, policy, seed, spec)
    parts, turns = zip(*_parallel.imap(run, blocks, n_jobs if len(blocks) > 1 else 1), strict=True)
    data = concatenate(parts)
    if not source.known:
        starts = _trees.leaves(_trees.take(data.observations, data.offsets[:-1]))
        sums = np.sum([x.reshape(episodes, -1).sum(axis=1) for x in starts], axis=0)
        totals = (np.add.reduceat(x, data.offsets[:-1]) for x in data.signals.values())
        for values in (data.returns, sums, *totals):
            independence.check_unrelated(values, np.concatenate(turns))
    return data


def run_block(
    source: Source,
    policy: Policy,
    seed: int,
    spec: ReturnSpec,
    block: range,
    stream: str = "actions",
) -> tuple[Episodes, np.ndarray]:
    """The episodes, and for each how many its copy of the env had played before it.

    Args:
        stream: Names the draws of the actions. The env's follow from the seed alone.
    """
    n, env_seed = len(block), _random.derive(seed, "env", block.start)
    rng = np.random.default_rng(_random.derive(seed, stream, block.start))
    with source.open(block, env_seed) as (driver, assumptions):
        offsets, columns = play(driver, policy, n, spec.horizon, env_seed, rng, source.wanted)
    terminated, truncated = columns.pop("terminated"), columns.pop("truncated")
    identities = np.zeros((n, 3), dtype=np.uint64)
    identities[:, identity.LABEL] = _random.derive(seed, "labels") + block.start + np.arange(n)
    if (~terminated & (np.diff(offsets) < spec.horizon)).any():
        assumptions.append(_ENDED_EARLY)
    data = Episodes(
        spec=spec,
        offsets=offsets,
        identities=identities,
        behaviors=np.full(n, behavior.tag(policy)),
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
    return data.check(), np.arange(n) // driver.size
