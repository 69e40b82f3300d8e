"""The target's config and tokenizer, which need none of its weights."""

from typing import Any

import transformers

from dflash_pipeline.common.errors import UserError, first_line
from dflash_pipeline.common.storage.files import names_in

from .hub import model_folder

# A drafter reads its logits straight off the target's head, so a target that reshapes them would mislead it.
LOGIT_TRANSFORMS = ("final_logit_softcapping", "logits_scaling", "logit_scale")


def load_config(target: str) -> Any:
    """The config of the text model, without any multimodal wrapper."""
    folder = model_folder(target, weights=False)
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the config of {target}: {first_line(error)}") from error
    for key in LOGIT_TRANSFORMS:
        if getattr(config, key, None) not in (None, 1):
            raise UserError(f"{target} is not supported: it transforms its logits ({key}).")
    return config


def load_tokenizer(target: str) -> Any:
    folder = model_folder(target, weights=False)
    if not any(name.startswith(("tokenizer", "vocab")) for name in names_in(folder)):
        raise UserError(f"{target} has no tokenizer. Save the model's tokenizer into the same folder.")
    try:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the tokenizer of {target}: {first_line(error)}") from error
