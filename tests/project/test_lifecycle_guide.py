"""The guide, against its service on two real worker processes."""

import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import requests

import safe_rl as srl
from helpers import ROOT


def test_the_guide_goes_as_it_says(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    page = (ROOT / "docs" / "lifecycle.md").read_text("utf-8")
    names, printed, server = {}, [], None
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        try:
            for language, code in re.findall(r"```(\w+)\n(.*?)```", page, re.S):
                if language == "python":
                    exec(code, names)
                elif language == "console":
                    command = code.replace("127.0.0.1:8000", f"fd://{listener.fileno()}").split()
                    server = subprocess.Popen(command, pass_fds=[listener.fileno()])
                elif language == "sh":
                    script = code.replace("127.0.0.1:8000", address)
                    printed.append(subprocess.check_output(["bash", "-ec", script], text=True))
            episode = requests.post(f"http://{address}/start", timeout=60).json()
            report = {"json": {"episode": episode, "return": 9}, "timeout": 60}
            replies = [requests.post(f"http://{address}/finish", **report) for _ in range(2)]
        finally:
            if server:
                server.terminate()
                server.wait()
    compared, staged, watched = printed
    assert "Certified" in compared
    assert re.search(rf"Running: +{srl.load_policy('certified.zip').fingerprint}", staged)
    assert "ALARM, rolled back" in watched
    assert [event.action for event in names["live"].history] == [
        "stage",
        "watch",
        "alarm",
        "rollback",
    ]
    assert episode["policy"] == names["old"].fingerprint
    assert [reply.status_code for reply in replies] == [200, 400]
