import gc
import os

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
