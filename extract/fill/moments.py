"""The statistics of the first samples' features, from which every codec is calibrated."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from dflash_pipeline.common.cache.codecs import FeatureShape

SINK_RATIO = 5  # an attention sink's tap is this many times the median's size, and often hundreds


@dataclass(frozen=True)
class Moments:
    """Of the features, without attention sinks. A group is the channels that some bands share."""

    mean: Tensor  # [width]
    mean_square: Tensor  # [width]
    products: Tensor | None  # [groups, channels, channels]: the mean of x xᵀ within each group


def moments_of(batches: Iterable[Tensor], shape: FeatureShape, groups: int) -> Moments:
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
    return Moments(torch.stack(sums).sum(0) / count, torch.stack(square_sums).sum(0) / count, products)


def _without_sinks(features: Tensor, shape: FeatureShape) -> Tensor:
    tap_sizes = features.unflatten(1, (shape.taps, -1)).norm(dim=2, dtype=torch.float32)
    is_usual = (tap_sizes <= SINK_RATIO * tap_sizes.median(0).values).all(1)
    return features[is_usual]


def floored(sizes: Tensor, shape: FeatureShape) -> Tensor:
    """Keeps a channel that hardly moved in calibration from being blown up when it does."""
    by_tap = sizes.float().view(shape.taps, -1)
    floor = by_tap.median(1, keepdim=True).values / 100
    return by_tap.maximum(floor).clamp_min(1e-8).flatten()
