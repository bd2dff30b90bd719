"""`Live`: the parts of a deployment that logs and learns, for one process."""

from safe_rl.agents.deployment import live_terms
from safe_rl.agents.deployment.live import assembly
from safe_rl.agents.deployment.live.learning import Learner
from safe_rl.agents.deployment.live.traffic import Traffic
from safe_rl.agents.deployment.live.watch_feed import WatchFeed
from safe_rl.agents.deployment.live_terms import Place, Standing
from safe_rl.agents.deployment.store import Store
from safe_rl.data import ranges, unreported
from safe_rl.data.episodes import Episodes
from safe_rl.gate import Decision

NOT_LIVE = (
    "this deployment logs no episodes; make one with agent.deploy(path, wait=...), from an agent "
    "that starts with the policy which runs today"
)


def traffic_of(store: Store) -> Traffic | None:
    """Return a deployment's live episodes for a command, or None if it logs none.

    Any watch is first given the episodes that have settled, so that an alarm which is due sounds.
    """
    if not live_terms.is_live(store.record.documents):
        return None
    traffic = Traffic(store)
    WatchFeed(store, traffic).catch_up()
    return traffic


def required_traffic(store: Store) -> Traffic:
    """Return what `traffic_of` does, or refuse a deployment that logs no episodes."""
    traffic = traffic_of(store)
    if traffic is None:
        raise ValueError(NOT_LIVE)
    return traffic


class Live:
    """Joins the traffic, the watch and the agent.

    Attributes:
        traffic: Takes actions and rewards.
        feed: Hands settled episodes to the watch.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self.traffic = Traffic(store)
        self.feed = WatchFeed(store, self.traffic)
        self._learner = Learner(store, self.traffic)

    def episodes(self) -> Episodes:
        """Return the episodes in start order, up to the first that is not settled."""
        traffic = self.traffic
        until = traffic.settle_overdue()
        # Any episode may turn out unreported, and a test's estimator must not depend on that.
        spec = unreported.whole(Standing.read(self._store.record.documents).spec)
        reader = assembly.Reader(traffic.events, traffic.terms, spec, traffic.constraints)
        start, settled = reader.unpruned(Place(), until, most=None)
        episodes = reader.as_episodes(settled, start)
        # The agent's range rests on some of these episodes, so any other test needs one of its own.
        return ranges.with_own_range(episodes) if spec.automatic and settled else episodes

    def learn(self, n_jobs: int | None) -> list[Decision]:
        """Run the watch and then the agent on what has settled by now, and return the decisions."""
        until = self.traffic.settle_overdue()
        self.feed.catch_up(until)
        decisions = []
        while (decision := self._learner.next_decision(until, n_jobs)) is not None:
            decisions.append(decision)
        return decisions
