"""A synthetic stand-in for the proprietary simulator of the thesis's §4.10.3."""

from typing import Any

import numpy as np
from gymnasium import spaces

from safe_rl.data.returns import ReturnSpec
from safe_rl.envs.base import Domain
from safe_rl.policies import LinearPolicy, Policy

OFFER, STORY = range(2)
# How each feature leans a user towards offers. Feature 0 is their engagement.
_TASTE = np.array([0, 1.2, -0.9, 0.6, 0.5, -0.3, 0.2, 0, 0, 0])
_OFFER_APPEAL = 1.5
# Calibrated to the thesis's clicks per visit: 0.0027 uniform, 0.00432 baseline, 0.00496 reference.
_BASE_RATE = 0.004178
_BASELINE, _REFERENCE = (1.6, 0.3), (2.58, 0.0)


class DigitalMarketing(Domain):
    """Choose one of two kinds of advertisement on each of a user's 10 visits. It is synthetic.

    Observation: 10 features in [−1, 1]: engagement, then nine of taste, three of which are noise.
    Actions: 0 shows an offer, 1 a story. Offers draw more clicks now and wear engagement down;
    stories build it up, and so does whatever suits the user. The myopic best is not the best.
    Reward: 1 a click.
    """

    return_spec = ReturnSpec(10, (0, 1))

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.observation_space, self.action_space = spaces.Box(-1, 1, (10,)), spaces.Discrete(2)

    def initial(self, n: int, rng: np.random.Generator) -> np.ndarray:
        users = rng.uniform(-1, 1, (n, 10))
        users[:, 0] *= 0.3
        return users

    def advance(self, state: Any, action: Any, rng: np.random.Generator) -> tuple[Any, Any, Any]:
        chance, fit = _response(state, action)
        clicks = (rng.random(chance.shape) < chance).astype(float)
        state = state.copy()
        change = 0.15 * (fit - 0.5) + 0.08 * (2 * action - 1)
        state[..., 0] = np.minimum(np.maximum(state[..., 0] + change, -1), 1)
        return state, clicks, np.zeros(chance.shape, dtype=bool)

    def baseline_policy(self) -> Policy:
        return self.targeting(*_BASELINE)

    def reference_policy(self) -> Policy:
        """A policy near the baseline that earns about 15% more."""
        return self.targeting(*_REFERENCE)

    def targeting(self, sharpness: float, bias: float) -> Policy:
        """Show an offer with log-odds `sharpness`·(the user's taste for offers) + `bias`."""
        weights = np.zeros((11, 2))
        weights[:, OFFER] = np.append(sharpness * _TASTE, bias)
        return LinearPolicy(self.observation_space, self.action_space, weights=weights)

    def picture(self, state: Any) -> np.ndarray:
        y = np.linspace(1, -1, 200)[:, None]
        heights = np.append(np.kron(state, [0] * 6 + [1] * 24), [0] * 6)
        image = np.full((200, len(heights), 3), 245, dtype=np.uint8)
        image[(y * heights > 0) & (abs(y) <= abs(heights))] = (33, 102, 172)
        image[100] = 120
        return image


DigitalMarketingVector = DigitalMarketing.make_vector


def _response(state: np.ndarray, action: Any) -> tuple[np.ndarray, np.ndarray]:
    """The chance of a click, and how well the advertisement suits the user, in (0, 1)."""
    fit = 1 / (1 + np.exp(3 * (2 * action - 1) * (state @ _TASTE)))
    return _BASE_RATE * np.exp(state[..., 0]) * fit * _OFFER_APPEAL ** (1.0 - action), fit


def expected_clicks(policy: Policy, users: int = 200_000, seed: int = 0) -> float:
    """A policy's value from the chances of clicks: about 0.2% error at the default size."""
    env, rng, total = DigitalMarketing(), np.random.default_rng(seed), 0.0
    states = env.initial(users, rng)
    for _ in range(env.return_spec.horizon):
        actions = policy.predict(env.observe(states), rng=rng)[0]
        total += _response(states, actions)[0].mean()
        states = env.advance(states, actions, rng)[0]
    return total
