"""Plays CartPole against service.py, as its users would."""

import argparse

import gymnasium as gym
import requests

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("url")
parser.add_argument("--episodes", type=int, default=50)
parser.add_argument("--wind", type=float, default=0, help="a push on the pole at every step")
parser.add_argument("--seed", type=int)
args = parser.parse_args()


def post(route: str, body: dict) -> dict:
    """Send one request to the service, and return its reply."""
    response = requests.post(f"{args.url}/{route}", json=body, timeout=60)
    response.raise_for_status()
    return response.json()


def play_episode(env: gym.Env) -> float:
    """Play one episode with the service's actions, report its return, and return that."""
    episode = post("start", {})
    observation, _ = env.reset()
    episode_return = 0.0
    done = False
    while not done:
        action = post("act", {"episode": episode, "observation": observation.tolist()})["action"]
        env.unwrapped.state[3] += args.wind  # the pole's angular velocity
        observation, reward, terminated, truncated, _ = env.step(action)
        episode_return += reward
        done = terminated or truncated
    post("finish", {"episode": episode, "return": episode_return})
    return episode_return


cart_pole = gym.make("CartPole-v1", max_episode_steps=50)
cart_pole.reset(seed=args.seed)
returns = [play_episode(cart_pole) for _ in range(args.episodes)]
print(f"Mean return: {sum(returns) / len(returns):.1f}")
