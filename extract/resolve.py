"""From the settings of `extract` to a request: every default filled in, and every choice checked against the target."""

import json

from dflash_pipeline.common.cache import FeatureCache
from dflash_pipeline.common.data.resolve import load_template, open_reader
from dflash_pipeline.common.data.samples import SampleRules
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.target.config import load_config
from dflash_pipeline.common.target.hub import model_folder, pinned

from .plan.choices import choose_layers
from .plan.placement import PlacementRules
from .plan.request import Request, SizeLimit
from .settings import DEFAULT_CODEC, ExtractSettings


def resolve(settings: ExtractSettings) -> Request:
    target = pinned(str(settings.target), settings.revision)
    config = load_config(target)
    like = FeatureCache.open(settings.like) if settings.like else None
    layers = choose_layers(_asked_layers(settings, like), config.num_hidden_layers)
    if settings.top_k > config.vocab_size:
        raise UserError(f"--top-k is larger than the target's vocabulary of {config.vocab_size}.")
    return Request(
        target=target,
        target_config=config,
        reader=open_reader(settings, load_template(settings), config.vocab_size),
        sample_rules=SampleRules(settings.max_length, last_answer_only=settings.turns == "last"),
        placement_rules=PlacementRules(
            seed=settings.seed,
            held_out_share=settings.val_fraction,
            held_out_tokens=settings.val_tokens,
            shard_tokens=settings.shard_tokens,
            longest_sample=settings.max_length,
        ),
        layers=layers,
        top_k=settings.top_k,
        codec=_codec(settings, like),
        like=like,
        definition=settings.defining(),
    )


def _codec(settings: ExtractSettings, like: FeatureCache | None) -> str | SizeLimit:
    if settings.codec:
        return settings.codec
    if settings.max_bytes is not None:
        return SizeLimit(settings.max_bytes, f"--max-size is {settings.max_size}")
    if like is not None:
        return like.manifest.codec
    return DEFAULT_CODEC


def _asked_layers(settings: ExtractSettings, like: FeatureCache | None) -> dict[str, list[int]]:
    """By the option that asks for them."""
    asked = {}
    if settings.layers is not None:
        try:
            asked["--layers"] = [int(part) for part in settings.layers.split(",")]
        except ValueError:
            raise UserError(f"Cannot read --layers {settings.layers!r}. Write it like 1,16,31,46,61.") from None
    if settings.layers_from:
        asked["--layers-from"] = _layers_read_by(str(settings.layers_from))
    if like is not None:
        asked["--like"] = like.manifest.layers
    return asked


def _layers_read_by(drafter: str) -> list[int]:
    try:
        config = json.loads((model_folder(drafter, weights=False) / "config.json").read_bytes())
        return (config | config.get("dflash_config", {}))["target_layer_ids"]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{drafter} is not a drafter: its config has no target_layer_ids.") from None
