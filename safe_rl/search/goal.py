"""TRANSITIONAL: the old spelling of `UpcomingTest.of`, until the audit script has switched."""

import numpy as np

from safe_rl.data.returns import ReturnSpec
from safe_rl.gate import SafetyGate
from safe_rl.search.upcoming import UpcomingTest


class TestForecast:
    @staticmethod
    def of(gate: SafetyGate, spec: ReturnSpec, behaviors: np.ndarray) -> UpcomingTest:
        return UpcomingTest.of(gate.plan(), spec, behaviors)
