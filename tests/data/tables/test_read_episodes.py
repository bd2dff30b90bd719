import io

import numpy as np
import pandas as pd
import pytest

import safe_rl as srl
from helpers import GRID, MARKETING, SIMPLE, baseline_log
from safe_rl.envs import gridworld_policy
from safe_rl.envs.gridworld import towards_goal

DATA, CANDIDATE = baseline_log(80), towards_goal(0.8)
FRAME = DATA.to_frame()
CSV = FRAME.to_csv(index=False)
EXPECTED = srl.hcope(CANDIDATE, DATA).lower


def bound(source, **options):
    return srl.hcope(CANDIDATE, srl.read_episodes(source, spec=DATA.spec, **options)).lower


def saved(tmp_path, text, encoding="utf-8"):
    (tmp_path / "log.csv").write_bytes(text.encode(encoding))
    return tmp_path / "log.csv"


@pytest.mark.parametrize("env", [GRID, MARKETING, "Pendulum-v1"])
@pytest.mark.parametrize("name", ["log.csv", "log.parquet", "log.zip"])
def test_collected_logs_read_back_as_the_same_episodes(env, name, cli, tmp_path):
    n = 300 if env == GRID else 10
    assert cli("collect", "--env", env, "--episodes", n, "--seed", 0, "-o", tmp_path / name)[0] == 0
    original, policy = baseline_log(n, env=env), srl.baseline_policy(env)
    data = srl.read_episodes(tmp_path / name, spec=original.spec)
    candidate = (
        gridworld_policy(2) if env == GRID else policy.moved(np.full(policy.n_parameters, 1e-3))
    )
    assert srl.hcope(candidate, data).lower == pytest.approx(srl.hcope(candidate, original).lower)
    with pytest.raises(ValueError, match="repeated"):
        data + original
    assert cli("collect", "--env", env, "-o", tmp_path / name)[0] == 2


HEADER, BODY = CSV.split("\n", 1)
SPREADSHEET = FRAME.to_csv(index=False, sep=";", decimal=",")


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("\ufeff" + CSV, {}),
        (CSV.replace("\n", "\r\n"), {}),
        (HEADER.title().replace(",", " , ") + "\n" + BODY.upper(), {}),
        ("\n" + CSV.replace("\n", "\n\n" + "," * HEADER.count(",") + "\n"), {}),
        (CSV.replace("\n", ",,\n"), {}),
        (SPREADSHEET, {"sep": ";", "decimal": ","}),
        ("Export of May\n" + CSV, {"skip_rows": 1}),
    ],
    ids=["BOM", "CRLF", "case", "blank rows", "blank columns", "semicolons", "title"],
)
def test_files_as_people_save_them(text, options, tmp_path):
    assert bound(saved(tmp_path, text), **options) == pytest.approx(EXPECTED)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (SPREADSHEET, {}, "decimal commas"),
        (SPREADSHEET, {"sep": ";"}, "row 2, column .*decimal commas"),
        ("Export of May\n" + CSV.replace("reward", "prize"), {}, "no column 'reward'"),
        (CSV.replace("step", "Reward"), {}, "two columns named 'reward'"),
        (CSV, {"columns": {"reward": "click"}}, "no column 'click'"),
        (CSV, {"columns": {"prize": "click"}}, "unknown role"),
        (CSV, {"max_rows": 100}, "past the limit"),
        (HEADER, {}, "no rows"),
        ("", {}, "cannot read"),
    ],
    ids=range(9),
)
def test_files_that_cannot_be_read_say_why(text, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        bound(saved(tmp_path, text), **options)


def test_another_encoding_and_a_damaged_parquet_file(tmp_path):
    with pytest.raises(ValueError, match="encoding"):
        bound(saved(tmp_path, CSV, "utf-16"))
    assert bound(tmp_path / "log.csv", encoding="utf-16") == pytest.approx(EXPECTED)
    (tmp_path / "log.parquet").write_bytes(FRAME.to_parquet()[:-20])
    with pytest.raises(ValueError, match="damaged"):
        bound(tmp_path / "log.parquet")


def test_own_names_text_ids_labels_logarithms_and_shuffled_rows():
    labels = ["up", "down", "left", "right"]
    frame = pd.DataFrame(
        {
            "Visitor": "v" + FRAME.episode.astype(str),
            "t": FRAME.step + 1,
            "cell": FRAME.obs,
            "move": np.array(labels)[FRAME.action],
            "reward": FRAME.reward,
            "logp": DATA.log_probs,
            "new": CANDIDATE.probs[FRAME.obs, FRAME.action],
        }
    ).sample(frac=1, random_state=0)
    columns = {
        "episode": "visitor",
        "step": "t",
        "obs": "cell",
        "action": "move",
        "action_log_prob": "logp",
    }
    assert bound(frame, columns=columns, action_labels=labels) == pytest.approx(EXPECTED)
    unlabelled = srl.read_episodes(frame, spec=DATA.spec, columns=columns)
    assert srl.hcope("new", unlabelled).lower == pytest.approx(EXPECTED)
    with pytest.raises(ValueError, match="map labels"):
        srl.hcope(CANDIDATE, unlabelled)
    with pytest.raises(ValueError, match="column 'move': 'right' is not among"):
        bound(frame, columns=columns, action_labels=labels[:3])


def test_a_bandit_log_needs_no_episode_column():
    frame = pd.DataFrame({"reward": [1] * 30 + [0] * 70, "action_prob": 0.5, "new": 0.5})
    data = srl.read_episodes(frame, spec=srl.ReturnSpec(1, (0, 1)))
    assert srl.hcope("new", data).lower == pytest.approx(0.2249, abs=1e-4)  # Clopper–Pearson
    with pytest.raises(ValueError, match="no episode column"):
        srl.read_episodes(frame, spec=srl.ReturnSpec(5, (0, 1)))


def test_the_steps_of_episodes_without_their_ids_are_not_a_bandit_log():
    frame = pd.DataFrame({"step": [0, 1] * 5, "done": [0, 1] * 5, "reward": 1, "action_prob": 0.5})
    spec = srl.ReturnSpec(1, (0, 1))
    with pytest.raises(ValueError, match=r"column 'done'.*not independent"):
        srl.read_episodes(frame, spec=spec)
    for bandit in (frame.assign(done=1), frame.assign(step=0), frame.assign(done=0)):
        assert len(srl.read_episodes(bandit, spec=spec)) == 10


def test_a_candidate_with_every_actions_column_can_be_stopped():
    data, policy = srl.collect(GRID, gridworld_policy(2), 1500, seed=0), gridworld_policy(3)
    frame = data.to_frame().assign(new=policy.probs[data.observations, data.actions])
    frame[[f"new_{a}" for a in range(4)]] = policy.probs[data.observations]
    found = srl.hcope("new", srl.read_episodes(frame, spec=data.spec))
    assert found.estimator.startswith(("stopped", "budgeted"))
    assert found.lower == pytest.approx(srl.hcope(policy, data).lower)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("action_prob", "0", "is 0"),
        ("action_prob", "-1.1", "log-prob"),
        ("reward", "n/a", "not a number"),
        ("episode", "", "missing"),
        ("done", "maybe", "neither"),
        ("step", "4", "gap"),
        ("new", "1.5", "above 1"),
    ],
)
def test_errors_name_the_row_as_a_spreadsheet_numbers_it(column, value, message, tmp_path):
    frame = pd.read_csv(io.StringIO(CSV), dtype=str).assign(new="0.1")
    frame.loc[3, column] = value
    with pytest.raises(ValueError, match=f"row 5, column '{column}'.*{message}"):
        srl.hcope(
            "new", srl.read_episodes(saved(tmp_path, frame.to_csv(index=False)), spec=DATA.spec)
        )


def test_an_episode_truncated_early_is_unfinished():
    frame = FRAME.iloc[:-3].copy()
    frame["truncated"] = frame.index == frame.index[-1]
    frame["done"] |= frame["truncated"]
    for table in (frame, frame.drop(columns="done")):
        with pytest.raises(ValueError, match="unfinished"):
            bound(table)


def test_improve_can_start_from_the_log_alone():
    data = srl.read_episodes(baseline_log(1000).to_frame(), spec=DATA.spec, behavior="v1")
    decision = srl.improve("TabularPolicy", data, "incumbent")
    table = np.vstack([decision.policy.probs, [0.25] * 4])  # no log shows the goal state
    assert srl.envs.exact_value(SIMPLE, srl.TabularPolicy.from_probs(table)) > -8.5


def test_betting_does_not_trust_a_logs_order():
    lengths = np.sort(np.random.default_rng(0).integers(1, 21, 300))  # written as they finish
    frame = pd.DataFrame({"episode": np.repeat(np.arange(300), lengths), "reward": -1})
    frame[["action_prob", "same"]] = 1.0
    logs = (
        srl.read_episodes(frame, spec=srl.ReturnSpec(20, (-1, 0)), in_start_order=o)
        for o in (False, True)
    )
    shuffled, misdeclared = (srl.hcope("same", data, bound="betting") for data in logs)
    assert shuffled.lower < -10.5 < misdeclared.lower
    assert "shuffled" in shuffled.notes[-1]


def test_other_options_read_the_same_episodes():
    frame = FRAME.assign(action=np.array(list("udlr"))[FRAME.action]).filter(regex=r"\D$")
    first = srl.read_episodes(frame, spec=DATA.spec)
    for options in (
        {"prob_decimals": 6},
        {"action_labels": "udlr"},
        {"spec": srl.ReturnSpec(7, (-1, 0))},
    ):
        assert (
            srl.read_episodes(frame, **{"spec": DATA.spec} | options).fingerprint
            == first.fingerprint
        )


def test_a_sliced_bandit_frame_keeps_its_identities():
    frame = pd.DataFrame({"reward": np.arange(50) % 2, "action_prob": 0.5})
    whole, part = (srl.read_episodes(f, spec=srl.ReturnSpec(1, (0, 1))) for f in (frame, frame[1:]))
    with pytest.raises(ValueError, match="repeated"):
        whole + part
    with pytest.raises(ValueError, match="read_episodes"):
        srl.hcope("new", frame)


def test_a_rounded_candidate_is_warned_of_or_allowed_for():
    frame = pd.DataFrame(
        {"obs": 0, "action": [0] * 9, "reward": 1, "action_prob": 0.25, "new": 0.13}
    )
    spec, uniform = srl.ReturnSpec(1, (0, 1)), srl.TabularPolicy.from_probs([[0.25] * 4])
    with pytest.warns(UserWarning, match="'new' looks rounded"):
        srl.hcope("new", srl.read_episodes(frame, spec=spec))
    data = srl.read_episodes(frame, spec=spec, prob_decimals=2, behavior=uniform)
    assert srl.hcope("new", data).mean_weight == pytest.approx(0.125 / 0.25)
