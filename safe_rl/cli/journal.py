"""What `safe-rl train` writes as it goes, so that a run can be killed at any moment.

Each iteration's decision and policy are written at once, which is cheap. The checkpoint holds the
whole agent, so it is written only as often as its cost allows. A run that is resumed from an
earlier checkpoint comes to the same decisions again, since they follow from its seed. If it does
not, as when the env has noise of its own, the first ones are set aside and their δ stays spent.
"""

import dataclasses
import json
import os
import time
import warnings
from pathlib import Path
from typing import Any

from safe_rl.agents.learning.daedalus import Daedalus
from safe_rl.agents.learning.progress import Iteration
from safe_rl.cli.runs import RunFolder
from safe_rl.gate.check import NOT_TESTED
from safe_rl.storage import archive

Line = dict[str, Any]

# Training goes on for this many times as long as the last checkpoint took, so that checkpoints
# take a tenth of the time at most.
_WORK_PER_SAVE = 9


class Journal:
    """Keeps a run's folder in step with its agent."""

    def __init__(self, folder: RunFolder, agent: Daedalus) -> None:
        self._folder = folder
        self._agent = agent
        self._decisions = folder.path / "decisions.jsonl"
        self._lines = _read_lines(self._decisions)
        self._checked = 0  # how many of the lines are known to be the agent's own
        self._save_after = 0.0
        self._saved_tests = agent.gate.tests
        self._saved_low = agent.spec.low

    def catch_up(self) -> None:
        """Mend what a kill has cut short."""
        self._rewrite_decisions()
        self._write_iterations()

    def record(self) -> None:
        """Write the iteration that has just ended."""
        if self._cannot_wait() or time.monotonic() >= self._save_after:
            self.save_checkpoint()
        self._write_iterations()

    def save_checkpoint(self) -> None:
        """Write the whole agent."""
        began = time.monotonic()
        self._agent.save(self._folder.checkpoint)
        ended = time.monotonic()
        self._save_after = ended + _WORK_PER_SAVE * (ended - began)
        self._saved_tests = self._agent.gate.tests
        self._saved_low = self._agent.spec.low

    def certify(self, episodes: int) -> str:
        """The certificate of the final policy, in words. A run gets one, however often resumed."""
        agent = self._agent
        file = self._folder.path / "certificate.json"
        subject = {"policy": agent.policy.fingerprint, "training_episodes": agent.num_episodes}
        if file.exists():
            kept = json.loads(file.read_text(encoding="utf-8"))
            if subject.items() <= kept.items():
                return kept["text"]
        bound = agent.certify(episodes=episodes)
        content = subject | {"text": str(bound), "bound": dataclasses.asdict(bound)}
        archive.write_text(file, json.dumps(content, indent=2) + "\n")
        self.save_checkpoint()
        return str(bound)

    def _cannot_wait(self) -> bool:
        """Whether the agent knows something that a run which goes another way would never learn."""
        agent = self._agent
        has_seen_a_loss = agent.spec.low < self._saved_low or agent.history[-1].went_back
        # Under this budget each test has a δ of its own, which no second test may use.
        has_used_a_share = agent.gate.budget == "run" and agent.gate.tests > self._saved_tests
        return has_seen_a_loss or has_used_a_share

    def _write_iterations(self) -> None:
        history = self._agent.history
        for number, record in enumerate(history[self._checked :], start=self._checked + 1):
            line = _line(number, record)
            if number <= len(self._lines) and _essence(self._lines[number - 1]) != _essence(line):
                self._set_aside_from(number)
            file = self._policy_file(number)
            is_new = number > len(self._lines)
            if record.policy is not None and (is_new or not file.exists()):
                record.policy.save(file)
            if is_new:
                self._lines.append(line)
                _append(self._decisions, [line])
        self._checked = len(history)

    def _set_aside_from(self, number: int) -> None:
        """Keep the decisions of a run that went another way, and count the δ of their tests."""
        lost = self._lines[number - 1 :]
        _append(self._folder.path / "superseded.jsonl", lost)
        for line in lost:
            file = self._policy_file(line["iteration"])
            if file.exists():
                file.replace(file.with_name(f"superseded_{line['policy']}.zip"))
            if line["decision"]["reason"] != NOT_TESTED:
                self._agent.gate.spend()
        self.save_checkpoint()
        del self._lines[number - 1 :]
        self._rewrite_decisions()
        warnings.warn(
            f"from iteration {number} on, this run differs from the one that was interrupted. "
            "Those decisions are kept in superseded.jsonl, and their δ counts as spent",
            stacklevel=1,
        )

    def _policy_file(self, number: int) -> Path:
        return self._folder.path / "policies" / f"iteration_{number}.zip"

    def _rewrite_decisions(self) -> None:
        archive.write_text(self._decisions, _as_text(self._lines))


def _line(number: int, record: Iteration) -> Line:
    return {"iteration": number} | record.to_dict()


def _essence(line: Line) -> list[Any]:
    """What tells one iteration from another, in the lines of any release."""
    decision = line["decision"]
    return [line["timesteps"], line["mean_return"], line["policy"], decision["passed"]]


def _read_lines(file: Path) -> list[Line]:
    """The lines of a journal, up to any that a kill has cut short."""
    lines = []
    for text in file.read_bytes().splitlines() if file.exists() else ():
        try:
            lines.append(json.loads(text))
        except ValueError:
            break
    return lines


def _append(file: Path, lines: list[Line]) -> None:
    with file.open("a", encoding="utf-8") as opened:
        opened.write(_as_text(lines))
        opened.flush()
        os.fsync(opened.fileno())


def _as_text(lines: list[Line]) -> str:
    return "".join(json.dumps(line) + "\n" for line in lines)
