"""Writes a run's files while `safe-rl train` works, so that the run can be killed at any moment.

Each iteration's decision and policy are written at once, which is cheap. The checkpoint holds the
whole agent, and is written less often because it is slow to write. So after a kill, the file of
decisions may be ahead of the checkpoint.

The resumed run then repeats those iterations, and normally comes to the same decisions, since they
follow from its seed. If the env has noise that the seed does not control, the decisions may differ.
The earlier ones then move to `superseded.jsonl`, and the δ of their tests still counts as spent.
"""

import dataclasses
import json
import os
import time
import warnings
from pathlib import Path
from typing import Any

from safe_rl.agents.learning.daedalus import Daedalus
from safe_rl.cli.runs import Agent, RunFolder
from safe_rl.gate.check import NOT_TESTED
from safe_rl.storage import archive

Line = dict[str, Any]  # one iteration, as a line of decisions.jsonl

# Training goes on for this many times as long as the last checkpoint took, so that checkpoints
# take a tenth of the time at most.
_WORK_PER_SAVE = 9


class Journal:
    """A `Journal` writes an agent's decisions, policies and checkpoints to its run folder."""

    def __init__(self, folder: RunFolder, agent: Daedalus) -> None:
        self._folder = folder
        self._agent = agent
        self._decisions_file = folder.path / "decisions.jsonl"
        self._lines = _read_lines(self._decisions_file)
        self._checked = 0  # how many of the lines are known to match the agent's history
        self._next_checkpoint_time = 0.0  # when the next checkpoint is due, by `time.monotonic`
        # What the last checkpoint knows of the tests made and the lowest return
        self._saved_tests = agent.gate.tests
        self._saved_low = agent.spec.low

    def catch_up(self) -> None:
        """Drop a line that a kill cut short, and write any iterations that the folder lacks."""
        self._rewrite_decisions()
        self._write_iterations()

    def record(self) -> None:
        """Write the iteration that has just ended, and a checkpoint if one is due."""
        if self._must_checkpoint_now() or time.monotonic() >= self._next_checkpoint_time:
            self.save_checkpoint()
        self._write_iterations()

    def save_checkpoint(self) -> None:
        """Write the whole agent, and schedule the next checkpoint."""
        began = time.monotonic()
        self._agent.save(self._folder.checkpoint)
        ended = time.monotonic()
        self._next_checkpoint_time = ended + _WORK_PER_SAVE * (ended - began)
        self._saved_tests = self._agent.gate.tests
        self._saved_low = self._agent.spec.low

    def _must_checkpoint_now(self) -> bool:
        """Return whether the agent has learnt something that must survive a kill.

        A run that is resumed from an older checkpoint may go another way, and never learn it again.
        """
        agent = self._agent
        has_seen_a_loss = agent.spec.low < self._saved_low or agent.history[-1].went_back
        # Under this budget each test has a δ of its own, which no second test may use.
        has_used_a_share = agent.gate.budget == "run" and agent.gate.tests > self._saved_tests
        return has_seen_a_loss or has_used_a_share

    def _write_iterations(self) -> None:
        """Write the agent's new iterations, or check them against the lines written before."""
        history = self._agent.history
        for number, iteration in enumerate(history[self._checked :], start=self._checked + 1):
            line = {"iteration": number} | iteration.to_dict()
            was_written_before = number <= len(self._lines)
            if was_written_before and not _same_iteration(self._lines[number - 1], line):
                self._supersede_from(number)
            file = self._policy_file(number)
            is_new = number > len(self._lines)
            if iteration.policy is not None and (is_new or not file.exists()):
                iteration.policy.save(file)
            if is_new:
                self._lines.append(line)
                _append(self._decisions_file, [line])
        self._checked = len(history)

    def _supersede_from(self, number: int) -> None:
        """Move the lines from iteration `number` on to another file, and spend their tests' δ."""
        superseded = self._lines[number - 1 :]
        _append(self._folder.path / "superseded.jsonl", superseded)
        for line in superseded:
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
        archive.write_text(self._decisions_file, _as_text(self._lines))


def certify(folder: RunFolder, agent: Agent, episodes: int) -> str:
    """Return the certificate of the final policy, in words.

    The certificate is stored, so that resuming a finished run does not draw a second bound.
    """
    file = folder.path / "certificate.json"
    subject = {"policy": agent.policy.fingerprint, "training_episodes": agent.num_episodes}
    if file.exists():
        stored = json.loads(file.read_text(encoding="utf-8"))
        if all(stored.get(key) == value for key, value in subject.items()):
            return stored["text"]
    bound = agent.certify(episodes=episodes)
    content = subject | {"text": str(bound), "bound": dataclasses.asdict(bound)}
    archive.write_text(file, json.dumps(content, indent=2) + "\n")
    agent.save(folder.checkpoint)
    return str(bound)


def _same_iteration(first: Line, second: Line) -> bool:
    """Return whether two lines describe the same iteration, by keys that every release wrote."""

    def summary(line: Line) -> list[Any]:
        return [line["timesteps"], line["mean_return"], line["policy"], line["decision"]["passed"]]

    return summary(first) == summary(second)


def _read_lines(file: Path) -> list[Line]:
    """Return the lines of a file of decisions, up to any line that a kill has cut short."""
    if not file.exists():
        return []
    lines = []
    for text in file.read_bytes().splitlines():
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
