"""Policies: immutable, fingerprinted distributions over actions.

From the bottom up, the package holds:

- distributions over a batch of actions (`distributions`, `gaussian`, `point`, `blends`);
- the base class (`acting`, `base`), with what it reads (`view`) and reports (`traits`, `probes`);
- the kinds of policy (`tabular`, `linear`, `adjusted`, `mixture`, `masks`, `rows`, `rules`,
  `sb3`);
- functions that take any kind (`searchable`, `storage`, `coercion`, `export`).
"""

from safe_rl.policies.acting import Step
from safe_rl.policies.base import Policy, register_exporter
from safe_rl.policies.distributions import Categorical, Factored
from safe_rl.policies.exploration import exploring
from safe_rl.policies.export import export_onnx
from safe_rl.policies.gaussian import Gaussian
from safe_rl.policies.linear import LinearPolicy, MlpPolicy
from safe_rl.policies.masks import masked
from safe_rl.policies.mixture import Mixture
from safe_rl.policies.storage import load_policy
from safe_rl.policies.tabular import TabularPolicy
from safe_rl.policies.traits import Traits

register_exporter(export_onnx)

__all__ = [
    "Categorical",
    "Factored",
    "Gaussian",
    "LinearPolicy",
    "Mixture",
    "MlpPolicy",
    "Policy",
    "Step",
    "TabularPolicy",
    "Traits",
    "exploring",
    "load_policy",
    "masked",
]
