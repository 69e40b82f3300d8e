"""Shards to files. While the device computes one shard, the one before is copied to the host and written."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dflash_pipeline.common.cache import FeatureCache
from dflash_pipeline.common.cache.encoding import Encoding
from dflash_pipeline.common.cache.entries import tokens_of
from dflash_pipeline.common.cache.keys import TRAINING, VALIDATION
from dflash_pipeline.common.cache.ledger import ShardNotes
from dflash_pipeline.common.cache.shard import Shard
from dflash_pipeline.common.cache.writer import write_recorded

from .batches import Batcher
from .soundness import require_sound, sound_tokens
from .source import FeatureSource, teaching_positions, upload

BUFFERS = 2  # one is written while the other fills


class Computed(NamedTuple):
    """For each token of a batch on the device, or of a shard on the host."""

    entries: Tensor  # uint8 [tokens, entry bytes]
    is_sound: Tensor  # bool [tokens]
    agrees: Tensor  # bool [tokens]: whether the next token is supervised, and is the target's first choice


@dataclass
class _Buffer:
    memory: Tensor
    writing: Future | None = None

    def wait(self) -> None:
        if self.writing:
            self.writing.result()


class Filler:
    def __init__(self, cache: FeatureCache, source: FeatureSource, batcher: Batcher) -> None:
        self.cache = cache
        self.source = source
        self.batcher = batcher
        self.device = source.device
        self.pinned = self.device.type == "cuda"
        self.copy_stream = torch.cuda.Stream(self.device) if self.pinned else None
        self.encodings = {array: cache.encoding(self.device, array) for array in (TRAINING, VALIDATION)}
        self.calibration = cache.calibration_checksum()

    def fill(self, shards: Iterable[Shard], largest_bytes: int) -> None:
        buffers = [_Buffer(self._host_memory(largest_bytes, torch.uint8)) for _ in range(BUFFERS)]
        with ThreadPoolExecutor(1) as writer:
            for shard, buffer in zip(shards, cycle(buffers)):
                buffer.wait()
                computed = self._start_computing(shard, buffer.memory)
                copied = self.copy_stream.record_event() if self.copy_stream else None
                buffer.writing = writer.submit(self._write, shard, computed, copied)
            for buffer in buffers:
                buffer.wait()

    @torch.no_grad()
    def compute(self, samples: range, encoding: Encoding) -> Computed:
        manifest = self.cache.manifest
        tokens = self.cache.planned_tokens(samples)
        lengths = self.cache.index.lengths_of(samples).tolist()
        features, top = self.source.features_and_top_k(tokens, lengths, manifest.top_k)

        words = upload(tokens.words().view(np.int32), self.device)
        entries = manifest.entry_format.join(words, top, encoding.encode(features))
        is_sound = sound_tokens(features, manifest.feature_shape.taps) & ~top.logprobs.isnan().any(1)
        teaching = teaching_positions(tokens)
        supervised_next = np.full(len(tokens), -1)
        supervised_next[teaching] = tokens.ids[teaching + 1]
        return Computed(entries, is_sound, agrees=top.ids[:, 0] == upload(supervised_next, self.device))

    def _start_computing(self, shard: Shard, memory: Tensor) -> Computed:
        """The result is ready once the copy stream has got this far."""
        on_host = Computed(
            entries=memory[: shard.stored_entries * shard.entry_bytes].view(-1, shard.entry_bytes),
            is_sound=self._host_memory(shard.tokens, torch.bool),
            agrees=self._host_memory(shard.tokens, torch.bool),
        )
        start = 0
        for batch in self.batcher.map(partial(self.compute, encoding=self.encodings[shard.array]), shard.samples):
            stop = start + len(batch.entries)
            for result, destination in zip(batch, on_host):
                self._copy_to_host(result, destination[start:stop])
            start = stop
        on_host.entries[shard.tokens :] = 0
        return on_host

    def _copy_to_host(self, result: Tensor, destination: Tensor) -> None:
        if self.copy_stream is None:
            destination.copy_(result)
            return
        self.copy_stream.wait_stream(torch.cuda.current_stream(self.device))
        result.record_stream(self.copy_stream)
        with torch.cuda.stream(self.copy_stream):
            destination.copy_(result, non_blocking=True)

    def _write(self, shard: Shard, computed: Computed, copied: torch.Event | None) -> None:
        if copied:
            copied.synchronize()
        require_sound(self.cache, shard.samples, computed.is_sound)
        entries = computed.entries.numpy()
        notes = ShardNotes(int(tokens_of(entries).mask.sum()), int(computed.agrees.sum()), self.calibration)
        write_recorded(self.cache.ledger, shard.key, shard.file_parts(entries), notes)

    def _host_memory(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype, pin_memory=self.pinned)
