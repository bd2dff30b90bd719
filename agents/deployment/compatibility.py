"""Checking that a candidate fits the env of the incumbent that it is to replace.

A policy from an rl-zoo run carries a recipe: the env's id, its arguments and its wrappers. A test
in an env that differs from the recipe would not be a test of what runs.
"""

from safe_rl.agents.deployment.simulator import Simulator
from safe_rl.env_checks import limits, recipes
from safe_rl.policies import Policy


def for_the_same_env(simulator: Simulator, *, candidate: Policy, incumbent: Policy) -> Policy:
    """Return the candidate as it would be deployed, or raise if it needs another env.

    A candidate with no recipe takes the incumbent's, since it is tested in that env.
    """
    candidate.check_spaces(incumbent.observation_space, incumbent.action_space)
    if candidate.env_recipe and incumbent.env_recipe not in (None, candidate.env_recipe):
        raise ValueError(
            "the two runs differ in their env, its arguments or its wrappers; "
            "compare policies that were trained on the same one, or use run_candidate=True"
        )
    if simulator.env is not None:
        missing = simulator.source(incumbent).lacks(candidate.env_recipe)
        if missing:
            raise ValueError(
                f"the candidate runs under {', '.join(missing)}, and the deployment's env does "
                "not, so a test here would not be of what runs; give the env those wrappers"
            )
    if incumbent.env_recipe and not candidate.env_recipe:
        return candidate.with_provenance(env_recipe=incumbent.env_recipe)
    return candidate


def under_its_own_wrappers(
    simulator: Simulator, *, candidate: Policy, incumbent: Policy
) -> tuple[Policy, tuple[str, ...]]:
    """Check a candidate that will run under its own wrappers, which must not change returns.

    Returns:
        The candidate as it would be deployed, and a note on any wrappers that a server must change.
    """
    new = candidate.env_recipe
    old = incumbent.env_recipe
    if new is None or new == old:
        return for_the_same_env(simulator, candidate=candidate, incumbent=incumbent), ()
    if old:
        is_same_env = (old["id"], old["kwargs"]) == (new["id"], new["kwargs"])
    else:
        # Given the id of the candidate's run, the candidate gets that run's arguments, and an
        # incumbent with no recipe gets none. Any other env is the same for both.
        is_same_env = not (simulator.env == new["id"] and new["kwargs"])
    if not is_same_env:
        raise ValueError(
            "the two differ in their env or its arguments; compare policies for the same one"
        )
    added = simulator.source(incumbent).extra(new)
    dropped = simulator.source(candidate).extra(old)
    for wrapper in added + dropped:
        if not limits.keeps_returns(recipes.wrapper_class(wrapper[0])):
            raise ValueError(
                f"only one of the two runs under {recipes.describe(wrapper)}, which may change "
                "rewards or endings, so returns cannot be compared; give both that wrapper"
            )
    changes = [f"add {recipes.describe(wrapper)}" for wrapper in added]
    changes += [f"drop {recipes.describe(wrapper)}" for wrapper in dropped]
    if not changes:
        return candidate, ()
    note = f"The candidate ran under its own wrappers. To serve it, {' and '.join(changes)}."
    return candidate, (note,)
