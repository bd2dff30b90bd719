"""The two ways in which the running policy changes. Call each inside a transaction.

Both tell the watch, since the episodes that it has seen say nothing about the next policy.
"""

from safe_rl.agents.deployment.store import Store
from safe_rl.agents.deployment.watch.editor import follow_new_policy, note_rollback
from safe_rl.gate import Decision
from safe_rl.policies import Policy


def apply_decision(store: Store, decision: Decision, *, action: str, candidate: Policy) -> None:
    """Add a decision to the history, and promote the policy that it passed, if any.

    Args:
        action: "propose" or "stage".
        candidate: The policy on offer. The one that passed may be a blend with it.
    """
    stack = store.current.stack
    passed = decision.policy
    if isinstance(passed, Policy):
        stack = (*stack, store.record.keep(passed))
    store.append_event(action, stack=stack, candidate=candidate.fingerprint, decision=decision)
    if isinstance(passed, Policy):
        follow_new_policy(store)


def step_back(store: Store, *, note: str = "") -> None:
    """Replace the running policy by the one before it. No later rollback returns to it."""
    store.append_event("rollback", stack=store.stack_without(store.fingerprint), note=note)
    note_rollback(store)
