"""Choosing the best single action on training episodes, for `rho_minus="best_action"`."""

import numpy as np

from safe_rl.data import labelled
from safe_rl.data.episodes import Episodes
from safe_rl.estimators.design import Design
from safe_rl.estimators.weighted import weighted_mean
from safe_rl.objectives.outcomes import Return
from safe_rl.policies.rules import RulePolicy


def best_action(train: Episodes) -> RulePolicy:
    """Return the policy that always takes the action whose estimate by WIS is highest."""
    if train.actions is None or train.has_densities or train.masks is not None:
        raise ValueError(
            "'best_action' needs a choice among actions that are all allowed in every row; pass a "
            "policy to compare with"
        )
    labels, actions = labelled.labels_of(train)
    starts = train.offsets[:-1]
    first_actions = actions[starts]
    keeps_to_one = np.logical_and.reduceat(actions == first_actions.repeat(train.lengths), starts)
    if not keeps_to_one.any():
        raise ValueError(
            "'best_action' needs episodes that take one action throughout, and the log has none; "
            "pass a policy to compare with"
        )
    shares = Design.of(train).shares(len(train))
    log_weights = np.log(shares) - np.add.reduceat(train.log_probs, starts)
    outcomes = Return(train.spec).normalised(train)

    def estimate(action: int) -> float:
        took_it = keeps_to_one & (first_actions == action)
        return weighted_mean(log_weights[took_it], outcomes[took_it])

    best = max(np.unique(first_actions[keeps_to_one]).tolist(), key=estimate)
    return RulePolicy.always(labels[best], labels).fitted((train.identities,))
