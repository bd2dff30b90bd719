"""What Daedalus reaches with its default settings, and how the searches compare."""

import time
import warnings

import gymnasium as gym
import numpy as np
from gymnasium.envs.toy_text.frozen_lake import generate_random_map

import safe_rl as srl
from experiments.trials import Study
from safe_rl.envs import exact_value
from safe_rl.envs.marketing import expected_clicks

SIMPLE = "SafeRL/SimpleGridworld-v0"
GRID = "SafeRL/Gridworld-v0"
CAR = "SafeRL/MountainCarRepeat-v0"
MARKETING = "SafeRL/DigitalMarketing-v0"
LAKE = "FrozenLake-v1"
LARGER_LAKE = "FrozenLake-v1, a random 6×6 map"
BASELINE_VALUES = {SIMPLE: -9.12, CAR: -28.5, MARKETING: 0.0432}


def _made(env: str) -> gym.Env | str:
    if env == LARGER_LAKE:  # the first seed whose map a uniform policy solves 1% of the time
        return gym.make(LAKE, desc=generate_random_map(size=6, p=0.85, seed=2))
    return gym.make(LAKE) if env == LAKE else env


def success_rate(lake: gym.Env, policy: srl.Policy) -> float:
    """Return the chance of reaching the goal within the time limit, by dynamic programming."""
    states = lake.observation_space.n
    chances = np.exp(policy.distribution(np.arange(states)).table())
    moves = np.zeros((states, states))
    rewards = np.zeros(states)
    for state, action in np.ndindex(chances.shape):
        for chance, following, reward, ended in lake.unwrapped.P[state][action]:
            rewards[state] += chances[state, action] * chance * reward
            moves[state, following] += 0 if ended else chances[state, action] * chance
    values = np.zeros(states)
    for _ in range(lake.spec.max_episode_steps):
        values = rewards + moves @ values
    return float(values[0])


def true_value(env: str, policy: srl.Policy) -> float:
    """Exact on the gridworlds and the lakes, and from fresh episodes elsewhere."""
    if env in (LAKE, LARGER_LAKE):
        return success_rate(_made(env), policy)
    if env in (SIMPLE, GRID):
        return exact_value(env, policy)
    if env == MARKETING:
        return expected_clicks(policy, 50_000)
    return float(srl.collect(env, policy, 4000 if env == CAR else 200, seed=10**9).returns.mean())


def _train(env: str, episodes: int, per_iteration: int, seed: int) -> dict[str, float]:
    rho_minus = BASELINE_VALUES.get(env, "incumbent")
    agent = srl.Daedalus(
        "baseline", _made(env), rho_minus, episodes_per_iteration=per_iteration, seed=seed
    )
    with warnings.catch_warnings(action="ignore"):
        agent.learn(total_episodes=episodes)
    passes = sum(record.decision.passed for record in agent.history)
    return {"value": true_value(env, agent.policy), "passes": passes}


def learning(study: Study) -> bool:
    """The value of the policy that runs at the end."""
    rows = []
    for env, episodes, per_iteration, statistic, target in (
        (SIMPLE, 700, 100, np.mean, -6.2),
        (CAR, 1000, 100, np.median, -8),
        (MARKETING, 500_000, 25_000, np.median, BASELINE_VALUES[MARKETING]),
        ("CartPole-v1", 4000, 100, np.median, 450),
        (LAKE, 20_000, 100, np.median, 0.5),
        (LARGER_LAKE, 20_000, 100, np.median, 0.5),
    ):
        is_sparse = env in (LAKE, LARGER_LAKE)  # a run on these takes a minute or two
        seeds = study.seeds(1, 5) if is_sparse else study.seeds(4, 20)
        runs = study.map(_train, [(env, episodes, per_iteration, seed) for seed in seeds], env)
        values = np.array([run["value"] for run in runs])
        certified = sum(run["passes"] > 0 for run in runs)
        met = statistic(values) >= target and certified > len(runs) / 2
        rows.append(
            [
                env,
                f"{episodes:,}",
                f"{statistic.__name__} {statistic(values):.4g}",
                f"{values.min():.4g}",
                f"{certified} of {len(runs)}",
                met,
            ]
        )
    header = [
        "Environment",
        "Episodes",
        "Final value",
        "Worst seed",
        "Seeds with a pass",
    ]
    return study.table("learning", header, rows)


def _improve(env: str, episodes: int, search: str, seed: int) -> list[float]:
    start = srl.baseline_policy(env)
    data = srl.collect(env, start, episodes, seed=seed)
    began = time.process_time()
    decision = srl.improve(start, data, BASELINE_VALUES[env], seed=seed, search=search)
    seconds = time.process_time() - began
    return [decision.passed, true_value(env, decision.policy or start), seconds]


def searches(study: Study) -> None:
    """One call of `improve` with each search, on the same episodes."""
    rows = []
    for env, episodes in ((SIMPLE, 200), (CAR, 500)):
        means = {}
        for search in ("gradient", "cma", "cma-kfold"):
            cases = [(env, episodes, search, seed) for seed in study.seeds(3, 20)]
            means[search] = np.mean(study.map(_improve, cases, f"{env} {search}"), axis=0)
            passed, value, seconds = means[search]
            slower = seconds / means["gradient"][2]
            rows.append([env, episodes, search, f"{passed:.0%}", f"{value:.2f}", f"{slower:.0f}×"])
    study.table("searches", ["Environment", "Episodes", "Search", "Passed", "Value", "Time"], rows)
