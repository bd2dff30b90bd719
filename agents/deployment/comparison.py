"""A comparison: the gate's on-policy test, given paired episodes from a simulator.

The episodes arrive in blocks. A block is a list with a summary for each policy, the candidate's
first. Computing the bounds is called a look.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from safe_rl.data.collect.pairs import Pairs
from safe_rl.data.episodes import Episodes
from safe_rl.estimators.quantity import Quantity
from safe_rl.gate.arm_outcomes import GroupValues, Outcomes, Runs, outcomes_of, values_in
from safe_rl.gate.sequential import OnPolicyTest
from safe_rl.gate.tracks import CANDIDATE, INCUMBENT

# A look costs time in proportion to the episodes so far, so the next waits until they have grown
# by this factor. The test then runs at most 3% longer than it had to.
_GROWTH = 1.03


@dataclass(frozen=True)
class _Summary:
    """What the test needs of one policy's episodes in a block. A worker sends back only this."""

    returns: np.ndarray
    outcomes: np.ndarray
    group_values: GroupValues


def _summarise(quantities: Sequence[Quantity], data: Episodes) -> _Summary:
    return _Summary(
        returns=data.returns,
        outcomes=outcomes_of(quantities, data),
        group_values=values_in(quantities, data),
    )


def compare(test: OnPolicyTest, pairs: Pairs) -> tuple[OnPolicyTest, Runs]:
    """Run the pairs, whose first policy is the candidate, until the test is settled.

    Returns:
        The test as it then stands, and the returns and bounds along the way, for a report.
    """
    counted: list[list[_Summary]] = []
    waiting: list[list[_Summary]] = []
    looks = []
    episodes = 0
    for block in pairs.blocks(functools.partial(_summarise, test.quantities)):
        waiting.append(block)
        episodes += len(block[0].returns)
        for summary in block:
            test = test.having_seen(summary.group_values)
        if episodes < min(_GROWTH * test.episodes, test.max_episodes):
            continue
        returns = _returns(waiting)
        test = test.update(_outcomes(waiting))
        counted += waiting
        waiting = []
        test = test.covering(
            low=float(returns.min()),
            high=float(returns.max()),
            history=functools.partial(_outcomes, counted),
        )
        looks.append([episodes, *test.limits()])
        if test.is_settled:
            break
    return test, Runs(spec=test.spec, returns=_returns(counted), looks=np.array(looks))


def _returns(blocks: list[list[_Summary]]) -> np.ndarray:
    """Return a row for each episode, with a column for each policy."""
    return np.concatenate([np.column_stack([each.returns for each in block]) for block in blocks])


def _outcomes(blocks: list[list[_Summary]]) -> Outcomes:
    """Return each arm's outcomes. Against a number, the candidate is the only arm."""
    arms = (CANDIDATE, INCUMBENT)[: len(blocks[0])]
    return {
        arm: np.concatenate([block[place].outcomes for block in blocks])
        for place, arm in enumerate(arms)
    }
