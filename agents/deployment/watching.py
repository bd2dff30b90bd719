"""A watch as users see it: starting one, and reporting its episodes."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from numpy.typing import ArrayLike

from safe_rl import _checks
from safe_rl.agents.deployment import reports, rollbacks
from safe_rl.agents.deployment.live_range import NOMINAL_EPISODES, live_spec
from safe_rl.agents.deployment.reports import Signals
from safe_rl.agents.deployment.simulator import Simulator
from safe_rl.agents.deployment.store import Store
from safe_rl.agents.deployment.watch.editor import WatchEditor, read_state
from safe_rl.agents.deployment.watch.state import WatchDocuments, WatchState, WatchTerms
from safe_rl.data.returns import ReturnSpec
from safe_rl.gate import SafetyGate
from safe_rl.gate.mean_floor import MeanFloor
from safe_rl.objectives.constraints import (
    ConstraintsLike,
    check_needs_no_log,
    checked,
    from_state,
    to_state,
)

OK = "ok"
ALARM = "alarm"


class Watch:
    """Sounds an alarm when the running policy's expected return is below a floor.

    It also does when a constraint is broken. While the floor and all constraints hold, the chance
    of an alarm is at most δ in each period. An episode that does not report counts as the worst
    once the patience has run out, and a loss below a measured range counts in full.

    Get one from `SafeDeployment.watch`. Every call is committed to the deployment's record before
    it returns.

    Args:
        store: The deployment's state.
        catch_up: A function that hands the watch any episodes which the deployment has logged.

    Examples:
        >>> import safe_rl as srl
        >>> live = srl.SafeDeployment(srl.baseline_policy("CartPole-v1"), "CartPole-v1")
        >>> watch = live.watch(rho_minus=400, episodes=1000)
        >>> [watch.record(watch.start(), 20) for _ in range(9)][::8]
        ['ok', 'alarm']
    """

    def __init__(self, store: Store, catch_up: Callable[[], None] = lambda: None) -> None:
        self._store = store
        self._catch_up = catch_up
        self._documents = WatchDocuments(store.record.documents)

    @property
    def terms(self) -> WatchTerms | None:
        """The arguments that the watch was started with, or None once it has been cancelled."""
        return read_state(self._store).terms

    @property
    def status(self) -> str:
        """Either "ok" or "alarm". An alarm stays until a promotion, or until a new watch."""
        self._catch_up()
        return _status(read_state(self._store))

    def summary(self) -> dict[str, object]:
        """Return the watch's terms and counts, as `safe-rl status` shows them."""
        self._catch_up()
        with self._store.record.reading():
            state = self._documents.state()
            counts = self._documents.counts(state.period)
        terms = {} if state.terms is None else dataclasses.asdict(state.terms)
        return {
            "status": _status(state),
            "period": state.period,
            **terms,
            **dataclasses.asdict(counts),
            "rolled_back": state.rolled_back,
        }

    def start(self) -> str:
        """Return a ticket for an episode of the running policy. Call this as the episode begins."""
        with changing(self._store) as editor:
            return editor.start_episode()

    def takes(self, ticket: str) -> bool:
        """Return whether a ticket is this watch's, and is still to be reported.

        Args:
            ticket: What `start` gave, or the id of a trial's assignment.
        """
        return self._documents.is_open(str(ticket))

    def record(self, ticket: str, outcome: ArrayLike, *, signals: Signals | None = None) -> str:
        """Report an episode, exactly once and from any process, and return the status.

        A return below a declared range is an error, but it does not go uncounted. Below a
        `worst_return` it counts in full. Below a `ReturnSpec`'s range it counts as the worst, until
        the episode is reported again.

        Args:
            ticket: What `start` gave.
            outcome: The episode's return, or the list of its rewards.
            signals: For constraints, each signal's sum or values, and what defines any subgroup.
        """
        ticket = str(ticket)
        try:
            return self._report(ticket, outcome, signals)
        except reports.BelowRangeError:
            with changing(self._store) as editor:
                editor.count_as_worst(ticket)
            raise

    def _report(self, ticket: str, outcome: ArrayLike, signals: Signals | None) -> str:
        with changing(self._store) as editor:
            is_open = editor.is_open(ticket)
            if not is_open and not editor.was_given_up(ticket):
                raise ValueError(
                    f"the ticket {ticket!r:.80} is unknown or has been used; report each episode "
                    "exactly once"
                )
            value = reports.episode_return(outcome, editor.spec)
            violation = reports.range_violation(value, editor.spec)
            reports.remember_if_outside(self._store.gate, value, editor.spec)
            if not violation:
                editor.note_return(value)
            if is_open:
                editor.finish_episode(ticket, value=value, outcome=outcome, signals=signals)
        if violation:
            raise ValueError(f"{violation}. The episode has been recorded")
        if not is_open:
            warnings.warn(
                "this episode was reported too late, and stays counted as the worst; give the "
                "watch a patience above the number of episodes that begin while one runs",
                stacklevel=2,
            )
        return _status(editor.state)

    def cancel(self) -> None:
        """End the watch, and clear any alarm."""
        with changing(self._store) as editor:
            editor.cancel()


def _status(state: WatchState) -> str:
    return ALARM if state.alarm else OK


@contextmanager
def changing(store: Store) -> Iterator[WatchEditor]:
    """Yield the watch in a transaction, which also holds any rollback that its alarm calls for."""
    with store.record.transaction():
        editor = WatchEditor(store)
        yield editor
        editor.save()
        if editor.has_just_sounded and editor.terms.rollback:
            rollbacks.answer_alarm(
                store,
                watched=editor.timeline.policy,
                note=f"The watch sounded its alarm in period {editor.state.period}.",
            )


def checked_terms(
    gate: SafetyGate,
    *,
    rho_minus: float | None,
    episodes: int,
    delta: float | None,
    rollback: bool,
    patience: int,
    constraints: ConstraintsLike | None,
) -> WatchTerms:
    """Check the arguments of `SafeDeployment.watch`. Any that is None is taken from the gate."""
    if rho_minus is None and gate.options.comparator.is_policy:
        raise ValueError("a watch needs a floor in the env's units; pass rho_minus=")
    limits = gate.options.constraints if constraints is None else checked(constraints)
    check_needs_no_log(limits, "a watch")
    for limit in limits:
        if limit.comparator.is_policy:
            raise ValueError(
                f"a watch has no incumbent for '{limit}'; pass constraints= with numbers"
            )
    return WatchTerms(
        rho_minus=_checks.finite("rho_minus", gate.threshold if rho_minus is None else rho_minus),
        episodes=_checks.count("episodes", episodes),
        delta=_checks.fraction("delta", gate.delta if delta is None else delta),
        rollback=_checks.flag("rollback", rollback),
        patience=_checks.count("patience", patience),
        constraints=[to_state(limit) for limit in limits],
    )


def ensure_watch(
    store: Store,
    simulator: Simulator,
    spec: ReturnSpec | None,
    terms: WatchTerms,
    on_begin: Callable[[], None],
) -> None:
    """Begin a watch with these terms, unless the one in force has them and may go on.

    `on_begin` is called inside the transaction that begins one.
    """
    if _may_go_on(read_state(store), terms):
        return
    spec = live_spec(store, simulator, spec, episodes=NOMINAL_EPISODES)
    with store.record.transaction():
        if _may_go_on(read_state(store), terms):  # another process was quicker
            return
        _check_within_range(terms, spec)
        with changing(store) as editor:
            editor.begin(terms, spec)
        on_begin()


def _may_go_on(state: WatchState, terms: WatchTerms) -> bool:
    return state.terms == terms and not state.rolled_back


def _check_within_range(terms: WatchTerms, spec: ReturnSpec) -> None:
    """Raise for a floor that no policy could break, or a floor or limit that none could keep."""
    # Below a measured range, a floor can still be broken by losses that count in full.
    too_low = terms.rho_minus <= spec.low and not spec.conditional
    if too_low or terms.rho_minus >= spec.high:
        raise ValueError(
            f"the floor is {terms.rho_minus:g}, and returns lie in [{spec.low:g}, "
            f"{spec.high:g}]; pass one inside that range, in the env's own units"
        )
    for stored in terms.constraints:
        MeanFloor(from_state(stored)).check_reachable(spec)
