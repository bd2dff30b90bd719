"""The ways in which the running policy changes. Call each inside a transaction.

All tell the watch, since the episodes that it has seen say nothing about the next policy.
"""

from safe_rl.agents.deployment.store import Store
from safe_rl.agents.deployment.watch.editor import follow_new_policy, note_rollback
from safe_rl.gate import Decision
from safe_rl.policies import Policy


def apply_decision(store: Store, decision: Decision, *, action: str, candidate: str) -> None:
    """Add a decision to the history, and promote the policy that it passed, if any.

    Args:
        action: "propose", "stage" or "learn".
        candidate: The fingerprint of the policy on offer. The one that passed may be a blend of it.
    """
    stack = store.current.stack
    passed = decision.policy
    if isinstance(passed, Policy):
        stack = (*stack, store.record.keep(passed))
    store.append_event(action, stack=stack, candidate=candidate, decision=decision)
    if isinstance(passed, Policy):
        follow_new_policy(store)


def step_back(store: Store, *, note: str = "") -> None:
    """Replace the running policy by the one before it. No later rollback returns to it."""
    store.append_event("rollback", stack=store.stack_without(store.fingerprint), note=note)
    note_rollback(store)


def go_back_to(store: Store, fingerprint: str, *, note: str) -> None:
    """Return to an earlier policy of the stack, and withdraw all that came after it."""
    stack = store.current.stack
    keys = store.record.policies.keys_with(fingerprint)
    place = max(place for place, key in enumerate(stack) if key in keys)
    store.append_event("rollback", stack=stack[: place + 1], note=note)
    note_rollback(store)
