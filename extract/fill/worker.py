"""One extraction worker: runs the target over its shards, and writes each one while it computes the next."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from typing import TypeVar

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from dflash_pipeline.common.cache.encoding import Codec
from dflash_pipeline.common.cache.entries import row_tokens, split_words
from dflash_pipeline.common.cache.manifest import (
    CALIBRATION,
    CALIBRATION_COPY,
    FROZEN,
    LENGTH,
    LINE,
    SOURCE,
    TRAINING,
    VALIDATION,
)
from dflash_pipeline.common.cache.reader import FeatureCache, file_record
from dflash_pipeline.common.cache.shard import Shard, whole_chunks
from dflash_pipeline.common.console import say
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.target.logits import group_statistics, top_tokens
from dflash_pipeline.common.workers.ranks import Worker, launched, meeting_point
from dflash_pipeline.extract.settings import ExtractSettings

from .calibration import calibrate, calibration_tokens
from .joined import PackedTarget

T = TypeVar("T")
HEAD_ROWS = 2048  # logits exist for this many tokens at a time


def fill(worker: Worker, settings: ExtractSettings, pending: list[int]) -> None:
    """Fills this worker's share of the `pending` shards. Rank 0 first writes what all shards have in common."""
    cache = FeatureCache.open(settings.cache)
    shards = [cache.shards[number] for number in pending[worker.rank :: worker.world]]
    if not shards and worker.rank:
        return
    target = PackedTarget.load(str(settings.target), worker.devices, cache.manifest.layers, settings.compile)
    filler = Filler(cache, target, settings.batch_tokens)
    if worker.rank == 0:
        filler.write_common_files(settings.seed)
    while not cache.is_done(CALIBRATION):
        time.sleep(0.2)
        if launched():
            meeting_point("alive").num_keys()  # raises once the leader's machine is gone
    filler.fill(shards)


class Filler:
    def __init__(self, cache: FeatureCache, target: PackedTarget, batch_tokens: int) -> None:
        self.cache, self.target, self.batch_tokens = cache, target, batch_tokens
        self.device, self.lengths = target.device, cache.index[:, LENGTH]
        self.copies = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        self.statistics = torch.compile(group_statistics, fullgraph=True) if target.compiled else group_statistics

    def write_common_files(self, seed: int) -> None:
        cache, manifest = self.cache, self.cache.manifest
        if not cache.is_done(FROZEN):
            modules = {"embedding": self.target.model.get_input_embeddings(), "head": self.target.model.lm_head}
            frozen = {name: module.weight.detach().to("cpu", torch.bfloat16) for name, module in modules.items()}
            if frozen["head"].equal(frozen["embedding"]):
                del frozen["head"]
            cache.put(FROZEN, [safetensors.torch.save(frozen)])
        if cache.is_done(CALIBRATION):
            return
        first, taps = manifest.validation_samples, len(manifest.layers)
        tokens = np.cumsum(self.lengths[first:])
        wanted = calibration_tokens(manifest.codec, taps * manifest.hidden, int(tokens[-1]))
        samples = range(first, min(first + int(np.searchsorted(tokens, wanted)) + 1, len(cache)))
        say(f"Calibrating on {tokens[len(samples) - 1]:,} tokens.")
        try:
            tensors = calibrate(self._in_batches(samples, self._sound_features), manifest.codec, taps, seed)
        except torch.OutOfMemoryError:
            raise UserError(
                "Out of GPU memory in calibration. Lower --batch-tokens or raise --gpus-per-target."
            ) from None
        data = safetensors.torch.save(tensors)
        filled = next((s for s in cache.shards if s.array == TRAINING and cache.is_done(s.key)), None)
        if (
            filled
            and manifest.codec != "bf16"
            and cache.record(filled.key)["calibration"] != file_record([data])["xxh3"]
        ):
            raise UserError(
                f"{CALIBRATION} and its copy are lost, and this machine does not reproduce it exactly, so the filled "
                "shards cannot be decoded. Use the device and --batch-tokens that made it, or extract to a new cache."
            )
        cache.put(CALIBRATION_COPY, [data])
        cache.put(CALIBRATION, [data])

    def fill(self, shards: list[Shard]) -> None:
        codecs = {array: self.cache.codec(self.device, array) for array in (TRAINING, VALIDATION)}
        calibration = self.cache.record(CALIBRATION)["xxh3"]
        largest = max((whole_chunks(shard.rows) * shard.row_bytes for shard in shards), default=0)
        buffers = [torch.empty(largest, dtype=torch.uint8, pin_memory=bool(self.copies)) for _ in range(2)]
        writes: list[Future | None] = [None, None]
        with ThreadPoolExecutor(1) as writer:
            for turn, shard in enumerate(shards):
                if earlier := writes[turn % 2]:
                    earlier.result()
                rows = buffers[turn % 2][: whole_chunks(shard.rows) * shard.row_bytes].view(-1, shard.row_bytes)
                checks = self._compute(shard, codecs[shard.array], rows)
                copied = self.copies.record_event() if self.copies else None
                writes[turn % 2] = writer.submit(self._write, shard, rows, checks, copied, calibration)
            for write in filter(None, writes):
                write.result()

    def _compute(self, shard: Shard, codec: Codec, rows: Tensor) -> Tensor:
        """Starts the work that fills `rows`, and returns each token's checks. Both are ready when the copies end."""
        checks = torch.empty(shard.rows, 2, dtype=torch.bool, pin_memory=bool(self.copies))
        at = 0
        for results in self._in_batches(shard.samples, lambda samples: self._rows(samples, codec)):
            for result, host in zip(results, (rows, checks)):
                if self.copies:
                    self.copies.wait_stream(torch.cuda.current_stream(self.device))
                    result.record_stream(self.copies)
                with torch.cuda.stream(self.copies) if self.copies else nullcontext():
                    host[at : at + len(result)].copy_(result, non_blocking=True)
            at += len(results[0])
        rows[at:] = 0
        return checks

    def _write(self, shard: Shard, rows: Tensor, checks: Tensor, copied: torch.Event | None, calibration: str) -> None:
        if copied:
            copied.synchronize()
        self._require_sound(shard.samples, checks[:, 0])
        supervised = int(row_tokens(rows.numpy())[1].sum())
        notes = {"supervised": supervised, "agreed": int(checks[:, 1].sum()), "calibration": calibration}
        self.cache.put(shard.key, shard.file_parts(rows.numpy()), **notes)

    def _in_batches(self, samples: range, compute: Callable[[range], T]) -> Iterator[T]:
        while samples:
            ends = np.cumsum(self.lengths[samples.start : samples.stop])
            even_share = ends[-1] / -(-ends[-1] // self.batch_tokens)  # so that the last batch is not a sliver
            count = min(np.searchsorted(ends, even_share) + 1, np.searchsorted(ends, self.batch_tokens, "right"))
            batch = samples[: max(int(count), 1)]
            try:
                result = compute(batch)
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise UserError(
                        f"Out of GPU memory on a single sample of {ends[0]:,} tokens. Free the GPU, or raise "
                        "--gpus-per-target, and run the command again."
                    ) from None
                self.batch_tokens = int(ends[len(batch) - 1]) // 2
                say(f"Out of GPU memory: going on with batches of {self.batch_tokens:,} tokens.")
                continue
            samples = samples[len(batch) :]
            yield result

    def _run(self, samples: range) -> tuple[np.ndarray, Tensor, Tensor]:
        words = self.cache.planned_words(samples)
        lengths = self.lengths[samples.start : samples.stop].tolist()
        return words, *self.target(self._upload(split_words(words)[0]), lengths)

    def _sound_features(self, samples: range) -> Tensor:
        _, features, _ = self._run(samples)
        self._require_sound(samples, self._sound(features))
        return features

    @torch.no_grad()
    def _rows(self, samples: range, codec: Codec) -> tuple[Tensor, Tensor]:
        """The samples' rows, and for each token whether it is sound and whether the target agrees with the next."""
        words, features, hidden = self._run(samples)
        ids, mask = split_words(words)
        layout, sound = self.cache.manifest.layout, self._sound(features)
        top_ids = torch.zeros(len(ids), layout.top_k, dtype=torch.long, device=self.device)
        top_logprobs, agrees = torch.zeros_like(top_ids, dtype=torch.float32), torch.zeros_like(sound)
        asking = np.flatnonzero(mask[1:])  # only the row before a supervised token is ever a teacher
        for at, following in zip(self._upload(asking).split(HEAD_ROWS), self._upload(ids[asking + 1]).split(HEAD_ROWS)):
            logits = self.target.model.lm_head(hidden[at])
            torch._dynamo.maybe_mark_dynamic(logits, 0)
            values, best, normaliser = top_tokens(logits, layout.top_k, self.statistics)
            top_ids[at], top_logprobs[at], agrees[at] = best, values - normaliser[:, None], best[:, 0] == following
        rows = layout.join(self._upload(words.view(np.int32)), top_ids, top_logprobs, codec.encode(features))
        return rows, torch.stack([sound & ~top_logprobs.isnan().any(1), agrees], 1)

    def _sound(self, features: Tensor) -> Tensor:
        """Whether every tap of each token is finite and not all zeros."""
        sizes = features.unflatten(1, (len(self.target.layers), -1)).norm(dim=2, dtype=torch.float32)
        return (sizes.isfinite() & (sizes > 0)).all(1)

    def _require_sound(self, samples: range, sound: Tensor) -> None:
        for sample, tokens in zip(samples, sound.cpu().split(self.lengths[samples.start : samples.stop].tolist())):
            if not tokens.all():
                source, line = self.cache.index[sample, [SOURCE, LINE]]
                raise UserError(
                    f"The target gave NaN, infinite or all-zero features for {self.cache.manifest.sources[source]}:"
                    f"{line}, so its shard was not recorded. Check the target's weights and the GPU (`dflash doctor`)."
                )

    def _upload(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device, non_blocking=True)
