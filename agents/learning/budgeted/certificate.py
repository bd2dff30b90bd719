"""One bound on the certified policy, from fresh episodes in the model's own env."""

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from safe_rl.agents.learning.budgeted import environments, pilot
from safe_rl.agents.learning.budgeted.accounts import Charges, Result, Score
from safe_rl.agents.learning.budgeted.lanes import SharedLanes
from safe_rl.agents.learning.budgeted.ledger import CERTIFIED, Episode
from safe_rl.agents.learning.budgeted.referee import Referee
from safe_rl.bounds import lower_bound
from safe_rl.data import ranges
from safe_rl.data.returns import ReturnSpec
from safe_rl.env_checks import independence
from safe_rl.evaluation.results import Bound, Clipping


class _Sample:
    """Deals every episode to the certified policy, outside the ledger."""

    charges = Charges()

    def __init__(self, referee: Referee) -> None:
        self.episodes: list[Episode] = []
        self._referee = referee

    def begin(self) -> tuple[Episode, Score]:
        referee = self._referee
        self.episodes.append(Episode(CERTIFIED, referee.certified.policy, referee.terms))
        return self.episodes[-1], Score(referee.state.conditions.spec, accounts=())

    def count(self, steps: int) -> None:
        """Leave the steps uncounted, as every agent does with those of `certify`."""

    def finish(self, episode: Episode, result: Result) -> None:
        episode.outcomes = result.outcomes
        conditions = self._referee.state.conditions
        self._referee.set_conditions(conditions.seeing(result.span))
        conditions.check_return(result.outcomes[0])


def certify(referee: Referee, env: VecEnv, episodes: int, rng: np.random.Generator) -> Bound:
    """Return a 1−δ lower bound on the certified policy's return.

    The policy, the range and the number of episodes are all fixed before those episodes exist, so
    the bound holds however the policy was chosen.
    """
    state = referee.state
    if state.conditions.spec.automatic and state.conditions.floor is None:
        _returns(referee, env, pilot.EPISODES, rng)  # these only measure the range
    spec = state.conditions.spec
    return _bound(_returns(referee, env, episodes, rng), spec, referee.gate.options.delta)


def _returns(referee: Referee, env: VecEnv, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the returns of the first episodes to begin. The first to end would be the shortest."""
    sample = _Sample(referee)
    lanes = SharedLanes(env, sample, rng)
    returns: list[float] = []
    with environments.own_noise(env, rng):
        lanes.reset()
        while len(returns) < count:
            lanes.deal()
            lanes.step()
            for episode in sample.episodes[len(returns) : count]:
                if episode.outcomes is None:
                    break
                returns.append(episode.outcomes[0])
    turns = [episode.turn for episode in sample.episodes[:count]]
    independence.check_unrelated(np.array(returns), np.array(turns))
    return np.array(returns)


def _bound(returns: np.ndarray, spec: ReturnSpec, delta: float) -> Bound:
    """Bound the mean on the range that was fixed, and on one that covers any loss below it."""
    widened = ranges.covering(spec, low=float(returns.min()))
    lower = min(
        lower_bound(returns.clip(each.low, each.high), delta, low=each.low)
        for each in (spec, widened)
    )
    notes = [f"The return sums {spec.described}."]
    clipping = None
    if spec.clip:
        clipping = Clipping.of(
            spec,
            below=int((returns < spec.low).sum()),
            above=int((returns > spec.high).sum()),
            unclipped_estimate=float(returns.mean()),
            widened=widened,
        )
        notes.append(clipping.note(len(returns)))
    return Bound.on_policy(
        lower=lower,
        mean=float(returns.clip(widened.low, widened.high).mean()),
        episodes=len(returns),
        delta=delta,
        relative=False,
        notes=tuple(notes),
        clipping=clipping,
        method="gaffke",
    )
