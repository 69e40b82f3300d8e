"""Rewriting one conversation turn by turn, whoever supplies the answers."""

import json
from collections.abc import Generator
from dataclasses import replace
from typing import Any

from dflash_pipeline.common.data.conversation import Conversation, Message

# Yields the conversation so far whenever it needs an answer, is sent that answer, and returns the new conversation.
Dialogue = Generator[Conversation, Message, Conversation]


def rewrite(source: Conversation) -> Dialogue:
    """Every answer is replaced and every open question answered. Answers marked as unsupervised are kept."""
    written: list[Message] = []
    prompts_only = all(message.role != "assistant" for message in source.messages)
    answered = False  # the target replied without the tools that the source used, so their results are left out
    for message, following in zip(source.messages, [*source.messages[1:], None]):
        answered &= message.role != "user"
        if answered and message.role != "system":
            continue
        asked = any(earlier.role == "user" for earlier in written)
        replaces = message.role == "assistant" and message.supervised and asked
        if not replaces:
            written.append(message)
        left_open = message.role in ("user", "tool") and (
            following is None or (prompts_only and following.role == "user")
        )
        if replaces or left_open:
            answer = yield Conversation(tuple(written), source.tools)
            same_calls = _calls(answer) == _calls(message)
            written.append(replace(answer, tool_calls=message.tool_calls) if same_calls else answer)  # keeps their ids
            if answer.cut_off or (answer.tool_calls and not same_calls):  # nothing that follows would fit
                break
            answered = not answer.tool_calls
    return Conversation(tuple(written), source.tools)


def as_row(conversation: Conversation) -> dict[str, Any]:
    messages = [
        message.plain()
        | ({"finish_reason": "length"} if message.cut_off else {})
        | ({} if message.supervised else {"loss": False})
        for message in conversation.messages
    ]
    return {"messages": messages} | ({"tools": conversation.tools} if conversation.tools else {})


def _calls(message: Message) -> list[tuple[str, dict[str, str]]]:
    """Names and arguments, with the values as text, since some templates write them without their types."""
    functions = [call["function"] for call in message.tool_calls]
    return [
        (f["name"], {key: v if isinstance(v, str) else json.dumps(v) for key, v in f["arguments"].items()})
        for f in functions
    ]
