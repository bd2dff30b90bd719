"""The agent inside a deployment: how it starts, how it is stored, and how it follows the record."""

import dataclasses
import tempfile
import uuid
from pathlib import Path
from typing import Any

import numpy as np

from safe_rl import _checks, _random, identity
from safe_rl._types import CustomObjects
from safe_rl.agents.deployment import live_terms
from safe_rl.agents.deployment.live import inputs, portable
from safe_rl.agents.deployment.live.account import check_plain_sums
from safe_rl.agents.deployment.live_terms import LiveTerms, Place, Standing
from safe_rl.agents.deployment.store import Store
from safe_rl.agents.learning import checkpoint
from safe_rl.agents.learning.checkpoint import Checkpoint
from safe_rl.agents.learning.lineage import Tenure
from safe_rl.agents.learning.progress import Progress
from safe_rl.data import unreported
from safe_rl.data.ragged import outside
from safe_rl.gate import SafetyGate


def first_snapshot(
    agent: Checkpoint, *, wait: float, default_reward: float | None, max_open: int
) -> dict[str, Any]:
    """Check the arguments of `Daedalus.deploy`, and return the live part of the first snapshot."""
    progress = agent.progress
    policy = progress.policy
    spec = progress.spec
    if agent.settings.keep_test_set or agent.class_name == "Daedalus2":
        raise ValueError(
            "a deployment tests each episode once; use Daedalus or SafePPO, without keep_test_set"
        )
    if agent.takes_normalised:
        raise ValueError(
            "this agent takes normalised observations, and a deployment takes raw ones; deploy "
            "SafePPO(agent.policy, None, ...)"
        )
    if _checks.finite("wait", wait) <= 0:
        raise ValueError(f"wait is {wait!r}; pass the seconds within which rewards come")
    if default_reward is not None:
        default_reward = inputs.checked_amount("default_reward", default_reward)
        if outside(np.array([default_reward]), *spec.step_limits).any():
            raise ValueError(f"default_reward is {default_reward:g}, outside {spec.reward_range}")
    check_plain_sums(agent.gate.options.constraints)
    inputs.check_observation_size(policy.observation_space)
    agent.gate.method.estimator.check_applies(unreported.whole(spec))
    terms = LiveTerms(
        wait=float(wait),
        default_reward=default_reward,
        max_open=_checks.count("max_open", max_open),
        # Not from the seed, so that two deployments of one agent never share an episode's label.
        first_label=_random.derive(_random.resolve(None), "live episodes"),
        observation_space=policy.observation_space,
        action_space=policy.action_space,
        action_labels=policy.action_labels,
        needs_masks=policy.needs_masks,
    )
    agent = dataclasses.replace(agent, progress=_for_live_traffic(progress))
    documents = {
        live_terms.TERMS_KEY: terms.to_state(),
        live_terms.STANDING_KEY: standing_of(agent.progress, Place(), agent.gate.tests).to_state(),
        live_terms.WATCHED_KEY: 0,
    }
    return portable.new(documents, to_bytes(agent))


def _for_live_traffic(progress: Progress) -> Progress:
    """Return the progress without its episodes, and with no policy to go back to.

    Both may be from a simulator, and say nothing of the live system.
    """
    progress = progress.in_another_env()
    first = dataclasses.replace(progress.running, depth=0)
    return dataclasses.replace(progress, lineage=(first,), train=None)


def standing_of(progress: Progress, taken: Place, tests: int) -> Standing:
    """Return the standing of an agent that has had the episodes up to a place."""
    return Standing(
        version=uuid.uuid4().hex,
        taken=taken,
        missing=progress.missing,
        waiting=sum(len(part) for part in (progress.test or (), *progress.pending)),
        tests=tests,
        floor=progress.floor,
        spec=progress.spec,
        last_decision=progress.history[-1].decision.to_dict() if progress.history else None,
    )


def to_bytes(agent: Checkpoint) -> bytes:
    """Return the agent's file, without its gate's memory, which the record keeps for itself."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "agent.zip")
        dataclasses.replace(agent, gate=SafetyGate.from_options(agent.gate.options)).save(path)
        return path.read_bytes()


def from_bytes(content: bytes, custom_objects: CustomObjects | None) -> Checkpoint:
    """Return the agent that `to_bytes` stored."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "agent.zip")
        path.write_bytes(content)
        return checkpoint.load(path, custom_objects=custom_objects, device="auto")


def following(progress: Progress, store: Store, standing: Standing) -> Progress:
    """Return the progress after any rollback, promotion or test that the agent did not make itself.

    The agent then goes on from the policy that runs, and never goes back to one that was withdrawn.
    """
    policies = store.record.policies
    stack = {policies.fingerprint(key) for key in store.current.stack}
    lineage = tuple(each for each in progress.lineage if each.policy.fingerprint in stack)
    if store.fingerprint != progress.policy.fingerprint:
        if lineage[-1].policy.fingerprint != store.fingerprint:
            has_passed = bool(store.evidence and store.evidence["passed"])
            depth = lineage[-1].depth + 1
            lineage = (*lineage, Tenure(store.policy, depth=depth, within_limits=has_passed))
        trained_on = identity.merge(progress.trained_on, store.policy.fitted_on)
        progress = dataclasses.replace(
            progress, lineage=lineage, trained_on=trained_on, memory=None
        )
        return progress.in_another_env()
    progress = dataclasses.replace(progress, lineage=lineage)
    if store.gate.tests != standing.tests:  # that test may have used the episodes that wait
        return progress.without_untested()
    return progress
