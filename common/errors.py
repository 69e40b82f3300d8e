"""Failures that the user can act on. The command line prints them without a traceback."""

from collections.abc import Mapping
from typing import Any

from .printable import printable


class UserError(Exception):
    """Something is wrong with the input or the machine. The message gives the cause and the remedy."""

    def __str__(self) -> str:
        return printable(super().__str__())


class Interrupted(UserError):
    """A signal stopped the command after it had saved its work."""


class Unreachable(UserError):
    """A file could not be read or written. That says nothing of whether it is there, or sound."""


class LeaseLost(UserError):
    """Another command has taken over the bucket's folder, so this one may write no more."""


class RowError(Exception):
    """One row of the data is unusable. The other rows go on."""


def first_line(error: BaseException) -> str:
    """The cause in a library's error, without the pages of advice that often follow it."""
    return str(error).partition("\n")[0]


def refuse_changes(place: str, before: Mapping[str, Any], now: Mapping[str, Any], remedy: str) -> None:
    """Raises if anything that `place` was started with differs now. Only names that both sides have are compared."""
    changes = [
        f"  {name.replace('_', '-')}: was {before[name]!r}, now {value!r}"
        for name, value in now.items()
        if name in before and before[name] != value
    ]
    if changes:
        raise UserError("\n".join([f"{place} was started differently. These changed:", *changes, remedy]))
