"""The --config file: TOML with a table of options for each command."""

import difflib
import json
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

import click
from click.core import ParameterSource

from dflash_pipeline.common.errors import UserError


def load_config(context: click.Context, _option: click.Parameter, path: str | None) -> None:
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


def without_overruled(values: dict[str, Any], *alternatives: str) -> dict[str, Any]:
    """Of options that exclude each other, one given as a flag replaces those that the config gives."""
    context = click.get_current_context()
    sources = {name: context.get_parameter_source(name) for name in alternatives}
    if ParameterSource.COMMANDLINE not in sources.values():
        return values
    return {name: value for name, value in values.items() if sources.get(name) != ParameterSource.DEFAULT_MAP}


def _table_values(place: str, table: dict[str, Any], command: click.Command, context: click.Context) -> dict[str, Any]:
    options = {option.opts[0].removeprefix("--"): option for option in command.params if option.expose_value}
    values = {}
    for key, value in table.items():
        option = options.get(key.replace("_", "-"))
        if option is None:
            raise UserError(f"{place}: unknown key {key}.{_suggestion(key, options)}")
        words = _as_typed(value)
        try:
            values[str(option.name)] = option.type_cast_value(context, words if option.multiple else ",".join(words))
        except click.BadParameter as error:
            raise UserError(f"{place}: {key}: {error.message}") from None
    return values


def _as_typed(value: Any) -> list[str]:
    """Values go through text, as on the command line, so that 1.5 is no integer and a list can stand for 1,16,31."""
    if isinstance(value, list):
        return [word for item in value for word in _as_typed(item)]
    if isinstance(value, dict):
        return [json.dumps(value)]
    return [str(value)]


def _suggestion(word: str, known: Iterable[str]) -> str:
    matches = difflib.get_close_matches(word, known, n=1)
    return f" Did you mean {matches[0]}?" if matches else ""
