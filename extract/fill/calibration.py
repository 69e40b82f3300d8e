"""A codec's calibration, from the features of the first samples."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from dflash_pipeline.common.cache.codecs import Band, Codec, FeatureShape
from dflash_pipeline.common.cache.encoding import Calibration

SINK_RATIO = 5  # an attention sink's tap is this many times the median's size, and often hundreds
LLOYD_ROUNDS = 500
MIN_TOKENS = 4096
USUAL_TOKENS = 65536
TOKENS_PER_FEATURE = 32  # to find the directions that a codec can drop


@dataclass(frozen=True)
class _Moments:
    """Of the features, without attention sinks. A group is the channels that some bands share."""

    mean: Tensor  # [width]
    mean_square: Tensor  # [width]
    products: Tensor | None  # [groups, channels, channels]: the mean of x xᵀ within each group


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
    moments = _moments(batches, shape, groups)
    rms = _floored(moments.mean_square.sqrt(), shape)
    if not bands:
        return Calibration(rms)

    # Components that may be dropped stay uncentred, so that dropping them is a linear map, which folds into fc.
    centred = not codec.drops_directions
    if centred:
        variance = (moments.mean_square - moments.mean.square()).clamp_min(0)
        divisor = _floored(variance.sqrt(), shape)
    else:
        divisor = rms.clone()
    offset = moments.mean.float() / divisor

    # A random rotation spreads a band's variance evenly, which makes every coordinate close to normal.
    generator = torch.Generator().manual_seed(seed)
    bases = [_rotation(band.directions, generator, rms.device) for band in bands]
    if moments.products is not None:
        components = _principal_components(moments.products, bands, divisor, offset if centred else None)
        bases = [directions @ rotation for directions, rotation in zip(components, bases)]
    if codec.drops_directions:
        offset = torch.stack([basis @ (offset @ basis) for basis in bases]).sum(0)
    levels = [lloyd_max(band.bits) for band in bands]
    return Calibration(rms, divisor, offset, [basis.half() for basis in bases], levels)


def lloyd_max(bits: int) -> Tensor:
    """The levels that quantise a standard normal value with the least squared error."""
    normal = torch.distributions.Normal(0.0, 1.0)
    count = 2**bits
    quantiles = (torch.arange(count, dtype=torch.float64) + 0.5) / count
    levels = 3**0.5 * normal.icdf(quantiles)  # optimal for many levels, and a good start for few
    far = levels.new_tensor([40.0])
    for _ in range(LLOYD_ROUNDS):  # each level moves to the mean of the values that are nearest to it
        edges = torch.cat([-far, (levels[1:] + levels[:-1]) / 2, far])
        levels = -normal.log_prob(edges).exp().diff() / normal.cdf(edges).diff()
    return levels.float()


def _moments(batches: Iterable[Tensor], shape: FeatureShape, groups: int) -> _Moments:
    count = 0
    sums = []
    square_sums = []
    products = None
    for batch in batches:
        features = _without_sinks(batch, shape).float()
        count += len(features)
        sums.append(features.sum(0).double())
        square_sums.append(features.square().sum(0).double())
        if not groups:
            continue
        grouped = features.unflatten(1, (groups, -1)).transpose(0, 1)  # [groups, tokens, channels]
        if products is None:
            products = grouped.mT @ grouped
        else:
            products.baddbmm_(grouped.mT, grouped)
    if products is not None:
        products.div_(count)
    return _Moments(torch.stack(sums).sum(0) / count, torch.stack(square_sums).sum(0) / count, products)


def _without_sinks(features: Tensor, shape: FeatureShape) -> Tensor:
    tap_sizes = features.unflatten(1, (shape.taps, -1)).norm(dim=2, dtype=torch.float32)
    is_usual = (tap_sizes <= SINK_RATIO * tap_sizes.median(0).values).all(1)
    return features[is_usual]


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


def _floored(sizes: Tensor, shape: FeatureShape) -> Tensor:
    """Keeps a channel that hardly moved in calibration from being blown up when it does."""
    by_tap = sizes.float().view(shape.taps, -1)
    floor = by_tap.median(1, keepdim=True).values / 100
    return by_tap.maximum(floor).clamp_min(1e-8).flatten()


def _rotation(size: int, generator: torch.Generator, device: torch.device) -> Tensor:
    return torch.linalg.qr(torch.randn(size, size, generator=generator).to(device)).Q
