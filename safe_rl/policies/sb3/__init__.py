"""Stable-Baselines3 models as policies. Importing this package does not import torch.

`convert.py` reads a model into a `Blueprint` (`network.py`) and its observation statistics
(`inputs.py`), which make an `SB3Policy` (`policy.py`). `export.py` goes the other way.
"""

from typing import TYPE_CHECKING, Literal

from safe_rl._types import CustomObjects, PathLike, SB3Model
from safe_rl.policies.base import Policy

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecNormalize


def from_sb3(
    model: SB3Model | PathLike,
    *,
    deterministic: bool | None = None,
    vec_normalize: "VecNormalize | PathLike | Literal[False] | None" = None,
    epsilon: float | None = None,
    noise: float | None = None,
    frame_stack: int | None = None,
    custom_objects: CustomObjects | None = None,
) -> Policy:
    """Return a frozen copy of an SB3 model's policy, which takes the env's raw observations.

    Args:
        model: A model, a path to its zip, or an rl-zoo run folder. Files of SB3 hold pickles,
            so load only those that you trust.
        deterministic: Take exactly the actions of `model.predict(deterministic=True)`. With Box
            actions, only `run_candidate=True` and a staged rollout can then test the policy. By
            default a model samples, and one from `to_sb3` acts as it was certified.
        vec_normalize: A VecNormalize or a path to one. By default it is the live model's, the
            run's or the one saved beside the zip. False says that the model takes raw observations.
        epsilon: For DQN, QR-DQN and ARS, the chance of a uniform action; 0 means greedy.
        noise: For TD3, DDPG and ARS, the deviation of Gaussian noise on actions scaled to [−1, 1].
        frame_stack: The depth of a VecFrameStack that the policy should do itself.
        custom_objects: Replacements for entries of the zip, as in SB3's `load`.

    Examples:
        >>> import safe_rl as srl
        >>> from stable_baselines3 import DQN
        >>> policy = srl.from_sb3(DQN("MlpPolicy", "CartPole-v1", seed=0), epsilon=0.1)
        >>> probs = policy.distribution([[0.0, 0.0, 0.0, 0.0]]).probs
        >>> sorted(probs[0].round(2).tolist())
        [0.05, 0.95]
    """
    from safe_rl.policies.sb3.convert import convert

    return convert(
        model,
        vec_normalize=vec_normalize,
        epsilon=epsilon,
        noise=noise,
        frame_stack=frame_stack,
        custom_objects=custom_objects or {},
        deterministic=deterministic,
    )
