"""What scripts and callbacks that were written for SB3's PPO expect of a model.

Each habit either works, or is refused with the way out. None of them can change the running policy,
which only the gate may do.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from gymnasium import Space
from numpy.typing import ArrayLike

from safe_rl import _console, _random
from safe_rl._types import Observation, RngLike, VecEnv
from safe_rl.agents.learning.monitoring import Monitor
from safe_rl.agents.learning.normalisation import Normalisation
from safe_rl.agents.learning.settings import AgentSettings
from safe_rl.policies import Policy
from safe_rl.policies.view import View
from safe_rl.search.ppo.settings import DEFAULTS

if TYPE_CHECKING:
    import torch
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.logger import Logger
    from stable_baselines3.common.vec_env import VecNormalize

_USE_SAFE_LEARNER = "leave it out, or use SafeLearner(PPO(...)), which keeps it"
_NO_SDE = "gSDE holds its noise for many steps, so a test could not weight each action by itself"
_NO_BUFFER = "the learner trains on tested episodes, and has no rollout buffer"
# Arguments of PPO that can only have PPO's default: that default, and the reason.
_ONLY_DEFAULTS: dict[str, tuple[Any, str]] = {
    "use_sde": (False, _NO_SDE),
    "sde_sample_freq": (-1, _NO_SDE),
    "rollout_buffer_class": (None, _NO_BUFFER),
    "rollout_buffer_kwargs": (None, _NO_BUFFER),
}
# SB3's names for what a saved agent holds.
_ALWAYS_SAVED = (
    "policy",
    "policy.optimizer",
    "policy_kwargs",
    "observation_space",
    "action_space",
    "num_timesteps",
    "seed",
    *DEFAULTS,
)


def _of_learner(name: str) -> property:
    """Return a property that reads an attribute of the PPO model inside an agent."""

    def read(self: "SB3Interface") -> Any:
        learner = self._learner()
        if learner is None:
            raise AttributeError(f"{name} belongs to the PPO of search='sb3'; use SafePPO")
        return getattr(learner, name)

    def refuse(self: "SB3Interface", value: object) -> NoReturn:
        argument = "learning_rate" if name == "lr_schedule" else name
        way_out = f"pass {argument}= to SafePPO"
        if argument in DEFAULTS:
            way_out += f", or save the agent and call load(path, env, {argument}=...)"
        raise AttributeError(f"{name} cannot be assigned; {way_out}")

    return property(read, refuse, doc=f"The learner's `{name}`, as in PPO. It is read-only.")


def _refused(name: str, why: str) -> property:
    """Return a property for an attribute of PPO that an agent lacks, which says why."""

    def refuse(agent: object, *value: object) -> NoReturn:
        raise AttributeError(f"{type(agent).__name__} has no {name}: {why}")

    return property(refuse, refuse)


class SB3Interface(ABC):
    """`SB3Interface` gives an agent the interface of an SB3 model, beyond learning and saving."""

    settings: AgentSettings
    action_space: Space
    monitor: Monitor
    _normalisation: Normalisation
    _action_rng: np.random.Generator | None = None  # for `predict`, after `set_random_seed`

    @property
    @abstractmethod
    def policy(self) -> Policy:
        """The policy that runs now."""

    @abstractmethod
    def get_env(self) -> VecEnv | None:
        """Return the env as an SB3 VecEnv, or None if the agent has no env."""

    @abstractmethod
    def _learner(self) -> Any:
        """Return the PPO model that proposes updates, or None if the search has none."""

    @abstractmethod
    def _reseed(self, seed: int) -> None:
        """Have the coming episodes and searches follow from this seed."""

    # Acting.

    def predict(
        self,
        observation: Observation,
        state: View | None = None,
        episode_start: ArrayLike | None = None,
        deterministic: bool = False,
        action_masks: ArrayLike | None = None,
        *,
        rng: RngLike = None,
    ) -> tuple[np.ndarray, View | None]:
        """Draw actions from the running policy, and return them with its state, as SB3 does.

        Args:
            observation: One, or a batch, as the agent's env gives it, under any VecNormalize.
                `agent.policy` always takes raw ones.
            state: For a policy with memory, what the last call returned.
            episode_start: Which rows begin an episode.
            deterministic: Ignored with a warning.
            action_masks: Which actions are allowed.
            rng: A seed or a generator.
        """
        return self.policy.predict(
            self._normalisation.raw(observation),
            state=state,
            episode_start=episode_start,
            deterministic=deterministic,
            action_masks=action_masks,
            rng=self._action_rng if rng is None else rng,
        )

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed the coming episodes and searches, `predict`, and the global generators as SB3 does.

        If the seed is a new one, any episodes that wait for a test are dropped.

        Args:
            seed: The seed. None changes nothing.
        """
        if seed is None:
            return
        from stable_baselines3.common.utils import set_random_seed

        seed = _random.resolve(seed)
        self._reseed(seed)
        self._action_rng = np.random.default_rng(_random.derive(seed, "predict"))
        self.action_space.seed(seed)
        set_random_seed(seed % 2**32)  # NumPy's global generator takes no larger seed

    # The env.

    @property
    def env(self) -> VecEnv | None:
        """What `get_env` returns."""
        return self.get_env()

    @env.setter
    def env(self, env: object) -> None:
        raise AttributeError("env cannot be assigned; call set_env(env)")

    @property
    def n_envs(self) -> int:
        """How many steps one call of a callback stands for: the size of `env`, or 1 without one."""
        env = self.get_env()
        return 1 if env is None else env.num_envs

    def get_vec_normalize_env(self) -> "VecNormalize | None":
        """Return the env's VecNormalize, which gives what `predict` takes, or None."""
        return self._normalisation.wrapper

    # The learner.

    learning_rate = _of_learner("learning_rate")
    lr_schedule = _of_learner("lr_schedule")
    n_steps = _of_learner("n_steps")
    batch_size = _of_learner("batch_size")
    n_epochs = _of_learner("n_epochs")
    gamma = _of_learner("gamma")
    gae_lambda = _of_learner("gae_lambda")
    clip_range = _of_learner("clip_range")
    clip_range_vf = _of_learner("clip_range_vf")
    normalize_advantage = _of_learner("normalize_advantage")
    ent_coef = _of_learner("ent_coef")
    vf_coef = _of_learner("vf_coef")
    max_grad_norm = _of_learner("max_grad_norm")
    target_kl = _of_learner("target_kl")
    policy_kwargs = _of_learner("policy_kwargs")
    use_sde = _of_learner("use_sde")

    rollout_buffer = _refused("rollout_buffer", "read the steps from a callback's `locals`")
    collect_rollouts = _refused("collect_rollouts", "call learn, or safe_rl.collect for episodes")
    train = _refused("train", "every update must pass the gate, so call learn")

    @property
    def device(self) -> "torch.device":
        """Where the learner trains. Policies act on the CPU."""
        import torch

        learner = self._learner()
        return torch.device("cpu") if learner is None else learner.device

    @property
    def seed(self) -> int:
        """The seed from which the coming episodes and searches follow."""
        return self.settings.seed

    # The weights.

    def to_sb3(self) -> "BaseAlgorithm":
        """Return the running policy as a plain SB3 model; see `Policy.to_sb3`."""
        return self.policy.to_sb3()

    def get_parameters(self) -> dict[str, dict[str, Any]]:
        """Return the parameters of `to_sb3()`: a copy of the weights, and a new optimiser state."""
        return self.to_sb3().get_parameters()

    def set_parameters(
        self, load_path_or_dict: object, exact_match: bool = True, device: str = "auto"
    ) -> NoReturn:
        """Refuse, because the new weights would run without a test.

        Args:
            load_path_or_dict: As in SB3.
            exact_match: As in SB3.
            device: As in SB3.
        """
        raise ValueError(
            "set_parameters would make an untested policy run; set them on a copy, with model = "
            "agent.to_sb3() and model.set_parameters(...). Then test that model with a SafetyGate, "
            "or accept it untested as the start of a new agent: SafePPO(model, env)"
        )

    # The logger, and the latest episodes.

    @property
    def logger(self) -> "Logger":
        """The SB3 logger that the agent writes to."""
        return self.monitor.logger

    def set_logger(self, logger: "Logger") -> None:
        """Choose the logger, whatever `tensorboard_log` says.

        Args:
            logger: One of SB3's.
        """
        self.monitor.use(logger)

    def dump_logs(self) -> None:
        """Write the last iteration's figures to the logger, as SB3's `LogEveryNTimesteps` asks."""
        self.monitor.dump()

    @property
    def ep_info_buffer(self) -> deque[dict[str, float]]:
        """The raw return "r", the length "l" and the time "t" of each of the latest episodes."""
        return self.monitor.recent.infos

    @property
    def ep_success_buffer(self) -> deque[Any]:
        """The `info["is_success"]` of the latest episodes whose last step gave one."""
        return self.monitor.recent.successes


def without_unusable(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return keywords without those of PPO that have no use here. Refuse any but their defaults."""
    for name, (default, why) in _ONLY_DEFAULTS.items():
        if options.get(name, default) not in (default, {}):
            raise ValueError(f"SafePPO cannot take {name}: {why}; {_USE_SAFE_LEARNER}")
    return {name: value for name, value in options.items() if name not in _ONLY_DEFAULTS}


def check_saved_names(exclude: Iterable[str] | None, include: Iterable[str] | None) -> None:
    """Refuse an `exclude=` or an `include=` of `save` that would change what the file holds."""
    for name in exclude or ():
        if name in _ALWAYS_SAVED:
            raise ValueError(
                f"save cannot exclude {name!r}, which the agent needs to go on; for a smaller "
                "file, use agent.policy.save(path) or agent.to_sb3().save(path, exclude=...)"
            )
    for name in include or ():
        if name not in _ALWAYS_SAVED:
            raise ValueError(
                f"save cannot include {name!r}, because the file holds no pickles; store it in a "
                "file of its own"
            )


@dataclass(frozen=True)
class LoadChanges:
    """`LoadChanges` holds the settings that the caller of `load` replaces, as SB3 allows.

    Attributes:
        learner_kwargs: New arguments of PPO.
        seed: A new seed, or None.
        stats_window_size: As in `SafePPO`.
    """

    learner_kwargs: dict[str, Any]
    seed: int | None
    stats_window_size: int | None

    @classmethod
    def of(
        cls,
        options: Mapping[str, Any],
        custom_objects: Mapping[str, Any] | None,
        saved: AgentSettings,
    ) -> "LoadChanges":
        """Read the extra keywords of `load`, and PPO's arguments among its `custom_objects`."""
        options = without_unusable(options)
        seed = options.pop("seed", None)
        stats_window_size = options.pop("stats_window_size", None)
        if unknown := options.keys() - DEFAULTS.keys():
            raise ValueError(
                f"load cannot change {min(unknown)}; leave it out, or start a new agent from this "
                "one's policy, as in SafePPO(SafePPO.load(path).policy, env, ...)"
            )
        if custom_objects and saved.learner_kwargs is not None:
            options = {
                name: custom_objects[name] for name in DEFAULTS if name in custom_objects
            } | options
        return cls(learner_kwargs=options, seed=seed, stats_window_size=stats_window_size)


def show_system_info() -> None:
    """Print the versions in use, for `load(print_system_info=True)`."""
    from stable_baselines3.common.utils import get_system_info

    _, description = get_system_info(print_info=False)
    _console.show(f"This system (a saved agent does not record its own):\n{description}")
