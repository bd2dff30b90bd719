"""The policy that wraps any function from a table's rows to action probabilities."""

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
from safe_rl.policies.rows.encoding import feature_column
from safe_rl.policies.rows.hashing import content_hash, hash_in_format_2
from safe_rl.policies.rows.labels import check_env_actions, checked_labels
from safe_rl.policies.rows.sampled_probes import ProbeRecorder, RowProbe

if TYPE_CHECKING:
    import pandas as pd

_SUM_TOLERANCE = (
    1e-4  # how far a row of probabilities may sum from 1, which leaves room for float32
)


def from_function(
    function: Callable[["pd.DataFrame"], ArrayLike],
    *,
    labels: Sequence[Cell] | np.ndarray | None = None,
    features: Sequence[str] | None = None,
) -> Policy:
    """Return the policy that draws its actions with the probabilities that a function gives.

    If the function is a model's method, the model is copied, so fitting it again does not change
    the policy. The gate cannot see what the model was fitted on: test it on other episodes.

    The policy's file holds no code, so `load_policy` must be given the function again. It must
    then act as this one did, on made-up rows that span the features which it has scored.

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
    if labels is None:
        labels = getattr(model, "classes_", None)
    if features is None:
        features = getattr(model, "feature_names_in_", None)
    with contextlib.suppress(TypeError, pickle.PickleError):  # a lock or a connection has no copy
        function = copy.deepcopy(function)
    return FunctionPolicy(
        function,
        labels=None if labels is None else checked_labels("labels", labels),
        features=None if features is None else [str(name) for name in np.atleast_1d(features)],
    )


class FunctionPolicy(Policy):
    """A `FunctionPolicy` is what `from_function` builds. Its file holds probes in place of code.

    Args:
        stored_hash: For a loaded policy, the function's hash in its file. The fingerprint keeps
            that hash, although the function that is given now may have other code.
        stored_probes: For a loaded policy, the probes in its file.

    Attributes:
        content_hash: The hash of the function's code and values when this policy was built.
    """

    def __init__(
        self,
        function: Any,
        *,
        labels: tuple[Cell, ...] | None,
        features: list[str] | None,
        stored_hash: str | None = None,
        stored_probes: list[RowProbe] | None = None,
    ) -> None:
        # Without labels the number of actions is unknown, and the action space is a stand-in.
        super().__init__(Rows(), spaces.Discrete(len(labels) if labels else 1))
        self._declare(action_labels=labels)
        self.features = features
        self.function = function
        self.content_hash = content_hash(function)
        self._fingerprinted_hash = self.content_hash if stored_hash is None else stored_hash
        self._recorder = ProbeRecorder(stored_probes)

    def check_spaces(
        self, observation_space: spaces.Space | None, action_space: spaces.Space | None
    ) -> None:
        check_env_actions(self.action_labels, observation_space, action_space)

    def distribution(self, observations: Any) -> Categorical:
        frame = self._frame(_cells.named(observations))
        probs = self._probs_of_frame(frame.copy(deep=False))  # the function may add columns
        self._recorder.note(frame, self._probs_of_rows)
        return Categorical(probs=probs, open_ended=self.action_labels is not None)

    def _frame(self, rows: Table) -> "pd.DataFrame":
        """Return the DataFrame that the function is given."""
        import pandas as pd

        names = self.features or rows
        return pd.DataFrame({name: _with_nan_gaps(feature_column(rows, name)) for name in names})

    def _probs_of_rows(self, rows: Table) -> np.ndarray:
        return self._probs_of_frame(self._frame(rows))

    def _probs_of_frame(self, frame: "pd.DataFrame") -> np.ndarray:
        """Return the function's answer, checked, with its columns in the order of the labels."""
        answer = self.function(frame)
        labels = self.action_labels
        if labels and set(getattr(answer, "columns", ())) == set(labels):
            answer = answer[list(labels)]
        try:
            probs = np.asarray(answer, dtype=float)
        except (TypeError, ValueError) as error:
            raise ValueError(
                "the function must give probabilities, as predict_proba does"
            ) from error
        has_each_row = probs.ndim == 2 and len(probs) == len(frame)
        if not has_each_row or (labels and probs.shape[1] != len(labels)):
            raise ValueError(
                f"the function gives shape {probs.shape} for {len(frame)} rows and the labels "
                f"{labels}; it must give a column of probabilities for each, as predict_proba does"
            )
        sums = probs.sum(axis=1)
        is_sound = (np.abs(sums - 1) <= _SUM_TOLERANCE) & (probs >= 0).all(axis=1)
        if not is_sound.all():
            row = int(is_sound.argmin())
            raise ValueError(
                f"the function's probabilities must be at least 0 and sum to 1 in each row, but it "
                f"gives {probs[row].round(6).tolist()!s:.100}, with a sum of {sums[row]:g}"
            )
        return probs / sums[:, None]

    def _fingerprinted(self) -> dict[str, Any]:
        return {
            "function": self._fingerprinted_hash,
            "labels": self.action_labels,
            "features": self.features,
        }

    def _state(self) -> dict[str, Any]:
        probes = [probe.to_state() for probe in self._recorder.probes(self._probs_of_rows)]
        return self._fingerprinted() | {"content": self.content_hash, "probes": probes}

    @classmethod
    def rebuild(cls, state: dict[str, Any], custom_objects: CustomObjects) -> Policy:
        offered = [given for given in custom_objects.values() if isinstance(given, cls)]
        if not offered:
            raise ValueError(
                "the policy holds a function, which is not stored; pass the same one as "
                "custom_objects={'model': from_function(...)}"
            )
        probes = [RowProbe.from_state(probe) for probe in state.get("probes", ())]
        # Several functions may act alike on the probes, so try the very one that was saved first.
        offered.sort(key=lambda given: given.content_hash != state.get("content"))
        for given in offered:
            if given.matches_stored(state, probes):
                return cls(
                    given.function,
                    labels=given.action_labels,
                    features=given.features,
                    stored_hash=state["function"],
                    stored_probes=probes,
                )
        requirement = "acts as it did" if probes else "has its very code and values"
        raise ValueError(
            f"the policy holds a function, and none in custom_objects {requirement}, with the "
            f"labels {state['labels']!s:.200} and the features {state['features']!s:.200}; pass "
            "the one that was saved, or test the changed one as a new policy"
        )

    def matches_stored(self, state: dict[str, Any], probes: list[RowProbe]) -> bool:
        """Return whether this is the stored function: by its probes if any, or else by its hash."""
        labels = None if state["labels"] is None else tuple(state["labels"])
        if labels != self.action_labels or state["features"] != self.features:
            return False
        if probes:
            return all(probe.matches(self._probs_of_rows) for probe in probes)
        if "content" in state:
            return content_hash(self.function) == state["content"]
        return hash_in_format_2(self.function) == state["function"]


def _with_nan_gaps(cells: np.ndarray) -> Any:
    """Return a column as pandas would have read it, with NaN for None and for empty text."""
    import pandas as pd

    if cells.dtype.kind not in "UO":
        return cells
    series = pd.Series(cells, dtype=object)
    return series.mask(series.isna() | series.isin([""]), np.nan).infer_objects()
