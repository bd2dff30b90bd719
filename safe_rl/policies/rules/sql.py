"""Writing rules as a SQL `CASE` expression, for SQLite and PostgreSQL.

Names and labels are quoted, so that they stay text whatever they hold.
"""

import unicodedata
from collections.abc import Sequence

from safe_rl._cells import Cell
from safe_rl.policies.rules.tree import AtMost, Condition, Leaf, OneOf, Tree, written

# The column of uniform numbers by which rules explore. It is not quoted, because SQLite would take
# the quoted name of a missing column for text, and then never explore.
DRAW = "exploration_draw"
_INDENT = "  "
# How a database may hold a boolean, once that is cast to text in lower case.
_SPELLINGS = {True: ("1", "1.0", "true", "yes"), False: ("0", "0.0", "false", "no")}


def literal(value: Cell) -> str:
    """Return a text, a number or a boolean as a SQL constant."""
    if isinstance(value, str):
        return _quoted(value, "'")
    return written(value).upper() if isinstance(value, bool) else written(value)


def _quoted(text: str, quote: str) -> str:
    if "\0" in text:
        raise ValueError(f"{text!r:.60} holds a NUL character, which SQL cannot; export JSON")
    return quote + text.replace(quote, 2 * quote) + quote


def case(tree: Tree, table: str | None) -> str:
    """Return the expression that gives the action of a tree."""
    if isinstance(tree, Leaf):
        return literal(tree.action)
    when = f"WHEN {_condition(tree.condition, table)}"
    return _case([(when, tree.then)], tree.otherwise, table)


def exploring_case(tree: Tree, table: str | None, labels: Sequence[Cell], share: float) -> str:
    """Return the expression in which a draw below `share` picks among all the actions evenly."""
    branches = [
        (f"WHEN CAST({DRAW} AS DOUBLE PRECISION) < {share * (number / len(labels))!r}", Leaf(label))
        for number, label in enumerate(labels, start=1)
    ]
    return _case(branches, tree, table)


def _case(branches: Sequence[tuple[str, Tree]], otherwise: Tree, table: str | None) -> str:
    lines = [f"{when} THEN {_nested(tree, table)}" for when, tree in branches]
    lines.append(f"ELSE {_nested(otherwise, table)}")
    return "\n".join(["CASE", *(_INDENT + line for line in lines), "END"])


def _nested(tree: Tree, table: str | None) -> str:
    """Return a tree's expression on one line. Indenting it could alter a label's line breaks."""
    if isinstance(tree, Leaf):
        return literal(tree.action)
    then = _nested(tree.then, table)
    otherwise = _nested(tree.otherwise, table)
    return f"CASE WHEN {_condition(tree.condition, table)} THEN {then} ELSE {otherwise} END"


def _condition(condition: Condition, table: str | None) -> str:
    """Return a condition. Where it gives NULL, a `CASE` goes on to its `ELSE`."""
    column = _quoted(condition.feature, '"')
    if table is not None:
        column = _quoted(table, '"') + "." + column
    text = f"TRIM(CAST({column} AS TEXT))"
    if isinstance(condition, AtMost):
        test = f"<= {literal(condition.value)}"
    elif condition.reads_text or isinstance(condition.values[0], bool):
        return _text_condition(condition, text)
    else:
        test = f"IN ({', '.join(map(literal, condition.values))})"
    # A table that was imported from a file may hold its numbers as text, and its gaps as ''.
    test = f"CAST({column} AS DOUBLE PRECISION) {test}"
    return (
        f"(COALESCE({text}, '') = '' OR {test})"
        if condition.missing
        else f"{text} <> '' AND {test}"
    )


def _text_condition(condition: OneOf, cell: str) -> str:
    accepted: list[str] = []
    for value in condition.values:
        if isinstance(value, bool):
            accepted += _SPELLINGS[value]
        else:  # the policy takes an accent as the same whether or not it is a character of its own
            accepted += dict.fromkeys([str(value), unicodedata.normalize("NFD", str(value))])
    if not condition.reads_text:
        cell = f"LOWER({cell})"
    if condition.missing:
        cell = f"COALESCE({cell}, '')"
        accepted.append("")
    return f"{cell} IN ({', '.join(map(literal, accepted))})"
