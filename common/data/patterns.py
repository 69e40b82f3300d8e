"""The paths that a glob matches. The standard library's takes a folder that it cannot list for an empty one."""

import fnmatch
import glob
import os
from collections.abc import Iterator
from pathlib import Path

from dflash_pipeline.common.console import say
from dflash_pipeline.common.storage import files
from dflash_pipeline.common.storage.retries import retried


def paths_matching(pattern: str) -> list[str]:
    """In order. As in a shell, `**` stands for any folders, and wildcards pass over hidden names."""
    root = "/" if pattern.startswith("/") else ""
    parts = [part for part in pattern.split("/") if part]
    return sorted(_matches(root, parts))


def _matches(path: str, parts: list[str]) -> list[str]:
    """The paths that begin with `path` and go on as `parts` say."""
    if not parts:
        return [path] if path else []
    with files.reading(path or "."):
        try:
            return list(_matches_inside(path, parts)) if _is_folder(path) else []
        except PermissionError:  # no passing fault: the folder is someone else's, as a disk's lost+found is
            say(f"{path} is left out of the data, since you may not read it.")
            return []


def _matches_inside(folder: str, parts: list[str]) -> Iterator[str]:
    part, *rest = parts
    if part == "**":
        yield from _matches(folder, rest)
        for path in _entries(folder, "*"):
            yield from _matches(path, parts if _is_folder(path) else rest)
    elif glob.has_magic(part):
        for path in _entries(folder, part):
            yield from _matches(path, rest)
    elif retried(Path(folder, part).exists):
        yield from _matches(os.path.join(folder, part), rest)


def _entries(folder: str, part: str) -> list[str]:
    names = fnmatch.filter(retried(lambda: os.listdir(folder or ".")), part)
    return [os.path.join(folder, name) for name in names if part.startswith(".") or not name.startswith(".")]


def _is_folder(path: str) -> bool:
    return retried(Path(path).is_dir)
