"""Moving a file or folder out of the way, when it cannot be used and must not be lost."""

from itertools import count
from pathlib import Path

from dflash_pipeline.common.storage import files


def set_aside(path: Path, reason: str) -> Path:
    """Renames it to NAME.REASON, or to NAME.REASON-2 and so on if that is taken."""
    aside = path.with_name(f"{path.name}.{reason}")
    numbers = count(2)
    while files.exists(aside):
        aside = path.with_name(f"{path.name}.{reason}-{next(numbers)}")
    files.rename(path, aside)
    return aside
