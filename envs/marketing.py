"""A synthetic stand-in for the proprietary marketing simulator of the thesis's §4.10.3.

The dynamics are our own invention. Only the click rates of three policies come from the thesis.
"""

from typing import Any

import numpy as np
from gymnasium import spaces

from safe_rl.data.returns import ReturnSpec
from safe_rl.envs import colours
from safe_rl.envs.base import Domain
from safe_rl.policies import LinearPolicy, Policy

OFFER, STORY = range(2)
_N_FEATURES = 10
_ENGAGEMENT = 0  # the index of the one feature that the advertisements change

# These values are arbitrary.
_TASTE = np.array([0, 1.2, -0.9, 0.6, 0.5, -0.3, 0.2, 0, 0, 0])  # each feature's lean to offers
_OFFER_APPEAL = 1.5  # how many times as many clicks an offer draws as a story that suits as well
_ENGAGEMENT_FROM_FIT = 0.15
_ENGAGEMENT_FROM_STORY = 0.08  # an offer takes away as much

# This rate, and the two policies of `DigitalMarketing`, are tuned to the thesis's clicks per visit:
# 0.0027 for the uniform policy, 0.00432 for the baseline and 0.00496 for the reference policy.
_BASE_RATE = 0.004178


class DigitalMarketing(Domain):
    """In this synthetic env the agent picks an advertisement on each of a user's 10 visits.

    Observation: 10 features in [−1, 1]. The first is the user's engagement. The other nine describe
        their taste, and three of those have no effect.
    Actions: 0 shows an offer, and 1 a story. An offer draws more clicks now, and wears engagement
        down. A story builds engagement up, and so does any advertisement that suits the user. So
        the policy that draws the most clicks at each visit is not the best one.
    Reward: 1 for a click, and otherwise 0.
    """

    return_spec = ReturnSpec(10, (0, 1))

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.observation_space = spaces.Box(-1, 1, (_N_FEATURES,))
        self.action_space = spaces.Discrete(2)

    def initial(self, n: int, rng: np.random.Generator) -> np.ndarray:
        users = rng.uniform(-1, 1, (n, _N_FEATURES))
        users[:, _ENGAGEMENT] *= 0.3  # leaves it room to move either way
        return users

    def advance(self, state: Any, action: Any, rng: np.random.Generator) -> tuple[Any, Any, Any]:
        click_chance, fit = _response(state, action)
        clicks = (rng.random(click_chance.shape) < click_chance).astype(float)
        change = _ENGAGEMENT_FROM_FIT * (fit - 0.5) + _ENGAGEMENT_FROM_STORY * _story_sign(action)
        state = state.copy()
        state[..., _ENGAGEMENT] = np.minimum(np.maximum(state[..., _ENGAGEMENT] + change, -1), 1)
        return state, clicks, np.zeros(click_chance.shape, dtype=bool)

    def baseline_policy(self) -> Policy:
        return self.targeting(sharpness=1.6, bias=0.3)

    def reference_policy(self) -> Policy:
        """Return a policy near the baseline that earns about 15% more."""
        return self.targeting(sharpness=2.58, bias=0.0)

    def targeting(self, sharpness: float, bias: float) -> Policy:
        """Return a policy whose log-odds of an offer are sharpness·(taste for offers) + bias."""
        weights = np.zeros((_N_FEATURES + 1, 2))
        weights[:, OFFER] = np.append(sharpness * _TASTE, bias)
        return LinearPolicy(self.observation_space, self.action_space, weights=weights)

    def picture(self, state: Any) -> np.ndarray:
        """Return a bar chart of the user's features."""
        gap = [0] * 6
        bar = [1] * 24
        heights = np.append(np.kron(state, gap + bar), gap)  # for each column of pixels
        y = np.linspace(1, -1, 200)[:, None]
        image = np.full((200, len(heights), 3), 245, dtype=np.uint8)
        image[(y * heights > 0) & (abs(y) <= abs(heights))] = colours.AGENT
        image[100] = colours.LINE
        return image


DigitalMarketingVector = DigitalMarketing.make_vector


def expected_clicks(policy: Policy, users: int = 200_000, seed: int = 0) -> float:
    """Estimate a policy's expected return, with an error of about 0.2% at the default size.

    It simulates users and adds up their chances of a click, which vary far less than clicks do.
    """
    env = DigitalMarketing()
    rng = np.random.default_rng(seed)
    states = env.initial(users, rng)
    total = 0.0
    for _ in range(env.return_spec.horizon):
        actions, _ = policy.predict(env.observe(states), rng=rng)
        click_chances, _ = _response(states, actions)
        total += click_chances.mean()
        states, _, _ = env.advance(states, actions, rng)
    return total


def _story_sign(action: Any) -> Any:
    """Return +1 for a story and −1 for an offer."""
    return 2 * action - 1


def _response(state: np.ndarray, action: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the chance of a click, and how well the advertisement suits the user, in (0, 1)."""
    taste_for_offers = state @ _TASTE
    fit = 1 / (1 + np.exp(3 * _story_sign(action) * taste_for_offers))
    appeal = _OFFER_APPEAL ** (1.0 - action)
    return _BASE_RATE * np.exp(state[..., _ENGAGEMENT]) * fit * appeal, fit
