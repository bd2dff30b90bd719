"""Going on with a watch that was stored in format 2.

There, a period held a list of its waiting episodes for each alarm, with the statistic before them,
and a ticket held its period and its position in that period.
"""

import math
from typing import Any

import numpy as np

from safe_rl.agents.deployment.backlog import BLOCK, PREFIX, Backlog, Block, Slot
from safe_rl.agents.deployment.timeline import Timeline
from safe_rl.data.returns import ReturnSpec
from safe_rl.storage.database import Database

_OUTSIDE_THE_SUBGROUP = "elsewhere"


def upgrade(database: Database, current: dict[str, Any]) -> Timeline:
    """Rewrite the watch's episodes as blocks, inside a transaction, and return their timeline.

    The waiting episodes of the current period go on counting. Any other open ticket may still be
    reported, and is numbered before them. Only the first block that counts has its true statistic:
    the caller must work out the others'.
    """
    backlog = Backlog(database)
    period = database.get(f"{PREFIX}{current['period']}")
    states = [period, *period.get("others", ())]
    waiting = list(zip(*(state["waiting"] for state in states), strict=True))
    if current["alarm"] or not current["terms"]:
        waiting = []
    first_position = period["started"] - len(waiting)

    tickets = {}
    uncounted: list[Slot] = []
    for ticket in backlog.open_tickets():
        its_period, position = backlog.place_of(ticket)
        if its_period == current["period"] and first_position <= position < period["started"]:
            tickets[position - first_position] = ticket
        else:
            backlog.open(ticket, period=its_period, number=len(uncounted))
            uncounted.append(ticket)

    counted_from = math.ceil(len(uncounted) / BLOCK) * BLOCK
    counted: list[Slot] = []
    for place, totals in enumerate(waiting):
        if place in tickets:
            backlog.open(tickets[place], period=current["period"], number=counted_from + place)
            counted.append(tickets[place])
        else:
            counted.append([None if total == _OUTSIDE_THE_SUBGROUP else total for total in totals])

    log_r = [np.atleast_2d(state["log_r"]).tolist() for state in states]
    for start in range(0, len(uncounted), BLOCK):
        backlog.put_block(start // BLOCK, Block(log_r, uncounted[start : start + BLOCK]))
    for start in range(0, len(counted) + 1, BLOCK):
        block = Block(log_r, counted[start : start + BLOCK])
        backlog.put_block((counted_from + start) // BLOCK, block)
    return Timeline(
        next=counted_from + len(counted),
        counted_from=counted_from,
        origin=counted_from - first_position,
        overdue=counted_from,
        lowest_return=ReturnSpec(**current["spec"]).low,
    )
