"""What a cache takes from its target by default: the layers to tap and the mask token."""

from itertools import chain

import numpy as np

from dflash_pipeline.common.data.template import ChatTemplate
from dflash_pipeline.common.errors import UserError

TAPS = 5
RELEASED_MASK_TOKENS = {151936: 151669, 248320: 248070}  # by vocabulary: Qwen3's, and Qwen3.5 and 3.6's


def default_layers(depth: int) -> list[int]:
    """Evenly from layer 1 to the third from last, as released drafters have them."""
    first = 1
    last = depth - 3
    if last < first:
        first = 0
        last = max(depth - 2, 0)
    return sorted({round(first + tap * (last - first) / (TAPS - 1)) for tap in range(TAPS)})


def choose_layers(asked: dict[str, list[int]], depth: int) -> list[int]:
    """`asked` has the layers that each option gives. They must agree."""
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
    """A token that the embedding has and text never uses. `used` is bool [vocabulary]."""
    tokenizer = template.tokenizer
    vocabulary = len(used)
    as_released = [RELEASED_MASK_TOKENS[vocabulary]] if vocabulary in RELEASED_MASK_TOKENS else []
    without_text = range(len(tokenizer), vocabulary)
    spare_special = [token for text, token in template.added_tokens.items() if text not in str(template.jinja)]
    candidates = chain(as_released, without_text, sorted(spare_special, reverse=True), reversed(range(vocabulary)))
    reserved = {tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.bos_token_id, tokenizer.unk_token_id}
    for token in candidates:
        if token < vocabulary and not used[token] and token not in reserved:
            return token
    raise UserError("The data uses every token of the vocabulary, so none is left to be the drafter's mask token.")
