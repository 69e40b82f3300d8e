"""A run's folder: what is in it, and the proof that a file there is the run's own and may be replaced."""

import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dflash_pipeline.common.console import say
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.storage import files
from dflash_pipeline.train.model.provenance import RUNS_DRAFTER

from .checkpoints import CHECKPOINTS, list_checkpoints
from .run_file import RUN_FILE, read_run_file
from .seals import TOML_COMMENT, is_sealed_text

BULLETIN = "status.json"
CONFIG_FILE = "config.toml"
LOCK = ".lock"
METRICS = "metrics.jsonl"
REPORT = "report.html"
TENSORBOARD = "tensorboard"
RUNS_OWN = (RUN_FILE, CHECKPOINTS, RUNS_DRAFTER, CONFIG_FILE, METRICS, TENSORBOARD, REPORT)
REPORTS_TITLE = b": drafter training</title>"
BULLETINS_KEYS = (b'"started":', b'"news":', b'"posted":', b'"failed":', b'"xxh3":')


def require_run_or_room(out: Path) -> None:
    """Raises unless the folder is a run's, or holds nothing by a name that a run writes."""
    if files.is_file(out):
        raise UserError(f"{out} is not a run's folder, but a file. Choose a new --out.")
    taken = [name for name in RUNS_OWN if files.exists(out / name)]
    if not may_write(out / BULLETIN):
        taken.append(BULLETIN)
    has_run_file = files.is_file(out / RUN_FILE) and read_run_file(out)
    if taken and not has_run_file and not (files.is_folder(out / CHECKPOINTS) and list_checkpoints(out)):
        raise UserError(
            f"{out} is not a run's folder, and training would overwrite its {', '.join(taken)}. Choose a new --out."
        )


@contextmanager
def exclusive(out: Path) -> Iterator[None]:
    require_run_or_room(out)
    with files.locked(out / LOCK, f"Another `dflash train` is running in {out}. Give each run its own --out."):
        yield


def tidy(out: Path) -> None:
    """Deletes what killed writes have left, and names the files that the run will not touch."""
    for name in (RUN_FILE, CONFIG_FILE, METRICS, REPORT):
        files.delete_partials(out / name)
    for name in _PROOFS:
        if not may_write(out / name):
            say(f"{out / name} is not as the run wrote it, so it is left alone. Move it away to have the run's own.")


def may_write(path: Path) -> bool:
    """For the config, the report and the bulletin. A run can do without them, so a user's file may stand there."""
    if files.is_folder(path):
        return False
    try:
        data = files.read_file(path)
    except FileNotFoundError:
        return True
    return not data or _PROOFS[path.name](data)


def _is_config(data: bytes) -> bool:
    if is_sealed_text(data, TOML_COMMENT):
        return True
    with suppress(ValueError, RecursionError):  # the first release wrote no seal, no comment and no other table
        tables = tomllib.loads(data.decode())
        has_comment = any(line.startswith(b"#") for line in data.splitlines())
        spells_out_defaults = b"\ndry-run = false\n" in data and b"\nretarget = " in data
        return list(tables) == ["train"] and spells_out_defaults and not has_comment
    return False


def _is_report(data: bytes) -> bool:
    return REPORTS_TITLE in data


def _is_bulletin(data: bytes) -> bool:
    """A flipped bit may cost it a key."""
    return sum(key not in data for key in BULLETINS_KEYS) <= 1


_PROOFS = {CONFIG_FILE: _is_config, REPORT: _is_report, BULLETIN: _is_bulletin}
