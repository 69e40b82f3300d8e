"""Checkpoints: a folder of safetensors files, one from each rank, and a state.json that vouches for them.

Tensors are stored whole and by name, so any number of ranks can read them back. A folder gets its name only once it
is complete.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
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

FORMAT_VERSION = 1
CHECKPOINTS, STATE = "checkpoints", "state.json"
SERVED_FC, FEATURE_SCALE = "served/fc.weight", "map/feature_scale"
SHARED_FOLDER = "--out must be a folder that all machines share."


@dataclass(frozen=True)
class State:
    step: int
    drafter: dict[str, Any]  # its config.json
    target: dict[str, str]
    recipe: dict[str, Any]
    decay_of: int | None = None  # once the rate has begun to decay: the length of the run that it decays for
    skipped: int = 0
    skipped_in_a_row: int = 0
    validation: dict[str, Any] | None = None
    initial_validation: dict[str, Any] | None = None  # of step 0, when fine-tuning
    files: dict[str, str] = field(default_factory=dict)  # checksums
    version: int = FORMAT_VERSION

    @property
    def name(self) -> str:
        return f"step-{self.step:07d}" + (f"-of-{self.decay_of}" if self.decay_of else "")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    state: State

    def is_intact(self) -> bool:
        with suppress(FileNotFoundError), reading(self.folder):
            return all(checksum(stream(self.folder / name)) == xxh3 for name, xxh3 in self.state.files.items())
        return False

    @contextmanager
    def reading(self) -> Iterator[dict[str, Any]]:
        """The open file of each tensor. They stay readable if a run prunes the checkpoint meanwhile."""
        with ExitStack() as stack:
            files = [stack.enter_context(safe_open(self.folder / name, "pt")) for name in self.state.files]
            yield {key: file for file in files for key in file.keys()}  # noqa: SIM118


def list_checkpoints(run: Path) -> list[Checkpoint]:
    """Those with a sound state.json, oldest first."""
    found = []
    for folder in (run / CHECKPOINTS).glob("step-*[0-9]"):
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError), reading(folder):
            content = json.loads((folder / STATE).read_bytes())
            if content["version"] > FORMAT_VERSION:
                raise UserError(f"{folder} has checkpoint format {content['version']}. Upgrade dflash-pipeline.")
            if content.pop("xxh3") == json_checksum(content):
                found.append(Checkpoint(folder, State(**content)))
    return sorted(found, key=lambda checkpoint: (checkpoint.state.step, checkpoint.state.decay_of or 0))


def best_first(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """By validation. The later wins a tie, which is also how a run without validation is decided."""
    scores = [(checkpoint.state.validation or {}).get("acceptance_length", 0) for checkpoint in checkpoints]
    return [checkpoints[n] for n in sorted(range(len(checkpoints)), key=lambda n: (scores[n], n), reverse=True)]


def resume_point(run: Path, steps: int) -> Checkpoint | None:
    """The newest intact checkpoint that lies on the way to `steps`. Damaged ones are set aside, not deleted."""
    readable = list_checkpoints(run)
    damaged = set((run / CHECKPOINTS).glob("step-*[0-9]")) - {checkpoint.folder for checkpoint in readable}
    chosen = None
    for checkpoint in reversed(_on_course(readable, steps)):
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
    partial, name = run / CHECKPOINTS / f"{state.name}{PARTIAL}", f"rank-{team.worker.rank}.safetensors"
    team.watchdog.doing("saving a checkpoint")
    try:
        partial.mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_file(tensors, partial / name)
        sync(partial / name)
        result: Any = name, checksum(stream(partial / name))
    except (OSError, SafetensorError) as error:
        result = str(error)
    results = team.gather(result)
    if failure := next((result for result in results if isinstance(result, str)), None):
        shutil.rmtree(partial, ignore_errors=True)
        raise UserError(f"Cannot write {partial}: {failure}. Put that right and run the same command again.")
    team.on_leader(lambda: _commit(partial, replace(state, files=dict(results))))


def _commit(partial: Path, state: State) -> None:
    if set(state.files) - {path.name for path in partial.iterdir()}:
        raise UserError(f"Some ranks' files are not in {partial}. {SHARED_FOLDER}")
    content = asdict(state)
    write_atomic(partial / STATE, [json.dumps(content | {"xxh3": json_checksum(content)}, indent=1).encode()])
    with writing(partial):
        replace_folder(partial, partial.with_name(state.name))


def prune(run: Path, keep: int, steps: int) -> None:
    checkpoints = list_checkpoints(run)
    before_decay = [checkpoint for checkpoint in checkpoints if checkpoint.state.decay_of is None]
    kept = [*_on_course(checkpoints, steps)[-keep:], *best_first(checkpoints)[:1], *before_decay[-1:]]
    for folder in {checkpoint.folder for checkpoint in checkpoints} - {checkpoint.folder for checkpoint in kept}:
        with writing(folder):
            shutil.rmtree(folder.rename(folder.with_name(f"{folder.name}.old{PARTIAL}")))


def _on_course(checkpoints: list[Checkpoint], steps: int) -> list[Checkpoint]:
    return [checkpoint for checkpoint in checkpoints if checkpoint.state.decay_of in (None, steps)]
