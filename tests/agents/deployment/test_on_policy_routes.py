"""One on-policy test behind comparisons and staged rollouts: its labels, notes, seeds and tries."""

import re

import gymnasium as gym
import numpy as np
import pytest

import safe_rl as srl
from experiments.faults_live import BOLD, COIN, STEADY, Gamble, gamble
from safe_rl.bounds import lower_bound

EVEN = srl.TabularPolicy.from_probs([[0.5, 0.5]])
ROUTES = ("propose", "run_candidate", "stage")
WIDE = srl.ReturnSpec(1, (0, 2))


def verdict(live, route, candidate=BOLD, episodes=80):
    if route == "stage":
        trial = live.stage(candidate, max_episodes=episodes)
        trial.run(3 * episodes)
        return trial.decision
    return live.propose(candidate, episodes, run_candidate=route == "run_candidate")


def shared_notes(decision):
    """Every note, less the counts of clipped episodes and the sentence on who ran them."""
    notes = [note for note in decision.notes if not note.startswith("The candidate ran these")]
    return [re.sub(r": \d+ episodes from below, .*?%\)", "", note) for note in notes]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("floor_is_the_least_return", [False, True], ids=["floor", "no floor"])
@pytest.mark.parametrize(
    ("spec", "label", "clipped_to"),
    [
        (WIDE, "exact", None),
        (srl.ReturnSpec(1, return_range=(0, 1.4), clip=True), "exact", "[0, 1.4]"),
        (srl.ReturnSpec(1, seen=(0, 2)), "conditional", "[-0.2, 2.2]"),
        (srl.ReturnSpec(1, seen=(0, 2), worst_return=-1), "exact", "[-1, 2.2]"),
    ],
    ids=["declared", "clipped", "measured", "worst return"],
)
def test_every_route_gives_the_same_labels_and_notes(
    route, floor_is_the_least_return, spec, label, clipped_to
):
    floor = spec.low if floor_is_the_least_return else 0.3
    decision = verdict(srl.SafeDeployment(EVEN, gamble(), floor, spec=spec, seed=0), route)
    assert decision.passed
    assert decision.bound.label == label
    assert decision.certifies_nothing == floor_is_the_least_return

    expected = ["The return sums the first 1 rewards, discounted by 1."]
    if clipped_to:
        origin = " The range comes from episodes that were not tested." if spec.automatic else ""
        expected.append(f"What is certified is the return clipped to {clipped_to}.{origin}")
    assert shared_notes(decision) == expected

    first_line = str(decision).splitlines()[0]
    assert first_line.startswith("NOTHING CERTIFIED" if floor_is_the_least_return else "PASSED")
    states_the_condition = "less than -0.2" in first_line and "3/n" in first_line
    assert states_the_condition == (label == "conditional" and not floor_is_the_least_return)


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_counts_as_a_try_of_the_candidate(route):
    live = srl.SafeDeployment(EVEN, gamble(), 0.3, spec=WIDE, seed=0)
    spent = []
    for _ in range(3):
        assert verdict(live, route).passed
        live.rollback()
        spent.append(live.gate.delta_spent)
    assert np.diff([0, *spent]) == pytest.approx([0.05, 0.05 / 6, 0.05 / 12])


def test_blends_are_tries_of_the_policy_on_offer():
    live = srl.SafeDeployment(EVEN, gamble(), spec=WIDE, seed=0)
    decisions = [live.propose(STEADY, 100, blend=True) for _ in range(2)]
    assert [decision.tries for decision in decisions] == [1, 2]
    assert live.gate.delta_for(STEADY) == pytest.approx(0.05 / 12)


def test_the_episodes_needed_allow_for_the_next_trys_smaller_delta():
    live = srl.SafeDeployment(STEADY, None, 0.5, spec=COIN, seed=0)
    trial = live.stage(BOLD, max_episodes=10)
    while trial.status == "running":
        assignment = trial.assign()
        trial.record(assignment, 0.55 if assignment.arm == "candidate" else 1)
    next_delta = 0.05 / 6 / 2  # a second try, and half of that for each arm
    least = next(n for n in range(10, 200) if lower_bound([0.55] * n, next_delta, "betting") >= 0.5)
    assert trial.decision.episodes_needed == pytest.approx(1.1 * least, rel=0.05)


class Logged(Gamble):
    """Notes the first draw of every episode that it plays."""

    def __init__(self, draws):
        super().__init__(chance=0, loss=0)
        self.draws = draws

    def payout(self, action, rng):
        self.draws.append(rng.random())
        return self.draws[-1]


def test_no_comparison_meets_the_noise_of_its_pilot_or_of_another_comparison():
    draws = []

    def make():
        return gym.wrappers.TimeLimit(Logged(draws), 1)

    live = srl.SafeDeployment(STEADY, make, 0.5, spec="auto", seed=0, probe=False)
    for _ in range(2):
        assert live.propose(BOLD, 32, run_candidate=True).bound.episodes == 32
    assert len(draws) >= 2 * (16 + 32)
    assert len(set(draws)) == len(draws)


class Countries(Gamble):
    """Pays 1 in France and in Spain, and nothing in the UK, which is rare."""

    return_spec = COIN

    def __init__(self):
        super().__init__(chance=0, loss=0)

    def reset(self, *, seed=None, options=None):
        observation, _ = super().reset(seed=seed)
        self.country = str(self.np_random.choice(["FR", "ES", "UK"], p=[0.45, 0.4, 0.15]))
        return observation, {"country": self.country}

    def payout(self, action, rng):
        return float(self.country != "UK")


def limit_in(countries):
    return srl.Constraint("return", at_least=0.3, where={"country": countries})


def test_a_comparison_bounds_a_subgroup_on_its_own_episodes():
    live = srl.SafeDeployment(STEADY, Countries, 0.3, constraints=[limit_in("UK")], seed=0)
    decision = live.propose(BOLD, 200, run_candidate=True)
    overall, in_the_uk = (check.bound for check in decision.checks)
    assert not decision.passed
    assert in_the_uk.estimate == 0
    assert in_the_uk.episodes == round(overall.episodes * (1 - overall.estimate))


@pytest.mark.parametrize("route", ROUTES[1:])
@pytest.mark.parametrize(("other", "passed"), [("ES", True), ("GB", False)])
def test_a_subgroup_passes_only_once_each_of_its_values_has_occurred(route, other, passed):
    limits = [limit_in(["FR", other])]
    live = srl.SafeDeployment(STEADY, Countries, 0.3, constraints=limits, seed=0)
    decision = verdict(live, route, episodes=40)
    assert decision.passed == passed
    assert ("country is 'GB' is empty" in decision.remedy) != passed


def test_a_portable_file_keeps_the_values_that_a_trial_has_seen(tmp_path):
    limits = [limit_in(["FR", "ES"])]
    live = srl.SafeDeployment(STEADY, None, 0.3, spec=COIN, constraints=limits, seed=0)
    trial = live.stage(BOLD, max_episodes=50)
    trial.record(trial.assign(), 1, signals={"country": "ES"})
    live.save(tmp_path / "copy.zip")
    trial = srl.SafeDeployment.load(tmp_path / "copy.zip").trial
    while trial.record(trial.assign(), 1, signals={"country": "FR"}) == "running":
        pass
    assert trial.status == "promoted"


def test_cancelling_never_promotes():
    limits = [limit_in(["FR", "ES"])]
    live = srl.SafeDeployment(STEADY, None, 0.3, spec=COIN, constraints=limits, seed=0)
    trial = live.stage(BOLD)
    for _ in range(30):
        trial.record(trial.assign(), 1, signals={"country": "FR"})
    trial.assign()  # It holds up the next, so the test is not looked at again.
    assert trial.record(trial.assign(), 1, signals={"country": "ES"}) == "running"
    trial.cancel()
    assert trial.status == "withdrawn"
    assert "cancelled" in trial.decision.remedy


def staged_with_a_limit_on_crashes(report, spec=COIN):
    limit = srl.Constraint("crash", statistic="chance", at_most=0.5)
    live = srl.SafeDeployment(STEADY, None, 0.1, spec=spec, constraints=[limit], seed=0)
    trial = live.stage(BOLD, max_episodes=40)
    number = 0
    while trial.status == "running":
        assignment = trial.assign()
        if assignment.arm == "incumbent":
            trial.record(assignment, 1, signals={"crash": 0})
        else:
            report(trial, assignment, number)
            number += 1
    return trial.decision.checks[1]


def test_a_lost_episode_counts_against_every_limit():
    def lose_three_in_four(trial, assignment, number):
        if number % 4:
            trial.abandon(assignment)
        else:
            trial.record(assignment, 1, signals={"crash": 0})

    check = staged_with_a_limit_on_crashes(lose_three_in_four)
    assert not check.passed
    assert check.bound.estimate == pytest.approx(0.75, abs=0.05)


def test_signals_of_opposite_signs_do_not_cancel_in_a_chance():
    def crash_both_ways(trial, assignment, _):
        trial.record(assignment, 1, signals={"crash": [1, -1]})

    spec = srl.ReturnSpec(2, return_range=(0, 1))
    check = staged_with_a_limit_on_crashes(crash_both_ways, spec)
    assert not check.passed
    assert check.bound.estimate == 1
