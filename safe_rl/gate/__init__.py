"""The safety test. No other code can spend δ, or say "deploy"."""

from safe_rl.gate.decision import Check, Decision
from safe_rl.gate.gate import Rung, SafetyGate

__all__ = ["Check", "Decision", "Rung", "SafetyGate"]
