"""How `estimator="auto"` tunes the paired estimator, on episodes that are not tested.

The constants here are judgements. They affect the test's power, and not its guarantee.
"""

from collections.abc import Callable

import numpy as np

from safe_rl.data.episodes import Episodes
from safe_rl.data.labelled import has_features
from safe_rl.estimators.base import Plan
from safe_rl.estimators.modelled import MIN_EPISODES_FOR_MODEL, fit_outcome_model
from safe_rl.estimators.paired import Paired, PairedRows
from safe_rl.estimators.samples import Samples
from safe_rl.estimators.survey import MAX_PILOT_EPISODES
from safe_rl.estimators.trace import Trace

# With no episodes to tune on. The floor lets every row be centred, for up to four even actions.
UNTUNED = Paired(centre=0.5, floor=-2.0)
_SHARE_FOR_A_MODEL = 0.02  # of a large log; the centre alone needs fewer episodes
_PRIOR_ROWS = 10  # imagined rows that pull the centre towards the mean of all the outcomes
_FEW_ROWS = 10  # fewer on which the policies differ say little about the floor that is needed
_LOWEST_GUESSED_FLOOR = -10.0
_FLOORS = 5  # that are tried
_LOSS_SHARE_FOR_MODEL = 0.95  # a model must cut the predicted loss to this share
_ROUNDING = 1e-6


def pilot_size(episodes: int) -> int:
    """Return how many of a log's episodes tune the paired estimator.

    A centre from m episodes adds a share 1/m to the variance, and leaves m/n of the log untested.
    The sum of the two is least at m = √n.
    """
    return min(int(max(episodes**0.5, _SHARE_FOR_A_MODEL * episodes)), MAX_PILOT_EPISODES)


def tuned(candidate: Trace, comparator: Trace, plan: Plan, size: int) -> Paired:
    """Return the paired estimator whose bound on `size` samples is predicted to be tightest."""
    rows = PairedRows(candidate, comparator, plan.quantity.outcome)
    centre = _best_centre(rows)
    if not rows.tables.allows_centring:
        return Paired(centre, floor=-1.0)

    def loss(samples: Samples) -> float:
        return samples.estimate - samples.predict(plan.bound, plan.delta, size, 0, quick=True)

    floor, least_loss = _best_floor(rows, centre, loss)
    train: Episodes = candidate.data
    if has_features(train) and len(train) >= MIN_EPISODES_FOR_MODEL:
        model, held_out_predictions = fit_outcome_model(train, plan.quantity.outcome)
        model_floor, model_loss = _best_floor(rows, held_out_predictions, loss)
        if model_loss < _LOSS_SHARE_FOR_MODEL * least_loss:
            return Paired(model, model_floor)
    return Paired(centre, floor)


def _best_centre(rows: PairedRows) -> float:
    """Return the b that makes the variance of (w − v)·(G − b) least."""
    weights = rows.differences**2
    if not weights.any():
        return float(rows.outcomes.mean())
    prior = _PRIOR_ROWS * weights[weights > 0].mean()
    total = weights @ rows.outcomes + prior * rows.outcomes.mean()
    return float(np.clip(total / (weights.sum() + prior), 0, 1))


def _best_floor(
    rows: PairedRows, centres: np.ndarray | float, loss: Callable[[Samples], float]
) -> tuple[float, float]:
    """Return the floor with the least loss, and that loss."""
    centred = rows.centred(centres)
    assert centred is not None
    assert rows.tables.logger is not None
    if np.count_nonzero(rows.differences) < _FEW_ROWS:
        rarest = rows.tables.logger[rows.tables.logger > 0].min()
        floors = [max(-1 / rarest, _LOWEST_GUESSED_FLOOR)]
    else:
        lowest = centred.lowest[np.isfinite(centred.lowest)].min(initial=-1.0) - _ROUNDING
        floors = np.geomspace(-1, lowest, _FLOORS).tolist()
    floors = [min(floor, -1.0) for floor in floors]
    losses = [loss(rows.samples(centres, floor)) for floor in floors]
    best = int(np.argmin(losses))
    return floors[best], losses[best]
