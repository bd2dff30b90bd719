"""How a bound is computed: an estimator makes the samples, and a bound method bounds their mean."""

import dataclasses
from dataclasses import dataclass

from safe_rl import _checks
from safe_rl.bounds import methods
from safe_rl.bounds.base import BoundMethod
from safe_rl.estimators import table
from safe_rl.estimators.base import Estimator


@dataclass(frozen=True)
class Method:
    """A `Method` is an estimator and a bound that are valid together.

    Attributes:
        estimator: Turns importance weights and outcomes into samples.
        bound: Bounds the mean of those samples.
        seed: For a bound that draws random numbers.
        max_ratio: The largest possible ratio of action probabilities, if the user declared it.
    """

    estimator: Estimator
    bound: BoundMethod
    seed: int | None
    max_ratio: float | None

    def __post_init__(self) -> None:
        objection = self.estimator.objection(self.bound)
        if objection:
            raise ValueError(f"{self.estimator} cannot go with {self.bound.name}: {objection}")

    @classmethod
    def named(
        cls,
        *,
        estimator: table.EstimatorLike = "auto",
        bound: str = "gaffke",
        seed: int | None = 0,
        max_ratio: float | None = None,
    ) -> "Method":
        """Build a method from a user's arguments. No code after this point compares their names."""
        if seed is not None:
            _checks.count("seed", seed, least=0)
        if max_ratio is not None and _checks.finite("max_ratio", max_ratio) < 1:
            raise ValueError(f"max_ratio is {max_ratio}; the largest ratio is at least 1")
        return cls(
            estimator=table.named(estimator),
            bound=methods.named(bound),
            seed=seed,
            max_ratio=max_ratio,
        )

    def using(self, estimator: table.EstimatorLike | None) -> "Method":
        """Return the method with another estimator, or with the same one if none is given."""
        return dataclasses.replace(self, estimator=table.named(estimator or self.estimator))

    @property
    def least_samples(self) -> int:
        """The fewest samples that the bound can be given. No bound takes fewer than two."""
        return max(2, self.bound.least_samples)
