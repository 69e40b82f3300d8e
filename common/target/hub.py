"""A model's files, from a folder or from the Hugging Face Hub.

A Hub model's branch may move while a command runs. So a command pins the name once, as `owner/model@commit`, and gives
that to its workers.
"""

import re
from pathlib import Path

from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.storage import files

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
HUB_NAME = r"\w[\w.-]*/\w[\w.-]*"
COMMIT = r"[0-9a-f]{40}"
_snapshots: dict[tuple[str, str | None, bool], Path] = {}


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


def _download(name: str, revision: str | None, weights: bool) -> Path:
    """The snapshot's folder, which is named after its commit. A branch is looked up only once in a process."""
    if (name, revision, weights) not in _snapshots:
        folder = _fetch(name, revision, weights)
        _snapshots[name, revision, weights] = folder
        _snapshots[name, folder.name, weights] = folder
    return _snapshots[name, revision, weights]


def _fetch(name: str, revision: str | None, weights: bool) -> Path:
    """Offline, a branch means the commit that it had when it was last fetched."""
    from huggingface_hub import snapshot_download

    patterns = [*SMALL_FILES, "*.safetensors"] if weights else SMALL_FILES
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # the Hub's errors and its HTTP client's have no common base
        wanted = "it" if revision is None else f"its revision {revision}"
        # The error is given whole, because for a gated or private model the remedy is in its last lines.
        raise UserError(f"{name} is not a folder, and the Hub did not supply {wanted}: {error}") from error
