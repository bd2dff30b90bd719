"""Taking a policy out of service."""

from safe_rl.agents.deployment.store import Store
from safe_rl.gate.record import Entry


def roll_back(store: Store, leave: str) -> bool:
    """Stop the policy with the fingerprint `leave`, and return whether it was still running."""
    return store.roll_back(leave)


def withdraw(store: Store, trial: Entry) -> bool:
    """Withdraw a trial's candidate, even one that has just been promoted. Return whether it ran."""
    if store.is_running(trial):
        store.trial_of(trial).cancel()
        return True
    if not store.was_promoted(trial):
        return False
    return store.roll_back(store.candidate_fingerprint(trial))
