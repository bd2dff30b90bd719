"""What SB3's vector wrappers do to observations, frozen: VecNormalize, then VecFrameStack."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecNormalize

from safe_rl import _trees
from safe_rl._trees import Tree
from safe_rl.policies.view import View

Statistics = dict[str, Any]  # "clip", and "moments": [mean, deviation] by Dict key, or under ""


def statistics_of(normaliser: Any) -> Statistics | None:
    """A copy of a VecNormalize's observation statistics; None if it leaves observations alone."""
    state = getattr(normaliser, "__dict__", {})
    if "norm_obs" not in state:
        raise ValueError("vec_normalize must be a VecNormalize, or the path of a saved one")
    if not state["norm_obs"]:
        return None
    for name in ("normalize_obs", "_normalize_obs"):
        if getattr(type(normaliser), name, None) not in (None, getattr(VecNormalize, name)):
            raise ValueError(
                f"{type(normaliser).__name__} has its own {name}, which cannot be frozen; "
                "move that into an observation wrapper or the model's features extractor"
            )
    running = state["obs_rms"] if isinstance(state["obs_rms"], dict) else {"": state["obs_rms"]}
    moments = {
        key: [np.array(rms.mean), np.sqrt(rms.var + state["epsilon"])]
        for key, rms in sorted(running.items())
    }
    return {"clip": float(state["clip_obs"]), "moments": moments}


def unstacked(space: spaces.Space, depth: int) -> Any:
    """The space of one frame."""
    if depth == 1:
        return space
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, unstacked(part, depth)) for key, part in space.items()])
    axis = 0 if is_image_space(space) else -1
    if not isinstance(space, spaces.Box) or space.shape[axis] % depth:
        raise ValueError(f"the model's observations are not a stack of {depth}; check frame_stack")
    low, high = (np.split(limit, depth, axis)[-1] for limit in (space.low, space.high))
    return spaces.Box(low, high, dtype=low.dtype)


def prepare(view: View, space: spaces.Space, statistics: Statistics | None, depth: int) -> Tree:
    """The network's input. `space` is that of one frame."""
    if depth == 1:
        return _normalise(view.observations, statistics)
    frames = _normalise(_trees.take(view.frames, np.s_[:, -depth:]), statistics)
    real = np.arange(depth - 1, -1, -1) <= np.asarray(view.steps)[:, None]

    def stack(part: spaces.Box, x: np.ndarray) -> np.ndarray:
        x = np.where(real.reshape(real.shape + (1,) * (x.ndim - 2)), x, 0)  # zeros, as SB3 pads
        if x.shape[2:] != part.shape:  # an image with its channels last
            x = np.moveaxis(x, -1, 2)
        return np.concatenate(list(x.swapaxes(0, 1)), axis=1 if is_image_space(part) else -1)

    return _trees.map(stack, space, frames)


def _normalise(observations: Tree, statistics: Statistics | None) -> Tree:
    if statistics is None:
        return observations
    clip, moments = statistics["clip"], statistics["moments"]
    if not moments.keys() <= (observations.keys() if isinstance(observations, dict) else {""}):
        raise ValueError(
            "the VecNormalize statistics have other keys than the model's observations; pass its "
            "own. A HER model that flattens its goals, as before SB3 1.1, must be trained again"
        )

    def scale(x: np.ndarray, mean: np.ndarray, deviation: np.ndarray) -> np.ndarray:
        if x.shape[x.ndim - mean.ndim :] != mean.shape:
            raise ValueError("the VecNormalize statistics do not fit the model; pass its own")
        return np.clip((x - mean) / deviation, -clip, clip).astype(np.float32)

    if "" in moments:
        return scale(observations, *moments[""])
    return observations | {key: scale(observations[key], *pair) for key, pair in moments.items()}
