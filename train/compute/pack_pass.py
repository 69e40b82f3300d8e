"""One pack's pass on the device: decode its features, run the drafter, take the loss."""

from collections.abc import Sequence
from functools import cache, partial

import torch
from torch import Tensor

from dflash_pipeline.common.cache.frozen import FrozenWeights
from dflash_pipeline.common.cache.keys import TRAINING
from dflash_pipeline.common.workers.compiler import Compiler
from dflash_pipeline.train.data.pack import Pack
from dflash_pipeline.train.model.drafter import Drafter, States
from dflash_pipeline.train.model.layers import Mask

from .attention import in_tiles, visibility
from .feature_loss import FeatureLoss
from .feature_maps import FeatureMap
from .head import Head
from .labels import Labels
from .loss import Loss, Outcome
from .recipe import LossRecipe
from .walks import has_kernels, in_walks


class PackPass:
    def __init__(
        self, model: Drafter, embedding: Tensor, loss: Loss, feature_maps: Sequence[FeatureMap], compiler: Compiler
    ) -> None:
        self.model = model
        self.config = model.config
        self.embedding = embedding
        self.loss = loss
        self.feature_maps = feature_maps  # one for each cache
        self.compiler = compiler
        self._walks = has_kernels(embedding.device, self.config.head_size)
        strength = loss.recipe.feature_loss
        self.feature_loss = FeatureLoss(model, strength, compiler) if strength else None
        self._training_features = compiler(FeatureMap.from_training)
        for part in model.compiled_parts():  # layers that do the same share what is compiled
            part.forward = compiler(part.forward)

    @classmethod
    def of(
        cls,
        model: Drafter,
        targets: FrozenWeights,
        recipe: LossRecipe,
        feature_maps: Sequence[FeatureMap],
        compiler: Compiler,
        head_gradient: str = "exact",
        use_fp8: bool = False,
    ) -> "PackPass":
        """With the target's embedding and head, or with the drafter's own where it has them."""
        frozen = model.own.over(targets)
        head = Head(frozen.head, compiler, head_gradient == "sparse", use_fp8)
        loss = Loss(model, head, recipe, sampled=head_gradient == "sampled")
        return cls(model, frozen.embedding, loss, feature_maps, compiler)

    def __call__(self, pack: Pack, backward: bool) -> Outcome:
        """`pack` is on the device. With `backward`, the summed loss's gradient is added to the parameters'."""
        states = self.states(pack)
        labels = self.labels(pack)
        side_loss = None
        if self.feature_loss is not None:
            side_loss = partial(self.feature_loss, states, pack.real_tokens, labels.places)
        return self.loss(states, labels, backward, side_loss)

    def states(self, pack: Pack) -> States:
        return self.states_from(self.features(pack), pack)

    def states_from(self, features: Tensor, pack: Pack) -> States:
        self.compiler.require_owner()
        config = self.config
        anchors = pack.blocks.anchors
        context = len(pack.ids)

        @cache  # and built only when the first layer asks, while the GPU is busy with fc
        def mask_of(sliding: bool) -> Mask:
            seen = visibility(pack.blocks.starts, anchors, context, pack.block_size, config.reach(sliding))
            if not self.compiler.compiles:
                return seen
            return in_walks(seen, context) if self._walks else in_tiles(seen, context)

        slots = torch.arange(pack.block_size, device=anchors.device)
        slot_ids = torch.where(slots == 0, pack.ids[anchors, None], config.mask_token)
        slot_positions = pack.positions[anchors, None] + slots
        x = self.embedding[slot_ids].requires_grad_()  # or the first layer could never share compiled code
        positions = torch.cat([pack.positions, slot_positions.flatten()])
        hidden, context_states = self.model(features, x, positions, mask_of)
        return States(hidden, context_states, anchors, self.embedding)

    def labels(self, pack: Pack) -> Labels:
        """The slots that predict are to give the tokens after the anchor. The entry before a label has its teacher."""
        ahead = torch.arange(pack.block_size - self.config.first_slot, device=pack.ids.device)
        live = ahead < pack.blocks.following[:, None]
        before = torch.where(live, pack.blocks.anchors[:, None] + ahead, 0)
        at = before + live  # a dead slot stays at place 0, which every pack has
        top = self.feature_maps[pack.cache].entry_format.top(pack.entries)
        labels = Labels(pack.ids[at], pack.ids[before], live, top.ids[before], top.logprobs[before], before)
        reduced = self.model.own.reduced
        return labels if reduced is None else labels.within(reduced)

    def features(self, pack: Pack) -> Tensor:
        feature_map = self.feature_maps[pack.cache]
        if pack.array == TRAINING:
            return self._training_features(feature_map, pack.entries, self.embedding.dtype)
        return feature_map.from_held_out(pack.entries, self.embedding.dtype)
