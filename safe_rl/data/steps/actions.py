"""Refusing logged actions that are misspelt, clipped, or forbidden by their own masks."""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np
import pandas as pd

from safe_rl import _cells
from safe_rl.data.scoring import RESCORE
from safe_rl.data.steps.cells import Steps
from safe_rl.data.steps.rounding import on_grid

# With more distinct actions than this round number, they are taken for a catalogue's ids, of which
# two may well differ only in their case.
MOST_LABELS = 1000
# Latin accents, and the invisible characters that come with pasted text.
_INVISIBLE = re.compile("[\u0300-\u036f\u00ad\u200b-\u200f\u2060\ufeff]")
# Quotes, closing punctuation, and what joins two words. Signs stay: A+ is not A-, nor −1 1.
_PUNCTUATION = re.compile(
    r"""^["'“”‘’]+|["'“”‘’.,;:!。\s]+$"""
    r"""|(?<=[^\W\d_])[\s_\-‐–]+(?=[^\W_])|(?<=\d)[\s_]+(?=[^\W\d_])"""
)

# The test for clipping is a heuristic. Its figures trade missing a clipped log against refusing a
# short list of prices or doses, of which the least or the greatest is simply popular.
_VALUES_OF_A_RANGE = 15  # so many values between the edges make a range, even if they repeat
_VALUES_OF_A_SCATTER = 5  # and so do this many, if they hardly repeat
_HARDLY_REPEATS = 1.5  # the mean count of such values
_NEIGHBOURS = 10  # the values next to an edge, with whose counts the edge's count is compared
_DEVIATIONS = 4  # the Poisson standard deviations by which an edge must stand out


def tidied(steps: Steps, actions: np.ndarray) -> np.ndarray:
    """Return text actions without spaces around them, and refuse a missing or misspelt one."""
    labels, codes = _cells.distinct(actions.ravel())
    tidy = [_cells.text(label) for label in labels]

    is_missing = np.array([label == "" for label in tidy])[codes]
    if not {"nan", "None", "<NA>"}.isdisjoint(tidy):  # gaps that became text, or real labels
        is_missing |= pd.isna(np.asarray(steps.roles["action"], dtype=object)).ravel()
    steps.refuse(
        "action",
        is_missing.reshape(actions.shape),
        "is missing; give every row its action, with a label such as none for doing nothing",
    )

    by_frequency = np.argsort(-np.bincount(codes), kind="stable")
    pair = alike_spellings(tidy[code] for code in by_frequency)
    if pair is not None:
        usual, rarer = pair
        is_rarer = np.array([label == rarer for label in tidy])[codes]
        steps.refuse("action", is_rarer.reshape(actions.shape), misspelt(usual))
    return actions if tidy == labels else _cells.text_array(tidy)[codes].reshape(actions.shape)


def alike_spellings(labels: Iterable[str]) -> tuple[str, str] | None:
    """Return the first two labels that differ only in case, width, accents or punctuation."""
    distinct = list(dict.fromkeys(labels))
    if len(distinct) > MOST_LABELS:
        return None
    by_bare_spelling: dict[str, str] = {}
    for label in distinct:
        plain = _INVISIBLE.sub("", unicodedata.normalize("NFKD", label)).casefold()
        first = by_bare_spelling.setdefault(_PUNCTUATION.sub("", plain), label)
        if first != label:
            return first, label
    return None


def misspelt(usual: str) -> str:
    """Return the end of the error message for a label that is nearly the label `usual`."""
    return (
        f"looks like another spelling of the action {usual!r:.60}; spell them alike, or if they "
        "are two actions, list them all in action_labels (--action-labels)"
    )


def refuse_clipped(steps: Steps, actions: np.ndarray) -> None:
    """Refuse real-valued actions that pile up at their least or greatest value.

    Clipping leaves them so. A candidate that is a column has no Box to show where the edges are,
    so the pile is the only sign.
    """
    for column in actions.reshape(len(actions), -1).T:
        values, counts = np.unique(column, return_counts=True)
        inner_counts = counts[1:-1]
        if not _is_a_range(values, inner_counts):
            continue
        edges = ((0, inner_counts[:_NEIGHBOURS]), (-1, inner_counts[-_NEIGHBOURS:]))
        for edge, neighbours in edges:
            usual = neighbours.max()
            if counts[edge] > usual + _DEVIATIONS * np.sqrt(usual - 1):
                steps.refuse(
                    "action",
                    column == values[edge],
                    f"is an edge at which {counts[edge]:,} actions lie, so they look clipped, and "
                    f"the raw draw's density, as SB3 gives it, would cause false passes. {RESCORE}."
                    " If the log's and the candidate's columns are both densities of the raw draw, "
                    "declare clipped='draw'",
                )


def _is_a_range(values: np.ndarray, inner_counts: np.ndarray) -> bool:
    """Return whether distinct actions look like draws from a range, and not from a short list."""
    if not len(inner_counts) or not (values % 1).any():
        return False
    if len(inner_counts) >= _VALUES_OF_A_RANGE:
        return True
    has_long_decimals = not on_grid(values, 10_000).all()
    is_varied = len(inner_counts) >= _VALUES_OF_A_SCATTER or has_long_decimals
    return is_varied and inner_counts.mean() < _HARDLY_REPEATS


def masks(steps: Steps, actions: np.ndarray | None) -> np.ndarray | None:
    """Return which actions were allowed at each step, and refuse an action that was not."""
    if "action_masks" not in steps.roles:
        return None
    allowed = steps.flags("action_masks")
    if actions is not None and actions.dtype.kind in "biuf" and actions[:1].size == 1:
        table = allowed.reshape(len(allowed), -1)
        taken = actions.ravel()
        steps.refuse("action", ~np.isin(taken, np.arange(table.shape[1])), "has no mask column")
        steps.refuse(
            "action",
            ~table[np.arange(len(table)), taken.astype(int)],
            "is forbidden by its own mask; log the mask that the policy was given, "
            "with 1 for an allowed action",
        )
    return allowed
