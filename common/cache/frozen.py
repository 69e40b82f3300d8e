"""The two matrices of the target that a drafter uses and never changes. The cache keeps them for training."""

from dataclasses import dataclass

import safetensors.torch
import torch
from torch import Tensor


@dataclass(frozen=True)
class FrozenWeights:
    embedding: Tensor  # [vocabulary, hidden]
    head: Tensor  # the same shape, and often the very same tensor

    def to(self, device: torch.device, dtype: torch.dtype) -> "FrozenWeights":
        embedding = self.embedding.to(device, dtype)
        if self.head is self.embedding:
            return FrozenWeights(embedding, embedding)
        return FrozenWeights(embedding, self.head.to(device, dtype))

    def to_bytes(self) -> bytes:
        stored = self.to(torch.device("cpu"), torch.bfloat16)
        if stored.head.equal(stored.embedding):
            return safetensors.torch.save({"embedding": stored.embedding})
        return safetensors.torch.save({"embedding": stored.embedding, "head": stored.head})

    @classmethod
    def from_bytes(cls, data: bytes) -> "FrozenWeights":
        tensors = safetensors.torch.load(data)
        return cls(tensors["embedding"], tensors.get("head", tensors["embedding"]))
