"""Raw generated text to a message, with its reasoning and its tool calls apart."""

import json
import re
from dataclasses import replace
from typing import Any

from dflash_pipeline.common.data.conversation import THINK, Message
from dflash_pipeline.common.data.messages import parse_message
from dflash_pipeline.common.errors import RowError

CALL = "<tool_call>"
END_CALL = "</tool_call>"
FUNCTION = re.compile(r"<function=(?P<name>[^>]+)>(?P<parameters>.*)</function>", re.DOTALL)
END_PARAMETER = "</parameter>"


def opens_thought(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK)


def parse_answer(text: str, *, in_thought: bool, cut_off: bool, has_tools: bool) -> Message:
    """`in_thought` says that the text begins inside a thought, which its prompt opened."""
    if in_thought:
        text = f"{THINK}\n{text}"
    message = parse_message({"role": "assistant", "content": text, "finish_reason": "length" if cut_off else "stop"})
    return _separate_tool_calls(message) if has_tools else message


def _separate_tool_calls(message: Message) -> Message:
    """Only calls that end the answer count. A malformed one stays the text that the target wrote."""
    text, opening, rest = message.content.partition(CALL)
    *pieces, tail = (opening + rest).split(END_CALL)
    pieces = [piece.strip() for piece in pieces]
    if not pieces or tail.strip() or not all(piece.startswith(CALL) for piece in pieces):
        return message
    try:
        calls = [_tool_call(piece.removeprefix(CALL).strip()) for piece in pieces]
        structured = parse_message({"role": "assistant", "tool_calls": calls})
    except (ValueError, RecursionError, RowError):
        return message
    return replace(message, content=text.rstrip(), tool_calls=structured.tool_calls)


def _tool_call(body: str) -> Any:
    """Qwen3 writes a call as JSON, and Qwen3.5 as tags."""
    tagged = FUNCTION.fullmatch(body)
    if not tagged:
        return json.loads(body)
    arguments = {}
    for piece in tagged["parameters"].split(END_PARAMETER)[:-1]:
        name, closed, value = piece.partition("<parameter=")[2].partition(">")
        if name and closed:
            arguments[name] = value.removeprefix("\n").removesuffix("\n")
    return {"name": tagged["name"], "arguments": arguments}
