"""False passes of `select` and of the estimators with a correction; and what a model saves."""

import warnings

import numpy as np
import pandas as pd

import safe_rl as srl
from experiments.audit import within_delta
from experiments.trials import Study
from safe_rl.estimators.modelled import Modelled

_SPEC = srl.ReturnSpec(1, (0, 1))
_CANDIDATES = 20
_HAIR = 1e-6
_OLD = np.array([0.6, 0.38, 0.02])
_NEW = np.array([0.3, 0.55, 0.15])
_EFFECT = 0.04


def selections(seeds: range, episodes: int = 500, delta: float = 0.05) -> list[int]:
    """Passes of `select`, and of any of 20 tests at the whole δ. Every policy is worth a half."""
    counts = [0, 0]
    tables = np.random.default_rng(0).dirichlet([0.5] * 3, (_CANDIDATES, 12))
    candidates = list(map(srl.TabularPolicy.from_probs, tables))
    for rng in map(np.random.default_rng, seeds):
        data = srl.Episodes.from_steps(
            obs=rng.integers(12, size=episodes),
            action=rng.integers(3, size=episodes),
            reward=rng.integers(2, size=episodes),
            action_prob=np.full(episodes, 1 / 3),
            spec=_SPEC,
        )
        counts[0] += srl.SafetyGate(0.5 + _HAIR, delta).select(candidates, data).passed
        counts[1] += any(srl.hcope(each, data, delta).lower > 0.5 for each in candidates)
    return counts


def contextual(episodes: int, seed: int, strength: float) -> srl.Episodes:
    """One-step episodes whose context moves the chance of a reward by `strength`."""
    rng = np.random.default_rng(seed)
    context = rng.normal(size=episodes)
    actions = rng.choice(3, episodes, p=_OLD)
    chances = 0.5 + strength * ((context > 0) - 0.5) + _EFFECT * ((actions > 0) - 0.5)
    table = pd.DataFrame({"context": context, "action": actions, "episode": np.arange(episodes)})
    table = table.assign(reward=1 * (rng.random(episodes) < chances))
    for stem, probs in (("action_prob", _OLD), ("new", _NEW)):
        table = table.assign(**{f"{stem}_{action}": p for action, p in enumerate(probs)})
    with warnings.catch_warnings(action="ignore"):
        return srl.read_episodes(table, spec=_SPEC, features=["context"], behavior="v1")


def _backwards(data: srl.Episodes) -> np.ndarray:
    return 1.0 * (data.observations["context"] < 0)


ESTIMATORS = {
    '`"auto"`': "auto",
    '`"budgeted"`': "budgeted",
    '`"modelled"`': "modelled",
    "A model that has it backwards": Modelled(4, _backwards),
}


def _bounds(name: str, episodes: int, strength: float, seeds: range) -> np.ndarray:
    """How far the bound on the gain falls below the true gain."""
    gain = _EFFECT * (_OLD[0] - _NEW[0])
    gate = {"estimator": ESTIMATORS[name]}
    logs = (contextual(episodes, seed, strength) for seed in seeds)
    return gain - np.array(
        [srl.SafetyGate("incumbent", **gate).test("new", x).bound.lower for x in logs]
    )


def tables(study: Study) -> bool:
    """The share of false passes; and each bound's mean gap, where the context matters or not."""
    seeds = study.seeds(10, 100)
    rows = []
    halves = [seeds[half::2] for half in range(2)]
    chosen, naive = np.sum(study.map(selections, [(x,) for x in halves], "select"), axis=0)
    rows.append(
        [
            "`select` among 20",
            f"{chosen / len(seeds):.3f}",
            "",
            "",
            within_delta(chosen, len(seeds)),
        ]
    )
    rows.append(
        [
            "20 tests at the whole δ, which must exceed it",
            f"{naive / len(seeds):.3f}",
            "",
            "",
            study.quick or not within_delta(naive, len(seeds)),
        ]
    )
    for name in ESTIMATORS:
        strong, weak = (
            np.concatenate(
                study.map(_bounds, [(name, 4000, strength, x[:most]) for x in halves], name)
            )
            for strength, most in ((0.9, None), (0.0, 25))
        )
        false = int((strong < 0).sum())
        gaps = (f"{x.mean():.4f}" for x in (strong, weak))
        rows.append([name, f"{false / len(strong):.3f}", *gaps, within_delta(false, len(strong))])
    header = ["Method", "False", "Gap, telling context", "Gap, useless context"]
    return study.table("tables", header, rows)
