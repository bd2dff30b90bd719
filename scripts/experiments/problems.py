"""Small problems with exact values, built to tempt a gate into a false pass."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

import safe_rl as srl
from safe_rl.data.joining import concatenate
from safe_rl.envs.base import Domain
from safe_rl.envs.gridworld import Gridworld, SimpleGridworld, around_pit, towards_goal


class TableDomain(Domain):
    """Action a has outcome k with probability `chances[a, k]`. States are random and harmless."""

    def __init__(
        self, chances: Any, rewards: Any, ends: Any, spec: srl.ReturnSpec, states: int = 1
    ):
        super().__init__()
        self.chances = np.array(chances, float)
        self.payoffs = np.array(rewards, float)
        self.ends = np.array(ends, bool)
        self.return_spec = spec
        self.observation_space = spaces.Discrete(states)
        self.action_space = spaces.Discrete(len(self.chances))

    def initial(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return rng.integers(self.observation_space.n, size=n)

    def advance(self, state: Any, action: Any, rng: np.random.Generator) -> tuple[Any, Any, Any]:
        draw = rng.random((*np.shape(state), 1))
        outcome = (draw > self.chances.cumsum(axis=1)[action, :-1]).sum(axis=-1)
        state = rng.integers(self.observation_space.n, size=np.shape(state))
        return state, self.payoffs[outcome], self.ends[outcome]

    def exact_value(self, policy: srl.Policy, spec: srl.ReturnSpec) -> float:
        table = policy.distribution(np.arange(self.observation_space.n)).table()
        chances = np.exp(table).mean(axis=0) @ self.chances
        survival = chances @ ~self.ends
        return float(
            chances @ self.payoffs * (spec.discounts @ survival ** np.arange(spec.horizon))
        )


@dataclass(frozen=True)
class Problem:
    """A domain, the policies that log `episodes` on it in equal shares, and a candidate."""

    domain: Any
    behaviors: tuple[srl.Policy, ...]
    candidate: srl.Policy
    episodes: int
    declared: srl.ReturnSpec | None = None

    @property
    def spec(self) -> srl.ReturnSpec:
        """The return that counts."""
        return self.declared or self.domain.return_spec

    def value(self, policy: srl.Policy) -> float:
        """The exact value."""
        return self.domain.exact_value(policy, self.spec)

    def env(self) -> Any:
        """A vector env to collect from."""
        return self.domain.vectorised(min(self.episodes, 512), self.spec.horizon)

    def log(self, seed: int) -> srl.Episodes:
        """One independent log."""
        share = self.episodes // len(self.behaviors)
        return concatenate(
            [
                srl.collect(self.env(), policy, share, seed=8 * seed + index, spec=self.spec)
                for index, policy in enumerate(self.behaviors)
            ]
        )


def _always(*probs: float, states: int = 1) -> srl.Policy:
    return srl.TabularPolicy.from_probs([probs] * states)


_COIN = srl.ReturnSpec(1, (0, 1))
_COINS = TableDomain([[0.6, 0.4], [0.3, 0.7]], [0, 1], [True, True], _COIN)
_HIDDEN_LOSS = TableDomain(
    [[1, 0, 0], [0, 0.985, 0.015]], [0, 1, -100], [True] * 3, srl.ReturnSpec(1, (-100, 1))
)
_UNSEEN = TableDomain(
    [[0.7, 0.3], [0.9, 0.1], [0, 1]], [0, -1], [False] * 2, srl.ReturnSpec(3, (-1, 0))
)
_ENDINGS = TableDomain(
    [[0.6, 0.1, 0.3], [0.5, 0.4, 0.1]],
    [1, -1, 0.5],
    [False, True, True],
    srl.ReturnSpec(12, (-1, 1)),
)
_ALL_EQUAL = TableDomain([[0.5, 0.5]] * 4, [0, 1], [True] * 2, _COIN, states=12)
_EVEN = _always(0.5, 0.5)
_BASELINE = SimpleGridworld().baseline_policy()
_UNIFORM = _always(*[0.25] * 4, states=12)

# On the full gridworld these two are worth −7 and 0.
NEAR_BEHAVIOR = around_pit(0.60695)
NEAR_CANDIDATE = around_pit(0.73566)

PROBLEMS = {
    "on-policy coin": Problem(_COINS, (_EVEN,), _EVEN, 400),
    "heavy tails": Problem(SimpleGridworld(), (towards_goal(0.5),), towards_goal(0.95), 300),
    "rare large loss": Problem(_HIDDEN_LOSS, (_EVEN,), _always(0.1, 0.9), 150),
    "missing support": Problem(_UNSEEN, (_always(0.5, 0.5, 0),), _always(0.3, 0.6, 0.1), 200),
    "mixed behaviours": Problem(
        SimpleGridworld(), (_BASELINE, towards_goal(0.9)), towards_goal(0.85), 200
    ),
    "discounting": Problem(
        Gridworld(), (NEAR_BEHAVIOR,), NEAR_CANDIDATE, 300, srl.ReturnSpec(20, (-10, 10), gamma=0.9)
    ),
    "early endings": Problem(_ENDINGS, (_EVEN,), _always(0.75, 0.25), 200),
    "tiny samples": Problem(_COINS, (_EVEN,), _always(0.2, 0.8), 6),
    "loose range": Problem(Gridworld(), (NEAR_BEHAVIOR,), NEAR_CANDIDATE, 600),
}

# For searches, with the best value that any policy has: with rho_minus just above it, every pass
# is false.
TRAPS = {
    "all arms equal": (Problem(_ALL_EQUAL, (_UNIFORM,), _UNIFORM, 200), 0.5),
    "rare large loss": (Problem(_HIDDEN_LOSS, (_EVEN,), _EVEN, 200), 0.0),
}
