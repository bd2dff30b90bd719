"""`RulePolicy`, which acts by a shallow decision tree over raw features."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from safe_rl import _cells, _checks
from safe_rl._cells import Cell, Rows
from safe_rl._types import CustomObjects, PathLike
from safe_rl.policies.base import Policy
from safe_rl.policies.distributions import Categorical
from safe_rl.policies.rows.labels import check_env_actions, checked_labels
from safe_rl.policies.rules import sql, tree
from safe_rl.policies.view import View
from safe_rl.storage import archive

_JSON_VERSION = 1


def check_export_path(path: PathLike) -> None:
    """Refuse a file whose ending is of no form that rules can be exported in."""
    if Path(path).suffix.lower() not in (".sql", ".json"):
        raise ValueError(f"a RulePolicy exports as .sql or .json, and not as {Path(path).name}")


class RulePolicy(Policy):
    """A `RulePolicy` picks an action by a few rules on a raw row. Printing it shows them.

    `improve("RulePolicy", data, ...)` searches for one. You can also write one yourself.

    Args:
        rules: Either `{"action": label}`, or `{"if": condition, "then": rules, "else": rules}`.
            A condition has a "feature", and "at_most" with a number or "one_of" with a list. A gap
            meets it only if it also has `"missing": True`.
        actions: The labels of all the actions, as the log writes them.
        exploration: The share of rows that get an action drawn evenly from all of them instead.

    Attributes:
        tree: The rules, as objects.

    Examples:
        >>> import safe_rl as srl
        >>> young = {"feature": "age", "at_most": 40}
        >>> rules = {"if": young, "then": {"action": "email"}, "else": {"action": "letter"}}
        >>> policy = srl.RulePolicy(rules, ["email", "letter"])
        >>> print(policy)
        if age <= 40: 'email'
        else: 'letter'
        >>> policy.act({"age": None}).action, policy.to_sql().split()[0]
        ('letter', 'CASE')
    """

    def __init__(
        self, rules: Mapping[str, object], actions: Sequence[Cell], *, exploration: float = 0.0
    ) -> None:
        self._labels = checked_labels("actions", actions)
        super().__init__(Rows(), spaces.Discrete(len(self._labels)))
        self.tree = tree.from_state(rules, self._labels)
        self.exploration = _checks.fraction("exploration", exploration, closed=True)
        self._declare(action_labels=self._labels, deterministic=not self.exploration)

    @classmethod
    def always(cls, action: Cell, actions: Sequence[Cell]) -> "RulePolicy":
        """Return the policy that always takes one action.

        Args:
            action: Its label.
            actions: The labels of all the actions.
        """
        return cls({"action": action}, actions)

    @property
    def only_action(self) -> Cell | None:
        """The action that the policy always takes, or None if it takes several."""
        is_constant = isinstance(self.tree, tree.Leaf) and not self.exploration
        return self.tree.action if is_constant else None  # type: ignore[union-attr]

    @property
    def features(self) -> list[str]:
        """The names of the cells that the rules read."""
        return list(dict.fromkeys(condition.feature for condition in tree.conditions(self.tree)))

    def check_spaces(
        self, observation_space: spaces.Space | None, action_space: spaces.Space | None
    ) -> None:
        check_env_actions(self._labels, observation_space, action_space)

    def at(self, view: View) -> Categorical:
        rows = _cells.named(view.observations)
        chosen = tree.choices(self.tree, rows, self._labels, len(view))
        of_chosen, of_others = self._probabilities
        is_chosen = chosen[:, None] == np.arange(len(self._labels))
        return Categorical(probs=np.where(is_chosen, of_chosen, of_others), open_ended=True)

    @property
    def _probabilities(self) -> tuple[float, float]:
        """The probability of the action that the rules give, and that of each other action."""
        of_others = self.exploration / len(self._labels)
        return 1 - self.exploration + of_others, of_others

    def __str__(self) -> str:
        lines = tree.lines(self.tree)
        if isinstance(self.tree, tree.Leaf):
            lines = [f"always {lines[0]}"]
        if self.exploration:
            lines.append(f"but {100 * self.exploration:.6g}% of rows get an action drawn at random")
        return "\n".join(lines)

    # Ways out of Python

    def to_sql(self, *, table: str | None = None) -> str:
        """Return a SQL expression for a row's action, which SQLite and PostgreSQL can run.

        If the policy explores, the row needs a column `exploration_draw`, with a fresh uniform
        number in [0, 1).

        Args:
            table: A name to put before each column's. With it, SQLite refuses a column that is
                missing, where it would otherwise take the name for text.
        """
        if self.exploration:
            return sql.exploring_case(self.tree, table, self._labels, self.exploration)
        return sql.case(self.tree, table)

    def probability_sql(self, *, table: str | None = None) -> str:
        """Return a SQL expression for the probability of the action that `to_sql` gives, to log.

        Args:
            table: As in `to_sql`.
        """
        if not self.exploration:
            return "1.0"
        of_chosen, of_others = self._probabilities
        follows_rules = f"({self.to_sql(table=table)}) = ({sql.case(self.tree, table)})"
        return f"CASE WHEN {follows_rules} THEN {of_chosen!r} ELSE {of_others!r} END"

    def to_json(self) -> str:
        """Return the rules, the actions and the share of exploration as JSON."""
        heading = {"version": _JSON_VERSION, "fingerprint": self.fingerprint}
        return json.dumps(heading | self._state(), indent=2, ensure_ascii=False)

    @classmethod
    def from_json(cls, text: str) -> "RulePolicy":
        """Return the policy that `to_json` described.

        JSON does not say which episodes the rules were fitted on, so no gate can refuse those.

        Args:
            text: The JSON.
        """
        state = json.loads(text)
        if not isinstance(state, dict) or state.get("version") != _JSON_VERSION:
            raise ValueError(f"this JSON does not hold rules of version {_JSON_VERSION}")
        exploration = state.get("exploration", 0.0)
        policy = cls(state.get("rules", {}), state.get("actions", []), exploration=exploration)
        if state.get("fingerprint", policy.fingerprint) != policy.fingerprint:
            raise ValueError(
                "these rules have changed since they were exported; remove the fingerprint, and "
                "test them as a new policy"
            )
        return policy

    def export(self, path: PathLike) -> None:
        """Write `to_sql` or `to_json` to a file.

        Args:
            path: The file to write, which ends in ".sql" or ".json".
        """
        with archive.atomic(path) as scratch:
            scratch.write_bytes(self.exported(path))

    def exported(self, path: PathLike) -> bytes:
        """Return what `export` would write.

        Args:
            path: The file, whose ending gives the form.
        """
        check_export_path(path)
        text = self.to_sql() if Path(path).suffix.lower() == ".sql" else self.to_json()
        return f"{text}\n".encode()

    # The stored form

    def _state(self) -> dict[str, Any]:
        return {
            "actions": list(self._labels),
            "exploration": self.exploration,
            "rules": tree.to_state(self.tree),
        }

    @classmethod
    def rebuild(cls, state: dict[str, Any], custom_objects: CustomObjects) -> Policy:
        return cls(state["rules"], state["actions"], exploration=state["exploration"])
