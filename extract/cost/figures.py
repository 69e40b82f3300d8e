"""What one extraction worker takes. Here it is computed, and rehearsal.py measures the same."""

import math
from dataclasses import dataclass

import numpy as np

from dflash_pipeline.common.cache.codecs import BF16_BYTES
from dflash_pipeline.common.cache.keys import VALIDATION
from dflash_pipeline.common.cache.manifest import Manifest
from dflash_pipeline.extract.fill.common_files import calibration_samples
from dflash_pipeline.extract.fill.filler import BUFFERS
from dflash_pipeline.extract.fill.source import HEAD_TOKENS
from dflash_pipeline.extract.plan.sizes import FLOAT_BYTES

from .outline import CacheOutline
from .target_size import TargetSize

# Fitted to the 27B shape in docs/performance.md.
SHARE_OF_THE_CARD = 0.81  # that extraction reaches
FLOAT8_SPEED = 1.8  # of a product with its casts, against bf16
# Estimates.
UPLOAD_BYTES_PER_SECOND = 5e9  # of weights, from the page cache
LAUNCH_SECONDS = 15.0
WARM_UP_SECONDS = 45.0
LIBRARIES_BYTES = 3 * 10**9
EIGENVECTOR_MATRICES = 6  # as large as the one whose eigenvectors are sought
EIGENVECTOR_FLOPS = 400  # times the cube of its width. They take 10 s at 25,600 features on an H200.
DECODING_BYTES_PER_FLOP = 1 / 200  # how fast a card reads weights, against its arithmetic
DECODING_SECONDS_PER_LAYER = 0.0005  # for launching kernels from transformers


@dataclass(frozen=True)
class ExtractionFigures:
    launch_seconds: float  # until it reads the weights
    warm_up_seconds: float
    calibration_seconds: float
    rereading_seconds: float  # which all workers share
    flops_per_second: float  # of the arithmetic that real tokens need
    gpu_bytes: int
    libraries_bytes: int  # of host memory, in any process that runs the target
    host_bytes: int  # those included
    calibrating_host_bytes: int  # what the one that writes the common files takes besides
    decoding_seconds: dict[int, float]  # for a token of every prompt in a batch, by the batch's size
    timed: bool


@dataclass(frozen=True)
class Extractor:
    """How a worker is set up."""

    devices: list[str]
    batch_tokens: int
    compile: bool
    decoding_batches: tuple[int, ...]  # the sizes with which other stages will decode
    servers: int = 0  # that run the target's layers for the workers

    @property
    def on_gpu(self) -> bool:
        return self.devices[0] != "cpu"


def computed(outline: CacheOutline, size: TargetSize, extractor: Extractor, card_flops: float) -> ExtractionFigures:
    """`card_flops` is what the device sustains on a large matrix product."""
    manifest = outline.plan.manifest
    bf16_rate = SHARE_OF_THE_CARD * card_flops
    rate = _rate_in_float8(outline, size, card_flops) if manifest.is_fp8 and extractor.on_gpu else bf16_rate
    number_bytes = BF16_BYTES if extractor.on_gpu else FLOAT_BYTES
    tokens = _largest_batch(outline, extractor.batch_tokens)
    weights_bytes = number_bytes * size.weights
    own_layers = 0 if extractor.servers else (size.weights - size.frozen) // len(extractor.devices)
    own_weights = number_bytes * (size.frozen + own_layers)
    if manifest.is_fp8:
        own_weights -= (number_bytes - 1) * size.held_in_float8 // len(extractor.devices)
        own_weights += number_bytes * size.most_in_16_bits
    device_bytes = own_weights + _working_bytes(manifest, size, tokens, number_bytes)
    host_bytes = LIBRARIES_BYTES + BUFFERS * outline.largest_shard_bytes
    decoding = max(weights_bytes / (DECODING_BYTES_PER_FLOP * card_flops), DECODING_SECONDS_PER_LAYER * size.layers)
    eigenvector_flops = EIGENVECTOR_FLOPS * _solved_width(manifest) ** 3
    return ExtractionFigures(
        launch_seconds=LAUNCH_SECONDS,
        warm_up_seconds=WARM_UP_SECONDS,
        calibration_seconds=(calibration_flops(outline, size) + eigenvector_flops) / rate,
        rereading_seconds=rereading_seconds(outline, size, extractor),
        flops_per_second=rate,
        gpu_bytes=device_bytes if extractor.on_gpu else 0,
        libraries_bytes=LIBRARIES_BYTES,
        host_bytes=host_bytes if extractor.on_gpu else host_bytes + device_bytes,
        calibrating_host_bytes=2 * BF16_BYTES * size.frozen,  # the tensors, and a copy if they go to a bucket
        decoding_seconds={
            batch: decoding + 2 * size.active * batch / bf16_rate for batch in extractor.decoding_batches
        },
        timed=False,
    )


def rereading_seconds(outline: CacheOutline, size: TargetSize, extractor: Extractor) -> float:
    """A target in float8 takes its 16-bit matrices from the checkpoint for every batch of held-out samples."""
    plan = outline.plan
    if not plan.manifest.is_fp8:
        return 0.0
    batches = 0
    for shard in plan.manifest.shards(plan.index):
        if shard.array == VALIDATION:
            tokens = plan.index.read_lengths_of(shard.samples).sum()
            batches += min(math.ceil(tokens / extractor.batch_tokens), len(shard.samples))
    return batches * BF16_BYTES * size.held_in_float8 / UPLOAD_BYTES_PER_SECOND


def _rate_in_float8(outline: CacheOutline, size: TargetSize, card_flops: float) -> float:
    """The projections get faster, and all else takes as long as in bf16."""
    flops = outline.flops(size)
    projections = 2 * size.multiplied_in_float8 * float((outline.read_lengths - outline.shared_lengths).sum())
    saved = projections * (1 - 1 / FLOAT8_SPEED)
    return card_flops * flops / (flops / SHARE_OF_THE_CARD - saved)


def calibration_flops(outline: CacheOutline, size: TargetSize) -> float:
    """Of the target, which reads the samples whole, however little of them is stored."""
    plan = outline.plan
    if plan.manifest.borrows_calibration:
        return 0.0
    samples = calibration_samples(plan.manifest, plan.index)
    has_neighbour = np.isin(samples - 1, samples)
    return size.flops(outline.read_lengths[samples], 0, outline.shared_lengths[samples] * has_neighbour)


def _largest_batch(outline: CacheOutline, batch_tokens: int) -> int:
    longest = int(outline.read_lengths.max())
    tokens = longest + batch_tokens if outline.shared_lengths.any() else max(longest, batch_tokens)
    return min(tokens, int(outline.read_lengths.sum()))


def _working_bytes(manifest: Manifest, size: TargetSize, tokens: int, number_bytes: int) -> int:
    """Besides the weights: a batch's features, and the largest of a layer, the logits, encoding and calibrating."""
    width = manifest.feature_shape.width
    features = 2 * number_bytes * tokens * width  # the taps, and the same side by side
    layer = number_bytes * tokens * (3 * size.mlp + 6 * size.hidden)
    logits = 2 * number_bytes * min(HEAD_TOKENS, tokens) * size.vocabulary
    encoding = 2 * FLOAT_BYTES * tokens * width
    eigenvectors = EIGENVECTOR_MATRICES * FLOAT_BYTES * _solved_width(manifest) ** 2
    products = FLOAT_BYTES * _solved_width(manifest) ** 2
    return max(features + products + max(layer, logits, encoding), eigenvectors)


def _solved_width(manifest: Manifest) -> int:
    """Of the largest matrix whose eigenvectors calibration takes."""
    codec = manifest.codec_of()
    if manifest.borrows_calibration or not (codec.principal or codec.drops_directions):
        return 0
    return manifest.feature_shape.width if codec.drops_directions else manifest.feature_shape.hidden
