"""Pin the second release: write a small file of every kind that it stores, in format 2.

The folder `v2` was written by commit 85c65dc, by calling `write` from `release.write_v2`. A stored
function policy names that module. The functions that describe a stored thing also serve
`test_format_2.py`, which compares their answers then and now.
"""

import contextlib
import dataclasses
import io
import json
import os
from pathlib import Path

import gymnasium as gym
import numpy as np

import safe_rl as srl
from safe_rl.cli import main

ROAD = "SafeRL/HazardRoad-v0"
COST = srl.Constraint("cost", at_most=6, limits=(0, 10))
OFFERS = {
    "spec": srl.ReturnSpec(1, (0, 1)),
    "columns": {"episode": "customer", "action": "offer", "reward": "sale"},
    "features": ["country", "income", "age", "member"],
    "behavior": "shop",
}
CUSTOMERS = [
    {"country": "DE", "income": None, "age": 31, "member": False},
    {"country": "FR", "income": 52_000.0, "age": 64, "member": True},
]
EVALUATE = (
    "evaluate offers.csv --column same --columns episode:customer action:offer reward:sale "
    "--horizon 1 --reward-range 0 1 --rho-minus 0.01 --bound betting --record gate.db --json"
)


def short_pendulum():
    return gym.make("Pendulum-v1", max_episode_steps=5)


def by_age(rows):
    return np.where(rows[["age"]] < 40, [0.6, 0.2, 0.2], [0.2, 0.2, 0.6])


def function_policy():
    return srl.from_function(by_age, labels=sorted(srl.envs.offers_log(300).offer.unique()))


def driver(boldness):
    return srl.TabularPolicy.from_probs([[1 - 2 * boldness, boldness, boldness]] * 31)


def command(line):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(line.split()) in (0, 1)
    return out.getvalue()


def as_json(value):
    return json.loads(json.dumps(value))


def describe_gate(gate):
    return [gate.tests, gate.delta_spent, sum(len(block) for block in gate.tested)]


def describe_agent(agent):
    return as_json(
        {
            "class": type(agent).__name__,
            "policy": agent.policy.fingerprint,
            "range": [agent.spec.low, agent.spec.high],
            "gate": describe_gate(agent.gate),
            "history": [iteration.to_dict() for iteration in agent.history],
            "kept": [iteration.policy is not None for iteration in agent.history],
        }
    )


def describe_row_policy(policy):
    steps = [policy.act(row, rng=seed) for seed in range(5) for row in CUSTOMERS]
    return {
        "fingerprint": policy.fingerprint,
        "actions": [str(step.action) for step in steps],
        "log_probs": [float(step.log_prob) for step in steps],
    }


def describe_episodes(data):
    return {
        "fingerprint": data.fingerprint,
        "split": data.split(0.35)[0].fingerprint,
        "range": [data.spec.low, data.spec.high],
        "returns": data.returns.tolist(),
        "signals": {name: float(values.sum()) for name, values in data.signals.items()},
        "columns": sorted(data.columns),
    }


def describe_deployment(live):
    history = []
    for event in live.history:
        fields = dataclasses.asdict(dataclasses.replace(event, decision=None))
        if event.decision is not None:
            fields["decision"] = event.decision.to_dict()
        history.append(fields)
    return as_json(
        {
            "status": live.status(),
            "gate": describe_gate(live.gate),
            "history": history,
            "returns": live.trial.returns,
            "unfinished": live.trial.unfinished,
        }
    )


def model_actions(model):
    """The mean of the model's Gaussian, at fixed observations."""
    observations = np.random.default_rng(0).uniform(-1, 1, (6, 3)).astype("f")
    distribution = model.policy.get_distribution(model.policy.obs_to_tensor(observations)[0])
    return distribution.distribution.mean.ravel().tolist()


def write_agents():
    small = {"policy_kwargs": {"net_arch": [4]}, "n_steps": 64, "seed": 0}
    ppo = srl.SafePPO("MlpPolicy", short_pendulum, **small).learn(total_episodes=150)
    limited = srl.Daedalus(
        "baseline", ROAD, 11, constraints=[COST], episodes_per_iteration=40, seed=0
    ).learn(total_episodes=120)
    found = {"SafePPO": ppo, "constrained": limited}
    for name, agent in found.items():
        agent.save(f"agents/{name}.zip")
    return {name: describe_agent(agent) for name, agent in found.items()}


def write_model():
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    env = VecNormalize(make_vec_env("Pendulum-v1", seed=0))
    trained = PPO("MlpPolicy", env, n_steps=64, policy_kwargs={"net_arch": [4]}, seed=0).learn(64)
    model = srl.from_sb3(trained).to_sb3()
    model.save("model.zip")
    return model_actions(model)


def write_row_policies():
    data = srl.read_episodes(srl.envs.offers_log(600), **OFFERS)
    found = {
        "linear": srl.improve("LinearPolicy", data, 0.001).policy,
        "mlp": srl.improve("MlpPolicy", data, 0.001).policy,
        "function": srl.SafetyGate(0.001).test(function_policy(), data).policy,
    }
    for name, policy in found.items():
        policy.save(f"rows/{name}.zip")
    return {name: describe_row_policy(policy) for name, policy in found.items()}


def write_episodes():
    offers = srl.envs.offers_log(200)
    offers["same"] = offers["action_prob"]
    offers.to_csv("offers.csv", index=False, lineterminator="\n")
    found = {
        "signals": srl.collect(ROAD, driver(0.2), 20, seed=0, signals=["cost"]),
        "features": srl.read_episodes("offers.csv", **OFFERS),
        "measured": srl.read_episodes("offers.csv", **OFFERS | {"spec": "auto"}),
    }
    for name, data in found.items():
        data.save(f"episodes/{name}.zip")
    return {name: describe_episodes(data) for name, data in found.items()}


def write_deployment():
    live = srl.SafeDeployment(driver(0.1), ROAD, 11, constraints=[COST], seed=0, path="live.db")
    assert live.propose(driver(0.12), 100)
    assert live.propose(driver(0.14), 100, run_candidate=True)
    live.rollback()
    watch = live.watch(episodes=1000, rollback=True)
    for _ in range(5):
        watch.record(watch.start(), 14, signals={"cost": 1})
    tickets = {"watch": watch.start()}
    watch.record(watch.start(), 13, signals={"cost": 0})
    trial = live.stage(driver(0.16), max_episodes=500, max_share=0.3)
    trial.run(35)
    tickets["trial"] = trial.assign().id
    assert trial.record(trial.assign(), 12, signals={"cost": 2}) == "running"
    assert trial.returns["candidate"]
    live.save("deployment.zip")
    return describe_deployment(live) | {"tickets": tickets}


def write_run():
    settings = "n_steps:64 policy_kwargs:dict(net_arch=[4])"
    command(
        "train --algo safeppo --env CartPole-v1 --seed 0 -f runs -n 1500 --eval-freq 500 "
        f"--eval-episodes 2 -params {settings}"
    )
    (folder,) = Path("runs/safeppo").iterdir()
    (folder / "learning_curve.png").unlink()
    return describe_agent(srl.SafePPO.load(folder / "CartPole-v1.zip"))


def write(folder):
    os.chdir(folder)
    stored = {
        "agents": write_agents(),
        "model": write_model(),
        "rows": write_row_policies(),
        "episodes": write_episodes(),
        "deployment": write_deployment(),
        "gate": json.loads(command(EVALUATE)),
        "run": write_run(),
    }
    for lock in Path().rglob("*.lock"):
        lock.unlink()
    Path("stored.json").write_text(json.dumps(stored, separators=(",", ":")) + "\n")
