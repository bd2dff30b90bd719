"""The half of a policy that acts: drawing actions, and giving their probabilities."""

import dataclasses
import functools
import os
import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from safe_rl import _cells, _spaces, _trees
from safe_rl._cells import Cell
from safe_rl._trees import Batch
from safe_rl._types import Observation, RngLike
from safe_rl.policies.distributions import Distribution
from safe_rl.policies.traits import RecurrentPart
from safe_rl.policies.view import View, blocks


@dataclass(frozen=True)
class Step:
    """A `Step` is what `Policy.act` returns: an action, with what to log and what to carry on.

    Args:
        action: The action, or one for each observation of a batch. A policy that has
            `action_labels` gives the label in place of the number.
        log_prob: The log-probability to log with the action.
        state: What to pass to the next `act` of the episode; None for a policy without memory.
        distribution: What the action was drawn from, which gives every action's probability.

    Examples:
        >>> import safe_rl as srl
        >>> srl.TabularPolicy.from_probs([[0, 1]]).act(0, rng=0)
        Step(action=1, log_prob=0.0, state=None)
    """

    action: Cell | np.ndarray
    log_prob: float | np.ndarray
    state: View | None = None
    distribution: Distribution | None = field(default=None, repr=False, compare=False)


class Actor:
    """An `Actor` turns observations into actions. `Policy` adds immutability and storage to it.

    A subclass defines `distribution`, or `at` if it also reads masks or earlier observations.
    """

    memory: int = 1
    needs_masks: bool = False
    deterministic: bool = False
    action_labels: tuple[Cell, ...] | None = None
    # A user's subclass is stored and fingerprinted by its attributes, so these names must stay.
    _recurrent: tuple[RecurrentPart, ...] = ()  # see `Traits.recurrent_parts`
    _open_ended: bool = False  # see `Traits.is_open_ended`

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        _spaces.check_action_space(action_space)
        _spaces.to_state(observation_space)  # refuses a space that could not be stored
        self.observation_space = observation_space
        self.action_space = action_space

    def distribution(self, observations: Batch) -> Distribution:
        """Return the distribution over actions for each observation of a batch.

        Args:
            observations: An array, or a dict or tuple of arrays, with the batch axis first.
        """
        if type(self).at is Actor.at:
            raise NotImplementedError(f"{type(self).__name__} must define distribution()")
        view, _ = self._view_of_call(observations, None, None, None)
        return self.at(view)

    def at(self, view: View) -> Distribution:
        """Return the distribution over actions, given also the masks and earlier observations.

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
        """Return the log-probability of each action, as float64 of shape (n,).

        Args:
            observations: One observation, or a batch of n.
            actions: One for each observation, as the env received it.
            action_masks: Which actions were allowed, as in `act`.
            steps: Each row's index in its episode. A policy with memory needs them, and whole
                episodes in order.
        """
        batch, _ = _spaces.batched(self.observation_space, observations)
        n = _trees.length(batch)
        taken = self._numbers_of(np.asarray(actions))
        if n == 1:
            taken = taken.reshape(1, -1)
        if taken.shape[:1] != (n,):
            raise ValueError(
                f"got {n} observations and actions of shape {taken.shape}; pass one action for "
                "each observation"
            )
        if self._has_state and steps is None:
            raise ValueError(
                "this policy stacks frames or is recurrent; pass whole episodes and their steps="
            )
        masks = self._checked_masks(action_masks, batch)
        steps = np.asarray(steps)
        log_probs = np.empty(n)
        for rows in self.row_blocks(batch):
            view = self.view_of_rows(batch, masks=masks, steps=steps, rows=rows)
            log_probs[rows] = self.at(view).log_prob(taken[rows])
        return log_probs

    def act(
        self,
        observation: Observation,
        *,
        rng: RngLike = None,
        state: View | None = None,
        action_masks: ArrayLike | None = None,
    ) -> Step:
        """Draw an action, and return it with its log-probability.

        Args:
            observation: One observation, or a batch.
            rng: A seed or a generator.
            state: For a policy with memory, the previous step's, and None at an episode's start.
            action_masks: A flag for each action, true if it is allowed; for MultiDiscrete actions,
                the flags of one choice after another. A policy that `needs_masks` keeps to them.
                Any other acts as it was tested, and warns when it draws a forbidden action.
        """
        view, was_batch = self._view_of_call(observation, state, None, action_masks)
        distribution = self.at(view)
        actions = self._draw(distribution, view, rng)
        log_probs = distribution.log_prob(actions)
        next_state = view if self._has_state else None
        if was_batch:
            return Step(self._labels_of(actions), log_probs, next_state, distribution)
        action = actions[0] if actions.ndim > 1 else int(actions[0])
        if self.action_labels is not None:
            action = self.action_labels[action]
        return Step(action, float(log_probs[0]), next_state, distribution)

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
        """Return an action and the state for the next call, as SB3's `predict` does.

        Args:
            observation: One observation, or a batch.
            state: What the previous call returned.
            episode_start: Which rows of the batch begin an episode.
            deterministic: Changes nothing, because a policy always acts as it was tested. A policy
                that samples warns once if this is true.
            action_masks: As in `act`.
            rng: A seed or a generator.
        """
        if deterministic and not self.deterministic and not getattr(self, "_warned", False):
            self._warned = True
            warnings.warn(
                "deterministic=True is ignored: the guarantee covers only the policy that samples "
                "its actions",
                stacklevel=2,
            )
        view, was_batch = self._view_of_call(observation, state, episode_start, action_masks)
        actions = self._labels_of(self._draw(self.at(view), view, rng))
        next_state = view if self._has_state else None
        return (actions if was_batch else actions[0]), next_state

    def row_blocks(self, observations: Batch) -> list[slice]:
        """Return slices that cut a batch into pieces which this policy scores in bounded memory.

        Args:
            observations: The batch.
        """
        return blocks(observations, self.memory, outputs=_spaces.choices(self.action_space))

    def shaped(self, actions: np.ndarray) -> np.ndarray:
        """Return sampled actions in the shape and type of the action space.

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
            action_space: The env's or the log's; None if it is unknown.
        """
        if action_space is not None and not _spaces.same_actions(self.action_space, action_space):
            raise _misfit("action", ours=self.action_space, theirs=action_space)
        if observation_space is not None and not self._can_observe(observation_space):
            raise _misfit("observation", ours=self.observation_space, theirs=observation_space)

    def view_after(
        self,
        previous: View | None,
        observations: Batch,
        masks: np.ndarray | None,
        starts: ArrayLike,
    ) -> View:
        """Return the view for `at` one step after `previous`, while episodes are being played.

        Args:
            previous: The view of the step before; None at the first step.
            observations: The new observation of each env.
            masks: Which actions are now allowed in each env.
            starts: Whether each env has just begun an episode, or one flag for all.
        """
        view = View.after(previous, observations, masks, starts, self.memory)
        if not self._recurrent:
            return view
        if previous is not None and not (isinstance(previous, View) and len(previous) == len(view)):
            raise ValueError("state is not what the last call for these envs returned; pass that")
        earlier_states = previous.states if previous and previous.states else {}
        states = {}
        for network in self._recurrent:
            state = earlier_states.get(network.fingerprint)
            if state is not None:  # a row of zeros begins an episode
                state = np.where(np.reshape(starts, (-1, 1, 1)), 0, state)
            states[network.fingerprint] = network.stepped(view, state)
        return dataclasses.replace(view, states=states)

    def view_of_rows(
        self,
        observations: Batch,
        *,
        masks: np.ndarray | None,
        steps: np.ndarray | None,
        rows: slice,
    ) -> View:
        """Return the view for `at` at some rows of a log.

        Args:
            observations: All the log's observations: whole episodes, one after another.
            masks: Which actions were allowed in each row of the log.
            steps: Each row's index in its episode. Only a policy with state needs them.
            rows: The rows to look at.
        """
        if not self._recurrent:
            return View.of_rows(observations, masks, steps, rows, self.memory)
        # A recurrent state depends on the whole episode so far, so go back to the episode's start.
        assert steps is not None
        start, stop, _ = rows.indices(len(steps))
        lead_in = steps[start]
        rows = slice(start - lead_in, stop)
        view = View.of_rows(observations, masks, steps, rows, self.memory)
        states = {
            network.fingerprint: network.replayed(view, steps[rows]) for network in self._recurrent
        }
        return dataclasses.replace(view, states=states)[lead_in:]

    @property
    def _has_state(self) -> bool:
        return self.memory > 1 or bool(self._recurrent)

    def _view_of_call(
        self, observation: Any, state: View | None, starts: Any, masks: Any
    ) -> tuple[View, bool]:
        """Return the view for a caller's arguments, and whether the caller passed a batch."""
        observations, was_batch = _spaces.batched(self.observation_space, observation)
        masks = self._checked_masks(masks, observations)
        if starts is None:
            starts = False
        return self.view_after(state, observations, masks, starts), was_batch

    def _checked_masks(self, masks: ArrayLike | None, observations: Batch) -> np.ndarray | None:
        """Return a caller's masks as booleans, with one row for each observation."""
        if masks is None:
            if self.needs_masks:
                raise ValueError("this policy keeps to action masks; pass action_masks=")
            return None
        flags = np.asarray(masks, dtype=bool)
        n = _trees.length(observations)
        width = _spaces.choices(self.action_space)
        if width and flags.size != n * width:
            raise ValueError(
                f"action_masks has shape {flags.shape}; pass {width} flags for each of the {n} "
                "observation(s)"
            )
        return flags.reshape(n, -1)

    def _draw(self, distribution: Distribution, view: View, rng: RngLike) -> np.ndarray:
        """Sample one action for each row, and warn if the view's masks forbid one."""
        actions = self.shaped(distribution.sample(_generator(rng)))
        if view.masks is not None and _spaces.forbidden(self.action_space, actions, view.masks):
            warnings.warn(
                "the policy drew an action that action_masks forbids: all or part of it was built "
                "without masks, and is tested and run that way. For one that keeps to them, "
                "certify safe_rl.policies.masked(policy)",
                stacklevel=3,
            )
        return actions

    def _labels_of(self, actions: np.ndarray) -> np.ndarray:
        """Return the labels of numbered actions, or the numbers if the policy has no labels."""
        labels = self.action_labels
        if labels is None:
            return actions
        has_mixed_types = len(set(map(type, labels))) > 1  # NumPy would turn them all into text
        return np.array(labels, dtype=object if has_mixed_types else None)[actions]

    def _numbers_of(self, actions: np.ndarray) -> np.ndarray:
        """Return the numbers of labelled actions. This is the inverse of `_labels_of`."""
        if self.action_labels is None:
            return actions
        seen, codes = _cells.distinct(actions.ravel())
        numbers = _cells.places(seen, self.action_labels)
        if -1 in numbers:
            unknown = seen[numbers.index(-1)]
            raise ValueError(f"{unknown!r} is not among {list(self.action_labels)}")
        return np.array(numbers)[codes]

    def _can_observe(self, space: spaces.Space) -> bool:
        """Return whether the policy can read observations from `space`."""
        own_space = self.observation_space
        are_counts = _spaces.counts_from_zero(own_space) and _spaces.counts_from_zero(space)
        if self._open_ended and are_counts:
            return True
        ours = _trees.map(_channels_last, _spaces.layout(own_space))
        theirs = _trees.map(_channels_last, _spaces.layout(space))
        return ours == theirs


def _channels_last(shape: Any) -> Any:
    """Return an image's shape with the channels last. Like SB3, take the shortest axis for them."""
    is_image = isinstance(shape, list) and len(shape) == 3
    if is_image and np.argmin(shape) == 0:
        return shape[1:] + shape[:1]
    return shape


def _misfit(which: str, *, ours: spaces.Space, theirs: spaces.Space) -> ValueError:
    return ValueError(
        f"the policy's {which} space is {_spaces.one_line(ours)}, which does not fit "
        f"{_spaces.one_line(theirs)}; use a policy built for this env"
    )


def _generator(rng: RngLike) -> np.random.Generator:
    """Return the generator for a caller's `rng`. Calls that pass none share one."""
    if rng is None:
        return _unseeded_generator(os.getpid())
    return np.random.default_rng(rng)


@functools.cache
def _unseeded_generator(process_id: int) -> np.random.Generator:
    """Return one generator for each process, so that a forked child does not repeat its parent.

    It is kept, because seeding a generator from the system costs as much as a small network does.
    """
    return np.random.default_rng()
