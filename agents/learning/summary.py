"""A run in words: what its tests certified, and why it has stalled if it has."""

import collections
from collections.abc import Sequence

from safe_rl.agents.learning import holding
from safe_rl.agents.learning.progress import Progress
from safe_rl.agents.learning.settings import Settings
from safe_rl.gate import Decision
from safe_rl.gate.check import LOOKS_WORSE
from safe_rl.gate.floors import MovingGate

_PATIENCE = 10  # iterations without a pass
_LOOSE = 3  # how many times as far down a range may reach as the mean returns seen
_AT_THE_TOP = 0.02  # of a declared range: a mean this near its top has nothing left to gain


def of_run(progress: Progress, gate: MovingGate, settings: Settings) -> str:
    """Return a few lines for the end of a run."""
    history = progress.history
    decisions = [record.decision for record in history]
    passes = sum(d.passed and not d.certifies_nothing for d in decisions)
    lines = [f"{passes} of {gate.tests} tests passed; δ spent: {gate.delta_spent:.3g}"]
    if empty := sum(d.passed and d.certifies_nothing for d in decisions):
        lines.append(
            f"{empty} more deployed a policy but certified nothing: the floor was at or below the "
            "least return."
        )
    if steps := sum(d.deployed and not d.passed for d in decisions):
        lines.append(f"{steps} more deployed a step towards a limit that was not met yet.")
    if gate.moves and history:
        lines.append(f"The floor {gate.rho_minus!r} is now {gate.threshold:.5g}.")
    if resets := sum(record.floor_reset for record in history):
        lines.append(
            f"The floor was measured again {_times(resets)}, because the range or the env that it "
            "rested on no longer held."
        )
    if retreats := [record for record in history if record.went_back]:
        lines.append(
            f"The agent went back {_times(len(retreats))}. After {retreats[-1].episodes:,} "
            f"episodes, {retreats[-1].decision.bound.notes[0]}."
        )
    if len(gate.constraints) > 1:
        met = "meets every" if progress.running.within_limits else "is NOT yet shown to meet every"
        limits = "; ".join(map(str, gate.constraints[1:]))
        lines.append(f"The running policy {met} limit: {limits}.")
    lines += _on_the_range(progress, decisions)
    if pending := progress.size - progress.missing:
        lines.append(f"The next iteration has {pending:,} of its {progress.size:,} episodes.")
    patience = _PATIENCE if any(decisions) else min(len(history), _PATIENCE)
    lines.append(stall(progress, gate, settings, patience))
    return "\n".join(lines).strip()


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"


def _on_the_range(progress: Progress, decisions: Sequence[Decision]) -> list[str]:
    """Say what was clipped, and what the passes assume of a range that was measured."""
    spec = progress.spec
    bounds = [decision.bound for decision in decisions if decision.bound.clipping]
    if not bounds:
        return []
    below = sum(bound.clipping.below for bound in bounds if bound.clipping)
    above = sum(bound.clipping.above for bound in bounds if bound.clipping)
    lines = [
        f"The tests concern the clipped return, now to [{spec.low:.5g}, {spec.high:.5g}]; "
        f"{below:,} tested episodes were clipped from below, and {above:,} from above."
    ]
    if spec.conditional:
        tested = progress.running.test_size or bounds[-1].episodes
        lines.append(
            "The range was measured, so each pass holds on the condition that no episode can "
            f"return less than its low end. A test of {tested:,} episodes can miss a loss that "
            f"comes in {min(3 / tested, 1):.1%} of them. worst_return= removes the condition."
        )
    return lines


def stall(
    progress: Progress, gate: MovingGate, settings: Settings, patience: int = _PATIENCE
) -> str:
    """Say why nothing has passed lately, and the way out. It is empty if the run is going well."""
    history = progress.history
    spec = progress.spec
    if progress.running.within_limits and len(gate.constraints) > 1:  # its tests grow with the run
        patience = max(patience, len(history) // 2)
    lately = [record.decision for record in history[-patience:]]
    if not lately or len(lately) < patience:
        return ""
    if any(record.decision.deployed or record.went_back for record in history[-patience:]):
        return ""
    mean = history[-1].mean_return
    is_settled = len(gate.constraints) == 1 or progress.running.within_limits
    if is_settled and not spec.clip and mean >= spec.high - _AT_THE_TOP * spec.span:
        return ""
    reason = collections.Counter(d.reason for d in lately).most_common(1)[0][0]
    last = [d for d in lately if d.reason == reason][-1]
    sentences = [
        f"The agent has stalled: nothing passed in the last {patience} iterations.",
        last.advice if last.tested else f"Mostly, {last.bound.notes[0]}.",
    ]
    if _has_fallen(progress, gate):
        sentences.append(
            "A policy that it had deployed then fell short in its own episodes. Look for a rare "
            "loss or a change in the env: a lower floor would only let that policy back in."
        )
    elif len(gate.constraints) > 1 and not (last.tested and not last.checks[0].passed):
        sentences += _on_limits(progress, last)
    else:
        sentences += _on_the_floor(progress, gate, reason)
    if _is_short_of_room(progress, settings):
        sentences.append("Its tests are as large as max_test_bytes allows; raise that if you can.")
    return " ".join(sentences)


def _has_fallen(progress: Progress, gate: MovingGate) -> bool:
    """Whether the agent has gone back and passed nothing since, or now runs below its floor."""
    for record in reversed(progress.history):
        if record.went_back:
            return True
        if record.decision.deployed:
            return not gate.relative and progress.running.returns.mean < gate.threshold
    return False


def _is_short_of_room(progress: Progress, settings: Settings) -> bool:
    if progress.train is None:
        return False
    episodes = progress.size if progress.test is None else len(progress.test)
    most_steps = holding.max_test_steps(settings, progress.train.observation_space)
    return episodes * float(progress.train.lengths.mean()) > 0.8 * most_steps


def _on_limits(progress: Progress, last: Decision) -> list[str]:
    unmet = "; ".join(str(check.constraint) for check in last.checks[1:] if not check.passed)
    advice = [f"It must also keep to {unmet}, and a policy near a limit leaves no room for a step."]
    if not progress.running.within_limits:
        advice.append("Working its way in may cost return, which rho_minus must allow for.")
    return advice


def _on_the_floor(progress: Progress, gate: MovingGate, reason: str) -> list[str]:
    spec = progress.spec
    mean = progress.history[-1].mean_return
    advice = []
    if gate.relative:
        advice.append(
            f"'incumbent' must prove a gain, which on a range of {spec.span:.4g} takes about "
            f"{3 * spec.span:.4g}/gain episodes before any noise. Unless the policy is good "
            "already, give it slack with rho_minus='best' or 'initial' and a margin such as '10%'."
        )
    elif mean < gate.threshold or reason == LOOKS_WORSE:
        way_out = "a larger margin" if gate.moves else "rho_minus='initial' or 'best' with a margin"
        advice.append(
            f"The running policy's mean of {mean:.4g} leaves no slack above the floor of "
            f"{gate.threshold:.4g}; {way_out} would give it some."
        )
    elif not gate.moves:
        advice.append(
            "rho_minus='initial' or 'best', with a margin such as '10%', leaves more slack."
        )
    worst = min(0.0, *(record.mean_return for record in progress.history))
    if spec.low < _LOOSE * worst and not spec.clip:
        advice.append(
            f"The range is loose: every bound allows for a return of {spec.low:g}. "
            "ReturnSpec(horizon, return_range=(low, high), clip=True) certifies a tighter one."
        )
    if not gate.moves:
        advice.append("SafePPO has such defaults.")
    return advice
