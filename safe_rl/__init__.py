"""Deploy a policy only when a high-confidence lower bound on its return clears a baseline.

Importing the package registers its environments with Gymnasium. Everything else loads on first
use. The public names are listed in `__init__.pyi`, which both `lazy_loader` and type checkers read.
"""

from safe_rl._startup import guarded_import

with guarded_import():
    import lazy_loader

    from safe_rl import envs  # noqa: F401  (imported in order to register the environments)

    __getattr__, __dir__, _names_in_stub = lazy_loader.attach_stub(__name__, __file__)

# These subpackages can be reached as attributes, but `from safe_rl import *` leaves them out.
_NOT_EXPORTED = ("agents", "estimators", "policies", "report")
__all__ = [name for name in _names_in_stub if name not in _NOT_EXPORTED]
