"""One constraint's part in a watch."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from safe_rl.constraints import Demand
from safe_rl.gate import detector
from safe_rl.outcomes import Outcome
from safe_rl.returns import ReturnSpec

ELSEWHERE = "elsewhere"  # in place of the total of an episode outside the subgroup
_PIVOTS = np.append(0, np.geomspace(1 / 200, 1, 20))  # shares of the way from a CVaR to the best


@dataclass(frozen=True)
class Alarm:
    """It sounds when the detectors of all its outcomes do, each against its normalised level."""

    outcomes: list[tuple[Outcome, float]]

    @classmethod
    def of(cls, demand: Demand, spec: ReturnSpec) -> "Alarm":
        """A CVaR that meets its limit does so at some pivot, so all of them must be refuted.

        A pivot between two of the grid's exceeds the lower one's outcome by at most their gap.
        """
        quantity = demand.quantity(spec)
        if not (outcome := quantity.outcome).needs_tuning:
            return cls([(outcome, demand.level(quantity))])
        pivots = demand.floor + (demand.best(spec) - demand.floor) * _PIVOTS
        moved = zip(map(outcome.at, pivots), np.diff(pivots), strict=False)
        return cls([(each, each.spec.normalise(demand.floor - gap)) for each, gap in moved])

    def at_rest(self) -> dict[str, Any]:
        """Its state as a period begins."""
        return {
            "waiting": [],
            "log_r": np.squeeze([detector.AT_REST] * len(self.outcomes)).tolist(),
        }

    def advance(self, state: dict[str, Any], patience: int, episodes: int, delta: float) -> bool:
        """Whether it sounds. It moves the episodes that can no longer change into `log_r`.

        An unreported episode counts as the best. That only lowers the statistic, so it holds up no
        others, and failures that finish first cannot cause a false alarm.
        """
        waiting, before = state["waiting"], np.atleast_2d(state["log_r"])
        unknown = np.array([total is None for total in waiting])
        elsewhere = np.array([total == ELSEWHERE for total in waiting])
        totals = np.array([0.0 if total in (None, ELSEWHERE) else total for total in waiting])
        rows = []
        for (outcome, level), log_r in zip(self.outcomes, before, strict=True):
            x = outcome.spec.normalise(outcome.of_total(totals)).clip(0, 1)
            x = np.where(unknown, 1, np.where(elsewhere, level, x))
            rows.append(detector.log_statistics(log_r, x, level))
        found = np.array(rows)
        if final := [*waiting, None].index(None, max(len(waiting) - patience, 0)):
            state |= {"log_r": found[:, final - 1].squeeze().tolist(), "waiting": waiting[final:]}
        return detector.progress(found, episodes, delta) >= 1
