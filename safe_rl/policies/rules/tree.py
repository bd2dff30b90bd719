"""A decision tree over a table's raw cells, with its text and its form as JSON.

The keys of that form are part of the stored format, and docs/analysis.md describes them.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from safe_rl import _cells, _checks
from safe_rl._cells import Cell, Table
from safe_rl.policies.rows.encoding import feature_column

_DEEPEST = 20  # far beyond what anyone can read, and far within Python's limit on recursion
_INDENT = "    "


@dataclass(frozen=True)
class AtMost:
    """`AtMost` holds for a number up to `value`, and for a gap if `missing` is true."""

    feature: str
    value: float
    missing: bool

    def holds(self, rows: Table) -> np.ndarray:
        """Flag the rows that meet the condition."""
        values = _cells.numbers(self.feature, feature_column(rows, self.feature))
        return np.where(np.isnan(values), self.missing, values <= self.value)

    def __str__(self) -> str:
        return f"{self.feature} <= {written(self.value)}{_or_missing(self.missing)}"

    def to_state(self) -> dict[str, Any]:
        """Return the condition as plain values."""
        return {"feature": self.feature, "at_most": self.value, "missing": self.missing}


@dataclass(frozen=True)
class OneOf:
    """`OneOf` holds for a cell among `values`, and for a gap if `missing` is true.

    The values are all texts, all numbers or all booleans, and cells are read as that kind.
    """

    feature: str
    values: tuple[Cell, ...]
    missing: bool

    @property
    def reads_text(self) -> bool:
        """Whether cells are read as text. With no values, only their gaps matter."""
        return all(isinstance(value, str) for value in self.values)

    def holds(self, rows: Table) -> np.ndarray:
        """Flag the rows that meet the condition."""
        cells = feature_column(rows, self.feature)
        if not self.reads_text:
            values = _cells.numbers(self.feature, cells)
            return np.where(np.isnan(values), self.missing, np.isin(values, self.values))
        levels, codes = _cells.distinct(cells)
        accepted = {*self.values, ""} if self.missing else set(self.values)
        # A log may hold the code "02134" as the number 2134, and must be treated as the text is.
        numbers = {_cells.number(value) for value in self.values} - {None}
        is_met = [
            _cells.text(level) in accepted or (isinstance(level, Real) and level in numbers)
            for level in levels
        ]
        return np.array(is_met, dtype=bool)[codes]

    def __str__(self) -> str:
        if not self.values:
            return f"{self.feature} is missing"
        listed = " or ".join(map(written, self.values))
        return f"{self.feature} is {listed}{_or_missing(self.missing)}"

    def to_state(self) -> dict[str, Any]:
        """Return the condition as plain values."""
        return {"feature": self.feature, "one_of": list(self.values), "missing": self.missing}


Condition: TypeAlias = AtMost | OneOf


@dataclass(frozen=True)
class Leaf:
    """A `Leaf` takes one action, given by its label."""

    action: Cell


@dataclass(frozen=True)
class Split:
    """A `Split` sends the rows that meet its condition one way, and all others the other way."""

    condition: Condition
    then: "Tree"
    otherwise: "Tree"


Tree: TypeAlias = Leaf | Split


def written(value: Cell) -> str:
    """Return a value as rules show it: text in quotes, and a whole number without its ".0"."""
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return repr(int(value) if is_whole else value)


def _or_missing(missing: bool) -> str:
    return " or missing" if missing else ""


def choices(tree: Tree, rows: Table, labels: Sequence[Cell], n_rows: int) -> np.ndarray:
    """Return the position among `labels` of the action that each row gets."""
    if isinstance(tree, Leaf):
        return np.full(n_rows, labels.index(tree.action))
    return np.where(
        tree.condition.holds(rows),
        choices(tree.then, rows, labels, n_rows),
        choices(tree.otherwise, rows, labels, n_rows),
    )


def conditions(tree: Tree) -> Iterator[Condition]:
    """Yield every condition of a tree, from its root down."""
    if isinstance(tree, Split):
        yield tree.condition
        yield from conditions(tree.then)
        yield from conditions(tree.otherwise)


def check_spellings(tree: Tree, rows: Table) -> None:
    """Refuse a value that no row has, if some row has it in another letter case."""
    for condition in conditions(tree):
        if isinstance(condition, OneOf) and condition.values and condition.reads_text:
            levels, _ = _cells.distinct(feature_column(rows, condition.feature))
            occurring = {_cells.text(level) for level in levels}
            by_folded = {_cells.fold(level): level for level in occurring}
            for value in condition.values:
                if value not in occurring and _cells.fold(value) in by_folded:
                    raise ValueError(
                        f"the rules list {value!r} for {condition.feature}, which the log writes "
                        f"as {by_folded[_cells.fold(value)]!r}; spell it as the log does"
                    )


def lines(tree: Tree) -> list[str]:
    """Return a tree as indented lines of "if" and "else"."""
    if isinstance(tree, Leaf):
        return [written(tree.action)]
    return [*_branch(f"if {tree.condition}:", tree.then), *_branch("else:", tree.otherwise)]


def _branch(heading: str, tree: Tree) -> list[str]:
    if isinstance(tree, Leaf):
        return [f"{heading} {written(tree.action)}"]
    return [heading, *(_INDENT + line for line in lines(tree))]


def to_state(tree: Tree) -> dict[str, Any]:
    """Return a tree as plain values, which `from_state` reads."""
    if isinstance(tree, Leaf):
        return {"action": tree.action}
    return {
        "if": tree.condition.to_state(),
        "then": to_state(tree.then),
        "else": to_state(tree.otherwise),
    }


def from_state(state: Any, labels: Sequence[Cell], depth: int = 0) -> Tree:
    """Return the tree that plain values describe, after checking them. A user may write these."""
    keys = set(state) if isinstance(state, Mapping) else set()
    if keys == {"action"}:
        [place] = _cells.places([state["action"]], labels)
        if place < 0:
            raise ValueError(f"the action {state['action']!r} is not among {list(labels)!s:.200}")
        return Leaf(labels[place])
    if keys != {"if", "then", "else"}:
        raise ValueError(f"a rule is {state!r:.80}; give it 'action', or 'if', 'then' and 'else'")
    if depth >= _DEEPEST:
        raise ValueError(f"rules may be nested at most {_DEEPEST} deep")
    return Split(
        condition=_condition_from_state(state["if"]),
        then=from_state(state["then"], labels, depth + 1),
        otherwise=from_state(state["else"], labels, depth + 1),
    )


def _condition_from_state(state: Any) -> Condition:
    keys = set(state) - {"missing"} if isinstance(state, Mapping) else set()
    is_known = keys in ({"feature", "at_most"}, {"feature", "one_of"})
    if not is_known or not isinstance(state["feature"], str):
        raise ValueError(
            f"a condition is {state!r:.80}; give it a 'feature', and 'at_most' or 'one_of'"
        )
    missing = _checks.flag("missing", state.get("missing", False))
    if "at_most" in state:
        return AtMost(state["feature"], _checks.finite("at_most", state["at_most"]), missing)
    values = state["one_of"]
    if not isinstance(values, list | tuple) or not (values or missing):
        raise ValueError(f"one_of is {values!r:.80}; pass a list of values")
    return OneOf(state["feature"], _of_one_kind(values), missing)


def _of_one_kind(values: Sequence[Any]) -> tuple[Cell, ...]:
    """Return values as all texts, all booleans or all numbers, or refuse them."""
    if all(isinstance(value, str) for value in values):
        texts = tuple(map(_cells.text, values))
        if "" in texts:
            raise ValueError("one_of holds an empty text, which is a gap; set 'missing' instead")
        return texts
    if all(isinstance(value, bool) for value in values):
        return tuple(values)
    return tuple(_checks.finite("a value of one_of", value) for value in values)
