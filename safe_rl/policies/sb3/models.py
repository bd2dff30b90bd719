"""Building a Stable-Baselines3 model that has no env, for training by hand or for serving."""

import sys
import warnings
from typing import Any

import gymnasium as gym
import stable_baselines3
from gymnasium import spaces

from safe_rl import _spaces
from safe_rl.policies.sb3 import maskable
from safe_rl.policies.sb3.network import is_maskable

# Of SB3 and sb3-contrib. Where several algorithms share a network, such as PPO, A2C and TRPO, one
# stands for all.
_ALGORITHMS = (
    "PPO",
    "DQN",
    "SAC",
    "TD3",
    "ARS",
    "CrossQ",
    "MaskablePPO",
    "QRDQN",
    "RecurrentPPO",
    "TQC",
)


def new_model(
    algorithm: Any,
    network_class: type | str,
    *,
    observation_space: spaces.Space,
    action_space: spaces.Space,
    policy_kwargs: dict[str, Any],
    **options: Any,
) -> Any:
    """Return a model of `algorithm` with no env. It draws its weights from torch's own generator.

    Args:
        algorithm: An SB3 class, such as `ppo_for` or `algorithm_for` returns.
        network_class: What SB3 calls the policy: its class, or a name such as "MlpPolicy".
        policy_kwargs: As in SB3, except that they may hold `use_sde`, as a `Blueprint`'s do.
        options: The algorithm's other arguments.
    """
    policy_kwargs = dict(policy_kwargs)
    if policy_kwargs.pop("use_sde", False):
        options["use_sde"] = True
    env = _SpacesOnlyEnv(observation_space, action_space)
    try:
        with warnings.catch_warnings(action="ignore"):
            model = algorithm(network_class, env, policy_kwargs=policy_kwargs, **options)
    except (AssertionError, NotImplementedError, ValueError, TypeError, RuntimeError) as error:
        name = getattr(network_class, "__name__", network_class)
        raise ValueError(
            f"{algorithm.__name__} cannot build {name} for the observation space "
            f"{_spaces.one_line(observation_space)} and the action space "
            f"{_spaces.one_line(action_space)}: {_spaces.one_line(str(error)):.300}"
        ) from error
    model.env = None
    return model


def ppo_for(network_class: type | str) -> Any:
    """Return MaskablePPO if `network_class` is one of its networks, and otherwise PPO."""
    if isinstance(network_class, type) and is_maskable(network_class):
        return maskable.contrib().MaskablePPO
    return stable_baselines3.PPO


def algorithm_for(network_class: type, wanted: Any = None) -> Any:
    """Return the algorithm whose own network is the nearest ancestor of `network_class`.

    Args:
        wanted: The algorithm to return, of several that share that network. Any other is refused,
            since it might call the network otherwise, such as without its masks or its state.
    """
    # If the network is one of sb3-contrib's, that package has been imported already.
    libraries = [stable_baselines3, sys.modules.get("sb3_contrib")]
    known = [
        getattr(library, name)
        for name in _ALGORITHMS
        for library in libraries
        if hasattr(library, name)
    ]
    for ancestor in network_class.__mro__:
        if ancestor in getattr(wanted, "policy_aliases", {}).values():
            return wanted
        for algorithm in known:
            if ancestor not in algorithm.policy_aliases.values():
                continue
            if wanted is not None:
                raise ValueError(
                    f"a {network_class.__name__} is not a network of "
                    f"{getattr(wanted, '__name__', wanted)}; leave algorithm out, to get a "
                    f"{algorithm.__name__}"
                )
            return algorithm
    raise ValueError(
        f"no SB3 algorithm has a {network_class.__name__}; serve the policy's own predict"
    )


class _SpacesOnlyEnv(gym.Env):
    """Shows a model the spaces, so that it checks them and transposes images as it always does."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.observation_space = observation_space
        self.action_space = action_space
