"""The Policy base class."""

import copy
import hashlib
import json
import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, Self, TypeAlias

import numpy as np
from gymnasium import spaces

from safe_rl import _archive, _spaces, _trees, identity
from safe_rl._trees import Tree
from safe_rl._types import PathLike, SB3Model
from safe_rl.policies.distributions import Distribution
from safe_rl.policies.view import View, blocks

_PROBES = 32
_MARKS = ("fitted_on", "env_recipe")


@dataclass(frozen=True)
class Step:
    """An action, the log-probability to log with it, and the `state` for the next `act`."""

    action: Any
    log_prob: Any
    state: Any = None


class Policy:
    """An immutable distribution over actions. To write your own, define `distribution`.

    Attributes:
        memory: How many of the latest observations it reads.
        needs_masks: Whether it must be told which actions are allowed.
        fitted_on: The episodes that it is known to depend on, which a gate will not test it on.
        env_recipe: For a policy from an rl-zoo run, how that run built its env.
    """

    memory: int = 1
    needs_masks: bool = False
    fitted_on: identity.Ledger = ()
    env_recipe: dict[str, Any] | None = None
    _lacks_statistics: bool = False  # holds an SB3 network, but no VecNormalize statistics

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        _spaces.check_action_space(action_space)
        _spaces.to_state(observation_space)
        self.observation_space, self.action_space = observation_space, action_space

    def _built_from(self, *parts: "Policy") -> None:
        self.memory = max(part.memory for part in parts)
        self.needs_masks = any(part.needs_masks for part in parts)
        self.fitted_on = identity.merge(*(part.fitted_on for part in parts))
        self.env_recipe = next((part.env_recipe for part in parts if part.env_recipe), None)
        self._lacks_statistics = any(part._lacks_statistics for part in parts)

    def distribution(self, observations: Tree) -> Distribution:
        """The distribution over actions for each observation of a batch."""
        if type(self).at is Policy.at:
            raise NotImplementedError(f"{type(self).__name__} must define distribution()")
        return self.at(self._view(observations, None, None, None)[0])

    def at(self, view: View) -> Distribution:
        """`distribution`, for policies that also read masks or earlier observations."""
        return self.distribution(view.observations)

    def log_prob(
        self, observations: Tree, actions: Any, *, action_masks: Any = None, steps: Any = None
    ) -> np.ndarray:
        """The log-probability of each action, as the env received it; float64, shape (n,).

        A policy with memory needs whole episodes in order, and each row's index in `steps`.
        """
        observations, _ = _spaces.batched(self.observation_space, observations)
        n, actions = len(View(observations)), np.asarray(actions)
        if n == 1:
            actions = actions.reshape(1, -1)
        if actions.shape[:1] != (n,):
            raise ValueError(f"got {n} observations and actions of shape {actions.shape}")
        if self.memory > 1 and steps is None:
            raise ValueError("this policy stacks frames; pass whole episodes and their steps=")
        masks, steps, result = self._masks(action_masks, n), np.asarray(steps), np.empty(n)
        for rows in self.row_blocks(observations):
            view = View.of_rows(observations, masks, steps, rows, self.memory)
            result[rows] = self.at(view).log_prob(actions[rows])
        return result

    def act(
        self, observation: Tree, *, rng: Any = None, state: Any = None, action_masks: Any = None
    ) -> Step:
        """Draw an action and give its log-probability.

        A policy with memory takes the previous step's `state`, and None at an episode's start.
        """
        view, was_batch = self._view(observation, state, None, action_masks)
        distribution = self.at(view)
        actions = self.shaped(distribution.sample(np.random.default_rng(rng)))
        log_prob, state = distribution.log_prob(actions), view if self.memory > 1 else None
        if was_batch:
            return Step(actions, log_prob, state)
        return Step(actions[0] if actions.ndim > 1 else int(actions[0]), float(log_prob[0]), state)

    def predict(
        self,
        observation: Tree,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
        *,
        rng: Any = None,
    ) -> tuple[np.ndarray, Any]:
        """SB3's `predict`. It always samples, because that is the policy that was certified."""
        if deterministic and not vars(self).get("_warned"):
            self._warned = True
            warnings.warn(
                "deterministic=True is ignored: the guarantee covers only the policy that samples "
                "its actions",
                stacklevel=2,
            )
        view, was_batch = self._view(observation, state, episode_start, action_masks)
        actions = self.shaped(self.at(view).sample(np.random.default_rng(rng)))
        return actions if was_batch else actions[0], view if self.memory > 1 else None

    def row_blocks(self, observations: Tree) -> list[slice]:
        """Slices that cover a batch in pieces that this policy can score in bounded memory."""
        return blocks(observations, self.memory)

    def shaped(self, actions: np.ndarray) -> np.ndarray:
        """Sampled actions in the shape and type of the action space."""
        shape = self.action_space.shape or ()
        return actions.reshape(-1, *shape).astype(self.action_space.dtype, copy=False)

    def _view(self, observation: Tree, state: Any, starts: Any, masks: Any) -> tuple[View, bool]:
        observations, was_batch = _spaces.batched(self.observation_space, observation)
        masks = self._masks(masks, len(View(observations)))
        starts = False if starts is None else starts
        return View.after(state, observations, masks, starts, self.memory), was_batch

    def _masks(self, masks: Any, n: int) -> np.ndarray | None:
        if masks is None and self.needs_masks:
            raise ValueError("this policy was trained with action masks; pass action_masks=")
        return None if masks is None else np.asarray(masks, dtype=bool).reshape(n, -1)

    def check_spaces(self, observation_space: Any, action_space: Any) -> None:
        """Refuse an env or a log whose spaces, where known, are not this policy's."""
        ours, theirs = self.action_space, action_space
        if theirs is not None and not _same_actions(ours, theirs):
            kind = "action"
        elif observation_space is not None and not self._observes(observation_space):
            kind, ours, theirs = "observation", self.observation_space, observation_space
        else:
            return
        raise ValueError(
            f"the policy's {kind} space is {_spaces.one_line(ours)}, which does not fit "
            f"{_spaces.one_line(theirs)}; use a policy built for this env"
        )

    def _observes(self, space: spaces.Space) -> bool:
        def channels_last(shape: Any) -> Any:
            is_image = isinstance(shape, list) and len(shape) == 3
            return shape[1:] + shape[:1] if is_image and np.argmin(shape) == 0 else shape

        ours, theirs = (_spaces.layout(s) for s in (self.observation_space, space))
        return _trees.map(channels_last, ours) == _trees.map(channels_last, theirs)

    def frozen(self) -> Self:
        """A policy that nobody else can change: this one, or a deep copy of a user's class."""
        return (
            copy.deepcopy(self, {id(self.fitted_on): self.fitted_on}) if self._is_custom else self
        )

    def fitted(self, ledger: identity.Ledger) -> Self:
        """The same policy, marked as depending on those episodes too."""
        marked = copy.copy(self)
        vars(marked)["fitted_on"] = identity.merge(self.fitted_on, ledger)
        return marked

    @property
    def _is_custom(self) -> bool:
        return not type(self).__module__.startswith("safe_rl.")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) and not name.startswith("_") and not self._is_custom:
            raise AttributeError(f"a policy is immutable; build a new one to change its {name}")
        super().__setattr__(name, value)

    @property
    def fingerprint(self) -> str:
        """16 hex digits that change whenever the distribution over actions does."""
        if self._is_custom:  # nothing stops it from being changed, so it is probed each time
            import joblib

            held = [
                v
                for k, v in vars(self).items()
                if isinstance(v, list | tuple | dict) and k not in _MARKS
            ]
            return _digest([self._custom_state(), joblib.hash(held), self.probe().round(9)])
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        return _digest([type(self).__name__, self._essence()])

    def _essence(self) -> Any:
        return self._state()

    def probe(self) -> np.ndarray:
        """Log-probabilities on fixed inputs, to check that a stored policy came back the same."""
        view, actions = probe_inputs(self)
        return self.at(view).log_prob(actions)

    def _state(self) -> dict[str, Any]:
        raise NotImplementedError

    @classmethod
    def _from_state(cls, state: dict[str, Any], custom_objects: dict[str, Any]) -> "Policy":
        raise NotImplementedError

    def _custom_state(self) -> dict[str, Any]:
        plain = (bool, int, float, str, np.ndarray, np.generic)
        return {k: v for k, v in vars(self).items() if isinstance(v, plain) and k != "_warned"}

    def to_state(self) -> dict[str, Any]:
        """Everything that `save` stores."""
        return {
            "class": type(self).__name__,
            "custom": self._is_custom,
            "spaces": [_spaces.to_state(s) for s in (self.observation_space, self.action_space)],
            "state": self._custom_state() if self._is_custom else self._state(),
            "probe": self.probe(),
            "fitted_on": self.fitted_on,
            "env_recipe": self.env_recipe,
        }

    def save(self, path: _archive.PathLike) -> None:
        """Write the policy atomically, without pickles. `load_policy` reads it."""
        _archive.save(path, "policy", self.to_state())

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.fingerprint}>"


class HasPolicy(Protocol):
    """An agent or a deployment, which stands for the policy that it runs."""

    @property
    def policy(self) -> Policy: ...


PolicyLike: TypeAlias = Policy | HasPolicy | SB3Model | PathLike
"""A policy, an agent, a deployment or an SB3 model; or the path of one, or of an rl-zoo run."""


def probe_inputs(policy: Policy) -> tuple[View, np.ndarray]:
    """Fixed situations and actions. Made by arithmetic, so that no library can alter them."""

    def spread(space: Any) -> np.ndarray:
        shape = (_PROBES, *space.shape)
        u = (np.arange(1, np.prod(shape) + 1).reshape(shape) ** 2 * 0.6180339887498949) % 1
        if isinstance(space, spaces.Box):
            low = np.where(space.low > -1e30, space.low, np.minimum(space.high, 1) - 2.0)
            high = np.where(space.high < 1e30, space.high, low + 2.0)
            return (low + u * (high - low)).astype(space.dtype)
        size = 2 if isinstance(space, spaces.MultiBinary) else getattr(space, "nvec", None)
        return (u * (space.n if size is None else size)).astype(int) + getattr(space, "start", 0)

    observations, actions = _trees.map(spread, policy.observation_space), policy.action_space
    width = np.sum(getattr(actions, "nvec", getattr(actions, "n", 0)))
    width *= 2 if isinstance(actions, spaces.MultiBinary) else 1
    masks = np.ones((_PROBES, width), dtype=bool) if policy.needs_masks else None
    view = View.of_rows(observations, masks, np.arange(_PROBES), slice(None), policy.memory)
    return view, spread(actions)


def _same_actions(a: Any, b: Any) -> bool:
    if isinstance(a, spaces.Box) and isinstance(b, spaces.Box):
        ours, theirs = (np.array([box.low, box.high], dtype=np.float32) for box in (a, b))
        return np.array_equal(ours, theirs)
    return a == b


def _digest(content: Any) -> str:
    def summary(value: np.ndarray) -> list[Any]:
        return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()]

    return hashlib.sha256(json.dumps(content, default=summary).encode()).hexdigest()[:16]
