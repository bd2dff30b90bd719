"""Anything that gives action probabilities, as a policy."""

import contextlib
import copy
import pickle
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from safe_rl import _cells
from safe_rl._cells import Cell, Rows, Table
from safe_rl._types import CustomObjects
from safe_rl.policies.base import Policy
from safe_rl.policies.distributions import Categorical
from safe_rl.policies.rows.conduct import Conduct, Probes
from safe_rl.policies.rows.content import content_hash, hash_in_format_2
from safe_rl.policies.rows.encoding import pick

if TYPE_CHECKING:
    import pandas as pd

_TOLERANCE = 1e-4  # of a row's sum: room for float32


def from_function(
    function: Callable[["pd.DataFrame"], ArrayLike],
    *,
    labels: Sequence[Cell] | np.ndarray | None = None,
    features: Sequence[str] | None = None,
) -> Policy:
    """The policy that draws its actions with the probabilities that a function gives.

    A model's method is copied with its model, so fitting that again changes nothing here. The gate
    cannot see what it was fitted on: test it on other episodes.

    A file holds no code. Loading it takes the function again, which must then act as this one did
    on made-up rows that span the features it has scored.

    Args:
        function: From a DataFrame of features, with NaN for gaps, to a row of probabilities for
            each of its rows. A classifier's `predict_proba` will do.
        labels: The action of each column, as the log writes it. By default they are a classifier's
            `classes_`, and otherwise the numbers from 0.
        features: The columns to give it, in order. By default they are a scikit-learn model's
            `feature_names_in_`, and otherwise all the log's features.

    Examples:
        >>> import numpy as np, safe_rl as srl
        >>> def by_age(rows):
        ...     return np.where(rows[["age"]] < 40, [1.0, 0.0], [0.0, 1.0])
        >>> srl.from_function(by_age, labels=["email", "letter"]).act({"age": 70}).action
        'letter'
    """
    if not callable(function):
        raise ValueError(f"got a {type(function).__name__}; pass a function, such as predict_proba")
    model = getattr(function, "__self__", None)
    labels = getattr(model, "classes_", None) if labels is None else labels
    features = getattr(model, "feature_names_in_", None) if features is None else features
    with contextlib.suppress(TypeError, pickle.PickleError):  # a lock or a connection has no copy
        function = copy.deepcopy(function)
    names = None if features is None else [str(name) for name in np.atleast_1d(features)]
    return FunctionPolicy(function, None if labels is None else _checked(labels), names)


def _checked(labels: Any) -> tuple[Cell, ...]:
    found = tuple(x.item() if isinstance(x, np.generic) else x for x in labels)
    is_plain = all(isinstance(label, Cell) for label in found) and not isinstance(labels, str)
    if not (found and is_plain and len(set(map(_cells.text, found))) == len(found)):
        raise ValueError(f"labels is {labels!r:.100}; list each action once, as text or a number")
    return found


class FunctionPolicy(Policy):
    """Built by `from_function`. Its file holds no code, so loading it takes the function again."""

    def __init__(
        self, function: Any, labels: tuple[Cell, ...] | None, features: list[str] | None
    ) -> None:
        super().__init__(Rows(), spaces.Discrete(len(labels or [0])))
        self.features = features
        self._declare(action_labels=labels)
        self._function = function
        self._content = content_hash(function)
        self._name = self._content  # in the fingerprint; a loaded policy keeps that of its file
        self._conduct = Conduct()

    def check_spaces(
        self, observation_space: spaces.Space | None, action_space: spaces.Space | None
    ) -> None:
        """Any observations make a DataFrame. Its labels must be an env's own actions."""
        if action_space is None or isinstance(observation_space, Rows):
            return
        numbers = (
            tuple(range(int(action_space.n))) if isinstance(action_space, spaces.Discrete) else ()
        )
        if not numbers or (self.action_labels or numbers) != numbers:
            raise ValueError(
                f"the function's labels {self.action_labels} are not the env's actions, "
                f"{action_space}; give a column for each of those, in order"
            )

    def distribution(self, observations: Any) -> Categorical:
        frame = self._frame(_cells.named(observations))
        probs = self._probs(frame.copy(deep=False))  # the function may add columns to its frame
        self._conduct.note(frame, self._answer)
        return Categorical(probs=probs, open_ended=self.action_labels is not None)

    def _answer(self, rows: Table) -> np.ndarray:
        return self._probs(self._frame(rows))

    def _probs(self, frame: "pd.DataFrame") -> np.ndarray:
        """The function's answer, checked, with its columns in the order of the labels."""
        answer = self._function(frame)
        labels = self.action_labels
        if labels and set(getattr(answer, "columns", ())) == set(labels):
            answer = answer[list(labels)]
        try:
            probs = np.asarray(answer, dtype=float)
        except (TypeError, ValueError) as error:
            raise ValueError(
                "the function must give probabilities, as predict_proba does"
            ) from error
        if probs.ndim != 2 or probs.shape != (len(frame), len(labels or probs.T)):
            raise ValueError(
                f"the function gives shape {probs.shape} for {len(frame)} rows and the labels "
                f"{labels}; it must give a column of probabilities for each, as predict_proba does"
            )
        sums = probs.sum(axis=1)
        if not (sound := (np.abs(sums - 1) <= _TOLERANCE) & (probs >= 0).all(axis=1)).all():
            row = int(sound.argmin())
            raise ValueError(
                f"the function's probabilities must be at least 0 and sum to 1 in each row, but it "
                f"gives {probs[row].round(6).tolist()!s:.100}, with a sum of {sums[row]:g}"
            )
        return probs / sums[:, None]

    def _frame(self, rows: Table) -> "pd.DataFrame":
        import pandas as pd

        def restored(cells: np.ndarray) -> Any:
            if cells.dtype.kind not in "UO":
                return cells
            series = pd.Series(cells, dtype=object)
            return series.mask(series.isna() | series.isin([""]), np.nan).infer_objects()

        return pd.DataFrame({name: restored(pick(rows, name)) for name in self.features or rows})

    def _fingerprinted(self) -> dict[str, Any]:
        return {"function": self._name, "labels": self.action_labels, "features": self.features}

    def _state(self) -> dict[str, Any]:
        probes = [each.to_state() for each in self._conduct.probes(self._answer)]
        return self._fingerprinted() | {"content": self._content, "probes": probes}

    @classmethod
    def rebuild(cls, state: dict[str, Any], custom_objects: CustomObjects) -> Policy:
        offered = [given for given in custom_objects.values() if isinstance(given, cls)]
        if not offered:
            raise ValueError(
                "the policy holds a function, which is not stored; pass the same one as "
                "custom_objects={'model': from_function(...)}"
            )
        probes = [Probes.from_state(each) for each in state.get("probes", ())]
        offered.sort(key=lambda given: given._content != state.get("content"))  # its very own first
        for given in offered:
            if given._is_stored_as(state, probes):
                loaded = cls(given._function, given.action_labels, given.features)
                loaded._name = state["function"]
                loaded._conduct = Conduct(probes)
                return loaded
        how = "acts as it did" if probes else "has its very code and values"
        raise ValueError(
            f"the policy holds a function, and none in custom_objects {how}, with the labels "
            f"{state['labels']!s:.200} and the features {state['features']!s:.200}; pass the one "
            "that was saved, or test the changed one as a new policy"
        )

    def _is_stored_as(self, state: dict[str, Any], probes: list[Probes]) -> bool:
        """Whether this function is the stored one: by how it acts, where the file knows that."""
        labels = None if state["labels"] is None else tuple(state["labels"])
        if labels != self.action_labels or state["features"] != self.features:
            return False
        if probes:
            return all(each.match(self._answer) for each in probes)
        if "content" in state:
            return content_hash(self._function) == state["content"]
        return hash_in_format_2(self._function) == state["function"]
