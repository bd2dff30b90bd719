"""Drawing actions from uniform noise that the caller supplies.

An exported graph must not draw for itself: a runtime's generator starts alike in every session.
"""

import math

import torch

_BELOW_ONE = 1 - 2.0**-24  # the largest float32 below 1


def uniform(noise: torch.Tensor) -> torch.Tensor:
    """Return the noise within [0, 1). Now and then, casting a float64 draw makes it 1."""
    return noise.clamp(0.0, _BELOW_ONE)


def choice(probs: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    """Return the option of each row whose share of [0, 1) holds `noise`, of shape (n, 1).

    An option of probability 0 never comes up, however the sums are rounded.
    """
    totals = probs.cumsum(dim=1)
    is_reached = (totals > noise * totals[:, -1:]) & (probs > 0)
    return is_reached.float().argmax(dim=1)


def standard_normal(noise: torch.Tensor) -> torch.Tensor:
    """Return normal draws of shape (n, d) from noise of shape (n, 2·d).

    This is Box and Muller's (1958) transform. It takes log(1 − u), so as to be finite at u = 0.
    """
    first, second = noise.chunk(2, dim=1)
    return (-2 * (1 - first).log()).sqrt() * (2 * math.pi * second).cos()
