"""Raw generated text to a message, with its reasoning and its tool calls apart."""

import json
import re
from dataclasses import replace
from typing import Any

from dflash_pipeline.common.data.conversation import THINK, Message
from dflash_pipeline.common.data.messages import parse_message
from dflash_pipeline.common.errors import RowError

TOOL_CALL = re.compile(r"\s*<tool_call>\s*(.*?)\s*</tool_call>", re.DOTALL)
FUNCTION = re.compile(r"<function=(?P<name>[^>]+)>(?P<parameters>.*)</function>", re.DOTALL)
PARAMETER = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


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
    first_call = TOOL_CALL.search(message.content)
    if not first_call:
        return message
    if TOOL_CALL.sub("", message.content[first_call.start() :]).strip():
        return message
    try:
        calls = [_tool_call(body) for body in TOOL_CALL.findall(message.content)]
        structured = parse_message({"role": "assistant", "tool_calls": calls})
    except (ValueError, RowError):
        return message
    return replace(message, content=message.content[: first_call.start()], tool_calls=structured.tool_calls)


def _tool_call(body: str) -> Any:
    """Qwen3 writes a call as JSON, and Qwen3.5 as tags."""
    if tagged := FUNCTION.fullmatch(body):
        return {"name": tagged["name"], "arguments": dict(PARAMETER.findall(tagged["parameters"]))}
    return json.loads(body)
