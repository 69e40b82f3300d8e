"""What a cache takes from its target by default: the layers to tap and the mask token."""

import json

import numpy as np

from dflash_pipeline.common.cache.manifest import Manifest
from dflash_pipeline.common.data.template import ChatTemplate
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.target.hub import model_folder
from dflash_pipeline.extract.settings import ExtractSettings

TAPS = 5
RELEASED_MASK_TOKENS = {151936: 151669, 248320: 248070}  # by vocabulary: Qwen3's, and Qwen3.5 and 3.6's


def default_layers(depth: int) -> list[int]:
    first, last = (1, depth - 3) if depth > 3 else (0, max(depth - 2, 0))
    return sorted({round(first + tap * (last - first) / (TAPS - 1)) for tap in range(TAPS)})


def choose_layers(settings: ExtractSettings, depth: int, like: Manifest | None) -> list[int]:
    asked = {}
    if settings.layers is not None:
        try:
            asked["--layers"] = [int(part) for part in settings.layers.split(",")]
        except ValueError:
            raise UserError(f"Cannot read --layers {settings.layers!r}. Write it like 1,16,31,46,61.") from None
    if settings.layers_from:
        try:
            config = json.loads((model_folder(str(settings.layers_from), weights=False) / "config.json").read_bytes())
            asked["--layers-from"] = (config | config.get("dflash_config", {}))["target_layer_ids"]
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{settings.layers_from} is not a drafter: its config has no target_layer_ids.") from None
    if like:
        asked["--like"] = like.layers
    layers = next(iter(asked.values()), default_layers(depth))
    if any(other != layers for other in asked.values()):
        raise UserError("The taps differ: " + ", but ".join(f"{name} gives {ids}" for name, ids in asked.items()) + ".")
    if layers != sorted(set(layers)) or layers[0] < 0 or layers[-1] >= depth - 1:
        raise UserError(
            f"Cannot tap layers {layers}: they must increase strictly, from 0 to at most {depth - 2}. The last of the "
            f"target's {depth} layers is ruled out, because engines disagree on whether its output is normed."
        )
    return layers


def choose_mask_token(template: ChatTemplate, used: np.ndarray) -> int:
    """An embedding row that text never uses: one without a token if there is any, else a spare special token."""
    tokenizer, vocabulary = template.tokenizer, len(used)
    special = sorted(number for text, number in template.added_tokens.items() if text not in str(template.jinja))
    released = [RELEASED_MASK_TOKENS[vocabulary]] if vocabulary in RELEASED_MASK_TOKENS else []
    reserved = {tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.bos_token_id, tokenizer.unk_token_id}
    for token in (*released, *range(len(tokenizer), vocabulary), *special[::-1], *range(vocabulary)[::-1]):
        if token < vocabulary and not used[token] and token not in reserved:
            return token
    raise UserError("The data uses every token of the vocabulary, so none is left to be the drafter's mask token.")
