"""Muon's work before its iteration, in two passes over a matrix. Separate operations move twice the bytes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .newton_schulz import LEAST_NORM

PART = tl.constexpr(2048)  # elements for each program


def unit_direction(momentum: Tensor, gradient: Tensor, scale: float, decay: float) -> Tensor:
    """Moves `momentum` towards `gradient` × `scale`, and gives Nesterov's direction in float16, with a norm of 1."""
    gradient = gradient.contiguous()
    count = momentum.numel()
    parts = triton.cdiv(count, PART.value)
    squares = momentum.new_empty(parts)
    direction = torch.empty_like(momentum, dtype=torch.float16)
    with torch.cuda.device_of(momentum):
        _advance[(parts,)](momentum, gradient, squares, scale, decay, count)
        norm = squares.sum().sqrt().clamp_min(LEAST_NORM)
        _normalise[(parts,)](momentum, gradient, norm, direction, scale, decay, count)
    return direction


@triton.jit
def _advance(
    momentum: tl.tensor, gradient: tl.tensor, squares: tl.tensor, scale: float, decay: float, count: int
) -> None:
    places = tl.program_id(0).to(tl.int64) * PART + tl.arange(0, PART)
    inside = places < count
    new = tl.load(gradient + places, inside, 0.0).to(tl.float32) * scale
    moved = _between(new, tl.load(momentum + places, inside, 0.0), decay)
    tl.store(momentum + places, moved, inside)
    nesterov = _between(new, moved, decay)
    tl.store(squares + tl.program_id(0), tl.sum(nesterov * nesterov))


@triton.jit
def _normalise(
    momentum: tl.tensor,
    gradient: tl.tensor,
    norm: tl.tensor,
    direction: tl.tensor,
    scale: float,
    decay: float,
    count: int,
) -> None:
    places = tl.program_id(0).to(tl.int64) * PART + tl.arange(0, PART)
    inside = places < count
    new = tl.load(gradient + places, inside).to(tl.float32) * scale
    nesterov = _between(new, tl.load(momentum + places, inside), decay)
    tl.store(direction + places, (nesterov / tl.load(norm)).to(tl.float16), inside)


@triton.jit
def _between(start: tl.tensor, end: tl.tensor, share: float) -> tl.tensor:
    return start + share * (end - start)
