"""A model's files, from a folder or from the Hugging Face Hub."""

import os
import re
from functools import cache
from pathlib import Path

from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.settings import Location

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not Path(name).exists()


def model_folder(model: Location, weights: bool) -> Path:
    """Without `weights`, only the config and the tokenizer are fetched."""
    name = os.fspath(model)
    folder = _download(name, weights) if is_hub_name(name) else Path(name).expanduser()
    if not (folder / "config.json").is_file():
        raise UserError(f"{name} is not a model: give a folder with a config.json, or a Hub name like owner/model.")
    if weights and not any(folder.glob("*.safetensors")):
        raise UserError(f"{name} has no weights in the safetensors format.")
    return folder


@cache
def _download(name: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    patterns = SMALL_FILES + ["*.safetensors"] * weights
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # the Hub's errors and its HTTP client's have no common base
        raise UserError(
            f"{name} is not a folder, and the Hub did not supply it: {str(error).splitlines()[0]}"
        ) from error
