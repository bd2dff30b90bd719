"""An alarm for a deployed policy that falls below its floor."""

import dataclasses
import uuid
import warnings
from typing import Any, Protocol

from numpy.typing import ArrayLike

from safe_rl.agents.alarms import ELSEWHERE, Alarm
from safe_rl.agents.outcomes import Signals, normalised, totals
from safe_rl.constraints import Constraint, Demand, checked
from safe_rl.gate.record import Record
from safe_rl.returns import ReturnSpec

OK, ALARM = "ok", "alarm"
PREFIX = "watch/"
_CURRENT = f"{PREFIX}current"


class Host(Protocol):
    """What a watch needs of its deployment."""

    _record: Record

    def _note(self, action: str, note: str) -> None: ...

    def _retreat(self, note: str) -> None: ...


@dataclasses.dataclass(frozen=True)
class Terms:
    """The arguments of `SafeDeployment.watch`."""

    rho_minus: float
    episodes: int
    delta: float
    rollback: bool
    patience: int
    constraints: list[dict[str, Any]] = dataclasses.field(default_factory=list)


def _states(period: dict[str, Any]) -> list[dict[str, Any]]:
    """Each alarm's. The return's lies in the period itself."""
    return [period, *period.get("others", ())]


class Watch:
    """Sounds an alarm when the running policy's expected return is below a floor.

    It also does when a constraint is broken. While all of them hold, the chance of an alarm is at
    most δ in each period. Every call is committed to the deployment's record before it returns.
    Get one from `live.watch`.

    Args:
        owner: The deployment.

    Examples:
        >>> import safe_rl as srl
        >>> live = srl.SafeDeployment(srl.baseline_policy("CartPole-v1"), "CartPole-v1")
        >>> watch = live.watch(rho_minus=400, episodes=1000)
        >>> [watch.record(watch.start(), 20) for _ in range(9)][::8]
        ['ok', 'alarm']
    """

    def __init__(self, owner: Host) -> None:
        self._owner, self._record, self._database = owner, owner._record, owner._record.database
        self._built: tuple[Any, list[Alarm]] = None, []

    @property
    def _now(self) -> dict[str, Any]:
        """The terms, the spec, the period, the policy's first period, and any alarm."""
        return self._database.get(_CURRENT) if self._database.has(_CURRENT) else {"period": 0}

    @property
    def _terms(self) -> Terms | None:
        terms = self._now.get("terms")
        return Terms(**terms) if terms else None

    @property
    def status(self) -> str:
        """Either "ok" or "alarm". An alarm stays until a promotion, or until a new watch."""
        return ALARM if self._now.get("alarm") else OK

    def summary(self) -> dict[str, object]:
        """Its terms and its counts, as `safe-rl status` shows them."""
        with self._record.reading():
            now = self._now
            period = self._database.get(f"{PREFIX}{now['period']}")
        counts = {key: period[key] for key in ("started", "unreported")}
        facts = {"status": ALARM if now["alarm"] else OK, "period": now["period"]}
        return facts | (now["terms"] or {}) | counts | {"rolled_back": now["rolled_back"]}

    def _goes_on_with(self, terms: Terms) -> bool:
        return self._terms == terms and not self._now["rolled_back"]

    def _begin(self, terms: Terms, spec: ReturnSpec) -> None:
        if not spec.low < terms.rho_minus < spec.high:
            raise ValueError(
                f"the floor is {terms.rho_minus:g}, and returns lie in [{spec.low:g}, "
                f"{spec.high:g}]; pass one inside that range, in the env's own units"
            )
        for constraint in checked(terms.constraints):
            Demand(constraint).check_reachable(spec)
        now = self._now | {"terms": dataclasses.asdict(terms), "spec": dataclasses.asdict(spec)}
        self._open_period(now, afresh=True)

    def _follow_the_policy(self) -> None:
        """Another policy runs from now on, and the episodes so far say nothing of it."""
        if self._terms:
            self._open_period(self._now, afresh=True)

    def _open_period(self, now: dict[str, Any], *, afresh: bool) -> dict[str, Any]:
        number, terms = now["period"] + 1, Terms(**now["terms"])
        now = now | {"period": number}
        now |= {"first": number, "alarm": False, "rolled_back": False} if afresh else {}
        first, *others = (alarm.at_rest() for alarm in self._alarms(now))
        empty = {"started": 0, "unreported": 0, "others": others} | first
        self._database.put(_CURRENT, now)
        self._database.put(f"{PREFIX}{number}", empty)
        self._owner._note(
            "watch",
            f"Period {number} began: {terms.episodes:,} episodes against a floor of "
            f"{terms.rho_minus:g}, with a new δ of {terms.delta:g} for a false alarm.",
        )
        return now

    def start(self) -> str:
        """Call this as each episode of the running policy begins. It gives the episode's ticket."""
        ticket = uuid.uuid4().hex
        with self._record.transaction():
            now = self._now
            if not now["terms"]:
                raise ValueError("this watch was cancelled; start another with live.watch(...)")
            period = self._database.get(f"{PREFIX}{now['period']}")
            if period["started"] >= now["terms"]["episodes"] and not now["alarm"]:
                now = self._open_period(now, afresh=False)
                period = self._database.get(f"{PREFIX}{now['period']}")
            self._database.put(f"{PREFIX}open/{ticket}", [now["period"], period["started"]])
            if not now["alarm"]:
                period["started"] += 1
                period["unreported"] += 1
                for state in _states(period):
                    state["waiting"].append(None)
                if len(period["waiting"]) > now["terms"]["patience"]:
                    self._advance(now, period)
                self._database.put(f"{PREFIX}{now['period']}", period)
        return ticket

    def record(self, ticket: str, outcome: ArrayLike, *, signals: Signals | None = None) -> str:
        """Report an episode, exactly once and from any process, and return the status.

        Args:
            ticket: What `start` gave.
            outcome: The episode's return, or the list of its rewards. For one that crashed, report
                the worst return: while an episode is unreported, it counts as the best.
            signals: For constraints, each signal's sum or values, and what defines any subgroup.
        """
        key, too_late = f"{PREFIX}open/{ticket}", False
        with self._record.transaction():
            if not self._database.has(key):
                raise ValueError(
                    f"the ticket {ticket!r:.80} is unknown or has been used; report each episode "
                    "exactly once"
                )
            now, (number, position) = self._now, self._database.get(key)
            spec = ReturnSpec(**now["spec"])
            value = spec.low + spec.span * normalised(outcome, spec)
            self._database.delete(key)
            if now["terms"] and not now["alarm"] and number >= now["first"]:
                period = self._database.get(f"{PREFIX}{number}")
                period["unreported"] -= 1
                too_late = period["started"] - position > len(period["waiting"])
                if not too_late:
                    others = [demand.quantity(spec) for demand in self._demands(now)[1:]]
                    found = [value, *totals(others, outcome, signals, spec)]
                    for state, total in zip(_states(period), found, strict=True):
                        state["waiting"][position - period["started"]] = (
                            ELSEWHERE if total is None else total
                        )
                    for at in self._advance(now, period)[:1]:
                        self._sound(now, at)
                self._database.put(f"{PREFIX}{number}", period)
            status = self.status
        if too_late:
            warnings.warn(
                "this episode was reported too late, and counted as the best return; give the "
                "watch a patience above the number of episodes that begin while one runs",
                stacklevel=2,
            )
        return status

    def _demands(self, now: dict[str, Any]) -> list[Demand]:
        terms = Terms(**now["terms"])
        return list(map(Demand, (Constraint._floor(terms.rho_minus), *checked(terms.constraints))))

    def _alarms(self, now: dict[str, Any]) -> list[Alarm]:
        if self._built[0] != (key := [now["terms"], now["spec"]]):
            spec = ReturnSpec(**now["spec"])
            self._built = key, [Alarm.of(demand, spec) for demand in self._demands(now)]
        return self._built[1]

    def _advance(self, now: dict[str, Any], period: dict[str, Any]) -> list[int]:
        """The places of the alarms that sound. They share the period's δ."""
        terms, alarms = Terms(**now["terms"]), self._alarms(now)
        how = (terms.patience, terms.episodes, terms.delta / len(alarms))
        pairs = enumerate(zip(alarms, _states(period), strict=True))
        return [at for at, (alarm, state) in pairs if alarm.advance(state, *how)]

    def _sound(self, now: dict[str, Any], at: int) -> None:
        terms = Terms(**now["terms"])
        cause = f"The running policy's returns are below the floor of {terms.rho_minus:g}."
        if at:
            cause = f"The running policy breaks the limit: {self._demands(now)[at].constraint}."
        self._database.put(_CURRENT, now | {"alarm": True})
        self._owner._note(ALARM, cause)
        if terms.rollback:
            self._owner._retreat(f"The watch sounded its alarm in period {now['period']}.")

    def _mark_rollback(self) -> None:
        """An alarm outlasts the rollback that answers it; without one, the watch just goes on."""
        if self.status == ALARM:
            self._database.put(_CURRENT, self._now | {"rolled_back": True})
        else:
            self._follow_the_policy()

    def cancel(self) -> None:
        """End the watch, and clear any alarm."""
        with self._record.transaction():
            if self._terms:
                self._database.put(_CURRENT, self._now | {"terms": None, "alarm": False})
                self._owner._note("watch", "The watch was cancelled.")
