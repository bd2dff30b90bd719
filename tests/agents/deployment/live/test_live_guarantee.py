"""What a live deployment promises when reports are skewed, processes die, or a service runs it."""

import time

import numpy as np
import pytest
import requests
from live_helpers import COIN, EVEN, THREE_STEPS, deployed

import safe_rl as srl
from experiments import audit_reporting, live_kills, live_service
from experiments.audit import within_delta

pytestmark = pytest.mark.filterwarnings("ignore:The agent has stalled")


@pytest.mark.parametrize("name", audit_reporting.SCENARIOS)
def test_promotions_are_rarely_false_however_failures_report(name):
    _, tests, passes = audit_reporting.promotions(name, seed=0, episodes=1200)
    assert tests >= 8
    assert within_delta(passes, tests, audit_reporting.SCENARIOS[name].delta)


@pytest.mark.parametrize("spec", [COIN, THREE_STEPS])
def test_unreported_episodes_count_against_the_candidate_in_a_comparison(spec, pass_the_wait):
    live = deployed(None, spec, default_reward=None)
    rng = np.random.default_rng(0)
    for episode in range(400):
        if live.act(0, episode=episode, rng=rng).action == 1:  # the other action never reports
            live.reward(episode, 0.5, done=True)
    pass_the_wait()
    data = live.episodes()
    share = np.mean(data.actions)
    avoids_silence = srl.TabularPolicy.from_probs([[0, 1]])
    seeks_silence = srl.TabularPolicy.from_probs([[1, 0]])

    def gain(candidate):
        gate = srl.SafetyGate("incumbent", estimator="is")
        return gate.examine([srl.gate.Rung(candidate)], data)[1].samples.values.mean() * spec.span

    # Each reported episode has w − 1 = ±1. A silent one counts as the best or as the worst.
    assert gain(avoids_silence) == pytest.approx(share * (0.5 - spec.low) - (1 - share) * spec.span)
    assert gain(seeks_silence) == pytest.approx(-share * (0.5 - spec.low))
    assert not srl.SafetyGate("incumbent").test(avoids_silence, data)


def test_a_missing_signal_counts_against_the_candidate_in_a_comparison():
    no_costlier = srl.Constraint("cost", at_most="incumbent", limits=(0, 1))
    live = deployed(None, constraints=[no_costlier])
    rng = np.random.default_rng(0)
    for episode in range(400):
        action = live.act(0, episode=episode, rng=rng).action
        live.reward(episode, 1, done=True, signals={"cost": 0.5} if action else None)
    candidate = srl.TabularPolicy.from_probs([[0, 1]])
    decision = srl.SafetyGate(0.5, constraints=[no_costlier]).test(candidate, live.episodes())
    assert [check.passed for check in decision.checks] == [True, False]
    assert live.policy.fingerprint == EVEN.fingerprint


def test_kills_lose_nothing_that_was_acknowledged(place, tmp_path):
    found = live_kills.kill_at_random(place, tmp_path, kills=16)
    assert min(found["action"], found["reward"]) > 50
    assert found["action, lost"] == found["reward, lost"] == found["tested twice"] == 0


def test_the_offers_service_learns_over_http(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    record = str(tmp_path / "offers.db")
    with live_service.serving(record) as url:
        live = srl.SafeDeployment.load(record, custom_objects=live_service.CUSTOM_OBJECTS)
        aim = live_service.share_of_gain(live.policy) + 0.2
        # The service draws its offers unseeded, so about one run in four needs a second batch.
        for seed in range(4):
            command = live_service.python("client.py", url, "--customers", 4000, "--seed", seed)
            live_service.subprocess.run(command, cwd=live_service.EXAMPLE, check=True)
            time.sleep(live.status()["episodes"]["wait"])
            verdict = live_service.learn(record)
            if live_service.share_of_gain(live.policy) > aim:
                break
        assert verdict.startswith("PASSED")
        visit = {"visit": "again", "customer": {"member": True, "age": 30}}
        replies = [requests.post(f"{url}/offer", json=visit, timeout=60) for _ in range(9)]
        assert all(reply.ok and reply.text == replies[0].text for reply in replies)
        assert requests.post(f"{url}/sale", json={"visit": "?"}, timeout=60).status_code == 400
    assert live_service.share_of_gain(live.policy) > aim
    assert live.watching.status == "ok"
