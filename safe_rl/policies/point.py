"""Real-valued actions that are not drawn at all."""

import numpy as np

from safe_rl.policies.distributions import Distribution, rows

# A point mass has no density. Were it logged as probability 1, a Gaussian's density would be taken
# for its weight; beside this stand-in for infinity, that weight is 0, as it should be.
LOG_DENSITY = 500.0
REFUSAL = (
    "a deterministic policy with continuous actions has no overlap with any other, so logs cannot "
    "compare them. Run the candidate in a simulator, with propose(run_candidate=True) or "
    "deploy --run-candidate; or try it on live traffic in a staged rollout, with stage()"
)


class Point(Distribution):
    """One action a row, shape (n, dimensions)."""

    def __init__(self, actions: np.ndarray) -> None:
        if not np.isfinite(actions).all():
            raise ValueError("the policy gives NaN; check its weights and the observations")
        self.actions = actions

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        return self.actions

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        same = np.isclose(rows(actions, *self.actions.shape), self.actions, rtol=1e-5, atol=1e-6)
        return np.where(same.all(axis=1), LOG_DENSITY, -np.inf)
