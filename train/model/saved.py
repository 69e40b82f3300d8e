"""Drafters in the serving format: reading one, writing one, and the commands that serve it."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.settings import Location
from dflash_pipeline.common.target.hub import model_folder

from .config import DrafterConfig
from .drafter import Drafter, empty_drafter

CONFIG, WEIGHTS, CARD, PROVENANCE = "config.json", "model.safetensors", "README.md", "training.json"
TARGETS_OWN = ("embed_tokens.weight", "lm_head.weight")  # some trainers save copies of these


@dataclass(frozen=True)
class SavedDrafter:
    """A drafter whose config and set of tensors have been checked."""

    folder: Path
    config: DrafterConfig
    places: dict[str, tuple[Path, str]]  # the file and key of each parameter

    @classmethod
    def open(cls, drafter: Location) -> "SavedDrafter":
        if (Path(drafter) / "drafter" / CONFIG).is_file():  # a run's folder
            drafter = Path(drafter) / "drafter"
        folder, places, shapes = model_folder(str(drafter), weights=True), {}, {}
        try:
            config = DrafterConfig.from_json(json.loads((folder / CONFIG).read_bytes()))
            for path in sorted(folder.glob("*.safetensors")):
                with safe_open(path, "pt") as file:
                    for key in set(file.keys()) - set(TARGETS_OWN):
                        name = key.replace("codebook.weight", "codebook")
                        places[name], shapes[name] = (path, key), tuple(file.get_slice(key).get_shape())
            require_tensors(config, shapes)
        except KeyError as error:
            raise UserError(f"{drafter} is not a DFlash drafter: its config has no {error}.") from None
        except (UserError, ValueError, TypeError, SafetensorError) as error:
            raise UserError(f"Cannot use the drafter {drafter}: {error}.") from None
        return cls(folder, config, places)

    def tensor(self, name: str) -> Tensor:
        path, key = self.places[name]
        with safe_open(path, "pt") as file:
            return file.get_tensor(key)

    def load(self, device: torch.device, dtype: torch.dtype) -> Drafter:
        model = empty_drafter(self.config)
        model.load_state_dict({name: self.tensor(name).to(device, dtype) for name in self.places}, assign=True)
        return model.requires_grad_(False)

    def provenance(self) -> dict[str, Any]:
        """How the drafter was trained, if this project trained it."""
        try:
            return json.loads((self.folder / PROVENANCE).read_bytes())
        except (OSError, ValueError):
            return {}


def require_tensors(config: DrafterConfig, shapes: dict[str, tuple[int, ...]]) -> None:
    """SGLang ignores missing and unknown tensors, so nothing else would notice."""
    expected = {name: tuple(weight.shape) for name, weight in empty_drafter(config).named_parameters()}
    for name in sorted(expected.keys() | shapes.keys()):
        if expected.get(name) != shapes.get(name):
            found, wanted = shapes.get(name, "missing"), expected.get(name, "no such tensor")
            raise UserError(f"its tensor {name} is {found}, where its config implies {wanted}")


def weights_file(config: DrafterConfig, weights: dict[str, Tensor]) -> bytes:
    require_tensors(config, {name: tuple(weight.shape) for name, weight in weights.items()})
    return safetensors.torch.save({name: weight.bfloat16() for name, weight in weights.items()}, {"format": "pt"})


def serving_commands(config: DrafterConfig, target: str, drafter: str) -> dict[str, str]:
    method = "dspark" if config.arch == "dspark" else "dflash"
    speculative = json.dumps({"method": method, "model": drafter, "num_speculative_tokens": config.draft_tokens})
    size = "--speculative-dspark-block-size" if method == "dspark" else "--speculative-num-draft-tokens"
    folder = shlex.quote(target) if Path(target).is_absolute() else f'"$(hf download --quiet {shlex.quote(target)})"'
    target, drafter = shlex.quote(target), shlex.quote(drafter)
    return {
        "vLLM": f"vllm serve {target} --speculative-config {shlex.quote(speculative)}",
        "SGLang": f"python -m sglang.launch_server --model-path {target} --speculative-algorithm {method.upper()} "
        f"--speculative-draft-model-path {drafter} {size} {config.block_size}",
        "llama.cpp": f"python convert_hf_to_gguf.py {folder} --outfile target.gguf\n"
        f"python convert_hf_to_gguf.py {drafter} --target-model-dir {folder} --outfile drafter.gguf\n"
        f"llama-server -m target.gguf -md drafter.gguf --spec-type draft-{method} "
        f"--spec-draft-n-max {config.draft_tokens}",
    }
