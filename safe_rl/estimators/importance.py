"""Ordinary importance sampling (thesis §3.5)."""

import numpy as np

from safe_rl.estimators.base import Estimator
from safe_rl.estimators.samples import Samples
from safe_rl.estimators.trace import Trace, capped
from safe_rl.objectives.outcomes import Outcome


class Importance(Estimator):
    """IS: the whole weight times the normalised outcome. Its ceiling is (3.8)."""

    name, exact, needs_support, takes_rounded, whole_episode = "is", True, False, True, True

    def samples(self, trace: Trace, outcome: Outcome, max_ratio: float = np.inf) -> Samples:
        log_weights, outcomes = trace.final_log_weights, outcome.normalised(trace.data)
        with np.errstate(over="ignore"):
            high = float(np.float64(max_ratio) ** outcome.spec.horizon)
        return Samples(capped(log_weights) * outcomes, 0.0, high, log_weights, outcomes)


IS = Importance()
ESTIMATORS = [IS]
