"""Checkpoints: a folder of safetensors files, one from each rank, and a state.json that vouches for them.

Tensors are stored whole and by name, so any number of ranks can read them back. A folder gets its name only once it
is complete.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dflash_pipeline.common.console import say
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.storage.checksums import checksum, json_checksum
from dflash_pipeline.common.storage.files import PARTIAL, reading, replace_folder, stream, sync, write_atomic, writing
from dflash_pipeline.train.distributed.team import Team

from .state import FORMAT_VERSION, State

CHECKPOINTS = "checkpoints"
STATE = "state.json"
FC = "fc.weight"
SERVED_FC = "served/fc.weight"
FEATURE_SCALE = "map/feature_scale"
SHARED_FOLDER = "--out must be a folder that all machines share."


@dataclass(frozen=True)
class StoredTensors:
    files: dict[str, Any]  # the open file that holds each key

    def tensor(self, key: str) -> Tensor:
        return self.files[key].get_tensor(key)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    state: State

    def is_intact(self) -> bool:
        with suppress(FileNotFoundError), reading(self.folder):
            return all(checksum(stream(self.folder / name)) == xxh3 for name, xxh3 in self.state.files.items())
        return False

    @contextmanager
    def opened(self) -> Iterator[StoredTensors]:
        """They stay readable if a run prunes the checkpoint meanwhile."""
        with ExitStack() as stack:
            files: dict[str, Any] = {}
            for name in self.state.files:
                file = stack.enter_context(safe_open(self.folder / name, "pt"))
                files |= dict.fromkeys(file.keys(), file)
            yield StoredTensors(files)


def list_checkpoints(run: Path) -> list[Checkpoint]:
    """Those with a sound state.json, oldest first."""
    found = [Checkpoint(folder, state) for folder in _folders(run) if (state := _read_state(folder))]
    return sorted(found, key=lambda checkpoint: (checkpoint.state.step, checkpoint.state.decay_of or 0))


def best(checkpoints: list[Checkpoint]) -> Checkpoint:
    """By validation. The later wins a tie, which is also how a run without validation is decided."""

    def score(checkpoint: Checkpoint) -> float:
        validation = checkpoint.state.validation
        return validation.acceptance_length if validation else 0

    return max(reversed(checkpoints), key=score)


def resume_point(run: Path, steps: int) -> Checkpoint | None:
    """The newest intact checkpoint that lies on the way to `steps`. Damaged ones are set aside, not deleted."""
    readable = list_checkpoints(run)
    damaged = set(_folders(run)) - {checkpoint.folder for checkpoint in readable}
    chosen = None
    for checkpoint in reversed(_leading_to(readable, steps)):
        if checkpoint.is_intact():
            chosen = checkpoint
            break
        damaged.add(checkpoint.folder)
    with writing(run):
        for folder in sorted(damaged):
            say(f"The checkpoint {folder} is damaged. It is set aside as {folder.name}.damaged.")
            replace_folder(folder, folder.with_name(f"{folder.name}.damaged"))
        for folder in (run / CHECKPOINTS).glob(f"*{PARTIAL}"):
            shutil.rmtree(folder)
    return chosen


def save(run: Path, state: State, tensors: dict[str, Tensor], team: Team) -> None:
    """Every rank calls this with the tensors that it owns."""
    partial = run / CHECKPOINTS / f"{_folder_name(state)}{PARTIAL}"
    path = partial / _file_name(team.worker.rank)
    team.watchdog.doing("saving a checkpoint")
    own_checksum = ""
    failure = None
    try:
        partial.mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_file(tensors, path)
        sync(path)
        own_checksum = checksum(stream(path))
    except (OSError, SafetensorError) as error:
        failure = UserError(f"Cannot write {partial}: {error}. Put that right and run the same command again.")
    try:
        team.raise_any(failure)
    except UserError:
        shutil.rmtree(partial, ignore_errors=True)
        raise
    files = {_file_name(rank): xxh3 for rank, xxh3 in enumerate(team.gather(own_checksum))}
    team.on_leader(lambda: _commit(partial, replace(state, files=files)))


def prune(run: Path, keep: int, steps: int) -> None:
    checkpoints = list_checkpoints(run)
    if not checkpoints:
        return
    recent = _leading_to(checkpoints, steps)[-keep:]
    before_decay = [checkpoint for checkpoint in checkpoints if checkpoint.state.decay_of is None][-1:]
    kept = [*recent, *before_decay, best(checkpoints)]
    for checkpoint in checkpoints:
        if checkpoint not in kept:
            folder = checkpoint.folder
            with writing(folder):  # renamed first, so that a half-deleted one never looks like a damaged one
                shutil.rmtree(folder.rename(folder.with_name(f"{folder.name}.old{PARTIAL}")))


def _commit(partial: Path, state: State) -> None:
    if set(state.files) - {path.name for path in partial.iterdir()}:
        raise UserError(f"Some ranks' files are not in {partial}. {SHARED_FOLDER}")
    content = asdict(state)
    content["xxh3"] = json_checksum(content)
    write_atomic(partial / STATE, [json.dumps(content, indent=1).encode()])
    with writing(partial):
        replace_folder(partial, partial.with_name(_folder_name(state)))


def _read_state(folder: Path) -> State | None:
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError), reading(folder):
        content = json.loads((folder / STATE).read_bytes())
        if content["version"] > FORMAT_VERSION:
            raise UserError(f"{folder} has checkpoint format {content['version']}. Upgrade dflash-pipeline.")
        if content.pop("xxh3") == json_checksum(content):
            return State.from_json(content)
    return None


def _leading_to(checkpoints: list[Checkpoint], steps: int) -> list[Checkpoint]:
    return [checkpoint for checkpoint in checkpoints if checkpoint.state.leads_to(steps)]


def _folders(run: Path) -> list[Path]:
    return list((run / CHECKPOINTS).glob("step-*[0-9]"))


def _folder_name(state: State) -> str:
    name = f"step-{state.step:07d}"
    if state.decay_of:
        name += f"-of-{state.decay_of}"
    return name


def _file_name(rank: int) -> str:
    return f"rank-{rank}.safetensors"
