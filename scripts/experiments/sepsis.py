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
from scipy import stats

import safe_rl as srl
from experiments.trials import Study
from safe_rl.envs.base import Domain
from safe_rl.search import tables

_FIRST_END = 713
_EPISODES = 20_000
_MOST = 128_000


class Sepsis(Domain):
    """The package's dynamics, stepped as arrays. A reward of 1 is survival."""

    return_spec = srl.ReturnSpec(500, (0, 1), return_range=(0, 1))

    def __init__(self) -> None:
        super().__init__()
        file = Path(sys.prefix, "peers", "icu_sepsis", "envs", "assets", "dynamics.npz")
        if not file.exists():
            sys.exit("icu-sepsis is not installed; run make peers")
        with np.load(file) as tables:
            self.moves = tables["tx_mat"]
            self.start = tables["d_0"]
            self.pay = tables["r_mat"].max(axis=(0, 1))
            usual = tables["expert_policy"]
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


def _found() -> srl.Policy:
    icu = simulator()
    logs = (icu.log(_EPISODES, 1000 + seed) for seed in range(20))
    return next(filter(None, (srl.improve(icu.clinicians, x, "incumbent").policy for x in logs)))


def _tilted() -> srl.Policy:
    icu = simulator()
    log = icu.log(10_000, 1000)
    usual = icu.clinicians
    states = log.observations.astype(int)
    ones = np.ones(len(log.rewards))
    pairs = states * icu.action_space.n + log.actions
    errors = tables.errors(states, log, ones)
    return usual.moved(30 * tables.tilt(pairs, usual.n_parameters, errors, ones))


CANDIDATES = {"The first that `improve` passed": _found, "A longer step": _tilted}


@functools.cache
def _candidate(name: str) -> srl.Policy:
    return CANDIDATES[name]()


def _passes(name: str, estimator: str, episodes: int, seeds: range) -> int:
    logs = (simulator().log(episodes, 2000 + seed) for seed in seeds)
    gate = functools.partial(srl.SafetyGate, "incumbent", estimator=estimator)
    return sum(gate().test(_candidate(name), log).passed for log in logs)


def _needed(study: Study, name: str, estimator: str) -> float:
    """The least size, of those a factor √2 apart, at which at least half of the tests pass."""
    seeds = study.seeds(4, 12)
    for size in np.geomspace(1000, _MOST, 15).round().astype(int).tolist():
        cases = [(name, estimator, size, seeds[half::2]) for half in range(2)]
        if 2 * sum(study.map(_passes, cases, f"{estimator} {size}")) >= len(seeds):
            return size
    return np.inf


def _needed_by_normality(policy: srl.Policy) -> float:
    """(z·σ / gain)², for σ the spread of (W − 1)·(G − the clinicians' value), untruncated."""
    icu = simulator()
    log = icu.log(40_000, 3000)
    usual = icu.value(icu.clinicians)
    log_ratios = policy.log_prob(log.observations, log.actions) - log.log_probs
    samples = np.expm1(np.add.reduceat(log_ratios, log.offsets[:-1])) * (log.returns - usual)
    return (stats.norm.isf(0.05) * samples.std() / (icu.value(policy) - usual)) ** 2


def sepsis(study: Study) -> bool:
    """`improve` on 20,000 episodes."""
    runs = np.array(study.map(improved, [(seed,) for seed in study.seeds(2, 20)], "improve"))
    passes = runs[:, 0].sum()
    gain = np.median(runs[:, 1])
    rows = [
        ["Passes of `improve`", f"{passes:.0f} of {len(runs)}", passes >= 0.8 * len(runs)],
        ["Median true gain, with 0 for a refusal", f"{gain:.4f}", gain >= 0.005],
        ["Least true gain of a pass", f"{runs[runs[:, 0] > 0, 1].min(initial=1):.4f}"],
    ]
    return study.table("sepsis", ["Figure", "Measured"], rows)


def episodes_needed(study: Study) -> bool:
    """By each estimator, to certify that a candidate is no worse than the clinicians."""
    icu = simulator()
    rows = []
    estimators = ("auto", "budgeted", "stopped")
    for name in CANDIDATES:
        gain = icu.value(_candidate(name)) - icu.value(icu.clinicians)
        needed = [_needed(study, name, estimator) for estimator in estimators]
        sizes = (_needed_by_normality(_candidate(name)), *needed)
        cells = (f"{size:,.0f}".replace("inf", f"over {_MOST:,}") for size in sizes)
        ratio = min(needed[2], _MOST) / needed[1]
        rows.append([name, f"{gain:.4f}", *cells, f"{ratio:.1f}×", ratio >= 5])
    header = ["Candidate", "True gain", "If normal", *(f'`"{name}"`' for name in estimators)]
    return study.table("sepsis-episodes", [*header, "Stopped over budgeted"], rows)
