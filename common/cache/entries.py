"""An entry is one token as the cache stores it. It holds all that training needs, so a sample is a single read."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .entry_fields import IDS_START, features_start, logprobs_start


class TopK(NamedTuple):
    """The target's likeliest next tokens, best first. Both are [tokens, top_k]."""

    ids: Tensor
    logprobs: Tensor


@dataclass(frozen=True)
class EntryFormat:
    """Puts together and takes apart the fields of entry_fields.py, on the device."""

    top_k: int

    def join(self, words: Tensor, top: TopK, encoded: Tensor) -> Tensor:
        """`words` is int32 [tokens]. The result is uint8 [tokens, entry bytes]."""
        fields = [as_bytes(words[:, None]), as_bytes(top.ids.int()), as_bytes(top.logprobs.half()), encoded]
        return torch.cat(fields, 1)

    def top(self, entries: Tensor) -> TopK:
        ids = from_bytes(entries[:, IDS_START : logprobs_start(self.top_k)], torch.int32)
        logprobs = from_bytes(entries[:, logprobs_start(self.top_k) : features_start(self.top_k)], torch.float16)
        return TopK(ids.long(), logprobs.float())

    def encoded(self, entries: Tensor) -> Tensor:
        return entries[:, features_start(self.top_k) :]


def as_bytes(values: Tensor) -> Tensor:
    return values.contiguous().view(torch.uint8)


def from_bytes(data: Tensor, dtype: torch.dtype) -> Tensor:
    return data.clone(memory_format=torch.contiguous_format).view(dtype)  # the copy is aligned; a slice may not be
