"""Reading SB3's zips and VecNormalize files, including those saved under the old `gym`.

SB3's own `load` is avoided: it reseeds the global generators, and cannot read `gym`'s spaces.
"""

import base64
import io
import json
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

# The attributes of a model that describe its network.
_NEEDED = ("policy_class", "policy_kwargs", "observation_space", "action_space", "use_sde")
# From these, `normalisers.py` tells whether the model was trained under a VecNormalize.
_CLUES = ("_last_obs", "_last_original_obs", "num_timesteps", "buffer_size")


class _Ignored:
    """An `_Ignored` stands in for a space's generator, whose pickles differ between versions."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


class _Unpickler(pickle.Unpickler):
    """An `_Unpickler` reads the old `gym`'s spaces as Gymnasium's, and skips generators."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith(("numpy.random", "gym.utils.seeding")):
            return _Ignored
        if module.startswith("gym.spaces"):
            module = "gymnasium" + module.removeprefix("gym")
        return super().find_class(module, name)


def _unpickle(content: bytes, what: str) -> Any:
    """Return the object in a pickle that the user trusts. An error names it as `what`."""
    try:
        return _Unpickler(io.BytesIO(content)).load()
    except ModuleNotFoundError as error:
        raise ValueError(f"{what} needs the package {error.name}; install it") from error
    except Exception as error:  # a damaged pickle can raise anything
        raise ValueError(
            f"{what} cannot be read ({error}); restore it, or replace it through custom_objects"
        ) from error


def read_pickle(path: Path) -> Any:
    """Return the object in a pickle file that the user trusts."""
    return _unpickle(path.read_bytes(), str(path))


def read_model(path: Path, custom_objects: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    """Return the attributes that describe a saved model's network, and that network's weights."""
    try:
        with zipfile.ZipFile(path) as archive:
            saved = json.loads(archive.read("data"))
            weights_file = io.BytesIO(archive.read("policy.pth"))
            weights = torch.load(weights_file, map_location="cpu", weights_only=True)
    except Exception as error:
        raise ValueError(
            f"{path} is damaged or is not an SB3 model's zip; check the file"
        ) from error
    attributes = {}
    for key in _NEEDED + _CLUES:
        value = custom_objects.get(key, saved.get(key))
        if isinstance(value, dict) and ":serialized:" in value:
            value = _unpickle(base64.b64decode(value[":serialized:"]), f"the {key} of {path}")
        attributes[key] = value
    return attributes, weights
