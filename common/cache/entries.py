"""An entry is one token as the cache stores it. It holds all that training needs, so a sample is a single read."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dflash_pipeline.common.tokens import WORD, Tokens

ID_BYTES = 4
LOGPROB_BYTES = 2


class TopK(NamedTuple):
    """The target's likeliest next tokens, best first. Both are [tokens, top_k]."""

    ids: Tensor
    logprobs: Tensor


@dataclass(frozen=True)
class EntryFormat:
    """the token's word | top_k × int32 ids | top_k × float16 log-probabilities | the codec's bytes"""

    top_k: int

    @property
    def logprobs_start(self) -> int:
        return WORD.itemsize + ID_BYTES * self.top_k

    @property
    def features_start(self) -> int:
        return self.logprobs_start + LOGPROB_BYTES * self.top_k

    def join(self, words: Tensor, top: TopK, encoded: Tensor) -> Tensor:
        """`words` is int32 [tokens]. The result is uint8 [tokens, entry bytes]."""
        fields = [as_bytes(words[:, None]), as_bytes(top.ids.int()), as_bytes(top.logprobs.half()), encoded]
        return torch.cat(fields, 1)

    def top(self, entries: Tensor) -> TopK:
        ids = from_bytes(entries[:, WORD.itemsize : self.logprobs_start], torch.int32)
        logprobs = from_bytes(entries[:, self.logprobs_start : self.features_start], torch.float16)
        return TopK(ids.long(), logprobs.float())

    def encoded(self, entries: Tensor) -> Tensor:
        return entries[:, self.features_start :]


def tokens_of(entries: np.ndarray) -> Tokens:
    return Tokens.from_words(entries[:, : WORD.itemsize].copy().view(WORD)[:, 0])


def as_bytes(values: Tensor) -> Tensor:
    return values.contiguous().view(torch.uint8)


def from_bytes(data: Tensor, dtype: torch.dtype) -> Tensor:
    return data.clone(memory_format=torch.contiguous_format).view(dtype)  # the copy is aligned; a slice may not be
