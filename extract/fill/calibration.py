"""A codec's calibration, from the features of the first samples."""

from collections.abc import Iterable

import torch
from torch import Tensor

from dflash_pipeline.common.cache.codecs import Band, Codec, FeatureShape
from dflash_pipeline.common.cache.encoding import Calibration

from .moments import floored, moments_of
from .quantisers import lloyd_max, random_rotation

MIN_TOKENS = 4096
USUAL_TOKENS = 65536
TOKENS_PER_FEATURE = 32  # to find the directions that a codec can drop


def calibration_tokens(codec: Codec, shape: FeatureShape, available: int) -> int:
    """How many tokens to calibrate on."""
    if codec.drops_directions:
        return max(TOKENS_PER_FEATURE * shape.width, USUAL_TOKENS)
    if codec.principal:
        return USUAL_TOKENS
    return min(max(available // 16, MIN_TOKENS), USUAL_TOKENS)  # a small cache should not take twice as long


def calibrate(batches: Iterable[Tensor], codec: Codec, shape: FeatureShape, seed: int) -> Calibration:
    """Each batch is features, [tokens, width]."""
    bands = codec.bands(shape)
    groups = len({band.channels.start for band in bands}) if codec.principal else 0
    moments = moments_of(batches, shape, groups)
    rms = floored(moments.mean_square.sqrt(), shape)
    if not bands:
        return Calibration(rms)

    # Components that may be dropped stay uncentred, so that dropping them is a linear map, which folds into fc.
    centred = not codec.drops_directions
    if centred:
        variance = (moments.mean_square - moments.mean.square()).clamp_min(0)
        divisor = floored(variance.sqrt(), shape)
    else:
        divisor = rms.clone()
    offset = moments.mean.float() / divisor

    # A random rotation spreads a band's variance evenly, which makes every coordinate close to normal.
    generator = torch.Generator().manual_seed(seed)
    bases = [random_rotation(band.directions, generator, rms.device) for band in bands]
    if moments.products is not None:
        components = _principal_components(moments.products, bands, divisor, offset if centred else None)
        bases = [directions @ rotation for directions, rotation in zip(components, bases)]
    if codec.drops_directions:
        offset = torch.stack([basis @ (offset @ basis) for basis in bases]).sum(0)
    levels = [lloyd_max(band.bits) for band in bands]
    return Calibration(rms, divisor, offset, [basis.half() for basis in bases], levels)


def _principal_components(products: Tensor, bands: list[Band], divisor: Tensor, centre: Tensor | None) -> list[Tensor]:
    """[channels, directions] for each band. `products` takes gigabytes, and is standardised in place."""
    bands_in_a_group = len(bands) // len(products)
    components: list[Tensor] = []
    for number, matrix in enumerate(products):
        group = bands[number * bands_in_a_group : (number + 1) * bands_in_a_group]
        channels = group[0].channels
        matrix.div_(divisor[channels]).div_(divisor[channels, None])
        if centre is not None:
            matrix.addr_(centre[channels], centre[channels], alpha=-1)
        counts = [band.directions for band in group]
        strongest_first = torch.linalg.eigh(matrix).eigenvectors[:, -sum(counts) :].flip(1)
        components += strongest_first.split(counts, 1)
    return components
