"""How a run is going, as its folder shows. Nothing on the way here imports torch, so that a look is quick."""

from pathlib import Path

from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.status import Status, status_of
from dflash_pipeline.common.storage import files
from dflash_pipeline.common.storage.folder import FolderStore
from dflash_pipeline.train.model.provenance import PROVENANCE, RUNS_DRAFTER

from .checkpoints import Checkpoint, final_checkpoint, list_checkpoints
from .divergence import divergence
from .folder import BULLETIN, LOCK, RUNS_OWN, may_write
from .run_file import read_run_file, run_length


def run_status(path: Path) -> Status:
    """Once no command is at work, its progress is the step that it would resume from."""
    run = Path(path).expanduser()
    checkpoints = list_checkpoints(run)
    run_file = read_run_file(run)
    if not checkpoints and not run_file and not files.exists(run / LOCK):
        raise UserError(f"There is no run at {path}. `dflash train` makes one.")
    steps = run_length(run_file, checkpoints)
    on_course = [one for one in checkpoints if steps is None or one.state.leads_to(steps)]
    final = None if steps is None else final_checkpoint(checkpoints, steps)
    return status_of(
        FolderStore(str(run)),
        kind="run",
        bulletin_key=BULLETIN,
        lock_key=LOCK,
        done=on_course[-1].state.step if on_course else 0,
        total=steps,
        unit="steps",
        complete=final is not None and not divergence(final.state) and _is_exported(run),
        bytes=sum(_size(run / name) for name in RUNS_OWN),
        validation=_last_validation(on_course),
    )


def _size(path: Path) -> int:
    if files.is_folder(path):
        return sum(files.sizes_below(path).values())
    found = files.stat_of(path)
    return found.st_size if found else 0


def _is_exported(run: Path) -> bool:
    """A command takes its bulletin down only after its export, so until then the drafter may be an older one."""
    has_bulletin = files.exists(run / BULLETIN) and may_write(run / BULLETIN)
    return files.exists(run / RUNS_DRAFTER / PROVENANCE) and not has_bulletin


def _last_validation(checkpoints: list[Checkpoint]) -> dict[str, float] | None:
    for checkpoint in reversed(checkpoints):
        state = checkpoint.state
        if found := state.validation:
            return {"step": state.step, "loss": found.loss, "acceptance_length": found.acceptance_length}
    return None
