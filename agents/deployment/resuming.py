"""Going on from a deployment's record if there is one, for the callback and `safe-rl deploy`."""

import contextlib
from typing import Any

from safe_rl._types import CustomObjects, EnvLike
from safe_rl.agents.deployment import opening
from safe_rl.agents.deployment.safe_deployment import SafeDeployment
from safe_rl.gate.record import Taken
from safe_rl.policies.base import PolicyLike
from safe_rl.storage.database import Location, is_taken


def resume_or_start(
    path: Location,
    incumbent: PolicyLike,
    env: EnvLike | None,
    *,
    custom_objects: CustomObjects | None = None,
    **options: Any,
) -> SafeDeployment:
    """Return the deployment recorded at `path`, or start a new one there if there is no such file.

    An existing record must certify the same thing as these arguments of `SafeDeployment` would.
    """
    if not is_taken(path):
        with contextlib.suppress(Taken):  # another process was quicker
            return SafeDeployment(incumbent, env, path=path, **options)
    asked = SafeDeployment(incumbent, env, **options)
    opening.convert_zip(path)  # `load` would keep some zips in memory, and record nothing
    live = SafeDeployment.load(
        path,
        env,
        custom_objects=custom_objects,
        probe=None if asked.store.settings.probe else False,  # either side may switch it off
        n_envs=options.get("n_envs"),
        n_jobs=options.get("n_jobs"),
    )
    if not live.has_terms_of(asked):
        raise ValueError(f"{path} was made with other settings; pass those, or start a new record")
    return live
