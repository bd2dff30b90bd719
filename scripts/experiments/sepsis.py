"""ICU-Sepsis (Choudhary, Gupta and Thomas, 2024), a simulator built from clinical records.

Its tables come from the `icu-sepsis` package, which `make peers` installs. Nothing here says
anything about real patients.
"""

import functools
import sys
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

import safe_rl as srl
from experiments.trials import Study
from safe_rl.envs.base import Domain

_FIRST_END, _EPISODES = 713, 20_000


class Sepsis(Domain):
    """The package's dynamics, stepped as arrays. A reward of 1 is survival."""

    return_spec = srl.ReturnSpec(500, (0, 1), return_range=(0, 1))

    def __init__(self) -> None:
        super().__init__()
        file = Path(sys.prefix, "peers", "icu_sepsis", "envs", "assets", "dynamics.npz")
        if not file.exists():
            sys.exit("icu-sepsis is not installed; run make peers")
        with np.load(file) as tables:
            self.moves, self.start = tables["tx_mat"], tables["d_0"]
            self.pay, usual = tables["r_mat"].max(axis=(0, 1)), tables["expert_policy"]
        usual[_FIRST_END:] = 1 / usual.shape[1]
        self.clinicians = srl.TabularPolicy.from_probs(usual / usual.sum(axis=1, keepdims=True))
        self.observation_space, self.action_space = map(spaces.Discrete, usual.shape)
        self._totals = self.moves.cumsum(axis=2, dtype=np.float32)

    def initial(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return rng.choice(len(self.start), n, p=self.start)

    def advance(self, state: Any, action: Any, rng: np.random.Generator) -> tuple[Any, Any, Any]:
        totals = self._totals[state, action]
        state = (totals < rng.random((*np.shape(state), 1)) * totals[..., -1:]).sum(axis=-1)
        return state, self.pay[state], state >= _FIRST_END

    def value(self, policy: srl.Policy) -> float:
        """By solving the Bellman equations."""
        probs = np.exp(policy.distribution(np.arange(_FIRST_END)).table())
        moves = np.einsum("sa,sat->st", probs, self.moves[:_FIRST_END])
        values = np.linalg.solve(np.eye(_FIRST_END) - moves[:, :_FIRST_END], moves @ self.pay)
        return float(self.start[:_FIRST_END] @ values)

    def log(self, episodes: int, seed: int) -> srl.Episodes:
        """Of the clinicians' policy."""
        env = self.vectorised(min(max(episodes // 20, 32), 512), self.return_spec.horizon)
        return srl.collect(env, self.clinicians, episodes, seed=seed, spec=self.return_spec)


simulator = functools.cache(Sepsis)


def improved(seed: int) -> list[float]:
    """Whether the default `improve` passes, and the true gain of what then runs."""
    icu = simulator()
    decision = srl.improve(icu.clinicians, icu.log(_EPISODES, seed), "incumbent")
    return [
        decision.passed,
        icu.value(decision.policy or icu.clinicians) - icu.value(icu.clinicians),
    ]


@functools.cache
def _candidate() -> srl.Policy:
    icu = simulator()
    logs = (icu.log(_EPISODES, 1000 + seed) for seed in range(20))
    return next(filter(None, (srl.improve(icu.clinicians, x, "incumbent").policy for x in logs)))


def _passes(estimator: str, episodes: int, seeds: range) -> int:
    logs = (simulator().log(episodes, 2000 + seed) for seed in seeds)
    gates = (srl.SafetyGate("incumbent", estimator=estimator) for _ in seeds)
    return sum(gate.test(_candidate(), log).passed for gate, log in zip(gates, logs, strict=True))


def _needed(study: Study, estimator: str) -> float:
    """The least size, of those a factor √2 apart, at which at least half of the tests pass."""
    seeds = study.seeds(4, 12)
    for size in np.geomspace(1000, 128_000, 15).round().astype(int).tolist():
        cases = [(estimator, size, seeds[half::2]) for half in range(2)]
        if 2 * sum(study.map(_passes, cases, f"{estimator} {size}")) >= len(seeds):
            return size
    return np.inf


def sepsis(study: Study) -> bool:
    """`improve` on 20,000 episodes; and the episodes that one of its policies needs to pass."""
    runs = np.array(study.map(improved, [(seed,) for seed in study.seeds(2, 20)], "improve"))
    passes, gain = runs[:, 0].sum(), np.median(runs[:, 1])
    needed = {name: _needed(study, name) for name in ("auto", "budgeted", "stopped")}
    sizes = {name: f"{n:,}".replace("inf", "over 128,000") for name, n in needed.items()}
    rows = [
        ["Passes of `improve`", f"{passes:.0f} of {len(runs)}", passes >= 0.8 * len(runs)],
        ["Median true gain, with 0 for a refusal", f"{gain:.4f}", gain >= 0.005],
        ["Least true gain of a pass", f"{runs[runs[:, 0] > 0, 1].min(initial=1):.4f}"],
        *([f'Episodes needed with `"{name}"`', size] for name, size in sizes.items()),
    ]
    rows[-1].append(5 * needed["budgeted"] <= min(needed["stopped"], 128_000))
    return study.table("sepsis", ["Figure", "Measured"], rows)
