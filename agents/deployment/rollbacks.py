"""Taking a policy out of service, for a user, a command or the watch.

Call each function inside a transaction. Each names the policy to leave, because another process
may have replaced that policy while the caller waited for its turn to write.
"""

from safe_rl.agents.deployment import succession
from safe_rl.agents.deployment.state import TrialStart
from safe_rl.agents.deployment.store import Store
from safe_rl.agents.deployment.trial.staged_rollout import StagedRollout


def roll_back(store: Store, leave: str) -> bool:
    """Stop a policy from running, and keep later rollbacks from returning to it.

    Args:
        leave: The policy's fingerprint.

    Returns:
        Whether the policy was still running, as the incumbent or as a trial's candidate.
    """
    store.key_of(leave)  # a mistyped fingerprint must not pass for a rollback that was done
    if store.fingerprint == leave:
        store.require_no_trial()
        if not store.can_roll_back:
            raise ValueError("the first incumbent is running; there is nothing to roll back to")
        succession.step_back(store)
        return True
    stack = store.stack_without(leave)
    if stack != store.current.stack:
        store.record.append({"type": "stack", "stack": stack})
    trial = store.current.trial
    if trial is None or store.candidate_fingerprint(trial) != leave:
        return False
    StagedRollout(store, trial).cancel()
    return True


def withdraw(store: Store, trial: TrialStart) -> bool:
    """Withdraw a trial's candidate, even one that has just been promoted.

    Returns:
        Whether the candidate was still running.
    """
    if store.is_running(trial):
        StagedRollout(store, trial).cancel()
        return True
    if not store.was_promoted(trial):
        return False
    return roll_back(store, store.candidate_fingerprint(trial))


def answer_alarm(store: Store, *, watched: str | None, note: str) -> None:
    """Withdraw any trial, and leave the watched policy if there is one to go back to.

    Args:
        watched: The watched policy's fingerprint. If another policy runs, nothing happens. It is
            None for a watch from format 2, which stands for whichever policy runs.
        note: The reason, for the history.
    """
    if watched is not None and watched != store.fingerprint:
        return
    trial = store.current.trial
    if trial is not None:
        StagedRollout(store, trial).cancel()
    if store.can_roll_back:
        succession.step_back(store, note=note)
