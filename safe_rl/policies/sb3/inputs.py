"""What SB3's vector wrappers do to observations, frozen: VecNormalize, then VecFrameStack."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecNormalize

from safe_rl import _trees
from safe_rl._trees import Tree
from safe_rl.policies.view import View

# A VecNormalize, frozen: {"clip": limit, "moments": {key: [mean, deviation]}}. The keys are those
# of a Dict observation, and any other observation has the one key "".
Statistics = dict[str, Any]


def statistics_of(normaliser: Any) -> Statistics | None:
    """Return a copy of a VecNormalize's observation statistics, or None if it uses none."""
    # A VecNormalize looks up missing attributes in its env, and a loaded one has no env.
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
    """Return the space of one frame, given that of a stack of `depth` frames."""
    if depth == 1:
        return space
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, unstacked(part, depth)) for key, part in space.items()])
    axis = 0 if is_image_space(space) else -1  # a model's images have their channels first
    if not isinstance(space, spaces.Box) or space.shape[axis] % depth:
        raise ValueError(f"the model's observations are not a stack of {depth}; check frame_stack")
    low, high = (np.split(limit, depth, axis)[-1] for limit in (space.low, space.high))
    return spaces.Box(low, high, dtype=low.dtype)


def prepare(view: View, space: spaces.Space, statistics: Statistics | None, depth: int) -> Tree:
    """Return the network's input: normalised, then stacked. `space` is that of one frame."""
    if depth == 1:
        return _normalise(view.observations, statistics)
    frames = _normalise(_trees.take(view.frames, np.s_[:, -depth:]), statistics)
    steps_back = np.arange(depth - 1, -1, -1)
    is_in_episode = steps_back <= np.asarray(view.steps)[:, None]

    def stack(part: spaces.Box, x: np.ndarray) -> np.ndarray:
        is_kept = is_in_episode.reshape(is_in_episode.shape + (1,) * (x.ndim - 2))
        x = np.where(is_kept, x, 0)  # SB3 pads the start of an episode with zeros
        if x.shape[2:] != part.shape:  # an image with its channels last
            x = np.moveaxis(x, -1, 2)
        return np.concatenate(list(x.swapaxes(0, 1)), axis=1 if is_image_space(part) else -1)

    return _trees.map(stack, space, frames)


def _normalise(observations: Tree, statistics: Statistics | None) -> Tree:
    if statistics is None:
        return observations
    clip = statistics["clip"]
    moments = statistics["moments"]
    keys = observations.keys() if isinstance(observations, dict) else {""}
    if not moments.keys() <= keys:
        raise ValueError(
            "the VecNormalize statistics have other keys than the model's observations; pass its "
            "own. A HER model that flattens its goals, as before SB3 1.1, must be trained again"
        )

    def scale(x: np.ndarray, key: str) -> np.ndarray:
        mean, deviation = moments[key]
        if x.shape[x.ndim - mean.ndim :] != mean.shape:
            raise ValueError("the VecNormalize statistics do not fit the model; pass its own")
        return np.clip((x - mean) / deviation, -clip, clip).astype(np.float32)

    if "" in moments:
        return scale(observations, "")
    return observations | {key: scale(observations[key], key) for key in moments}
