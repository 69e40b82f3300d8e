"""The learned codec on a device: it stores a token's coefficients along the directions that a trained drafter reads.

The directions are not orthogonal, so one matrix takes the coefficients, and another rebuilds features from them. Each
coefficient has a mean square of 1. Those with the same number of bits are a band, the most exact band first.
"""

from dataclasses import dataclass
from typing import NamedTuple

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_pipeline.common.storage.checksums import checksum

from .codecs import BF16_BYTES, MOST_LEARNED_BITS
from .entries import as_bytes, from_bytes
from .quantising import codes_to_planes, planes_to_codes, product_dtype, quantise, token_sizes


def basis_fingerprint(fc: Tensor) -> str:
    """How a manifest names the drafter that its codec was learned from."""
    return checksum([as_bytes(fc).numpy()])


class LearnedBand(NamedTuple):
    rotation: Tensor  # float16 [directions, directions]
    levels: Tensor  # the value of each code

    @property
    def directions(self) -> int:
        return len(self.rotation)

    @property
    def bits(self) -> int:
        return len(self.levels).bit_length() - 1


@dataclass(frozen=True)
class LearnedCalibration:
    rms: Tensor  # [width]
    analysis: Tensor  # float16 [width, directions]: coefficients = (features / rms) @ analysis
    synthesis: Tensor  # the same shape: features ≈ (coefficients @ synthesis.T) * rms, with the least squared error
    mean: Tensor  # [directions]: of each coefficient
    deviation: Tensor  # [directions]: from that mean
    strength: Tensor  # [directions]: how much each matters to the drafter, with a mean square of 1
    bands: list[LearnedBand]

    def to_bytes(self) -> bytes:
        tensors = {name: value for name, value in vars(self).items() if name != "bands"}
        for number, band in enumerate(self.bands):
            tensors[f"rotation.{number}"] = band.rotation
            tensors[f"levels.{number}"] = band.levels
        return safetensors.torch.save({name: tensor.contiguous().cpu() for name, tensor in tensors.items()})

    @classmethod
    def from_bytes(cls, data: bytes) -> "LearnedCalibration":
        tensors = safetensors.torch.load(data)
        numbers = range(sum(name.startswith("rotation.") for name in tensors))
        bands = [LearnedBand(tensors.pop(f"rotation.{number}"), tensors.pop(f"levels.{number}")) for number in numbers]
        return cls(**tensors, bands=bands)


class LearnedEncoding:
    def __init__(self, calibration: LearnedCalibration, device: torch.device) -> None:
        self.dtype = product_dtype(device)
        self.rms = calibration.rms.to(device)
        self.analysis = calibration.analysis.to(device, self.dtype)
        self.synthesis = calibration.synthesis.to(device, self.dtype)
        self.mean = calibration.mean.to(device)
        self.deviation = calibration.deviation.to(device)
        self.strength = calibration.strength.to(device)
        self.rotations = [band.rotation.to(device, self.dtype) for band in calibration.bands]
        self.levels = [band.levels.to(device) for band in calibration.bands]
        self.bits = [band.bits for band in calibration.bands]
        self.directions = [band.directions for band in calibration.bands]

    def encode(self, features: Tensor) -> Tensor:
        """[tokens, width] to uint8 [tokens, encoded bytes]: the bands' scales, then their codes."""
        standard = (self.coefficients(features) - self.mean) / self.deviation
        scales = []
        code_bytes = []
        for band, values in enumerate(standard.split(self.directions, 1)):
            quantised = quantise(self._product(values, self.rotations[band]), self.levels[band])
            scales.append(quantised.spread / quantised.alignment)
            code_bytes.append(codes_to_planes(quantised.codes, self.bits[band]))
        all_scales = F.pad(torch.cat(scales, 1), (0, MOST_LEARNED_BITS - len(scales)))
        return torch.cat([as_bytes(all_scales.bfloat16()), *code_bytes], 1)

    def decode(self, encoded: Tensor) -> Tensor:
        """The best guess at the features, as float32 in the target's own scale."""
        return self._features(self.decode_coefficients(encoded))

    def coefficients(self, features: Tensor) -> Tensor:
        return self._product(features.float() / self.rms, self.analysis)

    def decode_coefficients(self, encoded: Tensor) -> Tensor:
        code_sizes = [directions * bits // 8 for directions, bits in zip(self.directions, self.bits)]
        scale_bytes, *code_bytes = encoded.split([BF16_BYTES * MOST_LEARNED_BITS, *code_sizes], 1)
        scales = from_bytes(scale_bytes, torch.bfloat16).float()
        parts = []
        for band, rotation in enumerate(self.rotations):
            rotated = self.levels[band].to(self.dtype)[planes_to_codes(code_bytes[band], self.bits[band])]
            parts.append((rotated @ rotation.T).float() * scales[:, band : band + 1])
        return torch.cat(parts, 1) * self.deviation + self.mean

    def on_features(self, weight: Tensor) -> Tensor:
        """A weight [out, width] that gives on features what `weight` gives on their coefficients."""
        return self._product(weight, self.analysis.T) / self.rms

    def visible(self, features: Tensor) -> Tensor:
        """Exact features without what this codec drops."""
        return self._features(self.coefficients(features))

    def blind(self, weight: Tensor) -> Tensor:
        """A weight [out, width] that gives on exact features what `weight` gives on `visible` ones."""
        return self.on_features(self._product(weight * self.rms, self.synthesis))

    def _features(self, coefficients: Tensor) -> Tensor:
        return self._product(coefficients, self.synthesis.T) * self.rms

    def _product(self, vectors: Tensor, matrix: Tensor) -> Tensor:
        """Each vector is brought to unit size first, since an attention sink's would overflow float16."""
        sizes = token_sizes(vectors)
        return ((vectors / sizes).to(self.dtype) @ matrix).float() * sizes
