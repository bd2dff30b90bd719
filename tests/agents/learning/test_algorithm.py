"""One step of Algorithm 5.7, on episodes that were collected elsewhere."""

import pytest

import safe_rl as srl
from helpers import SIMPLE, baseline_log
from safe_rl import search
from safe_rl.agents.learning import holdout
from safe_rl.agents.learning.algorithm import Algorithm
from safe_rl.agents.learning.lineage import Tenure
from safe_rl.agents.learning.progress import Progress
from safe_rl.agents.learning.settings import AgentSettings

BASELINE = srl.baseline_policy(SIMPLE)
EPISODES = baseline_log(400)
START = Progress(lineage=(Tenure(BASELINE),), spec=EPISODES.spec, size=len(EPISODES))
SETTINGS = AgentSettings(
    seed=0,
    episodes_per_iteration=len(EPISODES),
    search="gradient",
    train_fraction=0.25,
    keep_test_set=False,
    max_train_steps=100_000,
    n_envs=None,
)
EASY_FLOOR = -9.12
HARD_FLOOR = -6.1


def step(rho_minus, rule):
    algorithm = Algorithm(SETTINGS, srl.SafetyGate(rho_minus), search.named("gradient"), rule)
    return algorithm.step(START, EPISODES)


def test_a_step_needs_no_env_and_leaves_its_input_as_it_was():
    progress, decision = step(EASY_FLOOR, holdout.TEST_ONCE)
    assert decision.passed
    assert progress.policy is decision.policy
    assert START.policy is BASELINE
    assert START.train is None
    assert step(EASY_FLOOR, holdout.TEST_ONCE)[1].to_dict() == decision.to_dict()


@pytest.mark.parametrize(
    ("rule", "rho_minus", "tested", "deployed", "kept"),
    [
        (holdout.TEST_ONCE, EASY_FLOOR, True, True, 0),
        (holdout.TEST_ONCE, HARD_FLOOR, False, False, 300),
        (holdout.KEEP_UNTIL_A_PASS, EASY_FLOOR, True, True, 0),
        (holdout.KEEP_UNTIL_A_PASS, HARD_FLOOR, True, False, 300),
        (holdout.KEEP_ALWAYS, EASY_FLOOR, True, True, 300),
        (holdout.KEEP_ALWAYS, HARD_FLOOR, True, False, 300),
    ],
)
def test_the_holdout_rule_says_what_stays_in_the_test_set(rule, rho_minus, tested, deployed, kept):
    progress, decision = step(rho_minus, rule)
    assert (decision.tested, decision.deployed) == (tested, deployed)
    assert len(progress.test or ()) == kept
    assert len(progress.train) == len(EPISODES) - kept
