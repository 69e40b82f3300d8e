"""The codecs: which directions of a token's features each one stores, and in how many bits.

Every lossy codec is a list of bands. A band is an orthonormal set of directions in the standardised features, and
stores a token's coordinates along them as Lloyd-Max codes with one scale. With many bits, any directions will do, so a
band is one tap under a random rotation. With few, it pays to spend them where the variance is, so a band is a group of
principal components. Calibration, encoding, decoding and the cache's size all follow from what is declared here.

The learned codec is the exception. Only its size is fixed here, and its bands come out of its calibration.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

SCALE_BYTES = 4  # a float32 for each band
BF16_BYTES = 2
LEARNED = "learned"
LEARNED_BITS = 0.5  # for each feature, by default
MOST_LEARNED_BITS = 6  # for one direction. There is a band for each number of bits, with a scale in bf16.
GROUP = 8  # directions get their bits in groups of this many, so that every bit of a group is a byte


@dataclass(frozen=True)
class FeatureShape:
    taps: int
    hidden: int

    @property
    def width(self) -> int:
        return self.taps * self.hidden

    def channels_of_taps(self) -> list[slice]:
        return [slice(tap * self.hidden, (tap + 1) * self.hidden) for tap in range(self.taps)]


@dataclass(frozen=True)
class Band:
    channels: slice  # the features that it is taken from. Bands of the same channels are listed together.
    directions: int
    bits: int  # for each direction: 1, 2, 4 or 8

    @property
    def code_bytes(self) -> int:
        return self.directions * self.bits // 8


@dataclass(frozen=True)
class Codec:
    name: str
    bands: Callable[[FeatureShape], list[Band]]  # the exact codec and the learned one declare none
    principal: bool = False  # whether the bands are principal components, the strongest first
    drops_directions: bool = False  # if so, a drafter must be made blind to them before it is served
    bits: float | None = None  # for each feature, in the learned codec alone

    def encoded_bytes(self, shape: FeatureShape) -> int:
        """What one token's features take."""
        if self.bits is not None:
            return BF16_BYTES * MOST_LEARNED_BITS + learned_code_bytes(shape, self.bits)
        bands = self.bands(shape)
        if not bands:
            return BF16_BYTES * shape.width
        return sum(SCALE_BYTES + band.code_bytes for band in bands)


def learned_codec(bits: float) -> Codec:
    return Codec(LEARNED, _no_bands, drops_directions=True, bits=bits)


def learned_code_bytes(shape: FeatureShape, bits: float) -> int:
    return max(round(bits * shape.width / 8), 1)


def _no_bands(_shape: FeatureShape) -> list[Band]:
    return []


def _whole_taps(shape: FeatureShape, bits: int) -> list[Band]:
    return [Band(channels, shape.hidden, bits) for channels in shape.channels_of_taps()]


def _graded_taps(shape: FeatureShape) -> list[Band]:
    """Of each tap's components, a quarter at 4 bits, a quarter at 2 and half at 1."""
    quarter = shape.hidden // 16 * 4  # rounded down, so that every band fills whole bytes
    bands = []
    for channels in shape.channels_of_taps():
        bands.append(Band(channels, shape.hidden - 3 * quarter, bits=4))
        bands.append(Band(channels, quarter, bits=2))
        bands.append(Band(channels, 2 * quarter, bits=1))
    return bands


def _strongest_half(shape: FeatureShape) -> list[Band]:
    """Of the components of all taps together, a tenth at 4 bits, a fifth at 2 and a fifth at 1."""

    def band(share: float, bits: int) -> Band:
        multiple_of_8 = max(8, round(shape.width * share / 8) * 8)
        return Band(slice(0, shape.width), multiple_of_8, bits)

    return [band(0.1, bits=4), band(0.2, bits=2), band(0.2, bits=1)]


EXACT = Codec("bf16", _no_bands)
CODECS = {
    codec.name: codec
    for codec in (  # the most faithful first, which is the order in which --max-size tries them
        EXACT,
        Codec("q8", partial(_whole_taps, bits=8)),
        Codec("q4", partial(_whole_taps, bits=4)),
        Codec("q2", _graded_taps, principal=True),
        Codec("pca", _strongest_half, principal=True, drops_directions=True),
    )
}
