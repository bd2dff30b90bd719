"""Importance weights that are too heavy to be true, and heavy ones that are true."""

import numpy as np
import pytest

import safe_rl as srl
from experiments.faults_gate import COIN, corrupt_probability


@pytest.mark.parametrize("value", [3.1416e-4, 3.1416e-5, 1.1416e-5])
def test_one_unlikely_probability_cannot_carry_a_pass(value):
    for decision in (corrupt_probability(seed, value) for seed in range(5)):
        assert (decision.passed, "smallest action_prob" in decision.advice) == (False, True)


def test_an_impossible_weight_is_refused_even_if_it_falls_again():
    with pytest.raises(ValueError, match="one episode alone"):
        corrupt_probability(0, 1e-13)
    logged, candidate = np.full((2, 400), 0.5)
    logged[0], candidate[1] = 1e-13, 0
    data = srl.Episodes.from_steps(
        episode=np.arange(400) // 2,
        reward=1.0 * (np.arange(400) == 0),
        action_prob=logged,
        columns={"new": candidate},
        spec=srl.ReturnSpec(2, (0, 1)),
    )
    with pytest.raises(ValueError, match="provably above 1"):
        srl.hcope("new", data, estimator="npdis")


def test_a_rare_action_that_was_logged_truly_still_counts():
    rare = np.arange(1000) % 200 == 0
    data = srl.Episodes.from_steps(
        reward=1.0 * rare,
        action_prob=np.where(rare, 1 / 200, 199 / 200),
        columns={"new": np.full(1000, 0.5)},
        spec=COIN,
    )
    assert srl.hcope("new", data).lower == pytest.approx(srl.bounds.lower_bound(100 * rare, 0.05))
