"""Going on with a watch that was stored in format 2.

In that format, a period's document held for each alarm a list of the episodes that were waiting to
be counted, with the statistic before them. A ticket held its period and its position in the period.
"""

import math

import numpy as np

from safe_rl.agents.deployment.watch.state import (
    BLOCK_SIZE,
    Block,
    Slot,
    WatchDocuments,
    WatchState,
)
from safe_rl.agents.deployment.watch.timeline import Timeline
from safe_rl.data.returns import ReturnSpec

_OUTSIDE_THE_SUBGROUP = "elsewhere"  # what format 2 stored in place of such an episode's total


def upgrade(documents: WatchDocuments, state: WatchState, spec: ReturnSpec) -> Timeline:
    """Rewrite the watch's episodes as blocks, inside a transaction, and return their timeline.

    The waiting episodes of the current period go on counting. Any other open ticket may still be
    reported, and is numbered before them. Only the first block that counts has its true statistic:
    the caller must work out the others'.
    """
    period = documents.stored_period(state.period)
    alarms = [period, *period.get("others", ())]
    # For each waiting episode, its total under each alarm.
    waiting = list(zip(*(alarm["waiting"] for alarm in alarms), strict=True))
    if state.alarm or state.terms is None:
        waiting = []
    first_position = period["started"] - len(waiting)

    waiting_tickets = {}  # by their episodes' places in `waiting`
    uncounted: list[Slot] = []
    for ticket in documents.open_tickets():
        its_period, position = documents.place_of(ticket)
        if its_period == state.period and first_position <= position < period["started"]:
            waiting_tickets[position - first_position] = ticket
        else:
            documents.open_ticket(ticket, period=its_period, number=len(uncounted))
            uncounted.append(ticket)

    counted_from = math.ceil(len(uncounted) / BLOCK_SIZE) * BLOCK_SIZE
    counted: list[Slot] = []
    for place, totals in enumerate(waiting):
        if place in waiting_tickets:
            ticket = waiting_tickets[place]
            documents.open_ticket(ticket, period=state.period, number=counted_from + place)
            counted.append(ticket)
        else:
            counted.append([None if total == _OUTSIDE_THE_SUBGROUP else total for total in totals])

    log_r = [np.atleast_2d(alarm["log_r"]).tolist() for alarm in alarms]
    for start in range(0, len(uncounted), BLOCK_SIZE):
        block = Block(log_r, uncounted[start : start + BLOCK_SIZE])
        documents.put_block(start // BLOCK_SIZE, block)
    for start in range(0, len(counted) + 1, BLOCK_SIZE):  # the next episode's block must exist too
        block = Block(log_r, counted[start : start + BLOCK_SIZE])
        documents.put_block((counted_from + start) // BLOCK_SIZE, block)
    return Timeline(
        next=counted_from + len(counted),
        counted_from=counted_from,
        origin=counted_from - first_position,
        overdue=counted_from,
        lowest_return=spec.low,
    )
