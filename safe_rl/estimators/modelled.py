"""The modelled estimator, which uses a model of the outcome and is exact whatever that model is."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from safe_rl.bounds.base import BoundMethod
from safe_rl.data import labelled
from safe_rl.data.episodes import Episodes
from safe_rl.data.returns import ReturnSpec
from safe_rl.estimators import models
from safe_rl.estimators.base import Estimator
from safe_rl.estimators.budgeted import corrections
from safe_rl.estimators.importance import IS
from safe_rl.estimators.samples import Samples
from safe_rl.estimators.trace import Trace
from safe_rl.objectives.outcomes import Outcome

MIN_EPISODES_FOR_MODEL = 200  # a judgement: with fewer training episodes, no model is fitted


@dataclass(frozen=True, eq=False)
class Modelled(Estimator):
    """`Modelled` is the budgeted estimator with a prediction at each step in place of its centre.

    Its samples have the mean of IS however wrong the model is. Their floor is 1 − cap.

    Attributes:
        cap: As for `Budgeted`.
        model: A function that predicts the normalised outcome at each step, from what was known
            before that step's action. It must not have been fitted on the tested episodes.
    """

    cap: float
    model: Callable[[Episodes], np.ndarray]

    name = "modelled"
    exact = True
    needs_support = False
    needs_every_action = True
    needs_tables = True

    def __str__(self) -> str:
        return f"modelled(cap={self.cap:.3g})"

    def samples(self, trace: Trace, outcome: Outcome, max_ratio: float = np.inf) -> Samples:
        centres = np.nan_to_num(self.model(trace.data)).clip(0, 1)
        correction = corrections(trace, np.array([self.cap], dtype=float), centres)[0]
        return self.corrected(IS.samples(trace, outcome), correction)

    def corrected(self, plain: Samples, correction: np.ndarray) -> Samples:
        """Return this estimator's samples, given those of IS and the corrections for its cap."""
        return replace(plain, values=plain.values - correction, low=1 - self.cap, high=np.inf)

    def needs_max_ratio(self, bound: BoundMethod, spec: ReturnSpec) -> bool:
        return False

    def to_state(self) -> Any:
        return [self.name, self.cap]


@dataclass(frozen=True)
class OutcomeModel:
    """An `OutcomeModel` predicts an episode's normalised outcome at each of its steps.

    Attributes:
        features: What the model sees of a step, besides the rewards that came before.
        outcome: The outcome to predict.
        regressors: One for each half of the training episodes. Their predictions are averaged.
    """

    features: models.StateFeatures
    outcome: Outcome
    regressors: tuple[Any, ...] = ()

    def inputs(self, data: Episodes) -> np.ndarray:
        """Return each step's inputs. They must not reveal the step's own action or reward."""
        # The sum is rounded because its last digits carry a trace of the step's own reward.
        earned = models.earned_before(data, self.outcome).round(6)
        return np.column_stack([self.features(data), np.where(data.steps > 0, earned, 0)])

    def __call__(self, data: Episodes) -> np.ndarray:
        inputs = self.inputs(data)
        first, second = (models.predict(regressor, inputs) for regressor in self.regressors)
        return (first + second) / 2


# A test of several candidates asks for the same model once for each, so recent fits are kept. The
# size is an arbitrary limit on the memory that they hold.
_recent_fits: dict[Any, tuple[OutcomeModel, np.ndarray]] = {}
_MAX_RECENT_FITS = 8


def fit_outcome_model(train: Episodes, outcome: Outcome) -> tuple[OutcomeModel, np.ndarray]:
    """Return a model fitted to training episodes, and a held-out prediction for each step.

    A held-out prediction comes from the regressor that did not see the step's episode.
    """
    targets = outcome.normalised(train).repeat(train.lengths)
    column_names = () if train.observations is None else tuple(labelled.rows_of(train))
    key = (hash((train.identities.tobytes(), targets.tobytes(), column_names)), outcome)
    cached = _recent_fits.get(key)
    if cached is not None:
        return cached

    model = OutcomeModel(models.StateFeatures.fitted_to(train), outcome)
    inputs = model.inputs(train)
    first_half = models.in_first_half(train)
    held_out_predictions = np.zeros(len(targets))
    regressors = []
    for half in (first_half, ~first_half):
        regressor = models.fit(inputs[half], targets[half])
        held_out_predictions[~half] = models.predict(regressor, inputs[~half])
        regressors.append(regressor)

    result = replace(model, regressors=tuple(regressors)), held_out_predictions.clip(0, 1)
    if len(_recent_fits) >= _MAX_RECENT_FITS:
        _recent_fits.clear()
    _recent_fits[key] = result
    return result
