"""What all shards have in common, and the first worker writes before any: the frozen weights and the calibration."""

import numpy as np
import torch
from torch import Tensor

from dflash_pipeline.common.cache import FeatureCache, keys
from dflash_pipeline.common.cache.codecs import EXACT
from dflash_pipeline.common.cache.encoding import Calibration
from dflash_pipeline.common.cache.writer import write_recorded
from dflash_pipeline.common.console import say
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.storage.checksums import checksum

from .batches import Batcher
from .calibration import calibrate, calibration_tokens
from .soundness import require_sound, sound_tokens
from .source import FeatureSource


def write_common_files(cache: FeatureCache, source: FeatureSource, batcher: Batcher, seed: int) -> None:
    """Those that the cache lacks."""
    if not cache.ledger.is_done(keys.FROZEN):
        write_recorded(cache.ledger, keys.FROZEN, [source.frozen_weights().to_bytes()])
    if not cache.ledger.is_done(keys.CALIBRATION):
        data = _calibrate(cache, source, batcher, seed).to_bytes()
        _require_same_as_before(cache, checksum([data]))
        write_recorded(cache.ledger, keys.CALIBRATION_COPY, [data])
        write_recorded(cache.ledger, keys.CALIBRATION, [data])


def _calibrate(cache: FeatureCache, source: FeatureSource, batcher: Batcher, seed: int) -> Calibration:
    codec = cache.manifest.codec_of()
    shape = cache.manifest.feature_shape
    tokens_so_far = np.cumsum(cache.index.lengths_of(cache.training_samples))
    wanted = calibration_tokens(codec, shape, available=int(tokens_so_far[-1]))
    samples = cache.training_samples[: int(np.searchsorted(tokens_so_far, wanted)) + 1]
    say(f"Calibrating on {tokens_so_far[len(samples) - 1]:,} tokens.")

    def features_of(batch: range) -> Tensor:
        features = source.features(cache.planned_tokens(batch), cache.index.lengths_of(batch).tolist())
        require_sound(cache, batch, sound_tokens(features, shape.taps))
        return features

    try:
        return calibrate(batcher.map(features_of, samples), codec, shape, seed)
    except torch.OutOfMemoryError:
        raise UserError("Out of GPU memory in calibration. Lower --batch-tokens or raise --gpus-per-target.") from None


def _require_same_as_before(cache: FeatureCache, calibration: str) -> None:
    """A calibration that was lost can be made again only if it comes out as the one that encoded the shards."""
    if cache.manifest.codec_of() is EXACT:
        return
    encoded = (shard for shard in cache.shards if shard.array == keys.TRAINING and cache.ledger.is_done(shard.key))
    shard = next(encoded, None)
    if shard and cache.ledger.shard_notes(shard.key).calibration != calibration:
        raise UserError(
            f"{keys.CALIBRATION} and its copy are lost, and this machine does not reproduce it exactly, so the filled "
            "shards cannot be decoded. Use the device and --batch-tokens that made it, or extract to a new cache."
        )
