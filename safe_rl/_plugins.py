"""Finds the bounds and estimators that a package defines, so that a new one is one new file."""

import importlib
import pkgutil
from typing import Any


def gather(package: str, attribute: str) -> dict[str, Any]:
    """Import every module of `package`, and return the items of their lists `attribute` by name."""
    found: dict[str, Any] = {}
    for info in pkgutil.iter_modules(importlib.import_module(package).__path__):
        module = importlib.import_module(f"{package}.{info.name}")
        for item in getattr(module, attribute, ()):
            if found.setdefault(item.name, item) is not item:
                raise ValueError(f"{package} defines {item.name!r} twice; rename one")
    return found
