"""A record on a real PostgreSQL server: gates, trials, the watch, copies, outages and passwords."""

import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import safe_rl as srl
from experiments.postgres import PASSWORD

GRID = "SafeRL/SimpleGridworld-v0"
COIN = srl.ReturnSpec(1, (0, 1))
EVEN = srl.TabularPolicy.from_probs([[0.5, 0.5]])
GOOD = srl.TabularPolicy.from_probs([[0.1, 0.9]])
BETTER = srl.TabularPolicy.from_probs([[0.05, 0.45, 0.05, 0.45]] * 16)


def logging_deployment(place):
    return srl.Daedalus(EVEN, None, 0.4, spec=COIN, seed=0).deploy(place, wait=3600)


def test_racing_gates_test_a_log_once(postgres):
    url = postgres.new_url()
    data = srl.collect(GRID, srl.baseline_policy(GRID), 300, seed=0)

    def attempt(_):
        try:
            return srl.SafetyGate("incumbent", record=url).test(BETTER, data).passed
        except ValueError as error:
            return "already tested" in str(error) and "refused"

    with ThreadPoolExecutor(4) as pool:
        assert sorted(map(str, pool.map(attempt, range(4)))) == ["True", *["refused"] * 3]
    assert srl.load_policy(url).fingerprint == BETTER.fingerprint


def test_a_trial_with_a_constraint_and_a_watch_run_from_two_processes(postgres):
    url = postgres.new_url()
    limit = srl.Constraint("cost", at_most=0.5, limits=(0, 1))
    live = srl.SafeDeployment(EVEN, rho_minus=0.3, spec=COIN, constraints=[limit], path=url)
    other = srl.SafeDeployment.load(live.path)
    trial = live.stage(GOOD)
    while other.record(trial.assign().id, 1, signals={"cost": 0}) == "running":
        pass
    assert other.policy.fingerprint == GOOD.fingerprint
    watch = live.watch(rollback=True)
    while other.record(watch.start(), 0, signals={"cost": 0}) == "ok":
        pass
    assert live.policy.fingerprint == EVEN.fingerprint
    with pytest.raises(ValueError, match="cannot take this value"):
        live.record("a\0b", 1)
    with pytest.raises(ValueError, match=r"exists.*SafeDeployment\.load"):
        srl.SafeDeployment(EVEN, path=url)


def test_the_commands_take_a_url_and_write_no_password(postgres, cli, tmp_path):
    url = postgres.new_url()
    srl.baseline_policy(GRID).save("old.zip")
    BETTER.save("new.zip")
    flags = ("--candidate", "new.zip", "--env", GRID, "--episodes", 300, "--seed", 0)
    outputs = [
        cli("deploy", "--incumbent", "old.zip", *flags, "--record", url),
        cli("rollback", url),
        cli("deploy", "--incumbent", url, *flags, "--record", url, "--report", "deploy.html"),
        cli("status", url, "--json", "--report", "status.html"),
        cli(
            *("collect", "--env", GRID, "--policy", url),
            *("--episodes", 99, "--seed", 0, "-o", "log.zip"),
        ),
        cli(
            *("evaluate", "log.zip", "--policy", url, "--rho-minus", -9),
            *("--record", postgres.new_url(), "--report", "evaluate.html"),
        ),
    ]
    assert [code for code, _, _ in outputs] == [0] * 6
    outputs += [cli("status", url, url), cli("collect", "--env", GRID, "-o", url)]
    assert PASSWORD not in str(outputs)
    for file in tmp_path.rglob("*"):
        assert PASSWORD not in str(file)
        assert PASSWORD.encode() not in file.read_bytes()


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://tester:wrong-secret@127.0.0.1:{port}/postgres",
        "postgresql://tester@127.0.0.1:{port}/postgres?password=wrong-secret",
        "postgresql://tester:wrong-secret%zz@127.0.0.1:{port}/postgres",
        "postgresql://tester:wrong@secret@127.0.0.1:{port}/postgres",
        "postgresql://tester:wrong/secret@127.0.0.1:{port}/postgres",
        " postgresql://tester:secret@127.0.0.1:{port}/postgres",
        "postgresql://tester:a  secret@127.0.0.1:{port}/postgres",
        "postgresql://tester@127.0.0.1:{port}/postgres?password=a&secret",
        "postgresql://tester@127.0.0.1:{port}/postgres?password=a&secret=b",
        "postgresql+psycopg://tester:secret@127.0.0.1:{port}/postgres",
        "postgresql://tester:secret@127.0.0.1:{port}/postgres?schema=a;b",
    ],
)
def test_no_error_shows_the_password(postgres, url, cli, tmp_path):
    url = url.format(port=postgres.port)
    with pytest.raises((OSError, ValueError)) as caught:
        srl.SafeDeployment.load(url)
    assert "secret" not in "".join(traceback.format_exception(caught.value))
    code, out, err = cli("status", url)
    assert code == 2
    assert "secret" not in out + err
    with pytest.raises(ValueError, match="name a file here"):
        EVEN.save(url)
    assert not list(tmp_path.iterdir())


def test_a_record_goes_to_the_server_and_back_whole(postgres, cli):
    live = logging_deployment("live.db")
    rng = np.random.default_rng(0)
    for episode in range(299):
        live.reward(episode, live.act(0, episode=episode, rng=rng).action, done=True)
    live.learn()
    live.act(0, episode="open")
    ticket = live.stage(EVEN).assign().id
    url = postgres.new_url()
    assert cli("copy", "live.db", url)[0] == cli("copy", url, "back.db")[0] == 0
    assert cli("copy", "live.db", url)[0] == 2
    before = live.status()
    found = []
    for place in ("live.db", url, "back.db"):
        copy = srl.SafeDeployment.load(place)
        assert copy.status() == before
        copy.record(ticket, 1)
        copy.trial.cancel()
        copy.reward("open", 1, done=True)
        copy.act(0, episode="next")
        found.append([each.to_dict() for each in copy.learn()])
    assert len(found[0]) == 1
    assert found[0] == found[1] == found[2]


def test_an_outage_stops_logging_but_not_serving_and_loses_nothing(postgres):
    live = logging_deployment(postgres.new_url())
    live.act(0, episode="before")
    postgres.crash()
    try:
        with pytest.raises(OSError, match="cannot use the record"):
            live.act(0, episode="during")
        with pytest.raises(OSError, match="cannot use the record"):
            live.reward("before", 1, done=True)
        with pytest.warns(UserWarning, match="going on from the last state"):
            assert live.act(0).log_prob == np.log(0.5)
    finally:
        postgres.start()
    assert live.reward("before", 1, done=True) == "settled"
    assert live.episodes().returns.tolist() == [1]


def test_an_episode_whose_commit_is_slow_is_not_skipped(postgres):
    live = logging_deployment(postgres.new_url())
    events = live._live.traffic.events
    live.act(0, episode="model")
    slow = events.latest("model")._replace(episode="slow")
    live.reward("model", 1, done=True)
    connections = live.store.record.database._connections
    with ThreadPoolExecutor(1) as pool, connections.lent() as connection:
        with connection.transaction():
            marks = ", ".join(["%s"] * (len(slow) - 1))
            connection.execute(f"INSERT INTO events VALUES (DEFAULT, {marks})", slow[1:])
            live.act(0, episode="quick")
            live.reward("quick", 1, done=True)
            reading = pool.submit(live.episodes)
            with pytest.raises(TimeoutError):
                reading.result(timeout=0.3)
        assert len(reading.result()) == 1
