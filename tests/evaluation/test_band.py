"""The band on the distribution of the return, against the hazard road's exact distribution."""

import numpy as np
import pytest
from scipy import stats

import safe_rl as srl
from experiments.audit_limits import CANDIDATE, LOGGERS
from experiments.limits import ROAD
from safe_rl.envs.hazard_road import HazardRoad


def test_the_band_holds_the_exact_distribution_closely():
    truth = HazardRoad().exact_totals(CANDIDATE).sum(axis=1).cumsum()
    band = srl.return_band(CANDIDATE, srl.collect(ROAD, LOGGERS["near"], 4000, seed=0))
    lower, upper = band.at(np.arange(len(truth)) + 0.5)
    assert ((lower <= truth + 1e-9) & (truth <= upper + 1e-9)).all()
    assert (truth[band.points.astype(int)] - band.lower).max() < 0.06


def test_on_its_own_episodes_the_band_is_clopper_pearson_with_delta_shared_out():
    data = srl.collect(ROAD, CANDIDATE, 200, seed=1)
    band, k = srl.return_band(CANDIDATE, data, points=[13, 14]), (data.returns <= 13).sum()
    assert band.at(13.5) == pytest.approx(
        (stats.beta.ppf(0.05 / 4, k, 201 - k), stats.beta.ppf(1 - 0.05 / 4, k + 1, 200 - k))
    )
