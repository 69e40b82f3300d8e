"""A matrix product whose result is symmetric, in Triton: only the tiles on and above the diagonal are computed."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

TILE = tl.constexpr(128)
DEPTH = tl.constexpr(64)  # of the sum, at a time


def symmetric_product(a: Tensor, b: Tensor, alpha: float, beta: float) -> Tensor:
    """alpha × a @ b.T + beta × a. Both are contiguous, or both are transposes of contiguous matrices."""
    side, depth = a.shape
    out = a.new_empty(side, side)
    transposed = not a.is_contiguous()
    if transposed:
        factors = [TensorDescriptor.from_tensor(x.T, [DEPTH.value, TILE.value]) for x in (a, b)]
    else:
        factors = [TensorDescriptor.from_tensor(x, [TILE.value, DEPTH.value]) for x in (a, b)]
    squares = [TensorDescriptor.from_tensor(x, [TILE.value, TILE.value]) for x in (a if beta else out, out)]
    tiles = triton.cdiv(side, TILE.value)
    with torch.cuda.device_of(a):
        _product_tile[tiles, tiles](*factors, *squares, depth, alpha, beta, bool(beta), transposed, num_stages=3)
    return out


@triton.jit
def _product_tile(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    addend: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    depth: int,
    alpha: float,
    beta: float,
    adds: tl.constexpr,
    transposed: tl.constexpr,
) -> None:
    row = tl.program_id(1) * TILE
    column = tl.program_id(0) * TILE
    if column < row:
        return
    total = tl.zeros([TILE, TILE], tl.float32)
    for first in range(0, depth, DEPTH):
        if transposed:
            total = tl.dot(a.load([first, row]).T, b.load([first, column]), total)
        else:
            total = tl.dot(a.load([row, first]), b.load([column, first]).T, total)
    total *= alpha
    if adds:
        total += beta * addend.load([row, column]).to(tl.float32)
    rounded = total.to(out.dtype)
    out.store([row, column], rounded)
    if column > row:
        out.store([column, row], rounded.T)
