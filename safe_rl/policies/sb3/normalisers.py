"""Finding the VecNormalize that a model was trained under.

A zip does not hold it. Without it the network would get raw observations and act as another policy,
so a model that shows signs of one is refused unless it is found.
"""

import re
import warnings
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from safe_rl import _trees
from safe_rl.policies.sb3 import files, standalone
from safe_rl.policies.sb3.zoo import Run

# File names, as SB3's CheckpointCallback, its manual and rl-zoo write them. An "own" file is named
# after one zip, and a "shared" one serves a whole folder.
_CHECKPOINT = re.compile(r"(.*)_(\d+_steps)")
_OWN_NAMES = ("{}_vecnormalize.pkl", "{}_vec_normalize.pkl")
_SHARED_NAMES = ("vec_normalize.pkl", "vecnormalize.pkl")
_REMEDY = (
    "pass its statistics as vec_normalize= (--vec-normalize), or False (none) if it takes raw "
    "observations"
)


def of_live(model: Any) -> Any:
    """Return a live model's VecNormalize, or None if it has none and needs none."""
    normaliser = model.get_vec_normalize_env()
    if normaliser is None and _was_normalised(vars(model)):
        raise ValueError(f"the model was trained under a VecNormalize that it has lost; {_REMEDY}")
    return normaliser


def of_saved(path: Path, attributes: dict[str, Any], run: Run | None) -> Any:
    """Return the VecNormalize that was saved with a zip, or None if the model needs none."""
    if run and run.statistics is None:
        return None
    if standalone.acting_of(attributes["policy_class"]) and not attributes["num_timesteps"]:
        return None  # as `to_sb3` made it, with any statistics inside, whatever lies beside it
    own_files = _files_beside(path, _own_names(path))
    if own_files:
        return files.read_pickle(own_files[0])
    if run and run.statistics:
        if not run.statistics.exists():
            raise ValueError(f"the run's {run.statistics} is missing; restore it, or {_REMEDY}")
        return _read_shared(run.statistics, path, attributes, is_final=path == run.final)

    was_normalised = _was_normalised(attributes)
    if was_normalised is False:
        return None
    shared_files = _files_beside(path, _SHARED_NAMES)
    if not shared_files:
        if was_normalised:
            raise ValueError(
                f"{path} was trained under VecNormalize, which a zip leaves out; {_REMEDY}"
            )
        return None
    final_models = [file for file in path.parent.glob("*.zip") if _is_final_model(file)]
    if len(shared_files) > 1 or len(final_models) > 1:
        raise ValueError(
            f"{shared_files[0]} may belong to {path} or to a model beside it; {_REMEDY}"
        )
    return _read_shared(shared_files[0], path, attributes, is_final=path in final_models)


def _own_names(path: Path) -> list[str]:
    """Return the names that statistics saved for this very zip may have, the likeliest first."""
    names = [name.format(path.stem) for name in _OWN_NAMES]
    checkpoint = _CHECKPOINT.fullmatch(path.stem)
    if checkpoint:
        names.insert(0, checkpoint.expand(r"\1_vecnormalize_\2.pkl"))
    return names


def _files_beside(path: Path, names: Iterable[str]) -> list[Path]:
    return [file for file in map(path.with_name, names) if file.exists()]


def _is_final_model(path: Path) -> bool:
    """Return whether a file is an SB3 model that is neither a checkpoint nor a run's best."""
    if path.stem == "best_model" or _CHECKPOINT.fullmatch(path.stem):
        return False
    return zipfile.is_zipfile(path) and zipfile.Path(path, "policy.pth").exists()


def _read_shared(file: Path, model: Path, attributes: dict[str, Any], *, is_final: bool) -> Any:
    """Return the VecNormalize of a whole run, and warn if it changed after `model` was saved."""
    normaliser = files.read_pickle(file)
    state = getattr(normaliser, "__dict__", {})
    if not is_final and state.get("norm_obs"):
        observed = _trees.leaves(state["obs_rms"])[0].count
        steps = attributes["num_timesteps"] or 0
        if abs(observed - steps) > 2 * state["num_envs"]:  # it also counts the first observations
            warnings.warn(
                f"{model} was saved after {steps:,} steps, but gets the statistics of {file}, from "
                f"{observed:,.0f}. The two together are what is tested and deployed; pass "
                "vec_normalize= to choose",
                stacklevel=6,  # the caller of from_sb3
            )
    return normaliser


def _was_normalised(attributes: dict[str, Any]) -> bool | None:
    """Return whether a model's last observations show a VecNormalize; None if they do not tell."""
    space = attributes.get("observation_space")
    seen = attributes.get("_last_obs")  # as the network read it
    raw = attributes.get("_last_original_obs")
    parts = _trees.leaves(space) if seen is None else _trees.leaves(seen)
    if not any(part.dtype.kind == "f" for part in parts):  # normalised values are real numbers
        return False
    if raw is None:  # an untrained model has seen nothing yet
        return False if attributes.get("num_timesteps") else None
    if attributes.get("buffer_size") is None:
        return True  # an on-policy model keeps a raw observation only under VecNormalize
    # An off-policy model always keeps both, so the only sign is a value outside the space.
    if seen is not None and _inside(space, raw) and not _inside(space, seen):
        return True
    return None


def _inside(space: Any, batch: Any) -> bool:
    """Return whether a batch of observations lies within the limits of every Box of a space."""
    return all(
        np.all((part.low <= x) & (x <= part.high))
        for part, x in _trees.leaves(space, batch)
        if isinstance(part, spaces.Box) and x.shape[1:] == part.shape
    )
