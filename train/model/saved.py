"""Drafters in the serving format, whoever trained them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.settings import Location
from dflash_pipeline.common.storage.checksums import checksum
from dflash_pipeline.common.storage.files import stream
from dflash_pipeline.common.target.hub import model_folder

from .architectures import config_from_json, empty_drafter
from .config import DrafterConfig
from .drafter import Drafter

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
CARD = "README.md"
PROVENANCE = "training.json"
RUNS_DRAFTER = "drafter"  # the folder in which a run leaves its own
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
        if (Path(drafter) / RUNS_DRAFTER / CONFIG).is_file():
            drafter = Path(drafter) / RUNS_DRAFTER
        folder = model_folder(str(drafter), weights=True)
        try:
            config = config_from_json(json.loads((folder / CONFIG).read_bytes()))
            places = _stored_tensors(folder)
            _require_tensors(config, {name: place.shape for name, place in places.items()})
        except KeyError as error:
            raise UserError(f"{drafter} is not a DFlash drafter: its config has no {error}.") from None
        except (UserError, ValueError, TypeError, SafetensorError) as error:
            raise UserError(f"Cannot use the drafter {drafter}: {error}.") from None
        return cls(folder, config, places)

    def tensor(self, name: str) -> Tensor:
        place = self.places[name]
        with safe_open(place.path, "pt") as file:
            return file.get_tensor(place.key)

    def load(self, device: torch.device, dtype: torch.dtype) -> Drafter:
        model = empty_drafter(self.config)
        model.load_state_dict({name: self.tensor(name).to(device, dtype) for name in self.places}, assign=True)
        return model.requires_grad_(False)

    def checksum(self) -> str:
        return checksum(part for path in _weight_files(self.folder) for part in stream(path))

    def provenance(self) -> dict[str, Any]:
        """How the drafter was trained, if this project trained it."""
        try:
            return json.loads((self.folder / PROVENANCE).read_bytes())
        except (OSError, ValueError):
            return {}


def weights_file(config: DrafterConfig, weights: dict[str, Tensor]) -> bytes:
    _require_tensors(config, {name: tuple(weight.shape) for name, weight in weights.items()})
    return safetensors.torch.save({name: weight.bfloat16() for name, weight in weights.items()}, {"format": "pt"})


def _weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.safetensors"))


def _stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    places = {}
    for path in _weight_files(folder):
        with safe_open(path, "pt") as file:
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
