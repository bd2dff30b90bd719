"""A starting policy for a log whose own policy is not at hand."""

import numpy as np
from gymnasium import spaces

from safe_rl.data.behavior import readable
from safe_rl.data.episodes import Episodes
from safe_rl.policies import LinearPolicy, MlpPolicy, TabularPolicy, network
from safe_rl.policies.parametric import Parametric
from safe_rl.search.gradient import natural_gradient

NAMED = {"TabularPolicy": TabularPolicy, "LinearPolicy": LinearPolicy, "MlpPolicy": MlpPolicy}
_ROUNDS = 12
_MOST_STATES = 10_000


def _spaces_of(data: Episodes) -> tuple[spaces.Space, spaces.Space]:
    """The log's spaces. A table's are read off it: whole numbers from 0 are Discrete."""
    if data.action_space is not None:
        return data.observation_space, data.action_space
    observations, actions = data.observations, data.actions
    if not (
        isinstance(observations, np.ndarray)
        and observations.dtype.kind in "biuf"
        and _counts(actions)
    ):
        raise ValueError(
            "building a policy from a log needs numeric obs columns and numbered actions; "
            "map them with columns and action_labels, or pass a policy"
        )
    choices = int(actions.max()) + 1 if data.all_log_probs is None else data.all_log_probs.shape[1]
    if _counts(observations):
        return spaces.Discrete(int(observations.max()) + 1), spaces.Discrete(choices)
    return spaces.Box(-np.inf, np.inf, observations.shape[1:] or (1,)), spaces.Discrete(choices)


def _counts(values: np.ndarray | None) -> bool:
    if values is None or values.ndim != 1 or values.dtype.kind not in "biuf":
        return False
    return bool(values.min() >= 0 and values.max() < _MOST_STATES and not (values % 1).any())


def imitate(name: str, train: Episodes) -> Parametric:
    """A policy of the named class, fitted to the logged actions by maximum likelihood."""
    both, options = _spaces_of(train), {}
    if isinstance(both[0], spaces.Box) and name != "TabularPolicy":
        seen = train.observations.reshape(-1, *both[0].shape)
        options = {"input_range": (seen.min(axis=0), seen.max(axis=0)), "fourier_order": 0}
    policy = NAMED[name](*both, **options)
    train = readable(policy, train)
    ones = np.ones(len(train.rewards))
    for _ in range(_ROUNDS):
        near = policy.neighbourhood(train.view(slice(None), 1))
        push, pull = network.linearise(near.layers, near.inputs)
        step = natural_gradient(
            push, pull, near.at().score(train.actions), ones, ones, policy.n_parameters
        )
        steps = [step * scale for scale in (0, 0.1, 0.3, 1)]
        likelihoods = [near.at(tried).log_prob(train.actions).sum() for tried in steps]
        policy = policy.moved(steps[np.argmax(likelihoods)])
    return policy
