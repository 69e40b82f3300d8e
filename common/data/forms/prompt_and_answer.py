"""A column for the prompt and one for the answer, as in Alpaca. Either may hold a list of messages instead of text."""

import json
import re
from contextlib import suppress
from typing import Any

from dflash_pipeline.common.data.columns import ANSWERS, PROMPTS, REASONING, Columns
from dflash_pipeline.common.data.conversation import Conversation, Message
from dflash_pipeline.common.data.messages import conversation_of, parse_message
from dflash_pipeline.common.data.values import as_list, as_text, first_filled
from dflash_pipeline.common.errors import RowError

MESSAGES_AS_JSON = re.compile(r'\s*\[\s*\{\s*"(role|from|content|value)"')


def read(columns: Columns) -> Conversation | None:
    if not any(name in columns for name in PROMPTS):
        return None
    answer = first_filled(columns, ANSWERS)
    if "text" in columns and not answer:  # the rendered text has the answer that these columns lack
        return None
    messages = _history(columns) + _messages_in(_prompt(columns), {"role": "user"})
    if answer is not None:
        reasoning = {name: columns.get(name) for name in REASONING}
        messages += _messages_in(answer, {"role": "assistant"} | reasoning)
    return conversation_of(messages, columns)


def _history(columns: Columns) -> list[Message]:
    """Earlier turns, as pairs of a question and its answer, or as messages."""
    history = as_list(columns.get("history") or [], "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        return [parse_message(item) for item in history]
    messages = []
    for question, answer in history:
        messages.append(parse_message({"role": "user", "content": question}))
        messages.append(parse_message({"role": "assistant", "content": answer}))
    return messages


def _prompt(columns: Columns) -> Any:
    """The prompt's column, and after it any input or context that it does not hold already."""
    prompt = first_filled(columns, PROMPTS)
    if prompt is None:
        raise RowError("the prompt is empty")
    if not isinstance(prompt, str) or MESSAGES_AS_JSON.match(prompt):
        return prompt
    additions = [first_filled(columns, ["input"])]
    if isinstance(columns.get("context"), str):
        additions.append(first_filled(columns, ["context"]))
    for addition in additions:
        if addition is None:
            continue
        if columns.get("instruction") or as_text(addition) not in prompt:
            prompt = f"{prompt}\n{as_text(addition)}"
    return prompt


def _messages_in(value: Any, keys: dict[str, Any]) -> list[Message]:
    """A column holds either a list of messages, or the content of one message that has these other `keys`."""
    if isinstance(value, str) and MESSAGES_AS_JSON.match(value):
        with suppress(ValueError):  # text may merely start like a list of messages
            value = json.loads(value)
    items = value if isinstance(value, list) else [value]
    if all(_is_message(item) for item in items):
        return [parse_message(item) for item in items]
    return [parse_message(keys | {"content": value})]


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and any(key.lower() in ("role", "from") for key in item)
