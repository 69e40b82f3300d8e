"""The reference step as this project takes it, in several ways, and as its peers do."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import transformers

from dflash_pipeline.common.cache.codecs import GROUP, LEARNED_BITS, FeatureShape, learned_code_bytes
from dflash_pipeline.common.cache.encoding import ExactEncoding
from dflash_pipeline.common.cache.entries import EntryFormat, TopK
from dflash_pipeline.common.cache.frozen import FrozenWeights
from dflash_pipeline.common.cache.keys import TRAINING
from dflash_pipeline.common.cache.learned import LearnedBand, LearnedCalibration, LearnedEncoding
from dflash_pipeline.common.workers import fp8
from dflash_pipeline.common.workers.compiler import Compiler
from dflash_pipeline.extract.fill.learned_calibration import allot_bits
from dflash_pipeline.extract.plan.choices import default_layers
from dflash_pipeline.train.compute.feature_maps import FeatureMap, NarrowView, View
from dflash_pipeline.train.compute.pack_pass import PackPass
from dflash_pipeline.train.compute.recipe import LossRecipe
from dflash_pipeline.train.data.blocks import draw_blocks
from dflash_pipeline.train.data.pack import Pack
from dflash_pipeline.train.model.architectures import CONFIGS, new_drafter
from dflash_pipeline.train.model.config import DrafterConfig
from dflash_pipeline.train.model.drafter import INIT_STD

TOKENS = 4096
ANCHORS = 512
BLOCK = 16
LAYERS = 5
GAMMA = 7.0
RECIPE = LossRecipe(weighting="decay", gamma=GAMMA, distill=0.0, teacher_temperature=1.0, l1=0.0)
Step = tuple[torch.nn.Module, Callable[[], object]]


def drafter_config(target: dict, arch: str = "dflash") -> DrafterConfig:
    taps = tuple(default_layers(target["num_hidden_layers"]))
    return CONFIGS[arch].for_target(target, taps=taps, mask_token=7, block_size=BLOCK, sliding=(False,) * LAYERS)


@dataclass(frozen=True)
class Ours:
    precision: str
    head_gradient: str
    arch: str = "dflash"
    learned: bool = False  # whether the features come from that codec

    def __call__(self, target: dict, ids: torch.Tensor, features: torch.Tensor) -> Step:
        config = drafter_config(target, self.arch)
        feature_map = _learned_map(config, features.device) if self.learned else _exact_map(features)
        model = new_drafter(config)
        model.fc = torch.nn.Linear(len(feature_map.view.scale), config.hidden, bias=False)
        for weight in model.parameters():
            torch.nn.init.normal_(weight, mean=float(weight.ndim == 1), std=INIT_STD)
        use_fp8 = self.precision == "fp8"
        if use_fp8:
            fp8.convert_projections(model.layers)
        frozen = FrozenWeights(*(INIT_STD * torch.randn(config.vocabulary, config.hidden) for _ in range(2)))
        compiler = Compiler.for_device(features.device, self.precision)
        pack_pass = PackPass.of(model, frozen, RECIPE, [feature_map], compiler, self.head_gradient, use_fp8)

        top = TopK(ids[:, None], torch.zeros(TOKENS, 1))
        entries = feature_map.entry_format.join(ids.int(), top, feature_map.encoding.encode(features))
        blocks = draw_blocks(np.arange(TOKENS) > 0, np.arange(TOKENS), ANCHORS, [0])
        pack = Pack(0, TRAINING, TOKENS, entries, ids, torch.arange(TOKENS), blocks, BLOCK).to(features.device)
        return model, lambda: pack_pass(pack, backward=True)


def _exact_map(features: torch.Tensor) -> FeatureMap:
    return FeatureMap(EntryFormat(top_k=1), ExactEncoding(), View(torch.ones(features.shape[1]).float()))


def _learned_map(config: DrafterConfig, device: torch.device) -> FeatureMap:
    """Random matrices, with the bands that the codec gives to directions whose power falls as 1 / rank."""
    shape = FeatureShape(len(config.taps), config.hidden)
    with torch.device("cpu"):
        powers = 1 / torch.arange(1, shape.width + 1).float()
        bits_of_groups = allot_bits(powers, learned_code_bytes(shape, LEARNED_BITS))
    bands = []
    for bits in sorted(set(bits_of_groups), reverse=True):
        size = GROUP * bits_of_groups.count(bits)
        bands.append(LearnedBand(torch.randn(size, size) / size**0.5, torch.linspace(-2, 2, 2**bits).float()))
    ones = torch.ones(GROUP * len(bits_of_groups)).float()
    analysis = torch.randn(shape.width, len(ones)) / shape.width**0.5
    calibration = LearnedCalibration(torch.ones(shape.width).float(), analysis, analysis, 0 * ones, ones, ones, bands)
    encoding = LearnedEncoding(calibration, device)
    return FeatureMap(EntryFormat(top_k=1), encoding, NarrowView(ones, encoding))


def specforge(target: dict, ids: torch.Tensor, features: torch.Tensor) -> Step:
    from specforge.algorithms.common.dflash_family_model import OnlineDFlashModel
    from specforge.modeling.draft.dflash import DFlashDraftModel

    config = drafter_config(target)
    attention = "flex_attention" if features.is_cuda else "sdpa"
    draft = DFlashDraftModel(transformers.Qwen3Config(**config.to_json(), attn_implementation=attention))
    head = torch.nn.Linear(config.hidden, config.vocabulary, bias=False).requires_grad_(False)
    embedding = torch.nn.Embedding(config.vocabulary, config.hidden).requires_grad_(False)
    model = OnlineDFlashModel(draft, head, embedding, config.mask_token, BLOCK, attention, ANCHORS, GAMMA)
    mask = torch.ones(1, TOKENS).float()
    return model, lambda: model(ids[None], features[None], mask)[0].backward()


def speculators(target: dict, ids: torch.Tensor, features: torch.Tensor) -> Step:
    """With its mask built eagerly and its plain loss: on torch 2.11 the compiled mask takes minutes to warm up, and
    the fused loss does not compile.
    """
    from speculators.losses import resolve_loss_config
    from speculators.models.dflash import DFlashDraftModel, DFlashSpeculatorConfig
    from torch.nn.attention.flex_attention import create_block_mask

    config = drafter_config(target)
    layer = transformers.Qwen3Config(**config.to_json())
    layer._attn_implementation = "simple_flex_attention" if features.is_cuda else "sdpa"
    shape = {"draft_vocab_size": config.vocabulary, "block_size": BLOCK, "mask_token_id": config.mask_token}
    model = DFlashDraftModel(
        DFlashSpeculatorConfig(transformer_layer_config=layer, aux_hidden_state_layer_ids=list(config.taps), **shape)
    )
    if features.is_cuda:
        model._create_mask_fn = create_block_mask
    for frozen in (model.embed_tokens, model.lm_head, model.verifier_lm_head):
        frozen.requires_grad_(False).weight.normal_(std=0.02)
    inputs = features[None], ids[None], torch.ones(1, TOKENS), torch.randn(1, TOKENS, config.hidden), ids[None] * 0
    options = {"loss_config": resolve_loss_config("ce", "eager"), "gamma": GAMMA, "max_anchors": ANCHORS}
    return model, lambda: model(*inputs, **options)[1].backward()


CONTENDERS: dict[str, Callable[[dict, torch.Tensor, torch.Tensor], Step]] = {
    "bf16-exact": Ours("bf16", "exact"),
    "bf16-sparse": Ours("bf16", "sparse"),
    "bf16-sampled": Ours("bf16", "sampled"),
    "fp8-sparse": Ours("fp8", "sparse"),
    "fp8-sampled": Ours("fp8", "sampled"),
    "fp8-dflash2": Ours("fp8", "sampled", arch="dflash2"),
    "fp8-lilicorr": Ours("fp8", "sampled", arch="lilicorr"),
    "fp8-learned": Ours("fp8", "sampled", learned=True),
    "specforge": specforge,
    "speculators": speculators,
}
