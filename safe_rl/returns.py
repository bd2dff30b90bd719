"""What a return is, and the limits that every bound rests on."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np

from safe_rl import _checks, _trees

MAX_HORIZON = 10_000_000

# One step's rewards in Gymnasium's classic control and toy text, by the class's name.
_REWARD_RANGES = {
    "AcrobotEnv": (-1, 0),
    "BlackjackEnv": (-1, 1.5),
    "CartPoleEnv": (0, 1),
    "CartPoleVectorEnv": (0, 1),
    "CliffWalkingEnv": (-100, 0),
    "Continuous_MountainCarEnv": (-0.1, 100),
    "MountainCarEnv": (-1, 0),
    "PendulumEnv": (-(np.pi**2 + 0.1 * 8**2 + 0.001 * 2**2), 0),
    "TaxiEnv": (-10, 20),
}
_OWN_HORIZONS = {"BlackjackEnv": 22, "CliffWalkingEnv": 200}  # these have no time limit
_OWN_PACKAGES = ("gymnasium", "stable_baselines3", "sb3_contrib", "rl_zoo3")
_KEEP_REWARDS = {
    *("TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "Monitor"),
    *("RecordVideo", "HumanRendering", "RenderCollection", "ClipAction", "RescaleAction"),
    *("FlattenObservation", "TransformObservation", "RescaleObservation", "DtypeObservation"),
    *("FilterObservation", "ReshapeObservation", "TimeAwareObservation", "FrameStackObservation"),
    *("TimeFeatureWrapper", "ActionMasker", "MaskVelocityWrapper", "HistoryWrapper"),
    *("VecMonitor", "VecNormalize", "VecFrameStack", "VecTransposeImage", "VecCheckNan"),
}


@dataclass(frozen=True)
class ReturnSpec:
    """The return Σ γᵗ·rₜ over the first `horizon` steps, with limits known before any data.

    Args:
        horizon: Longer episodes are cut here. Shorter ones go on with reward 0.
        reward_range: The least and greatest reward of a step. It is widened to include 0.
        gamma: The discount, in (0, 1].
        return_range: Tighter limits on the return than the rewards imply, if any are known.
    """

    horizon: int
    reward_range: tuple[float, float]
    _: KW_ONLY
    gamma: float = 1.0
    return_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        horizon, gamma = _checks.count("horizon", self.horizon), _checks.finite("gamma", self.gamma)
        if horizon > MAX_HORIZON:
            raise ValueError(f"horizon is {horizon:,}; pass at most {MAX_HORIZON:,}")
        if not 0 < gamma <= 1:
            raise ValueError(f"gamma is {gamma}; pass a discount in (0, 1]")
        low, high = _pair("reward_range", self.reward_range)
        object.__setattr__(self, "horizon", horizon)
        object.__setattr__(self, "gamma", gamma)
        object.__setattr__(self, "reward_range", (min(low, 0.0), max(high, 0.0)))
        low, high = (float(reward * self.remaining[0]) for reward in self.reward_range)
        if self.return_range is not None:
            declared = _pair("return_range", self.return_range)
            low, high = max(low, declared[0]), min(high, declared[1])
        if low >= high:
            raise ValueError("reward_range and return_range leave no room for a return; widen them")
        object.__setattr__(self, "return_range", (low, high))

    @property
    def low(self) -> float:
        """The least return."""
        return _pair("return_range", self.return_range)[0]

    @property
    def high(self) -> float:
        """The greatest return."""
        return _pair("return_range", self.return_range)[1]

    @property
    def span(self) -> float:
        """The width of the return range."""
        return self.high - self.low

    @cached_property
    def discounts(self) -> np.ndarray:
        """γᵗ for t below the horizon."""
        return _trees.frozen(self.gamma ** np.arange(self.horizon))

    @cached_property
    def remaining(self) -> np.ndarray:
        """Σ γᵏ over t ≤ k < horizon, for t up to the horizon."""
        return _trees.frozen(np.append(np.cumsum(self.discounts[::-1])[::-1], 0.0))

    def normalise(self, value: Any) -> Any:
        """Map returns to [0, 1] (2.5)."""
        return (value - self.low) / self.span

    def negated(self) -> "ReturnSpec":
        """The spec of the same episodes with every reward negated."""
        rewards = (-self.reward_range[1], -self.reward_range[0])
        returns = (-self.high, -self.low)
        return ReturnSpec(self.horizon, rewards, gamma=self.gamma, return_range=returns)

    @classmethod
    def for_env(cls, env: Any) -> "ReturnSpec":
        """The spec of one of our envs, or of Gymnasium's classic control and toy text.

        An env of your own is recognised by a `return_spec` attribute.
        """
        if isinstance(env, str):
            with make_env(env) as made:
                return cls.for_env(made)
        *wrappers, core = layers(env)
        for wrapper in wrappers:
            kind = type(wrapper)
            if kind.__name__ not in _KEEP_REWARDS or not kind.__module__.startswith(_OWN_PACKAGES):
                raise _unknown(f"the wrapper {kind.__name__} may change rewards or endings")
        limits = [vars(layer).get("_max_episode_steps") for layer in wrappers]
        if isinstance(core, gym.vector.VectorEnv):
            limits.append(getattr(core, "max_episode_steps", None))
        limit = min(filter(None, limits), default=None)
        own = getattr(core, "return_spec", None)
        if own is None:
            return _gymnasium_spec(core, limit)
        if limit in (None, own.horizon):
            return own
        return cls(limit, own.reward_range, gamma=own.gamma)


def _gymnasium_spec(core: Any, limit: int | None) -> ReturnSpec:
    name = type(core).__name__
    if not type(core).__module__.startswith("gymnasium.envs."):
        raise _unknown(f"the rewards of {name} are unknown")
    rewards, returns = _REWARD_RANGES.get(name), None
    if name == "FrozenLakeEnv":
        moves = [move for state in core.P.values() for moves in state.values() for move in moves]
        paid = [reward for _, _, reward, _ in moves]
        rewards = (min(paid), max(paid))
        returns = rewards if all(ends for _, _, reward, ends in moves if reward) else None
    elif name == "BlackjackEnv":
        rewards = returns = (-1, 1.5 if core.natural else 1)
    elif getattr(core, "_sutton_barto_reward", False):
        rewards = returns = (-1, 0)
    if rewards is None:
        raise _unknown(f"the rewards of {name} are unknown")
    horizon = limit or _OWN_HORIZONS.get(name)
    if horizon is None:
        raise _unknown(f"this {name} has no time limit")
    if name == "Continuous_MountainCarEnv":
        returns = (-0.1 * horizon, 100)
    return ReturnSpec(horizon, rewards, return_range=returns)


def _unknown(cause: str) -> ValueError:
    return ValueError(
        f"{cause}; pass spec=ReturnSpec(horizon=..., reward_range=(low, high)), "
        "or --horizon and --reward-range on the command line"
    )


def _pair(name: str, value: Any) -> tuple[float, float]:
    if not isinstance(value, tuple | list | np.ndarray) or len(value) != 2:
        raise ValueError(f"{name} is {value!r}; pass a pair (low, high)")
    low, high = (_checks.finite(f"a limit of {name}", limit) for limit in value)
    if low > high:
        raise ValueError(f"{name} is {value!r}; put the lower limit first")
    return low, high


def declared(spec: Any) -> ReturnSpec | None:
    """A `spec=` argument, checked."""
    if spec is not None and not isinstance(spec, ReturnSpec):
        raise ValueError(f"spec is {spec!r}; pass a ReturnSpec")
    return spec


def layers(env: Any) -> list[Any]:
    """The wrappers from the outside in, then the env. Vector envs are followed into their first."""
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        return [env, *layers(env.env)]
    if "venv" in getattr(env, "__dict__", ()):
        return [env, *layers(env.venv)]
    if isinstance(env, gym.vector.SyncVectorEnv) or type(env).__name__ == "DummyVecEnv":
        return layers(env.envs[0])
    if isinstance(env, gym.vector.AsyncVectorEnv):
        with env.env_fns[0]() as sample:
            return layers(sample)
    if type(env).__name__ == "SubprocVecEnv" and (spec := env.get_attr("spec", 0)[0]):
        # The workers' wrappers can be seen only in how they print.
        with gym.make(spec.id, max_episode_steps=spec.max_episode_steps, **spec.kwargs) as sample:
            printed = env.env_method("__str__", indices=0)[0]
            if printed.replace("<Monitor", "").rstrip(">") == str(sample).rstrip(">"):
                return layers(sample)
    return [env]


def make_env(env_id: str, **kwargs: Any) -> gym.Env:
    """`gymnasium.make`, with an unknown id or argument as a one-line ValueError."""
    try:
        return gym.make(env_id, **kwargs)
    except (gym.error.Error, ModuleNotFoundError, TypeError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise ValueError(
            f"cannot make the env {env_id!r} ({cause}); check the id and its arguments, "
            "or name the package that registers it, as in 'package:Env-v0'"
        ) from error
