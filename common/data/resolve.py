"""From the settings that every command on chat data has, to its template and its reader."""

import json
from pathlib import Path
from typing import Any

from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.settings import DataSettings
from dflash_pipeline.common.target.config import load_tokenizer
from dflash_pipeline.common.target.hub import pinned

from .columns import Renames
from .reader import Reader
from .search import find_sources
from .template import ChatTemplate


def load_template(settings: DataSettings) -> ChatTemplate:
    arguments = _template_arguments(settings.template_args or "{}")
    jinja = None
    if settings.chat_template:
        try:
            jinja = Path(settings.chat_template).read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise UserError(f"Cannot read --chat-template: {error}") from None
    return ChatTemplate(load_tokenizer(pinned(str(settings.target), settings.revision)), jinja, arguments)


def open_reader(settings: DataSettings, template: ChatTemplate, vocabulary: int) -> Reader:
    renames = Renames(settings.column)
    reader = Reader(
        sources=find_sources(settings.data, settings.encoding, renames),
        renames=renames,
        skip=settings.skip,
        limit=settings.limit,
        max_rejected=settings.max_rejected,
        template=template,
        vocabulary=vocabulary,
    )
    reader.require_renamed_columns()
    return reader


def _template_arguments(text: str) -> dict[str, Any]:
    try:
        arguments = json.loads(text)
        if not isinstance(arguments, dict):
            raise ValueError("it is not an object")
    except (ValueError, RecursionError) as error:
        raise UserError(f'--template-args must be JSON like {{"enable_thinking": false}}: {error}') from None
    return arguments
