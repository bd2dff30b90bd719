"""Finding the VecNormalize that a model was trained under."""

import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from safe_rl import _trees
from safe_rl.policies.sb3 import files, standalone
from safe_rl.policies.sb3.zoo import Run

_CHECKPOINT = re.compile(r"(.*)_(\d+_steps)")
_OWN_NAMES = ("{}_vecnormalize.pkl", "{}_vec_normalize.pkl")
_SHARED_NAMES = ("vec_normalize.pkl", "vecnormalize.pkl")
_REMEDY = (
    "pass its statistics as vec_normalize= (--vec-normalize), or False (none) if it takes raw "
    "observations"
)


def of_live(model: Any) -> Any:
    """A live model's VecNormalize, if it has or needs one."""
    normaliser = model.get_vec_normalize_env()
    if normaliser is None and _was_normalised(vars(model)):
        raise ValueError(f"the model was trained under a VecNormalize that it has lost; {_REMEDY}")
    return normaliser


def of_saved(path: Path, attributes: dict[str, Any], run: Run | None) -> Any:
    """The VecNormalize that was saved with a zip, if it has or needs one."""
    if run and run.statistics is None:
        return None
    if standalone.acting_of(attributes["policy_class"]) and not attributes["num_timesteps"]:
        return None  # as `to_sb3` made it, with any statistics inside, whatever lies beside it
    names = [name.format(path.stem) for name in _OWN_NAMES]
    if checkpoint := _CHECKPOINT.fullmatch(path.stem):
        names.insert(0, checkpoint.expand(r"\1_vecnormalize_\2.pkl"))
    if own := _beside(path, names):
        return files.read_pickle(own[0])
    if run and run.statistics:
        if not run.statistics.exists():
            raise ValueError(f"the run's {run.statistics} is missing; restore it, or {_REMEDY}")
        return _shared(run.statistics, path, attributes, final=path == run.final)
    was_normalised, shared = _was_normalised(attributes), _beside(path, _SHARED_NAMES)
    if was_normalised is False or not (shared or was_normalised):
        return None
    if not shared:
        raise ValueError(
            f"{path} was trained under VecNormalize, which a zip leaves out; {_REMEDY}"
        )
    rivals = [file for file in path.parent.glob("*.zip") if _is_final_model(file)]
    if len(shared) > 1 or len(rivals) > 1:
        raise ValueError(f"{shared[0]} may belong to {path} or to a model beside it; {_REMEDY}")
    return _shared(shared[0], path, attributes, final=path in rivals)


def _beside(path: Path, names: Any) -> list[Path]:
    return [file for file in map(path.with_name, names) if file.exists()]


def _is_final_model(path: Path) -> bool:
    if path.stem == "best_model" or _CHECKPOINT.fullmatch(path.stem):
        return False
    return zipfile.is_zipfile(path) and zipfile.Path(path, "policy.pth").exists()


def _shared(file: Path, model: Path, attributes: dict[str, Any], *, final: bool) -> Any:
    """Statistics that a whole run shares, and that went on changing after its earlier models."""
    normaliser = files.read_pickle(file)
    state = getattr(normaliser, "__dict__", {})
    if not final and state.get("norm_obs"):
        seen, steps = _trees.leaves(state["obs_rms"])[0].count, attributes["num_timesteps"] or 0
        if abs(seen - steps) > 2 * state["num_envs"]:  # it also counts the first observations
            warnings.warn(
                f"{model} was saved after {steps:,} steps, but gets the statistics of {file}, from "
                f"{seen:,.0f}. The two together are what is tested and deployed; pass "
                "vec_normalize= to choose",
                stacklevel=5,
            )
    return normaliser


def _was_normalised(attributes: dict[str, Any]) -> bool | None:
    """What a model's last observations reveal; None if they do not tell."""
    space, seen, raw = (
        attributes.get(key) for key in ("observation_space", "_last_obs", "_last_original_obs")
    )
    parts = _trees.leaves(space) if seen is None else _trees.leaves(seen)
    if not any(part.dtype.kind == "f" for part in parts):
        return False
    if raw is None:
        return False if attributes.get("num_timesteps") else None
    if attributes.get("buffer_size") is None:
        return True  # an on-policy model keeps a raw observation only under VecNormalize
    if seen is not None and _inside(space, raw) and not _inside(space, seen):
        return True
    return None


def _inside(space: Any, batch: Any) -> bool:
    return all(
        np.all((part.low <= x) & (x <= part.high))
        for part, x in _trees.leaves(space, batch)
        if isinstance(part, spaces.Box) and x.shape[1:] == part.shape
    )
