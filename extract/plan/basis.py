"""What `extract` reads of an existing drafter: its taps and, for the learned codec, its `fc`."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.storage import files
from dflash_pipeline.common.storage.checksums import checksum
from dflash_pipeline.common.target.hub import model_folder, pinned, weight_files

FC = "fc.weight"
RUNS_DRAFTER = "drafter"  # where a run's folder has its drafter


@dataclass(frozen=True)
class Basis:
    layers: list[int]
    fc: Tensor  # [the drafter's hidden size, taps × the target's]
    fingerprint: str

    @classmethod
    def open(cls, drafter: str, hidden: int) -> "Basis":
        """Takes a drafter's folder, a run's folder or a Hub name. `hidden` is the target's size."""
        drafter = pinned(drafter)
        layers = layers_read_by(drafter)
        fc = _read_fc(drafter)
        if fc.ndim != 2 or fc.shape[1] != len(layers) * hidden:
            raise UserError(
                f"--basis {drafter} is for another target: its {FC} is {tuple(fc.shape)}, but {len(layers)} taps of "
                f"this one have {len(layers) * hidden:,} features."
            )
        if not fc.is_floating_point() or not fc.float().isfinite().all() or not fc.float().any():
            raise UserError(f"--basis {drafter} is unusable: its {FC} is quantised, all zeros or not finite.")
        return cls(layers, fc, checksum([fc.view(torch.uint8).numpy()]))


def layers_read_by(drafter: str) -> list[int]:
    try:
        config = json.loads(files.read_file(_folder_of(drafter, weights=False) / "config.json"))
        layers = (config | config.get("dflash_config", {}))["target_layer_ids"]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        layers = None
    if not layers or not isinstance(layers, list) or not all(isinstance(layer, int) for layer in layers):
        raise UserError(f"{drafter} is not a drafter: its config has no target_layer_ids.")
    return layers


def _folder_of(drafter: str, weights: bool) -> Path:
    folder = Path(drafter).expanduser()
    if files.is_folder(folder) and files.is_folder(folder / RUNS_DRAFTER):
        return model_folder(str(folder / RUNS_DRAFTER), weights)
    return model_folder(drafter, weights)


def _read_fc(drafter: str) -> Tensor:
    for path in weight_files(_folder_of(drafter, weights=True)):
        try:
            with files.reading(path), safe_open(path, "pt") as file:
                names = file.keys()
                if FC in names:
                    return file.get_tensor(FC).clone()
        except SafetensorError as error:
            raise UserError(f"Cannot read {path}: {error}") from None
    raise UserError(f"{drafter} is not a drafter: it has no {FC}.")
