"""Where each sample goes, and so how large the cache will be, all before a GPU is touched."""

import math
from dataclasses import dataclass, replace

import numpy as np

from dflash_pipeline.common.cache import manifest as layout
from dflash_pipeline.common.cache.encoding import CODECS, bands
from dflash_pipeline.common.cache.manifest import TRAINING, VALIDATION, Manifest
from dflash_pipeline.common.cache.shard import whole_chunks
from dflash_pipeline.common.console import human_size
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.extract.fill.calibration import pca_shortfall
from dflash_pipeline.extract.settings import ExtractSettings

SHARD_BYTES = 1 << 30
MAX_SHARD_TOKENS = 1 << 17  # so that a small target's cache still has shards for several workers
PACKED_TOKEN_BYTES, PACKED_INDEX_BYTES, RECORD_BYTES, METADATA_BYTES = 1.7, 6, 120, 9000  # estimates


@dataclass(frozen=True)
class Plan:
    manifest: Manifest  # without `files` until they are written
    order: np.ndarray  # the corpus sample at each position of the cache
    index: np.ndarray  # int64 [samples, INDEX_COLUMNS]
    size: int

    @property
    def shortfall(self) -> str | None:
        """Why this plan's codec cannot be calibrated."""
        if self.manifest.codec != "pca" or "calibration" in self.manifest.fingerprints:
            return None
        tokens = int(self.index[self.manifest.validation_samples :, layout.LENGTH].sum())
        return pca_shortfall(tokens, len(self.manifest.layers) * self.manifest.hidden)


def plan_codecs(samples: np.ndarray, base: Manifest, settings: ExtractSettings, extra: int) -> dict[str, Plan]:
    """A plan for each codec, most faithful first. `extra` is the size of the files that do not depend on the plan."""
    held_out = _held_out(samples, settings)
    shuffled = np.random.default_rng(settings.seed).permutation(len(samples))
    order = np.concatenate([shuffled[held_out[shuffled]], shuffled[~held_out[shuffled]]])
    base = replace(base, validation_samples=int(held_out.sum()))
    return {codec: _plan(samples[order], order, replace(base, codec=codec), settings, extra) for codec in CODECS}


def choose(plans: dict[str, Plan], codec: str | None, samples: np.ndarray, settings: ExtractSettings) -> Plan:
    """The plan of `codec`, or else the most faithful one within --max-size."""
    if codec is None:
        assert settings.max_bytes is not None
        fitting = _fitting(plans, settings.max_bytes)
        if not fitting:
            smallest = min((plan for plan in plans.values() if not plan.shortfall), key=lambda plan: plan.size)
            raise too_large(smallest, plans, samples, settings.max_bytes, f"--max-size is {settings.max_size}")
        codec = fitting[0]
    if reason := plans[codec].shortfall:
        raise UserError(reason)
    return plans[codec]


def too_large(plan: Plan, plans: dict[str, Plan], samples: np.ndarray, room: int, why: str) -> UserError:
    remedies = [f"--codec {codec} ({human_size(plans[codec].size)})" for codec in _fitting(plans, room)[:1]]
    shards = sum(shard.size for shard in plan.manifest.shards(plan.index))
    # A smaller run may hold out a larger share of its tokens, and those are stored in bf16.
    held_out = sum(shard.size for shard in plan.manifest.shards(plan.index) if shard.array == VALIDATION)
    tokens = np.cumsum(samples["length"])
    affordable = 0.95 * (room - (plan.size - shards) - held_out) / shards * tokens[-1]
    if limit := int(samples["row"][min(np.searchsorted(tokens, affordable), len(tokens) - 1)] - samples["row"][0]):
        remedies.append(f"--limit {limit} with {plan.manifest.codec}")
    remedy = f"It would fit with {' or '.join(remedies)}." if remedies else "No codec or --limit fits in so little."
    return UserError(f"The cache needs {human_size(plan.size)} as {plan.manifest.codec}, but {why}. {remedy}")


def _fitting(plans: dict[str, Plan], room: int) -> list[str]:
    return [codec for codec, plan in plans.items() if plan.size <= room and not plan.shortfall]


def _held_out(samples: np.ndarray, settings: ExtractSettings) -> np.ndarray:
    """The conversations with the lowest hashes, so the choice does not depend on the seed or the order of the rows."""
    groups, group_of = np.unique(samples["group"], return_inverse=True)
    tokens = np.bincount(group_of, samples["length"])
    chosen, room = np.zeros(len(groups), bool), settings.val_tokens
    for group in range(min(math.ceil(settings.val_fraction * len(groups)), len(groups) - 1)):
        if tokens[group] <= room:
            chosen[group], room = True, room - tokens[group]
    return chosen[group_of]


def _plan(samples: np.ndarray, order: np.ndarray, manifest: Manifest, settings: ExtractSettings, extra: int) -> Plan:
    def capacity(array: str) -> int:
        usual = min(SHARD_BYTES // manifest.row_bytes(array), MAX_SHARD_TOKENS)
        return whole_chunks(settings.shard_tokens or max(usual, settings.max_length))

    manifest = replace(manifest, shard_tokens={array: capacity(array) for array in (VALIDATION, TRAINING)})
    parts = np.split(samples["length"], [manifest.validation_samples])
    places = np.concatenate([_bin(part, size) for part, size in zip(parts, manifest.shard_tokens.values())])
    index = np.column_stack([samples["length"], places, samples["source"], samples["line"]])
    size = sum(shard.size + RECORD_BYTES for shard in manifest.shards(index)) + _model_bytes(manifest) + extra
    size += int(PACKED_TOKEN_BYTES * samples["length"].sum()) + PACKED_INDEX_BYTES * len(index) + METADATA_BYTES
    return Plan(manifest, order, index, size)


def _bin(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """The shard and first row of each sample, filling shards in turn with whole samples."""
    ends, places = np.cumsum(lengths), np.empty((len(lengths), 2), np.int64)
    first = shard = 0
    while first < len(lengths):
        base = ends[first] - lengths[first]
        stop = int(np.searchsorted(ends, base + capacity, side="right"))
        places[first:stop, 0], places[first:stop, 1] = shard, ends[first:stop] - lengths[first:stop] - base
        first, shard = stop, shard + 1
    return places


def _model_bytes(manifest: Manifest) -> int:
    """The embedding, the head and both copies of the calibration."""
    frozen = 2 * manifest.target_config["vocab_size"] * manifest.hidden * (1 if manifest.tied_head else 2)
    parts = bands(manifest.codec, len(manifest.layers), manifest.hidden)
    bases = sum(2 * (band.channels.stop - band.channels.start) * band.width + 4 * 2**band.bits for band in parts)
    return frozen + 2 * (bases + 4 * len(manifest.layers) * manifest.hidden * (3 if parts else 1))
