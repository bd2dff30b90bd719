"""An agent under SB3's VecNormalize.

A policy takes raw observations, but SB3's `evaluate_policy` and `EvalCallback` hand an agent what a
VecNormalize gives. So that the certified policy is what runs there, the agent sets the wrapper:

- If its network holds observation statistics, the wrapper is frozen at those. The agent's `predict`
  then takes normalised observations, as the SB3 model that it came from did.
- Otherwise the wrapper hands observations on unchanged. The learner standardises for itself.

Either setting goes along with `env.save` and with SB3's `sync_envs_normalization`.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from safe_rl.agents.learning import evaluators
from safe_rl.env_checks import wrappers
from safe_rl.policies import Policy
from safe_rl.policies.adjusted import AdjustedPolicy
from safe_rl.policies.masks import Masked

Statistics = dict[str, Any]  # "clip", and "moments": [mean, deviation] by Dict key, or under ""

# Statistics of fewer observations are taken to come from a reset or a look at the env, and not from
# training. The line is arbitrary: one rollout of SB3's PPO already has 2,048.
_FEWEST_MEASURED = 1000
# Beside this count no update moves a mean or a variance, even in a copy that is left training.
_FROZEN_COUNT = 1e30
_HARMLESS = ("VecMonitor", "VecCheckNan", "VecTransposeImage")  # they change no observed value


@dataclass(frozen=True)
class Normalisation:
    """A `Normalisation` says what stands between an agent's env and its policy.

    Attributes:
        env: The env as it was given, if it is under a VecNormalize that the agent has set.
        statistics: The statistics that have normalised the observations which `predict` is given.
    """

    env: Any = None
    statistics: Statistics | None = None

    @classmethod
    def of(cls, env: Any, start: Policy) -> "Normalisation":
        """Return the normalisation of an env that has been through `adapted`."""
        wrapper = _adaptable(env)
        if wrapper is None:
            return cls()
        return cls(env, _statistics_inside(start) if wrapper.norm_obs else None)

    @classmethod
    def stored(cls, start: Policy, takes_normalised: bool) -> "Normalisation":
        """Return the normalisation of an agent that was loaded without an env."""
        return cls(None, _statistics_inside(start) if takes_normalised else None)

    @property
    def takes_normalised(self) -> bool:
        """Whether `predict` is given normalised observations."""
        return self.statistics is not None

    @property
    def wrapper(self) -> Any:
        """The env's VecNormalize, or None."""
        return _vec_normalize(self.env)

    def raw(self, observation: Any) -> Any:
        """Undo the normalising, so that the policy's own gives this observation back."""
        if self.statistics is None:
            return observation
        moments = self.statistics["moments"]
        if "" in moments:
            mean, deviation = moments[""]
            return mean + deviation * observation
        restored = dict(observation)
        for key, (mean, deviation) in moments.items():
            restored[key] = mean + deviation * observation[key]
        return restored

    def prepare(self, callback: Any) -> None:
        """Have the env of each `EvalCallback` give the observations that `predict` takes."""
        is_wrapped = self.env is not None or self.takes_normalised
        for evaluator in evaluators.among(callback):
            if is_wrapped and _vec_normalize(evaluator.eval_env) is None:
                from stable_baselines3.common.vec_env import VecNormalize

                # SB3 requires the two envs to be wrapped alike.
                evaluator.eval_env = VecNormalize(
                    evaluator.eval_env, norm_obs=False, norm_reward=False
                )
            wrapper = _adaptable(evaluator.eval_env)
            if wrapper is not None:
                _freeze(wrapper, self.statistics)


def adapted(env: Any, start: Policy) -> Any:
    """Return the env, with its VecNormalize set for an agent that starts from that policy."""
    if callable(env):
        return functools.partial(_made_and_adapted, env, start)
    wrapper = _adaptable(env)
    if wrapper is not None:
        _freeze(wrapper, _statistics_inside(start) if wrapper.norm_obs else None)
    return env


def _made_and_adapted(factory: Callable[[], Any], start: Policy) -> Any:
    return adapted(factory(), start)


def measured(env: Any) -> Statistics | None:
    """Return the observation statistics of the env's VecNormalize, if training measured them."""
    wrapper = _vec_normalize(env)
    if wrapper is None or not wrapper.norm_obs:
        return None
    from safe_rl.policies.sb3.inputs import statistics_of

    counts = [running.count for running in _running_moments(wrapper).values()]
    return statistics_of(wrapper) if min(counts, default=0) >= _FEWEST_MEASURED else None


def _vec_normalize(env: Any) -> Any:
    """Return the env's outermost VecNormalize, or None."""
    for layer in wrappers.shell(env):
        if wrappers.is_a(layer, "VecNormalize"):
            return layer
    return None


def _adaptable(env: Any) -> Any:
    """Return the env's VecNormalize, if it is SB3's own and the last to change the observations."""
    for layer in wrappers.shell(env):
        name = wrappers.library_name(layer)
        if name not in _HARMLESS:
            return layer if name == "VecNormalize" else None
    return None


def _running_moments(wrapper: Any) -> dict[str, Any]:
    """Return the wrapper's running moments by their key in a Dict space, or else under ""."""
    running = vars(wrapper).get("obs_rms", {})
    return running if isinstance(running, dict) else {"": running}


def _statistics_inside(policy: Policy) -> Statistics | None:
    """Return the statistics by which the policy normalises all that it observes, if it has any."""
    if type(policy) is Masked or type(policy) is AdjustedPolicy:
        return _statistics_inside(policy.original)
    return getattr(policy, "statistics", None) if hasattr(policy, "blueprint") else None


def _freeze(wrapper: Any, statistics: Statistics | None) -> None:
    """Freeze a VecNormalize at those statistics. Without any, have it change nothing."""
    from stable_baselines3.common.running_mean_std import RunningMeanStd

    wrapper.training = False
    wrapper.norm_obs = statistics is not None
    if statistics is None:
        wrapper.norm_reward = False
        wrapper.clip_obs = np.inf
        moments = {
            key: [np.zeros(running.mean.shape).view(_NeverClipped), np.ones(running.mean.shape)]
            for key, running in _running_moments(wrapper).items()
        }
    else:
        wrapper.clip_obs = statistics["clip"]
        moments = statistics["moments"]

    frozen = {}
    for key, (mean, deviation) in moments.items():
        frozen[key] = RunningMeanStd(epsilon=_FROZEN_COUNT, shape=mean.shape)
        frozen[key].mean = mean.copy()
        frozen[key].var = _variance(_running_moments(wrapper).get(key), deviation, wrapper.epsilon)
    if "" in frozen:
        wrapper.obs_rms = frozen[""]
    elif frozen:
        wrapper.obs_rms = frozen
        wrapper.norm_obs_keys = list(frozen)


def _variance(running: Any, deviation: np.ndarray, epsilon: float) -> np.ndarray:
    """Return a variance that gives this deviation, preferring the wrapper's own to the last bit."""
    if running is not None and np.array_equal(np.sqrt(running.var + epsilon), deviation):
        return running.var
    return deviation**2 - epsilon


class _NeverClipped(np.ndarray):
    """A `_NeverClipped` is a mean of 0, such that `np.clip` leaves what it has normalised alone.

    SB3 copies a VecNormalize's mean and variance to an evaluation env, but not its `clip_obs`, so
    that env would cut raw observations off at ±10. It is pickled as a plain array.
    """

    def clip(self, *_: Any, **__: Any) -> np.ndarray:  # type: ignore[override]
        return np.asarray(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)
