"""Features to a codec's bytes and back, on the device."""

from dataclasses import dataclass, field

import safetensors.torch
import torch
from torch import Tensor

from .codecs import SCALE_BYTES, Codec, FeatureShape
from .entries import as_bytes, from_bytes

TINY = 1e-20


@dataclass(frozen=True)
class Calibration:
    """What a codec learned from the first samples. Standardised features are features / divisor - offset."""

    rms: Tensor  # [width]: each channel's size, which training scales by. The exact codec has nothing else.
    divisor: Tensor | None = None  # [width]
    offset: Tensor | None = None  # [width]
    bases: list[Tensor] = field(default_factory=list)  # for each band: float16 [channels, directions]
    levels: list[Tensor] = field(default_factory=list)  # for each band: the value of each code

    def to_bytes(self) -> bytes:
        tensors = {"rms": self.rms, "divisor": self.divisor, "offset": self.offset}
        for band, (basis, levels) in enumerate(zip(self.bases, self.levels)):
            tensors[f"basis.{band}"] = basis
            tensors[f"levels.{band}"] = levels
        return safetensors.torch.save({name: t.contiguous().cpu() for name, t in tensors.items() if t is not None})

    @classmethod
    def from_bytes(cls, data: bytes) -> "Calibration":
        tensors = safetensors.torch.load(data)
        bands = range(sum(name.startswith("basis.") for name in tensors))
        return cls(
            rms=tensors["rms"],
            divisor=tensors.get("divisor"),
            offset=tensors.get("offset"),
            bases=[tensors[f"basis.{band}"] for band in bands],
            levels=[tensors[f"levels.{band}"] for band in bands],
        )


class ExactEncoding:
    """Features as they are, in bf16."""

    def encode(self, features: Tensor) -> Tensor:
        return as_bytes(features.bfloat16())

    def decode(self, encoded: Tensor) -> Tensor:
        return from_bytes(encoded, torch.bfloat16).float()

    def visible(self, features: Tensor) -> Tensor:
        return features

    def blind(self, weight: Tensor) -> Tensor:
        return weight


class BandEncoding:
    """A lossy codec with its calibration, on one device."""

    def __init__(self, codec: Codec, shape: FeatureShape, calibration: Calibration, device: torch.device) -> None:
        assert calibration.divisor is not None and calibration.offset is not None
        self.bands = codec.bands(shape)
        self.drops_directions = codec.drops_directions
        self.dtype = torch.float16 if device.type == "cuda" else torch.float32  # products only see unit-scale values
        self.bases = [basis.to(device, self.dtype) for basis in calibration.bases]
        self.levels = [levels.to(device) for levels in calibration.levels]
        self.divisor = calibration.divisor.to(device)
        self.offset = calibration.offset.to(device)

    def encode(self, features: Tensor) -> Tensor:
        """[tokens, width] to uint8 [tokens, encoded bytes]: the bands' scales, then their codes."""
        scales = []
        code_bytes = []
        for band, basis, levels in zip(self.bands, self.bases, self.levels):
            standard = features[:, band.channels].float() / self.divisor[band.channels] - self.offset[band.channels]
            size = _rms(standard)
            coordinates = ((standard / size).to(self.dtype) @ basis).float()
            spread = _rms(coordinates)
            unit = coordinates / spread
            boundaries = (levels[1:] + levels[:-1]) / 2
            codes = torch.bucketize(unit, boundaries, out_int32=True)
            # Least squares would shrink the vector. This scale keeps its component along the original whole.
            alignment = (unit * levels[codes]).mean(1, keepdim=True).clamp_min(TINY)
            scales.append(size * spread / alignment)
            code_bytes.append(_codes_to_bytes(codes.to(torch.uint8), band.bits))
        return torch.cat([as_bytes(torch.cat(scales, 1)), *code_bytes], 1)

    def decode(self, encoded: Tensor) -> Tensor:
        """The inverse of `encode`, as float32 in the target's own scale."""
        sizes = [SCALE_BYTES * len(self.bands), *(band.code_bytes for band in self.bands)]
        scale_bytes, *code_bytes = encoded.split(sizes, 1)
        scales = from_bytes(scale_bytes, torch.float32)
        sums: dict[int, Tensor] = {}  # of the bands of the same channels, by their first channel
        for number, band in enumerate(self.bands):
            coordinates = self.levels[number].to(self.dtype)[_bytes_to_codes(code_bytes[number], band.bits)]
            part = (coordinates @ self.bases[number].T).float() * scales[:, number : number + 1]
            first = band.channels.start
            sums[first] = sums[first] + part if first in sums else part
        return (torch.cat(list(sums.values()), 1) + self.offset) * self.divisor

    def visible(self, features: Tensor) -> Tensor:
        """Exact features without the directions that this codec drops: what its drafter sees when served."""
        if not self.drops_directions:
            return features
        return self._project(features / self.divisor) * self.divisor

    def blind(self, weight: Tensor) -> Tensor:
        """A weight [out, width] that gives on exact features what `weight` gives on `visible` ones."""
        if not self.drops_directions:
            return weight
        return self._project(weight * self.divisor) / self.divisor

    def _project(self, vectors: Tensor) -> Tensor:
        size = _rms(vectors)
        unit = (vectors / size).to(self.dtype)
        return sum((unit @ basis @ basis.T).float() for basis in self.bases) * size


Encoding = ExactEncoding | BandEncoding


def _rms(vectors: Tensor) -> Tensor:
    return vectors.square().mean(1, keepdim=True).sqrt().clamp_min(TINY)


def _codes_to_bytes(codes: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=codes.device)  # the first code takes the low bits
    return (codes.unflatten(1, (-1, len(shifts))) << shifts).sum(2, dtype=torch.uint8)


def _bytes_to_codes(data: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, 8, bits, dtype=torch.int32, device=data.device)
    return ((data[:, :, None].int() >> shifts) & (2**bits - 1)).flatten(1)
