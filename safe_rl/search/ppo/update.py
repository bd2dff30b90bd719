"""One update of the learner, from the running policy's weights."""

import copy
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from safe_rl.data.episodes import Episodes
from safe_rl.policies.sb3.policy import SB3Policy
from safe_rl.search.ppo.advantages import advantages, summed_backwards
from safe_rl.search.ppo.experience import Experience
from safe_rl.search.ppo.model import HEADS
from safe_rl.search.ppo.scaling import Scaling, Weights

_CRITIC = ("mlp_extractor.value_net.", "value_net.")
_CRITIC_ROUNDS, _FIRST_CRITIC_ROUNDS = 2, 5
_CRITIC_SHARE = 0.5
_MOST_FRESH = 8000


@dataclass(frozen=True)
class Update:
    """Where the learner went, in the weights of a policy that takes raw observations.

    Attributes:
        origin: Acts as the running policy does, and has the new critic.
        target: The learner's weights.
        memory: What the next update goes on from: the critic and the optimiser.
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
    memory: dict[str, Any] | None,
    remaining: float,
    seed: int,
) -> Update | None:
    """Fit the critic, and then run PPO's own `train`. None if that ends in NaN or infinity."""
    network = model.policy
    experience = Experience(network, policy, data, np.random.default_rng(seed))
    returns = summed_backwards(data.rewards, np.full(experience.size, model.gamma), data.offsets)
    scaling = Scaling.of(network, experience, returns)
    raw = _weights(network) | policy.blueprint.weights | (memory["critic"] if memory else {})
    # A new network's heads are 0, so its first weights may as well be meant for scaled features.
    is_new = not any(raw[name].any() for name in HEADS)
    start = raw if is_new else scaling.inward(raw)
    network.load_state_dict({name: torch.tensor(x) for name, x in start.items()})
    _restore(network.optimizer, memory["optimiser"] if memory else {})
    model._n_updates = memory["updates"] if memory else 0

    # The work follows the steps that are new, as PPO's does.
    fresh = int(data.lengths[data.behaviors == data.behaviors[-1]].sum())
    rows = min(max(fresh, 2 * model.n_steps), _MOST_FRESH)
    experience.batches = -(-rows // model.batch_size)
    model.rollout_buffer, model._current_progress_remaining = experience, remaining
    with torch.random.fork_rng(devices=[]), scaling.applied(network):
        torch.default_generator.manual_seed(seed)
        network.set_training_mode(False)
        model._update_learning_rate(network.optimizer)
        try:
            for _ in range(_CRITIC_ROUNDS if memory else _FIRST_CRITIC_ROUNDS):
                _assess(model, experience, data, scaling, with_actor=False)
                _fit_critic(model, experience)
            _assess(model, experience, data, scaling, with_actor=True)
            _train(model)
        except ValueError as error:  # torch's distributions refuse parameters that are NaN
            if "invalid values" not in str(error):
                raise
            return None
        finally:
            model.rollout_buffer = None
    if not all(np.isfinite(x).all() for x in _weights(network).values()):
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        target = scaling.outward(_weights(network))
    critic = {name: x for name, x in target.items() if name.startswith(_CRITIC)}
    kept = {"critic": critic, "optimiser": _state(network.optimizer), "updates": model._n_updates}
    figures = {key: float(value) for key, value in model.logger.name_to_value.items()}
    return Update((scaling.outward(start) if is_new else raw) | critic, target, kept, figures)


def _train(model: Any) -> None:
    """PPO's `train`, ending at a mean of its iterates that favours the late ones.

    The last iterate's own noise would use up much of the short step that a test can certify.
    """
    weights = list(model.policy.parameters())
    means, count = [x.detach().clone() for x in weights], itertools.count(2)

    @torch.no_grad()
    def follow(*_: Any) -> None:
        share = 2 / next(count)
        for mean, x in zip(means, weights, strict=True):
            mean.lerp_(x, share)

    with model.policy.optimizer.register_step_post_hook(follow):
        model.train()
    with torch.no_grad():
        for x, mean in zip(weights, means, strict=True):
            x.copy_(mean)


def _assess(
    model: Any, experience: Experience, data: Episodes, scaling: Scaling, *, with_actor: bool
) -> None:
    values = experience.predicted_values()
    raw = scaling.level + scaling.unit * values
    gains = advantages(data, raw, experience.ratios, model.gamma, model.gae_lambda)
    experience.fill(values, gains / scaling.unit, with_actor=with_actor)


def _fit_critic(model: Any, experience: Experience) -> None:
    """Steps on the weights that only the critic has, so that the advantages are up to date."""
    network, targets = model.policy, experience.tensor(experience.returns)
    own = [x for name, x in network.named_parameters() if name.startswith(_CRITIC)]
    if any(True for _ in network.vf_features_extractor.parameters()):
        return  # each step would cost as much as one of PPO's, which trains the critic too
    for _ in range(int(_CRITIC_SHARE * model.n_epochs * experience.batches)):
        rows = experience.some_rows(model.batch_size)
        errors = network.predict_values(experience.observations(rows)).ravel() - targets[rows]
        network.optimizer.zero_grad()
        (model.vf_coef * errors.square().mean()).backward()
        torch.nn.utils.clip_grad_norm_(own, model.max_grad_norm)
        network.optimizer.step()


def _weights(network: Any) -> Weights:
    """A copy of the network's weights. One that has several names is copied once."""
    tensors = network.state_dict()
    distinct = {x.data_ptr(): x for x in tensors.values()}
    copies = {address: x.cpu().numpy().copy() for address, x in distinct.items()}
    return {name: copies[x.data_ptr()] for name, x in tensors.items()}


def _state(optimiser: Any) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        return value.cpu().numpy().copy() if torch.is_tensor(value) else copy.copy(value)

    state = optimiser.state_dict()["state"]
    return {str(at): {key: plain(x) for key, x in entry.items()} for at, entry in state.items()}


def _restore(optimiser: Any, state: dict[str, Any]) -> None:
    def tensor(value: Any) -> Any:
        return torch.tensor(value) if isinstance(value, np.ndarray) else value

    entries = {int(at): {key: tensor(x) for key, x in entry.items()} for at, entry in state.items()}
    optimiser.load_state_dict(optimiser.state_dict() | {"state": entries})
