"""The safety test. No other code can spend δ, or say "deploy"."""

from safe_rl.gate.check import Check
from safe_rl.gate.decision import Decision
from safe_rl.gate.gate import SafetyGate
from safe_rl.gate.ladder import Rung

__all__ = ["Check", "Decision", "Rung", "SafetyGate"]
