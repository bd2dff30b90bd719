"""Logged actions that their probabilities or masks cannot be right for."""

import numpy as np

from safe_rl.data.behavior import RESCORE
from safe_rl.data.steps.cells import Steps
from safe_rl.data.steps.rounding import on_grid

_MANY = 15  # distinct values, from which actions count as a range rather than a list


def refuse_clipped(steps: Steps, actions: np.ndarray) -> None:
    """Refuse real numbers that pile up at their least or greatest value, as clipping leaves them.

    A candidate that is a column has no Box to show where the edges are.
    """
    for column in actions.reshape(len(actions), -1).T:
        values, counts = np.unique(column, return_counts=True)
        inner = counts[1:-1]
        if not len(inner) or not (values % 1).any():
            continue
        scattered = inner.mean() < 1.5 and (len(inner) >= 5 or not on_grid(values, 10_000).all())
        for end, near in ((0, inner[:10].max()), (-1, inner[-10:].max())):
            if (scattered or len(inner) >= _MANY) and counts[end] > near + 4 * np.sqrt(near - 1):
                steps.refuse(
                    "action",
                    column == values[end],
                    f"is an edge at which {counts[end]:,} actions lie, so they look clipped, and "
                    f"the raw draw's density, as SB3 gives it, would cause false passes. {RESCORE}."
                    " If the log's and the candidate's columns are both densities of the raw draw, "
                    "declare clipped='draw'",
                )


def masks(steps: Steps, actions: np.ndarray | None) -> np.ndarray | None:
    """Which actions were allowed. The one taken must be among them."""
    if "action_masks" not in steps.roles:
        return None
    allowed = steps.flags("action_masks")
    if actions is not None and actions.dtype.kind in "biuf" and actions[:1].size == 1:
        table, taken = allowed.reshape(len(allowed), -1), actions.ravel()
        steps.refuse("action", ~np.isin(taken, np.arange(table.shape[1])), "has no mask column")
        steps.refuse(
            "action",
            ~table[np.arange(len(table)), taken.astype(int)],
            "is forbidden by its own mask; log the mask that the policy was given, "
            "with 1 for an allowed action",
        )
    return allowed
