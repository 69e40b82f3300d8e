"""Features that a broken target or GPU gave must never be recorded."""

import torch
from torch import Tensor

from dflash_pipeline.common.cache import FeatureCache
from dflash_pipeline.common.errors import UserError


def sound_tokens(features: Tensor, taps: int) -> Tensor:
    """bool [tokens]: whether every tap is finite and not all zeros."""
    tap_sizes = features.unflatten(1, (taps, -1)).norm(dim=2, dtype=torch.float32)
    return (tap_sizes.isfinite() & (tap_sizes > 0)).all(1)


def require_sound(cache: FeatureCache, samples: range, is_sound: Tensor) -> None:
    by_sample = is_sound.cpu().split(cache.index.lengths_of(samples).tolist())
    for sample, sample_is_sound in zip(samples, by_sample):
        if not sample_is_sound.all():
            origin = cache.origin(sample)
            raise UserError(
                f"The target gave NaN, infinite or all-zero features for {origin.source}:{origin.line}, so its shard "
                "was not recorded. Check the target's weights and the GPU (`dflash doctor`)."
            )
