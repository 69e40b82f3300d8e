"""One pack on the device: decode it, run the drafter, take the loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from dflash_pipeline.common.cache.encoding import Encoding
from dflash_pipeline.common.cache.entries import EntryFormat, from_bytes
from dflash_pipeline.common.cache.keys import TRAINING
from dflash_pipeline.common.workers.compiler import Compiler
from dflash_pipeline.train.data.pack import Pack
from dflash_pipeline.train.model.drafter import Drafter

from .attention import block_mask, visibility
from .loss import Labels, Loss, Outcome


@dataclass(frozen=True)
class Decoding:
    """How the rows of one cache become the drafter's input."""

    layout: EntryFormat
    codec: Encoding
    scale: Tensor  # features are divided by this. Powers of two, so that it folds into fc exactly


class PackStep:
    def __init__(
        self, model: Drafter, embedding: Tensor, loss: Loss, decodings: Sequence[Decoding], compiler: Compiler
    ) -> None:
        self.model, self.embedding, self.loss, self.decodings = model, embedding, loss, decodings
        self.config, self.compiler, self.decode = model.config, compiler, compiler(_decode)
        for layer in model.layers:  # one compiled layer serves them all
            layer.forward = compiler(layer.forward)

    def __call__(self, pack: Pack, backward: bool) -> Outcome:
        """`pack` is on the device. With `backward`, the summed loss's gradient is added to the parameters'."""
        return self.loss(self.hidden(pack), self.labels(pack), backward)

    def hidden(self, pack: Pack) -> Tensor:
        self.compiler.require_owner()
        config, (ids, positions), (anchors, starts, _) = self.config, pack.tokens, pack.blocks
        features = self._features(pack)

        @cache  # and built only when the first layer asks, while the GPU is busy with fc
        def mask(sliding: bool) -> Any:
            seen = visibility(starts, anchors, len(ids), config.block_size, *config.rule(sliding))
            return block_mask(seen, len(ids)) if self.compiler.backend else seen

        slots = torch.arange(config.block_size, device=ids.device)
        # It asks for a gradient only so that the first layer compiles like the others.
        x = self.embedding[torch.where(slots == 0, ids[anchors, None], config.mask_token)].requires_grad_()
        positions = torch.cat([positions, (positions[anchors, None] + slots).flatten()])
        return self.model(features, x, positions, mask)

    def labels(self, pack: Pack) -> Labels:
        """The n-th slot that predicts is to give the token n + 1 after the anchor. The row before holds its teacher."""
        (ids, _), (anchors, _, following) = pack.tokens, pack.blocks
        ahead = torch.arange(self.config.draft_tokens, device=ids.device)
        live = ahead < following[:, None]
        before = torch.where(live, anchors[:, None] + ahead, 0)
        top_ids, top_logprobs = self.decodings[pack.cache].layout.top(pack.rows)
        return Labels(ids[before + live], ids[before], live, top_ids[before], top_logprobs[before])

    def _features(self, pack: Pack) -> Tensor:
        decoding = self.decodings[pack.cache]
        if pack.array == TRAINING:
            return self.decode(decoding, pack.rows, self.embedding.dtype)
        exact = from_bytes(decoding.layout.encoded(pack.rows), torch.bfloat16)
        return (decoding.codec.visible(exact.float()) / decoding.scale).to(self.embedding.dtype)


def _decode(decoding: Decoding, rows: Tensor, dtype: torch.dtype) -> Tensor:
    return (decoding.codec.decode(decoding.layout.encoded(rows)) / decoding.scale).to(dtype)
