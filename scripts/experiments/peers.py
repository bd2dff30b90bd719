"""Comparisons with other packages, which `make peers` installs."""

import contextlib
import io
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import safe_rl as srl
from experiments import speed
from experiments.trials import Study
from safe_rl.estimators.trace import trace

_GAMMA = 0.9
_CELLS = 9


def _confidence_sequence(study: Study) -> list[list]:
    """The peer is handed each episode's weight and return ready-made; we start from the steps."""
    from estimators.bandits.cs import Interval

    candidate, data = speed.twenty_step_log(study.size(10_000, 100_000))
    pairs = list(
        zip(
            np.exp(trace(candidate, data).final_log_weights).tolist(),
            data.returns.tolist(),
            strict=True,
        )
    )

    def theirs() -> float:
        interval = Interval(data.spec.low, data.spec.high)
        for weight, value in pairs:
            interval.add_example(1.0, value, weight)
        return interval.get(alpha=0.1)[0]  # two-sided, so 0.05 below

    times = speed.best_times(lambda: srl.hcope(candidate, data), theirs)
    truth = srl.envs.exact_value(speed.GRID, candidate)
    gaps = truth - srl.hcope(candidate, data).lower, truth - theirs()
    return [
        speed.faster(f"Default bound, {len(data):,} episodes", "`vw-estimators`", *times, 4),
        [
            "Its gap to the true value",
            f"{gaps[1]:.2f}",
            f"{gaps[0]:.2f}",
            gaps[0] < gaps[1],
        ],
    ]


def _grid_value(env: Any, probs: np.ndarray) -> float:
    """Dynamic programming on the peer's own gridworld."""
    after = np.zeros((_CELLS, 4), dtype=int)
    rewards = np.zeros((_CELLS, 4))
    for state, action in np.ndindex(after.shape):
        env.reset()
        env.state = state
        rewards[state, action] = env.transition(action)
        after[state, action] = env.state
    value = np.zeros(_CELLS)
    for _ in range(100):
        value = (probs * (rewards + _GAMMA * value[after])).sum(axis=1)
        value[-1] = 0
    return value[0]


def _tutorial(seed: int, with_peer: bool) -> list[float]:
    """Both packages on the same 1,000 episodes: the time and the policy's value of each."""
    from scipy.special import softmax
    from seldonian.dataset import Episode, RLDataSet, RLMetaData
    from seldonian.RL.Agents.Policies.Softmax import DiscreteSoftmax
    from seldonian.RL.environments.gridworld import Gridworld
    from seldonian.seldonian_algorithm import SeldonianAlgorithm
    from seldonian.spec import createRLSpec

    env = Gridworld(3)
    rng = np.random.default_rng(seed)
    rows = []
    for episode in range(1000):
        env.reset()
        while not env.terminal_state:
            state = env.state
            action = int(rng.integers(4))
            rows.append((episode, state, action, env.transition(action)))
    episode, states, actions, rewards = np.array(rows).T
    uniform = srl.TabularPolicy.from_probs(np.full((_CELLS, 4), 0.25))
    found = {}
    chances = np.full(len(rows), 0.25)

    def ours() -> None:
        spec = srl.ReturnSpec(100, (-1, 1), gamma=_GAMMA, return_range=(-10, 1))
        data = srl.Episodes.from_steps(
            episode=episode,
            obs=states,
            action=actions,
            reward=rewards,
            action_prob=chances,
            spec=spec,
            behavior=uniform,
        )
        found["ours"] = (srl.improve(uniform, data, -0.25, seed=seed).policy or uniform).probs

    def theirs() -> None:
        logs = [
            Episode(*(x[episode == i] for x in (states, actions, rewards, chances)))
            for i in range(1000)
        ]
        dataset = RLDataSet(logs, RLMetaData(["episode_index", "O", "A", "R", "pi_b"]))
        policy = DiscreteSoftmax({}, env.env_description)
        spec = createRLSpec(dataset, policy, ["J_pi_new_IS >= -0.25"], [0.05], {"gamma": _GAMMA})
        spec.optimization_hyperparams |= {"num_iters": 20, "alpha_theta": 0.01, "alpha_lamb": 0.01}
        with (
            tempfile.TemporaryDirectory() as scratch,
            contextlib.chdir(scratch),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            passed, logits = SeldonianAlgorithm(spec).run()
        found["theirs"] = softmax(logits, axis=1) if passed else uniform.probs

    result = [*speed.best_times(ours, repeats=2), _grid_value(env, found["ours"])]
    if with_peer:
        result += [*speed.best_times(theirs, repeats=1), _grid_value(env, found["theirs"])]
    return result


def peers(study: Study) -> bool:
    """`vw-estimators` and `seldonian-engine`."""
    folder = Path(sys.prefix, "peers")
    if not folder.exists():
        sys.exit("the other packages are not installed; run make peers")
    sys.path.append(str(folder))
    # The peer is slow and steady, so it gets few logs. A refusal counts as the uniform policy.
    runs = [_tutorial(seed, seed < study.size(1, 3)) for seed in study.seeds(10, 40)]
    ours, _, theirs, their_value = np.mean([run for run in runs if len(run) == 4], axis=0)
    values = np.array([run[1] for run in runs])
    value = values.mean()  # the uniform policy is worth −0.249
    improved = np.mean(values > -0.24)
    rows = [
        *_confidence_sequence(study),
        speed.faster(
            "`improve`, 1,000 episodes of a 3×3 gridworld", "`seldonian-engine`", ours, theirs, 20
        ),
        [
            "Its policy's mean true value",
            f"{their_value:.3f}",
            f"{value:.3f} ({improved:.0%} improved)",
            value > their_value,
        ],
    ]
    return speed.report(study, "peers", rows)
