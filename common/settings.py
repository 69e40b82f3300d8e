"""Settings are frozen dataclasses. The command line, the config file and the docs are derived from their fields."""

import json
import os
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Literal, get_args, get_origin

from .errors import UserError

Location = str | os.PathLike[str]


def option(help: str, default: Any = MISSING, *, low: float | None = None, high: float | None = None,
           free: bool = False) -> Any:  # fmt: skip
    """A setting. A `free` one does not define the result, so it may change when a command is resumed."""
    return field(default=default, metadata={"help": help, "low": low, "high": high, "free": free})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def local_path(location: Location, option: str) -> str:
    path = os.fspath(location)
    if "://" in path:
        raise UserError(f"{option} must be a local path, not {path}. Only caches can be on object storage.")
    return os.path.expanduser(path)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Checks ranges and choices, and turns paths into strings and a lone value into a sequence of one."""

    def __post_init__(self) -> None:
        for spec in fields(self):
            value, low, high = getattr(self, spec.name), spec.metadata["low"], spec.metadata["high"]
            if get_origin(spec.type) is Sequence:
                value = tuple(map(os.fspath, [value] if isinstance(value, str | os.PathLike) else value))
                if not value and spec.default is MISSING:
                    raise UserError(f"{flag(spec.name)} is required.")
            elif isinstance(value, os.PathLike):
                value = os.fspath(value)
            elif get_origin(spec.type) is Literal and value not in get_args(spec.type):
                raise UserError(f"{flag(spec.name)} must be one of {', '.join(get_args(spec.type))}, not {value!r}.")
            elif value is not None and low is not None and not value >= low:
                raise UserError(f"{flag(spec.name)} must be at least {low}, not {value}.")
            elif value is not None and high is not None and not value <= high:
                raise UserError(f"{flag(spec.name)} must be at most {high}, not {value}.")
            object.__setattr__(self, spec.name, value)

    def defining(self) -> dict[str, Any]:
        """The settings that must stay the same when the command is resumed, as JSON gives them back."""
        return json.loads(json.dumps({f.name: getattr(self, f.name) for f in fields(self) if not f.metadata["free"]}))


DEVICES_HELP = "0-4, 5,6,7, cpu, or cpu,cpu,cpu for three CPU processes. Default: every visible GPU, else the CPU."
DATA_HELP = "A file, folder, glob, or Hub data set (name[:config[:split]]). Repeat for several."


@dataclass(frozen=True, kw_only=True)
class DataSettings(Settings):
    """What every command that puts chat data to the target takes."""

    # The target, data and template are compared by content, so their paths are free to move.
    target: Location = option("The target model: a folder or a Hub name.", free=True)
    data: Sequence[Location] = option(DATA_HELP, free=True)
    column: Sequence[str] = option("Read a column under a known name, as in prompt=problem. Repeat for several.", ())
    chat_template: Location | None = option("A Jinja file to use in place of the target's template.", None, free=True)
    template_args: str | None = option("Template arguments as JSON, such as '{\"enable_thinking\": false}'.", None)
    max_rejected: float = option("Stop if more than this share of the rows is rejected.", 0.2, low=0, high=1, free=True)
    limit: int | None = option("Read only this many rows.", None, low=1)
    skip: int = option("Leave out this many rows first, to continue where a --limit stopped.", 0, low=0)
    gpus_per_target: int = option("Spread each copy of the target over this many of the devices.", 1, low=1, free=True)
    devices: str | None = option(DEVICES_HELP, None, free=True)
