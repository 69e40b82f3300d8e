"""A matrix and its transpose in float8, from one pass over it at the speed of a plain copy."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 128  # which takes 32 KB of shared memory


def both_layouts(x: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    height, width = x.shape
    rows = x.new_empty(height, width, dtype=dtype)
    columns = x.new_empty(width, height, dtype=dtype)
    tiles = triton.cdiv(width, TILE), triton.cdiv(height, TILE)
    with torch.cuda.device(x.device):
        _cast_tile[tiles](x, scale, rows, columns, height, width, TILE, num_warps=8)
    return rows, columns


@triton.jit
def _cast_tile(
    x: tl.tensor, scale: tl.tensor, rows: tl.tensor, columns: tl.tensor, height: int, width: int, tile: tl.constexpr
) -> None:
    row = tl.program_id(1).to(tl.int64) * tile + tl.arange(0, tile)[:, None]
    column = tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile)[None, :]
    inside = (row < height) & (column < width)
    values = tl.load(x + row * width + column, inside).to(tl.float32)
    small = (values * (1 / tl.load(scale))).to(rows.dtype.element_ty)
    tl.store(rows + row * width + column, small, inside)
    tl.store(columns + column * height + row, small, inside)
