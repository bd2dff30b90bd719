"""What a policy does: draw actions, and give their probabilities."""

import dataclasses
import functools
import os
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from safe_rl import _cells, _spaces, _trees
from safe_rl._cells import Cell
from safe_rl._trees import Batch, Tree
from safe_rl._types import Observation, RngLike
from safe_rl.policies.distributions import Distribution
from safe_rl.policies.view import View, blocks


@functools.cache
def _unseeded(process: int) -> np.random.Generator:
    return np.random.default_rng()


def _generator(rng: RngLike) -> np.random.Generator:
    """Seeding one from the system costs as much as a small network. A forked child gets its own."""
    return _unseeded(os.getpid()) if rng is None else np.random.default_rng(rng)


@dataclass(frozen=True)
class Step:
    """What `Policy.act` returns.

    Args:
        action: The action, or one for each observation of a batch; its label, if it has one.
        log_prob: The log-probability to log with it.
        state: What to pass to the next `act` of the episode; None for a policy without memory.

    Examples:
        >>> import safe_rl as srl
        >>> srl.TabularPolicy.from_probs([[0, 1]]).act(0, rng=0)
        Step(action=1, log_prob=0.0, state=None)
    """

    action: Cell | np.ndarray
    log_prob: float | np.ndarray
    state: View | None = None


class Actor:
    """The half of `Policy` that acts."""

    memory: int = 1
    needs_masks: bool = False
    deterministic: bool = False
    action_labels: tuple[Cell, ...] | None = None
    _recurrent: tuple[Any, ...] = ()  # the recurrent networks that it holds
    _open_ended: bool = False  # its Discrete spaces were read off a log, and may be too small

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        _spaces.check_action_space(action_space)
        _spaces.to_state(observation_space)
        self.observation_space, self.action_space = observation_space, action_space

    def distribution(self, observations: Batch) -> Distribution:
        """The distribution over actions for each observation of a batch.

        Args:
            observations: An array, or a dict or tuple of arrays, with the batch axis first.
        """
        if type(self).at is Actor.at:
            raise NotImplementedError(f"{type(self).__name__} must define distribution()")
        return self.at(self._view(observations, None, None, None)[0])

    def at(self, view: View) -> Distribution:
        """`distribution`, for policies that also read masks or earlier observations.

        Args:
            view: A batch of observations, with their masks and the frames before them.
        """
        return self.distribution(view.observations)

    def log_prob(
        self,
        observations: Observation,
        actions: ArrayLike,
        *,
        action_masks: ArrayLike | None = None,
        steps: ArrayLike | None = None,
    ) -> np.ndarray:
        """The log-probability of each action; float64, shape (n,).

        Args:
            observations: One observation, or a batch of n.
            actions: One for each observation, as the env received it.
            action_masks: Which actions were allowed, as in `act`.
            steps: Each row's index in its episode. A policy with memory needs them, and whole
                episodes in order.
        """
        batch, _ = _spaces.batched(self.observation_space, observations)
        n, taken = len(View(batch)), self._numbered(np.asarray(actions))
        if n == 1:
            taken = taken.reshape(1, -1)
        if taken.shape[:1] != (n,):
            raise ValueError(f"got {n} observations and actions of shape {taken.shape}")
        if self._has_state and steps is None:
            raise ValueError(
                "this policy stacks frames or is recurrent; pass whole episodes and their steps="
            )
        masks, steps, result = self._masks(action_masks, n), np.asarray(steps), np.empty(n)
        for rows in self.row_blocks(batch):
            result[rows] = self.at(self._replaying(batch, masks, steps, rows)).log_prob(taken[rows])
        return result

    def act(
        self,
        observation: Observation,
        *,
        rng: RngLike = None,
        state: View | None = None,
        action_masks: ArrayLike | None = None,
    ) -> Step:
        """Draw an action and give its log-probability.

        Args:
            observation: One observation, or a batch.
            rng: A seed or a generator.
            state: For a policy with memory, the previous step's, and None at an episode's start.
            action_masks: A flag for each action, true if it is allowed; for MultiDiscrete actions,
                the flags of one choice after another. A policy that `needs_masks` keeps to them.
                Any other acts as it was tested, and warns when it draws a forbidden action.
        """
        view, was_batch = self._view(observation, state, None, action_masks)
        distribution = self.at(view)
        actions = self._draw(distribution, view, rng)
        log_prob, state = distribution.log_prob(actions), view if self._has_state else None
        if was_batch:
            return Step(self._labelled(actions), log_prob, state)
        action = actions[0] if actions.ndim > 1 else int(actions[0])
        action = action if self.action_labels is None else self.action_labels[action]
        return Step(action, float(log_prob[0]), state)

    def predict(
        self,
        observation: Observation,
        state: View | None = None,
        episode_start: ArrayLike | None = None,
        deterministic: bool = False,
        action_masks: ArrayLike | None = None,
        *,
        rng: RngLike = None,
    ) -> tuple[np.ndarray, View | None]:
        """SB3's `predict`: the action, and the state for the next call.

        Args:
            observation: One observation, or a batch.
            state: What the previous call returned.
            episode_start: Which rows of the batch begin an episode.
            deterministic: Changes nothing, since it acts as it was tested. One that samples warns.
            action_masks: As in `act`.
            rng: A seed or a generator.
        """
        if deterministic and not self.deterministic and not vars(self).get("_warned"):
            self._warned = True
            warnings.warn(
                "deterministic=True is ignored: the guarantee covers only the policy that samples "
                "its actions",
                stacklevel=2,
            )
        view, was_batch = self._view(observation, state, episode_start, action_masks)
        actions = self._labelled(self._draw(self.at(view), view, rng))
        return actions if was_batch else actions[0], view if self._has_state else None

    def row_blocks(self, observations: Batch) -> list[slice]:
        """Slices that cover a batch in pieces that this policy can score in bounded memory.

        Args:
            observations: The batch.
        """
        return blocks(observations, self.memory, _spaces.choices(self.action_space))

    def shaped(self, actions: np.ndarray) -> np.ndarray:
        """Sampled actions in the shape and type of the action space.

        Args:
            actions: As a distribution's `sample` gives them.
        """
        space = self.action_space
        if actions.ndim > 1 or space.shape:
            actions = actions.reshape(-1, *(space.shape or ()))
        return actions.astype(space.dtype, copy=False)

    def check_spaces(
        self, observation_space: spaces.Space | None, action_space: spaces.Space | None
    ) -> None:
        """Refuse an env or a log whose spaces are not this policy's.

        Args:
            observation_space: The env's or the log's; None if it is unknown.
            action_space: Likewise.
        """
        ours, theirs = self.action_space, action_space
        if theirs is not None and not _spaces.same_actions(ours, theirs):
            kind = "action"
        elif observation_space is not None and not self._observes(observation_space):
            kind, ours, theirs = "observation", self.observation_space, observation_space
        else:
            return
        raise ValueError(
            f"the policy's {kind} space is {_spaces.one_line(ours)}, which does not fit "
            f"{_spaces.one_line(theirs)}; use a policy built for this env"
        )

    def _labelled(self, actions: np.ndarray) -> np.ndarray:
        labels = self.action_labels
        if labels is None:
            return actions
        return np.array(labels, dtype=object if len(set(map(type, labels))) > 1 else None)[actions]

    def _numbered(self, actions: np.ndarray) -> np.ndarray:
        if self.action_labels is None:
            return actions
        seen, codes = _cells.distinct(actions.ravel())
        places = _cells.places(seen, self.action_labels)
        if -1 in places:
            raise ValueError(f"{seen[places.index(-1)]!r} is not among {list(self.action_labels)}")
        return np.array(places)[codes]

    def _observes(self, space: spaces.Space) -> bool:
        def channels_last(shape: Any) -> Any:
            is_image = isinstance(shape, list) and len(shape) == 3
            return shape[1:] + shape[:1] if is_image and np.argmin(shape) == 0 else shape

        both = (self.observation_space, space)
        if self._open_ended and all(map(_spaces.counts_from_zero, both)):
            return True
        ours, theirs = map(_spaces.layout, both)
        return _trees.map(channels_last, ours) == _trees.map(channels_last, theirs)

    def _view(self, observation: Tree, state: Any, starts: Any, masks: Any) -> tuple[View, bool]:
        observations, was_batch = _spaces.batched(self.observation_space, observation)
        masks = self._masks(masks, 0 if masks is None else len(View(observations)))
        starts = False if starts is None else starts
        return self._stepping(state, observations, masks, starts), was_batch

    @property
    def _has_state(self) -> bool:
        return self.memory > 1 or bool(self._recurrent)

    @property
    def _is_a_point(self) -> bool:
        """Whether its actions have neither a probability nor a density."""
        return self.deterministic is True and isinstance(self.action_space, spaces.Box)

    def _stepping(self, previous: View | None, observations: Tree, masks: Any, starts: Any) -> View:
        """The view one step after `previous`; the rows marked in `starts` begin an episode."""
        view = View.after(previous, observations, masks, starts, self.memory)
        if not self._recurrent:
            return view
        if previous is not None and not (isinstance(previous, View) and len(previous) == len(view)):
            raise ValueError("state is not what the last call for these envs returned; pass that")
        before, states = (previous and previous.states) or {}, {}
        for network in self._recurrent:
            state = before.get(network.fingerprint)
            state = state if state is None else np.where(np.reshape(starts, (-1, 1, 1)), 0, state)
            states[network.fingerprint] = network.stepped(view, state)
        return dataclasses.replace(view, states=states)

    def _replaying(self, observations: Tree, masks: Any, steps: Any, rows: slice) -> View:
        """The view at some rows of a table that holds whole episodes, one after another."""
        if not self._recurrent:
            return View.of_rows(observations, masks, steps, rows, self.memory)
        start, stop, _ = rows.indices(len(steps))
        rows = slice(start - steps[start], stop)
        view = View.of_rows(observations, masks, steps, rows, self.memory)
        states = {n.fingerprint: n.replayed(view, steps[rows]) for n in self._recurrent}
        return dataclasses.replace(view, states=states)[steps[start] :]

    def _masks(self, masks: Any, n: int) -> np.ndarray | None:
        if masks is None:
            if self.needs_masks:
                raise ValueError("this policy keeps to action masks; pass action_masks=")
            return None
        masks, width = np.asarray(masks, dtype=bool), _spaces.choices(self.action_space)
        if width and masks.size != n * width:
            raise ValueError(
                f"action_masks has shape {masks.shape}; pass {width} flags for each of the {n} "
                "observation(s)"
            )
        return masks.reshape(n, -1)

    def _draw(self, distribution: Distribution, view: View, rng: RngLike) -> np.ndarray:
        actions = self.shaped(distribution.sample(_generator(rng)))
        if view.masks is not None and _spaces.forbidden(self.action_space, actions, view.masks):
            warnings.warn(
                "the policy drew an action that action_masks forbids: all or part of it was built "
                "without masks, and is tested and run that way. For one that keeps to them, "
                "certify safe_rl.policies.masked(policy)",
                stacklevel=3,
            )
        return actions
