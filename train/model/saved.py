"""Drafters in the serving format, whoever trained them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dflash_pipeline.common.console import say
from dflash_pipeline.common.errors import Unreachable, UserError
from dflash_pipeline.common.settings import Location
from dflash_pipeline.common.storage import files
from dflash_pipeline.common.storage.checksums import checksum, file_checksum
from dflash_pipeline.common.storage.retries import retried
from dflash_pipeline.common.target.hub import model_folder, weight_files

from .architectures import config_from_json, empty_drafter
from .config import DrafterConfig
from .drafter import Drafter
from .provenance import RUNS_DRAFTER, read_provenance

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
CARD = "README.md"
TARGETS_OWN = {"embed_tokens.weight", "lm_head.weight"}  # some trainers save copies of these


class StoredTensor(NamedTuple):
    path: Path
    key: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class SavedDrafter:
    """A drafter whose config and set of tensors have been checked."""

    folder: Path
    config: DrafterConfig
    places: dict[str, StoredTensor]  # by the parameter's name

    @classmethod
    def open(cls, drafter: Location) -> "SavedDrafter":
        """Takes a drafter's folder, a run's folder or a Hub name."""
        runs_own = Path(drafter).expanduser() / RUNS_DRAFTER
        if files.is_folder(runs_own.parent) and files.is_folder(runs_own) and files.is_file(runs_own / CONFIG):
            drafter = runs_own
        folder = model_folder(str(drafter), weights=True)
        try:
            config = config_from_json(json.loads(files.read_file(folder / CONFIG)))
            places = _stored_tensors(folder)
            _require_tensors(config, {name: place.shape for name, place in places.items()})
        except Unreachable:
            raise
        except (UserError, ValueError, RecursionError, SafetensorError, FileNotFoundError) as error:
            raise UserError(f"Cannot use the drafter {drafter}: {error}.") from None
        return cls(folder, config, places)

    def tensor(self, name: str) -> Tensor:
        place = self.places[name]
        with _opened(place.path) as file:
            return file.get_tensor(place.key)

    def load(self, device: torch.device, dtype: torch.dtype) -> Drafter:
        model = empty_drafter(self.config)
        model.load_state_dict({name: self.tensor(name).to(device, dtype) for name in self.places}, assign=True)
        return model.requires_grad_(False)

    def checksum(self) -> str:
        return checksum(part for path in weight_files(self.folder) for part in files.stream(path))

    def warn_if_changed(self) -> None:
        """It is no error, since people edit drafters."""
        provenance = read_provenance(self.folder)
        for name in (WEIGHTS, CONFIG):
            path = self.folder / name
            recorded = provenance.files.get(name) if provenance else None
            if recorded and files.exists(path) and file_checksum(path) != recorded:
                say(f"{path} has changed since its export. If you did not change it, it is damaged: export it again.")


def weights_file(config: DrafterConfig, weights: dict[str, Tensor]) -> bytes:
    _require_tensors(config, {name: tuple(weight.shape) for name, weight in weights.items()})
    return safetensors.torch.save({name: weight.bfloat16() for name, weight in weights.items()}, {"format": "pt"})


def _opened(path: Path) -> Any:
    with files.reading(path):
        return retried(lambda: safe_open(path, "pt"))


def _stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    places = {}
    for path in weight_files(folder):
        with _opened(path) as file:
            for key in set(file.keys()) - TARGETS_OWN:
                name = key.replace("codebook.weight", "codebook")  # as a trainer that holds them as embeddings has it
                places[name] = StoredTensor(path, key, tuple(file.get_slice(key).get_shape()))
    return places


def _require_tensors(config: DrafterConfig, shapes: dict[str, tuple[int, ...]]) -> None:
    """SGLang ignores missing and unknown tensors, so nothing else would notice."""
    expected = {name: tuple(weight.shape) for name, weight in empty_drafter(config).named_parameters()}
    for name in sorted(expected.keys() | shapes.keys()):
        found = shapes.get(name, "missing")
        wanted = expected.get(name, "no such tensor")
        if found != wanted:
            raise UserError(f"its tensor {name} is {found}, where its config implies {wanted}")
