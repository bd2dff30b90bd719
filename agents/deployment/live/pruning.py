"""Exporting a deployment's old episodes to Parquet, and then removing them from its record."""

import itertools
import time
from pathlib import Path

from safe_rl import _checks
from safe_rl.agents.deployment import live_terms
from safe_rl.agents.deployment.live import assembly
from safe_rl.agents.deployment.live.traffic import Traffic
from safe_rl.agents.deployment.live_terms import Standing
from safe_rl.agents.deployment.store import Store
from safe_rl.agents.deployment.watch.editor import read_state
from safe_rl.storage import archive

_EPISODES_PER_FILE = 20_000  # a choice between the number of files and the memory that one takes


def export(store: Store, traffic: Traffic, folder: Path, *, older_than: float, prune: bool) -> int:
    """Do what `SafeDeployment.export` describes, and return how many episodes were written."""
    from safe_rl.data import files  # imports pandas, which is slow

    if _checks.finite("older_than", older_than) < 0:
        raise ValueError(f"older_than is {older_than!r}; pass at least 0")
    documents = store.record.documents
    until = traffic.settle_overdue()
    with store.record.reading():
        standing = Standing.read(documents)
        place = live_terms.pruned(documents)
        watch = read_state(store)
        watched = documents.get(live_terms.WATCHED_KEY)
    if prune and watch.terms is not None and not watch.alarm:
        until = min(until, watched)
    if prune:
        # The agent's last episode stays, so that a copy of the log goes on from its number.
        until = min(until, standing.taken.number - 1)
        traffic.events.delete_episodes(place.number)  # in case an earlier call was interrupted
    latest_start = time.time() - older_than
    constraints = store.settings.gate_options.constraints
    written = 0
    while True:
        settled = assembly.read(
            traffic.events,
            traffic.terms,
            standing.spec,
            after=place.number,
            until=until,
            most=_EPISODES_PER_FILE,
        )
        old = list(itertools.takewhile(lambda each: each.account.began <= latest_start, settled))
        if not old:
            return written
        episodes = assembly.as_episodes(old, place, traffic.terms, standing.spec, constraints)
        # A file is named after its first episode, so a second export replaces it by a longer one.
        path = folder / f"episodes-{traffic.terms.first_label + place.count:x}.parquet"
        archive.check_writable(path)
        files.write(files.to_flat_frame(episodes), path)
        written += len(old)
        before = place
        place = assembly.place_after(place, old)
        if prune:
            with store.record.transaction():
                if live_terms.pruned(documents) != before:
                    raise ValueError("another process is pruning this record; let it finish")
                documents.put(live_terms.PRUNED_KEY, place)
            traffic.events.delete_episodes(place.number)
