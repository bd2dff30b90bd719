"""The learner's own files, which lie in a folder beside the agent's and are in SB3's formats."""

import importlib
import pickle
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from safe_rl.storage import archive

_MODEL = "model.zip"
_NORMALISER = "vecnormalize.pkl"
_REPLAY_BUFFER = "replay_buffer.pkl"
_LIBRARIES = ("stable_baselines3", "sb3_contrib")


def folder_of(path: Path) -> Path:
    """Return the folder that goes with an agent's file."""
    return path.with_name(path.name.removesuffix(".zip") + ".learner")


def library_algorithm_of(model: BaseAlgorithm) -> list[str]:
    """Return the package and the name of the model's class, or of its nearest ancestor in SB3."""
    names = ([kind.__module__.partition(".")[0], kind.__name__] for kind in type(model).__mro__)
    return next(name for name in names if name[0] in _LIBRARIES)


def save_model(folder: Path, model: BaseAlgorithm) -> None:
    """Write the learner, its statistics and its replay buffer, each file whole or not at all."""
    replay_buffer = getattr(model, "replay_buffer", None)
    if replay_buffer is None or not replay_buffer.size():  # an empty one is as large as a full one
        (folder / _REPLAY_BUFFER).unlink(missing_ok=True)
    elif isinstance(model, OffPolicyAlgorithm):
        with archive.atomic(folder / _REPLAY_BUFFER) as scratch:
            model.save_replay_buffer(scratch)
    if (normaliser := model.get_vec_normalize_env()) is not None:
        with archive.atomic(folder / _NORMALISER) as scratch:
            normaliser.save(str(scratch))
    with archive.atomic(folder / _MODEL) as scratch:
        model.save(scratch)


def save_weights(folder: Path, weights: dict[str, bytes]) -> None:
    """Write the certified policies' weights that are not there yet, by fingerprint."""
    for fingerprint, content in weights.items():
        if not _weights_file(folder, fingerprint).exists():
            with archive.atomic(_weights_file(folder, fingerprint)) as scratch:
                scratch.write_bytes(content)


def drop_other_weights(folder: Path, kept: dict[str, bytes]) -> None:
    """Delete the weights of policies that the agent can no longer go back to."""
    wanted = {_weights_file(folder, fingerprint) for fingerprint in kept}
    for file in set(folder.glob("certified_*.zip")) - wanted:
        file.unlink()


def load_weights(folder: Path, fingerprint: str) -> bytes:
    """Return the weights of a certified policy."""
    return archive.existing(_weights_file(folder, fingerprint)).read_bytes()


def _weights_file(folder: Path, fingerprint: str) -> Path:
    return folder / f"certified_{fingerprint}.zip"


def load_model(
    folder: Path,
    kind: type[BaseAlgorithm],
    env: Any,
    *,
    has_normaliser: bool,
    device: str,
) -> BaseAlgorithm:
    """Return the learner on an env, under its saved statistics and with its replay buffer."""
    if isinstance(env, str):
        env = make_vec_env(env)
    if has_normaliser:
        env = _under_saved_normaliser(archive.existing(folder / _NORMALISER), env)
    model = kind.load(archive.existing(folder / _MODEL), env=env, device=device)
    if isinstance(model, OffPolicyAlgorithm) and (folder / _REPLAY_BUFFER).exists():
        model.load_replay_buffer(folder / _REPLAY_BUFFER)
        assert model.replay_buffer is not None
        if (saved := model.replay_buffer.n_envs) != model.n_envs:
            raise ValueError(f"the replay buffer is for {saved} envs; load the agent with as many")
    return model


def _under_saved_normaliser(file: Path, env: Any) -> VecEnv:
    """Give the env's VecNormalize the saved statistics, or wrap the env in the saved one."""
    if isinstance(env, VecEnv) and unwrap_vec_normalize(env) is not None:
        copy_statistics(pickle.loads(file.read_bytes()), env)
        return env
    if not isinstance(env, VecEnv):
        env = make_vec_env(lambda env=env: env)
    return VecNormalize.load(str(file), env)


def copy_statistics(saved: VecNormalize, env: VecEnv) -> None:
    """Give an env's VecNormalize the running statistics of a saved one."""
    for name in ("obs_rms", "ret_rms"):
        if name in vars(saved):
            setattr(unwrap_vec_normalize(env), name, vars(saved)[name])


def library_class(algorithm: list[str]) -> type[BaseAlgorithm]:
    """Return the class of SB3's or sb3-contrib's that `library_algorithm_of` named."""
    package, name = algorithm
    if package not in _LIBRARIES:
        raise ValueError(f"{package}.{name} is not an algorithm of SB3's or sb3-contrib's")
    return getattr(importlib.import_module(package), name)
