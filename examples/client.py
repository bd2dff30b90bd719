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
    """One request."""
    response = requests.post(f"{args.url}/{route}", json=body, timeout=60)
    response.raise_for_status()
    return response.json()


env, returns = gym.make("CartPole-v1", max_episode_steps=50), []
env.reset(seed=args.seed)
for _ in range(args.episodes):
    episode, observation, total, over = post("start", {}), env.reset()[0], 0.0, False
    while not over:
        action = post("act", {"episode": episode, "observation": observation.tolist()})["action"]
        env.unwrapped.state[3] += args.wind
        observation, reward, ended, cut, _ = env.step(action)
        total, over = total + reward, ended or cut
    post("finish", {"episode": episode, "return": total})
    returns.append(total)
print(f"Mean return: {sum(returns) / len(returns):.1f}")
