"""A program that was written against a release goes on working."""

import tomllib

from public_surface import RELEASED, surface
from support import ROOT

SOURCE_FOLDERS = ("cli", "common", "extract", "train")


def test_every_released_name_field_and_flag_is_still_there():
    released = set(RELEASED.read_text().splitlines())
    assert len(released) > 300
    assert not released - surface()


def test_nothing_new_is_required_of_a_released_command():
    released = set(RELEASED.read_text().splitlines())
    released_owners = {_owner(line) for line in released}
    required = {line for line in surface() - released if line.endswith("required")}
    assert not {line for line in required if _owner(line) in released_owners}


def test_the_wheel_has_every_folder_of_the_source():
    """An editable install finds a folder that pyproject.toml leaves out, so no other test would miss it."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {module.parent for name in SOURCE_FOLDERS for module in (ROOT / name).rglob("*.py")}
    packages = [".".join(["dflash_pipeline", *folder.relative_to(ROOT).parts]) for folder in folders]
    assert sorted(listed) == sorted(["dflash_pipeline", *packages])


def _owner(line):
    """The command, class or function that a line describes."""
    if line.startswith("dflash "):
        return tuple(line.split()[:2])
    if "(" in line:
        return line.partition("(")[0]
    return line.partition(".")[0]
