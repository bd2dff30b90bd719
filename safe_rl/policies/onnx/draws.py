"""Actions from uniform noise. A runtime's own generator starts alike in every session."""

import math

import torch

_BELOW_ONE = 1 - 2.0**-24  # the largest float32 below 1


def uniform(noise: torch.Tensor) -> torch.Tensor:
    """The noise within [0, 1). A float64 draw becomes 1 now and then, when it is cast."""
    return noise.clamp(0.0, _BELOW_ONE)


def choice(probs: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    """The inverse of each row's distribution function, at `noise` of shape (n, 1).

    An option of probability 0 never comes up, however the sums are rounded.
    """
    totals = probs.cumsum(dim=1)
    is_reached = (totals > noise * totals[:, -1:]) & (probs > 0)
    return is_reached.float().argmax(dim=1)


def standard_normal(noise: torch.Tensor) -> torch.Tensor:
    """Box and Muller's (1958) transform, from shape (n, 2·d) to (n, d). It is finite at 0."""
    first, second = noise.chunk(2, dim=1)
    return (-2 * (1 - first).log()).sqrt() * (2 * math.pi * second).cos()
