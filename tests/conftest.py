import gc
import os
import time

import pytest

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run in two processes
gc.set_threshold(50_000)  # with torch loaded, frequent collections are slow


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    """Keep whatever a test writes by a relative name out of the checkout."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys):
    """Run `safe-rl` in this process, and return its exit code, output and errors."""
    from safe_rl.cli import main

    def run(*arguments):
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def postgres():
    """A real PostgreSQL server. Without one its tests are skipped, unless CI asks for them."""
    from experiments import postgres

    if postgres.programs() is None and not os.environ.get("NEEDS_POSTGRES"):
        pytest.skip("PostgreSQL is not installed")
    with postgres.running() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def place(request, tmp_path):
    """Where to make a new record, on each database in turn."""
    if request.param == "sqlite":
        return str(tmp_path / "live.db")
    return request.getfixturevalue("postgres").new_url()


@pytest.fixture
def pass_the_wait(monkeypatch):
    """A function that moves the clock on by a day, past the wait of every live episode so far."""

    def move():
        before = time.time
        monkeypatch.setattr(time, "time", lambda: before() + 86_400)

    return move
