"""One update of the learner, starting from the running policy's weights.

SB3 has no public way to call `train` without collecting a rollout first. So this module sets the
few private attributes of the model that `learn` would have set.
"""

import copy
import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from safe_rl.data.episodes import Episodes
from safe_rl.data.offsets import sums_to_go
from safe_rl.policies.sb3.policy import SB3Policy
from safe_rl.search.ppo.advantages import advantages
from safe_rl.search.ppo.experience import Experience
from safe_rl.search.ppo.model import HEADS
from safe_rl.search.ppo.scaling import Scaling, Weights, has_parameters

# The beginnings of the names of the weights that only the critic has, in SB3's networks.
_CRITIC_PREFIXES = ("mlp_extractor.value_net.", "value_net.")

# These are tuned choices, which trade the accuracy of the advantages against time.
_CRITIC_ROUNDS = 2  # of refreshing the critic's targets and fitting it, before PPO's own update
_FIRST_CRITIC_ROUNDS = 5  # at the first update, when the critic knows nothing
_CRITIC_SHARE = 0.5  # the gradient steps of each round, as a share of those of PPO's update
_MOST_EPOCH_ROWS = 8000  # so that a large test does not make for a slow update


@dataclass(frozen=True)
class Update:
    """An `Update` says where the learner went, in the weights of a policy on raw observations.

    Attributes:
        origin: Weights that act as the running policy does, and have the new critic.
        target: The learner's weights after the update.
        memory: What the next update goes on from: the critic and the optimiser's state.
        figures: What PPO logged.
    """

    origin: Weights
    target: Weights
    memory: dict[str, Any]
    figures: dict[str, float]


def update(
    model: Any,
    policy: SB3Policy,
    data: Episodes,
    *,
    memory: dict[str, Any] | None,
    remaining: float,
    seed: int,
) -> Update | None:
    """Fit the critic, and then run PPO's own `train`. Return None if that ends in NaN or infinity.

    Args:
        model: The PPO model. Whatever weights it has are overwritten.
        policy: The running policy.
        data: The episodes to learn from.
        memory: That of the last `Update`, if there was one.
        remaining: The share of the run that is left, for PPO's schedules.
        seed: For the minibatches, and for torch.
    """
    network = model.policy
    experience = Experience(network, policy, data, np.random.default_rng(seed))
    returns = sums_to_go(data.rewards, data.offsets, decay=np.full(experience.size, model.gamma))
    scaling = Scaling.of(network, experience, returns)

    raw = _weights(network) | policy.blueprint.weights | (memory["critic"] if memory else {})
    # A new network's heads are 0, so its first weights may as well be meant for scaled features.
    is_new = not any(raw[name].any() for name in HEADS)
    start = raw if is_new else scaling.to_learner_units(raw)
    network.load_state_dict({name: torch.tensor(array) for name, array in start.items()})
    _restore_optimiser(network.optimizer, memory["optimiser"] if memory else {})
    # SB3 has no public names for the count of updates, the progress and the learning rate's step.
    model._n_updates = memory["updates"] if memory else 0  # noqa: SLF001
    model._current_progress_remaining = remaining  # noqa: SLF001

    # As in PPO, the work follows the number of steps that are new.
    new_steps = int(data.lengths[data.behaviors == data.behaviors[-1]].sum())
    epoch_rows = min(max(new_steps, 2 * model.n_steps), _MOST_EPOCH_ROWS)
    experience.batches = math.ceil(epoch_rows / model.batch_size)
    model.rollout_buffer = experience
    with torch.random.fork_rng(devices=[]), scaling.applied(network):
        torch.default_generator.manual_seed(seed)
        network.set_training_mode(False)
        model._update_learning_rate(network.optimizer)  # noqa: SLF001
        try:
            for _ in range(_CRITIC_ROUNDS if memory else _FIRST_CRITIC_ROUNDS):
                _refresh_targets(model, experience, data, scaling, with_actor=False)
                _fit_critic(model, experience)
            _refresh_targets(model, experience, data, scaling, with_actor=True)
            _train_with_averaging(model)
        except ValueError as error:  # torch's distributions refuse parameters that are NaN
            if "invalid values" not in str(error):
                raise
            return None
        finally:
            model.rollout_buffer = None

    learnt = _weights(network)
    if not all(np.isfinite(array).all() for array in learnt.values()):
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        target = scaling.to_raw_units(learnt)
    origin = scaling.to_raw_units(start) if is_new else raw
    critic = {name: array for name, array in target.items() if name.startswith(_CRITIC_PREFIXES)}
    return Update(
        origin=origin | critic,
        target=target,
        memory={
            "critic": critic,
            "optimiser": _optimiser_state(network.optimizer),
            "updates": model._n_updates,  # noqa: SLF001
        },
        figures={key: float(value) for key, value in model.logger.name_to_value.items()},
    )


def _refresh_targets(
    model: Any, experience: Experience, data: Episodes, scaling: Scaling, *, with_actor: bool
) -> None:
    """Work out the advantages under the present critic, and store them in `experience`."""
    values = experience.predicted_values()
    raw_values = scaling.value_mean + scaling.value_std * values
    raw_advantages = advantages(
        data, raw_values, experience.ratios, gamma=model.gamma, gae_lambda=model.gae_lambda
    )
    experience.fill(values, raw_advantages / scaling.value_std, with_actor=with_actor)


def _fit_critic(model: Any, experience: Experience) -> None:
    """Train the weights that only the critic has, so that the advantages are up to date."""
    network = model.policy
    if has_parameters(network.vf_features_extractor):
        return  # each step would cost as much as one of PPO's, which trains the critic too
    targets = experience.tensor(experience.returns)
    parameters = [
        parameter
        for name, parameter in network.named_parameters()
        if name.startswith(_CRITIC_PREFIXES)
    ]
    for _ in range(int(_CRITIC_SHARE * model.n_epochs * experience.batches)):
        rows = experience.random_rows(model.batch_size)
        errors = network.predict_values(experience.observations(rows)).ravel() - targets[rows]
        network.optimizer.zero_grad()
        (model.vf_coef * errors.square().mean()).backward()
        torch.nn.utils.clip_grad_norm_(parameters, model.max_grad_norm)
        network.optimizer.step()


def _train_with_averaging(model: Any) -> None:
    """Run PPO's `train`, and end at a mean of its iterates in which the k-th has the weight k.

    The last iterate's own noise would use up much of the short step that a test can certify.
    """
    parameters = list(model.policy.parameters())
    means = [parameter.detach().clone() for parameter in parameters]
    iterate_numbers = itertools.count(1)

    @torch.no_grad()
    def add_iterate(*_: Any) -> None:
        share = 2 / (next(iterate_numbers) + 1)
        for mean, parameter in zip(means, parameters, strict=True):
            mean.lerp_(parameter, share)

    with model.policy.optimizer.register_step_post_hook(add_iterate):
        model.train()
    with torch.no_grad():
        for parameter, mean in zip(parameters, means, strict=True):
            parameter.copy_(mean)


def _weights(network: Any) -> Weights:
    """Return a copy of the network's weights. One that has several names is copied once."""
    tensors = network.state_dict()
    by_address = {tensor.data_ptr(): tensor for tensor in tensors.values()}
    copies = {address: tensor.cpu().numpy().copy() for address, tensor in by_address.items()}
    return {name: copies[tensor.data_ptr()] for name, tensor in tensors.items()}


def _optimiser_state(optimiser: Any) -> dict[str, Any]:
    """Return the optimiser's state for each parameter, as arrays that a checkpoint can hold."""

    def plain(value: Any) -> Any:
        return value.cpu().numpy().copy() if torch.is_tensor(value) else copy.copy(value)

    return {
        str(index): {key: plain(value) for key, value in entry.items()}
        for index, entry in optimiser.state_dict()["state"].items()
    }


def _restore_optimiser(optimiser: Any, state: dict[str, Any]) -> None:
    """Give the optimiser a state that `_optimiser_state` returned."""

    def as_tensor(value: Any) -> Any:
        return torch.tensor(value) if isinstance(value, np.ndarray) else value

    entries = {
        int(index): {key: as_tensor(value) for key, value in entry.items()}
        for index, entry in state.items()
    }
    optimiser.load_state_dict(optimiser.state_dict() | {"state": entries})
