"""Command-line options, made from the fields of a settings class."""

from collections.abc import Callable, Sequence
from dataclasses import MISSING, Field, fields
from typing import Any, get_args, get_origin

import click

from dflash_pipeline.common.settings import choices_of, flag

from .config_file import load_config


def options_of(settings: type) -> Callable[[Callable], Callable]:
    """The required ones come first in the help."""
    required_first = sorted(fields(settings), key=lambda setting: setting.default is not MISSING)

    def decorate(command: Callable) -> Callable:
        for setting in reversed(required_first):  # as decorators apply
            command = _option(setting)(command)
        return command

    return decorate


def common_options(command: Callable) -> Callable:
    config = click.option(
        "--config",
        is_eager=True,
        expose_value=False,
        callback=load_config,
        metavar="FILE",
        help="A TOML file of options, with a table for each command. Flags win.",
    )
    as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
    return config(as_json(command))


def _option(setting: Field) -> Callable:
    name = flag(setting.name)
    details: dict[str, Any] = {"help": setting.metadata["help"]}
    if setting.default is MISSING:
        details["required"] = True
    else:
        details["default"] = setting.default
        details["show_default"] = True
    if setting.type is bool:
        return click.option(f"{name}/{flag(f'no_{setting.name}')}", **details)
    return click.option(name, type=_click_type(setting), multiple=get_origin(setting.type) is Sequence, **details)


def _click_type(setting: Field) -> Any:
    if choices := choices_of(setting):
        return click.Choice(choices)
    for kind in (setting.type, *get_args(setting.type)):  # the annotation may be `kind | None`
        if kind in (int, float):
            return kind
    return str
