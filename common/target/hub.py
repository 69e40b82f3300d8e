"""A model's files, from a folder or from the Hugging Face Hub.

A Hub model's branch may move while a command runs. So a command pins the name once, as `owner/model@commit`, and gives
that to its workers.
"""

import re
from functools import cache
from pathlib import Path

from dflash_pipeline.common.errors import UserError, first_line
from dflash_pipeline.common.storage import files

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
HUB_NAME = r"\w[\w.-]*/\w[\w.-]*"
COMMIT = r"[0-9a-f]{40}"


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(HUB_NAME, name)) and not files.exists(name)


def pinned(name: str, revision: str | None = None) -> str:
    """A name that means the same files in every process. `revision` is a branch, tag or commit of a Hub model."""
    if is_hub_name(name):
        return f"{name}@{_download(name, revision, weights=False).name}"
    if revision is not None:
        raise UserError(f"--revision is for a model on the Hub, named like owner/model. {name} is not one.")
    return name


def commit_of(name: str) -> str | None:
    """The commit that a Hub model's files come from. A folder has none."""
    pin = _as_pin(pinned(name))
    return pin["commit"] if pin else None


def model_folder(name: str, weights: bool) -> Path:
    """Without `weights`, only the config and the tokenizer are fetched."""
    pin = _as_pin(pinned(name))
    folder = _download(pin["model"], pin["commit"], weights) if pin else Path(name).expanduser()
    if not files.is_folder(folder) or not files.is_file(folder / "config.json"):
        raise UserError(f"{name} is not a model: give a folder with a config.json, or a Hub name like owner/model.")
    if weights and not weight_files(folder):
        raise UserError(f"{name} has no weights in the safetensors format.")
    return folder


def weight_files(folder: Path) -> list[Path]:
    return [folder / name for name in files.names_in(folder) if name.endswith(".safetensors")]


def portable_name(model: str) -> str:
    """A name for the model that holds in any working directory, and that engines understand: it has no commit."""
    if pin := _as_pin(model):
        return pin["model"]
    if files.exists(model):
        return str(Path(model).resolve())
    return str(model)


def _as_pin(name: str) -> re.Match[str] | None:
    pin = re.fullmatch(f"(?P<model>{HUB_NAME})@(?P<commit>{COMMIT})", name)
    return pin if pin and not files.exists(name) else None


@cache
def _download(name: str, revision: str | None, weights: bool) -> Path:
    """The snapshot's folder, which is named after its commit. Offline, it is the one that was fetched last."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import RepositoryNotFoundError

    patterns = [*SMALL_FILES, "*.safetensors"] if weights else SMALL_FILES
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except RepositoryNotFoundError as error:  # also of a gated or private model. Its last lines say how to get in.
        raise UserError(f"{name} is not a folder, and the Hub did not supply it:\n{error}") from error
    except Exception as error:  # the Hub's errors and its HTTP client's have no common base
        raise UserError(f"{name} is not a folder, and the Hub did not supply it: {first_line(error)}") from error
