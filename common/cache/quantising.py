"""What the lossy codecs share: coordinates that are close to normal, to Lloyd-Max codes with one scale, to bytes."""

from typing import NamedTuple

import torch
from torch import Tensor

TINY = 1e-20


class Quantised(NamedTuple):
    codes: Tensor  # uint8 [tokens, directions]
    spread: Tensor  # [tokens, 1]: the coordinates' root mean square
    # Least squares would shrink the vector. A scale of spread / alignment keeps its component along the original whole.
    alignment: Tensor


def quantise(coordinates: Tensor, levels: Tensor) -> Quantised:
    spread = token_sizes(coordinates)
    unit = coordinates / spread
    boundaries = (levels[1:] + levels[:-1]) / 2
    codes = torch.bucketize(unit, boundaries, out_int32=True)
    alignment = (unit * levels[codes]).mean(1, keepdim=True).clamp_min(TINY)
    return Quantised(codes.to(torch.uint8), spread, alignment)


def token_sizes(vectors: Tensor) -> Tensor:
    return vectors.square().mean(1, keepdim=True).sqrt().clamp_min(TINY)


def product_dtype(device: torch.device) -> torch.dtype:
    """A codec's products only see values of unit scale, for which float16 is more exact than bfloat16."""
    return torch.float16 if device.type == "cuda" else torch.float32


def codes_to_bytes(codes: Tensor, bits: int) -> Tensor:
    """`bits` is 1, 2, 4 or 8."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=codes.device)  # the first code takes the low bits
    return (codes.unflatten(1, (-1, len(shifts))) << shifts).sum(2, dtype=torch.uint8)


def bytes_to_codes(data: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, 8, bits, dtype=torch.int32, device=data.device)
    return ((data[:, :, None].int() >> shifts) & (2**bits - 1)).flatten(1)


def codes_to_planes(codes: Tensor, bits: int) -> Tensor:
    """For any number of bits: the lowest bit of every code, then the next bit of every code, and so on."""
    planes = [(codes >> bit) & 1 for bit in range(bits)]
    return codes_to_bytes(torch.cat(planes, 1), 1)


def planes_to_codes(data: Tensor, bits: int) -> Tensor:
    planes = bytes_to_codes(data, 1).unflatten(1, (bits, -1))
    shifts = torch.arange(bits, dtype=torch.int32, device=data.device)
    return (planes << shifts[:, None]).sum(1)
