"""`SafePPO`: a `Daedalus` whose candidates come from SB3's PPO."""

from typing import Any, TypedDict, Unpack

from gymnasium import Space

from safe_rl._types import EnvLike, PathLike
from safe_rl.agents.learning import sb3_interface
from safe_rl.agents.learning.daedalus import Daedalus
from safe_rl.agents.learning.recent_episodes import RecentEpisodes
from safe_rl.data.returns import SpecLike
from safe_rl.estimators.table import EstimatorLike
from safe_rl.gate import GateOptions
from safe_rl.objectives.constraints import ConstraintsLike
from safe_rl.policies.base import PolicyLike
from safe_rl.search.ppo import settings


class SafePPOKeywords(TypedDict, total=False):
    """The keywords that `SafePPO` passes on: options of `Daedalus`, then arguments of PPO."""

    spaces: tuple[Space, Space] | None
    action_masks: bool
    estimator: EstimatorLike
    bound: str
    budget: str
    max_ratio: float | None
    train_fraction: float | None
    keep_test_set: bool
    max_train_steps: int
    max_test_episodes: int | None
    max_test_bytes: int
    n_envs: int | None
    n_jobs: int | None
    probe: bool

    learning_rate: Any
    n_steps: int
    batch_size: int
    n_epochs: int
    gamma: float
    gae_lambda: float
    clip_range: Any
    clip_range_vf: Any
    normalize_advantage: bool
    ent_coef: float
    vf_coef: float
    max_grad_norm: float
    target_kl: float | None

    # These can only have PPO's defaults.
    use_sde: bool
    sde_sample_freq: int
    rollout_buffer_class: None
    rollout_buffer_kwargs: None


class _DefaultMargin(str):
    """A `_DefaultMargin` can be told apart from an equal margin that the user passed."""


class SafePPO(Daedalus):
    """`SafePPO` learns with SB3's PPO, and runs only the steps of it that the gate has passed.

    Each iteration deploys a policy whose expected return is below the floor in force with
    probability at most δ. It is a `Daedalus` with other defaults.

    Args:
        policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy" or such a class, to start from scratch;
            or a trained PPO, MaskablePPO, A2C or TRPO model, its zip or its rl-zoo run.
        env: Anything that `collect` takes. It needs a time limit, or must end its episodes itself.
            With None, pass `spaces=`, and the agent learns through `observe`.
        rho_minus: As in `Daedalus`.
        delta: The chance that a test passes a policy that falls short.
        constraints: As in `Daedalus`.
        margin: As in `Daedalus`. The default is left out when `rho_minus` is a number.
        spec: As in `Daedalus`.
        worst_return: As in `Daedalus`.
        episodes_per_iteration: As in `Daedalus`.
        search: As in `Daedalus`.
        seed: One seed gives one result.
        policy_kwargs: As in SB3.
        learner_kwargs: Arguments of PPO. `n_steps` is the fewest steps of an iteration.
        device: Where the learner trains. Policies act on the CPU.
        verbose: 1 prints a line for each decision.
        tensorboard_log: A folder for TensorBoard.
        stats_window_size: How many episodes `ep_info_buffer` holds, and the logger's mean return
            covers. By default the first is 100, and the second an iteration's.
        **options: Any other option of `Daedalus`; and arguments of PPO, as if in `learner_kwargs`.

    Examples:
        >>> import safe_rl as srl
        >>> agent = srl.SafePPO("MlpPolicy", "CartPole-v1", seed=0).learn(8000)
        >>> agent.history[-1].mean_return > 2 * agent.history[0].mean_return
        True
        >>> type(agent.to_sb3()).__name__
        'PPO'
    """

    def __init__(
        self,
        policy: PolicyLike | type,
        env: EnvLike | None,
        rho_minus: float | str = "best",
        delta: float = GateOptions.delta,
        *,
        constraints: ConstraintsLike = (),
        margin: float | str = _DefaultMargin("10%"),
        spec: SpecLike | None = "auto",
        worst_return: float | None = None,
        episodes_per_iteration: int | str = "auto",
        search: str = "sb3",
        seed: int | None = None,
        policy_kwargs: dict[str, object] | None = None,
        learner_kwargs: dict[str, object] | None = None,
        device: str = "auto",
        verbose: int = 0,
        tensorboard_log: PathLike | None = None,
        stats_window_size: int | None = None,
        **options: Unpack[SafePPOKeywords],
    ) -> None:
        recent = RecentEpisodes(stats_window_size)
        agent_options = sb3_interface.without_unusable(options)
        ppo_options = {key: agent_options.pop(key) for key in options if key in settings.DEFAULTS}
        learner_kwargs = sb3_interface.without_unusable(learner_kwargs or {})
        if twice := ppo_options.keys() & learner_kwargs.keys():
            raise ValueError(f"{min(twice)} is also in learner_kwargs; pass it once")
        if unknown := agent_options.keys() - SafePPOKeywords.__annotations__.keys():
            raise ValueError(
                f"SafePPO has no option {min(unknown)}; leave it out. Of PPO's arguments it takes "
                + ", ".join(settings.DEFAULTS)
            )
        if isinstance(margin, _DefaultMargin):
            # A floor that is a number takes no margin.
            margin = str(margin) if isinstance(rho_minus, str) else 0.0
        super().__init__(
            policy,
            env,
            rho_minus,
            delta,
            constraints=constraints,
            margin=margin,
            spec=spec,
            worst_return=worst_return,
            episodes_per_iteration=episodes_per_iteration,
            search=search,
            seed=seed,
            policy_kwargs=policy_kwargs,
            learner_kwargs=learner_kwargs | ppo_options,
            device=device,
            verbose=verbose,
            tensorboard_log=tensorboard_log,
            **agent_options,
        )
        self.monitor.recent = recent
