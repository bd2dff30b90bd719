"""Deploy a policy only when a high-confidence lower bound on its return clears a baseline.

Importing the package registers its environments. Everything else loads on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from safe_rl._startup import guarded_import
from safe_rl._version import __version__

with guarded_import():
    from safe_rl import envs
    from safe_rl.envs import baseline_policy

if TYPE_CHECKING:
    from safe_rl import bounds
    from safe_rl._types import EnvLike
    from safe_rl.agents.deployment.callback import SafetyCallback
    from safe_rl.agents.deployment.history import Event
    from safe_rl.agents.deployment.safe_deployment import SafeDeployment
    from safe_rl.agents.deployment.staging import Assignment, Trial
    from safe_rl.agents.deployment.watching import Watch
    from safe_rl.agents.learning.daedalus import Daedalus, Daedalus2
    from safe_rl.agents.learning.progress import Iteration
    from safe_rl.agents.learning.safe_ppo import SafePPO
    from safe_rl.data.collect.rollout import collect
    from safe_rl.data.episodes import Episodes
    from safe_rl.data.returns import ReturnSpec
    from safe_rl.data.shards import Shards
    from safe_rl.data.tables import read_episodes
    from safe_rl.evaluation.band import Band, return_band
    from safe_rl.evaluation.off_policy import (
        confidence,
        estimate,
        hcope,
        hcope_upper,
        predicted_bound,
        risk_curve,
    )
    from safe_rl.evaluation.results import Bound, Clipping, RiskCurve, UpperBound
    from safe_rl.gate import Check, Decision, SafetyGate
    from safe_rl.improvement import improve
    from safe_rl.objectives.constraints import Constraint
    from safe_rl.policies import (
        LinearPolicy,
        Mixture,
        MlpPolicy,
        Policy,
        TabularPolicy,
        load_policy,
    )
    from safe_rl.policies.base import PolicyLike, Step
    from safe_rl.policies.rows.function import from_function
    from safe_rl.policies.sb3 import from_sb3

_HOMES = {
    "_types": "EnvLike",
    "agents.deployment.callback": "SafetyCallback",
    "agents.deployment.safe_deployment": "SafeDeployment",
    "agents.learning.daedalus": "Daedalus Daedalus2",
    "agents.deployment.history": "Event",
    "agents.learning.progress": "Iteration",
    "agents.learning.safe_ppo": "SafePPO",
    "agents.deployment.staging": "Assignment Trial",
    "agents.deployment.watching": "Watch",
    "objectives.constraints": "Constraint",
    "data.episodes": "Episodes",
    "data.collect.rollout": "collect",
    "data.shards": "Shards",
    "data.tables": "read_episodes",
    "evaluation.band": "Band return_band",
    "evaluation.off_policy": "confidence estimate hcope hcope_upper predicted_bound risk_curve",
    "gate": "Check Decision SafetyGate",
    "improvement": "improve",
    "policies": "LinearPolicy Mixture MlpPolicy Policy TabularPolicy load_policy",
    "policies.base": "PolicyLike Step",
    "policies.rows.function": "from_function",
    "policies.sb3": "from_sb3",
    "evaluation.results": "Bound Clipping RiskCurve UpperBound",
    "data.returns": "ReturnSpec",
}

__all__ = [
    "Assignment",
    "Band",
    "Bound",
    "Check",
    "Clipping",
    "Constraint",
    "Daedalus",
    "Daedalus2",
    "Decision",
    "EnvLike",
    "Episodes",
    "Event",
    "Iteration",
    "LinearPolicy",
    "Mixture",
    "MlpPolicy",
    "Policy",
    "PolicyLike",
    "ReturnSpec",
    "RiskCurve",
    "SafeDeployment",
    "SafePPO",
    "SafetyCallback",
    "SafetyGate",
    "Shards",
    "Step",
    "TabularPolicy",
    "Trial",
    "UpperBound",
    "Watch",
    "__version__",
    "baseline_policy",
    "bounds",
    "collect",
    "confidence",
    "envs",
    "estimate",
    "from_function",
    "from_sb3",
    "hcope",
    "hcope_upper",
    "improve",
    "load_policy",
    "predicted_bound",
    "read_episodes",
    "return_band",
    "risk_curve",
]


def __getattr__(name: str) -> Any:
    if name in ("agents", "bounds", "estimators", "policies", "report"):
        return importlib.import_module(f"safe_rl.{name}")
    for module, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"safe_rl.{module}"), name)
    raise AttributeError(f"module 'safe_rl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
