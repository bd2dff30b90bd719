"""Losses below a measured range, in comparisons, staged rollouts and the watch."""

import gymnasium as gym
import numpy as np
import pytest

import safe_rl as srl
from experiments import faults_live
from experiments.faults_live import BOLD, STEADY, Gamble, gamble
from safe_rl.bounds import lower_bound
from safe_rl.gate import detector

MEASURED = srl.ReturnSpec(1, seen=(0, 2))  # its range is [−0.2, 2.2]
AT_WORST_MINUS_1 = srl.ReturnSpec(1, seen=(0, 2), worst_return=-1)


class Script:
    """What the candidate's episodes pay, in order and across all copies of the env; then 1.5."""

    def __init__(self, *payouts):
        self.payouts = list(payouts)

    def __call__(self):
        env = Gamble(chance=0, loss=0)
        env.payout = self.payout
        return gym.wrappers.TimeLimit(env, 1)

    def payout(self, action, rng):
        if not action:
            return 1.0
        value = self.payouts.pop(0) if self.payouts else 1.5
        if isinstance(value, Exception):
            raise value
        return value


def deployment(env=None, rho_minus=0.8, spec=MEASURED, **options):
    return srl.SafeDeployment(STEADY, env, rho_minus, spec=spec, seed=0, probe=False, **options)


def next_of_the_candidate(trial):
    """Report the incumbent's episodes at 1.5, until one goes to the candidate."""
    while (assignment := trial.assign()).arm == "incumbent":
        trial.record(assignment, 1.5)
    return assignment


@pytest.mark.parametrize(
    ("spec", "allowed", "run"),
    [(MEASURED, 1000, 304), (MEASURED, 80, 80), (AT_WORST_MINUS_1, 80, 32)],
)
def test_a_comparison_waits_for_a_loss_only_under_a_measured_range(spec, allowed, run):
    decision = deployment(Script(), spec=spec).propose(BOLD, allowed, run_candidate=True)
    assert decision.passed
    assert decision.bound.episodes == run


@pytest.mark.parametrize(("allowed", "least", "most"), [(1000, 300, 310), (60, 60, 60)])
def test_a_rollout_waits_as_long(allowed, least, most):
    trial = deployment().stage(BOLD, max_episodes=allowed)
    while trial.record(trial.assign(), 1.5) == "running":
        pass
    assert trial.status == "promoted"
    assert least <= trial.decision.bound.episodes <= most


def test_cancelling_a_rollout_before_then_does_not_promote_it():
    live = deployment()
    trial = live.stage(BOLD)
    for _ in range(60):
        trial.record(trial.assign(), 1.5)
    assert trial.lower_bounds["candidate"] > 0.8
    trial.cancel()
    assert trial.status == "withdrawn"
    assert live.policy is STEADY
    assert trial.decision.episodes_needed == 300


PILOT = [1.5] * 40


def test_a_tested_loss_counts_in_full_and_the_record_remembers_it(tmp_path):
    live = deployment(Script(*PILOT, 1.5, -200), path=tmp_path / "live")
    decision = live.propose(BOLD, 320, run_candidate=True)
    returns = [1.5, -200, *[1.5] * 318]
    low = -200 - 0.1 * 202
    assert not decision.passed
    assert decision.bound.estimate == pytest.approx(np.mean(returns))
    assert decision.bound.lower == pytest.approx(lower_bound(returns, 0.025, low=low), rel=1e-6)
    assert decision.bound.clipping.assumed_worst == pytest.approx(low)

    live = srl.SafeDeployment.load(tmp_path / "live", Script())
    again = live.propose(BOLD, 320, run_candidate=True)
    assert not again.passed
    assert again.bound.clipping.low == pytest.approx(low)
    assert live.stage(BOLD).lower_bounds["candidate"] == pytest.approx(low)


def test_a_small_loss_below_the_range_does_not_stop_a_good_candidate():
    decision = deployment(Script(*PILOT, -3)).propose(BOLD, 1000, run_candidate=True)
    assert decision.passed
    assert decision.bound.clipping.assumed_worst == pytest.approx(-3.5)


@pytest.mark.parametrize(
    "before_the_error",
    [[-200], [-200, *PILOT[1:]], [*PILOT, -200, *[1.5] * 15], [*PILOT, -200]],
    ids=["in a broken pilot", "in a whole pilot", "in an earlier block", "in the broken block"],
)
def test_a_loss_is_remembered_when_the_comparison_is_given_up(before_the_error):
    live = deployment(Script(*before_the_error, RuntimeError("the simulator broke")))
    with pytest.raises(RuntimeError, match="broke"):
        live.propose(BOLD, 320, run_candidate=True)
    assert live.gate.widened(MEASURED).seen == (-200, 2)


def test_so_is_one_of_the_incumbent_when_its_collection_is_given_up():
    env = Script(1.5, -200, RuntimeError("the simulator broke"))
    live = srl.SafeDeployment(BOLD, env, 0.8, spec=MEASURED, seed=0, probe=False)
    with pytest.raises(RuntimeError, match="broke"):
        live.propose(STEADY, 100)
    assert live.gate.widened(MEASURED).seen == (-200, 2)


def test_a_loss_stops_the_share_even_while_its_episode_is_held_up(tmp_path):
    live = deployment(path=tmp_path / "live")
    trial = live.stage(BOLD, max_episodes=5000, max_share=0.5)
    for _ in range(60):
        trial.record(trial.assign(), 1.5)
    next_of_the_candidate(trial)  # it never reports
    assert trial.share == 0.5
    assert trial.record(next_of_the_candidate(trial), -200) == "running"

    live.save(tmp_path / "copy.zip")
    for file in ("live", "copy.zip"):
        other = srl.SafeDeployment.load(tmp_path / file).trial
        incumbents = other.returns["incumbent"]
        expected = lower_bound(incumbents, 0.025, "betting", low=-220.2)
        assert other.share == 0
        assert other.lower_bounds["incumbent"] == pytest.approx(expected, rel=0.1)
    trial.cancel()
    assert live.stage(BOLD).lower_bounds["candidate"] == pytest.approx(-220.2)


def test_a_loss_that_the_watch_sees_stops_a_trial_too():
    live = deployment()
    trial = live.stage(BOLD)
    watch = live.watch()
    for _ in range(30):
        trial.record(trial.assign(), 1.5)
    assert trial.share > 0
    watch.record(watch.start(), -200)
    assert trial.share == 0


def test_a_rollout_that_can_no_longer_pass_is_withdrawn():
    trial = deployment().stage(BOLD)
    assert trial.record(next_of_the_candidate(trial), -5000) == "withdrawn"
    assert trial.decision.reason == "hidden_loss"
    assert trial.decision.bound.estimate == pytest.approx(-5000)


def test_an_incumbents_large_win_counts_against_a_staged_candidate():
    trial = deployment(rho_minus="incumbent", margin=0.5).stage(BOLD)
    for _ in range(60):
        trial.record(trial.assign(), 1.5)
    while (assignment := trial.assign()).arm == "candidate":
        trial.record(assignment, 1.5)
    assert trial.share == 0.5
    trial.record(assignment, 500)
    assert trial.share < 0.02


@pytest.mark.parametrize("spec", [MEASURED, AT_WORST_MINUS_1], ids=["measured", "worst return"])
def test_the_watch_counts_a_loss_in_full(spec):
    returns = [1.5, 1.5, -200] * 20
    statistic = np.zeros(len(detector.STAKES))
    expected = 0
    while statistic.mean() < 100_000 / 0.05:
        factor = 1 + detector.STAKES * (0.8 - returns[expected]) / (2.2 - 0.8)
        statistic = (statistic + 1) * factor
        expected += 1

    watch = deployment(spec=spec).watch()
    errors = 0
    for value in returns[:expected]:
        assert watch.status == "ok"
        try:
            watch.record(watch.start(), value)
        except ValueError:
            errors += 1
    assert watch.status == "alarm"
    assert errors == (0 if spec is MEASURED else expected // 3)


def test_the_next_watch_takes_a_lost_episode_for_the_worst_loss_seen():
    def losses_to_the_alarm(live):
        watch = live.watch(patience=1)
        watch.record(watch.start(), 1.5)
        return next(n for n in range(100) if watch.start() and watch.status == "alarm")

    warned = deployment()
    earlier = warned.watch(0.5)
    earlier.record(earlier.start(), -200)
    assert losses_to_the_alarm(warned) <= 5
    assert losses_to_the_alarm(deployment()) > 20


def test_a_return_below_the_worst_is_an_error_that_withdraws_the_candidate():
    trial = deployment(spec=AT_WORST_MINUS_1).stage(BOLD)
    with pytest.raises(ValueError, match=r"below worst_return=-1.*withdrawn"):
        trial.record(next_of_the_candidate(trial), -200)
    assert trial.status == "withdrawn"
    assert trial.returns["candidate"] == [pytest.approx(-200)]

    trial = deployment(Script(-200), rho_minus=0, spec=AT_WORST_MINUS_1).stage(BOLD)
    with pytest.raises(ValueError, match="below worst_return"):
        trial.run(100)
    assert trial.status == "withdrawn"

    live = deployment(Script(*PILOT, -200), spec=AT_WORST_MINUS_1)
    with pytest.raises(ValueError, match="below worst_return"):
        live.propose(BOLD, 320, run_candidate=True)


def test_no_later_test_rests_on_a_worst_return_that_a_report_has_broken():
    live = deployment(Script(*PILOT), spec=AT_WORST_MINUS_1)
    trial = live.stage(BOLD)
    watch = live.watch()
    with pytest.raises(ValueError, match="below worst_return"):
        watch.record(watch.start(), -200)
    trial.cancel()
    with pytest.raises(ValueError, match="-200 is below worst_return"):
        live.stage(BOLD)
    with pytest.raises(ValueError, match="-200 is below worst_return"):
        live.propose(BOLD, 50, run_candidate=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("huge", [-1e300, -1.7e308, [-1e308, -1e308]])
def test_a_huge_loss_is_a_clear_error_that_does_not_spoil_the_record(huge):
    live = deployment(spec=srl.ReturnSpec(2, seen=(0, 0.5)), rho_minus=0.1)
    trial = live.stage(BOLD)
    watch = live.watch()
    for ticket in (next_of_the_candidate(trial).id, watch.start()):
        with pytest.raises(ValueError, match=r"e\+30\d|-inf"):
            live.record(ticket, huge)
    trial.cancel()
    assert trial.status == "withdrawn"
    assert not np.isnan([trial.decision.bound.lower, trial.decision.bound.estimate]).any()
    assert live.stage(BOLD).status == "running"


@pytest.mark.filterwarnings("error")
def test_a_huge_loss_under_a_declared_clip_is_just_clipped():
    live = deployment(spec=srl.ReturnSpec(1, return_range=(0, 1e-9), clip=True), rho_minus=5e-10)
    trial = live.stage(BOLD, max_episodes=3)
    watch = live.watch()
    while trial.status == "running":
        trial.record(next_of_the_candidate(trial), -1e300)
        watch.record(watch.start(), -1e300)
    assert trial.decision.bound.estimate == 0
    assert trial.decision.bound.clipping.below == 3


def test_a_huge_loss_in_a_comparison_is_a_clear_error():
    live = deployment(Script(*PILOT, -1e300))
    with pytest.raises(ValueError, match=r"-1e\+300"):
        live.propose(BOLD, 320, run_candidate=True)
    assert live.gate.widened(MEASURED) == MEASURED


def test_a_candidate_with_no_tail_passes_on_a_range_that_was_really_measured():
    live = srl.SafeDeployment(STEADY, gamble(), spec="auto", seed=0)
    decision = live.propose(BOLD, 400, run_candidate=True)
    assert decision.passed
    assert decision.conditional


@pytest.mark.parametrize("scenario", faults_live.SCENARIOS)
def test_the_first_trial_of_each_audited_scenario_is_right(scenario):
    _, errors = faults_live.errors(scenario, range(1))
    assert errors == 0
