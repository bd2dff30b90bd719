"""Logged actions that are misspelt, or that their probabilities or masks cannot be right for."""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np
import pandas as pd

from safe_rl import _cells
from safe_rl.data.behavior import RESCORE
from safe_rl.data.steps.cells import Steps
from safe_rl.data.steps.rounding import on_grid

_MANY = 15  # distinct values, from which actions count as a range rather than a list
# Past this, actions are a catalogue's ids, of which two may well differ only in their case.
MOST_LABELS = 1000
# Latin accents, and the invisible characters that come with pasted text.
_UNSEEN = re.compile("[\u0300-\u036f\u00ad\u200b-\u200f\u2060\ufeff]")
# Quotes, closing punctuation, and what joins two words. Signs stay: A+ is not A-, nor −1 1.
_PUNCTUATION = re.compile(
    r"""^["'“”‘’]+|["'“”‘’.,;:!。\s]+$"""
    r"""|(?<=[^\W\d_])[\s_\-‐–]+(?=[^\W_])|(?<=\d)[\s_]+(?=[^\W\d_])"""
)


def tidied(steps: Steps, actions: np.ndarray) -> np.ndarray:
    """Text labels without spaces around them. None may be missing, or another's misspelling."""
    labels, codes = _cells.distinct(actions.ravel())
    tidy = [_cells.text(label) for label in labels]
    missing = np.array([label == "" for label in tidy])[codes]
    if not {"nan", "None", "<NA>"}.isdisjoint(tidy):  # gaps that became text, or real labels
        missing |= pd.isna(np.asarray(steps.roles["action"], dtype=object)).ravel()
    steps.refuse(
        "action",
        missing.reshape(actions.shape),
        "is missing; give every row its action, with a label such as none for doing nothing",
    )
    by_frequency = np.argsort(-np.bincount(codes), kind="stable")
    if (pair := alike_spellings(tidy[place] for place in by_frequency)) is not None:
        is_rarer = np.array([label == pair[1] for label in tidy])[codes]
        steps.refuse("action", is_rarer.reshape(actions.shape), misspelt(pair[0]))
    return actions if tidy == labels else _cells.text_array(tidy)[codes].reshape(actions.shape)


def alike_spellings(labels: Iterable[str]) -> tuple[str, str] | None:
    """The first two labels that differ only in case, width, accents, spaces or punctuation."""
    distinct = list(dict.fromkeys(labels))
    by_essence: dict[str, str] = {}
    for label in distinct if len(distinct) <= MOST_LABELS else ():
        plain = _UNSEEN.sub("", unicodedata.normalize("NFKD", label)).casefold()
        first = by_essence.setdefault(_PUNCTUATION.sub("", plain), label)
        if first != label:
            return first, label
    return None


def misspelt(usual: str) -> str:
    """What to say of a label that is nearly another."""
    return (
        f"looks like another spelling of the action {usual!r:.60}; spell them alike, or if they "
        "are two actions, list them all in action_labels (--action-labels)"
    )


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
