"""A trial that is yet to run, and the samples that the gate's own estimators would make of it."""

from dataclasses import dataclass

import numpy as np

from safe_rl.bounds.gaffke import GAFFKE
from safe_rl.data.episodes import Episodes
from safe_rl.data.returns import ReturnSpec
from safe_rl.estimators import auto_paired, survey
from safe_rl.estimators.auto import AUTO, MIN_EPISODES_FOR_PILOT
from safe_rl.estimators.base import Estimator, Plan
from safe_rl.estimators.importance import IS
from safe_rl.estimators.quantity import Quantity
from safe_rl.estimators.trace import trace
from safe_rl.evaluation.planning.outcomes import AssumedOutcomes, PilotOutcomes
from safe_rl.evaluation.planning.power import Spread
from safe_rl.objectives.comparators import BEHAVIOR_POLICY, OtherPolicy
from safe_rl.objectives.outcomes import Return
from safe_rl.policies import TabularPolicy

_SPEC = ReturnSpec(1, (0, 1))
_PILOTS = 8  # the gate's choice of estimator depends on luck, so it is drawn this many times
# The trial has two kinds of row, and three actions: the candidate's, the comparator's where the two
# differ, and one that stands for all the others.
_DIFFER, _AGREE = 0, 1
_CANDIDATE = TabularPolicy.from_probs([[1, 0, 0], [1, 0, 0]])
_COMPARATOR = OtherPolicy(TabularPolicy.from_probs([[0, 1, 0], [1, 0, 0]]))


@dataclass(frozen=True)
class AssumedTrial:
    """An `AssumedTrial` gives each row one of some even arms. Its numbers are normalised.

    Attributes:
        outcomes: How an arm's outcomes are distributed.
        baseline: The value of what the candidate is compared with.
        actions: The number of arms.
        against_logger: Whether that is the trial's own randomisation, and not another arm.
        disagreement: The share of rows in which the candidate and that other arm differ.
        train_fraction: The share of rows that a search takes.
    """

    outcomes: AssumedOutcomes | PilotOutcomes
    baseline: float
    actions: int
    against_logger: bool
    disagreement: float
    train_fraction: float

    @property
    def gains(self) -> tuple[float, float]:
        """The least and the greatest gain with which every arm's mean is possible."""
        below, above = (end - self.baseline for end in self.outcomes.reach)
        if self.against_logger:  # the other arms lose what the candidate's gains
            others = self.actions - 1
            return max(below, -above * others), min(above, -below * others)
        return below * self.disagreement, above * self.disagreement

    def tested(self, episodes: float) -> float:
        """Return how many samples the bound gets from a log of some size."""
        if self.train_fraction:
            return episodes * (1 - self.train_fraction)
        return episodes - self._pilot_size(round(episodes))

    def _pilot_size(self, episodes: int) -> int:
        if episodes < MIN_EPISODES_FOR_PILOT:
            return 0
        return (
            survey.pilot_size(episodes) if self.against_logger else auto_paired.pilot_size(episodes)
        )

    def spreads(self, gain: float, episodes: float, delta: float) -> list[Spread]:
        """Return the samples' distribution under each estimator that the gate might choose."""
        cells, chances = self._cells(gain)
        comparator = BEHAVIOR_POLICY if self.against_logger else _COMPARATOR
        quantity = Quantity(Return(_SPEC), comparator)
        pilot_size = self._pilot_size(round(episodes))
        if self.train_fraction:
            pilot_size = min(round(self.train_fraction * episodes), survey.MAX_PILOT_EPISODES)

        estimators: list[Estimator] = [IS if self.against_logger else auto_paired.UNTUNED]
        if pilot_size > 1:
            plan = Plan(quantity, GAFFKE, delta)
            rng = np.random.default_rng(0)
            pilots = (cells[rng.choice(len(cells), pilot_size, p=chances)] for _ in range(_PILOTS))
            size = round(self.tested(episodes))
            estimators = [
                AUTO.chosen_on(trace(_CANDIDATE, self._log(pilot)), plan, size) for pilot in pilots
            ]
        scored = trace(_CANDIDATE, self._log(cells))
        samples = (quantity.samples(estimator, scored) for estimator in estimators)
        return [Spread(each.values, chances, floor=each.low) for each in samples]

    @property
    def _allocation(self) -> np.ndarray:
        return np.array([1, 1, self.actions - 2]) / self.actions

    def _cells(self, gain: float) -> tuple[np.ndarray, np.ndarray]:
        """Return each possible row as its kind, action and outcome, and the chance of each."""
        if self.against_logger:
            lifts = np.array([1, -1 / (self.actions - 1), -1 / (self.actions - 1)]) * gain
        else:
            lifts = np.array([gain / self.disagreement, 0, 0])
        kinds = {_DIFFER: (self.disagreement, lifts), _AGREE: (1 - self.disagreement, 0 * lifts)}
        rows = []
        for kind, (share, its_lifts) in kinds.items():
            for action, allocation in enumerate(self._allocation):
                mean = float(np.clip(self.baseline + its_lifts[action], 0, 1))
                for outcome, chance in zip(*self.outcomes.with_mean(mean), strict=True):
                    rows.append((kind, action, outcome, share * allocation * chance))
        table = np.array([row for row in rows if row[-1] > 0])
        return table[:, :-1], table[:, -1] / table[:, -1].sum()

    def _log(self, cells: np.ndarray) -> Episodes:
        kinds, actions, outcomes = cells.T
        table = np.tile(self._allocation, (len(cells), 1))
        return Episodes.from_steps(
            obs=kinds.astype(int),
            action=actions.astype(int),
            reward=outcomes,
            action_log_prob=np.log(self._allocation[actions.astype(int)]),
            action_probs=table,
            spec=_SPEC,
        )
