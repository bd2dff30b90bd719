"""The safety test. No code outside this package can spend δ or say "deploy".

Start with `SafetyGate` in `gate.py`, which joins three things:

- `GateOptions` (`options.py`) are the user's settings.
- A `TestPlan` (`plan.py`) is what the next test will ask, as one `MeanFloor` for each constraint.
- A `GateLedger` (`ledger.py`) keeps the δ that is spent and the episodes that are tested.

There are two kinds of test. The off-policy test (`examination.py`) judges a candidate on episodes
that another policy logged. The on-policy test (`sequential.py`) judges it on episodes of its own.
Both produce a `Check` for each constraint, and `verdict.py` turns the checks into a `Decision`.
"""

from safe_rl.gate.check import Check
from safe_rl.gate.decision import Decision
from safe_rl.gate.gate import SafetyGate
from safe_rl.gate.ladder import Rung
from safe_rl.gate.options import GateKeywords, GateOptions
from safe_rl.gate.plan import TestPlan

__all__ = ["Check", "Decision", "GateKeywords", "GateOptions", "Rung", "SafetyGate", "TestPlan"]
