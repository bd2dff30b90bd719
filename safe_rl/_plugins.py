"""Tables whose rows live in a package's own files, so that a new row is one new file."""

import importlib
import pkgutil
from typing import Any


def gather(package: str, attribute: str) -> dict[str, Any]:
    """What each module of the package lists under `attribute`, by its `name`."""
    found: dict[str, Any] = {}
    for info in pkgutil.iter_modules(importlib.import_module(package).__path__):
        for row in getattr(importlib.import_module(f"{package}.{info.name}"), attribute, ()):
            if found.setdefault(row.name, row) is not row:
                raise ValueError(f"{package} defines {row.name!r} twice; rename one")
    return found
