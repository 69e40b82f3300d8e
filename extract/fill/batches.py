"""A run of samples in batches that fit the GPU."""

import math
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
import torch

from dflash_pipeline.common.cache.index import SampleIndex
from dflash_pipeline.common.console import say
from dflash_pipeline.common.errors import UserError

T = TypeVar("T")


class Batcher:
    def __init__(self, index: SampleIndex, batch_tokens: int, after_batch: Callable[[], None]) -> None:
        self.index = index
        self.batch_tokens = batch_tokens  # halved for good whenever memory runs out
        self.after_batch = after_batch

    def map(self, compute: Callable[[range], T], samples: range) -> Iterator[T]:
        """What `compute` gives for each batch."""
        while samples:
            batch = self._first_batch(samples)
            try:
                result = compute(batch)
            except torch.OutOfMemoryError:
                self._shrink_below(batch)
                continue
            samples = samples[len(batch) :]
            self.after_batch()
            yield result

    def _first_batch(self, samples: range) -> range:
        """The batches get about the same number of tokens, so that the last is not a sliver."""
        ends = np.cumsum(self.index.read_lengths_of(samples))
        even_share = ends[-1] / math.ceil(ends[-1] / self.batch_tokens)
        reaching_the_share = int(np.searchsorted(ends, even_share)) + 1
        fitting = int(np.searchsorted(ends, self.batch_tokens, "right"))
        return samples[: max(min(reaching_the_share, fitting), 1)]

    def _shrink_below(self, batch: range) -> None:
        tokens = int(self.index.read_lengths_of(batch).sum())
        if len(batch) == 1:
            raise UserError(
                f"Out of GPU memory on a single sample of {tokens:,} tokens. Free the GPU, or raise "
                "--gpus-per-target, and run the command again."
            ) from None
        self.batch_tokens = tokens // 2
        say(f"Out of GPU memory: going on with batches of {self.batch_tokens:,} tokens.")
