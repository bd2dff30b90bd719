"""SB3's `predict` for a policy that may be swapped: each episode keeps the one it began with."""

import threading
from dataclasses import dataclass
from typing import Any

import numpy as np

from safe_rl.policies import Policy


@dataclass(frozen=True)
class Serving:
    """The `state` of a batch: each row's policy, and each policy's own state by its id."""

    policies: tuple[Policy, ...]
    states: dict[int, Any]


class Server:
    """Callers that do not hand the state back go on from their thread's last one."""

    def __init__(self) -> None:
        self._threads = threading.local()
        self._last: Serving | None = None

    def predict(
        self, running: Policy, observation: Any, state: Any, starts: Any, *args: Any, **kwargs: Any
    ) -> tuple[np.ndarray, Any]:
        """`Policy.predict`, in which only the rows marked in `starts` turn to `running`."""
        if starts is None and not isinstance(state, Serving):
            return running.predict(observation, state, None, *args, **kwargs)
        if (
            isinstance(state, Serving)
            and state.states.keys() == {id(running)}
            and np.size(starts) == len(state.policies)
        ):
            # The usual step, with no swap under way.
            actions, own = running.predict(
                observation, state.states[id(running)], starts, *args, **kwargs
            )
            state = state if own is None else Serving(state.policies, {id(running): own})
            self._threads.last = self._last = state
            return actions, state
        begins = np.ravel(False if starts is None else starts).astype(bool)
        if begins.all():
            state = Serving((running,), {})
        elif not isinstance(state, Serving):
            last = getattr(self._threads, "last", self._last)
            fits = last is not None and state is None and len(last.policies) == len(begins)
            state = last if fits else Serving((running,), {id(running): state})
        before, begins = np.broadcast_arrays(np.arange(len(state.policies)), begins)
        rows = [
            running if new else state.policies[i] for i, new in zip(before, begins, strict=True)
        ]
        merged, states = None, {}
        for key, policy in {id(policy): policy for policy in rows}.items():
            # Each sees the whole batch, so that its state keeps one row an env.
            own = state.states.get(key)
            chosen, states[key] = policy.predict(observation, own, starts, *args, **kwargs)
            mine = [row is policy for row in rows]
            merged = chosen if merged is None else np.where(mine, chosen.T, merged.T).T
        self._threads.last = self._last = Serving(tuple(rows), states)
        return merged, self._threads.last  # type: ignore[return-value]
