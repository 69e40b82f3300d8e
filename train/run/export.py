"""`dflash export`: a checkpoint to a drafter that engines serve."""

import json
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from torch import Tensor

from dflash_pipeline.common.console import say
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.settings import Location, local_path
from dflash_pipeline.common.storage.files import PARTIAL, replace_folder, write_atomic, writing
from dflash_pipeline.train.compute.optimizer import WEIGHT
from dflash_pipeline.train.model.architectures import config_from_json
from dflash_pipeline.train.model.engines import serving_commands
from dflash_pipeline.train.model.saved import CARD, CONFIG, PROVENANCE, WEIGHTS, SavedDrafter, weights_file

from .checkpoints import FC, SERVED_FC, Checkpoint, best, list_checkpoints
from .state import State, Validation
from .templates import render


@dataclass(frozen=True)
class Exported:
    drafter: str
    step: int
    acceptance_length: float | None  # in validation
    initial_acceptance_length: float | None  # of the drafter that was fine-tuned
    commands: dict[str, str]  # by engine


def export(run: Location, out: Location, *, pick: Literal["best", "last"] = "best") -> Exported:
    """Writes the drafter of a run's best checkpoint, or its last. The run may still be going."""
    run = local_path(run, "The run")
    folder = Path(local_path(out, "--out")).resolve()
    holds_files = folder.is_dir() and any(folder.iterdir())
    if folder.is_file() or (holds_files and not (folder / PROVENANCE).exists()):
        raise UserError(f"{out} holds something other than an exported drafter. Choose a new or empty folder.")
    passed_over: set[Path] = set()
    # They are listed anew each time, because a run that is going prunes them.
    while checkpoints := [one for one in list_checkpoints(Path(run)) if one.folder not in passed_over]:
        checkpoint = best(checkpoints) if pick == "best" else checkpoints[-1]
        with suppress(FileNotFoundError):
            if checkpoint.is_intact():
                return _export(checkpoint, folder)
        say(f"Passing over {checkpoint.folder}, which is damaged or has just been pruned.")
        passed_over.add(checkpoint.folder)
    raise UserError(f"{run} has no intact checkpoint. Give the --out folder of a `dflash train` that has saved.")


def _export(checkpoint: Checkpoint, folder: Path) -> Exported:
    state = checkpoint.state
    config = config_from_json(state.drafter)
    commands = serving_commands(config, state.target.name, str(folder))
    provenance = _provenance(state)
    if not _holds_already(folder, provenance):
        files = {
            WEIGHTS: weights_file(config, _served_weights(checkpoint)),
            CONFIG: json.dumps(state.drafter, indent=2).encode(),
            CARD: render("card.md.jinja", state=state, config=config, commands=commands),
            PROVENANCE: provenance,  # last, since it vouches for the others
        }
        _put_in_place(folder, files)
    return Exported(
        drafter=str(folder),
        step=state.step,
        acceptance_length=_acceptance_length(state.validation),
        initial_acceptance_length=_acceptance_length(state.initial_validation),
        commands=commands,
    )


def _provenance(state: State) -> bytes:
    content = asdict(state)
    provenance = {name: content[name] for name in ("target", "step", "recipe", "validation")}
    return json.dumps(provenance | {"checkpoint": state.files}, indent=2).encode()


def _served_weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    with checkpoint.opened() as stored:
        keys = {key.removeprefix(f"{WEIGHT}/"): key for key in stored.files if key.startswith(f"{WEIGHT}/")}
        keys[FC] = SERVED_FC
        return {name: stored.tensor(key).bfloat16() for name, key in keys.items()}


def _put_in_place(folder: Path, files: dict[str, bytes]) -> None:
    partial = folder.with_name(folder.name + PARTIAL)
    shutil.rmtree(partial, ignore_errors=True)
    for name, data in files.items():
        write_atomic(partial / name, [data])
    with writing(folder):
        if not folder.is_dir():
            replace_folder(partial, folder)
            return
        (folder / PROVENANCE).write_text("{}")  # while old and new files are mixed, it vouches for nothing
        for name in files:  # one by one, so that whatever else the user keeps there stays
            (partial / name).replace(folder / name)
        partial.rmdir()


def _holds_already(folder: Path, provenance: bytes) -> bool:
    try:
        SavedDrafter.open(folder)
        return (folder / PROVENANCE).read_bytes() == provenance
    except (UserError, OSError):
        return False


def _acceptance_length(validation: Validation | None) -> float | None:
    return validation.acceptance_length if validation else None
