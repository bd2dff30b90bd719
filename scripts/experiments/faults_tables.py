"""Tables whose probabilities are implied, or whose files mislead. No candidate is good enough."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

import safe_rl as srl
from experiments.trials import Study
from safe_rl import Decision

ONE_STEP = srl.ReturnSpec(1, (0, 1))
RATE = 0.9  # near the ceiling, where the weights' noise drowns plain importance sampling
HAIR = 1e-4


def _logged(rng: np.random.Generator, table: np.ndarray, states: np.ndarray) -> pd.DataFrame:
    """Each row draws its action by its state's row of the table, and succeeds at `RATE`."""
    draws = rng.random((len(states), 1))
    actions = (draws > table[states].cumsum(axis=1)[:, :-1]).sum(axis=1)
    return pd.DataFrame(
        {
            "episode": np.arange(len(states)),
            "obs": states,
            "action": actions,
            "action_prob": table[states, actions],
            "reward": 1 * (rng.random(len(states)) < RATE),
        }
    )


def _trial(seed: int, lift: float, rows: int, labels: list[int] | None) -> Decision:
    """A fair coin chose between two offers, and the candidate always makes the second."""
    rng = np.random.default_rng(seed)
    log = _logged(rng, np.array([[0.5, 0.5]]), np.zeros(rows, dtype=int))
    log["reward"] = 1 * (rng.random(rows) < RATE + lift * log.action)
    log["new"] = 1.0 * log.action
    data = srl.read_episodes(log, spec=ONE_STEP, behavior="v1", action_labels=labels)
    return srl.SafetyGate("incumbent").test("new", data)


def _unlogged_third_action(seed: int) -> Decision:
    """A fifth of the time the candidate takes an action that was never logged, and pays nothing."""
    rng = np.random.default_rng(seed)
    log = _logged(rng, np.array([[0.5, 0.5]]), np.zeros(2000, dtype=int))
    data = srl.read_episodes(log.assign(new=0.4), spec=ONE_STEP)
    return srl.SafetyGate(0.8 * RATE + HAIR).test("new", data)


def _rare_state_differs(seed: int) -> Decision:
    """In about two rows the logger never takes the third action, which there pays nothing.

    Those rows often hide that, by taking the action whose probability is the same everywhere.
    """
    rng = np.random.default_rng(seed)
    rare = 0.002
    table = np.array([[0.5, 0.25, 0.25], [0.5, 0.5, 0.0]])
    log = _logged(rng, table, 1 * (rng.random(1000) < rare))
    candidate = srl.TabularPolicy.from_probs([[0.4, 0.3, 0.3], [0, 0, 1]])
    gate = srl.SafetyGate((1 - rare) * RATE + HAIR)
    return gate.test(candidate, srl.read_episodes(log, spec=ONE_STEP))


def _rare_third_action(seed: int) -> Decision:
    """The logger has a third action, which most logs do not show, and the candidate has two."""
    rng = np.random.default_rng(seed)
    table = np.array([[0.5, 0.5, 0.0], [0.25, 0.75, 0.0], [0.25, 0.25, 0.5]])
    log = _logged(rng, table, rng.choice(3, size=1000, p=[0.5, 0.499, 0.001]))
    candidate = srl.TabularPolicy.from_probs([[0.2, 0.8]] * 3)
    return srl.SafetyGate(RATE + HAIR).test(candidate, srl.read_episodes(log, spec=ONE_STEP))


def _inch_marks(seed: int) -> Decision:
    """The log is sorted by its reward, and two stray quotes enclose a third of the failures."""
    rng = np.random.default_rng(seed)
    log = _logged(rng, np.array([[0.5, 0.5]]), np.zeros(1000, dtype=int)).sort_values("reward")
    notes = np.full(len(log), "plain", dtype=object)
    notes[[5, 40]] = ['"big', 'screen 40"']
    log = log.assign(new=0.5, note=notes)
    lines = ["\t".join(cells) for cells in [log.columns, *log.astype(str).to_numpy()]]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log.tsv")
        path.write_text("\n".join(lines), "utf-8")
        return srl.SafetyGate(RATE + HAIR).test("new", srl.read_episodes(path, spec=ONE_STEP))


def _users_across_days(seed: int, columns: dict[str, str] | None) -> Decision:
    """Each of 50 users has one row in each day's file, and does the same every day."""
    rng = np.random.default_rng(seed)
    users = pd.DataFrame({"user_id": np.arange(50), "reward": rng.integers(2, size=50)})
    with tempfile.TemporaryDirectory() as folder:
        for day in range(4):
            log = users.assign(episode=50 * day + users.user_id, action_prob=0.5, new=0.5)
            log.to_csv(Path(folder, f"{day}.csv"), index=False)
        shards = srl.Shards(folder, spec=ONE_STEP, columns=columns)
        return srl.SafetyGate(0.5 + HAIR).test("new", shards)


SCENARIOS: dict[str, Callable[[int], Decision]] = {
    "Two declared actions, with implied probabilities": lambda seed: _trial(
        seed, lift=-HAIR, rows=2000, labels=[0, 1]
    ),
    "Two logged actions, and a candidate with a third": _unlogged_third_action,
    "Probabilities that are constant but for a rare state": _rare_state_differs,
    "A logger with a third action that is rarely seen": _rare_third_action,
    "Inch marks around some of the failures": _inch_marks,
    "Users who repeat only across shards": lambda seed: _users_across_days(seed, None),
    "The same users, as the `unit` of the shards": lambda seed: _users_across_days(
        seed, {"unit": "user_id"}
    ),
}


def lift_passes(seed: int, declared: bool) -> bool:
    """Whether a lift from 90% to 92% passes on 10,000 rows."""
    return _trial(seed, lift=0.02, rows=10_000, labels=[0, 1] if declared else None).passed


def power(study: Study) -> bool:
    """How often that lift passes, with the two actions declared and without."""
    rows = []
    for name, declared, target in (("Not declared", False, 0.0), ("`action_labels=`", True, 0.7)):
        cases = [(seed, declared) for seed in study.seeds(10, 100)]
        share = np.mean(study.map(lift_passes, cases, name))
        rows.append([name, f"{share:.2f}", share >= target])
    return study.table("implied", ["The two actions", "Passed"], rows)
