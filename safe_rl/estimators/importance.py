"""Ordinary importance sampling (thesis §3.5)."""

import numpy as np

from safe_rl.estimators.base import Estimator
from safe_rl.estimators.samples import Samples
from safe_rl.estimators.trace import Trace, capped
from safe_rl.objectives.outcomes import Outcome


class ImportanceSampling(Estimator):
    """IS multiplies each episode's normalised outcome by the episode's final weight."""

    name = "is"
    exact = True
    needs_support = False
    takes_rounded = True
    whole_episode = True

    def samples(self, trace: Trace, outcome: Outcome, max_ratio: float = np.inf) -> Samples:
        outcomes = outcome.normalised(trace.data)
        with np.errstate(over="ignore"):
            ceiling = float(np.float64(max_ratio) ** outcome.spec.horizon)  # (3.8)
        return Samples(
            values=capped(trace.final_log_weights) * outcomes,
            low=0.0,
            high=ceiling,
            log_weights=trace.final_log_weights,
            outcomes=outcomes,
        )


IS = ImportanceSampling()
ESTIMATORS = [IS]
