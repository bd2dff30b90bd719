"""PPO behind the gate."""

from typing import Any, TypedDict, Unpack

from safe_rl._types import EnvLike, PathLike
from safe_rl.agents.learning.daedalus import Daedalus
from safe_rl.data.returns import SpecLike
from safe_rl.estimators.table import EstimatorLike
from safe_rl.objectives.constraints import ConstraintsLike
from safe_rl.policies.base import PolicyLike
from safe_rl.search.ppo import settings


class Options(TypedDict, total=False):
    """What `SafePPO` passes on: options of `Daedalus`, then arguments of SB3's PPO."""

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


class _Usual(str):
    """The default margin, told apart from one that was passed."""


class SafePPO(Daedalus):
    """Learns with SB3's PPO, and runs only the steps of it that the gate has passed.

    Each iteration deploys a policy whose expected return is below the floor in force with
    probability at most δ. It is a `Daedalus` with other defaults.

    Args:
        policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy" or such a class, to start from scratch;
            or a trained PPO, MaskablePPO, A2C or TRPO model, its zip or its rl-zoo run.
        env: Anything that `collect` takes. It needs a time limit.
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
        env: EnvLike,
        rho_minus: float | str = "best",
        delta: float = 0.05,
        *,
        constraints: ConstraintsLike = (),
        margin: float | str = _Usual("10%"),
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
        **options: Unpack[Options],
    ) -> None:
        ours: dict[str, Any] = {k: v for k, v in options.items() if k not in settings.DEFAULTS}
        theirs = {key: value for key, value in options.items() if key in settings.DEFAULTS}
        if twice := theirs.keys() & (learner_kwargs or {}).keys():
            raise ValueError(f"{min(twice)} is also in learner_kwargs; pass it once")
        if unknown := ours.keys() - Options.__annotations__.keys():
            raise ValueError(
                f"SafePPO has no option {min(unknown)}; leave it out. Of PPO's arguments it takes "
                + ", ".join(settings.DEFAULTS)
            )
        if isinstance(margin, _Usual):
            margin = str.__str__(margin) if isinstance(rho_minus, str) else 0.0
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
            learner_kwargs=(learner_kwargs or {}) | theirs,
            device=device,
            verbose=verbose,
            tensorboard_log=tensorboard_log,
            **ours,
        )
