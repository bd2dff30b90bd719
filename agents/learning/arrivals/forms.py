"""Giving episodes from outside the form that an agent's own episodes have, so that they join."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from gymnasium import spaces

from safe_rl import _cells, _spaces, _trees, identity
from safe_rl.data import labelled
from safe_rl.data.episodes import Episodes
from safe_rl.data.returns import ReturnSpec
from safe_rl.data.scoring import readable
from safe_rl.gate.mean_floor import MeanFloor
from safe_rl.objectives.constraints import Constraint
from safe_rl.policies import Policy


def check_kind(episodes: Episodes, policy: Policy) -> None:
    """Refuse episodes of a kind that an agent with this policy cannot learn from."""
    if episodes.sampling_weights is not None:
        raise ValueError("an agent cannot allow for sampling weights; give it every episode")
    if episodes.estimated:
        raise ValueError(
            "these episodes' probabilities were estimated; log those that agent.policy.act gives"
        )
    if episodes.masks is not None and not policy.needs_masks:
        raise ValueError(
            "these episodes have action masks, and the agent's policy ignores them; start the "
            "agent with action_masks=True"
        )


def under_spec(episodes: Episodes, spec: ReturnSpec) -> Episodes:
    """Return the episodes under the agent's definition of the return, after checking them."""
    longest = int(episodes.lengths.max())
    if longest > spec.horizon:
        raise ValueError(
            f"an episode has {longest:,} steps, and the agent's horizon is {spec.horizon:,}; "
            "collect or read the episodes with spec=agent.spec"
        )
    was_cut = episodes.truncated & (episodes.lengths == episodes.spec.horizon)
    if not spec.automatic and episodes.spec.horizon < spec.horizon and was_cut.any():
        raise ValueError(
            f"these episodes were cut after {episodes.spec.horizon:,} steps, and the agent's "
            f"horizon is {spec.horizon:,}; collect or read them with spec=agent.spec"
        )
    return dataclasses.replace(episodes, spec=spec).check()


def in_spaces(episodes: Episodes, policy: Policy) -> Episodes:
    """Return the episodes with their observations and actions in the policy's shapes and types."""
    space = policy.observation_space
    roles = episodes.roles
    if not policy.traits.is_point_mass:
        episodes = readable(policy, episodes)
    if isinstance(space, _cells.Rows):
        observations = episodes.observations
        roles = dict.fromkeys(observations, labelled.FEATURE) | roles
    else:
        observations = observations_in(space, episodes.observations)
    return dataclasses.replace(
        episodes,
        observations=observations,
        unscored=None,
        actions=policy.shaped(episodes.actions),
        observation_space=space,
        action_space=policy.action_space,
        actions_declared=policy.action_labels is not None,
        action_chances=None,
        clipped="mass",
        roles=roles,
    )


def observations_in(space: spaces.Space, batch: _trees.Tree) -> _trees.Tree:
    """Return a batch of observations in the space's own types, with any channels where it has them.

    Raises:
        ValueError: If a value is not finite, or does not fit a space of whole numbers.
    """

    def converted(part: spaces.Space, values: np.ndarray) -> np.ndarray:
        if values.shape[1:] != part.shape:  # an image with its channels last
            values = np.moveaxis(values, -1, 1)
        if values.dtype == part.dtype and values.dtype.kind != "f":
            return values
        with np.errstate(invalid="ignore", over="ignore"):
            typed = values.astype(part.dtype, copy=False)
        fits = np.isfinite(typed) if typed.dtype.kind == "f" else typed == values
        if not fits.all():
            raise ValueError(
                f"an observation holds {values[~fits][0]}, which is not finite or does not fit "
                f"{_spaces.one_line(part)}; fix it"
            )
        return typed

    return _trees.map(converted, space, batch)


def like(episodes: Episodes, held: Episodes) -> Episodes:
    """Return the episodes with a column for each feature that the agent's earlier ones have.

    Raises:
        ValueError: If only one side has units, or if a feature that held numbers now holds text.
    """
    has_units = identity.units(episodes.identities) is not None
    if has_units != (identity.units(held.identities) is not None):
        raise ValueError("only some of this agent's episodes have a unit; give one to all of them")
    if not isinstance(episodes.observation_space, _cells.Rows):
        return episodes
    features = dict(episodes.observations)
    for name, earlier in dict(held.observations).items():
        held_numbers = not _cells.is_text(earlier) and not np.isnan(earlier).all()
        if name not in features:
            features[name] = np.full(len(episodes.rewards), np.nan)
        elif held_numbers and _cells.is_text(features[name]):
            features[name] = _cells.numbers(name, features[name])
    roles = dict.fromkeys(features, labelled.FEATURE) | episodes.roles
    return dataclasses.replace(episodes, observations=features, roles=roles)


def check_constraints(episodes: Episodes, constraints: Sequence[Constraint]) -> None:
    """Refuse episodes that lack a signal or a subgroup's column, or break a signal's limits."""
    for constraint in constraints:
        quantity = MeanFloor(constraint).quantity(episodes.spec)
        quantity.outcome.totals(episodes)
        if quantity.group is not None:
            quantity.group.members(episodes)


def relabelled(episodes: Episodes, first_label: int) -> Episodes:
    """Return a table's episodes with consecutive labels, as collected ones have, and their units.

    A label then names one episode for good, whatever ids later tables use.
    """
    labels = np.uint64(first_label) + np.arange(len(episodes), dtype=np.uint64)
    identities = identity.of_collected(labels, identity.units(episodes.identities))
    return dataclasses.replace(episodes, identities=identities)
