"""Small deployments that log and learn, and a clock to move them by."""

import itertools

import numpy as np

import safe_rl as srl

COIN = srl.ReturnSpec(1, (0, 1))
THREE_STEPS = srl.ReturnSpec(3, (-1, 1))
EVEN = srl.TabularPolicy.from_probs([[0.5, 0.5]])
WAIT = 3600
_IDS = itertools.count()


def deployed(place, spec=COIN, *, start=EVEN, default_reward=0.0, max_open=10**6, **options):
    agent = srl.Daedalus(start, None, spec=spec, seed=0, **options)
    return agent.deploy(place, wait=WAIT, default_reward=default_reward, max_open=max_open)


def serve(live, episodes, seed=0, chances=(0.2, 0.8)):
    """Play one-step episodes, and report each at once."""
    rng = np.random.default_rng(seed)
    for episode in itertools.islice(_IDS, episodes):
        action = live.act(0, episode=episode, rng=rng).action
        live.reward(episode, float(rng.random() < chances[action]), done=True)
