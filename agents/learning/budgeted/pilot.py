"""The first episodes of a run, which measure the range of returns and the first floor."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from safe_rl.agents.learning.budgeted import refills
from safe_rl.agents.learning.budgeted.ledger import ACTORS, CERTIFIED, LEARNER, Ledger, Terms
from safe_rl.agents.learning.budgeted.state import LearnerState
from safe_rl.data.returns import ReturnSpec
from safe_rl.gate import GateOptions
from safe_rl.gate.floors import Tally
from safe_rl.objectives.constraints import BEST

# The pilot has so many episodes of the starting policy, and as many of an untrained learner.
EPISODES = 5


def level_of(returns: Sequence[float] | np.ndarray) -> float:
    """Return the mean less two standard errors, so that a few lucky episodes lift no floor."""
    return Tally().after(0, np.asarray(returns)).level


def margin_of(options: GateOptions, span: float) -> float:
    """Return the margin in the units of the return."""
    share = options.margin_share
    return float(options.margin) if share is None else share * span


def learner_goes_first(state: LearnerState, options: GateOptions) -> bool:
    """Return whether the next episode of the pilot is the learner's.

    An untrained model has no level to protect. Its deterministic policy does next to nothing, which
    often scores far better than exploring, and a floor from that would keep the learner from ever
    starting. So under "best" its own first episodes set the first floor.
    """
    if not state.starts_untrained or options.rho_minus != BEST:
        return False
    begun = _actors(state.ledger)
    return len(begun) < EPISODES and CERTIFIED not in begun


def _actors(ledger: Ledger) -> list[str]:
    settled = [ACTORS[actor] for actor in ledger.columns()["actor"]]
    return settled + [episode.actor for episode in ledger.unsettled]


def conclude(
    state: LearnerState, options: GateOptions, terms: Terms, specs: Sequence[ReturnSpec]
) -> bool:
    """Set the first floor if the pilot is complete, and return whether it is."""
    columns = state.ledger.columns()
    actors = np.array(ACTORS)[columns["actor"]]
    is_start = (actors == CERTIFIED) & (columns["finished"] == 1)
    if is_start.sum() < EPISODES:
        return False
    outcomes = columns["outcomes"][is_start]
    learner_returns = list(columns["outcomes"][actors == LEARNER, 0])
    set_first_floor(state, options, level=level_of(outcomes[:, 0]), learner_returns=learner_returns)
    suspended = frozenset(
        place
        for place in range(1, len(specs))
        if refills.is_shown_below(outcomes[:, place], terms.floors[place], specs[place])
    )
    state.conditions = replace(state.conditions, suspended=suspended)
    return True


def set_first_floor(
    state: LearnerState, options: GateOptions, *, level: float, learner_returns: list[float]
) -> None:
    """Set the floor from the starting policy's level, and from any episodes that went first."""
    if options.moves:
        # No episode of the learner's is below this floor, so none of them needed paying for.
        lowest = float(min([level, *learner_returns]))
        floor = lowest - margin_of(options, state.conditions.span)
        floor = max(floor, state.conditions.worst_return)
    else:
        floor = float(options.rho_minus)
    state.conditions = replace(state.conditions, floor=floor)
    learner_level = level_of(learner_returns) if learner_returns else level
    state.lineage[0] = replace(
        state.lineage[0], floor=floor, level=level, learner_level=learner_level
    )
