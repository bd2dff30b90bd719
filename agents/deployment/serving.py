"""SB3's `predict` for a policy that may be swapped: each episode keeps the one it began with."""

import threading
from dataclasses import dataclass
from typing import Any

import numpy as np

from safe_rl.policies import Policy


@dataclass(frozen=True)
class BatchState:
    """The `state` that `SafeDeployment.predict` returns for a batch of envs.

    Attributes:
        policies: The policy of each row's episode.
        states: The state of each of those policies, by the policy's `id`.
    """

    policies: tuple[Policy, ...]
    states: dict[int, Any]


class Predictor:
    """Chooses which policy acts for each row of a batch.

    Many callers never hand the state back. They go on from their thread's last state, or in a new
    thread from the last state of any thread.
    """

    def __init__(self) -> None:
        self._thread = threading.local()
        self._last: BatchState | None = None

    def predict(
        self, running: Policy, observation: Any, state: Any, episode_start: Any, **options: Any
    ) -> tuple[np.ndarray, Any]:
        """Act as `Policy.predict` does. Only rows that begin an episode turn to `running`."""
        if not isinstance(state, BatchState):
            if episode_start is None:  # the caller does not say where episodes begin
                return running.predict(observation, state, None, **options)
        elif state.states.keys() == {id(running)} and np.size(episode_start) == len(state.policies):
            # This is the usual step, with no swap under way, so it is kept short.
            own_state = state.states[id(running)]
            actions, own_state = running.predict(observation, own_state, episode_start, **options)
            if own_state is not None:
                state = BatchState(state.policies, {id(running): own_state})
            return actions, self._remembered(state)

        begins = np.ravel(False if episode_start is None else episode_start).astype(bool)
        before = self._state_before(running, state, begins)
        # A state with a single policy stands for every row.
        places, begins = np.broadcast_arrays(np.arange(len(before.policies)), begins)
        policies = tuple(
            running if row_begins else before.policies[place]
            for place, row_begins in zip(places, begins, strict=True)
        )
        merged: Any = None
        states = {}
        for key, policy in {id(policy): policy for policy in policies}.items():
            # Each policy sees the whole batch, so that its state keeps one row for each env.
            actions, states[key] = policy.predict(
                observation, before.states.get(key), episode_start, **options
            )
            own_rows = [row_policy is policy for row_policy in policies]
            merged = actions if merged is None else np.where(own_rows, actions.T, merged.T).T
        return merged, self._remembered(BatchState(policies, states))

    def _state_before(self, running: Policy, state: Any, begins: np.ndarray) -> BatchState:
        """Return the state to go on from, whatever the caller has passed as `state`."""
        if begins.all():
            return BatchState((running,), {})
        if isinstance(state, BatchState):
            return state
        last = getattr(self._thread, "last", self._last)
        if state is None and last is not None and len(last.policies) == len(begins):
            return last
        return BatchState((running,), {id(running): state})

    def _remembered(self, state: BatchState) -> BatchState:
        self._thread.last = state
        self._last = state
        return state
