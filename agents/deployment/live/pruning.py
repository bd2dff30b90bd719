"""Exporting a deployment's old episodes to Parquet, and then removing them from its record."""

import itertools
import time
from pathlib import Path

from filelock import FileLock

from safe_rl import _checks
from safe_rl.agents.deployment import live_terms
from safe_rl.agents.deployment.live import assembly, places
from safe_rl.agents.deployment.live.traffic import Traffic
from safe_rl.agents.deployment.live_terms import Place, Standing
from safe_rl.agents.deployment.store import Store
from safe_rl.agents.deployment.watch.editor import read_state
from safe_rl.storage import archive

_EPISODES_PER_FILE = 20_000  # a choice between the number of files and the memory that one takes


def export(store: Store, traffic: Traffic, folder: Path, *, older_than: float, prune: bool) -> int:
    """Do what `SafeDeployment.export` describes, and return how many episodes were written."""
    if _checks.finite("older_than", older_than) < 0:
        raise ValueError(f"older_than is {older_than!r}; pass at least 0")
    archive.check_writable(folder / "episodes.parquet")
    folder.mkdir(parents=True, exist_ok=True)
    until = traffic.settle_overdue()
    if prune:
        until = min(until, _last_to_prune(store))
    latest_start = time.time() - older_than
    written = 0
    with FileLock(folder / ".lock"):
        while count := _write_next_file(store, traffic, folder, until, latest_start):
            written += count
        if prune:
            _prune(traffic, min(until, _exported_until(traffic, folder).number), latest_start)
    return written


def _last_to_prune(store: Store) -> int:
    """Return a number up to which the agent, and any watch, have had the episodes."""
    documents = store.record.documents
    with store.record.reading():
        # The agent's last episode stays, so that a copy of the log goes on from its number.
        last = Standing.read(documents).taken.number - 1
        is_listening = read_state(store).is_listening
        return min(last, documents.get(live_terms.WATCHED_KEY)) if is_listening else last


def _prefix(traffic: Traffic) -> str:
    """Return how the names of this deployment's files begin. Each goes on with its last place."""
    return f"episodes-{traffic.terms.first_label:x}-"


def _exported_until(traffic: Traffic, folder: Path) -> Place:
    """Return the place after the last of this deployment's episodes that a folder holds."""
    prefix = _prefix(traffic)
    ends = (file.stem.removeprefix(prefix).split("-") for file in folder.glob(f"{prefix}*.parquet"))
    return max((Place(*map(int, end)) for end in ends), default=Place())


def _write_next_file(
    store: Store, traffic: Traffic, folder: Path, until: int, latest_start: float
) -> int:
    """Write the next episodes that the folder lacks, and return how many those were."""
    from safe_rl.data import files  # imports pandas, which is slow

    spec = Standing.read(store.record.documents).spec
    reader = assembly.Reader(traffic.events, traffic.terms, spec, traffic.constraints)
    start, settled = reader.unpruned(_exported_until(traffic, folder), until, _EPISODES_PER_FILE)
    old = list(itertools.takewhile(lambda each: each.account.began <= latest_start, settled))
    if old:
        end = assembly.place_after(start, old)
        path = folder / f"{_prefix(traffic)}{end.number:012}-{end.count}.parquet"
        files.write(files.to_flat_frame(reader.as_episodes(old, start)), path)
    return len(old)


def _prune(traffic: Traffic, until: int, latest_start: float) -> None:
    """Remove the episodes up to a number, as far as they began by that time."""
    events = traffic.events
    start = places.read(events, places.PRUNED)
    first_newer = events.first_begun_after(latest_start, after=start.number, until=until)
    last = until if first_newer is None else first_newer - 1
    count = events.count_episodes(start.number, last)
    if places.read(events, places.PRUNED) == start:  # else another process is pruning
        places.advance(events, places.PRUNED, Place(max(last, start.number), start.count + count))
    events.delete_episodes(places.read(events, places.PRUNED).number)
