"""What a policy does: draw actions, and give their probabilities."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from safe_rl import _spaces, _trees
from safe_rl._trees import Batch, Tree
from safe_rl._types import Observation, RngLike
from safe_rl.policies.distributions import Distribution
from safe_rl.policies.view import View, blocks


@dataclass(frozen=True)
class Step:
    """What `Policy.act` returns.

    Args:
        action: The action, or one for each observation of a batch.
        log_prob: The log-probability to log with it.
        state: What to pass to the next `act` of the episode; None for a policy without memory.

    Examples:
        >>> import safe_rl as srl
        >>> srl.TabularPolicy.from_probs([[0, 1]]).act(0, rng=0)
        Step(action=1, log_prob=0.0, state=None)
    """

    action: int | np.ndarray
    log_prob: float | np.ndarray
    state: View | None = None


class Actor:
    """The half of `Policy` that acts."""

    memory: int = 1
    needs_masks: bool = False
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
        n, taken = len(View(batch)), np.asarray(actions)
        if n == 1:
            taken = taken.reshape(1, -1)
        if taken.shape[:1] != (n,):
            raise ValueError(f"got {n} observations and actions of shape {taken.shape}")
        if self.memory > 1 and steps is None:
            raise ValueError("this policy stacks frames; pass whole episodes and their steps=")
        masks, steps, result = self._masks(action_masks, n), np.asarray(steps), np.empty(n)
        for rows in self.row_blocks(batch):
            view = View.of_rows(batch, masks, steps, rows, self.memory)
            result[rows] = self.at(view).log_prob(taken[rows])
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
        log_prob, state = distribution.log_prob(actions), view if self.memory > 1 else None
        if was_batch:
            return Step(actions, log_prob, state)
        return Step(actions[0] if actions.ndim > 1 else int(actions[0]), float(log_prob[0]), state)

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
            deterministic: Ignored with a warning, because the policy that was certified samples.
            action_masks: As in `act`.
            rng: A seed or a generator.
        """
        if deterministic and not vars(self).get("_warned"):
            self._warned = True
            warnings.warn(
                "deterministic=True is ignored: the guarantee covers only the policy that samples "
                "its actions",
                stacklevel=2,
            )
        view, was_batch = self._view(observation, state, episode_start, action_masks)
        actions = self._draw(self.at(view), view, rng)
        return actions if was_batch else actions[0], view if self.memory > 1 else None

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
        masks = self._masks(masks, len(View(observations)))
        starts = False if starts is None else starts
        return View.after(state, observations, masks, starts, self.memory), was_batch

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
        actions = self.shaped(distribution.sample(np.random.default_rng(rng)))
        if view.masks is not None and _spaces.forbidden(self.action_space, actions, view.masks):
            warnings.warn(
                "the policy drew an action that action_masks forbids: all or part of it was built "
                "without masks, and is tested and run that way. For one that keeps to them, "
                "certify safe_rl.policies.masked(policy)",
                stacklevel=3,
            )
        return actions
