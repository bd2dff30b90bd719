"""The watch, when episodes report late or never."""

from collections import deque

import numpy as np
import pytest

import safe_rl as srl
from experiments.faults_live import BOLD, COIN, STEADY
from safe_rl.agents.deployment.watch.state import BLOCK_SIZE, WatchDocuments
from safe_rl.gate import detector


def deployment(**options):
    return srl.SafeDeployment(STEADY, None, 0.8, spec=COIN, seed=0, **options)


def sounds(returns, period, delta=0.05):
    """The detector's recurrence at a floor of 0.8, written out. It restarts with each period."""
    for start in range(0, len(returns), period):
        statistic = np.zeros(len(detector.STAKES))
        for value in returns[start : start + period]:
            statistic = (statistic + 1) * (1 + detector.STAKES * (0.8 - value) / 0.2)
            if statistic.mean() >= period / delta:
                return True
    return False


@pytest.mark.parametrize("seed", range(1, 4))
def test_it_sounds_exactly_when_the_recurrence_does(seed):
    """Episodes report out of order or never, across blocks and periods."""
    rng = np.random.default_rng(seed)
    period = int(rng.integers(40, 200))
    watch = deployment().watch(episodes=period, patience=10)
    watch.record(watch.start(), 1)
    known = [1.0]
    due = {}
    patience = 10

    def check():
        overdue = len(known) - patience
        assumed = [float(n >= overdue) if x is None else x for n, x in enumerate(known)]
        expected = sounds(assumed, period)
        assert (watch.status == "alarm") == expected
        return expected

    for number in range(1, 600):
        ticket = watch.start()
        known.append(None)
        if check():
            return
        if rng.random() > number / 1000:  # more and more are lost
            due.setdefault(number + int(rng.integers(15)), []).append((number, ticket))
        for earlier, ticket in due.pop(number, []):
            known[earlier] = float(rng.random() < 0.9)
            patience = max(patience, 2 * (number - earlier))
            watch.record(ticket, known[earlier])
            if check():
                return
    pytest.fail("half of the episodes were lost, and it never sounded")


def test_it_rolls_back_when_every_report_stops():
    live = deployment()
    trial = live.stage(BOLD)
    while trial.record(trial.assign(), 1) == "running":
        pass
    watch = live.watch(rollback=True, patience=20)
    watch.record(watch.start(), 1)
    begun = next(n for n in range(1, 100) if watch.start() and watch.status == "alarm")
    lost = next(n for n in range(1, 100) if sounds([1] + [0] * n, 100_000))
    assert begun == 20 + lost
    assert live.policy is STEADY
    assert "had not reported when 20 later ones had begun" in live.history[-2].note


def test_it_waits_longer_for_the_first_report_but_not_for_ever():
    watch = deployment().watch(patience=5)
    begun = next(n for n in range(1, 100) if watch.start() and watch.status == "alarm")
    assert 50 < begun < 70


def test_slow_episodes_are_not_taken_for_lost_ones():
    watch = deployment().watch(patience=10)
    running = deque()
    for number in range(400):
        running.append(watch.start())
        if len(running) > 60 + number // 4:  # ever more of them run at once
            watch.record(running.popleft(), 1)
    assert watch.status == "ok"


@pytest.mark.parametrize(("reported", "status"), [(True, "ok"), (False, "alarm")])
def test_a_late_report_replaces_the_worst(reported, status):
    watch = deployment().watch(patience=1)
    watch.record(watch.start(), 1)
    late = [watch.start() for _ in range(8)]
    for ticket in late if reported else ():
        watch.record(ticket, 1)
    for _ in range(6):
        watch.record(watch.start(), 0)
    assert watch.status == status


def test_a_lost_episode_counts_against_a_limit():
    limit = srl.Constraint("crash", statistic="chance", at_most=0.01)
    live = deployment(constraints=[limit])
    watch = live.watch(0.1, patience=2)
    for number in range(100):
        ticket = watch.start()
        if number % 4:
            watch.record(ticket, 1, signals={"crash": 0})
    assert "breaks the limit" in live.history[-1].note


def test_a_return_below_a_declared_range_counts_as_the_worst_until_it_is_corrected():
    def report_below_the_range(watch):
        ticket = watch.start()
        with pytest.raises(ValueError, match="outside"):
            watch.record(ticket, -5)
        return ticket

    corrected = deployment().watch()
    failing = deployment().watch()
    for _ in range(12):
        corrected.record(report_below_the_range(corrected), 1)
        report_below_the_range(failing)
    assert corrected.status == "ok"
    assert failing.status == "alarm"


def test_one_lost_ticket_costs_later_episodes_nothing(monkeypatch):
    reads = []
    read = WatchDocuments.block
    monkeypatch.setattr(WatchDocuments, "block", lambda *call: reads.append(1) or read(*call))

    def blocks_read(lose_one):
        watch = deployment().watch(patience=10_000)
        if lose_one:
            watch.start()
        reads.clear()
        for _ in range(5 * BLOCK_SIZE):
            watch.record(watch.start(), 1)
        return len(reads)

    assert blocks_read(lose_one=True) <= blocks_read(lose_one=False) + 5


def test_lost_tickets_are_removed_in_the_end():
    live = deployment()
    watch = live.watch(patience=1)
    lost = watch.start()
    for _ in range(4 * BLOCK_SIZE):
        watch.record(watch.start(), 1)
    kept = live.store.record.documents.keys("watch/")
    assert not [key for key in kept if "open" in key]
    assert len([key for key in kept if "block" in key]) <= 2
    with pytest.warns(UserWarning, match="too late"):
        assert live.record(lost, 1) == "ok"


def test_a_ticket_from_during_an_alarm_is_good_once_and_counts_for_no_later_watch():
    live = deployment()
    watch = live.watch()
    while watch.record(watch.start(), 0) == "ok":
        pass
    first, *others = [watch.start() for _ in range(2 * BLOCK_SIZE)]
    assert watch.record(first, 0) == "alarm"
    with pytest.raises(ValueError, match="exactly once"):
        watch.record(first, 0)
    watch = live.watch(0.7)
    assert {watch.record(ticket, 0) for ticket in others} == {"ok"}


def test_a_watch_of_format_2_goes_on_with_its_statistic_and_its_tickets():
    needed = next(n for n in range(1, 100) if sounds([0] * n, 100_000))
    settled = np.zeros(needed - 2)
    log_r = detector.log_statistics(detector.AT_REST, settled, 0.8)[-1]
    live = deployment()
    watch = live.watch()
    documents = live.store.record.documents
    with live.store.record.transaction():  # the documents as format 2 had them
        documents.delete("watch/timeline")
        documents.delete("watch/block/0")
        period = {"started": 500, "unreported": 2, "others": []}
        documents.put("watch/1", period | {"waiting": [None, 0.0], "log_r": log_r.tolist()})
        documents.put("watch/open/waiting", [1, 498])
        documents.put("watch/open/ancient", [1, 3])
    assert watch.record("ancient", 0) == "ok"
    assert watch.record("waiting", 0) == "alarm"
    assert watch.summary()["unreported"] == 0
