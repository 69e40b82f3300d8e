"""Failures that the user can act on. The command line prints them without a traceback."""

from collections.abc import Mapping
from typing import Any


class UserError(Exception):
    """Something is wrong with the input or the machine. The message gives the cause and the remedy."""


class Interrupted(UserError):
    """A signal stopped the command after it had saved its work."""


class RowError(Exception):
    """One row of the data is unusable. The other rows go on."""


def refuse_changes(place: str, recorded: Mapping[str, Any], current: Mapping[str, Any], remedy: str) -> None:
    """Raises if anything that `place` was started with differs now. Settings newer than the record pass."""
    changes = [
        f"  {name.replace('_', '-')}: was {recorded[name]!r}, now {value!r}"
        for name, value in current.items()
        if name in recorded and recorded[name] != value
    ]
    if changes:
        raise UserError("\n".join([f"{place} was started differently. These changed:", *changes, remedy]))
