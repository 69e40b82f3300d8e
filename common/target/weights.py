"""Loading the target, and reading the outputs of its layers."""

import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.settings import Location
from dflash_pipeline.common.storage.checksums import checksum, json_checksum
from dflash_pipeline.common.storage.files import stream
from dflash_pipeline.common.workers.devices import compute_dtype

from .hub import model_folder

# A drafter reads its logits straight off the target's head, so a target that reshapes them would mislead it.
LOGIT_TRANSFORMS = ("final_logit_softcapping", "logits_scaling", "logit_scale")


def load_config(target: Location) -> Any:
    """The config of the text model, without any multimodal wrapper."""
    try:
        config = transformers.AutoConfig.from_pretrained(model_folder(target, weights=False)).get_text_config()
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the config of {target}: {str(error).splitlines()[0]}") from error
    if odd := [key for key in LOGIT_TRANSFORMS if getattr(config, key, None) not in (None, 1)]:
        raise UserError(f"{target} is not supported: it transforms its logits ({odd[0]}).")
    return config


def load_tokenizer(target: Location) -> Any:
    folder = model_folder(target, weights=False)
    if not any(path.name.startswith(("tokenizer", "vocab")) for path in folder.iterdir()):
        raise UserError(f"{target} has no tokenizer. Save the model's tokenizer into the same folder.")
    try:
        return transformers.AutoTokenizer.from_pretrained(folder)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the tokenizer of {target}: {str(error).splitlines()[0]}") from error


def load_model(target: Location, devices: Sequence[str], **options: Any) -> Any:
    """The text model with its head, on one device or spread over several."""
    transformers.logging.disable_progress_bar()
    folder, device = model_folder(target, weights=True), torch.device(devices[0])
    placement: Any = {"": device}
    if len(set(devices)) > 1:
        layers = load_config(target).num_hidden_layers
        placement = {f"model.layers.{n}": devices[n * len(devices) // layers] for n in range(layers)}
        placement |= dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"), devices[0])
    try:
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=compute_dtype(device), device_map=placement, output_loading_info=True, **options
        )
    except torch.OutOfMemoryError:
        raise UserError(f"{target} does not fit on {', '.join(devices)}. Raise --gpus-per-target.") from None
    except Exception as error:  # the loaders of weights raise many types
        raise UserError(f"Cannot load the weights of {target}: {str(error).splitlines()[0]}") from error
    model, report = loaded
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers
        raise UserError(f"{target} lacks {len(missing)} of its tensors, such as {missing[0]}. Download it again.")
    return model.eval().requires_grad_(False)


def fingerprint(target: Location) -> str:
    """Identifies the config and every byte of the weights, wherever they are kept."""
    folder = model_folder(target, weights=True)
    config = json.loads((folder / "config.json").read_bytes())
    content = {key: value for key, value in config.items() if key not in ("transformers_version", "_name_or_path")}
    with ThreadPoolExecutor(8) as pool:
        weights = list(pool.map(lambda path: checksum(stream(path)), sorted(folder.glob("*.safetensors"))))
    return json_checksum([content, weights])


def portable_name(target: Location) -> str:
    """A name for the target that holds in any working directory."""
    return str(Path(target).resolve()) if Path(target).exists() else str(target)


@contextmanager
def tapped(model: Any, layers: Sequence[int]) -> Iterator[list[Tensor]]:
    """Collects the un-normed outputs of `layers`. Hooks mean the same in every transformers version."""
    taps: list[Tensor] = []

    def keep(_module: Any, _inputs: Any, output: Any) -> None:
        taps.append((output[0] if isinstance(output, tuple) else output).to(model.device))

    hooks = [model.base_model.layers[layer].register_forward_hook(keep) for layer in layers]
    try:
        yield taps
    finally:
        for hook in hooks:
            hook.remove()


def stop_tokens(model: Any, end_of_turn: int | None) -> list[int]:
    configured = model.generation_config.eos_token_id
    tokens = {end_of_turn, *(configured if isinstance(configured, list) else [configured])}
    return sorted(token for token in tokens if token is not None)


def varying_lengths() -> AbstractContextManager[Any]:
    """Keeps cuDNN out of attention while decoding: it plans anew for every length, which costs more than the step."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
