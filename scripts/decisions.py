"""Print the decisions of seeded runs of every agent and route, one on each line.

A change that is meant to keep behaviour must keep this output. The script uses only public names,
so it also runs on another commit: put that checkout on PYTHONPATH, and compare the two outputs.
"""

import json
import sys
import warnings

import gymnasium as gym
import numpy as np
import torch

import safe_rl as srl

GRIDWORLD = "SafeRL/SimpleGridworld-v0"
ROAD = "SafeRL/HazardRoad-v0"
COST_LIMIT = srl.Constraint("cost", at_most=1, limits=(0, 10))


def without_prose(value: object) -> object:
    """Replace each sentence by a mark, because rewording a message changes no decision."""
    if isinstance(value, dict):
        return {key: without_prose(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_prose(item) for item in value]
    if isinstance(value, str) and len(value.split()) > 4:
        return "…"
    return value


def show(run: str, value: object) -> None:
    """Print one line of the output."""
    print(run, json.dumps(without_prose(value), sort_keys=True, default=str))


def show_decision(run: str, decision: srl.Decision) -> None:
    """Print a decision, with the fingerprint of the policy that it passed."""
    show(run, [decision.to_dict(), decision.policy and decision.policy.fingerprint])


def show_agent(run: str, agent: srl.Daedalus) -> None:
    """Print each of an agent's iterations, and then a certificate of its last policy."""
    for iteration in agent.history:
        show(run, [iteration.to_dict(), iteration.policy.fingerprint])
    show(run, agent.certify(episodes=20).lower)


def show_history(run: str, live: srl.SafeDeployment) -> None:
    """Print everything that has happened to a deployment."""
    for event in live.history:
        show(run, [event.action, event.running, event.decision and event.decision.to_dict()])


def towards_goal(chance: float) -> srl.Policy:
    """Return a gridworld policy that takes one of the two good actions with that chance."""
    good = chance / 2
    bad = (1 - chance) / 2
    return srl.TabularPolicy.from_probs([[bad, good, bad, good]] * 16)


def daedalus() -> None:
    """Run both of the thesis's agents under each kind of floor, search and holdout rule."""
    runs = {
        "a number": {"rho_minus": -9.12},
        "incumbent": {"rho_minus": "incumbent"},
        "best": {"rho_minus": "best", "margin": "5%", "episodes_per_iteration": "auto"},
        "cma": {"rho_minus": -9.12, "search": "cma", "budget": "run"},
        "kept test set": {"rho_minus": -9.12, "keep_test_set": True},
        "going back": {"rho_minus": -6.5, "bound": "betting"},
    }
    for name, options in runs.items():
        agent = srl.Daedalus("baseline", GRIDWORLD, seed=0, **options)
        show_agent(f"Daedalus, {name}", agent.learn(total_episodes=500))
    for rho_minus in (-9.12, "incumbent"):
        agent = srl.Daedalus2("baseline", GRIDWORLD, rho_minus, seed=0)
        show_agent(f"Daedalus2, {rho_minus}", agent.learn(total_episodes=500))
    for start in ("baseline", "TabularPolicy"):
        agent = srl.Daedalus(start, ROAD, 5, constraints=[COST_LIMIT], seed=0)
        show_agent(f"Daedalus, a limit from {start}", agent.learn(total_episodes=2000))


def safe_ppo() -> None:
    """Run `SafePPO` with a declared range, a measured range and a constraint."""
    show_agent("SafePPO", srl.SafePPO("MlpPolicy", "CartPole-v1", seed=0).learn(8000))
    agent = srl.SafePPO("MlpPolicy", "InvertedPendulum-v5", rho_minus="initial", seed=0)
    show_agent("SafePPO, continuous", agent.learn(3000))
    agent = srl.SafePPO("MlpPolicy", "Hopper-v5", seed=0)
    show_agent("SafePPO, measured range", agent.learn(4000))
    agent = srl.SafePPO("MlpPolicy", ROAD, rho_minus=5, constraints=[COST_LIMIT], seed=0)
    show_agent("SafePPO, a limit", agent.learn(total_episodes=600))


def improve() -> None:
    """Run `improve` on episodes and on a table, and the gate on several candidates."""
    start = srl.baseline_policy(GRIDWORLD)
    data = srl.collect(GRIDWORLD, start, 400, seed=0)
    for search in ("gradient", "cma"):
        for rho_minus in (-9.12, "incumbent"):
            decision = srl.improve(start, data, rho_minus, search=search, seed=0)
            show_decision(f"improve, {search}, {rho_minus}", decision)
    candidates = [towards_goal(chance) for chance in (0.5, 0.7, 0.9)]
    show_decision("select", srl.SafetyGate("incumbent").select(candidates, data))
    start = srl.baseline_policy(ROAD)
    data = srl.collect(ROAD, start, 2000, seed=0, signals=["cost"])
    show_decision("improve, a limit", srl.improve(start, data, 5, constraints=[COST_LIMIT], seed=0))
    rows = srl.read_episodes(
        srl.envs.offers_log(4000, seed=0),
        spec=srl.ReturnSpec(horizon=1, reward_range=(0, 1)),
        columns={"episode": "customer", "action": "offer", "reward": "sale"},
        features=["country", "income", "age", "member"],
        behavior="shop",
    )
    show_decision("improve, a table", srl.improve("LinearPolicy", rows, "incumbent", seed=0))


def deployment(rho_minus: float | str, **options: object) -> srl.SafeDeployment:
    """Return a deployment of a middling gridworld policy."""
    return srl.SafeDeployment(towards_goal(0.7), GRIDWORLD, rho_minus=rho_minus, seed=0, **options)


def comparisons() -> None:
    """Propose a better and a worse candidate by each route."""
    for rho_minus in (-8.5, "incumbent"):
        for route in ({}, {"blend": True}, {"run_candidate": True}):
            live = deployment(rho_minus)
            live.propose(towards_goal(0.3), episodes=300, **route)
            live.propose(towards_goal(0.95), episodes=300, **route)
            show_history(f"propose, {rho_minus}, {route}", live)
    env = gym.make("InvertedDoublePendulum-v5", max_episode_steps=20)
    incumbent = srl.MlpPolicy(env.observation_space, env.action_space, seed=0)
    candidate = srl.MlpPolicy(env.observation_space, env.action_space, seed=1)
    live = srl.SafeDeployment(incumbent, env, margin=20, spec="auto", seed=0)
    live.propose(candidate, episodes=40, run_candidate=True)
    show_history("propose, measured range", live)


def rollouts() -> None:
    """Stage a better and a worse candidate."""
    for rho_minus, margin in ((-9.0, 0), ("incumbent", 1.0)):
        for chance in (0.3, 0.95):
            live = deployment(rho_minus, margin=margin)
            trial = live.stage(towards_goal(chance), max_episodes=600)
            for _ in range(6):
                if trial.status == "running":
                    trial.run(100)
                show("stage", [trial.status, trial.share, trial.lower_bounds])
            show_history(f"stage, {rho_minus}, {chance}", live)


def watch() -> None:
    """Watch a policy whose returns fall, while some of its episodes never report."""
    live = deployment(-9.0)
    live.propose(towards_goal(0.9), episodes=500)
    watching = live.watch(rho_minus=-8.0, episodes=300, rollback=True, patience=20)
    rng = np.random.default_rng(0)
    for index in range(1000):
        ticket = watching.start()
        value = rng.uniform(-8, -6) if index < 500 else rng.uniform(-10, -8)
        if index % 50 and watching.record(ticket, value) == "alarm":
            break
    show("watch", index)
    show_history("watch", live)


RUNS = [daedalus, safe_ppo, improve, comparisons, rollouts, watch]

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for run in RUNS:
        if run.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            run()
