"""A run in words: what its tests certified, and why it has stalled if it has."""

import collections
from collections.abc import Sequence

from safe_rl.agents.learning import holding, long_episodes
from safe_rl.agents.learning.progress import Progress
from safe_rl.agents.learning.settings import AgentSettings
from safe_rl.gate import Decision, SafetyGate
from safe_rl.gate.check import LOOKS_WORSE

# These only decide when advice is given, and are arbitrary.
_PATIENCE = 10  # iterations without a pass that make a stall
_LOOSE = 3  # a range is loose if it reaches this many times as far down as any mean return seen
_AT_THE_TOP = 0.02  # of a declared range: a mean this near its top has nothing left to gain
_NEARLY_FULL = 0.8  # of `max_test_bytes`


def of_run(progress: Progress, gate: SafetyGate, settings: AgentSettings) -> str:
    """Return a few lines for the end of a run."""
    decisions = [record.decision for record in progress.history]
    lines = _on_the_tests(decisions, gate)
    lines += _on_floor_and_setbacks(progress, gate)
    if gate.options.constraints:
        met = "meets every" if progress.running.within_limits else "is NOT yet shown to meet every"
        limits = "; ".join(map(str, gate.options.constraints))
        lines.append(f"The running policy {met} limit: {limits}.")
    lines += _on_the_range(progress, decisions)
    pending = progress.size - progress.missing
    if pending:
        lines.append(f"The next iteration has {pending:,} of its {progress.size:,} episodes.")
    # A run in which nothing has passed is explained however short it is.
    patience = _PATIENCE if any(decisions) else min(len(decisions), _PATIENCE)
    lines.append(stall(progress, gate, settings, patience))
    lines.append(long_episodes.advice(progress))
    return "\n".join(line for line in lines if line).strip()


class Adviser:
    """An `Adviser` picks the warnings of a run: one for each stall, and one for long episodes."""

    def __init__(self, progress: Progress) -> None:
        self._is_stalled = False
        # An agent that is loaded with long episodes has been warned before it was saved.
        self._has_told_of_length = bool(long_episodes.advice(progress))

    def news(self, progress: Progress, gate: SafetyGate, settings: AgentSettings) -> list[str]:
        """Return the warnings that are due after an iteration, and have not been given yet."""
        due = []
        if not self._has_told_of_length and (advice := long_episodes.advice(progress)):
            self._has_told_of_length = True
            due.append(advice)
        why_stalled = stall(progress, gate, settings)
        if why_stalled and not self._is_stalled:
            due.append(why_stalled)
        self._is_stalled = bool(why_stalled)
        return due


def _on_the_tests(decisions: Sequence[Decision], gate: SafetyGate) -> list[str]:
    """Say how many tests passed, and how many deployed a policy without a real pass."""
    passes = [decision for decision in decisions if decision.passed]
    empty = sum(decision.certifies_nothing for decision in passes)
    eased = sum(decision.deployed and not decision.passed for decision in decisions)
    lines = [f"{len(passes) - empty} of {gate.tests} tests passed; δ spent: {gate.delta_spent:.3g}"]
    if empty:
        lines.append(
            f"{empty} more deployed a policy but certified nothing: the floor was at or below the "
            "least return."
        )
    if eased:
        lines.append(f"{eased} more deployed a step towards a limit that was not met yet.")
    return lines


def _on_floor_and_setbacks(progress: Progress, gate: SafetyGate) -> list[str]:
    """Say where a measured floor stands, and how often it was reset or the agent went back."""
    lines = []
    if gate.options.moves and progress.history:
        lines.append(f"The floor {gate.options.rho_minus!r} is now {gate.threshold:.5g}.")
    resets = sum(record.floor_reset for record in progress.history)
    if resets:
        lines.append(
            f"The floor was measured again {_times(resets)}, because the range or the env that it "
            "rested on no longer held."
        )
    retreats = [record for record in progress.history if record.went_back]
    if retreats:
        lines.append(
            f"The agent went back {_times(len(retreats))}. After {retreats[-1].episodes:,} "
            f"episodes, {retreats[-1].decision.bound.notes[0]}."
        )
    return lines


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
        chance_missed = min(3 / tested, 1)  # the rule of three: unseen in 5% of such tests
        lines.append(
            "The range was measured, so each pass holds on the condition that no episode can "
            f"return less than its low end. A test of {tested:,} episodes can miss a loss that "
            f"comes in {chance_missed:.1%} of them. worst_return= removes the condition."
        )
    return lines


def stall(
    progress: Progress, gate: SafetyGate, settings: AgentSettings, patience: int = _PATIENCE
) -> str:
    """Say why nothing has passed lately, and the way out. Return "" if the run is going well."""
    has_limits = bool(gate.options.constraints)
    if has_limits and progress.running.within_limits:  # its tests then grow with the run
        patience = max(patience, len(progress.history) // 2)
    lately = progress.history[-patience:]
    if not lately or len(lately) < patience:
        return ""
    if any(record.decision.deployed or record.went_back for record in lately):
        return ""
    if progress.is_within_limits(gate.options) and _is_at_the_top(progress):
        return ""

    reasons = collections.Counter(record.decision.reason for record in lately)
    usual_reason, _ = reasons.most_common(1)[0]
    typical = [record.decision for record in lately if record.decision.reason == usual_reason][-1]
    sentences = [
        f"The agent has stalled: nothing passed in the last {patience} iterations.",
        typical.advice if typical.tested else f"Mostly, {typical.bound.notes[0]}.",
    ]
    failed_on_return = typical.tested and not typical.checks[0].passed
    if _has_fallen(progress, gate):
        sentences.append(
            "A policy that it had deployed then fell short in its own episodes. Look for a rare "
            "loss or a change in the env: a lower floor would only let that policy back in."
        )
    elif has_limits and not failed_on_return:
        sentences += _advice_on_limits(progress, typical)
    else:
        sentences += _advice_on_the_floor(progress, gate, usual_reason)
    if _is_short_of_room(progress, settings):
        sentences.append("Its tests are as large as max_test_bytes allows; raise that if you can.")
    return " ".join(sentences)


def _is_at_the_top(progress: Progress) -> bool:
    """Return whether the latest mean return is about the greatest that the env allows."""
    spec = progress.spec
    mean = progress.history[-1].mean_return
    return not spec.clip and mean >= spec.high - _AT_THE_TOP * spec.span


def _has_fallen(progress: Progress, gate: SafetyGate) -> bool:
    """Return whether the agent went back and passed nothing since, or now runs below its floor."""
    for record in reversed(progress.history):
        if record.went_back:
            return True
        if record.decision.deployed:
            has_fixed_floor = not gate.options.comparator.is_policy
            return has_fixed_floor and progress.running.returns.mean < gate.threshold
    return False


def _is_short_of_room(progress: Progress, settings: AgentSettings) -> bool:
    """Return whether the tests are about as large as `max_test_bytes` allows."""
    if progress.train is None:
        return False
    episodes = progress.size if progress.test is None else len(progress.test)
    most_steps = holding.max_test_steps(settings, progress.train.observation_space)
    return episodes * float(progress.train.lengths.mean()) > _NEARLY_FULL * most_steps


def _advice_on_limits(progress: Progress, last: Decision) -> list[str]:
    unmet = "; ".join(str(check.constraint) for check in last.checks[1:] if not check.passed)
    advice = [f"It must also keep to {unmet}, and a policy near a limit leaves no room for a step."]
    if not progress.running.within_limits:
        advice.append("Working its way in may cost return, which rho_minus must allow for.")
    return advice


def _advice_on_the_floor(progress: Progress, gate: SafetyGate, reason: str) -> list[str]:
    spec = progress.spec
    mean = progress.history[-1].mean_return
    advice = []
    if gate.options.comparator.is_policy:
        advice.append(
            f"'incumbent' must prove a gain, which on a range of {spec.span:.4g} takes about "
            f"{3 * spec.span:.4g}/gain episodes before any noise. Unless the policy is good "
            "already, give it slack with rho_minus='best' or 'initial' and a margin such as '10%'."
        )
    elif mean < gate.threshold or reason == LOOKS_WORSE:
        way_out = "rho_minus='initial' or 'best' with a margin"
        if gate.options.moves:
            way_out = "a larger margin"
        advice.append(
            f"The running policy's mean of {mean:.4g} leaves no slack above the floor of "
            f"{gate.threshold:.4g}; {way_out} would give it some."
        )
    elif not gate.options.moves:
        advice.append(
            "rho_minus='initial' or 'best', with a margin such as '10%', leaves more slack."
        )
    worst = min(0.0, *(record.mean_return for record in progress.history))
    if spec.low < _LOOSE * worst and not spec.clip:
        advice.append(
            f"The range is loose: every bound allows for a return of {spec.low:g}. "
            "ReturnSpec(horizon, return_range=(low, high), clip=True) certifies a tighter one."
        )
    if not gate.options.moves:
        advice.append("SafePPO has such defaults.")
    return advice
