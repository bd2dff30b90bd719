"""TRANSITIONAL: import `GateLedger` from `safe_rl.gate.ledger`."""

from safe_rl.gate.ledger import GateLedger

Budget = GateLedger
