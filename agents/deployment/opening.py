"""Opening a deployment's file."""

from safe_rl.agents.deployment.store import Store

open_store = Store.open
inspect_store = Store.inspect
