"""What an env holds only in order to render. It is no setting, and it cannot be copied."""

import copy
from typing import Any

import gymnasium as gym

# By the package and the name of the class, since neither package need be installed.
_CLASSES = {("pygame", "Surface"), ("pygame", "Clock"), ("gymnasium", "MujocoRenderer")}


def is_for_drawing(thing: Any) -> bool:
    """Return whether an object is a screen, a picture, a frame clock, or a list of pictures."""
    if isinstance(thing, list) and thing:
        thing = thing[0]
    # A class of an extension, such as Box2D's, may have no module.
    package = str(getattr(type(thing), "__module__", "")).partition(".")[0]
    return (package, type(thing).__name__) in _CLASSES


def copy_without_screen(env: gym.Env) -> gym.Env:
    """Return a deep copy of an env, with None for what it draws with, as before its first frame."""
    parts = vars(env.unwrapped).values()
    return copy.deepcopy(env, {id(part): None for part in parts if is_for_drawing(part)})
