"""Features to bytes and back, on the device.

Every lossy codec is a list of bands. A band is an orthonormal set of directions in the standardised features, and
stores a token's coordinates as Lloyd-Max codes with one scale. For q8 and q4 a band is one tap under a random
rotation. With fewer bits it pays to spend them where the variance is, so a band is a rotated group of principal
components: of one tap for q2, which keeps them all, and of all taps together for pca, which drops half.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from .entries import as_bytes, from_bytes

CODECS = ("bf16", "q8", "q4", "q2", "pca")  # most faithful first
PCA_BANDS = ((0.1, 4), (0.2, 2), (0.2, 1))  # share of the components, bits each
SCALE_BYTES = 4
TINY = 1e-20


@dataclass(frozen=True)
class Band:
    channels: slice
    width: int
    bits: int

    @property
    def code_bytes(self) -> int:
        return self.width * self.bits // 8


def bands(codec: str, taps: int, hidden: int) -> list[Band]:
    if codec == "bf16":
        return []
    if codec == "pca":
        width = taps * hidden
        return [Band(slice(0, width), max(8, round(width * share / 8) * 8), bits) for share, bits in PCA_BANDS]
    grades = [(hidden, int(codec[1:]))]
    if codec == "q2":  # a quarter, a quarter and a half of the components, in whole bytes
        quarter = hidden // 16 * 4
        grades = [(hidden - 3 * quarter, 4), (quarter, 2), (2 * quarter, 1)]
    return [Band(slice(tap * hidden, (tap + 1) * hidden), *grade) for tap in range(taps) for grade in grades]


def encoded_bytes(codec: str, taps: int, hidden: int) -> int:
    """Bytes that one token's features take."""
    return sum(SCALE_BYTES + band.code_bytes for band in bands(codec, taps, hidden)) or 2 * taps * hidden


class Codec:
    """`tensors` are a calibration's: `rms`, and for a lossy codec `offset`, `divisor`, `basis.N` and `levels.N`."""

    def __init__(self, name: str, taps: int, hidden: int, tensors: dict[str, Tensor], device: torch.device) -> None:
        self.name, self.bands = name, bands(name, taps, hidden)
        self.dtype = torch.float16 if device.type == "cuda" else torch.float32  # products only see unit-scale values
        self.bases = [tensors[f"basis.{n}"].to(device, self.dtype) for n in range(len(self.bands))]
        self.levels = [tensors[f"levels.{n}"].to(device) for n in range(len(self.bands))]
        if self.bands:
            self.offset, self.divisor = tensors["offset"].to(device), tensors["divisor"].to(device)

    def encode(self, features: Tensor) -> Tensor:
        """[tokens, taps × hidden] to uint8 [tokens, encoded_bytes]: the bands' scales, then their codes."""
        if not self.bands:
            return as_bytes(features.bfloat16())
        scales, codes = [], []
        for band, basis, levels in zip(self.bands, self.bases, self.levels):
            standard = features[:, band.channels].float() / self.divisor[band.channels] - self.offset[band.channels]
            size = _rms(standard)
            coordinates = ((standard / size).to(self.dtype) @ basis).float()
            unit = coordinates / (spread := _rms(coordinates))
            code = torch.bucketize(unit, (levels[1:] + levels[:-1]) / 2, out_int32=True)
            # Least squares would shrink the vector. This scale keeps its component along the original whole.
            scales.append(size * spread / (unit * levels[code]).mean(1, keepdim=True).clamp_min(TINY))
            codes.append(_pack(code.to(torch.uint8), band.bits))
        return torch.cat([as_bytes(torch.cat(scales, 1)), *codes], 1)

    def decode(self, encoded: Tensor) -> Tensor:
        """The inverse of `encode`, as float32 in the target's own scale."""
        if not self.bands:
            return from_bytes(encoded, torch.bfloat16).float()
        scales, *codes = encoded.split([SCALE_BYTES * len(self.bands), *(band.code_bytes for band in self.bands)], 1)
        scales = from_bytes(scales, torch.float32)
        parts = [
            (levels.to(self.dtype)[_unpack(code, band.bits)] @ basis.T).float() * scales[:, n : n + 1]
            for n, (band, basis, levels, code) in enumerate(zip(self.bands, self.bases, self.levels, codes))
        ]
        together = sum(band.channels == self.bands[0].channels for band in self.bands)
        sums = [sum(parts[first + 1 : first + together], parts[first]) for first in range(0, len(parts), together)]
        return (torch.cat(sums, 1) + self.offset) * self.divisor

    def visible(self, features: Tensor) -> Tensor:
        """Exact features without the directions that this codec drops: what its drafter sees when served."""
        return self._project(features / self.divisor) * self.divisor if self.name == "pca" else features

    def blind(self, weight: Tensor) -> Tensor:
        """A weight [out, taps × hidden] that gives on raw features what `weight` gives on `visible` ones."""
        return self._project(weight * self.divisor) / self.divisor if self.name == "pca" else weight

    def _project(self, vectors: Tensor) -> Tensor:
        size = _rms(vectors)
        unit = (vectors / size).to(self.dtype)
        return sum((unit @ basis @ basis.T).float() for basis in self.bases) * size


def _rms(vectors: Tensor) -> Tensor:
    return vectors.square().mean(1, keepdim=True).sqrt().clamp_min(TINY)


def _pack(codes: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=codes.device)  # the first code takes the low bits
    return (codes.unflatten(1, (-1, len(shifts))) << shifts).sum(2, dtype=torch.uint8)


def _unpack(packed: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, 8, bits, dtype=torch.int32, device=packed.device)
    return ((packed[:, :, None].int() >> shifts) & (2**bits - 1)).flatten(1)
