"""Command-line options made from a settings class, and the --config file that can supply them."""

import difflib
import json
import tomllib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import MISSING, Field, fields
from pathlib import Path
from typing import Any, Literal, cast, get_args, get_origin

import click

from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.settings import flag

# A flag replaces the config file's value of its alternative too.
ALTERNATIVES = (("epochs", "steps"), ("codec", "max_size"), ("data", "cache"))


def options_of(settings: type) -> Callable[[Callable], Callable]:
    def decorate(command: Callable) -> Callable:
        for spec in sorted(fields(settings), key=lambda spec: spec.default is not MISSING)[::-1]:
            command = _option(spec)(command)
        return command

    return decorate


def _option(spec: Field) -> Callable:
    name, details = flag(spec.name), dict[str, Any](help=spec.metadata["help"])
    details |= {"required": True} if spec.default is MISSING else {"default": spec.default, "show_default": True}
    if spec.type is bool:
        return click.option(f"{name}/--no-{name[2:]}", **details)
    kinds = (spec.type, *get_args(spec.type))
    choices = [get_args(kind) for kind in kinds if get_origin(kind) is Literal]
    kind = click.Choice(choices[0]) if choices else int if int in kinds else float if float in kinds else str
    return click.option(name, type=kind, multiple=get_origin(spec.type) is Sequence, **details)


def common_options(command: Callable) -> Callable:
    config = click.option(
        "--config",
        is_eager=True,
        expose_value=False,
        callback=_load_config,
        metavar="FILE",
        help="A TOML file of options, with a table for each command. Flags win.",
    )
    as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
    return config(as_json(command))


def without_overruled(values: dict[str, Any]) -> dict[str, Any]:
    context, origins = click.get_current_context(), click.core.ParameterSource
    overruled = set()
    for pair in ALTERNATIVES[: None if context.command.name == "eval" else 2]:
        for given, other in (pair, pair[::-1]):
            sources = context.get_parameter_source(given), context.get_parameter_source(other)
            overruled |= {other} if sources == (origins.COMMANDLINE, origins.DEFAULT_MAP) else set()
    return {name: value for name, value in values.items() if name not in overruled}


def _load_config(context: click.Context, _option: click.Parameter, path: str | None) -> None:
    """Checks every table, so that a slip in [train] shows before extraction has run for days."""
    if path is None:
        return
    try:
        tables = tomllib.loads(Path(path).read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the config {path} as UTF-8 TOML: {error}") from None
    commands = cast(click.Group, context.find_root().command).commands
    for name, table in tables.items():
        if name not in commands or not isinstance(table, dict):
            raise UserError(f"{path}: {name} is not the table of a command.{_suggestion(name, commands)}")
        values = _table_values(f"{path}, [{name}]", table, commands[name], context)
        if commands[name] is context.command:
            context.default_map = values


def _table_values(place: str, table: dict[str, Any], command: click.Command, context: click.Context) -> dict[str, Any]:
    known = {option.opts[0].removeprefix("--"): option for option in command.params if option.expose_value}
    values = {}
    for key, value in table.items():
        if (option := known.get(key.replace("_", "-"))) is None:
            raise UserError(f"{place}: unknown key {key}.{_suggestion(key, known)}")
        # Through text, as on the command line, so that 1.5 is no integer and a list can stand for 1,16,31.
        items = [
            json.dumps(item) if isinstance(item, dict) else str(item)
            for item in (value if isinstance(value, list) else [value])
        ]
        try:
            values[str(option.name)] = option.type_cast_value(context, items if option.multiple else ",".join(items))
        except click.BadParameter as error:
            raise UserError(f"{place}: {key}: {error.message}") from None
    return values


def _suggestion(word: str, known: Iterable[str]) -> str:
    return "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(word, known, 1))
