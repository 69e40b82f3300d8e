"""A model's files, from a folder or from the Hugging Face Hub."""

import re
from functools import cache
from pathlib import Path

from dflash_pipeline.common.errors import UserError, first_line

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not Path(name).exists()


def model_folder(name: str, weights: bool) -> Path:
    """Without `weights`, only the config and the tokenizer are fetched."""
    folder = _download(name, weights) if is_hub_name(name) else Path(name).expanduser()
    if not (folder / "config.json").is_file():
        raise UserError(f"{name} is not a model: give a folder with a config.json, or a Hub name like owner/model.")
    if weights and not any(folder.glob("*.safetensors")):
        raise UserError(f"{name} has no weights in the safetensors format.")
    return folder


def portable_name(model: str) -> str:
    """A name for the model that holds in any working directory."""
    if Path(model).exists():
        return str(Path(model).resolve())
    return str(model)


@cache
def _download(name: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    patterns = [*SMALL_FILES, "*.safetensors"] if weights else SMALL_FILES
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # the Hub's errors and its HTTP client's have no common base
        raise UserError(f"{name} is not a folder, and the Hub did not supply it: {first_line(error)}") from error
