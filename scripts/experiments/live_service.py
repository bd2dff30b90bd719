"""The example in examples/offers, run as its guide says: two workers, a client and a timer."""

import contextlib
import os
import runpy
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import safe_rl as srl
from experiments.trials import Study
from safe_rl.envs import offers

EXAMPLE = Path(__file__).parents[2] / "examples" / "offers"
CUSTOM_OBJECTS = runpy.run_path(str(EXAMPLE / "rule.py"))["CUSTOM_OBJECTS"]
_TIMER = 5  # seconds between calls of `safe-rl learn`


def python(*arguments: object) -> list[str]:
    """Return the command that runs this interpreter."""
    return [sys.executable, *map(str, arguments)]


@contextlib.contextmanager
def serving(record: str) -> Iterator[str]:
    """Create the record, start the service on loopback, and yield its URL."""
    subprocess.run(python("start.py", record), cwd=EXAMPLE, check=True)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        descriptor = listener.fileno()
        options = ("--workers", 2, "--log-level", "warning", "--bind", f"fd://{descriptor}")
        server = subprocess.Popen(
            python("-m", "gunicorn", *options, "service:app"),
            cwd=EXAMPLE,
            env=os.environ | {"RECORD": record},
            pass_fds=[descriptor],
        )
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.terminate()
            server.wait()


def learn(record: str) -> str:
    """Run `safe-rl learn`, and return what it prints."""
    command = python("-m", "safe_rl", "learn", record, "--custom-objects", "rule:CUSTOM_OBJECTS")
    return subprocess.run(
        command, cwd=EXAMPLE, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def share_of_gain(policy: srl.Policy) -> float:
    """Return a policy's gain over the rule, as a share of the best policy's, on other customers."""
    rows = offers.customers(20_000, np.random.default_rng(10**6))
    chances = offers.chances(rows)

    def value(of: srl.Policy) -> float:
        log_probs = [of.log_prob(rows, [offer] * len(rows)) for offer in offers.OFFERS]
        return float((np.exp(log_probs).T * chances).sum(axis=1).mean())

    today = value(CUSTOM_OBJECTS["rule"])
    return (value(policy) - today) / (chances.max(axis=1).mean() - today)


def run(customers: int, seed: int) -> list[float]:
    """Return the share of the gain that the last policy has, the promotions and the alarms."""
    with tempfile.TemporaryDirectory() as folder:
        record = str(Path(folder, "offers.db"))
        with serving(record) as url:
            command = python("client.py", url, "--customers", customers, "--seed", seed)
            client = subprocess.Popen(command, cwd=EXAMPLE)
            while client.poll() is None:
                time.sleep(_TIMER)
                learn(record)
        if client.returncode:
            raise RuntimeError("the client failed")
        live = srl.SafeDeployment.load(record, custom_objects=CUSTOM_OBJECTS)
        promotions = sum(bool(event.decision) for event in live.history)
        alarms = sum(event.action == "alarm" for event in live.history)
        return [share_of_gain(live.policy), promotions, alarms]


def offers_example(study: Study) -> bool:
    """What the service has learnt by the time that its last customer has been served."""
    customers = study.size(6000, 30_000)
    [[share, promotions, alarms]] = study.map(run, [(customers, 0)], "offers")
    row = [f"{customers:,}", promotions, alarms, f"{share:.0%}", study.quick or share >= 0.8]
    return study.table(
        "offers", ["Customers", "Promotions", "Alarms", "Of the possible gain"], [row]
    )
