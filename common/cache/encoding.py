"""Features to a codec's bytes and back, on the device."""

from dataclasses import dataclass, field

import safetensors.torch
import torch
from torch import Tensor

from .codecs import SCALE_BYTES, Codec, FeatureShape
from .entries import as_bytes, from_bytes
from .learned import LearnedEncoding
from .quantising import bytes_to_codes, codes_to_bytes, product_dtype, quantise, token_sizes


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
        self.dtype = product_dtype(device)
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
            size = token_sizes(standard)
            coordinates = ((standard / size).to(self.dtype) @ basis).float()
            quantised = quantise(coordinates, levels)
            scales.append(size * quantised.spread / quantised.alignment)
            code_bytes.append(codes_to_bytes(quantised.codes, band.bits))
        return torch.cat([as_bytes(torch.cat(scales, 1)), *code_bytes], 1)

    def decode(self, encoded: Tensor) -> Tensor:
        """The inverse of `encode`, as float32 in the target's own scale."""
        sizes = [SCALE_BYTES * len(self.bands), *(band.code_bytes for band in self.bands)]
        scale_bytes, *code_bytes = encoded.split(sizes, 1)
        scales = from_bytes(scale_bytes, torch.float32)
        sums: dict[int, Tensor] = {}  # of the bands of the same channels, by their first channel
        for number, band in enumerate(self.bands):
            coordinates = self.levels[number].to(self.dtype)[bytes_to_codes(code_bytes[number], band.bits)]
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
        size = token_sizes(vectors)
        unit = (vectors / size).to(self.dtype)
        return sum((unit @ basis @ basis.T).float() for basis in self.bases) * size


Encoding = ExactEncoding | BandEncoding | LearnedEncoding
