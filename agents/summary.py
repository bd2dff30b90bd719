"""A run in words: what its tests certified, and why it has stalled if it has."""

import collections
from collections.abc import Sequence

from safe_rl.agents import limits
from safe_rl.agents.progress import Iteration
from safe_rl.gate.check import LOOKS_WORSE
from safe_rl.gate.floors import MovingGate
from safe_rl.returns import ReturnSpec

_PATIENCE = 10  # iterations without a pass
_LOOSE = 3  # how many times as far down a range may reach as the mean returns seen


def of_run(history: Sequence[Iteration], gate: MovingGate, spec: ReturnSpec) -> str:
    """A few lines for the end of a run."""
    decisions = [record.decision for record in history]
    passes, empty = sum(map(bool, decisions)), sum(d.certifies_nothing for d in decisions)
    lines = [f"{passes} of {gate.tests} tests passed; δ spent: {gate.delta_spent:.3g}"]
    if gate.moves and history:
        lines.append(f"The floor {gate.rho_minus!r} is now {gate.threshold:.5g}.")
    if steps := sum(d.deployed and not d.passed for d in decisions):
        lines.append(f"{steps} more deployed a step towards a limit that was not met yet.")
    if len(gate.constraints) > 1:
        met = "meets every" if limits.met(history) else "is NOT yet shown to meet every"
        lines.append(
            f"The running policy {met} limit: {'; '.join(map(str, gate.constraints[1:]))}."
        )
    if empty:
        lines.append(
            f"{empty} of the passes certified nothing: the floor was at or below the least return."
        )
    if clippings := [d.bound.clipping for d in decisions if d.bound.clipping]:
        below, above = sum(c.below for c in clippings), sum(c.above for c in clippings)
        lines.append(
            f"The tests concern the clipped return, now to [{spec.low:.5g}, {spec.high:.5g}]; "
            f"{below:,} tested episodes were clipped from below, and {above:,} from above."
        )
    cause = stall(history, gate, spec, _PATIENCE if passes else min(len(history), _PATIENCE))
    return "\n".join([*lines, cause]).strip()


def stall(
    history: Sequence[Iteration], gate: MovingGate, spec: ReturnSpec, patience: int = _PATIENCE
) -> str:
    """Why nothing has passed lately, and the way out; empty if something has."""
    lately = [record.decision for record in history[-patience:]]
    if limits.met(history) and len(gate.constraints) > 1:  # its tests grow with the run
        patience = max(patience, len(history) // 2)
        lately = [record.decision for record in history[-patience:]]
    if not lately or len(lately) < patience or any(d.deployed for d in lately):
        return ""
    mean = history[-1].mean_return
    opening = f"The agent has stalled: nothing passed in the last {patience} iterations."
    reason = collections.Counter(d.reason for d in lately).most_common(1)[0][0]
    last = [d for d in lately if d.reason == reason][-1]
    cause = last.advice if last.tested else f"Mostly, {last.bound.notes[0]}."
    if len(gate.constraints) > 1 and not (last.tested and not last.checks[0].passed):
        unmet = [check.constraint for check in last.checks[1:] if not check.passed]
        cause += (
            f" It must also keep to {'; '.join(map(str, unmet))}, and a policy near a limit leaves "
            "no room for a step."
        )
        if not limits.met(history):
            cause += " Working its way in may cost return, which rho_minus must allow for."
        return f"{opening} {cause}"
    if gate.relative:
        cause += (
            f" 'incumbent' must prove a gain, which on a range of {spec.span:.4g} takes about "
            f"{3 * spec.span:.4g}/gain episodes before any noise. Unless the policy is good "
            "already, give it slack with rho_minus='best' or 'initial' and a margin such as '10%'."
        )
    elif mean < gate.threshold or reason == LOOKS_WORSE:
        way_out = "a larger margin" if gate.moves else "rho_minus='initial' or 'best' with a margin"
        cause += (
            f" The running policy's mean of {mean:.4g} leaves no slack above the floor of "
            f"{gate.threshold:.4g}; {way_out} would give it some."
        )
    elif not gate.moves:
        cause += " rho_minus='initial' or 'best', with a margin such as '10%', leaves more slack."
    worst = min(0.0, *(record.mean_return for record in history))
    if spec.low < _LOOSE * worst and not spec.clip:
        cause += (
            f" The range is loose: every bound allows for a return of {spec.low:g}. "
            "ReturnSpec(horizon, return_range=(low, high), clip=True) certifies a tighter one."
        )
    if not gate.moves:
        cause += " SafePPO has such defaults."
    return f"{opening} {cause}"
