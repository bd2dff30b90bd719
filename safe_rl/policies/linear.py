"""Policies that are linear in fixed features, or in hidden layers on top of those."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from safe_rl import _checks, _spaces, _trees
from safe_rl._types import CustomObjects
from safe_rl.policies import network
from safe_rl.policies.base import Policy
from safe_rl.policies.distributions import Categorical, Distribution, Factored, Movable
from safe_rl.policies.features import Features
from safe_rl.policies.gaussian import Gaussian
from safe_rl.policies.network import Neighbourhood
from safe_rl.policies.parametric import Parametric
from safe_rl.policies.view import View


class LinearPolicy(Parametric):
    """A `LinearPolicy` is a softmax, or a clipped Gaussian, that is linear in fixed features.

    The features are Box values scaled to [−1, 1], discrete ones one-hot, and a constant. With zero
    weights the policy is uninformed: uniform over discrete actions, or centred in the Box.

    Args:
        observation_space: As in `Policy`.
        action_space: As in `Policy`.
        weights: Shape (features, outputs); zeros by default. The outputs are logits, or the
            Gaussian's means and then its log deviations.
        fourier_order: Use a Fourier basis of this order for a Box; 0 keeps the plain features.
            None picks 3 for a bounded Box of one or two values.
        input_range: `(low, high)` to scale a Box by, in place of its own limits.
        open_ended: For Discrete spaces that were read off a log, and may be too small. An
            observation outside its space is read as the nearest inside, and a greater action has
            probability 0. Neighbouring observations also share features, as suits a count.

    Examples:
        >>> import numpy as np, safe_rl as srl
        >>> from gymnasium import spaces
        >>> both = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)
        >>> policy = srl.LinearPolicy(*both, weights=[[0, 2], [0, 0]], fourier_order=0)
        >>> np.exp(policy.log_prob([[-1], [0], [1]], [1, 1, 1])).round(2).tolist()
        [0.12, 0.5, 0.88]
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        weights: ArrayLike | None = None,
        fourier_order: int | None = None,
        input_range: tuple[ArrayLike, ArrayLike] | None = None,
        open_ended: bool = False,
    ) -> None:
        shape = self._set_up(
            observation_space,
            action_space,
            fourier_order=fourier_order,
            input_range=input_range,
            open_ended=open_ended,
        )
        if weights is None:
            weights = np.zeros(shape)
        # A product with sparse features copies weights that are not in row order.
        weights = np.array(weights, dtype=float, order="C" if self.features.sparse else "K")
        if weights.shape != shape or not np.isfinite(weights).all():
            raise ValueError(f"weights have shape {weights.shape}; pass finite ones shaped {shape}")
        self.layers = (_trees.frozen(weights),)

    def _set_up(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        fourier_order: int | None,
        input_range: Any,
        open_ended: bool,
    ) -> tuple[int, int]:
        """Set up all but the layers, and return the network's numbers of inputs and outputs."""
        super().__init__(observation_space, action_space)
        self.features = Features(
            observation_space,
            fourier_order=fourier_order,
            input_range=input_range,
            open_ended=open_ended,
        )
        if open_ended:
            self._open_ended = True
        if isinstance(action_space, spaces.Box):  # a mean and a log deviation for each dimension
            return self.features.size, 2 * _spaces.values(action_space)
        return self.features.size, _spaces.choices(action_space)

    def distribution(self, observations: _trees.Batch) -> Distribution:
        outputs = self.features.through(self.layers, observations)
        if isinstance(self.action_space, spaces.Discrete):  # a uniform base adds nothing to logits
            return Categorical(logits=outputs, open_ended=self._open_ended)
        return self._uninformed(len(outputs)).shifted(outputs)

    def neighbourhood(self, view: View) -> Neighbourhood:
        inputs = self.features.for_search(view.observations)
        return Neighbourhood(self._uninformed(inputs.shape[0]), inputs, self.layers)

    def _uninformed(self, n: int) -> Movable:
        """Return the distribution at zero weights, for n rows.

        Choices are uniform. A Gaussian is in the Box's middle, with half its radius as deviation.
        """
        space = self.action_space
        if isinstance(space, spaces.Box):
            centre, radius = _spaces.centre_and_radius(space)
            return Gaussian(mean=np.tile(centre, (n, 1)), log_std=np.log(radius / 2), space=space)

        def uniform(size: int) -> Categorical:
            log_probs = np.broadcast_to(-np.log(size), (n, size))
            return Categorical.normalised(log_probs, open_ended=self._open_ended)

        if isinstance(space, spaces.Discrete):
            return uniform(int(space.n))
        if isinstance(space, spaces.MultiDiscrete):
            return Factored([uniform(size) for size in space.nvec.ravel().tolist()])
        return Factored([uniform(2)] * _spaces.values(space))

    def _state(self) -> dict[str, Any]:
        return {
            "layers": self.layers,
            "fourier_order": self.features.fourier_order,
            "input_range": self.features.input_range,
        } | self._open_ended_state()

    def _fingerprinted(self) -> Any:
        return [
            self._state(),
            _spaces.to_state(self.observation_space),
            _spaces.to_state(self.action_space),
        ]

    @classmethod
    def rebuild(cls, state: dict[str, Any], custom_objects: CustomObjects) -> Policy:
        # The constructor would allocate whatever the file's spaces claim, before any check.
        policy = object.__new__(cls)
        inputs, outputs = policy._set_up(
            state["observation_space"],
            state["action_space"],
            fourier_order=state["fourier_order"],
            input_range=state["input_range"],
            open_ended=state.get("open_ended", False),
        )
        network.check(state["layers"], inputs=inputs, outputs=outputs)
        return policy._with_layers(state["layers"])


class MlpPolicy(LinearPolicy):
    """An `MlpPolicy` is a `LinearPolicy` with hidden tanh layers. It starts uninformed.

    Args:
        observation_space: As in `Policy`.
        action_space: As in `Policy`.
        net_arch: The widths of the hidden layers.
        fourier_order: As in `LinearPolicy`.
        input_range: As in `LinearPolicy`.
        seed: Seeds the hidden layers' first weights.
        open_ended: As in `LinearPolicy`.

    Examples:
        >>> import safe_rl as srl
        >>> from gymnasium import spaces
        >>> policy = srl.MlpPolicy(spaces.Box(-1, 1, (3,)), spaces.Discrete(4), net_arch=[8])
        >>> policy.n_parameters, round(policy.act([0.1, 0.2, 0.3], rng=0).log_prob, 3)
        (68, -1.386)
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        net_arch: Sequence[int] = (32,),
        fourier_order: int = 0,
        input_range: tuple[ArrayLike, ArrayLike] | None = None,
        seed: int = 0,
        open_ended: bool = False,
    ) -> None:
        inputs, outputs = self._set_up(
            observation_space,
            action_space,
            fourier_order=fourier_order,
            input_range=input_range,
            open_ended=open_ended,
        )
        rng = np.random.default_rng(seed)
        layers = []
        for given_width in net_arch:
            width = _checks.count("a width in net_arch", given_width)
            # A variance of 1/inputs keeps each unit's input at the scale of the features.
            layers.append(rng.normal(0, inputs**-0.5, (inputs, width)))
            inputs = width + 1  # with the constant
        layers.append(np.zeros((inputs, outputs)))
        self.layers = tuple(map(_trees.frozen, layers))
