"""The point mass: real-valued actions that are not drawn at all."""

import numpy as np

from safe_rl.policies.distributions import Distribution, as_rows

# A point mass has no density. Were it logged as probability 1, a Gaussian's density would be taken
# for its importance weight. This stands for an infinite density, and so makes that weight 0, as it
# should be. Its exponential is still finite in float64. Stored logs hold the number.
LOG_DENSITY = 500.0
REFUSAL = (
    "a deterministic policy with continuous actions has no overlap with any other, so logs cannot "
    "compare them. Run the candidate in a simulator, with propose(run_candidate=True) or "
    "deploy --run-candidate; or try it on live traffic in a staged rollout, with stage()"
)
# Two actions this close count as one: a float32 network's last digits depend on the batch.
_RELATIVE_TOLERANCE = 1e-5
_ABSOLUTE_TOLERANCE = 1e-6


class PointMass(Distribution):
    """A `PointMass` always takes the given action in each row, shape (n, dimensions)."""

    def __init__(self, actions: np.ndarray) -> None:
        if not np.isfinite(actions).all():
            raise ValueError("the policy gives NaN; check its weights and the observations")
        self.actions = actions

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        return self.actions

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        n, dimensions = self.actions.shape
        is_close = np.isclose(
            as_rows(actions, n, width=dimensions),
            self.actions,
            rtol=_RELATIVE_TOLERANCE,
            atol=_ABSOLUTE_TOLERANCE,
        )
        return np.where(is_close.all(axis=1), LOG_DENSITY, -np.inf)
