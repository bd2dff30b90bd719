"""The tables of probabilities that follow from one column, and those that must not be guessed."""

import numpy as np
import pandas as pd
import pytest

import safe_rl as srl
from safe_rl.data import implied
from safe_rl.estimators.trace import trace

SPEC = srl.ReturnSpec(1, (0, 1))
ROWS = 3000


def logged(table, seed=0):
    """A log in which state s draws its actions by row s of the table."""
    rng = np.random.default_rng(seed)
    table = np.array(table)
    state = rng.integers(len(table), size=ROWS)
    action = (rng.random((ROWS, 1)) > table[state].cumsum(axis=1)[:, :-1]).sum(axis=1)
    frame = pd.DataFrame({"episode": np.arange(ROWS), "obs": state, "action": action})
    frame["action_prob"] = table[state, action]
    frame["reward"] = 1 * (rng.random(ROWS) < 0.9 + 0.03 * action)
    return frame, table[state]


def read(source, **options):
    return srl.read_episodes(source, spec=SPEC, **options)


def leaning(actions):
    return srl.TabularPolicy.from_probs([[0.1] * (actions - 1) + [1.1 - 0.1 * actions]] * 2)


@pytest.mark.parametrize(
    "table", [[[0.5, 0.5], [0.2, 0.8]], [[0.25, 0.25, 0.5]] * 2, [[0.5, 0, 0.5]] * 2]
)
def test_an_implied_table_gives_the_bound_of_one_that_is_spelt_out(table):
    frame, chances = logged(table)
    policy = leaning(chances.shape[1])
    scored = trace(policy, read(frame))
    assert np.exp(scored.data.all_log_probs) == pytest.approx(chances)
    spelt_out = frame.join(pd.DataFrame(chances).add_prefix("action_prob_"))
    expected = srl.hcope(policy, read(spelt_out))
    assert srl.hcope(policy, read(frame)).lower == pytest.approx(expected.lower)


def test_two_probabilities_that_fall_short_of_one_imply_nothing():
    frame, _ = logged([[0.4, 0.4, 0.2]] * 2)
    data = read(frame[frame.action < 2], action_labels=[0, 1])
    assert trace(leaning(2), data).data.all_log_probs is None


def test_constant_probabilities_that_exceed_one_imply_nothing():
    """Each state has two actions of the three, and every logged probability is a half."""
    frame, _ = logged([[0.5, 0.5, 0], [0, 0.5, 0.5]])
    assert trace(leaning(3), read(frame)).data.all_log_probs is None


def test_a_refusal_says_when_a_declaration_would_help():
    frame, _ = logged([[0.5, 0.5]])
    frame["new"] = 1.0 * frame.action
    refusal = srl.SafetyGate("incumbent").test("new", read(frame, behavior="v1"))
    assert not refusal
    assert "action_labels=[0, 1]" in str(refusal)


def test_what_is_implied_is_settled_on_the_whole_log(tmp_path):
    """The last row alone shows that the probabilities vary."""
    frame, _ = logged([[0.25, 0.25, 0.5]] * 2)
    frame.loc[ROWS - 1, "action_prob"] = 0.125
    frame[:1500].to_csv(tmp_path / "a.csv", index=False)
    frame[1500:].to_csv(tmp_path / "b.csv", index=False)
    policy = leaning(3)
    shards = srl.Shards(tmp_path, spec=SPEC)
    shards.prepare_for(policy)
    assert trace(policy, read(tmp_path / "a.csv")).data.all_log_probs is not None
    joined = read(tmp_path / "a.csv") + read(tmp_path / "b.csv")
    for part in (read(frame)[:1500], joined[:1500], shards.first()):
        assert trace(policy, part).data.all_log_probs is None


def test_shards_and_saved_episodes_imply_what_the_table_does(tmp_path):
    frame, _ = logged([[0.25, 0.25, 0.5]] * 2)
    frame[frame.action < 2].to_csv(tmp_path / "a.csv", index=False)
    frame[frame.action == 2].to_csv(tmp_path / "b.csv", index=False)
    read(frame).save(tmp_path / "_saved.zip")
    expected = srl.hcope(leaning(3), read(frame))
    assert expected.estimator.startswith(("stopped", "budgeted"))
    for data in (srl.Shards(tmp_path, spec=SPEC), read(tmp_path / "_saved.zip")):
        assert srl.hcope(leaning(3), data).lower == pytest.approx(expected.lower)


def test_a_columns_table_is_implied_only_if_the_actions_are_declared():
    frame, _ = logged([[0.5, 0.5], [0.2, 0.8]])
    frame["new"] = np.where(frame.action == 1, 0.9, 0.1)
    named = frame.assign(action=np.array(["story", "discount"])[frame.action])
    expected = srl.hcope(leaning(2), read(frame)).lower
    declared = read(named, action_labels=["story", "discount"])
    for data in (declared, read(frame.assign(new_0=0.1, new_1=0.9))):
        assert srl.hcope("new", data).lower == pytest.approx(expected)
        assert implied.advice("new", data) is None
    assert not trace("new", read(named)).tables
    assert srl.hcope("new", read(named)).lower < expected - 0.005
    assert "action_labels=['discount', 'story']" in implied.advice("new", read(named))


@pytest.mark.parametrize("labels", [None, [0, 1, 2]])
def test_a_candidates_third_action_earns_it_nothing(labels):
    """It takes an action that was never logged half the time, so it may be worth only 0.46."""
    frame, _ = logged([[0.5, 0.5]] * 2)
    frame = frame.assign(new=0.25, action_prob_0=0.5, action_prob_1=0.5, action_prob_2=0.0)
    for columns in (frame.columns[:-3], frame.columns[:-1] if labels is None else frame.columns):
        assert srl.hcope("new", read(frame[columns], action_labels=labels)).lower < 0.46


def test_a_policy_with_labels_in_another_order():
    frame, chances = logged([[0.25, 0.25, 0.5]] * 2)
    frame["action"] = np.array(["b", "c", "a"])[frame.action]
    policy = srl.from_function(lambda rows: np.full((len(rows), 3), 1 / 3), labels=["c", "a", "b"])
    table = trace(policy, read(frame, features=["obs"])).data.all_log_probs
    assert np.exp(table) == pytest.approx(chances[:, [1, 2, 0]])


def test_rounded_probabilities_imply_nothing():
    frame, _ = logged([[0.5, 0.5]] * 2)
    data = read(frame.assign(new=0.5), action_labels=[0, 1], prob_decimals=1)
    assert not trace("new", data).tables
    assert trace(leaning(2), data).data.all_log_probs is None


def test_logs_that_number_a_candidates_columns_differently_are_not_joined():
    """Joining would renumber the second log's actions, and so swap its columns' meanings."""
    frame, _ = logged([[0.5, 0.5]])
    frame["action"] = np.array(["story", "discount"])[frame.action]
    early, late = frame[: ROWS // 2], frame[ROWS // 2 :]
    labels = ["story", "discount"]
    first = read(early.assign(new_0=0.1, new_1=0.9), action_labels=labels)
    alike = read(late.assign(new_0=0.1, new_1=0.9), action_labels=labels)
    swapped = read(late.assign(new_0=0.9, new_1=0.1), action_labels=labels[::-1])
    whole = read(frame.assign(new_0=0.1, new_1=0.9), action_labels=labels)

    assert srl.hcope("new", first + alike).lower == pytest.approx(srl.hcope("new", whole).lower)
    with pytest.raises(ValueError, match=r"new_0.*same action_labels"):
        first + swapped
    assert len(first + read(late, action_labels=labels[::-1])) == ROWS
