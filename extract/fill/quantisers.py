"""What a band needs whatever its directions: a rotation that makes its coordinates normal, and levels for those."""

from functools import cache

import torch
from torch import Tensor

LLOYD_ROUNDS = 500


def lloyd_max(bits: int) -> Tensor:
    """The levels that quantise a standard normal value with the least squared error."""
    return _lloyd_max(bits).clone()  # a file cannot hold one tensor under two names


@cache
def _lloyd_max(bits: int) -> Tensor:
    normal = torch.distributions.Normal(0.0, 1.0)
    count = 2**bits
    quantiles = (torch.arange(count, dtype=torch.float64) + 0.5) / count
    levels = 3**0.5 * normal.icdf(quantiles)  # optimal for many levels, and a good start for few
    far = levels.new_tensor([40.0])
    for _ in range(LLOYD_ROUNDS):  # each level moves to the mean of the values that are nearest to it
        edges = torch.cat([-far, (levels[1:] + levels[:-1]) / 2, far])
        levels = -normal.log_prob(edges).exp().diff() / normal.cdf(edges).diff()
    return levels.float()


def random_rotation(size: int, generator: torch.Generator, device: torch.device) -> Tensor:
    return torch.linalg.qr(torch.randn(size, size, generator=generator).to(device)).Q
