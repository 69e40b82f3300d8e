"""`dflash export`: a checkpoint to a drafter that engines serve."""

import json
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from dflash_pipeline.common.console import say
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.settings import Location, local_path
from dflash_pipeline.common.storage.files import PARTIAL, replace_folder, write_atomic, writing
from dflash_pipeline.train.model import saved as serving
from dflash_pipeline.train.model.config import DrafterConfig

from .checkpoints import SERVED_FC, Checkpoint, best_first, list_checkpoints
from .report import render


@dataclass(frozen=True)
class Exported:
    drafter: str
    step: int
    acceptance_length: float | None  # in validation
    initial_acceptance_length: float | None  # of the drafter that was fine-tuned
    commands: dict[str, str]  # by engine


def export(run: Location, out: Location, *, pick: Literal["best", "last"] = "best") -> Exported:
    """Writes the drafter of a run's best checkpoint, or its last. The run may still be going."""
    run, folder = local_path(run, "The run"), Path(local_path(out, "--out")).resolve()
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir()) and not (folder / serving.PROVENANCE).exists()):
        raise UserError(f"{out} holds something other than an exported drafter. Choose a new or empty folder.")
    passed_over: set[Path] = set()
    while True:  # listed anew each time, because a running job prunes
        checkpoints = [c for c in list_checkpoints(Path(run)) if c.folder not in passed_over]
        if not checkpoints:
            raise UserError(
                f"{run} has no intact checkpoint. Give the --out folder of a `dflash train` that has saved."
            )
        checkpoint = best_first(checkpoints)[0] if pick == "best" else checkpoints[-1]
        with suppress(FileNotFoundError):
            if checkpoint.is_intact():
                return _write(checkpoint, folder)
        say(f"Passing over {checkpoint.folder}, which is damaged or has just been pruned.")
        passed_over.add(checkpoint.folder)


def _write(checkpoint: Checkpoint, folder: Path) -> Exported:
    state, config = checkpoint.state, DrafterConfig.from_json(checkpoint.state.drafter)
    commands = serving.serving_commands(config, state.target["name"], str(folder))
    provenance = {"target": state.target, "step": state.step, "recipe": state.recipe, "validation": state.validation}
    provenance["checkpoint"] = state.files
    texts = {
        serving.CONFIG: json.dumps(state.drafter, indent=2).encode(),
        serving.CARD: render("card.md.jinja", state=state, config=config, commands=commands),
        serving.PROVENANCE: json.dumps(provenance, indent=2).encode(),
    }
    if not _holds(folder, texts[serving.PROVENANCE]):
        with checkpoint.reading() as files:
            keys = {key.removeprefix("weight/"): key for key in files if key.startswith("weight/")}
            weights = {
                name: files[key].get_tensor(key).bfloat16() for name, key in (keys | {"fc.weight": SERVED_FC}).items()
            }
        partial = folder.with_name(folder.name + PARTIAL)
        shutil.rmtree(partial, ignore_errors=True)
        for name, data in (texts | {serving.WEIGHTS: serving.weights_file(config, weights)}).items():
            write_atomic(partial / name, [data])
        with writing(folder):
            if folder.is_dir():  # file by file, so that whatever else the user keeps there stays
                (folder / serving.PROVENANCE).write_text("{}")
                for name in (serving.WEIGHTS, *texts):
                    (partial / name).replace(folder / name)
                partial.rmdir()
            else:
                replace_folder(partial, folder)
    validations = (state.validation, state.initial_validation)
    final, initial = (validation["acceptance_length"] if validation else None for validation in validations)
    return Exported(str(folder), state.step, final, initial, commands)


def _holds(folder: Path, provenance: bytes) -> bool:
    """Whether this very checkpoint has been exported there already."""
    try:
        serving.SavedDrafter.open(folder)
        return (folder / serving.PROVENANCE).read_bytes() == provenance
    except (UserError, OSError):
        return False
