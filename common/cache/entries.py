"""One token as the cache stores it. Everything that training needs is in the row, so a sample is a single read."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

SUPERVISED = 1 << 31  # the top bit of a token word
TOKEN_BYTES = 4


def token_words(input_ids: np.ndarray, loss_mask: np.ndarray) -> np.ndarray:
    return input_ids.astype(np.uint32) | loss_mask.astype(np.uint32) << 31


def split_words(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Token ids and the loss mask."""
    return (words & (SUPERVISED - 1)).astype(np.int64), words >= SUPERVISED


def row_tokens(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return split_words(rows[:, :TOKEN_BYTES].copy().view("<u4")[:, 0])


def as_bytes(values: Tensor) -> Tensor:
    return values.contiguous().view(torch.uint8)


def from_bytes(data: Tensor, dtype: torch.dtype) -> Tensor:
    return data.clone(memory_format=torch.contiguous_format).view(dtype)  # the copy is aligned; a slice may not be


@dataclass(frozen=True)
class RowLayout:
    """token word | top_k × int32 ids | top_k × float16 log-probabilities | the codec's bytes"""

    top_k: int

    @property
    def features_at(self) -> int:
        return TOKEN_BYTES + 6 * self.top_k

    def join(self, words: Tensor, top_ids: Tensor, top_logprobs: Tensor, encoded: Tensor) -> Tensor:
        return torch.cat([as_bytes(words[:, None]), as_bytes(top_ids.int()), as_bytes(top_logprobs.half()), encoded], 1)

    def top(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The target's likeliest next tokens and their log-probabilities, best first: [tokens, top_k] each."""
        middle = TOKEN_BYTES + 4 * self.top_k
        ids, logprobs = rows[:, TOKEN_BYTES:middle], rows[:, middle : self.features_at]
        return from_bytes(ids, torch.int32).long(), from_bytes(logprobs, torch.float16).float()

    def encoded(self, rows: Tensor) -> Tensor:
        return rows[:, self.features_at :]
