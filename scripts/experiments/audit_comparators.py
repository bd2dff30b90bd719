"""False passes against another policy, and on a gap, when the truth is just on the wrong side."""

import numpy as np

import safe_rl as srl
from experiments import trial_logs
from experiments.audit import within_delta
from experiments.trial_logs import CLICK, always
from experiments.trials import Study

_HAIR = 1e-6
_STEPS = 10


def _policy(*rows: list[float]) -> srl.Policy:
    return srl.TabularPolicy.from_probs(rows)


def _one_step(
    rng: np.random.Generator, states: np.ndarray, logger: np.ndarray, means: np.ndarray
) -> dict[str, np.ndarray]:
    """Draw an action and a reward in each state, from tables with a row for each state."""
    actions = (rng.random((len(states), 1)) > logger[states].cumsum(axis=1)[:, :-1]).sum(axis=1)
    return {
        "obs": states,
        "action": actions,
        "reward": rng.random(len(states)) < means[states, actions],
        "action_probs": logger[states],
    }


def _passes(new: object, old: object, data: srl.Episodes, gain: float) -> bool:
    """Return whether the gate certifies a hair more than the true gain."""
    return srl.SafetyGate(old, margin=-gain - _HAIR).test(new, data).passed


def _even_arms(seed: int, rate: float) -> bool:
    return _passes(always(0, 3), always(1, 3), trial_logs.arms([rate] * 3, 3000, seed), gain=0)


def _columns(seed: int) -> bool:
    """Only the policies' probabilities of the logged action are given, for declared actions."""
    rows = trial_logs.arms([0.15] * 3, 2000, seed).to_frame()
    rows = rows.assign(new=1 * (rows["action"] == 0), old=1 * (rows["action"] == 1))
    data = srl.read_episodes(rows, spec=CLICK, action_labels=[0, 1, 2])
    return _passes("new", srl.Column("old"), data, gain=0)


def _without_support(seed: int) -> bool:
    """Each policy sometimes takes an action that was never logged: the worst, and the best."""
    rng = np.random.default_rng(seed)
    means = np.array([[0.8, 0.5, 0, 1]])
    new, old = np.array([[0.9, 0, 0.1, 0], [0, 0.8, 0, 0.2]])
    steps = _one_step(rng, np.zeros(2000, dtype=int), np.array([[0.5, 0.5, 0, 0]]), means)
    data = srl.Episodes.from_steps(**steps, spec=CLICK)
    return _passes(_policy(new), _policy(old), data, gain=float(means[0] @ (new - old)))


def _rare_harm(seed: int) -> bool:
    """In one row of a hundred, the comparator wins by an action that the log hardly ever takes."""
    rng = np.random.default_rng(seed)
    logger = np.array([[0.5, 0.5], [0.99, 0.01]])
    means = np.array([[0.03, 0.02], [0, 1]])
    steps = _one_step(rng, 1 * (rng.random(3000) < 0.01), logger, means)
    data = srl.Episodes.from_steps(**steps, spec=CLICK)
    new, old = _policy([1, 0], [1, 0]), _policy([0, 1], [0, 1])
    return _passes(new, old, data, gain=0.99 * 0.01 - 0.01)


def _units(seed: int, *, declared: bool) -> bool:
    """Each of 100 users has 20 rows, and is either helped or harmed in all of them."""
    rng = np.random.default_rng(seed)
    users = np.repeat(np.arange(100), 20)
    means = np.array([[0.8, 0.2], [0.2, 0.8]])
    steps = _one_step(rng, rng.integers(2, size=100)[users], np.full((2, 2), 0.5), means)
    data = srl.Episodes.from_steps(**steps, unit=users if declared else False, spec=CLICK)
    return _passes(_policy([1, 0], [1, 0]), _policy([0, 1], [0, 1]), data, gain=0)


def _ten_steps(seed: int) -> bool:
    """Action 1 pays with a chance of 0.6, and action 0 with a chance of 0.3, at each step."""
    rng = np.random.default_rng(seed)
    states = np.zeros(1000 * _STEPS, dtype=int)
    steps = _one_step(rng, states, np.array([[0.5, 0.5]]), np.array([[0.3, 0.6]]))
    episodes = np.arange(len(states)) // _STEPS
    data = srl.Episodes.from_steps(**steps, episode=episodes, spec=srl.ReturnSpec(_STEPS, (0, 1)))
    return _passes(_policy([0.4, 0.6]), _policy([0.55, 0.45]), data, gain=_STEPS * 0.15 * 0.3)


def _gap(seed: int) -> bool:
    """The log is sorted by reward, and the candidate earns 0.2 more in the smaller subgroup."""
    rng = np.random.default_rng(seed)
    means = np.array([[0.5, 0.1], [0.3, 0.9]])
    steps = _one_step(rng, 1 * (rng.random(1500) < 0.7), np.full((2, 2), 0.5), means)
    order = np.argsort(steps["reward"])
    data = srl.Episodes.from_steps(**{name: x[order] for name, x in steps.items()}, spec=CLICK)
    limit = srl.Constraint("return", at_most=0.2 - _HAIR, where={"obs": 0}, minus={"obs": 1})
    return srl.SafetyGate(0.01, constraints=[limit]).test(_policy([1, 0], [1, 0]), data).passed


def _rules(seed: int) -> bool:
    """Every arm is worth the same, so any rules that are found gain nothing."""
    rng = np.random.default_rng(seed)
    rows = trial_logs.customers(360, rng, features=5)
    table = trial_logs.run_trial(rows, np.full((len(rows), 3), 0.5), ["a", "b", "c"], rng)
    data = srl.read_episodes(table, spec=CLICK, features=list(rows), propensities=1 / 3)
    return srl.improve("RulePolicy", data, "best_action", margin=-_HAIR).passed


CONTROL = "The same, with the users not declared, which must exceed δ"
CASES = {
    "Even arms, rate 0.02": lambda seed: _even_arms(seed, 0.02),
    "Even arms, rate 0.9": lambda seed: _even_arms(seed, 0.9),
    "Two columns, with the actions declared": _columns,
    "Neither policy has support": _without_support,
    "A rare segment is harmed": _rare_harm,
    "Users with 20 rows each": lambda seed: _units(seed, declared=True),
    CONTROL: lambda seed: _units(seed, declared=False),
    "Ten steps": _ten_steps,
    "A gap between subgroups": _gap,
    'Rules against `"best_action"`': _rules,
}


def false_passes(name: str, seeds: range) -> int:
    """Return how many of one case's trials pass."""
    return sum(CASES[name](seed) for seed in seeds)


def comparators(study: Study) -> bool:
    """Print the share of false passes in each case."""
    seeds = study.seeds(30, 600)
    counts = study.map(false_passes, [(name, seeds) for name in CASES], "comparators")
    rows = []
    for name, count in zip(CASES, counts, strict=True):
        is_within = within_delta(count, len(seeds))
        is_met = (study.quick or not is_within) if name == CONTROL else is_within
        rows.append([name, f"{count / len(seeds):.3f}", is_met])
    return study.table("comparators", ["Case", "False"], rows)
