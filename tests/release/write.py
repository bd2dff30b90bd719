"""Pin a release: write a small file of every stored kind, and describe the public interface.

Run it from a checkout of that release: `python write.py FOLDER`. The folder `v1` was written by
commit cd13020. `test_release.py` holds every later version to what is found here.
"""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import safe_rl as srl
from safe_rl.cli import main
from safe_rl.envs.gridworld import towards_goal
from safe_rl.policies.adjusted import AdjustedPolicy

SIMPLE = "SafeRL/SimpleGridworld-v0"
MODULES = ("safe_rl", "safe_rl.bounds", "safe_rl.envs", "safe_rl.estimators", "safe_rl.policies")
HANDED_OUT = ("safe_rl.report.plots.risk_plot",)
COMMANDS = ("train", "enjoy", "deploy", "collect", "evaluate", "improve", "example")
EVALUATE = "evaluate clicks.csv --column new --behavior old --horizon 1 --reward-range 0 1"


class Lean(srl.Policy):
    def distribution(self, observations):
        return srl.policies.Categorical(probs=np.tile(self.chances, (len(observations), 1)))


def command(line):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(line.split()) in (0, 1)
    return out.getvalue()


def parameters(function):
    """[name, kind, default] of each parameter; a default is its repr, or None if there is none."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def describe(thing):
    if not inspect.isclass(thing):
        return {"parameters": parameters(thing)} if callable(thing) else {}
    ours = [kind for kind in thing.__mro__ if kind.__module__.startswith("safe_rl")]
    names = sorted({name for kind in ours for name in vars(kind) if not name.startswith("_")})
    members = {name: getattr(thing, name) for name in names}
    return {
        "parameters": parameters(thing),
        "fields": list(getattr(thing, "__dataclass_fields__", ())),
        "members": {n: parameters(m) if callable(m) else None for n, m in members.items()},
    }


def flags(name):
    parser = argparse.ArgumentParser()
    importlib.import_module(f"safe_rl.cli.{name}").configure(parser)
    return {
        flag: {"default": str(a.default), "nargs": a.nargs, "choices": list(a.choices or ())}
        for a in parser._actions
        for flag in a.option_strings or [a.dest]
    }


def keys(document, prefix=""):
    """The dotted path of every key."""
    if not isinstance(document, dict):
        return []
    return [k for n, v in document.items() for k in (prefix + n, *keys(v, f"{prefix}{n}."))]


def json_keys():
    """Of what each command prints. It needs clicks.csv, and writes to the current folder."""
    towards_goal(0.6).save("old.zip")
    towards_goal(0.9).save("new.zip")
    lines = {
        "evaluate": EVALUATE,
        "improve": "improve clicks.csv --behavior old --horizon 1 --reward-range 0 1",
        "deploy": f"deploy --incumbent old.zip --candidate new.zip --env {SIMPLE} --seed 0",
        "collect": f"collect --env {SIMPLE} --episodes 5 -o collected.zip",
    }
    found = {name: keys(json.loads(command(f"{line} --json"))) for name, line in lines.items()}
    for name in ("old", "new", "certified_policy", "collected"):
        Path(f"{name}.zip").unlink()
    return found


def interface():
    paths = [f"{m}.{name}" for m in MODULES for name in importlib.import_module(m).__all__]
    names = {}
    for path in (*paths, *HANDED_OUT):
        module, _, name = path.rpartition(".")
        names[path] = describe(getattr(importlib.import_module(module), name))
    return {"names": names, "flags": {name: flags(name) for name in COMMANDS}, "json": json_keys()}


def policies():
    from stable_baselines3 import PPO, SAC
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    def stirred(policy):
        return policy.moved(np.random.default_rng(0).normal(0, 0.3, policy.n_parameters))

    small = {"policy_kwargs": {"net_arch": [4]}, "seed": 0}
    ppo = PPO("MlpPolicy", VecNormalize(make_vec_env("CartPole-v1")), n_steps=64, **small).learn(64)
    linear, tabular = stirred(srl.baseline_policy("Pendulum-v1")), towards_goal(0.8)
    both = (tabular.observation_space, tabular.action_space)
    custom = Lean(*both)
    custom.chances = np.array([0.1, 0.4, 0.1, 0.4])
    mixture = srl.Mixture(tabular, stirred(srl.LinearPolicy(*both)), 0.3)
    found = {
        "tabular": tabular,
        "linear": linear,
        "fourier": stirred(srl.baseline_policy("MountainCar-v0")),
        "mlp": stirred(srl.MlpPolicy(*both, net_arch=[3])),
        "mixture": mixture,
        "nested": srl.Mixture(stirred(AdjustedPolicy(mixture)), tabular, 0.5),
        "adjusted": stirred(AdjustedPolicy(srl.from_sb3(ppo))),
        "ppo": srl.from_sb3(ppo),
        "sac": srl.from_sb3(SAC("MlpPolicy", "Pendulum-v1", buffer_size=1, **small)),
        "custom": custom,
        "fitted": srl.improve(towards_goal(0.6), collected(), -10).policy,
    }
    for name, policy in found.items():
        policy.save(f"policies/{name}.zip")
    return {name: [p.fingerprint, p.probe().tolist()] for name, p in found.items()}


def collected():
    return srl.collect(SIMPLE, towards_goal(0.6), 40, seed=0)


def episodes():
    rng = np.random.default_rng(0)
    action = rng.integers(2, size=300)
    log = {"episode": range(300), "obs": rng.integers(2, size=300), "action": action}
    log |= {"reward": 1 * (rng.random(300) < 0.1 + 0.8 * action), "action_prob": 0.5}
    pd.DataFrame(log | {"new": np.where(action, 0.9, 0.1)}).to_csv("clicks.csv", index=False)
    imported = srl.read_episodes("clicks.csv", spec=srl.ReturnSpec(1, (0, 1)), behavior="old")
    found = {"collected": collected(), "imported": imported}
    for name, data in found.items():
        data.save(f"episodes/{name}.zip")
    return {name: [d.fingerprint, d.returns.tolist()] for name, d in found.items()}


def memory(gate):
    return [gate.tests, gate.delta_spent, sum(len(block) for block in gate.tested)]


def story(agent):
    return {
        "policy": agent.policy.fingerprint,
        "gate": memory(agent.gate),
        "history": [record.to_dict() for record in agent.history],
    }


def agents():
    found = {}
    for kind in (srl.Daedalus, srl.Daedalus2):
        agent = kind("baseline", SIMPLE, -9.5, seed=0, episodes_per_iteration=30, budget="run")
        agent.learn(total_episodes=120).save(f"{kind.__name__}.zip")
        found[kind.__name__] = story(agent)
    return found


def deployment():
    live = srl.SafeDeployment(towards_goal(0.6), SIMPLE, -9.6, seed=0, path="deployment.zip")
    assert live.propose(towards_goal(0.62), data=collected()) is not None
    assert live.propose(towards_goal(0.7), 100, run_candidate=True)
    live.rollback()
    assert live.propose(towards_goal(0.9), 100, run_candidate=True)
    trial = live.stage(towards_goal(0.66), max_episodes=500, max_share=0.5)
    trial.run(12)
    waiting, overtaking = trial.assign(), trial.assign()
    assert trial.record(overtaking, -7) == "running"
    live.save("deployment.zip")
    return {
        "policy": live.policy.fingerprint,
        "gate": memory(live.gate),
        "history": [
            dataclasses.asdict(dataclasses.replace(r, decision=None))
            | {"decision": None if r.decision is None else r.decision.to_dict()}
            for r in live.history
        ],
        "trial": [trial.candidate.fingerprint, trial.share, trial.lower_bounds],
        "open": waiting.id,
    }


def commands():
    spent = json.loads(command(f"{EVALUATE} --record record.zip --json"))["delta_spent"]
    Path("record.zip.lock").unlink(missing_ok=True)
    run = "--seed 0 -f runs --n-episodes 90 -params episodes_per_iteration:30"
    command(f"train --env {SIMPLE} {run}")
    (folder,) = Path("runs/daedalus").iterdir()
    for derived in ("learning_curve.png", ".lock"):
        (folder / derived).unlink(missing_ok=True)
    agent = srl.Daedalus.load(folder / "SafeRL-SimpleGridworld-v0.zip")
    return {"record": spent, "run": story(agent)}


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    stored = {"policies": policies(), "episodes": episodes(), "agents": agents()}
    stored |= {"deployment": deployment(), **commands()}
    for name, content in (("stored", stored), ("interface", interface())):
        Path(f"{name}.json").write_text(json.dumps(content, separators=(",", ":")) + "\n")
